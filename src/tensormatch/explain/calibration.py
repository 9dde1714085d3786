"""The note for quantized tensors that calibration, and not a fault, may have moved."""

from collections.abc import Iterator, Sequence

from tensormatch.core.plurals import counted
from tensormatch.explain import Failure
from tensormatch.explain.advice import rounded_up
from tensormatch.report.words import number

_PLAUSIBLE = 0.5
"""One or two tensors with a larger relative error are broken, whether calibrated or not."""


def calibration_notes(failures: Sequence[Failure]) -> Iterator[str]:
    """Say so if tensors miss their bound in steps for no known cause, as calibrated ones do."""
    errors, methods = [], set()
    for entry, actual, expected, _, pair, *_ in failures:
        if (
            pair is None
            or pair.extra_atol is None
            or entry.nonfinite_mismatched
            or not entry.rel_l2
        ):
            continue
        sides = actual.quantization, expected.quantization
        found = {side.calibration for side in sides if side and side.calibration}
        if found and not any(cause.verified for cause in entry.causes):
            errors.append(entry.rel_l2)
            methods |= found
    if not errors or (len(errors) <= 2 and min(errors) > _PLAUSIBLE):
        return
    limit = rounded_up(max(errors))
    span = " to ".join(dict.fromkeys([number(min(errors)), number(max(errors))]))
    yield (
        f"calibration ({', '.join(sorted(methods))}) moves weights on purpose, beyond rounding; "
        f"the relative L2 error of {counted(len(errors), 'such tensor')} is {span}"
    )
    yield (
        "if this checkpoint was calibrated, set your own limit: those pass with "
        f"--max-rel-l2 {limit:g}  (in Python, max_rel_l2={limit:g})"
    )
