"""`Tiling`: where each value of one particular tensor lies in its storage.

An index along a blocked axis is written in mixed radix: channel 37 of ``NCHW16c`` has the digits
2 and 5. Storage is a row-major array with one axis for each digit, so packing and unpacking are
a reshape and a transpose.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, row_major_strides
from tensormatch.core.view import Points


class Digit(NamedTuple):
    """The storage axis that is indexed by ``index[axis] // place % size``."""

    axis: int
    place: int
    size: int


class Tiling:
    def __init__(
        self, shape: Shape, terms: Sequence[tuple[int, int]], merged: range = range(0)
    ) -> None:
        """``terms`` are an axis and a block size, or 0 for the rest of it, outermost first."""
        self.shape = shape
        self.terms = tuple(terms)
        volumes = [1] * len(shape)
        inner = {}
        for at, (axis, block) in reversed(list(enumerate(terms))):
            if block:
                inner[at] = Digit(axis, volumes[axis], block)
                volumes[axis] *= block
        self.block_shape = tuple(volumes)
        """The logical extent of one inner block."""
        self.digits = tuple(
            inner.get(at) or Digit(axis, volumes[axis], -(-shape[axis] // volumes[axis]))
            for at, (axis, _) in enumerate(terms)
        )
        self.digit_shape = sizes = tuple(digit.size for digit in self.digits)
        self.digit_strides = row_major_strides(sizes)
        self.size = math.prod(sizes)
        """The number of stored values, padding included."""
        product = (math.prod(sizes[merged.start : merged.stop]),) if merged else ()
        self.storage_shape = (*sizes[: merged.start], *product, *sizes[merged.stop :])
        self.logical_order = tuple(
            sorted(range(len(terms)), key=lambda at: (terms[at][0], terms[at][1] > 0))
        )
        """The digits sorted by logical axis, each axis's most significant first."""

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The distance between neighbors along each axis, if the layout is only a dim order."""
        if len(self.digits) > len(self.shape):
            return None
        return tuple(self.digit_strides[at] for at in self.logical_order)

    @property
    def signature(self) -> tuple[Digit, ...]:
        """Equal for two tilings of one shape that put every value in the same place."""
        digits: list[Digit] = []
        for axis, place, size in self.digits:
            if digits and digits[-1][:2] == (axis, place * size):
                size *= digits.pop().size
            if size != 1:
                digits.append(Digit(axis, place, size))
        return tuple(digits)

    def offsets(self, points: Points) -> np.ndarray:
        """The places in flat storage of scattered values."""
        offsets = np.zeros(len(points[0]), np.int64)
        for (axis, place, size), stride in zip(self.digits, self.digit_strides, strict=True):
            offsets += points[axis].astype(np.int64) // place % size * stride
        return offsets

    def points(self, offsets: np.ndarray) -> Points:
        """The inverse of `offsets`. Padding gets an index beyond the logical shape."""
        points = tuple(np.zeros(len(offsets), np.int64) for _ in self.shape)
        for (axis, place, size), stride in zip(self.digits, self.digit_strides, strict=True):
            points[axis][:] += offsets // stride % size * place
        return points

    def cover(self, box: Box) -> tuple[Box, Box]:
        """The least box of digits that holds ``box``, and the logical box that it unpacks to."""
        digit_box = [slice(0, size) for size in self.digit_shape]
        covered = list(box)
        settled = set()  # Axes on which a digit varies, so that the lesser ones take every value.
        for at in self.logical_order:
            axis, place, size = self.digits[at]
            if axis not in settled:
                low, high = box[axis].start // place, -(-box[axis].stop // place)
                digit_box[at] = slice(low % size, low % size + high - low)
                covered[axis] = slice(low * place, high * place)
                if high - low > 1:
                    settled.add(axis)
        return tuple(digit_box), tuple(covered)
