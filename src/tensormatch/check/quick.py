"""A short cut for the commonest call: two small arrays of one shape.

On a few values, building a `Case` takes longer than the arithmetic. But what it works out follows
from the types, the names and the options, so one is built for each such kind of call, and kept.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.numbers import Numbers
from tensormatch.check.case import Case
from tensormatch.check.options import Options
from tensormatch.check.tolerances import Tolerance
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView
from tensormatch.engine import host
from tensormatch.engine.cutting import SMALL
from tensormatch.engine.flattening import masked
from tensormatch.engine.numpy_loop import UNCLEAR
from tensormatch.engine.plan import Plan, plan_for
from tensormatch.engine.weighing import weigh_flat

_BOOL = DTYPES["bool"]


class _Recipe(NamedTuple):
    tolerance: Tolerance
    plan: Plan
    telling: float
    """Above this peak, the cap on ``atol`` is idle and the check is not weak."""


def verdict(actual: Any, expected: Any, mask: Any, options: Options) -> bool | None:
    """For any leaves, without a baseline. ``None`` leaves it to a `Case`."""
    if type(actual) is Numbers or type(expected) is Numbers:
        actual, expected = _typed(actual, expected, options), _typed(expected, actual, options)
    if not (_plain(actual) and _plain(expected)):
        return None
    a, e = actual.data, expected.data
    if a.shape != e.shape and not (options.flatten and a.size == e.size):
        return None
    if options.check_stride and actual.strides != expected.strides:
        return None
    sides = actual.dtype.name, actual.names, expected.dtype.name, expected.names
    if (recipe := _recipe(*sides, mask is not None, options.settings)) is None:
        return None
    tolerance, plan, telling = recipe
    a, e, count = a.ravel(), e.ravel(), e.size
    if mask is not None:
        if (keep := _spread(mask, expected)) is None:
            return None
        a, e, count = masked(a, e, keep)

    criterion = tolerance.criterion
    peak = host.decide_flat(a, e, plan) if criterion.max_rel_l2 is None else UNCLEAR
    if peak > telling:
        return True
    if peak == UNCLEAR:
        if criterion.max_rel_l2 is None and not criterion.outliers:
            return False
        found = weigh_flat(a, e, count, plan)
        return criterion.accepts(found) if found and found.peak > telling else None
    if not peak:  # Equal bytes, or no finite value but zeros. If all are NaN, the check is weak.
        first = expected.dtype.decode(e[:1]).item() if expected.dtype.grid else 1
        return True if count and first == first and (first or mask is None) else None
    if tolerance.may_be_weak(peak):
        return None
    capped = tolerance.capped(peak)
    return not capped or host.decide_flat(a, e, plan_for(*plan.traits[:2], capped)) >= 0 or None


def _plain(view: Any) -> bool:
    if type(view) is not ArrayView or view.present or view.labels or view.slack:
        return False
    return 0 < view.data.size <= SMALL and view.data.dtype.isnative


def _typed(view: Any, other: Any, options: Options) -> Any:
    """Python's numbers as an array of the other side's type, if a `Case` would see just that."""
    if type(view) is not Numbers:
        return view
    if not isinstance(other, ArrayView) or view.mixed or options.check_stride:
        return None
    dtype = other.dtype
    if view.dtype is dtype:
        return ArrayView(view.data, dtype)
    narrowed = view.narrowed(dtype)
    return None if narrowed is None else ArrayView(narrowed, dtype)


def _spread(mask: Any, expected: ArrayView) -> np.ndarray | None:
    """A flag for each value, in row-major order."""
    if not _plain(mask) or mask.dtype is not _BOOL or any(mask.names):
        return None
    keep = np.empty(expected.shape, bool)
    try:
        keep[...] = mask.data
    except ValueError:
        return None
    return keep.ravel() if mask.data.ndim <= keep.ndim else None


@lru_cache(maxsize=256)
def _recipe(
    actual: str,
    mine: Names,
    expected: str,
    theirs: Names,
    has_mask: bool,
    settings: tuple[Any, ...],
) -> _Recipe | None:
    """What a `Case` makes of such sides, unless it finds a difference or has more to do."""
    options = Options(*settings)
    if actual not in DTYPES or expected not in DTYPES:
        return None
    if options.check_layout or (options.align and mine != theirs):
        return None
    mask = _sample("bool", ()) if has_mask else None
    case = Case(_sample(actual, mine), _sample(expected, theirs), options, mask)
    if case.differences or case.pair is None:
        return None
    types = case.pair.actual.dtype, case.pair.expected.dtype
    if types != case.types:
        return None
    tolerance = case.tolerance
    return _Recipe(tolerance, plan_for(*types, tolerance.criterion), tolerance.telling_peak())


def _sample(name: str, names: Names) -> ArrayView:
    return ArrayView(np.ones((1,) * len(names), DTYPES[name].carrier), DTYPES[name], names)
