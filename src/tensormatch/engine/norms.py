"""The part of a tally that limits on norms ask for, in a third of the time on a small pair."""

import numpy as np

from tensormatch.core.view import ArrayView
from tensormatch.engine import host
from tensormatch.engine.numpy_loop import largest, sum_of_squares
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.tally import SQUARABLE, Spot, Tally


def norms_of(pair: Pair, plan: Plan) -> Tally | None:
    """`norms_in` the values of two small arrays; ``None`` for any other pair."""
    arrays = isinstance(pair.actual, ArrayView) and isinstance(pair.expected, ArrayView)
    small = arrays and 0 < pair.expected.size <= host.SMALL
    return norms_in(*host.flat(pair), plan) if small else None


@np.errstate(all="ignore")
def norms_in(actual: np.ndarray, expected: np.ndarray, count: int, plan: Plan) -> Tally | None:
    """A tally without places or relative errors, if all are finite floats within ``atol``."""
    (mine, theirs, bitwise, ulps), limits, _ = plan
    if not mine.kind == theirs.kind == "float" or max(mine.bits, theirs.bits) > 64:
        return None
    if bitwise or ulps or limits.gain != 1 or limits.bias:
        return None
    a = mine.decode(actual).astype(np.float64, copy=False)
    e = theirs.decode(expected).astype(np.float64, copy=False)
    errors = abs(a - e)
    error, peak = largest(errors), largest(abs(e))
    if not (error <= limits.atol and 1 / SQUARABLE < peak <= error + peak < SQUARABLE):
        return None
    found = Tally((), count, peak=peak, largest=Spot(error, (), None, None))
    found.error_squares = sum_of_squares(errors)
    found.actual_squares, found.expected_squares = sum_of_squares(a), sum_of_squares(e)
    return found
