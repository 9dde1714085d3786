"""Moves along single axes: shifts, flips and other orders of the slices.

An order is an array: expected's slice ``i`` is actual's slice ``order[i]``.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import methodcaller

import numpy as np

from tensormatch.core.boxes import row_major_strides
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.pair import Pair
from tensormatch.explain.causes.guesses import guess
from tensormatch.explain.causes.moves import Moves, with_actual
from tensormatch.explain.causes.order_words import described, interleaving, reversal, shift, woven
from tensormatch.explain.evidence import FEW_BITS, Evidence
from tensormatch.explain.sample import gap, values_at
from tensormatch.explain.where.axes import Axis, divisors, slab
from tensormatch.report.findings import Cause

_SHIFTS = np.array([sign * n for n in (*range(1, 17), 32, 64) for sign in (1, -1)])
LONGEST = 1 << 18
"""An order is spelled out as an array for axes up to this size."""


def along_axes(evidence: Evidence) -> Iterator[Moves]:
    """Flips first, so that two slices in each other's places are ``reversed``."""
    points, strides = evidence.anchor_points, row_major_strides(evidence.shape)
    flat = np.ravel_multi_index(points, evidence.shape)
    axes = [axis for axis in evidence.axes if axis.size > 1]
    flips = {
        axis: (axis.size - 1 - 2 * points[axis.number]) * strides[axis.number] for axis in axes
    }
    sets: list[tuple[Axis, ...]] = [(axis,) for axis in axes]
    sets += itertools.combinations(axes[-4:], 2)
    sets += [tuple(axes)] * (len(axes) > 2)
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
            weaves, group, ways = _weaves(n)
            moved = woven(index, group, ways) - index
            yield Moves(flat + moved * stride, partial(_test_weave, evidence, axis, weaves))
    if len(axes) > 1:
        offsets = (flat + _SHIFTS[:8, None]) % evidence.size
        yield Moves(offsets, partial(_test_flat_shift, evidence))


@lru_cache(maxsize=64)
def _weaves(size: int) -> tuple[list[tuple[int, int]], np.ndarray, np.ndarray]:
    """The groups and ways of `woven` that suit an axis: as pairs, and as two columns."""
    groups = sorted({size, *(2 * half for half in divisors(size // 2, 256))}, reverse=True)
    weaves = [(group, ways) for group in groups for ways in sorted({2, group // 2})]
    columns = np.array(weaves).T[:, :, None]
    return weaves, columns[0], columns[1]


def _moved_slab(pair: Pair, axis: int, start: int, stop: int, source: int) -> Pair:
    """Expected's slices from ``start`` to ``stop``, against actual's from ``source`` on."""
    box = slab(pair.shape, axis, start, stop)
    origin = slab(pair.shape, axis, source, source + stop - start)
    part = pair.rearranged(lambda view: view.crop(box))._replace(actual=pair.actual)
    return with_actual(part, lambda view: view.crop(origin), pair.extra_atol)


def _left(evidence: Evidence, moved: dict[int, np.ndarray]) -> np.ndarray:
    """The sample's errors if actual is read at other indices of some axes."""
    points = tuple([moved.get(axis, at) for axis, at in enumerate(evidence.sample.points)])
    return gap(values_at(evidence.actual, points), evidence.sample.expected)


def _test_flip(evidence: Evidence, axes: Sequence[Axis]) -> Cause | None:
    points = evidence.sample.points
    left = _left(evidence, {axis.number: axis.size - 1 - points[axis.number] for axis in axes})
    return evidence.test(reversal(axes), left, _flipped(evidence.pair, axes), needed=FEW_BITS)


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
    left = _left(evidence, {k: index % axis.size})
    wrapped = (index < 0) | (index >= axis.size)
    yield _test_roll(evidence, shift(axis, by), left, wrapped, _rolled(evidence.pair, k, by), by)


def _test_flat_shift(evidence: Evidence, row: int) -> Iterator[Cause | None]:
    by = int(_SHIFTS[row])
    index = np.ravel_multi_index(evidence.sample.points, evidence.shape) + by
    left = _left(evidence, dict(enumerate(np.unravel_index(index % evidence.size, evidence.shape))))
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
    """A shift that loses what it pushes out cannot be undone, so it stays a hint."""
    body, edge = parts if by > 0 else parts[::-1]
    if evidence.passes([(edge, evidence.criterion)]) is not False:
        return evidence.test(cause, left, [edge, body], needed=FEW_BITS)
    rest = evidence.test(cause, np.where(wrapped, 0, left), [body])
    if rest is None or not rest.verified or 2 * np.count_nonzero(wrapped) > len(wrapped):
        return evidence.test(cause, left, [edge, body])
    end = f"{'last' if by > 0 else 'first'}" + f" {abs(by)}" * (abs(by) > 1)
    text = f"{cause.text}; all match but expected's {end}, which did not wrap around"
    return guess(cause.kind, text, None, **cause.parameters)


def _test_weave(
    evidence: Evidence, axis: Axis, weaves: list[tuple[int, int]], row: int
) -> Iterator[Cause | None]:
    order = woven(np.arange(axis.size), *weaves[row])
    yield test_order(evidence, axis, order, interleaving(axis, *weaves[row]), FEW_BITS)


def test_order(
    evidence: Evidence, axis: Axis, order: np.ndarray, cause: Cause | None = None, needed: float = 0
) -> Cause | None:
    k = axis.number
    if cause is None:
        cause, free = described(axis, order)
        needed = max(needed * free, FEW_BITS)
    left = _left(evidence, {k: order[evidence.sample.points[k]]})
    return evidence.test(cause, left, _ordered(evidence.pair, k, order), needed=needed)


def _ordered(pair: Pair, axis: int, order: np.ndarray) -> Iterator[Pair]:
    """Whole runs of slices where they are few and long, since those are read without a copy."""
    starts = [0, *((order[1:] - order[:-1] != 1).nonzero()[0] + 1).tolist(), len(order)]
    if len(starts) > 17 or math.prod(pair.shape[axis:]) < 4096 * len(starts):
        yield with_actual(pair, lambda view: view.select(axis, order))
        return
    for start, stop in itertools.pairwise(starts):
        yield _moved_slab(pair, axis, start, stop, int(order[start]))
