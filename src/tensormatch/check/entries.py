"""Writes down the outcome for one path as a report's `Entry`."""

import math
import reprlib
from typing import Any

from tensormatch.backends.containers import Leaf, Other
from tensormatch.backends.numbers import Numbers
from tensormatch.check import attributes, baseline, limits, tolerances
from tensormatch.check.evaluation import TensorComparison
from tensormatch.core.boxes import tiles
from tensormatch.core.plurals import counted
from tensormatch.core.view import View
from tensormatch.engine import scan
from tensormatch.engine.cpu.cutting import SMALL, needs_copies
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation, Statistics
from tensormatch.explain import Failure
from tensormatch.report.model import Entry, Side, Value
from tensormatch.report.words import described, labeled, number

_SHOWN = 12
"""A failing tensor of up to this many values shows them all."""


def side_of(leaf: Leaf) -> Side:
    if isinstance(leaf, View):
        return Side(leaf.type_name, leaf.shape, leaf.names)
    return Side(type(leaf.value).__name__ if isinstance(leaf, Other) else "tensor", None)


def other_entry(path: str, actual: Leaf, expected: Leaf, equal: bool) -> Entry:
    """For two leaves that are not both tensors."""
    entry = Entry(path, actual=side_of(actual), expected=side_of(expected), count=1)
    if equal:
        entry.agreement = "identical"
    else:
        entry.mismatched = 1
        entry.fail("values", f"{_brief(actual)}, expected {_brief(expected)}")
        kind: Any = type(actual.value) if isinstance(actual, Other) else float
        if kind.__eq__ is object.__eq__ and entry.actual == entry.expected:
            model = hasattr(kind, "state_dict")
            remedy = "pass its state_dict(), or use compare_models" if model else "exclude it"
            entry.notes.append(f"a {kind.__name__} equals only itself; {remedy}")
    return entry


def _brief(leaf: Leaf) -> str:
    if isinstance(leaf, Numbers):
        return reprlib.repr(leaf.listed)
    if isinstance(leaf, Other) and isinstance(leaf.value, int):  # Too long for `repr`.
        return f"an int of {leaf.value.bit_length():,} bits"
    return reprlib.repr(leaf.value) if isinstance(leaf, Other) else described(side_of(leaf))


def screened_entry(path: str, case: TensorComparison) -> Entry | None:
    """An entry without statistics, if a screen shows a large tensor to be close and no more.

    That is all that a text report says of it, and a screen is three times as fast as a tally.
    """
    pair = case.pair
    if pair is None or case.differences or case.extra_checks or pair.extra_atol:
        return None
    if needs_copies(pair) or case.types[0] is not case.types[1] or pair.actual.size <= SMALL:
        return None
    if scan.passes(pair.part(next(tiles(pair.shape, 1 << 12))), Criterion()):
        return None  # It may be identical.
    # Matching NaN has to be counted, so it is left to the tally.
    peak = scan.screen(pair, case.tolerance.criterion._replace(equal_nan=False))
    if peak is None or peak <= case.tolerance.telling_peak():
        return None
    sides = side_of(case.actual), side_of(case.expected)
    return Entry(
        path, agreement="close", actual=sides[0], expected=sides[1], count=pair.actual.size
    )


def tensor_entry(
    path: str, case: TensorComparison, scanner: scan.Scanner
) -> tuple[Entry, Failure | None]:
    """The entry, and what an explanation needs if there is something to explain."""
    entry = Entry(path, actual=side_of(case.actual), expected=side_of(case.expected))
    for problem, difference in case.differences.items():
        entry.fail(problem, difference)
    if case.differences and not case.options.align and _matches_aligned(case):
        entry.notes.append("the tensors match once their axes are paired by name: align=True")
    pair = case.pair
    if pair is None and "shape" not in case.differences:
        return entry, None
    if pair is None:
        return entry, Failure(entry, case.actual, case.expected, _strictest(case), None, None)

    criterion, tally = case.measure(scanner)
    verdict, passed = criterion, criterion.accepts(tally)
    entry.rtol = criterion.rtol
    if tally.mismatched or not passed:
        entry.criterion = limits.in_words(case, criterion)
    entry.atol = None if criterion.atol == tolerances.ANY_FINITE else criterion.atol
    if not passed:
        entry.fail("values")
        criterion, tally = _add_failure(entry, case, criterion, tally, scanner)
    _add_statistics(entry, case, tally)
    _add_extra_checks(entry, case)
    if "values" not in entry.problems:
        entry.agreement = _agreement(case, tally)
        entry.weak = case.weakness(tally.peak) if entry.ok else None
    if passed:
        return entry, None
    return entry, Failure(entry, pair.actual, pair.expected, criterion, pair, tally, verdict)


def _strictest(case: TensorComparison) -> Criterion:
    """The criterion for a tensor that was not scanned, so whose cap is not known yet."""
    criterion, expected = case.tolerance.criterion, case.expected
    if case.options.baseline is not None:
        return tolerances.resolve(*case.types, case.options._replace(baseline=None)).criterion
    if case.tolerance.floor is None or case.actual.size != expected.size:
        return criterion
    return (
        case.tolerance.capped(scan.screen(Pair(expected, expected), Criterion(atol=1.0)) or 0)
        or criterion
    )


def _matches_aligned(case: TensorComparison) -> bool:
    options = case.options
    if case.actual.sharded or options.mask is not None or options.baseline is not None:
        return False
    if attributes.aligned(case.actual, case.expected.names) is case.actual:
        return False
    return (
        TensorComparison(case.actual, case.expected, options._replace(align=True)).passes()
        is not None
    )


def _agreement(case: TensorComparison, tally: Statistics) -> Any:
    actual, expected = case.types
    untyped = isinstance(case.actual, Numbers) or isinstance(case.expected, Numbers)
    if not tally.mismatched and not tally.max_abs:
        return "identical" if untyped or actual == expected else "cast"
    rounded = actual.grid and expected.grid and actual.grid != expected.grid and not untyped
    return "cast" if rounded and not (tally.mismatched or tally.uncast) else "close"


def _add_statistics(entry: Entry, case: TensorComparison, tally: Statistics) -> None:
    entry.count, entry.mismatched = tally.count, tally.mismatched
    entry.nan_matched, entry.nonfinite_mismatched = tally.nan_matched, tally.nonfinite_mismatched
    if tally.largest is None or any(dtype.kind == "other" for dtype in case.types):
        return
    if tally.nonfinite_mismatched + tally.nan_matched == tally.count and not tally.max_abs:
        return  # No value is finite.
    entry.max_abs, entry.max_rel, entry.cosine = tally.max_abs, tally.max_rel, tally.cosine
    if tally.max_abs:
        entry.max_abs_index = tally.largest.at
    if (rel_l2 := tally.rel_l2) < math.inf:
        entry.rel_l2 = rel_l2
    if 0 < rel_l2 < math.inf:
        entry.snr_db = 0.0 - 20 * math.log10(rel_l2)
        if grids := [dtype.grid for dtype in case.types if dtype.grid]:
            entry.roundings = rel_l2 / min(grids).rounding


def _add_failure(
    entry: Entry,
    case: TensorComparison,
    criterion: Criterion,
    tally: Statistics,
    scanner: scan.Scanner,
) -> tuple[Criterion, Statistics]:
    """Returns a criterion for single values that some miss, and its tally."""
    pair = case.pair
    assert pair is not None
    entry.passes_with = limits.just_enough(case, criterion, tally)
    if case.baseline is not None:
        entry.notes.append(baseline.in_words(tally, case.baseline))
    if criterion.max_rel_l2 is not None and tally.rel_l2 > criterion.max_rel_l2:
        limit = f"relative L2 error {number(tally.rel_l2)}, over {number(criterion.max_rel_l2)}"
        entry.differences["values"] = limit
    if criterion.max_rel_l2 is not None and not tally.worst and "values" in entry.differences:
        # To say where, count the values whose error is over the mean that the limit allows.
        allowed = criterion.max_rel_l2 * tally.expected_norm / math.sqrt(tally.count)
        criterion = Criterion(atol=allowed, equal_nan=criterion.equal_nan)
        tally = scan.measure(pair, criterion, scanner)
        entry.criterion = f"off by more than the {number(allowed)} that it allows on average"
    if scale := criterion.wrong_scale(tally):
        entry.differences["values"] = limits.scale_in_words(*scale)
    if case.tolerance.capped(tally.peak):
        entry.notes.append(
            "every expected value is tiny, so the default atol was capped at 1% of the largest; "
            "an explicit atol lifts the cap"
        )
    entry.worst, entry.first_nonfinite = _value(tally.worst), _value(tally.nonfinite)
    if 1 < pair.actual.size <= _SHOWN and not (pair.actual.sharded or pair.expected.sharded):
        entry.values = pair.actual.values().tolist(), pair.expected.values().tolist()
    return criterion._replace(max_rel_l2=None, max_scale_error=math.inf), tally


def _value(spot: ErrorLocation | None) -> Value | None:
    return None if spot is None else Value(spot.at, spot.actual, spot.expected)


def _add_extra_checks(entry: Entry, case: TensorComparison) -> None:
    for what, rider in case.extra_checks.items():
        tally = scan.measure(*rider)
        if tally.worst or tally.nonfinite:
            at = min(spot.at for spot in (tally.worst, tally.nonfinite) if spot)
            places = counted(tally.mismatched, "place")
            entry.fail("values", f"the {what} differ at {places}, such as {labeled(at, ())}")
