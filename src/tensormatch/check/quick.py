"""A short cut for the commonest call: two small arrays, or two floats, that clearly match.

On a few values, building a `Case` takes longer than the arithmetic. This only ever says yes;
anything in doubt takes the full route.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from tensormatch.backends.numbers import Numbers
from tensormatch.check import tolerances
from tensormatch.check.options import Options
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView
from tensormatch.engine.host import SMALL
from tensormatch.engine.loops import loop_for
from tensormatch.engine.numpy_loop import UNCLEAR, NumpyLoop, numpy_loop, same_bytes
from tensormatch.engine.plan import Plan, plan_for

_COMPILE_FROM = 1 << 13
"""Below this size even a loaded kernel saves too little to be worth asking for."""


class _Prepared(NamedTuple):
    tolerance: tolerances.Tolerance
    plan: Plan
    loop: NumpyLoop
    telling: float
    """Above this peak, neither the cap on ``atol`` nor the warning of a weak check applies."""


def arrays_match(actual: object, expected: object, options: Options) -> bool | None:
    """``options`` must be `Options.plain`. ``None`` tells that some value is probably wrong."""
    if not (isinstance(actual, ArrayView) and isinstance(expected, ArrayView)):
        return False
    if type(actual) is Numbers or type(expected) is Numbers:
        floats = actual.dtype is expected.dtype is DTYPES["float64"]
        if not floats or getattr(actual, "mixed", False):  # Any others take the other's type.
            return False
    a, e = actual.data, expected.data
    if not (0 < a.size <= SMALL and a.shape == e.shape and actual.names == expected.names):
        return False
    if (
        actual.present
        or expected.present
        or actual.labels
        or not (a.dtype.isnative and e.dtype.isnative)
    ):
        return False
    prepared = _prepare(actual.dtype.name, expected.dtype.name, options)
    if prepared is None:
        return False
    tolerance, plan, loop, telling = prepared
    a, e = a.ravel(), e.ravel()
    if plan.bytewise:
        first = expected.dtype.decode(e[:1]).item() if expected.dtype.grid else 0
        return first == first and same_bytes(a, e)  # If all are NaN, the check is weak.
    if plan.traits.bitwise:
        return False
    chosen = loop if a.size < _COMPILE_FROM else loop_for(plan.traits, "screen", a.size)
    peak = chosen.screen(a, e, plan.limits)
    if peak == UNCLEAR:
        return None
    if 0 < peak <= telling and not options.outliers and (capped := tolerance.capped(peak)):
        return chosen.screen(a, e, plan_for(actual.dtype, expected.dtype, capped).limits) > 0
    return peak > telling


def floats_match(actual: float, expected: float, options: Options) -> bool:
    prepared = _prepare("float64", "float64", options)
    if prepared is None or prepared.plan.traits.bitwise:
        return False
    limits, rules = prepared.plan.limits, prepared.loop.rules
    clear = rules.clearly_close(actual, 0.0, expected, 0.0, limits.screen_rtol, limits.screen_atol)
    return clear and abs(expected) > prepared.telling


def _prepared(actual: str, expected: str, options: Options) -> _Prepared | None:
    if actual not in DTYPES or expected not in DTYPES:
        return None
    if actual != expected and (options.check_dtype or options.bitwise):
        return None
    if options.check_stride or options.check_layout or options.max_rel_l2 is not None:
        return None
    types = DTYPES[actual], DTYPES[expected]
    tolerance = tolerances.resolve(*types, options)
    plan = plan_for(*types, tolerance.criterion)
    return _Prepared(tolerance, plan, numpy_loop(plan.traits), tolerance.telling_peak())


_prepare: Callable[..., _Prepared | None] = lru_cache(maxsize=256)(_prepared)
"""Plain options hold no mask or baseline, so they can be a key."""
