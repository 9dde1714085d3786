"""The verdict on two lone numbers, which arrays would take ten times as long to reach."""

import math
from typing import Any

import numpy as np

from tensormatch.check import tolerances
from tensormatch.check.options import Options
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.engine import one_value
from tensormatch.engine.locations import EXACT_BELOW
from tensormatch.engine.plan import plan_for

_NUMPY = np.bool_, np.int32, np.int64, np.float16, np.float32, np.float64
_TYPES: dict[type, DType] = {kind: dtype_of(kind) for kind in (bool, *_NUMPY)}
_TYPES |= {int: DTYPES["int64"], float: DTYPES["float64"]}


def common_type(actual: Any, expected: Any, options: Options) -> DType | None:
    """The type of two numbers that `verdict` can take, and else ``None``."""
    mine, theirs = _TYPES.get(type(actual)), _TYPES.get(type(expected))
    if not (mine and theirs and options.mask is options.baseline is options.names is None):
        return None
    if mine is theirs:
        whole = mine.grid is None
        return None if whole and abs(int(actual)) + abs(int(expected)) >= EXACT_BELOW else mine
    for untyped, other in ((actual, theirs), (expected, mine)):
        if type(untyped) is float and other.grid and abs(untyped) <= other.grid.max:
            return other
    return None


def verdict(actual: Any, expected: Any, dtype: DType, options: Options) -> bool | None:
    """``None`` leaves it to a comparison: a limit on the whole, or a check that may be weak."""
    if dtype.grid and dtype.bits < 64:  # Python's float takes the other side's type.
        with np.errstate(under="ignore"):
            actual, expected = dtype.carrier.type(actual), dtype.carrier.type(expected)
    a, e = float(actual), float(expected)
    tolerance = tolerances.resolve(dtype, dtype, options)
    criterion, peak = tolerance.criterion, abs(e) if math.isfinite(e) else 0.0
    if criterion.bitwise or criterion.outliers or criterion.max_rel_l2 is not None:
        return None
    traits, limits, _ = plan_for(dtype, dtype, tolerance.capped(peak) or criterion)
    if not one_value.matches(traits, limits, a, 0.0, e, 0.0):
        return False
    return None if e != e or (peak and tolerance.may_be_weak(peak)) else True
