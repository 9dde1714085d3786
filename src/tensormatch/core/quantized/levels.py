"""What each code stands for, and how far rounding to it can move a value. Both are in scales."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensormatch.core.dtypes import DType

_HALF = 0.501
"""Half a step, with room for the error of float32."""
_PAIRED_FROM = 1 << 14
"""From this many codes on, they are looked up two at a time, which is twice as fast."""


class Levels(NamedTuple):
    """The values that a quantizer rounds to, before they are scaled."""

    dtype: DType
    """The type of the codes."""
    codebook: tuple[float, ...] | None = None
    """The value of each code, where that is not the code itself."""
    bits: int | None = None
    """The width of integer codes that are stored in a wider type."""
    clipping: float = 0.0
    """How far beyond half a step the values at the lowest and highest level may lie."""
    rounding: float = 0.0
    """The relative error that the quantizer's own arithmetic adds."""

    @property
    def middle(self) -> int:
        """The level from which `rounding` is counted, where there is a zero point."""
        return 1 << self.dtype.bits - 1 if self.dtype.kind == "uint" and not self.codebook else 0

    @property
    def reach(self) -> float:
        """How far the levels reach from their middle."""
        if self.codebook:
            return max(map(abs, self.codebook))
        if self.dtype.grid:
            return self.dtype.grid.max
        return 2.0 ** ((self.bits or self.dtype.bits) - 1)

    @property
    def finest_step(self) -> float:
        """The step between the levels near zero. A codebook counts as evenly spaced."""
        if self.codebook:
            return 2 * self.reach / len(self.codebook)
        return self.dtype.grid.step if self.dtype.grid else 1.0

    def values(self, codes: np.ndarray) -> np.ndarray:
        """The level of each code, as a new array of float32."""
        if not self.codebook and (self.dtype.native or self.dtype.kind == "uint"):
            return codes.astype(np.float32, order="C")
        return _looked_up(codes, Levels._values, self)

    def errors(self, codes: np.ndarray, middle: int) -> np.ndarray:
        """The largest error of a value that got each code, as a new array of float32."""
        if self.dtype.bits > 8:
            return np.array(self._errors(codes, middle), np.float32)
        return _looked_up(codes, Levels._errors, self, middle)

    def _values(self, codes: np.ndarray) -> np.ndarray:
        if self.codebook:
            return np.take(self.codebook, codes, mode="wrap")
        return self.dtype.decode(codes).astype(np.float64)

    def _errors(self, codes: np.ndarray, middle: int) -> np.ndarray:
        values = self._values(codes)
        if self.codebook or self.dtype.grid:
            errors = self._uneven_errors(values)
        else:
            errors = self._integer_errors(values)
        largest = abs(values - middle) + errors
        return np.nan_to_num(errors + largest * self.rounding, posinf=0)

    def _integer_errors(self, values: np.ndarray) -> np.ndarray:
        bits = self.bits or self.dtype.bits
        low = -(1 << bits - 1) if self.dtype.kind == "int" else 0
        high = low + (1 << bits) - 1
        # Narrow types map the largest magnitude to the lowest code, so the top one may be clipped.
        top = max(self.clipping, 0.5 if bits <= 4 else 0)
        return _HALF + self.clipping * (values == low) + top * (values == high)

    def _uneven_errors(self, values: np.ndarray) -> np.ndarray:
        """Half of the wider gap beside each level."""
        if (grid := self.dtype.grid) and grid.mantissa > 4:
            return np.maximum(abs(values) * 2 * grid.rounding, grid.step) * _HALF
        every = self._values(np.arange(256, dtype=np.uint8))
        levels = np.unique(every[np.isfinite(every)])
        gaps = np.diff(levels, prepend=levels[0], append=levels[-1])
        errors = np.maximum(gaps[:-1], gaps[1:]) * _HALF
        errors[[0, -1]] += self.clipping
        return errors.take(np.searchsorted(levels, values), mode="clip")


def _looked_up(codes: np.ndarray, function: Callable[..., np.ndarray], *key: object) -> np.ndarray:
    """``function`` of codes that take a byte each, from a table of its results."""
    raw = np.asarray(codes, order="C").view(np.uint8)
    if raw.size < _PAIRED_FROM or raw.size % 2:
        return np.asarray(_table(function, *key).take(raw))
    pairs = _pair_table(function, *key).take(raw.reshape(-1).view("<u2"), mode="wrap")
    return pairs.view(np.float32).reshape(raw.shape)


@lru_cache(maxsize=256)
def _table(function: Callable[..., np.ndarray], levels: Levels, *arguments: object) -> np.ndarray:
    every_code = np.arange(256, dtype=np.uint8).view(levels.dtype.carrier)
    return function(levels, every_code, *arguments).astype(np.float32)


@lru_cache(maxsize=16)
def _pair_table(function: Callable[..., np.ndarray], *key: object) -> np.ndarray:
    table = _table(function, *key)
    return np.stack(np.meshgrid(table, table), axis=-1).view(np.uint64).reshape(-1)
