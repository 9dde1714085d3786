"""The engine's entrance: sends a pair to wherever its values are best scanned."""

import math
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.engine import weighing
from tensormatch.engine.cpu import host
from tensormatch.engine.cpu.numpy_loop import UNCLEAR
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan, plan_for
from tensormatch.engine.statistics import SQUARABLE, Statistics

Scanner = Callable[[Pair, Plan], Statistics]


def screen(pair: Pair, criterion: Criterion) -> float | None:
    """The least work that gives the verdict: ``None`` for a mismatch.

    For a match it gives the *peak*, the largest finite ``|expected|``. That may be too low for
    complex values, where it is their largest part, and in a test for equality, which skips it.
    """
    if criterion.max_rel_l2 is None:
        plan = plan_for(pair.actual.dtype, pair.expected.dtype, criterion)
        peak = engine_for(pair, plan).decide(pair, plan)
        if peak != UNCLEAR:
            return peak
        if not criterion.outliers:
            return None
    found = weigh(pair, criterion)
    return found.peak if criterion.accepts(found) else None


def weigh(pair: Pair, criterion: Criterion) -> Statistics:
    """Enough of a `measure` for a verdict on the whole: it may lack places and relative errors."""
    plan = plan_for(pair.actual.dtype, pair.expected.dtype, criterion)
    return weighing.weigh(pair, plan) or measure(pair, criterion)


def passes(pair: Pair, criterion: Criterion) -> bool:
    """Whether the pair matches: at the speed of memory, and with an early exit on the host."""
    return screen(pair, criterion) is not None


def tally(pair: Pair, plan: Plan) -> Statistics:
    return engine_for(pair, plan).tally(pair, plan)


def measure(pair: Pair, criterion: Criterion, scanner: Scanner = tally) -> Statistics:
    """Counts, worst values, sums and the places of the mismatches, in one pass."""
    types = pair.actual.dtype, pair.expected.dtype
    found = scanner(pair, plan_for(*types, criterion))
    top = max(found.peak, float(found.max_abs))
    if top and not 1 / SQUARABLE < top < SQUARABLE:
        unit = math.ldexp(1.0, min(-math.frexp(top)[1], 1000))
        found = scanner(pair, plan_for(*types, criterion, unit))
    return found


def mismatches(pair: Pair, criterion: Criterion, box: Box | None = None) -> np.ndarray:
    """A flag for each value in ``box``, true at mismatches. For small pieces: it uses the host."""
    if box is not None:
        pair = pair.rearranged(lambda view: view.crop(box))
    flags = np.zeros(pair.shape, bool)
    host.tally(pair, plan_for(pair.actual.dtype, pair.expected.dtype, criterion), flags)
    return flags


def engine_for(pair: Pair, plan: Plan) -> Any:
    """A module with `host`'s ``decide`` and ``tally``."""
    actual, expected = pair.actual, pair.expected
    if actual.sharded or expected.sharded:
        from tensormatch.engine import dtensor

        return dtensor
    if actual.gpu or expected.gpu:
        device = _device_engine()
        if device is not None and device.accepts(pair, plan):
            return device
    elif actual.sparse and expected.sparse and pair.mask is None and pair.frame is None:
        from tensormatch.engine import sparse

        return sparse
    return host


@cache
def _device_engine() -> ModuleType | None:
    try:
        import triton  # noqa: F401
    except ImportError:
        return None
    from tensormatch.engine.gpu import device

    return device
