"""Scans on the host: feeds the flat blocks of a pair to a loop, and merges what it finds."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from tensormatch.core.boxes import Box, extent, moved, whole
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import View
from tensormatch.engine.cpu import blocks, threads
from tensormatch.engine.cpu.blocks import SMALL
from tensormatch.engine.cpu.jit.policy import loop_for
from tensormatch.engine.cpu.numpy_loop import Loop, Method, numpy_loop
from tensormatch.engine.locations import add_block
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.slices.sums import Sheet, aligned_boxes, no_sums
from tensormatch.engine.statistics import Screening, Statistics

_SAMPLED = 61


def screen(pair: Pair, plan: Plan) -> Screening:
    """Whether every value matches. It stops at the first block with a mismatch."""
    size = pair.actual.size
    if not size:
        return Screening(True)
    if pair.extra_atol:
        plan = _for_extra_atol(plan, pair.extra_atol)
    loop = _loop(plan, "same" if plan.bytewise else "screen", size)
    if size > SMALL:
        pair = blocks.in_storage_order(pair)
    limit = max(loop.block, 1 << 20) if plan.bytewise else loop.block
    if size <= SMALL or blocks.is_one_block(pair, limit):
        return _screen_box(pair, plan, loop, None)
    screen_box = partial(_screen_box, pair, plan, loop)

    def work(boxes: Iterator[Box]) -> Screening:
        return Screening.of_all(map(screen_box, boxes))

    return Screening.of_all(threads.share(work, *blocks.cut(pair, limit)))


def _screen_box(pair: Pair, plan: Plan, loop: Loop, box: Box | None) -> Screening:
    actual, expected, _ = blocks.read_block(pair, box)
    return _screen_block(actual, expected, _widened(plan, pair, box), loop)


def _screen_block(actual: np.ndarray, expected: np.ndarray, plan: Plan, loop: Loop) -> Screening:
    """Try the cheap tests first: equal bytes, then clear closeness, then the exact rule."""
    size = actual.size
    if plan.bytewise and loop.same(actual, expected):
        return Screening(True, nans=size if _may_be_mostly_nan(expected, plan) else 0)
    if not plan.traits.bitwise and not (plan.bytewise and size > SMALL):
        screening_loop = _loop(plan, "screen", size) if plan.bytewise else loop
        if (clear := screening_loop.screen(actual, expected, plan.limits)).passed:
            return clear
    if size > SMALL:  # The doubtful values are often in one piece, so the others stay cheap.
        pieces = (slice(start, start + SMALL) for start in range(0, size, SMALL))
        return Screening.of_all(
            _screen_block(actual[piece], expected[piece], _narrowed(plan, piece), loop)
            for piece in pieces
        )
    flags = np.zeros(size, bool)
    sums = _loop(plan, "measure", size).measure(actual, expected, plan.limits, flags)
    return Screening(False) if sums.mismatched else Screening.of_pass(sums)


def _may_be_mostly_nan(block: np.ndarray, plan: Plan) -> bool:
    """Whether any of a few values is NaN. The odd step keeps them from lying in one column."""
    dtype = plan.traits.expected
    if dtype.grid is None:
        return False
    sample = dtype.decode(block[:: block.size // _SAMPLED | 1])
    return bool(np.count_nonzero(sample != sample))


def measure(pair: Pair, plan: Plan, flags: np.ndarray | None = None) -> Statistics:
    """The pair's statistics. If given ``flags`` of its shape, it sets them at the mismatches."""
    if pair.extra_atol:
        plan = _for_extra_atol(plan, pair.extra_atol)
    loop = _loop(plan, "measure", pair.actual.size)
    shape, origin = pair.placed()

    def work(boxes: Iterator[Box]) -> Statistics:
        found = Statistics(shape, unit=plan.limits.unit)
        unmarked = np.zeros(0, bool)
        for box in boxes:
            actual, expected, compared = blocks.read_block(pair, box)
            if unmarked.size < actual.size:
                unmarked = np.zeros(actual.size, bool)
            marks = unmarked[: actual.size]
            sums = loop.measure(actual, expected, _widened(plan, pair, box).limits, marks)
            found.count += compared
            add_block(found, sums, moved(box, origin), actual, expected, marks, plan.traits)
            if flags is not None and sums.mismatched:
                flags[box] = marks.reshape(extent(box))
            if sums.mismatched:
                marks.fill(False)
        return found

    return _merged(work, pair, loop.block)


def slice_sums(pair: Pair, plan: Plan) -> Statistics:
    """The sums of each slice of each axis, which the plan's slicing asks for."""
    loop, slicing = _loop(plan, "slice_sums", pair.actual.size), plan.slicing
    shape, origin = pair.placed()
    assert slicing is not None

    def work(boxes: Iterator[Box]) -> Statistics:
        found = Statistics(shape, unit=plan.limits.unit, slices=(sums := no_sums(shape)))
        for box in (part for tile in boxes for part in aligned_boxes(tile, shape, origin)):
            actual, expected, _ = blocks.read_block(pair, box)
            sheet = Sheet(moved(box, origin), shape)
            lines = sheet.lines(slicing)
            found.add_extremes(
                loop.slice_sums(actual, expected, plan.limits, slicing.cutoffs, lines)
            )
            sheet.add_to(sums, lines)
        return found

    # Each block's columns are folded in Python, so a loop that takes large blocks gets larger ones.
    return _merged(work, pair, loop.block * (4 if loop.block > SMALL else 1))


def _merged(work: Callable[[Iterator[Box]], Statistics], pair: Pair, limit: int) -> Statistics:
    if 0 < pair.actual.size <= SMALL:
        return work(iter([whole(pair.shape)]))
    return reduce(Statistics.merge, threads.share(work, *blocks.cut(pair, limit)))


def _loop(plan: Plan, method: Method, size: int) -> Loop:
    if plan.traits.bitwise and method == "screen":
        return numpy_loop(plan.traits)
    return loop_for(plan.traits, method, size)


def _for_extra_atol(plan: Plan, extra_atol: View) -> Plan:
    dtype = DTYPES["float64" if extra_atol.dtype.bits > 32 else "float32"]
    return plan._replace(traits=plan.traits._replace(extra_atol=dtype), bytewise=False)


def _widened(plan: Plan, pair: Pair, box: Box | None = None) -> Plan:
    """The plan with the pair's `extra_atol` in ``box`` added, if it has any."""
    if pair.extra_atol is None or plan.traits.extra_atol is None:
        return plan
    extra_atol = pair.extra_atol.dtype.decode(blocks.raveled(pair.extra_atol, box))
    extra_atol = extra_atol.astype(plan.traits.extra_atol.carrier, copy=False)
    return plan._replace(limits=plan.limits._replace(extra_atol=extra_atol))


def _narrowed(plan: Plan, piece: slice) -> Plan:
    """A block's plan for a piece of that block."""
    if plan.limits.extra_atol is None:
        return plan
    return plan._replace(limits=plan.limits._replace(extra_atol=plan.limits.extra_atol[piece]))
