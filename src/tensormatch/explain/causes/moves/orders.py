"""Moves along single axes: shifts, flips and other orders of the slices.

An order is an array: expected's slice ``i`` is actual's slice ``order[i]``.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from tensormatch.core.boxes import row_major_strides
from tensormatch.core.view import ArrayView, View
from tensormatch.core.words import abridged
from tensormatch.engine.pair import Pair
from tensormatch.explain.causes.moves.anchors import Moves, with_actual
from tensormatch.explain.claims import FEW_EVIDENCE_BITS, Claim, guess
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import values_at, values_at_offsets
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

    def distance(axis: Axis, indices: np.ndarray) -> np.ndarray:
        """How far the anchors move in storage, if they go to these indices of an axis."""
        return (indices - points[axis.number]) * strides[axis.number]

    flips = {axis: distance(axis, axis.size - 1 - points[axis.number]) for axis in axes}
    sets: list[tuple[Axis, ...]] = [(axis,) for axis in axes]
    sets += itertools.combinations(axes[-4:], 2)
    if len(axes) > 2:
        sets.append(tuple(axes))
    offsets = [sum((flips[axis] for axis in flipped), flat) for flipped in sets]
    yield Moves(np.array(offsets), lambda row: [_flip(evidence, sets[row])])

    for axis in axes:
        if axis.size > 2:
            shifted = (points[axis.number] + _SHIFTS[: axis.size - 1, None]) % axis.size
            yield Moves(flat + distance(axis, shifted), partial(_shift, evidence, axis))
    for axis in axes:
        if axis.size % 2 == 0 and 4 <= axis.size <= LONGEST:
            group, ways = _interleavings(axis.size).T[:, :, None]
            woven = interleaved(points[axis.number], group, ways)
            yield Moves(flat + distance(axis, woven), partial(_interleaving, evidence, axis))
            paired = points[axis.number][None] ^ 1
            yield Moves(flat + distance(axis, paired), partial(_pairs_swapped, evidence, axis))
    if len(axes) > 1:
        yield Moves((flat + _SHIFTS[:8, None]) % evidence.size, partial(_flat_shift, evidence))


@lru_cache(maxsize=64)
def _interleavings(size: int) -> np.ndarray:
    """The group and the ways of each `interleaved` order that suits an axis, one to a row."""
    groups = sorted({size, *(2 * half for half in divisors(size // 2, 256))}, reverse=True)
    return np.array([(group, ways) for group in groups for ways in sorted({2, group // 2})])


def _moved_slab(pair: Pair, axis: int, start: int, stop: int, source: int) -> Pair:
    """Expected's slices from ``start`` to ``stop``, against actual's from ``source`` on."""
    box = slab(pair.shape, axis, start, stop)
    origin = slab(pair.shape, axis, source, source + stop - start)
    part = pair.rearranged(lambda view: view.crop(box))._replace(actual=pair.actual)
    return with_actual(part, lambda view: view.crop(origin), pair.extra_atol)


def _actual_at(evidence: Evidence, moved: dict[int, np.ndarray]) -> np.ndarray:
    """Actual at the sample's points, but for other indices on some axes."""
    points = tuple([moved.get(axis, at) for axis, at in enumerate(evidence.sample.points)])
    return values_at(evidence.actual, points)


def _flip(evidence: Evidence, axes: Sequence[Axis]) -> Claim:
    points = evidence.sample.points
    moved = {axis.number: axis.size - 1 - points[axis.number] for axis in axes}
    checks, undone = _flipped(evidence.pair, axes), _actual_at(evidence, moved)
    return Claim(evidence, reversal(axes), checks, undone, needed=FEW_EVIDENCE_BITS)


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


def _shift(evidence: Evidence, axis: Axis, row: int) -> Iterator[Claim]:
    by, k = int(_SHIFTS[row]), axis.number
    index = evidence.sample.points[k] + by
    claim = Claim(evidence, shift(axis, by), (), _actual_at(evidence, {k: index % axis.size}))
    yield from _rolled(claim, evidence.pair, k, by, inside=(index >= 0) & (index < axis.size))


def _flat_shift(evidence: Evidence, row: int) -> Iterator[Claim]:
    by, size = int(_SHIFTS[row]), evidence.size
    text = f"every value lies {abs(by)} {'later' if by > 0 else 'earlier'} in row-major order"
    fix = f"roll(actual, {-by})"
    cause = guess("shifted", f"{text}, as when a pointer is off", fix, axis=None, by=by)
    index = evidence.sample.offsets + by
    claim = Claim(evidence, cause, (), values_at_offsets(evidence.actual, index % size))
    flat = evidence.pair.rearranged(lambda view: view.reshape((size,)))
    yield from _rolled(claim, flat, 0, by, inside=(index >= 0) & (index < size))


def _rolled(claim: Claim, pair: Pair, axis: int, by: int, inside: np.ndarray) -> Iterator[Claim]:
    """``claim`` with the checks of a shift. ``inside`` flags the points that need no wrapping.

    A shift that does not wrap around has lost values, so it cannot be undone and stays a hint.
    """
    evidence, size = claim.evidence, pair.shape[axis]
    cut = size - by % size
    parts = _moved_slab(pair, axis, 0, cut, size - cut), _moved_slab(pair, axis, cut, size, 0)
    body, edge = parts if by > 0 else parts[::-1]
    if evidence.passes([Check(edge, evidence.criterion)]) is not False:
        yield replace(claim, checks=[edge, body], needed=FEW_EVIDENCE_BITS)
        return
    if 2 * np.count_nonzero(inside) >= len(inside):
        end = ("last" if by > 0 else "first") + (f" {abs(by)}" if abs(by) > 1 else "")
        caveat = f"all match but expected's {end}, which did not wrap around"
        cause = replace(claim.cause, fix=None)
        yield replace(claim, cause=cause, checks=[body], covers=inside, caveat=caveat)
    yield replace(claim, checks=[edge, body])


def _interleaving(evidence: Evidence, axis: Axis, row: int) -> Iterator[Claim]:
    group, ways = _interleavings(axis.size)[row].tolist()
    order = interleaved(np.arange(axis.size), group, ways)
    yield in_order(evidence, axis, order, interleaving(axis, group, ways))


def _pairs_swapped(evidence: Evidence, axis: Axis, _row: int) -> Iterator[Claim]:
    order = np.arange(axis.size) ^ 1
    yield in_order(evidence, axis, order, by_blocks(axis, order))


def in_order(evidence: Evidence, axis: Axis, order: np.ndarray, cause: Cause) -> Claim:
    """The claim that actual has the slices of an axis in this order."""
    k = axis.number
    undone = _actual_at(evidence, {k: order[evidence.sample.points[k]]})
    checks = _ordered(evidence.pair, k, order)
    return Claim(evidence, cause, checks, undone, needed=FEW_EVIDENCE_BITS)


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


def by_rule(axis: Axis, order: np.ndarray) -> Cause | None:
    """``order`` as a flip, a shift or an interleaving, if it is one."""
    size, index = axis.size, np.arange(axis.size)
    if np.array_equal(order, index[::-1]):
        return reversal([axis])
    by = int(order[0])
    if np.array_equal(order, (index + by) % size):
        return shift(axis, by if 2 * by <= size else by - size)
    ways = int(order[1] - order[0])
    if by == 0 and 1 < ways < size:
        group = int((order == 1).argmax()) * ways
        if size % group == 0 and np.array_equal(order, interleaved(index, group, ways)):
            return interleaving(axis, group, ways)
    return None


def by_blocks(axis: Axis, order: np.ndarray) -> Cause:
    """Any order, told in the largest blocks that moved together, such as heads in a flat axis."""
    size, index = axis.size, np.arange(axis.size)
    starts = (order[1:] - order[:-1] != 1).nonzero()[0] + 1
    block = int(np.gcd.reduce(np.concatenate([starts, order[starts], [size, order[0]]])))
    coarse = order[::block] // block
    moved = (coarse != index[: len(coarse)]).nonzero()[0].tolist()
    listed: dict[str, Any] = {"order": order.tolist()} if size <= _LISTED else {}
    if len(moved) == 2:
        one, other = (axis.at([(i * block, (i + 1) * block)]) for i in moved)
        text = f"{one} and {other.rpartition(' ')[2]} are swapped"
    elif np.array_equal(order, index ^ 1):
        text = f"neighbors along {axis.title} are swapped in pairs"
        text += ", as when the nibbles of packed 4-bit values are taken in the other order"
    elif block > 1 and np.array_equal(coarse, index[: len(coarse)] ^ 1):
        text = f"the halves of each {2 * block} of {axis.title} are swapped"
    else:
        what = axis.many if block == 1 else f"blocks of {block} along {axis.title}"
        places, held = abridged(moved, 8), abridged(np.argsort(coarse)[moved], 8)
        text = (
            f"{len(moved):,} of the {len(coarse):,} {what} are in another order: "
            f"actual's {places} are expected's {held}"
        )
    return guess("reordered", text, None, axis=axis.number, **listed)
