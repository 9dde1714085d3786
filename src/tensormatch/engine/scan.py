"""The entry to the engine: `screen` a pair for its verdict, or `measure` it for statistics.

Both send the pair to where its values are: the host, a GPU, sparse storage or several ranks.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.engine import sparse
from tensormatch.engine.cpu import host
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan, plan_for
from tensormatch.engine.slices.sums import Slicing
from tensormatch.engine.statistics import SQUARABLE, Screening, Statistics, unit_for

Scanner = Callable[[Pair, Plan], Statistics]
"""Runs one pass of `measure`: `measure_here`, or `Cluster.measure` on an executor's workers."""


def screen(pair: Pair, criterion: Criterion) -> Screening:
    """The verdict, by the least work: at the speed of memory, and stopping at a mismatch.

    A limit on the tensor as a whole needs statistics, so it takes a full `measure`.
    """
    if (allowance := criterion.allowance) is not None:
        if allowance.shape != pair.shape:
            return screen(pair, criterion.per_value())
        found = slice_sums(pair, criterion, allowance.slicing, allowance.unit)
        spared = not criterion.outliers or passes(pair, criterion.per_value())
        return Screening(allowance.margin(found).passed and spared, found.peak)
    if not criterion.needs_statistics:
        result = _screen_here(pair, plan_for(pair.actual.dtype, pair.expected.dtype, criterion))
        if result.passed or not criterion.outliers:
            return result
    found = measure(pair, criterion)
    return Screening.of_pass(found) if criterion.accepts(found) else Screening(False)


def passes(pair: Pair, criterion: Criterion) -> bool:
    """Whether the pair passes a `screen`."""
    return screen(pair, criterion).passed


def _screen_here(pair: Pair, plan: Plan) -> Screening:
    if pair.actual.sharded or pair.expected.sharded:
        from tensormatch.engine import dtensor  # It imports PyTorch.

        return dtensor.screen(pair, lambda shard: _screen_here(shard, plan))
    return engine_for(pair, plan).screen(pair, plan)


def measure_here(pair: Pair, plan: Plan) -> Statistics:
    """The `Scanner` that runs in this process."""
    if pair.actual.sharded or pair.expected.sharded:
        from tensormatch.engine import dtensor  # It imports PyTorch.

        return dtensor.measure(pair, lambda shard: measure_here(shard, plan))
    engine = engine_for(pair, plan)
    return engine.measure(pair, plan) if plan.slicing is None else engine.slice_sums(pair, plan)


def measure(pair: Pair, criterion: Criterion, scanner: Scanner = measure_here) -> Statistics:
    """Counts, worst values, sums and the places of the mismatches, in one pass."""
    types, criterion = (pair.actual.dtype, pair.expected.dtype), criterion.per_value()
    found = scanner(pair, plan_for(*types, criterion))
    top = max(found.peak, float(found.max_abs))
    if top and not 1 / SQUARABLE < top < SQUARABLE:  # The squares were out of range, so rescale.
        found = scanner(pair, plan_for(*types, criterion, unit_for(top)))
    return found


def slice_sums(
    pair: Pair, criterion: Criterion, slicing: Slicing, unit: float, scanner: Scanner = measure_here
) -> Statistics:
    """The sums of each slice of each axis, in one pass. Of ``criterion``, no limit applies."""
    reading = Criterion(equal_nan=criterion.equal_nan, gain=criterion.gain, bias=criterion.bias)
    plan = plan_for(pair.actual.dtype, pair.expected.dtype, reading, unit)
    return scanner(pair._replace(extra_atol=None), plan._replace(slicing=slicing))


def mismatches(pair: Pair, criterion: Criterion, box: Box | None = None) -> np.ndarray:
    """A flag for each value in ``box``, true at mismatches. For small pieces: it uses the host."""
    if box is not None:
        pair = pair.rearranged(lambda view: view.crop(box))
    flags = np.zeros(pair.shape, bool)
    plan = plan_for(pair.actual.dtype, pair.expected.dtype, criterion.per_value())
    host.measure(pair, plan, flags)
    return flags


def engine_for(pair: Pair, plan: Plan) -> ModuleType:
    """The module whose ``screen``, ``measure`` and ``slice_sums`` suit an unsharded pair."""
    actual, expected = pair.actual, pair.expected
    if actual.gpu or expected.gpu:
        device = _device_engine()
        if device is not None and device.accepts(pair, plan):
            return device
    elif actual.sparse and expected.sparse and pair.frame is None:
        return sparse
    return host


@cache
def _device_engine() -> ModuleType | None:
    try:
        import triton  # noqa: F401
    except ImportError:
        return None
    from tensormatch.engine.gpu import device  # It imports Triton.

    return device
