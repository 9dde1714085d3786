"""Values narrower than a byte, packed with the first in the lowest bits."""

import math
from collections.abc import Sequence

import numpy as np

from tensormatch.core.boxes import Box, with_item, with_range
from tensormatch.core.dtypes import DType
from tensormatch.core.view import Derived, Points, View

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The field of a 32-bit word in which AWQ stores each of eight codes."""


def unpack_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """One byte for each value packed along the last axis."""
    # The fewest bytes that hold whole values are widened to a word with a byte for each value.
    count = 8 // math.gcd(bits, 8)
    words = _widened(packed, count * bits // 8, count)
    half = count // 2
    while half:  # Each round moves the upper half of every run of values to its own bytes.
        low = words & sum((1 << half * bits) - 1 << 8 * at for at in range(0, count, 2 * half))
        words ^= low
        words <<= half * (8 - bits)
        words |= low
        half //= 2
    return words.view(np.uint8)[..., : packed.shape[-1] * 8 // bits]


def _widened(packed: np.ndarray, width: int, size: int) -> np.ndarray:
    """Each ``width`` bytes along the last axis, as a word of ``size`` bytes."""
    if width == 1:
        return packed.astype(f"<u{size}", order="C")
    words = np.zeros((*packed.shape[:-1], -(-packed.shape[-1] // width), size), np.uint8)
    for byte in range(width):
        column = packed[..., byte::width]
        words[..., : column.shape[-1], byte] = column
    return words.view(f"<u{size}")[..., 0]


def pack_bits(values: np.ndarray, bits: int) -> np.ndarray:
    """All values in row-major order, packed as `unpack_bits` reads them, padded with zeros."""
    digits = np.unpackbits(values.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(digits, bitorder="little")


class Unpacked(Derived):
    """The values that fill the bytes or wider words of a view, along its last axis."""

    def __init__(self, source: View, dtype: DType) -> None:
        if not source.shape:
            source = source.reshape((1,))
        self.word = source.dtype.carrier.itemsize * 8
        shape = (*source.shape[:-1], source.shape[-1] * self.word // dtype.bits)
        super().__init__(source, shape, source.names)
        self.dtype = dtype
        self.gpu = False

    def block(self, box: Box) -> np.ndarray:
        bits, wanted = self.dtype.bits, box[-1]
        skip = wanted.start % (self.word // math.gcd(self.word, bits))
        start, stop = (wanted.start - skip) * bits // self.word, -(-wanted.stop * bits // self.word)
        words = self.source.read((*box[:-1], slice(start, stop)))
        packed = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
        values = packed if bits == 8 else unpack_bits(packed, bits)
        return values[..., skip : skip + wanted.stop - wanted.start].view(self.dtype.carrier)

    def take(self, points: Points) -> np.ndarray:
        bits, first = self.dtype.bits, np.asarray(points[-1], np.int64) * self.dtype.bits

        def word_with(bit: np.ndarray) -> np.ndarray:
            words = self.source.take((*points[:-1], bit // self.word))
            return words.view(f"u{words.itemsize}").astype(np.uint64)

        words = word_with(first)
        if self.word % bits:  # A value may run on into the next word.
            words |= word_with(first + bits - 1) << self.word
        values = words >> (first % self.word).astype(np.uint64) & (1 << bits) - 1
        return values.astype(np.uint8).view(self.dtype.carrier)


class Fields(Derived):
    """The values in each integer of a view, laid out along an axis other than the last.

    ``places`` says which field of a word, counted from the lowest bits, holds each of its values.
    """

    def __init__(self, source: View, dtype: DType, axis: int, places: Sequence[int]) -> None:
        shape = list(source.shape)
        shape[axis] *= len(places)
        super().__init__(source, tuple(shape))
        self.dtype, self.axis, self.gpu = dtype, axis % len(shape), False
        self.shifts = [place * dtype.bits for place in places]

    def block(self, box: Box) -> np.ndarray:
        axis, count, wanted = self.axis, len(self.shifts), box[self.axis]
        first, skip = divmod(wanted.start, count)
        words = self.source.read(with_range(box, axis, first, -(-wanted.stop // count)))
        words, before = np.ascontiguousarray(words), (slice(None),) * axis
        shape = with_item(words.shape, axis, words.shape[axis] * count)
        values = np.empty(shape, np.uint8)
        for at, shift in enumerate(self.shifts):
            values[(*before, slice(at, None, count))] = words >> shift
        values &= (1 << self.dtype.bits) - 1
        return values[(*before, slice(skip, skip + wanted.stop - wanted.start))]

    def take(self, points: Points) -> np.ndarray:
        word, field = np.divmod(points[self.axis], len(self.shifts))
        words = self.source.take((*points[: self.axis], word, *points[self.axis + 1 :]))
        return (words >> np.take(self.shifts, field) & (1 << self.dtype.bits) - 1).astype(np.uint8)
