"""Scans on the host: cuts a pair into blocks, flattens each, and feeds them to a loop."""

import math
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from tensormatch.core.boxes import Box, extent, moved, storage_order, tiles, whole
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import threads
from tensormatch.engine.loops import Loop, Method, loop_for
from tensormatch.engine.numpy_loop import UNCLEAR, WRONG, numpy_loop
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.spots import add_block
from tensormatch.engine.tally import Tally

SMALL = 1 << 16
"""A pair of up to this many values is one block."""
_COPIED = 1 << 18
"""The most values in a block that has to be copied: the copy should stay in the core's cache."""
_ALONE = 6 << 20
"""Bytes that one core screens from its cache in the time that it takes to wake another."""
_BUDGET = 32 << 20
"""Bytes that the blocks of all threads may take together."""
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def decide(pair: Pair, plan: Plan) -> float:
    """The peak (see `scan.decide`) if every value matches; `UNCLEAR` at the first miss."""
    size = pair.actual.size
    if size <= SMALL:
        return decide_flat(*flat(pair)[:2], _widened(plan, pair)) if size else 0.0
    pair = _in_storage_order(pair)
    loop = numpy_loop(plan.traits) if pair.slack else _first_loop(plan, size)
    block = max(loop.block, 1 << 20) if plan.bytewise and not pair.slack else loop.block
    if size <= min(block, _ALONE // _width(pair)) and not _copied(pair):
        return decide_flat(*flat(pair)[:2], plan, loop)

    def work(boxes: Iterator[Box]) -> float:
        peak = 0.0
        for box in boxes:
            top = decide_flat(*flat(pair, box)[:2], _widened(plan, pair, box), loop)
            if top == UNCLEAR:
                return UNCLEAR
            peak = max(peak, top)
        return peak

    peaks = threads.share(work, *cut(pair, block))
    return UNCLEAR if UNCLEAR in peaks else max(peaks)


def decide_flat(
    actual: np.ndarray, expected: np.ndarray, plan: Plan, loop: Loop | None = None
) -> float:
    """`decide` for one block."""
    traits, limits, bytewise = plan
    loop = loop or _first_loop(plan, actual.size)
    if bytewise:
        if loop.same(actual, expected):
            return 0.0
        loop = _loop(plan, "screen", actual.size)
    peak = UNCLEAR if traits.bitwise else loop.screen(actual, expected, limits)
    if peak != UNCLEAR:
        return UNCLEAR if peak == WRONG else peak
    # A value is close to its limit, NaN, or wrong. The exact rule tells which, piece by piece.
    peak = 0.0
    for start in range(0, actual.size, SMALL):
        a, e = actual[start : start + SMALL], expected[start : start + SMALL]
        again = a.size < actual.size and not traits.bitwise
        if not again or (top := loop.screen(a, e, limits)) < 0:
            sums = _loop(plan, "tally", a.size).tally(a, e, limits, np.zeros(a.size, bool))
            if sums.mismatched:
                return UNCLEAR
            top = sums.peak
        peak = max(peak, top)
    return peak


def tally(pair: Pair, plan: Plan, flags: np.ndarray | None = None) -> Tally:
    """Everything about a pair's values. Also sets ``flags``, of its shape, at the mismatches."""
    loop = numpy_loop(plan.traits) if pair.slack else _loop(plan, "tally", pair.actual.size)
    shape, origin = pair.placed()

    def work(boxes: Iterator[Box]) -> Tally:
        found = Tally(shape, unit=plan.limits.unit)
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
    return reduce(Tally.merge, threads.share(work, *cut(pair, loop.block)))


def _first_loop(plan: Plan, size: int) -> Loop:
    return _loop(plan, "same" if plan.bytewise else "screen", size)


def _loop(plan: Plan, method: Method, size: int) -> Loop:
    if type(plan.limits.atol) is np.ndarray or (plan.traits.bitwise and method == "screen"):
        return numpy_loop(plan.traits)
    return loop_for(plan.traits, method, size)


def flat(pair: Pair, box: Box | None = None) -> tuple[np.ndarray, np.ndarray, int]:
    """Both sides of a box in row-major order, and how many of their values count."""
    if box and pair.actual.sequential and pair.expected.sequential and pair.actual.size > SMALL:
        # Two compressed streams cannot be shared out by block, but each can have a thread.
        actual, expected = threads.both(partial(_raveled, box=box), pair.actual, pair.expected)
    else:
        actual, expected = _raveled(pair.actual, box), _raveled(pair.expected, box)
    if pair.mask is None:
        return actual, expected, actual.size
    return masked(actual, expected, _raveled(pair.mask, box))


def masked(
    actual: np.ndarray, expected: np.ndarray, keep: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Both blocks with zeros where ``keep`` is false, and how many values are kept."""
    count = int(np.count_nonzero(keep))
    if count == keep.size:
        return actual, expected, count
    return _zeroed(actual, keep), _zeroed(expected, keep), count


def _widened(plan: Plan, pair: Pair, box: Box | None = None) -> Plan:
    """With the slack of the values in ``box``, if the pair has any."""
    if pair.slack is None:
        return plan
    slack = pair.slack.dtype.decode(_raveled(pair.slack, box))
    return plan._replace(limits=plan.limits.widened(slack))


def _raveled(view: View, box: Box | None) -> np.ndarray:
    block = view.read(box)
    if block.size >= 1 << 14 and block.strides[-1] and block.strides[-1] % 512 == 0:
        block = _padded(block)
    return block.ravel()


def _padded(block: np.ndarray) -> np.ndarray:
    """A copy in the same storage order whose last axis steps by an odd number of cache lines.

    Steps of a power of two all fall into one set of the cache, and a transposing copy straight
    from such a block is ten to a hundred times slower than these two.
    """
    order = storage_order(block.strides)
    stored = block.transpose(order)
    outer = stored.shape[: order.index(block.ndim - 1) + 1]
    inner = stored.size // math.prod(outer)
    room = (-(-inner * block.itemsize // 64) | 1) * 64 // block.itemsize if inner > 8 else inner
    copy = np.empty((*outer, room), block.dtype)[..., :inner].reshape(stored.shape)
    copy[...] = stored
    return copy.transpose(np.argsort(order))


def _zeroed(block: np.ndarray, keep: np.ndarray) -> np.ndarray:
    if block.itemsize in _WORDS and block.dtype.kind in "biufc":
        # Unlike `where`, a product has no branch to mispredict.
        return (block.view(_WORDS[block.itemsize]) * keep).view(block.dtype)
    return np.where(keep, block, np.zeros((), block.dtype))


def _order(view: View) -> tuple[int, ...]:
    strides = view.strides
    return tuple(range(len(view.shape))) if strides is None else storage_order(strides)


def _leader(pair: Pair) -> tuple[View, View]:
    """The side whose storage order the scan follows, and the other."""
    if pair.expected.sequential or 0 in (pair.actual.strides or ()):
        return pair.expected, pair.actual
    return pair.actual, pair.expected


def _in_storage_order(pair: Pair) -> Pair:
    """With axes permuted so that a side needs no copy. Indices then no longer mean anything."""
    if not _copied(pair):
        return pair
    order = _order(_leader(pair)[0])
    return pair if list(order) == sorted(order) else pair.rearranged(lambda v: v.permute(order))


def cut(pair: Pair, limit: int) -> tuple[Iterator[Box], int]:
    """The blocks of a pair, and how many threads should share them."""
    leader, other = _leader(pair)
    workers = 1 if leader.sequential or other.sequential else threads.cores()
    if _copied(pair):
        limit = min(limit, _COPIED)
    if leader.device != "cpu" or other.device != "cpu":
        workers = 1  # Only the caller's thread is on the caller's stream.
    width = 1 + _width(pair)
    workers = min(workers, -(-leader.size // _COPIED), 4 if limit <= SMALL else workers)
    limit = min(limit, _BUDGET // (max(workers, 1) * width), max(leader.size // 8, _COPIED))
    orders = [_order(leader)] if leader.sequential else [_order(leader), _order(other)]
    return tiles(pair.shape, limit, *orders, grain=leader.grain or other.grain), workers


def _width(pair: Pair) -> int:
    return pair.actual.dtype.carrier.itemsize + pair.expected.dtype.carrier.itemsize or 1


def _copied(pair: Pair) -> bool:
    return pair.mask is not None or not (in_place(pair.actual) and in_place(pair.expected))


def in_place(view: View) -> bool:
    """Whether row-major blocks come without a copy, as they do from mapped files."""
    if isinstance(view, ArrayView):
        return view.data.flags.c_contiguous and view.data.dtype.isnative
    return view.mapped
