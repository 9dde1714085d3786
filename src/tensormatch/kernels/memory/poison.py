"""Poison: bits that fill a new tensor, and how to tell them from what a kernel wrote.

Floats and bools have spare bit patterns, so one surviving pattern is proof. Integers have none,
and any fixed poison turns up in every large int8 result. Their poison is therefore drawn for each
position from a narrow band of unusual values, and survivors are weighed against chance. Only when
the expected result is known is there proof again: its inverse is right nowhere.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from tensormatch.core.dtypes import DType, byte_table

CHUNK = 1 << 18
"""Words handled at a time, and the period of the pattern."""
_BAND = 32
_NEAR = 1 << 12
"""One in so many wide integers lies near enough to the poison to be a sum that began there."""
_SURPRISE = math.log(10_000)
"""The log of the odds against chance at which surviving poison counts as unwritten."""
_OUTLYING = math.log(1_000)
"""The same, if no written value is in the band. Longer odds would leave tiny tensors unchecked."""
_NANS = {
    "float16": 0x7EAD,
    "bfloat16": 0x7FED,
    "float32": 0x7FDE_ADED,
    "float64": 0x7FFD_EADD_EADD_EADD,
}

Read = Callable[[int, int], np.ndarray]
"""Gives a range of a tensor's words as they are now."""
Counts = Callable[[np.ndarray], np.ndarray]
"""Says which of the words at some offsets had to be written."""


class Poison:
    """The bits that fill a new tensor, by word: a value, a complex part or a packed byte."""

    def __init__(self, words: np.ndarray) -> None:
        self.word = words.dtype
        self._words = words

    def words(self, start: int, stop: int) -> np.ndarray:
        return self._words[start:stop]

    def survivors(
        self, read: Read, count: int, counts: Counts, run: int = 1
    ) -> Iterator[np.ndarray]:
        """Yield, by chunk, the offsets of words that still hold poison in runs of ``run``."""
        for chunk in range(0, count, CHUNK):
            start, stop = max(chunk - run + 1, 0), min(chunk + CHUNK + run - 1, count)
            offsets = start + np.flatnonzero(read(start, stop) == self.words(start, stop))
            offsets = _in_runs(offsets[counts(offsets)], run)
            yield offsets[(offsets >= chunk) & (offsets < chunk + CHUNK)]

    def telling_run(self, read: Read, count: int, counts: Counts) -> int | None:
        """The shortest run of survivors that counts as unwritten, or ``None`` if none does."""
        return 1

    def added_to(self, read: Read, count: int) -> Iterator[np.ndarray]:
        """Yield, by chunk, the offsets of words that hold their poison plus a little."""
        return iter(())


class _Repeating(Poison):
    def __init__(self, period: np.ndarray) -> None:
        super().__init__(np.tile(period, 3))

    def words(self, start: int, stop: int) -> np.ndarray:
        return self._words[start % CHUNK :][: stop - start]


class _Banded(_Repeating):
    """The poison of integers: unusual values from a narrow band, which a kernel may also write."""

    def __init__(self, word: np.dtype) -> None:
        self._lowest = word.type(int("90" * word.itemsize, 16))
        steps = np.random.default_rng(0).integers(_BAND, size=CHUNK)
        super().__init__(self._lowest + steps.astype(word))

    def added_to(self, read: Read, count: int) -> Iterator[np.ndarray]:
        if self.word.itemsize < 4:  # A sum may take a narrower word anywhere.
            return
        reach = self.word.type(256**self.word.itemsize // _NEAR // 2)

        def near() -> Iterator[np.ndarray]:
            for start in range(0, count, CHUNK):
                stop = min(start + CHUNK, count)
                added = read(start, stop) - self.words(start, stop)
                yield start + np.flatnonzero((added != 0) & (added + reach < 2 * reach))

        if _is_beyond_chance(sum(map(len, near())), count / _NEAR):
            yield from near()

    def telling_run(self, read: Read, count: int, counts: Counts) -> int | None:
        same = sum(map(len, self.survivors(read, count, counts)))
        if not same:
            return 1
        written, in_band, low, high = 0, 0, math.inf, -math.inf
        for start in range(0, count, CHUNK):
            words = read(start, min(start + CHUNK, count))
            # Counted from the band and around, small values of either sign lie together.
            places = (words - self._lowest)[words != self.words(start, start + len(words))]
            if len(places):
                low, high = min(low, int(places.min())), max(high, int(places.max()))
            written += len(places)
            in_band += int(np.count_nonzero(places < _BAND))
        if not written:
            return 1
        if not in_band:
            # How often values of the full range would hit the poison, and the rest lie so close.
            values = 256**self.word.itemsize
            hits = same * math.log(math.e * (same + written) / same / values)
            closeness = written * math.log((high - low + 1) / values)
            return 1 if hits + closeness < -_OUTLYING else None
        # A written value in the band equals its position's poison once in `_BAND` times.
        run = math.ceil((math.log(same + in_band) + _SURPRISE) / math.log(_BAND))
        if any(map(len, self.survivors(read, count, counts, run))):
            return run
        return 1 if _is_beyond_chance(same, (same + in_band) / _BAND) else None


def _is_beyond_chance(hits: int, chance: float) -> bool:
    """By Chernoff's bound, where ``chance`` is the number of hits to expect."""
    return hits > chance and hits * math.log(hits / chance) - hits + chance > _SURPRISE


def word_of(dtype: DType) -> np.dtype:
    return np.dtype(f"u{dtype.part.carrier.itemsize}")


@cache
def poison_for(dtype: DType) -> Poison:
    spare, word = _spare_bits(dtype.part), word_of(dtype)
    return _Banded(word) if spare is None else _Repeating(np.full(CHUNK, spare, word))


def guard_bytes(count: int, dtype: DType, seed: int) -> np.ndarray:
    """Bytes that differ along a guard and between blocks, so that no fill or copy keeps them."""
    guard = np.random.default_rng(seed).integers(0x81, 0xFF, count, np.uint8)
    width = dtype.part.carrier.itemsize
    if dtype.grid and width > 1:
        # Small floats, which `+=` always changes. It would leave a NaN or a huge value as it is.
        guard[width - 1 :: width] = 0x91 if dtype.part.name == "float16" else 0xA1
    return guard


def _spare_bits(dtype: DType) -> int | None:
    """A bit pattern that no kernel computes: a NaN with a payload, or a bool beyond 0 and 1."""
    if dtype.kind == "bool":
        return 0xA5
    if dtype.kind == "float" and dtype.bits == 8:
        nans = np.flatnonzero(np.isnan(byte_table(dtype)))
        return int(nans[len(nans) // 2])  # A negative one, where there is a choice.
    return _NANS.get(dtype.name)


def _in_runs(offsets: np.ndarray, length: int) -> np.ndarray:
    """Those rising ``offsets`` that belong to a run of at least ``length`` neighbors."""
    if length == 1:
        return offsets
    lengths = np.diff(np.flatnonzero(np.diff(offsets, prepend=-2, append=-2) != 1))
    return offsets[np.repeat(lengths >= length, lengths)]
