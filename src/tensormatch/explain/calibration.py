"""The note for quantized tensors that calibration, and not a fault, may have moved."""

from collections.abc import Iterator, Sequence

from tensormatch.core.view import View
from tensormatch.core.words import both_spellings, counted
from tensormatch.explain import Failure
from tensormatch.explain.advice import rounded_up
from tensormatch.report.words import number

_PLAUSIBLE = 0.5
"""One or two tensors with a larger relative error are broken, whether calibrated or not."""
_SHARE = 0.25
"""Calibration moves at least this share of the quantized tensors. It may spare embeddings and
experts that no sample reached."""


def calibration_notes(
    failures: Sequence[Failure], pairs: Sequence[tuple[object, object]]
) -> Iterator[str]:
    """Say so if many of the ``pairs`` miss their bound in steps all over, as calibrated ones do."""
    moved = list(filter(_looks_calibrated, failures))
    if len(moved) < _SHARE * sum(bool(_methods(*pair)) for pair in pairs):
        return
    errors = [failure.entry.rel_l2 for failure in moved if failure.entry.rel_l2]
    if not errors or (len(errors) <= 2 and min(errors) > _PLAUSIBLE):
        return
    methods = {method for each in moved for method in _methods(each.actual, each.expected)}
    limit = rounded_up(max(errors))
    span = " to ".join(dict.fromkeys([number(min(errors)), number(max(errors))]))
    yield (
        f"calibration ({', '.join(sorted(methods))}) moves weights on purpose, beyond rounding; "
        f"the relative L2 error of {counted(len(errors), 'such tensor')} is {span}"
    )
    option = both_spellings(f"--max-rel-l2 {limit:g}", f"max_rel_l2={limit:g}")
    yield f"if this checkpoint was calibrated, set your own limit: those pass with {option}"


def _methods(*sides: object) -> set[str]:
    """The methods of calibration that may have made either side."""
    found = (side.quantization for side in sides if isinstance(side, View))
    return {each.calibration for each in found if each and each.calibration}


def _looks_calibrated(failure: Failure) -> bool:
    """Calibration leaves no known fault and no NaN, and does not keep to some rows or columns."""
    entry, pair, statistics = failure.entry, failure.pair, failure.statistics
    if pair is None or pair.extra_atol is None or statistics is None:
        return False
    if entry.nonfinite_mismatched or entry.verified_cause:
        return False
    is_spread = all(hits.mean() > 0.5 for hits in statistics.mismatch_indices or ())
    return is_spread and bool(_methods(failure.actual, failure.expected))
