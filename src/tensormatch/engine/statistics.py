"""The results of a scan: a `Screening`, or `Statistics`. Results for parts of a pair merge."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent
from tensormatch.engine.slices.sums import Extremes

SQUARABLE = 2.0**400
"""Between this and its inverse, sums of squares neither overflow nor underflow."""
EXACT_SUMS = 1 << 16
"""Up to this many values, squares are summed in float64. More may be summed to six digits."""
_BINS = 18
"""On an axis longer than ``2**_BINS``, neighbors share an entry of `mismatch_indices`."""
_LISTED = 1024
"""Up to this many mismatches in a block, listing them is quicker than reducing each axis."""


def bin_bits(size: int) -> int:
    """Index ``i`` of an axis of this size falls in bin ``i >> bin_bits(size)``."""
    return max((size - 1).bit_length() - _BINS, 0)


def bin_count(size: int) -> int:
    return ((size - 1) >> bin_bits(size)) + 1


def unit_for(size: float) -> float:
    """The power of two that brings values of this size near 1, so that their squares fit."""
    return math.ldexp(1.0, min(-math.frexp(size)[1], 1000))


class Screening(NamedTuple):
    """The result of a screen, which is a scan for the verdict alone."""

    passed: bool
    peak: float = 0.0
    """The largest finite ``|expected|``, if the values passed.

    It may be too low for complex values, where it is their largest part, and in a test for
    equality, which may skip it.
    """
    squares: float = 0.0
    """The sum of the squares of the finite expected values, in float32's accuracy, or less."""
    nans: int = 0
    """How many NaN matched, or more."""

    @classmethod
    def of_all(cls, parts: Iterable["Screening"]) -> "Screening":
        """The result for all the parts together. It stops at the first that fails."""
        peak, squares, nans = 0.0, 0.0, 0
        for part in parts:
            if not part.passed:
                return part
            peak, squares, nans = max(peak, part.peak), squares + part.squares, nans + part.nans
        return cls(True, peak, squares, nans)

    @classmethod
    def of_pass(cls, found: "Statistics | Sums") -> "Screening":
        """The result for values that passed a full scan."""
        unscaled = isinstance(found, Sums) or found.unit == 1
        return cls(True, found.peak, found.expected_squares if unscaled else 0.0, found.nan_matched)


class ErrorLocation(NamedTuple):
    """An error, with its index and the two values there."""

    error: Any
    """A float, or an exact int between integers. Zero for NaN and infinity."""
    at: tuple[int, ...]
    actual: Any
    expected: Any


class Sums(NamedTuple):
    """What a loop returns for one block. Indices are row-major within it, and -1 for none."""

    mismatched: int
    nonfinite_mismatched: int
    nan_matched: int
    uncast: int
    error_squares: float
    actual_squares: float
    expected_squares: float
    peak: float
    max_rel: float
    max_excess: float
    largest: float
    largest_at: int
    worst: float
    worst_at: int
    nonfinite_at: int


SUMS_IN_C = "qqqqdddddddqdqq"
"""The fields of `Sums`, in the codes of `struct`."""


@dataclass(slots=True)
class Statistics:
    """Counts, extremes and sums. Those of errors and magnitudes cover finite values only."""

    shape: Shape
    count: int = 0
    mismatched: int = 0
    nonfinite_mismatched: int = 0
    """Of the mismatches, those where NaN or infinity disagree."""
    nan_matched: int = 0
    uncast: int = 0
    """Between two float types, how many coarser values are not the finer ones rounded."""

    unit: float = 1.0
    """Values are multiplied by this power of two before they are squared."""
    error_squares: float = 0.0
    actual_squares: float = 0.0
    expected_squares: float = 0.0

    peak: float = 0.0
    """The largest ``|expected|``."""
    max_rel: float = 0.0
    """The largest ``error / |expected|``, where expected is not zero."""
    max_excess: float = 0.0
    """How much more ``atol`` would have let every finite value match."""

    # Ties go to the first index in row-major order.
    largest: ErrorLocation | None = None
    """The largest error, whether or not it is a mismatch."""
    worst: ErrorLocation | None = None
    """The finite mismatch with the largest error."""
    nonfinite: ErrorLocation | None = None
    """The first mismatch of NaN or infinity."""

    mismatch_indices: list[np.ndarray] | None = None
    """For each axis, which indices hold a mismatch (see `bin_bits`). ``None`` without any."""
    slices: list[np.ndarray] | None = None
    """For each axis, the sums of its slices, if the scan had a `Slicing`. Of the other fields,
    such a scan fills only `peak`, the counts of NaN, and `max_excess` as for no tolerance."""

    def add(self, other: "Statistics | Sums") -> None:
        """Take in the counts, sums and maxima of other values."""
        self.mismatched += other.mismatched
        self.nonfinite_mismatched += other.nonfinite_mismatched
        self.nan_matched += other.nan_matched
        self.uncast += other.uncast
        self.error_squares += other.error_squares
        self.actual_squares += other.actual_squares
        self.expected_squares += other.expected_squares
        self.peak = max(self.peak, other.peak)
        self.max_rel = max(self.max_rel, other.max_rel)
        self.max_excess = max(self.max_excess, other.max_excess)

    def add_extremes(self, extremes: Extremes) -> None:
        """Take in what a scan for the sums of slices finds beside them."""
        self.peak = max(self.peak, extremes.peak)
        self.max_excess = max(self.max_excess, extremes.largest_error)
        self.nonfinite_mismatched += extremes.nonfinite_mismatched
        self.nan_matched += extremes.nan_matched

    def merge(self, other: "Statistics") -> "Statistics":
        """Take in the statistics of another part of the same tensors."""
        self.add(other)
        self.count += other.count
        self.largest = worse(self.largest, other.largest)
        self.worst = worse(self.worst, other.worst)
        self.nonfinite = worse(self.nonfinite, other.nonfinite)
        if other.mismatch_indices is not None:
            for bins, more in zip(self._bins(), other.mismatch_indices, strict=True):
                bins |= more
        if self.slices is not None and other.slices is not None:
            self.slices = list(map(np.add, self.slices, other.slices))
        return self

    def mark(self, box: Box, flags: np.ndarray, count: int) -> None:
        """Record the indices of the ``count`` mismatches in ``box``, which ``flags`` marks."""
        bins = self._bins()
        if box and count <= _LISTED:
            places = np.unravel_index(flags.nonzero()[0], extent(box))
            for found, at, part, size in zip(bins, places, box, self.shape, strict=True):
                found[(at + part.start) >> bin_bits(size)] = True
            return
        for axis, (part, size) in enumerate(zip(box, self.shape, strict=True)):
            rows = flags.reshape(part.stop - part.start, -1)
            along: Any = rows.any(1) if rows.shape[1] > 1 else rows[:, 0]
            bits = bin_bits(size)
            first, last = part.start >> bits, (part.stop - 1) >> bits
            if bits:
                starts = np.maximum((np.arange(first, last + 1) << bits) - part.start, 0)
                along = np.logical_or.reduceat(along, starts)
            bins[axis][first : last + 1] |= along
            if all(later.all() for later in bins[axis + 1 :]):
                return
            flags = np.asarray(rows.any(0)) if len(rows) > 1 else rows

    def _bins(self) -> list[np.ndarray]:
        if self.mismatch_indices is None:
            self.mismatch_indices = [np.zeros(bin_count(size), bool) for size in self.shape]
        return self.mismatch_indices

    @property
    def max_abs(self) -> Any:
        return 0 if self.largest is None else self.largest.error

    @property
    def error_norm(self) -> float:
        return max(math.sqrt(self.error_squares) / self.unit, float(self.max_abs))

    @property
    def expected_norm(self) -> float:
        return math.sqrt(self.expected_squares) / self.unit

    @property
    def rms(self) -> float:
        """The root mean square of the expected values, with an infinity counted as zero."""
        count = max(self.count - self.nan_matched, 1)
        return max(math.sqrt(self.expected_squares / count) / self.unit, self.peak / count**0.5)

    @property
    def rel_l2(self) -> float:
        """``|actual - expected| / |expected|`` in the L2 norm; infinite against all zeros."""
        if not self.max_abs:
            return 0.0
        if not self.expected_squares:
            return math.inf
        # The squares of errors far smaller than the values underflow; the largest error does not.
        error = max(math.sqrt(self.error_squares), float(self.max_abs) * self.unit)
        rounded = float(f"{error / math.sqrt(self.expected_squares):.{self._digits}g}")
        return max(rounded, math.ulp(0.0))

    @property
    def cosine(self) -> float | None:
        if not self.max_abs and not self.nonfinite_mismatched:
            return 1.0 if self.peak else None
        norms = math.sqrt(self.actual_squares) * math.sqrt(self.expected_squares)
        if not norms:
            return None
        product = (self.actual_squares + self.expected_squares - self.error_squares) / 2
        return round(min(max(product / norms, -1.0), 1.0), self._digits)

    @property
    def _digits(self) -> int:
        """The digits of a sum that do not depend on the order in which it was added up."""
        return 9 if self.count <= EXACT_SUMS else 6


def worse(one: ErrorLocation | None, other: ErrorLocation | None) -> ErrorLocation | None:
    if one is None or other is None:
        return one or other
    return one if (one.error, other.at) >= (other.error, one.at) else other
