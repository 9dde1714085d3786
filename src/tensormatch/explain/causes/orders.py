"""Moves along single axes: shifts, flips and other orders of the slices.

An order is an array: expected's slice ``i`` is actual's slice ``order[i]``.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from tensormatch.core.boxes import row_major_strides
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.pair import Pair
from tensormatch.explain.causes.moves import Moves, with_actual
from tensormatch.explain.evidence import FEW_EVIDENCE_BITS, Evidence, guess
from tensormatch.explain.sample import abs_error, values_at
from tensormatch.explain.where.axes import Axis, divisors, slab
from tensormatch.report.findings import Cause

_SHIFTS = np.array([sign * n for n in (*range(1, 17), 32, 64) for sign in (1, -1)])
LONGEST = 1 << 18
"""An order is spelled out as an array for axes up to this size."""
_LISTED = 1024
"""The longest order that goes into a cause's parameters."""


def along_axes(evidence: Evidence) -> Iterator[Moves]:
    """The flips, shifts and interleavings. Flips come first, and so win ties."""
    points, strides = evidence.anchor_points, row_major_strides(evidence.shape)
    flat = np.ravel_multi_index(points, evidence.shape)
    axes = [axis for axis in evidence.axes if axis.size > 1]
    flips = {
        axis: (axis.size - 1 - 2 * points[axis.number]) * strides[axis.number] for axis in axes
    }
    sets: list[tuple[Axis, ...]] = [(axis,) for axis in axes]
    sets += itertools.combinations(axes[-4:], 2)
    if len(axes) > 2:
        sets.append(tuple(axes))
    offsets = [sum((flips[axis] for axis in flipped), flat) for flipped in sets]
    yield Moves(np.array(offsets), lambda row: [_test_flip(evidence, sets[row])])

    for axis in axes:
        n, index, stride = axis.size, points[axis.number], strides[axis.number]
        shifts = _SHIFTS[: n - 1]
        if n > 2:
            moved = (index + shifts[:, None]) % n - index
            yield Moves(flat + moved * stride, partial(_test_shift, evidence, axis, shifts))
    for axis in axes:
        n, index, stride = axis.size, points[axis.number], strides[axis.number]
        if n % 2 == 0 and 4 <= n <= LONGEST:
            interleavings, group, ways = _interleavings(n)
            moved = interleaved(index, group, ways) - index
            yield Moves(
                flat + moved * stride, partial(_test_interleaving, evidence, axis, interleavings)
            )
    if len(axes) > 1:
        offsets = (flat + _SHIFTS[:8, None]) % evidence.size
        yield Moves(offsets, partial(_test_flat_shift, evidence))


@lru_cache(maxsize=64)
def _interleavings(size: int) -> tuple[list[tuple[int, int]], np.ndarray, np.ndarray]:
    """The groups and ways of `interleaved` that suit an axis: as pairs, and as two columns."""
    groups = sorted({size, *(2 * half for half in divisors(size // 2, 256))}, reverse=True)
    interleavings = [(group, ways) for group in groups for ways in sorted({2, group // 2})]
    columns = np.array(interleavings).T[:, :, None]
    return interleavings, columns[0], columns[1]


def _moved_slab(pair: Pair, axis: int, start: int, stop: int, source: int) -> Pair:
    """Expected's slices from ``start`` to ``stop``, against actual's from ``source`` on."""
    box = slab(pair.shape, axis, start, stop)
    origin = slab(pair.shape, axis, source, source + stop - start)
    part = pair.rearranged(lambda view: view.crop(box))._replace(actual=pair.actual)
    return with_actual(part, lambda view: view.crop(origin), pair.extra_atol)


def _errors_if_moved(evidence: Evidence, moved: dict[int, np.ndarray]) -> np.ndarray:
    """The sample's errors if actual is read at other indices of some axes."""
    points = tuple([moved.get(axis, at) for axis, at in enumerate(evidence.sample.points)])
    return abs_error(values_at(evidence.actual, points), evidence.sample.expected)


def _test_flip(evidence: Evidence, axes: Sequence[Axis]) -> Cause | None:
    points = evidence.sample.points
    left = _errors_if_moved(
        evidence, {axis.number: axis.size - 1 - points[axis.number] for axis in axes}
    )
    return evidence.test(
        reversal(axes), left, _flipped(evidence.pair, axes), needed=FEW_EVIDENCE_BITS
    )


def _flipped(pair: Pair, axes: Sequence[Axis]) -> Iterator[Pair]:
    actual: View = pair.actual
    if not axes:
        yield pair
    elif isinstance(actual, ArrayView):
        data = np.flip(actual.data, tuple(axis.number for axis in axes))
        yield pair._replace(actual=ArrayView(data, actual.dtype))
    else:
        k, size = axes[0].number, axes[0].size
        for start in range(0, size, LONGEST):
            stop = min(start + LONGEST, size)
            part = _moved_slab(pair, k, start, stop, size - stop)
            backwards = methodcaller("select", k, np.arange(stop - start)[::-1].copy())
            yield from _flipped(with_actual(part, backwards), axes[1:])


def _rolled(pair: Pair, axis: int, by: int) -> list[Pair]:
    size = pair.shape[axis]
    cut = size - by % size
    return [_moved_slab(pair, axis, 0, cut, size - cut), _moved_slab(pair, axis, cut, size, 0)]


def _test_shift(
    evidence: Evidence, axis: Axis, shifts: np.ndarray, row: int
) -> Iterator[Cause | None]:
    by, k = int(shifts[row]), axis.number
    index = evidence.sample.points[k] + by
    left = _errors_if_moved(evidence, {k: index % axis.size})
    wrapped = (index < 0) | (index >= axis.size)
    yield _test_roll(evidence, shift(axis, by), left, wrapped, _rolled(evidence.pair, k, by), by)


def _test_flat_shift(evidence: Evidence, row: int) -> Iterator[Cause | None]:
    by = int(_SHIFTS[row])
    index = np.ravel_multi_index(evidence.sample.points, evidence.shape) + by
    left = _errors_if_moved(
        evidence, dict(enumerate(np.unravel_index(index % evidence.size, evidence.shape)))
    )
    text = f"every value lies {abs(by)} {'later' if by > 0 else 'earlier'} in row-major order"
    fix = f"roll(actual, {-by})"
    cause = guess("shifted", f"{text}, as when a pointer is off", fix, axis=None, by=by)
    parts = _rolled(evidence.pair.rearranged(lambda view: view.reshape((evidence.size,))), 0, by)
    yield _test_roll(evidence, cause, left, (index < 0) | (index >= evidence.size), parts, by)


def _test_roll(
    evidence: Evidence,
    cause: Cause,
    left: np.ndarray,
    wrapped: np.ndarray,
    parts: list[Pair],
    by: int,
) -> Cause | None:
    """Test a shift. One that does not wrap around cannot be undone, so it stays a hint."""
    body, edge = parts if by > 0 else parts[::-1]
    if evidence.passes([(edge, evidence.criterion)]) is not False:
        return evidence.test(cause, left, [edge, body], needed=FEW_EVIDENCE_BITS)
    rest = evidence.test(cause, np.where(wrapped, 0, left), [body])
    if rest is None or not rest.verified or 2 * np.count_nonzero(wrapped) > len(wrapped):
        return evidence.test(cause, left, [edge, body])
    end = "last" if by > 0 else "first"
    if abs(by) > 1:
        end += f" {abs(by)}"
    text = f"{cause.text}; all match but expected's {end}, which did not wrap around"
    return guess(cause.kind, text, None, **cause.parameters)


def _test_interleaving(
    evidence: Evidence, axis: Axis, interleavings: list[tuple[int, int]], row: int
) -> Iterator[Cause | None]:
    order = interleaved(np.arange(axis.size), *interleavings[row])
    yield test_order(
        evidence, axis, order, interleaving(axis, *interleavings[row]), FEW_EVIDENCE_BITS
    )


def test_order(
    evidence: Evidence, axis: Axis, order: np.ndarray, cause: Cause | None = None, needed: float = 0
) -> Cause | None:
    k = axis.number
    if cause is None:
        cause, free = described(axis, order)
        needed = max(needed * free, FEW_EVIDENCE_BITS)
    left = _errors_if_moved(evidence, {k: order[evidence.sample.points[k]]})
    return evidence.test(cause, left, _ordered(evidence.pair, k, order), needed=needed)


def _ordered(pair: Pair, axis: int, order: np.ndarray) -> Iterator[Pair]:
    """The pair with actual's slices in ``order``. A few long runs are read without a copy."""
    starts = [0, *((order[1:] - order[:-1] != 1).nonzero()[0] + 1).tolist(), len(order)]
    if len(starts) > 17 or math.prod(pair.shape[axis:]) < 4096 * len(starts):
        yield with_actual(pair, lambda view: view.select(axis, order))
        return
    for start, stop in itertools.pairwise(starts):
        yield _moved_slab(pair, axis, start, stop, int(order[start]))


def interleaved(index: Any, group: Any, ways: Any) -> Any:
    """Where ``index`` goes when each ``group`` is cut into ``ways`` parts that are interleaved."""
    within, part = index % group, group // ways
    return index - within + within % part * ways + within // part


def reversal(axes: Sequence[Axis]) -> Cause:
    numbers = [axis.number for axis in axes]
    text = f"actual is flipped along {' and '.join(axis.title for axis in axes)}"
    where = {"axis": numbers[0]} if len(axes) == 1 else {}
    return guess("reversed", text, f"flip(actual, {numbers})", axes=numbers, **where)


def shift(axis: Axis, by: int) -> Cause:
    fix = f"roll(actual, {-by}, {axis.number})"
    if 2 * abs(by) == axis.size > 16:
        return guess("reordered", f"the halves of {axis.title} are swapped", fix, axis=axis.number)
    text = f"along {axis.title}, actual[i] is expected[i {'-' if by > 0 else '+'} {abs(by)}]"
    return guess("shifted", text, fix, axis=axis.number, by=by)


def interleaving(axis: Axis, group: int, ways: int) -> Cause:
    within = f"in each {group} of {axis.title}" if group < axis.size else f"along {axis.title}"
    pairs, halves = "interleaved (a0 b0 a1 b1 ...)", "half-split (a0 a1 ... b0 b1 ...)"
    if 2 in (ways, group // ways):
        actual, expected = (pairs, halves) if ways == 2 else (halves, pairs)
        text = f"{within}, actual is {actual} and expected {expected}, as in RoPE's two conventions"
    else:
        text = f"{within}, expected is {ways} x {group // ways} and actual its transpose"
    return guess("reordered", text, None, axis=axis.number, group=group, ways=ways)


def described(axis: Axis, order: np.ndarray) -> tuple[Cause, bool]:
    """The simplest description of ``order``, and whether it was free to fit, having no pattern."""
    size, index = axis.size, np.arange(axis.size)
    if np.array_equal(order, index[::-1]):
        return reversal([axis]), False
    by = int(order[0])
    if np.array_equal(order, (index + by) % size):
        return shift(axis, by if 2 * by <= size else by - size), False
    ways = int(order[1] - order[0])
    if by == 0 and 1 < ways < size:
        group = int((order == 1).argmax()) * ways
        if size % group == 0 and np.array_equal(order, interleaved(index, group, ways)):
            return interleaving(axis, group, ways), False

    # Blocks of neighbors that moved together, such as heads within a flat axis.
    starts = (order[1:] - order[:-1] != 1).nonzero()[0] + 1
    block = int(np.gcd.reduce(np.concatenate([starts, order[starts], [size, by]])))
    coarse = order[::block] // block
    moved = (coarse != index[: len(coarse)]).nonzero()[0].tolist()
    listed: dict[str, Any] = {"order": order.tolist()} if size <= _LISTED else {}
    if len(moved) == 2:
        one, other = (axis.at([(i * block, (i + 1) * block)]) for i in moved)
        text = f"{one} and {other.rpartition(' ')[2]} are swapped"
    elif np.array_equal(order, index ^ 1):
        text = f"neighbors along {axis.title} are swapped in pairs"
    elif block > 1 and np.array_equal(coarse, index[: len(coarse)] ^ 1):
        text = f"the halves of each {2 * block} of {axis.title} are swapped"
    else:
        what = axis.many if block == 1 else f"blocks of {block} along {axis.title}"
        held = ", ".join(map(str, np.argsort(coarse)[moved[:8]].tolist()))
        places, more = ", ".join(map(str, moved[:8])), ", ..." if len(moved) > 8 else ""
        text = (
            f"{len(moved):,} of the {len(coarse):,} {what} are in another order: "
            f"actual's {places}{more} are expected's {held}{more}"
        )
    return guess("reordered", text, None, axis=axis.number, **listed), True
