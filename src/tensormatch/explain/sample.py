"""The values on which guesses are screened: all of a small tensor, and some of a large one."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import ArrayView, Points, View
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import all_true, largest
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.explain.where.region import Region

WHOLE = 4096
"""A tensor, or a region of mismatches, of up to this many values is read in full."""
_CONTEXT = 512
"""How many values are sampled from the whole tensor, to see what a guess does to matching ones."""
_ACROSS = 32
"""How many values are sampled from each slice through the worst one, to save a later read."""
_NEIGHBORS = 256
"""How many sampled values come with their neighbor along each of the last two axes."""


class Rounding(NamedTuple):
    """The largest error of one rounding: ``relative * |value| + absolute``."""

    relative: float = 0.0
    absolute: float = 0.0


class Neighbors(NamedTuple):
    """Positions in a sample: the value at ``second[i]`` is next to the one at ``first[i]``."""

    first: np.ndarray
    second: np.ndarray


def widened(view: View, carried: np.ndarray) -> np.ndarray:
    """Values in the storage type of ``view``, as float64 or complex128."""
    wide = np.complex128 if view.dtype.kind == "complex" else np.float64
    return view.dtype.decode(carried).astype(wide, copy=False)


def values_at(view: View, points: Points) -> np.ndarray:
    return widened(view, view.take(points))


def values_at_offsets(view: View, offsets: np.ndarray) -> np.ndarray:
    """The values at these row-major offsets, in an array of the offsets' shape."""
    return values_at(view, np.unravel_index(offsets.ravel(), view.shape)).reshape(offsets.shape)


def abs_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The absolute error: zero where NaN or infinity agree, and infinite where they do not."""
    error = abs(actual - expected)
    unknown = error != error
    if not np.count_nonzero(unknown):
        return error
    agree = (actual == expected) | ((actual != actual) & (expected != expected))
    return np.where(unknown, np.where(agree, 0.0, np.inf), error)


def finite(values: np.ndarray) -> np.ndarray:
    """``values`` with zeros in place of NaN and infinity."""
    flags = np.isfinite(values)
    return values if all_true(flags) else np.where(flags, values, 0)


def smallest(values: np.ndarray) -> float:
    """The least value of a flat array that is not empty."""
    return float(values[values.argmin()])


def median(values: np.ndarray, default: float = 0.0) -> float:
    """The middle value, or the upper of the two. Unlike NumPy's, it is one of the values."""
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle]) if len(values) else default


def distinct(values: np.ndarray, most: int) -> int:
    """How many different finite values there are, counting no further than ``most``."""
    values, count = values[np.isfinite(values)], 0
    while len(values) and count < most:
        values, count = values[values != values[0]], count + 1
    return count


def spread_of(values: np.ndarray, rounding: float) -> float:
    """The range of the finite values, less what rounding could blur; or zero."""
    values = values[np.isfinite(values)].real
    if not len(values):
        return 0.0
    return max(largest(values) - smallest(values) - 2 * rounding * largest(abs(values)), 0.0)


def rounding_of(actual: View, expected: View) -> Rounding:
    """The error of rounding to the coarser side's type; zero between integers."""
    grids = [view.dtype.grid for view in (actual, expected) if view.dtype.grid]
    if not grids:
        return Rounding()
    return Rounding(min(grids).rounding, max(grid.step for grid in grids))


def tolerances(criterion: Criterion, rounding: Rounding) -> tuple[float, float]:
    """An rtol and an atol that admit every single value that ``criterion`` admits."""
    if criterion.max_ulp is None or criterion.rtol or criterion.atol < 1e300:
        return criterion.rtol, criterion.atol
    # ULPs are counted after the finer side is rounded, which adds half of one.
    ulps = criterion.max_ulp + 0.5
    return 2 * ulps * rounding.relative, ulps * rounding.absolute


class Sample:
    """The values of both sides at `points`, with their errors. Masked values are left out."""

    def __init__(self, pair: Pair, criterion: Criterion, statistics: Statistics, region: Region):
        actual, expected = pair.actual, pair.expected
        self.whole = expected.size <= WHOLE
        """Whether the sample is the whole tensor."""
        self.complete = region.size <= WHOLE
        """Whether the sample holds every point of the region once, and so every mismatch."""
        self._covered = Region.whole(pair.shape) if self.whole else region
        groups = _choose_points(pair, statistics, self._covered)
        self.points: Points = tuple([np.concatenate(part) for part in zip(*groups, strict=True)])
        self.even = self._even_before_mask = len(groups[0][0])
        """How many of the first points cover the region evenly."""
        self._kept = None
        if pair.mask is not None:
            self._kept = kept = self.carriers(pair.mask)
            self.points = tuple([indices[kept] for indices in self.points])
            self.even = int(np.count_nonzero(kept[: self.even]))

        self.shape, self.types = pair.shape, (actual.dtype, expected.dtype)
        self.carried = self.carriers(actual), self.carriers(expected)
        self.size = len(self.carried[0])
        self.extra_atol = None if pair.extra_atol is None else finite(self.of(pair.extra_atol))

        if "other" in (actual.dtype.kind, expected.dtype.kind):
            self.actual = self.expected = np.zeros(self.size)
        else:
            self.actual = widened(actual, self.carried[0])
            self.expected = widened(expected, self.carried[1])
        self.error = abs_error(self.actual, self.expected)
        self.magnitude = finite(abs(self.expected))
        self.limit = self._limits(criterion, rounding_of(actual, expected))
        """The error that the criterion allows at each point."""
        self.bad = self._mismatches(criterion)
        """Whether each value is a mismatch."""

    def carriers(self, view: View) -> np.ndarray:
        """The values of ``view`` at the sample's points, in its storage type."""
        return view.read().ravel() if self.whole and self._kept is None else view.take(self.points)

    def of(self, view: View) -> np.ndarray:
        """Another view's values at the same points."""
        return widened(view, self.carriers(view))

    @cached_property
    def offsets(self) -> np.ndarray:
        """The row-major offset of each point."""
        return np.asarray(np.ravel_multi_index(self.points, self.shape))

    @cached_property
    def typical(self) -> float:
        """The median size of the expected values that are not zero. Outliers do not move it."""
        return median(self.magnitude[self.magnitude > 0])

    def neighbors(self) -> list[Neighbors]:
        """For each of the region's last two axes, pairs of points that are adjacent along it."""
        shape, found = self._covered.shape, []
        for place, axis in enumerate(_last_axes(shape)):
            if self.complete:
                step = row_major_strides(shape)[axis]
                first = np.arange(self._even_before_mask - step)
            else:
                step, first = self._even_before_mask + place * _NEIGHBORS, np.arange(_NEIGHBORS)
            found.append(self._unmasked(Neighbors(first, first + step)))
        return found

    def _unmasked(self, pairs: Neighbors) -> Neighbors:
        """The pairs that the mask keeps, by their positions among the points that it keeps."""
        if self._kept is None:
            return pairs
        both = self._kept[pairs.first] & self._kept[pairs.second]
        position = self._kept.cumsum() - 1
        return Neighbors(position[pairs.first[both]], position[pairs.second[both]])

    def _limits(self, criterion: Criterion, rounding: Rounding) -> np.ndarray:
        rtol, atol = tolerances(criterion, rounding)
        limits = self.magnitude * rtol + atol
        return limits if self.extra_atol is None else limits + self.extra_atol

    def _mismatches(self, criterion: Criterion) -> np.ndarray:
        plain = criterion.equal_nan and not criterion.bitwise and criterion.max_ulp is None
        if not self.size or (plain and all(map(_fits_float64, self.types))):
            return self.error > self.limit
        actual, expected = map(ArrayView, self.carried, self.types)
        pair = Pair(actual, expected)
        if self.extra_atol is not None:
            pair = pair._replace(extra_atol=ArrayView(self.extra_atol, DTYPES["float64"]))
        return scan.mismatches(pair, criterion)


def _fits_float64(dtype: DType) -> bool:
    return dtype.grid.mantissa <= 52 if dtype.grid else dtype.kind != "other" and dtype.bits < 64


def _last_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1][-2:]


def _choose_points(pair: Pair, statistics: Statistics, region: Region) -> list[Points]:
    """The groups of points in a sample. The first covers the region evenly."""
    ranks = sample_points(region.shape, WHOLE if region.size <= WHOLE else _affordable(pair))
    groups = [region.points(ranks)]
    if region.size > WHOLE:
        for axis in _last_axes(region.shape):
            beside = [rank[:_NEIGHBORS] for rank in ranks]
            beside[axis] = (beside[axis] + 1) % region.shape[axis]
            groups.append(region.points(tuple(beside)))
        groups += _telling_points(pair, statistics, region)
    if region.size < pair.expected.size:
        groups.append(sample_points(pair.shape, _CONTEXT))
    return groups


def _affordable(pair: Pair) -> int:
    """How many values to sample from a large region."""
    sides = pair.actual, pair.expected
    if not all(view.data is not None or view.mapped or view.layout for view in sides):
        return 1024  # Each value costs a read from a file, or the decoding of a block.
    return 8192 if pair.expected.size >= 1 << 22 and pair.actual.device == "cpu" else 2048


def _telling_points(pair: Pair, statistics: Statistics, region: Region) -> list[Points]:
    """Points that an even sample of a large region would miss."""
    groups: list[Points] = []
    for view in (pair.actual, pair.expected):
        if isinstance(view, SparseView):  # Points from all over would find only zeros.
            stored = view.positions[sample_points(view.positions.shape, _CONTEXT)[0]]
            groups.append(np.unravel_index(stored, pair.shape))
    if statistics.worst and len(pair.shape) > 1:
        for axis, index in enumerate(statistics.worst.at):
            across = list(region.points(sample_points(region.shape, _ACROSS)))
            across[axis] = np.full(_ACROSS, index)
            groups.append(tuple(across))
    if places := [found.at for found in (statistics.worst, statistics.nonfinite) if found]:
        groups.append(tuple(np.array(places, np.int64).T))
    return groups
