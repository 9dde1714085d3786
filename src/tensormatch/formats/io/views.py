"""Views of the values in a `Source`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, row_major_strides
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.packing import unpack_bits
from tensormatch.core.spans import boxes_of_span, in_one_span, is_thin
from tensormatch.core.view import Derived, Points, View
from tensormatch.formats import limits
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.strided_reads import StridedReader

_NATIVE = "=|<" if np.little_endian else "=|>"
_BLOCK_BYTES = 1 << 23


def checked_shape(source: Source, key: str, sizes: Any) -> Shape:
    """The shape that a file declares for ``key``, once it is known to be valid."""
    if not isinstance(sizes, (list, tuple)):
        raise source.error(f"{key!r} has no valid shape")
    if len(sizes) > limits.RANK:
        raise source.error(f"{key!r} has {len(sizes):,} dimensions; the limit is {limits.RANK}")
    reach = 1  # NumPy refuses a shape that overflows, even if it has no elements.
    for size in sizes:
        if type(size) is not int or size < 0 or (reach := reach * (size or 1)) >> 58:
            raise source.error(f"{key!r} has no valid shape: a size is negative or out of range")
    return tuple(sizes)


class Stored(View):
    """Strided values from byte ``offset`` on, each taking a whole number of bytes."""

    _strided: StridedReader | None = None

    def __init__(
        self,
        source: Source,
        offset: int,
        dtype: DType,
        shape: Shape,
        strides: tuple[int, ...] | None = None,
        byteorder: Any = "<",
    ) -> None:
        self.dtype, self.shape, self.names = dtype, shape, (None,) * len(shape)
        self.source, self.offset, self.sequential = source, offset, source.sequential
        carrier = dtype.carrier if byteorder in _NATIVE else dtype.carrier.newbyteorder(byteorder)
        self.carrier, self._strides = carrier, strides
        plain = carrier.isnative and dtype.bits >= 8 and not source.sequential
        self.mapped = plain and (strides is None or strides == row_major_strides(shape))

    @property
    def strides(self) -> tuple[int, ...]:
        return self._strides or row_major_strides(self.shape)

    @property
    def end(self) -> int:
        """The offset after the last byte."""
        if 0 in self.shape:
            return self.offset
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.offset + self._bytes(last + 1)

    def checked(self, key: str) -> "Stored":
        self.source.require(self.end, repr(key) if key else "the tensor")
        return self

    def read(self, box: Box | None = None) -> np.ndarray:
        if not self.mapped or (box and extent(box) != self.shape):
            return super().read(box)
        # A small tensor is read whole, and working out strides would take longer than that.
        start, shape, carrier = self.offset, self.shape, self.carrier
        stop = start + math.prod(shape) * carrier.itemsize
        return np.ndarray(shape, carrier, self.source.read(start, stop))

    def block(self, box: Box) -> np.ndarray:
        strides = self.strides
        if not is_thin(box, strides):
            return in_one_span(self._span, strides, box)
        if self._strided is None:
            self._strided = StridedReader(self.shape, strides, self.carrier)
        return self._strided.read(self._span, box)

    def take(self, points: Points) -> np.ndarray:
        rows = self.source.gather(self.offset + self._bytes(self._flat(points)), self._bytes(1))
        return rows.view(self.carrier)[:, 0].astype(self.dtype.carrier, copy=False)

    def _flat(self, points: Points) -> Any:
        return sum(np.asarray(i, np.int64) * s for i, s in zip(points, self.strides, strict=True))

    def _bytes(self, count: Any) -> Any:
        return count * self.carrier.itemsize

    def _span(self, start: int, stop: int) -> np.ndarray:
        width = self.carrier.itemsize
        span = self.source.read(self.offset + start * width, self.offset + stop * width)
        return span.view(self.carrier)


class Packed(Stored):
    """Values narrower than a byte, packed across rows with the first in the lowest bits."""

    def _bytes(self, count: Any) -> Any:
        return self.dtype.nbytes(count)

    def _span(self, start: int, stop: int) -> np.ndarray:
        first = start - start % 8  # Eight values always fill whole bytes.
        packed = self.source.read(self.offset + self._bytes(first), self.offset + self._bytes(stop))
        return unpack_bits(packed, self.dtype.bits)[start - first : stop - first]

    def take(self, points: Points) -> np.ndarray:
        bit = self._flat(points) * self.dtype.bits
        low, high = (
            self.source.gather(self.offset + at // 8, 1)[:, 0].astype(np.uint16)
            for at in (bit, bit + self.dtype.bits - 1)
        )
        return ((low | high << 8) >> bit % 8 & 2**self.dtype.bits - 1).astype(np.uint8)


def dense(source: Source, offset: int, dtype: DType, shape: Shape) -> Stored:
    """Row-major values without gaps, packed if they are narrower than a byte."""
    return (Packed if dtype.bits < 8 else Stored)(source, offset, dtype, shape)


class Field(Derived):
    """One field of stored records: its strides are counted in bytes, not in its own values."""

    def __init__(self, like: Stored, byte_strides: Sequence[int]) -> None:
        self.carrier = like.carrier
        shape, strides = (*like.shape, self.carrier.itemsize), (*byte_strides, 1)
        super().__init__(
            Stored(like.source, like.offset, DTYPES["uint8"], shape, strides), like.shape
        )
        self.dtype = like.dtype

    def block(self, box: Box) -> np.ndarray:
        value_bytes = self.source.block((*box, slice(0, self.carrier.itemsize)))
        return np.ascontiguousarray(value_bytes).view(self.carrier).reshape(extent(box))


def refuse_overlap(source: Source, ranges: list[tuple[int, int, str]]) -> None:
    """Raise if two tensors share bytes. Each of ``ranges`` is a start, a stop and a key."""
    reached, holder = -math.inf, ""
    for start, stop, key in sorted(ranges):
        if start < stop:
            if start < reached:
                raise source.error(f"the offsets of {holder!r} and {key!r} overlap")
            reached, holder = stop, key


def row_major_blocks(view: View) -> Iterator[np.ndarray]:
    """The little-endian bytes of ``view``'s carriers, a few MiB at a time."""
    carrier = view.dtype.carrier.newbyteorder("<")
    count = 8 * max(_BLOCK_BYTES // 8 // carrier.itemsize, 1)
    for start in range(0, view.size, count):
        boxes = boxes_of_span(view.shape, start, min(start + count, view.size))
        pieces = [np.ascontiguousarray(view.read(box), carrier).reshape(-1) for box in boxes]
        if view.dtype.bits < 8:  # They may be packed next, so they must come eight at a time.
            pieces = [np.concatenate(pieces)]
        for piece in pieces:
            yield piece.view(np.uint8)


class Unreadable(View):
    """A tensor whose values cannot be read. It can be listed or excluded, but never passes."""

    def __init__(self, source: Source, key: str, dtype: DType, shape: Shape, cause: str) -> None:
        super().__init__(dtype, shape)
        self.message = str(source.error(f"{key!r} {cause}"))

    @classmethod
    def after(cls, error: Error) -> "Unreadable":
        """What stands for a whole file that could not be read."""
        view = object.__new__(cls)
        View.__init__(view, DTYPES["uint8"], ())
        view.message = str(error)
        return view

    def block(self, box: Box) -> np.ndarray:
        raise Error(self.message)
