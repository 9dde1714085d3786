"""Finds results that lean one way by more than any shared rounding explains.

The values of a row share the rounding of its sum or scale, so the criterion's own test for bias
needs many rows and columns. These tests also hold for a vector, or for a few rows.
"""

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import View
from tensormatch.kernels.outputs import Sides, numeric_view, rounding_of, thinned

_NOT_TRUNCATED = 0.02
"""The share of a truncated result that the error of its float32 sums moves to another value."""
_ROUNDED_UP = 0.25
"""A reference that rounds up this share of its values shows that they needed rounding."""
_LEAST_VALUES, _LEAST_CODES = 100, 16
"""With fewer distinct values, one shared rounding may move them all as a fault would."""
_MOST_REPEATS = 4
_SHARED_ROUNDINGS, _SIGNIFICANCE = 3, 3
"""Codes may lean by so many roundings of a 16-bit scale, and by so many standard errors."""


def lean(sides: Sides, path: str, dtype: DType) -> str | None:
    """A sentence on how a float result of 16 bits or fewer leans, if it does."""
    if (views := _views(sides, path)) is None or views[0].dtype.bits > 16:
        return None
    own_type = views[0].dtype
    actual, exact, baseline = (np.abs(thinned(view).astype(np.float64)) for view in views)
    if own_type.bits == 16:
        kept = (actual != exact) | (baseline != exact)  # Zeros and copies need no rounding.
        actual, exact, baseline = actual[kept], exact[kept], baseline[kept]
        if (
            len(np.unique(actual)) >= _LEAST_VALUES
            and _untruncated(actual, exact, own_type) < _NOT_TRUNCATED
            and np.mean(baseline > exact) > _ROUNDED_UP
        ):
            return f"the values are truncated to {own_type}, and not rounded to the nearest"
        return None
    (ours, chance), (theirs, _) = (_growth(each, exact, own_type) for each in (actual, baseline))
    shared = _SHARED_ROUNDINGS * max(rounding_of(dtype), rounding_of(DTYPES["bfloat16"]))
    if abs(ours) > max(shared, 2 * abs(theirs)) + _SIGNIFICANCE * chance:
        way = "large" if ours > 0 else "small"
        return (
            f"the values are {abs(ours):.1%} too {way} on average, which rounding does not explain"
        )
    return None


def is_truncated(sides: Sides, path: str) -> bool:
    """Whether nearly every value is the exact one rounded toward zero, which no lean explains."""
    if (views := _views(sides, path)) is None:
        return False
    actual, exact = (np.abs(thinned(view).astype(np.float64)) for view in views[:2])
    return _untruncated(actual, exact, views[0].dtype) < _NOT_TRUNCATED


def _views(sides: Sides, path: str) -> list[View] | None:
    """Actual, expected and the baseline, if they are real floats of one shape."""
    found = (
        numeric_view(each.get(path)) for each in (sides.actual, sides.expected, sides.baseline)
    )
    views = [view for view in found if view and view.dtype.kind == "float" and view.size]
    return views if len(views) == 3 and len({view.shape for view in views}) == 1 else None


@np.errstate(invalid="ignore")
def _untruncated(sizes: np.ndarray, exact: np.ndarray, dtype: DType) -> float:
    assert dtype.grid is not None
    steps = np.maximum(np.ldexp(dtype.grid.rounding, np.frexp(sizes)[1]), dtype.grid.step)
    lost = exact - sizes
    return float(np.mean((lost < 0) | (lost >= steps)))


def _growth(sizes: np.ndarray, exact: np.ndarray, dtype: DType) -> tuple[float, float]:
    """The mean relative change of 8-bit codes, and its standard error.

    Each exact code counts a few times at most, since equal values may all flip together.
    """
    assert dtype.grid is not None
    step = 2 * dtype.grid.rounding
    kept = np.isfinite(sizes + exact) & (exact * step >= dtype.grid.step)  # No subnormal ones.
    codes, groups = np.unique(exact[kept], return_inverse=True)
    if len(codes) < _LEAST_CODES:
        return 0.0, 0.0
    changes = np.clip(sizes[kept] / exact[kept] - 1, -step, step)
    counts = np.bincount(groups)
    means, weights = np.bincount(groups, changes) / counts, np.minimum(counts, _MOST_REPEATS)
    mean = np.average(means, weights=weights)
    return float(mean), float(np.linalg.norm(weights * (means - mean)) / weights.sum())
