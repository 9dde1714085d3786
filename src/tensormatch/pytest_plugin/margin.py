"""Proves with our scan that another library's check, in its narrower arithmetic, would pass.

PyTorch and NumPy pass a value if it equals the expected one, or if

    fl|a - e|  <=  fl(fl(atol) + fl(fl(rtol) * |e|))

where ``fl`` rounds to the working type, with a relative error of at most ``u`` or, on underflow,
an absolute error of at most half a subnormal step. The left side gains one such error and each
term on the right loses at most three. So the exact rule, under tolerances that are smaller by
``4u`` and by a few steps, implies theirs, as long as nothing overflows.

An ``atol`` of less than a few steps cannot be made smaller. It is then dropped, and the exact rule
says ``|a - e| <= fl(rtol) * |e|``, which stays true when both sides are rounded in the same way.
"""

import numpy as np

from tensormatch.core.dtypes import DType
from tensormatch.core.view import View
from tensormatch.engine import scan, subnormals
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

_SPARE = 2.0**-20
"""Room for our own float64, rounding by way of float32, and the moduli of complex values."""
_STEPS = 4
_LARGEST_TOLERANCE = 1e4
"""The largest tolerance that every float type holds. Converting a larger one may warn or raise."""


def surely_passes(
    actual: View, expected: View, rtol: float, atol: float, equal_nan: bool, working: DType
) -> bool:
    """Whether the library's own check is certain to pass. If not, the library has to decide.

    ``working`` is the type in which the library computes its limit.
    """
    if not (0 <= rtol <= _LARGEST_TOLERANCE and 0 <= atol <= _LARGEST_TOLERANCE):
        return False
    if subnormals.are_flushed():
        return False
    pair, grid = Pair(actual, expected), working.grid
    if grid is None:  # Integers go through a float type, which only equal ones surely survive.
        return scan.passes(pair, Criterion())

    shrink, underflow = 1 - 4 * grid.rounding - _SPARE, _STEPS * grid.step
    safe_rtol, safe_atol = (max(limit * shrink - underflow, 0.0) for limit in (rtol, atol))
    is_complex = working.kind == "complex"
    if not safe_atol and (is_complex or actual.dtype.bits > working.bits):
        safe_rtol = 0.0  # The two sides are not rounded in the same way.
    if is_complex and not _all_finite(expected):
        return False  # Beside an infinite part, they want the other part equal, not just close.
    passed, peak, *_ = scan.screen(pair, Criterion(safe_rtol, safe_atol, equal_nan))
    return passed and max(atol + rtol * peak, peak * is_complex) <= grid.max / 2


def _all_finite(view: View) -> bool:
    assert view.data is not None
    with np.errstate(all="ignore"):
        return bool(np.isfinite(complex(view.data.sum())))
