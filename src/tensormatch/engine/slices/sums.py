"""The sums that a scan keeps for each slice of each axis, and how a block adds to them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape
from tensormatch.core.view import Array

ERRORS, SQUARES, FOURTHS, GROWTH, COUNT = range(CHANNELS := 5)
"""The rows of an axis's sums, in the order of `rules.moments`."""
_BINS = 14
"""On an axis longer than ``2**_BINS``, neighboring slices share their sums."""
_ROW_COST = 4
"""Finishing the sums of a row takes a loop as long as carrying this many columns."""


def slice_bits(size: int) -> int:
    """Index ``i`` of an axis of this size is summed in bin ``i >> slice_bits(size)``."""
    return max((size - 1).bit_length() - _BINS, 0)


def no_sums(shape: Shape) -> list[np.ndarray]:
    """Zeros for each channel and bin of each axis. A scalar counts as one axis of one value."""
    return [np.zeros((CHANNELS, ((size - 1) >> slice_bits(size)) + 1)) for size in shape or (1,)]


class Cutoffs(NamedTuple):
    """Which values a scan leaves out of its sums."""

    ceiling: float = math.inf
    rounding: float = 0.0
    """Values from the ceiling up are left out if their relative error is at most this."""
    outlier: float = math.inf
    """Larger errors are left out, since another limit judges them."""


NO_CUTOFFS = Cutoffs()


@dataclass(frozen=True, eq=False)
class Slicing:
    """Asks a scan for the sums of each slice."""

    weights: tuple[np.ndarray, ...] | None = None
    """A factor for each bin of each axis. A value's squares are weighted by their product."""
    cutoffs: Cutoffs = NO_CUTOFFS


class Extremes(NamedTuple):
    """What a loop returns for one block, besides the sums of its rows and columns."""

    peak: float
    largest_error: float
    nonfinite_mismatched: int
    nan_matched: int


class Lines(NamedTuple):
    """The rows and columns of a block: their weights, and their sums for a loop to fill in."""

    row_weights: np.ndarray
    column_weights: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def weighted(cls, rows: np.ndarray, columns: np.ndarray) -> "Lines":
        return cls(rows, columns, *(np.zeros((CHANNELS, len(of))) for of in (rows, columns)))


def aligned_boxes(box: Box, shape: Shape, origin: tuple[int, ...]) -> Iterator[Box]:
    """Cut ``box``, which counts from ``origin``, so each side spans whole bins or part of one."""
    cuts = []
    for part, size, offset in zip(box, shape, origin, strict=True):
        step = 1 << slice_bits(size)
        first = min(part.start + -(part.start + offset) % step, part.stop)
        last = max(part.stop - (part.stop + offset) % step, first)
        edges = sorted({part.start, first, last, part.stop})
        cuts.append([slice(*pair) for pair in itertools.pairwise(edges)])
    return itertools.product(*cuts)


class Sheet:
    """One of the `aligned_boxes` seen as a matrix, whose rows and columns a loop sums.

    Each axis is two factors of the box's size: its bins, and the indices in a bin. The leading
    factors make the rows and the others the columns, split so that there are few of both.
    """

    def __init__(self, box: Box, shape: Shape, splits: range | None = None) -> None:
        self.bins: list[slice] = []
        self.factors: list[int] = []
        for part, size in zip(box or (slice(0, 1),), shape or (1,), strict=True):
            bits = slice_bits(size)
            first, stop = part.start >> bits, ((part.stop - 1) >> bits) + 1
            self.bins.append(slice(first, stop))
            self.factors += [stop - first, (part.stop - part.start) // (stop - first)]
        self.split = min(splits or range(len(self.factors)), key=self._cost)
        self.rows = math.prod(self.factors[: self.split])
        self.columns = math.prod(self.factors[self.split :])

    def _cost(self, split: int) -> int:
        return _ROW_COST * math.prod(self.factors[:split]) + math.prod(self.factors[split:])

    def lines(self, slicing: Slicing) -> Lines:
        """The rows and columns with their weights, and nothing summed yet."""
        return Lines.weighted(*self.weights(slicing))

    def weights(self, slicing: Slicing) -> tuple[np.ndarray, np.ndarray]:
        """The weight of each row, and of each column."""
        if slicing.weights is None:
            return np.ones(self.rows), np.ones(self.columns)
        parts = []
        for weights, bins, each in zip(slicing.weights, self.bins, self.factors[1::2], strict=True):
            parts += [weights[bins], np.ones(each)]
        return _products(parts[: self.split]), _products(parts[self.split :])

    def add_to(self, sums: list[np.ndarray], of: Lines) -> None:
        """Add the sums of the rows and columns to those of each axis."""
        for total, bins, stack in zip(
            sums, self.bins, self.stacks(of.rows, of.columns), strict=True
        ):
            total[:, bins] += np.einsum("cobi->cb", stack)

    def stacks(self, rows: Array, columns: Array) -> Iterator[Array]:
        """For each axis, the lines' sums by channel, outer factors, bin and inner factors."""
        for factor in range(0, len(self.factors), 2):
            lines, first = (rows, 0) if factor < self.split else (columns, self.split)
            outer = math.prod(self.factors[first:factor])
            yield lines.reshape(CHANNELS, outer, self.factors[factor], -1)


def _products(parts: list[np.ndarray]) -> np.ndarray:
    """The product of each combination of one number from each part, in row-major order."""
    return reduce(np.multiply.outer, parts, np.ones(1)).ravel()
