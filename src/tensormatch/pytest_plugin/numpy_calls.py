"""The rules of `numpy.testing.assert_allclose`. Both functions take its arguments."""

from typing import Any

import numpy as np

from tensormatch.backends import view_of
from tensormatch.pytest_plugin.margin import surely_passes

_FLOATS = {np.float16, np.float32, np.float64}
_PLAIN = {np.ndarray, float, *_FLOATS}
_TOLERANCES = {int, float, *_FLOATS}


def passes(
    actual: Any,
    desired: Any,
    rtol: Any = 1e-7,
    atol: Any = 0,
    equal_nan: Any = True,
    err_msg: Any = "",
    verbose: Any = True,
    *,
    strict: Any = False,
) -> bool:
    """Whether the original is certain to return, and without a warning."""
    if not (
        {type(actual), type(desired)} <= _PLAIN
        and {type(rtol), type(atol)} <= _TOLERANCES
        and type(equal_nan) is type(strict) is bool
        and type(err_msg) is str
        and np.geterr()["under"] == "ignore"
    ):
        return False
    actual, desired = _arrays(actual, desired, strict)
    if actual.dtype == desired.dtype:
        usual = actual.dtype.char in "?bhilqBHILQefdFD"
    else:
        usual = not strict and {actual.dtype.type, desired.dtype.type} <= _FLOATS
    if not usual or actual.shape != desired.shape or not actual.size:
        return False
    a, e = view_of(actual), view_of(desired)
    assert a and e
    return surely_passes(a, e, float(rtol), float(atol), equal_nan, e.dtype)


def operands(
    actual: Any,
    desired: Any,
    rtol: Any = 1e-7,
    atol: Any = 0,
    equal_nan: Any = True,
    *_: Any,
    strict: Any = False,
    **__: Any,
) -> tuple[Any, Any, dict[str, Any]]:
    """Actual, expected and the options with which we make the same check."""
    options = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan, "check_dtype": strict}
    return *_arrays(actual, desired, strict), options


def _arrays(actual: Any, desired: Any, strict: bool) -> tuple[np.ndarray, np.ndarray]:
    """Both operands as arrays. Unless ``strict``, a scalar is broadcast to the other's shape."""
    actual, desired = np.asanyarray(actual), np.asanyarray(desired)
    if not strict and bool(actual.ndim) != bool(desired.ndim):
        actual, desired = np.broadcast_arrays(actual, desired, subok=True)
    return actual, desired
