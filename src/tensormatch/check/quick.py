"""A short cut for the commonest call: two small arrays of one shape.

On a few values, building a comparison takes longer than the arithmetic. But what it works out follows
from the types, the names and the options, so one is built for each such kind of call, and kept.
"""

import cmath
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.numbers import Numbers
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.check.tolerances import Tolerance
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView
from tensormatch.engine.cpu import host
from tensormatch.engine.cpu.cutting import SMALL
from tensormatch.engine.cpu.flattening import masked
from tensormatch.engine.cpu.numpy_loop import UNCLEAR
from tensormatch.engine.plan import Plan, plan_for
from tensormatch.engine.weighing import weigh_flat

_BOOL = DTYPES["bool"]


class _Recipe(NamedTuple):
    tolerance: Tolerance
    plan: Plan
    telling: float
    """Above this peak, the cap on ``atol`` is idle and the check is not weak."""


def verdict(actual: Any, expected: Any, mask: Any, options: Options) -> bool | None:
    """For any leaves, without a baseline. ``None`` leaves it to a comparison."""
    if type(actual) is Numbers or type(expected) is Numbers:
        actual, expected = _typed(actual, expected), _typed(expected, actual)
    if not (_plain(actual) and _plain(expected)):
        return None
    a, e = actual.data, expected.data
    if a.shape != e.shape and not (options.flatten and a.size == e.size):
        return None
    if options.check_stride and (a.shape, actual.strides) != (e.shape, expected.strides):
        return None
    sides = actual.dtype.name, actual.names, expected.dtype.name, expected.names
    if (recipe := _recipe(*sides, mask is not None, options.settings)) is None:
        return None
    if mask is None:
        return _on_values(a.ravel(), e.ravel(), e.size, recipe)
    keep = _spread(mask, expected)
    return None if keep is None else _on_values(*masked(a.ravel(), e.ravel(), keep), recipe)


def _on_values(
    actual: np.ndarray, expected: np.ndarray, count: int, recipe: _Recipe
) -> bool | None:
    """``count`` of the values are not masked. A check that may be weak gets no verdict here."""
    tolerance, plan, telling = recipe
    criterion = tolerance.criterion
    if not count:
        return None
    peak = host.decide_flat(actual, expected, plan) if criterion.max_rel_l2 is None else UNCLEAR
    if peak > telling:
        return True
    if peak == UNCLEAR:
        if criterion.max_rel_l2 is None and not criterion.outliers:
            return False
        found = weigh_flat(actual, expected, count, plan)
        return criterion.accepts(found) if found and found.peak > telling else None
    if peak:  # Every value is tiny.
        if tolerance.may_be_weak(peak):
            return None
        capped = plan_for(*plan.traits[:2], tolerance.capped(peak) or criterion)
        return None if host.decide_flat(actual, expected, capped) == UNCLEAR else True
    # The bytes are equal, or no value is finite but zeros. So all may be NaN, if the first is.
    dtype = plan.traits.expected
    if dtype.grid and (count < expected.size or cmath.isnan(dtype.decode(expected[:1]).item())):
        return None
    return True


def _plain(view: Any) -> bool:
    if type(view) is not ArrayView or view.present or view.labels or view.quantization:
        return False
    return 0 < view.data.size <= SMALL and view.data.dtype.isnative


def _typed(view: Any, other: Any) -> Any:
    """Python's numbers as an array of the other side's type, if a comparison would see just that."""
    if type(view) is not Numbers:
        return view
    if not isinstance(other, ArrayView) or view.mixed or view.labels or any(view.names):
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
    """What a comparison makes of such sides, unless it finds a difference or has more to do."""
    options = Options(*settings)
    if actual not in DTYPES or expected not in DTYPES:
        return None
    if options.check_layout or (options.align and mine != theirs):
        return None
    mask = _sample("bool", ()) if has_mask else None
    case = TensorComparison(_sample(actual, mine), _sample(expected, theirs), options, mask)
    if case.differences or case.pair is None:
        return None
    types = case.pair.actual.dtype, case.pair.expected.dtype
    if types != case.types:
        return None
    tolerance = case.tolerance
    return _Recipe(tolerance, plan_for(*types, tolerance.criterion), tolerance.telling_peak())


def _sample(name: str, names: Names) -> ArrayView:
    return ArrayView(np.ones((1,) * len(names), DTYPES[name].carrier), DTYPES[name], names)
