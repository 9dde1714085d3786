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
"""How many times the baseline's error is allowed: in the L2 norm, and at the worst value."""
_ANY_ERROR = Criterion(atol=ANY_FINITE)


def measure(baseline: View, pair: Pair, options: Options) -> Statistics:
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
    errors = scan.measure(pair._replace(actual=baseline), _ANY_ERROR)
    if errors.nonfinite_mismatched:
        raise Error("the baseline cannot be trusted: its NaN or infinities differ from expected's")
    return errors


def limited(
    criterion: Criterion, errors: Statistics, baseline: DType, actual: DType, expected: DType
) -> Criterion:
    """``criterion`` with the limits that the baseline's ``errors`` set, at least one rounding."""
    if errors.max_abs and baseline.grid and actual.grid and baseline.grid > actual.grid:
        actual = baseline  # A coarser actual may not loosen a limit that the baseline does set.
    rounding, step = one_rounding(actual, expected)
    atol = min(max(WORST_FACTOR * float(errors.max_abs), rounding * errors.peak + step), ANY_FINITE)
    if not errors.peak:  # No error is relative to all zeros.
        return criterion._replace(atol=atol)
    underflow = step * math.sqrt(errors.count) / max(errors.expected_norm, errors.peak)
    rel_l2 = max(L2_FACTOR * errors.rel_l2, rounding + underflow)
    return criterion._replace(atol=atol, max_rel_l2=min(rel_l2, ANY_FINITE))


def in_words(errors: Statistics, baseline: Statistics) -> str:
    """A sentence that compares the actual ``errors`` with the baseline's."""
    if not baseline.max_abs:
        return "the baseline has no error, so the limit is one rounding"
    l2, worst = errors.error_norm / baseline.error_norm, errors.max_abs / baseline.max_abs
    return (
        f"the error is {number(l2)}x the baseline's in L2 (limit {L2_FACTOR:g}x) "
        f"and {number(worst)}x at the worst value (limit {WORST_FACTOR:g}x)"
    )
