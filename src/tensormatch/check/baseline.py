"""The ``baseline`` criterion: errors may be a small factor over those of a trusted result."""

import math

from tensormatch.check import attributes
from tensormatch.check.options import Options
from tensormatch.check.tolerances import ANY_FINITE, one_rounding
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.report.words import number

L2_FACTOR, WORST_FACTOR = 2.0, 3.0
_ANY_ERROR = Criterion(atol=ANY_FINITE)


def measured(baseline: View, pair: Pair, options: Options) -> Statistics:
    """The baseline's own errors against expected."""
    expected = pair.expected
    if options.align:
        baseline = attributes.aligned(baseline, expected.names)
    if options.flatten and baseline.size == expected.size:
        baseline = baseline.rearranged(lambda view: view.reshape(pair.shape))
    if baseline.shape != pair.shape or attributes.clash(baseline.names, expected.names):
        raise Error(
            f"the baseline's shape {baseline.shape} and names {baseline.names} do not fit "
            f"expected's, {pair.shape} and {expected.names}"
        )
    if baseline.present or baseline.dtype.kind == "other":
        raise Error("the baseline must hold plain numbers; for padding, use the mask option")
    tally = scan.weigh(Pair(baseline, *pair[1:]), _ANY_ERROR)
    if tally.nonfinite_mismatched:
        raise Error("the baseline cannot be trusted: its NaN or infinities differ from expected's")
    return tally


def limited(
    criterion: Criterion, tally: Statistics, baseline: DType, actual: DType, expected: DType
) -> Criterion:
    """``criterion`` with the limits that the baseline's ``tally`` sets, at least one rounding."""
    if tally.max_abs and baseline.grid and actual.grid and baseline.grid > actual.grid:
        actual = baseline  # A coarser actual may not loosen a limit that the baseline does set.
    rounding, step = one_rounding(actual, expected)
    atol = min(max(WORST_FACTOR * float(tally.max_abs), rounding * tally.peak + step), ANY_FINITE)
    if not tally.peak:  # No error is relative to all zeros.
        return criterion._replace(atol=atol)
    underflow = step * math.sqrt(tally.count) / max(tally.expected_norm, tally.peak)
    rel_l2 = max(L2_FACTOR * tally.rel_l2, rounding + underflow)
    return criterion._replace(atol=atol, max_rel_l2=min(rel_l2, ANY_FINITE))


def in_words(tally: Statistics, baseline: Statistics) -> str:
    if not baseline.max_abs:
        return "the baseline has no error, so the limit is one rounding"
    l2, worst = tally.error_norm / baseline.error_norm, tally.max_abs / baseline.max_abs
    return (
        f"the error is {number(l2)}x the baseline's in L2 (limit {L2_FACTOR:g}x) "
        f"and {number(worst)}x at the worst value (limit {WORST_FACTOR:g}x)"
    )
