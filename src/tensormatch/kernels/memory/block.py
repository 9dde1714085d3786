"""One guarded allocation, and the search of its bytes for stray and missing writes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.boxes import tiles
from tensormatch.core.dtypes import DType
from tensormatch.core.layouts.tiling import Tiling
from tensormatch.core.names import Names
from tensormatch.core.packing import pack_bits
from tensormatch.core.view import Array, Points, View
from tensormatch.core.words import counted
from tensormatch.kernels.memory.buffers import allocate
from tensormatch.kernels.memory.poison import CHUNK, Poison, guard_bytes, poison_for, word_of


class Findings(NamedTuple):
    """What the inspection of one block found, as lines of text under the block's label."""

    faults: list[str]
    doubts: list[str]
    """Integers that may have been written with the very value of their poison."""


class Block:
    """Memory that holds, in order: a guard, a tensor's own bytes, padding, and another guard."""

    def __init__(
        self,
        label: str,
        dtype: DType,
        tiling: Tiling,
        names: Names,
        *,
        alignment: int,
        guard: int,
        backend: str,
        device: Any,
        seed: int,
    ) -> None:
        self._label, self._dtype, self._names = label, dtype, names
        self._tiling = tiling if tiling.shape else Tiling((1,), [(0, 0)])
        self._own = dtype.nbytes(tiling.size)
        self.nbytes = -(-self._own // alignment) * alignment
        """The tensor's bytes, padded to the alignment."""
        self.footprint = guard + alignment + self.nbytes + guard
        self._memory = memory = allocate(self.footprint, backend, device)
        self._start = guard + -(memory.address + guard) % alignment
        self.address = memory.address + self._start
        self._poison: Poison | None = None
        """What the tensor was filled with, if every value must be written."""
        fence = guard_bytes(2 * guard + self.nbytes - self._own, dtype, seed)
        self._before, self._after = fence[:guard], fence[guard:]
        memory.write(self._start - guard, self._before)
        memory.write(self._start + self._own, self._after)

    def __repr__(self) -> str:
        return f"<{self._label}>"

    @property
    def released(self) -> bool:
        return not self._memory.lent

    @property
    def sharers(self) -> int:
        """How many arrays share the block. A Tensor with a layout holds more than one."""
        return self._memory.sharers

    def lend(self) -> Array:
        """Hand out the tensor's bytes. The block is released when the last view of them is gone."""
        self._memory.wait()  # A kernel on another stream must find the block filled.
        return self._memory.lend(self._start, self._start + self._own)

    def poison(self, must_be_written: bool) -> None:
        poison = poison_for(self._dtype)
        self._poison = poison if must_be_written else None
        width = poison.word.itemsize
        for (part,) in tiles((self._own // width,), CHUNK):
            self._memory.write(
                self._start + part.start * width, poison.words(part.start, part.stop)
            )

    def poison_against(self, expected: View) -> None:
        """Fill the tensor with the inverse of every bit of ``expected``, which is flat."""
        self.fill(expected)
        inverse = ~self._memory.read(self._start, self._start + self._own)
        self._memory.write(self._start, inverse)
        self._poison = Poison(inverse.view(word_of(self._dtype)))

    def fill(self, flat: View) -> None:
        for box in tiles(flat.shape, CHUNK):
            values = np.ascontiguousarray(flat.read(box))
            if self._dtype.bits < 8:
                values = pack_bits(values, self._dtype.bits)
            self._memory.write(self._start + self._dtype.nbytes(box[0].start), values)

    def inspect(self) -> Findings:
        self._memory.wait()
        unwritten = doubtful = added = None
        if poison := self._poison:
            scan = self._words, self._own // poison.word.itemsize, self._had_to_be_written
            run = poison.telling_run(*scan)
            survivors = poison.survivors(*scan, run or 1)
            if run is None:
                doubtful = self._located(survivors, "equal their poison, perhaps by chance")
            else:
                unwritten = self._located(survivors, "never written")
            added = self._located(poison.added_to(*scan[:2]), "added to without being set first")
        lines = [
            self._stray_writes(-len(self._before), self._before),
            self._stray_writes(self._own, self._after),
            unwritten,
            added,
        ]
        return Findings(self._labeled(lines), self._labeled([doubtful]))

    def _labeled(self, lines: list[str | None]) -> list[str]:
        found = [f"    {line}" for line in lines if line]
        label = f"{self._label}, since released" if self.released else self._label
        return [f"  {label}", *found] if found else []

    def _stray_writes(self, offset: int, guard: np.ndarray) -> str | None:
        found = self._memory.read(self._start + offset, self._start + offset + len(guard))
        changed = np.flatnonzero(found != guard)
        if not len(changed):
            return None
        # Whole values, because one byte of a value may happen to be written as it was.
        width = self._dtype.carrier.itemsize
        low, high = (offset + changed[0]) // width, (offset + changed[-1]) // width + 1
        count = len(np.unique((offset + changed) // width))
        unit = "byte" if self._dtype.bits < 8 else "value"
        side = "before the start" if offset < 0 else "past the end"
        at_edge = low * width == offset if offset < 0 else high * width == offset + len(guard)
        return (
            f"{counted(count, unit)} written {side}, at flat offsets {low}:{high} "
            f"(bytes {low * width}:{high * width}; its own are 0:{self._own})"
            + (", and perhaps beyond the guard" if at_edge else "")
        )

    def _located(self, survivors: Iterator[np.ndarray], verdict: str) -> str | None:
        count = 0
        corners: list[list[int]] = []
        first: list[int] = []
        for points in self._points(survivors):
            first = first or [int(axis[0]) for axis in points]
            count += len(points[0])
            corners += [[int(edge(axis)) for axis in points] for edge in (np.min, np.max)]
        if not count:
            return None
        low, high = np.min(corners, 0), np.max(corners, 0) + 1
        box = self._index([f"{start}:{stop}" for start, stop in zip(low, high, strict=True)])
        if count == 1:
            place = f"at {self._index(first)}"
        elif count == np.prod(high - low):
            place = f"all of {box}"
        else:
            place = f"within {box}, first at {self._index(first)}"
        total = counted(int(np.prod(self._tiling.shape)), "value")
        return f"{count:,} of {total} {verdict}, {place}"

    def _words(self, start: int, stop: int) -> np.ndarray:
        word = word_of(self._dtype)
        ends = [self._start + at * word.itemsize for at in (start, stop)]
        return self._memory.read(*ends).view(word)

    def _first_values(self, words: np.ndarray) -> np.ndarray:
        """The offset of each word's first value. A word holds one, half of one or several."""
        return words * word_of(self._dtype).itemsize * 8 // self._dtype.bits

    def _is_value(self, offsets: np.ndarray) -> np.ndarray:
        """Which offsets hold values, and not a layout's padding, which need not be written."""
        tiling = self._tiling
        inside = [at < n for at, n in zip(tiling.points(offsets), tiling.shape, strict=True)]
        return np.all(inside, 0) & (offsets < tiling.size)

    def _had_to_be_written(self, words: np.ndarray) -> np.ndarray:
        return self._is_value(self._first_values(words))

    def _points(self, survivors: Iterator[np.ndarray]) -> Iterator[Points]:
        in_a_word = np.arange(max(8 // self._dtype.bits, 1))
        for words in survivors:
            offsets = (self._first_values(words)[:, None] + in_a_word).ravel()
            offsets = offsets[(np.diff(offsets, prepend=-1) > 0) & self._is_value(offsets)]
            if len(offsets):
                yield self._tiling.points(offsets)

    def _index(self, parts: Sequence[object]) -> str:
        labeled = (f"{n}={p}" if n else str(p) for n, p in zip(self._names, parts, strict=False))
        return f"[{', '.join(labeled)}]"
