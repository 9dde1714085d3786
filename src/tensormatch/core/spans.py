"""Between boxes and spans: ranges of flat storage."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, halves, whole


def read_strided(
    read_span: Callable[[int, int], np.ndarray], strides: Sequence[int], box: Box
) -> np.ndarray:
    """``box`` of a tensor with non-negative ``strides``, whose storage can only be read in spans.

    ``read_span(start, stop)`` gives that range of the storage as a flat array. A box that is
    spread thinly over a long span is read in pieces, so memory stays bounded.
    """
    shape = extent(box)
    if 0 in shape:
        return read_span(0, 0).reshape(shape)
    start = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    if sum(reach) >= max(4 * math.prod(shape), 1 << 16):
        axis = max(range(len(box)), key=lambda axis: strides[axis] * (shape[axis] > 1))
        pieces = [read_strided(read_span, strides, half) for half in halves(box, axis)]
        return np.concatenate(pieces, axis)
    span = read_span(start, start + sum(reach) + 1)
    return np.ndarray(shape, span.dtype, span, 0, [stride * span.itemsize for stride in strides])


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
