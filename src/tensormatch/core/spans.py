"""Between boxes and spans: ranges of flat storage."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, halves, row_major_strides, whole

ReadSpan = Callable[[int, int], np.ndarray]
"""Gives the storage from a start to a stop, as a flat array."""


def read_strided(read_span: ReadSpan, strides: Sequence[int], box: Box) -> np.ndarray:
    """``box`` of a tensor with non-negative ``strides``, whose storage can only be read in spans.

    A box that is spread thinly over a long span is read in pieces, so memory stays bounded.
    """
    if not is_thin(box, strides):
        return in_one_span(read_span, strides, box)
    axis = outermost_axis(box, strides)
    pieces = [read_strided(read_span, strides, half) for half in halves(box, axis)]
    return np.concatenate(pieces, axis)


def in_one_span(read_span: ReadSpan, strides: Sequence[int], box: Box) -> np.ndarray:
    shape = extent(box)
    if 0 in shape:
        return read_span(0, 0).reshape(shape)
    start = sum([part.start * stride for part, stride in zip(box, strides, strict=True)])
    span = read_span(start, start + reach(box, strides))
    return np.ndarray(shape, span.dtype, span, 0, [stride * span.itemsize for stride in strides])


def reach(box: Box, strides: Sequence[int]) -> int:
    """How many values of storage lie from the first in ``box`` to its last."""
    return 1 + sum([(p.stop - p.start - 1) * step for p, step in zip(box, strides, strict=True)])


def is_thin(box: Box, strides: Sequence[int]) -> bool:
    """Whether ``box`` holds only a small share of a long span."""
    count = math.prod(extent(box))
    return count > 0 and reach(box, strides) > max(4 * count, 1 << 16)


def outermost_axis(box: Box, strides: Sequence[int]) -> int:
    """Of the axes along which ``box`` can be cut, the one with the longest steps."""
    return max(range(len(box)), key=lambda at: strides[at] * (box[at].stop - box[at].start > 1))


def boxes_of_span(shape: Shape, start: int, stop: int) -> list[Box]:
    """The fewest boxes that hold the values from ``start`` to ``stop`` in row-major order."""
    if start == stop:
        return []
    if not shape:
        return [()]
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def within(index: int, low: int, high: int) -> list[Box]:
        inner = boxes_of_span(shape[1:], low - index * row, high - index * row)
        return [(slice(index, index + 1), *box) for box in inner]

    if first > last:
        return within(last, start, stop)
    middle = [(slice(first, last), *whole(shape[1:]))] if first < last else []
    return [*within(first - 1, start, first * row), *middle, *within(last, last * row, stop)]


class Cover(NamedTuple):
    """A box that holds a span, and how many of its values come before the span."""

    box: Box
    skip: int


class AxisGroup(NamedTuple):
    """Neighboring axes that a reshape turns into other axes with as many values."""

    old: Shape
    new: Shape
    axes: slice
    """Where the new axes stand in the whole new shape."""

    def cover(self, box: Box) -> Cover:
        """The smallest box of the old axes that holds this group's part of ``box``."""
        part, strides = box[self.axes], row_major_strides(self.new)
        first = sum([each.start * stride for each, stride in zip(part, strides, strict=True)])
        last = first + reach(part, strides) - 1
        ranges: list[slice] = []
        for axis, stride in enumerate(row_major_strides(self.old)):
            (low, first), (high, last) = divmod(first, stride), divmod(last, stride)
            ranges.append(slice(low, high + 1))
            if low < high:
                return Cover((*ranges, *whole(self.old[axis + 1 :])), first)
        return Cover(tuple(ranges), 0)


def axis_groups(old: Shape, new: Shape) -> list[AxisGroup]:
    """The finest groups of axes that a reshape from ``old`` to ``new`` keeps apart."""
    old_cuts = {math.prod(old[:axis]): axis for axis in range(len(old) + 1)}
    new_cuts = {math.prod(new[:axis]): axis for axis in range(len(new) + 1)}
    groups, old_start, new_start = [], 0, 0
    for size in sorted(old_cuts.keys() & new_cuts.keys() - {1}) or [1]:
        axes = slice(new_start, new_cuts[size])
        groups.append(AxisGroup(old[old_start : old_cuts[size]], new[axes], axes))
        old_start, new_start = old_cuts[size], new_cuts[size]
    return groups
