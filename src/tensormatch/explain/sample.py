"""The values on which guesses are screened: all of a small tensor, and some of a large one."""

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import ArrayView, Points, View
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import all_true
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.explain.where.region import Region

WHOLE = 4096
"""A tensor, or a region of mismatches, of up to this many values is read in full."""
_MOST = 8192
"""The most values that are sampled from the region of a large tensor."""
_CONTEXT = 512
"""How many values are sampled from the whole tensor, to see what a guess does to matching ones."""
_ACROSS = 32
"""How many values are sampled from each slice through the worst one, to save a later read."""


def widened(view: View, carried: np.ndarray) -> np.ndarray:
    """Values in the storage type of ``view``, as float64 or complex128."""
    wide = np.complex128 if view.dtype.kind == "complex" else np.float64
    return view.dtype.decode(carried).astype(wide, copy=False)


def values_at(view: View, points: Points) -> np.ndarray:
    return widened(view, view.take(points))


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


def rounding_of(pair: Pair) -> float:
    """The relative error of rounding to the coarser side's type; zero between integers."""
    grids = [view.dtype.grid for view in (pair.actual, pair.expected) if view.dtype.grid]
    return min(grids).rounding if grids else 0.0


def tolerances(criterion: Criterion, rounding: float) -> tuple[float, float]:
    """An rtol and an atol that admit every single value that ``criterion`` admits."""
    if criterion.max_ulp is not None and not criterion.rtol and criterion.atol > 1e300:
        return 2 * rounding * criterion.max_ulp, 0.0
    return criterion.rtol, criterion.atol


class Sample:
    """The values of both sides at `points`, with their errors. Masked values are left out."""

    def __init__(self, pair: Pair, criterion: Criterion, statistics: Statistics, region: Region):
        actual, expected = pair.actual, pair.expected
        self.whole = expected.size <= WHOLE
        self.complete = region.size <= WHOLE
        """Whether the sample holds every point of the region once, and so every mismatch."""
        if self.whole:
            self.points, self.even = sample_points(pair.shape, WHOLE), expected.size
        else:
            self.points, self.even = _choose_points(pair, statistics, region)
        """The first `even` points cover the region evenly."""
        self._masked = False
        if pair.mask is not None:
            kept = self.carriers(pair.mask)
            self.points = tuple([indices[kept] for indices in self.points])
            self.even, self._masked = int(np.count_nonzero(kept[: self.even])), True

        self.carried = self.carriers(actual), self.carriers(expected)
        self.size = len(self.carried[0])
        self.extra_atol = None if pair.extra_atol is None else finite(self.of(pair.extra_atol))
        self.criterion = criterion
        self.rounding = rounding_of(pair)

        if "other" in (actual.dtype.kind, expected.dtype.kind):
            self.actual = self.expected = np.zeros(self.size)
        else:
            self.actual = widened(actual, self.carried[0])
            self.expected = widened(expected, self.carried[1])
        self.error = abs_error(self.actual, self.expected)
        self.magnitude = finite(abs(self.expected))
        self.limit = self.limits(criterion)
        self.bad = self._mismatches(pair)

    def carriers(self, view: View) -> np.ndarray:
        """The values of ``view`` at the sample's points, in its storage type."""
        return view.read().ravel() if self.whole and not self._masked else view.take(self.points)

    def of(self, view: View) -> np.ndarray:
        """Another view's values at the same points."""
        return widened(view, self.carriers(view))

    def errors_of(self, view: View) -> np.ndarray:
        """The errors if ``view`` stood in the place of actual."""
        return abs_error(self.of(view), self.expected)

    def limits(self, criterion: Criterion) -> np.ndarray:
        """The error that ``criterion`` allows at each point."""
        rtol, atol = tolerances(criterion, self.rounding)
        limit = self.magnitude * rtol + atol
        return limit if self.extra_atol is None else limit + self.extra_atol

    def _mismatches(self, pair: Pair) -> np.ndarray:
        c, types = self.criterion, (pair.actual.dtype, pair.expected.dtype)
        fits = all(
            t.grid.mantissa <= 52 if t.grid else t.kind != "other" and t.bits < 64 for t in types
        )
        if not self.size or (fits and c.equal_nan and not c.bitwise and c.max_ulp is None):
            return self.error > self.limit
        sides = map(ArrayView, self.carried, types)
        extra_atol = (
            None if self.extra_atol is None else ArrayView(self.extra_atol, DTYPES["float64"])
        )
        return scan.mismatches(Pair(next(sides), next(sides), None, extra_atol), c)


def _choose_points(pair: Pair, statistics: Statistics, region: Region) -> tuple[Points, int]:
    """The points of a large tensor's sample, and how many of the first cover the region evenly."""
    shape, size = pair.shape, pair.expected.size
    if region.size <= WHOLE:
        count = WHOLE
    elif all(
        view.data is not None or view.mapped or view.layout for view in (pair.actual, pair.expected)
    ):
        count = _MOST if size >= 1 << 22 and pair.actual.device == "cpu" else 2048
    else:
        count = 1024  # Each value costs a read from a file, or the decoding of a block.
    groups = [region.points(sample_points(region.shape, count))]
    if region.size < size:
        groups.append(sample_points(shape, _CONTEXT))
    for view in (pair.actual, pair.expected) if region.size > WHOLE else ():
        if isinstance(view, SparseView):  # Points from all over would find only zeros.
            stored = view.positions[sample_points(view.positions.shape, _CONTEXT)[0]]
            groups.append(np.unravel_index(stored, shape))
    if statistics.worst and region.size > WHOLE and len(shape) > 1:
        for axis, index in enumerate(statistics.worst.at):
            across = list(region.points(sample_points(region.shape, _ACROSS)))
            across[axis] = np.full(_ACROSS, index)
            groups.append(tuple(across))
    if statistics.mismatched and region.size > WHOLE:
        locations = [
            location.at for location in (statistics.worst, statistics.nonfinite) if location
        ]
        groups.append(tuple(np.array(locations, np.int64).T))
    points = tuple([np.concatenate(parts) for parts in zip(*groups, strict=True)])
    return points, len(groups[0][0])
