"""Poison: bits that fill a new tensor, and how to tell them from what a kernel wrote.

Floats and bools have spare bit patterns, so one surviving pattern is proof. Integers have none,
and any fixed poison turns up in every large int8 result. Their poison is therefore drawn for each
position from a narrow band of unusual values. If nothing else in the tensor lies in that band, one
survivor is again taken as proof. Otherwise a written value in the band equals its position's poison
once in `_BAND` times, and only a run or an excess of survivors is beyond chance.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from tensormatch.core.dtypes import DType, byte_table

CHUNK = 1 << 18
"""Words handled at a time, and the period of the pattern."""
_BAND = 32
_SURPRISE = math.log(10_000)
"""Survivors count when chance would give them less than once in this many (as a logarithm)."""
_NANS = {
    "float16": 0x7EAD,
    "bfloat16": 0x7FED,
    "float32": 0x7FDE_ADED,
    "float64": 0x7FFD_EADD_EADD_EADD,
}


class Poison:
    """The poison for one type, in words: its values, its complex parts, or its packed bytes."""

    def __init__(self, dtype: DType) -> None:
        part = dtype.part
        self.word = np.dtype(f"u{part.carrier.itemsize}")
        spare = _spare_bits(part)
        self.is_proof = spare is not None
        self.lowest = self.word.type(int("90" * self.word.itemsize, 16) if spare is None else spare)
        steps = np.random.default_rng(0).integers(1 if self.is_proof else _BAND, size=CHUNK)
        self._pattern = np.tile(self.lowest + steps.astype(self.word), 3)

    def words(self, start: int, stop: int) -> np.ndarray:
        return self._pattern[start % CHUNK :][: stop - start]

    def survivors(
        self,
        read: Callable[[int, int], np.ndarray],
        count: int,
        counts: Callable[[np.ndarray], np.ndarray],
    ) -> Iterator[np.ndarray]:
        """The rising offsets of the words that were never written, a chunk at a time.

        ``read(start, stop)`` gives some of the ``count`` words, and ``counts(offsets)`` says
        which of those had to be written.
        """

        def matches(start: int, stop: int) -> np.ndarray:
            start, stop = max(start, 0), min(stop, count)
            offsets = start + np.flatnonzero(read(start, stop) == self.words(start, stop))
            return offsets[counts(offsets)]

        def runs(length: int) -> Iterator[np.ndarray]:
            for start in range(0, count, CHUNK):
                offsets = _in_runs(matches(start - length + 1, start + CHUNK + length - 1), length)
                yield offsets[(offsets >= start) & (offsets < start + CHUNK)]

        if self.is_proof:
            return runs(1)
        same = sum(len(offsets) for offsets in runs(1))
        if not same:
            return iter(())
        others = 0
        for start in range(0, count, CHUNK):
            words = read(start, min(start + CHUNK, count))
            in_band = words - self.lowest < _BAND
            written = words != self.words(start, start + len(words))
            others += int(np.count_nonzero(in_band & written))
        if not others:
            return runs(1)
        length = math.ceil((math.log(same + others) + _SURPRISE) / math.log(_BAND))
        if any(len(offsets) for offsets in runs(length)):
            return runs(length)
        chance = (same + others) / _BAND
        surprise = same * math.log(same / chance) - same + chance  # Chernoff's bound.
        return runs(1) if same > chance and surprise > _SURPRISE else iter(())


poison_for = cache(Poison)


def guard_bytes(count: int, dtype: DType, seed: int) -> np.ndarray:
    """Bytes that differ along a guard and between blocks, so that no fill or copy keeps them."""
    guard = np.random.default_rng(seed).integers(0x81, 0xFF, count, np.uint8)
    width = dtype.part.carrier.itemsize
    if dtype.grid and width > 1:
        # Small floats, which `+=` always changes. It would leave a NaN or a huge value as it is.
        guard[width - 1 :: width] = 0x91 if dtype.part.name == "float16" else 0xA1
    return guard


def _spare_bits(dtype: DType) -> int | None:
    """Bits that no kernel computes: a NaN with a payload, or a bool that is neither 0 nor 1."""
    if dtype.kind == "bool":
        return 0xA5
    if dtype.kind == "float" and dtype.bits == 8:
        nans = np.flatnonzero(np.isnan(byte_table(dtype)))
        return int(nans[len(nans) // 2])  # A negative one, where there is a choice.
    return _NANS.get(dtype.name)


def _in_runs(offsets: np.ndarray, length: int) -> np.ndarray:
    """Those rising ``offsets`` that belong to a run of at least ``length`` neighbours."""
    if length == 1:
        return offsets
    lengths = np.diff(np.flatnonzero(np.diff(offsets, prepend=-2, append=-2) != 1))
    return offsets[np.repeat(lengths >= length, lengths)]
