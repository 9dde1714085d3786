"""Scans on the host: feeds the flat blocks of a pair to a loop, and merges what it finds."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from tensormatch.core.boxes import Box, extent, moved, whole
from tensormatch.engine.cpu import threads
from tensormatch.engine.cpu.cutting import SMALL, cut, in_storage_order, is_one_block
from tensormatch.engine.cpu.flattening import flat, raveled
from tensormatch.engine.cpu.jit.policy import Loop, Method, loop_for
from tensormatch.engine.cpu.numpy_loop import UNCLEAR, WRONG, numpy_loop
from tensormatch.engine.locations import add_block
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.statistics import Statistics


def decide(pair: Pair, plan: Plan) -> float:
    """The peak (see `scan.screen`) if every value matches; `UNCLEAR` at the first miss."""
    size = pair.actual.size
    if size <= SMALL:
        return decide_flat(*flat(pair)[:2], _widened(plan, pair)) if size else 0.0
    pair = in_storage_order(pair)
    loop = numpy_loop(plan.traits) if pair.extra_atol else _first_loop(plan, size)
    block = max(loop.block, 1 << 20) if plan.bytewise and not pair.extra_atol else loop.block
    if is_one_block(pair, block):
        return decide_flat(*flat(pair)[:2], plan, loop)

    def work(boxes: Iterator[Box]) -> float:
        return _highest(
            decide_flat(*flat(pair, box)[:2], _widened(plan, pair, box), loop) for box in boxes
        )

    return _highest(threads.share(work, *cut(pair, block)))


def decide_flat(
    actual: np.ndarray, expected: np.ndarray, plan: Plan, loop: Loop | None = None
) -> float:
    """`decide` for one block: by its bytes or a screen if they can tell, else by the exact rule."""
    traits, limits, bytewise = plan
    size = actual.size
    first = loop or _first_loop(plan, size)
    if bytewise and first.same(actual, expected):
        return 0.0
    if not traits.bitwise and not (bytewise and size > SMALL):
        screen = _loop(plan, "screen", size).screen if bytewise else first.screen
        if (peak := screen(actual, expected, limits)) != UNCLEAR:
            return UNCLEAR if peak == WRONG else peak
    if size > SMALL:  # The doubt may well lie in one piece.
        starts = range(0, size, SMALL)
        pieces = ((actual[at : at + SMALL], expected[at : at + SMALL]) for at in starts)
        return _highest(decide_flat(*piece, plan, first) for piece in pieces)
    sums = _loop(plan, "tally", size).tally(actual, expected, limits, np.zeros(size, bool))
    return UNCLEAR if sums.mismatched else sums.peak


def _highest(peaks: Iterable[float]) -> float:
    """Stops at the first that is `UNCLEAR`."""
    highest = 0.0
    for peak in peaks:
        if peak == UNCLEAR:
            return UNCLEAR
        highest = max(highest, peak)
    return highest


def tally(pair: Pair, plan: Plan, flags: np.ndarray | None = None) -> Statistics:
    """Everything about a pair's values. Also sets ``flags``, of its shape, at the mismatches."""
    loop = numpy_loop(plan.traits) if pair.extra_atol else _loop(plan, "tally", pair.actual.size)
    shape, origin = pair.placed()

    def work(boxes: Iterator[Box]) -> Statistics:
        found = Statistics(shape, unit=plan.limits.unit)
        for box in boxes:
            actual, expected, count = flat(pair, box)
            marks = np.zeros(actual.size, bool)
            sums = loop.tally(actual, expected, _widened(plan, pair, box).limits, marks)
            found.count += count
            add_block(found, sums, moved(box, origin), actual, expected, marks, plan.traits)
            if flags is not None and sums.mismatched:
                flags[box] = marks.reshape(extent(box))
        return found

    if 0 < pair.actual.size <= SMALL:
        return work(iter([whole(pair.shape)]))
    return reduce(Statistics.merge, threads.share(work, *cut(pair, loop.block)))


def _first_loop(plan: Plan, size: int) -> Loop:
    return _loop(plan, "same" if plan.bytewise else "screen", size)


def _loop(plan: Plan, method: Method, size: int) -> Loop:
    if type(plan.limits.atol) is np.ndarray or (plan.traits.bitwise and method == "screen"):
        return numpy_loop(plan.traits)
    return loop_for(plan.traits, method, size)


def _widened(plan: Plan, pair: Pair, box: Box | None = None) -> Plan:
    """With the extra_atol of the values in ``box``, if the pair has any."""
    if pair.extra_atol is None:
        return plan
    extra_atol = pair.extra_atol.dtype.decode(raveled(pair.extra_atol, box))
    return plan._replace(limits=plan.limits.widened(extra_atol))
