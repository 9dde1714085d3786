"""`Guarded`: a strided array amid values that show it if a kernel reads or overwrites them.

Unlike the blocks of an `Allocator`, it is filled and inspected on its own device, and without a
wait, since one is made for every input and allocation of every run.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.view import Array
from tensormatch.kernels.memory.buffers import allocate
from tensormatch.kernels.memory.poison import poison_for, word_of
from tensormatch.tensor.memory import span

Filler = Literal["nan", "inf", "zero"]
Striding = Literal["transposed", "strided", "padded", "permuted"]
STRIDINGS: dict[Striding, int] = {"transposed": 2, "strided": 1, "padded": 1, "permuted": 3}
"""Each way to store an input, with the number of axes that it needs."""

_ALIGNMENT = 256
"""As from a GPU's allocator, in bytes."""
_LEAST_GUARD, _MOST_GUARD = 1 << 16, 1 << 22
"""In bytes. The least holds a tile of 128 x 128 floats."""
_PADDING = 16
"""Values after each row of a padded input. So many keep whatever alignment the rows had."""


class Placement(NamedTuple):
    """Where the values of an array lie in its storage, counted in values."""

    strides: Sequence[int]
    offset: int = 0


def placed(shape: Shape, striding: Striding | None) -> Placement:
    """The strides that a transpose or a slice of a larger tensor would have."""
    if striding is None or len(shape) < STRIDINGS[striding]:
        return Placement(row_major_strides(shape))
    if striding == "strided":
        return Placement([2 * stride for stride in row_major_strides(shape)])
    if striding == "padded":
        return Placement(row_major_strides((*shape[:-1], shape[-1] + _PADDING)), _ALIGNMENT)
    order = list(range(len(shape)))
    at = len(shape) - STRIDINGS[striding]  # "Permuted" swaps the heads and positions of attention.
    order[at], order[at + 1] = order[at + 1], order[at]
    strides = row_major_strides(tuple(shape[axis] for axis in order))
    return Placement([strides[axis] for axis in order])


class Guarded:
    """Memory that holds a guard, the storage of `array`, and another guard.

    The storage starts after the first guard, so that its offset is that of a new tensor, and
    includes the second. The caller keeps `array` alive; this object does not.
    """

    def __init__(
        self, dtype: DType, shape: Shape, placement: Placement, backend: str, device: Any
    ) -> None:
        self._dtype, self._shape, self._placement = dtype, shape, placement
        own = dtype.nbytes(placement.offset + span(shape, placement.strides))
        guard = min(max(own // 8, _LEAST_GUARD), _MOST_GUARD) // _ALIGNMENT * _ALIGNMENT
        self.footprint = 2 * guard + own + _ALIGNMENT
        self.memory = allocate(self.footprint, backend, device)
        self._start = guard + -(self.memory.address + guard) % _ALIGNMENT
        self._stop = self._start + own
        self._guards = (self._start - guard, self._start), (self._stop, self._stop + guard)
        self._word = np.zeros((), word_of(dtype))

    def lend(self) -> Array:
        """The array. Once it and its views are gone, ``memory.lent`` is false."""
        lent = self.memory.lend(self._start, self._guards[1][1])
        return self.memory.typed(lent, self._dtype, self._shape, *self._placement)

    def surround(self, word: int) -> None:
        """Fill the guards, and any gaps between the values, with these bits."""
        self._word = np.array(word, self._word.dtype)
        for start, stop in self._around():
            self.memory.fill(start, stop, self._word)

    def poison(self, filler: Filler) -> None:
        """Fill the storage as that of a new tensor, which the kernel has to write."""
        word = np.array(poison_for(self._dtype).words(0, 1)[0])
        self.memory.fill(self._start, self._stop, np.zeros_like(word) if filler == "zero" else word)

    def stray_writes(self) -> str | None:
        """Where the guards have changed, if they have."""
        sides = "before the start", "past the end"
        changed = [
            side
            for side, (start, stop) in zip(sides, self._guards, strict=True)
            if not self.memory.holds(start, stop, self._word)
        ]
        return " and ".join(changed) or None

    def gaps_changed(self) -> bool:
        """Whether anything between the values has changed. This overwrites the values."""
        if not self._has_gaps():
            return False
        # As words, of which a complex value has two.
        parts, signed = self._dtype.bits // self._dtype.part.bits, f"i{self._word.itemsize}"
        strides, offset = self._placement
        words = self.memory.typed(
            self.memory.bytes[self._start : self._stop],
            dtype_of(signed),
            (*self._shape, parts),
            [*(stride * parts for stride in strides), 1],
            offset * parts,
        )
        words[...] = self._word.view(signed).item()
        return not self.memory.holds(self._start, self._stop, self._word)

    def _has_gaps(self) -> bool:
        return self._stop - self._start > self._dtype.nbytes(math.prod(self._shape))

    def _around(self) -> Sequence[tuple[int, int]]:
        return [(self._guards[0][0], self._guards[1][1])] if self._has_gaps() else self._guards


def filler_word(dtype: DType, filler: Filler, number: int) -> int:
    """The bits to put around an array. ``number`` tells arrays apart, so that a copy shows.

    A NaN is a signaling one, which ``+=`` changes. Integers get ones, since they may be indices.
    """
    part = dtype.part
    if filler == "zero":
        return 0
    if part.grid is None:
        return 1
    if part.bits == 8:
        return int(poison_for(part).words(0, 1)[0])
    infinity = (1 << part.bits - 1) - (1 << part.grid.mantissa)
    return infinity if filler == "inf" else infinity + 1 + number % 63
