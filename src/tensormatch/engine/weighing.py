"""The part of a tally that a verdict on a whole tensor needs, for a small pair: no places."""

import numpy as np

from tensormatch.core.view import ArrayView
from tensormatch.engine.cpu.cutting import SMALL
from tensormatch.engine.cpu.flattening import flat
from tensormatch.engine.cpu.jit.policy import loop_for
from tensormatch.engine.cpu.numpy_loop import NumpyLoop
from tensormatch.engine.cpu.reductions import largest, sum_of_squares
from tensormatch.engine.locations import EXACT_BELOW
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.statistics import SQUARABLE, ErrorLocation, Statistics


def weigh(pair: Pair, plan: Plan) -> Statistics | None:
    """``None`` unless the pair is two small arrays, and `weigh_flat` can serve."""
    arrays = isinstance(pair.actual, ArrayView) and isinstance(pair.expected, ArrayView)
    small = arrays and pair.extra_atol is None and 0 < pair.expected.size <= SMALL
    return weigh_flat(*flat(pair), plan) if small else None


def weigh_flat(
    actual: np.ndarray, expected: np.ndarray, count: int, plan: Plan
) -> Statistics | None:
    """``None`` for values so large or small that they need a full scan's care."""
    loop, found = loop_for(plan.traits, "tally", actual.size), Statistics((), count)
    if not (type(loop) is NumpyLoop and _add_norms(found, actual, expected, plan)):
        sums = loop.tally(actual, expected, plan.limits, np.zeros(actual.size, bool))
        found.add(sums)
        found.largest = ErrorLocation.unplaced(sums.largest)
        found.worst = ErrorLocation.unplaced(sums.worst) if sums.worst_at >= 0 else None
    limit = SQUARABLE if plan.traits.actual.grid or plan.traits.expected.grid else EXACT_BELOW
    return found if 1 / SQUARABLE < found.peak <= found.peak + found.max_abs < limit else None


@np.errstate(all="ignore")
def _add_norms(found: Statistics, actual: np.ndarray, expected: np.ndarray, plan: Plan) -> bool:
    """A third of NumPy's work for a tally, if all values are finite floats within ``atol``."""
    (mine, theirs, bitwise, ulps), limits, _ = plan
    if not mine.kind == theirs.kind == "float" or max(mine.bits, theirs.bits) > 64:
        return False
    if bitwise or ulps or limits.gain != 1 or limits.bias:
        return False
    a = mine.decode(actual).astype(np.float64, copy=False)
    e = theirs.decode(expected).astype(np.float64, copy=False)
    errors = abs(a - e)
    if not (error := largest(errors)) <= limits.atol:
        return False
    found.peak, found.largest = largest(abs(e)), ErrorLocation.unplaced(error)
    found.error_squares = sum_of_squares(errors)
    found.actual_squares, found.expected_squares = sum_of_squares(a), sum_of_squares(e)
    return True
