"""The values on which guesses are screened: all of a small tensor, and some of a large one."""

import math
from functools import cache, lru_cache

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES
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
_CONTEXT = 512
"""Values taken from anywhere, to see what a guess would do to those that match."""
_ACROSS = 32
"""Values taken from each slice through the worst one. On a device, a later read is a wait."""


@cache
def _fractions(axis: int) -> np.ndarray:
    """Multiples of an irrational number: any first few cover an axis evenly, with no period."""
    primes = [n for n in range(2, 320) if all(n % d for d in range(2, math.isqrt(n) + 1))]
    return (np.arange(1, _MOST + 1) * math.sqrt(primes[axis])) % 1


def spread(shape: Shape, count: int) -> Points:
    """Points all over ``shape``, the same on every run: each one once, if ``count`` is enough."""
    return _spread(shape, min(count, math.prod(shape)))


@lru_cache(maxsize=16)
def _spread(shape: Shape, count: int) -> Points:
    if count == math.prod(shape):
        return np.unravel_index(np.arange(count), shape)
    return tuple([(_fractions(i)[:count] * n).astype(np.int64) for i, n in enumerate(shape)])


def widened(view: View, carried: np.ndarray) -> np.ndarray:
    """Carriers of ``view`` as float64 or complex128."""
    wide = np.complex128 if view.dtype.kind == "complex" else np.float64
    return view.dtype.decode(carried).astype(wide, copy=False)


def values_at(view: View, points: Points) -> np.ndarray:
    return widened(view, view.take(points))


def gap(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The absolute error: zero where NaN or infinity agree, and infinite where they do not."""
    error = abs(actual - expected)
    unknown = error != error
    if not np.count_nonzero(unknown):
        return error
    agree = (actual == expected) | ((actual != actual) & (expected != expected))
    return np.where(unknown, np.where(agree, 0.0, np.inf), error)


def finite(values: np.ndarray) -> np.ndarray:
    """With zeros for NaN and infinity."""
    flags = np.isfinite(values)
    return values if all_true(flags) else np.where(flags, values, 0)


def rounding_of(pair: Pair) -> float:
    """The relative error of rounding to the coarser side's type; zero between integers."""
    grids = [view.dtype.grid for view in pair[:2] if view.dtype.grid]
    return min(grids).rounding if grids else 0.0


def tolerances(criterion: Criterion, rounding: float) -> tuple[float, float]:
    """The (rtol, atol) that admit at least whatever single values ``criterion`` does."""
    if criterion.max_ulp is not None and not criterion.rtol and criterion.atol > 1e300:
        return 2 * rounding * criterion.max_ulp, 0.0
    return criterion.rtol, criterion.atol


class Sample:
    """Values of both sides at `points`. Those that a mask hides are left out."""

    def __init__(self, pair: Pair, criterion: Criterion, tally: Statistics, region: Region):
        actual, expected = pair.actual, pair.expected
        self.whole = expected.size <= WHOLE
        self.complete = region.size <= WHOLE
        """Whether it holds every mismatch, and no point of the region twice."""
        if self.whole:
            self.points, self.even = spread(pair.shape, WHOLE), expected.size
        else:
            self.points, self.even = _chosen(pair, tally, region)
        """The first `even` points cover the region evenly."""
        self._thinned = False
        if pair.mask is not None:
            kept = self.carriers(pair.mask)
            self.points = tuple([indices[kept] for indices in self.points])
            self.even, self._thinned = int(np.count_nonzero(kept[: self.even])), True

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
        self.error = gap(self.actual, self.expected)
        self.magnitude = finite(abs(self.expected))
        self.limit = self.limits(criterion)
        self.bad = self._mismatches(pair)

    def carriers(self, view: View) -> np.ndarray:
        return view.read().ravel() if self.whole and not self._thinned else view.take(self.points)

    def of(self, view: View) -> np.ndarray:
        """Another view's values at the same points."""
        return widened(view, self.carriers(view))

    def gap_of(self, view: View) -> np.ndarray:
        """The errors if ``view`` stood in the place of actual."""
        return gap(self.of(view), self.expected)

    def limits(self, criterion: Criterion) -> np.ndarray:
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


def _chosen(pair: Pair, tally: Statistics, region: Region) -> tuple[Points, int]:
    shape, size = pair.shape, pair.expected.size
    if region.size <= WHOLE:
        count = WHOLE
    elif all(view.data is not None or view.mapped or view.layout for view in pair[:2]):
        count = _MOST if size >= 1 << 22 and pair.actual.device == "cpu" else 2048
    else:
        count = 1024  # Each value costs a read from a file, or the decoding of a block.
    groups = [region.points(spread(region.shape, count))]
    if region.size < size:
        groups.append(spread(shape, _CONTEXT))
    for view in pair[:2] if region.size > WHOLE else ():
        if isinstance(view, SparseView):  # Points from all over would find only zeros.
            stored = view.positions[spread(view.positions.shape, _CONTEXT)[0]]
            groups.append(np.unravel_index(stored, shape))
    if tally.worst and region.size > WHOLE and len(shape) > 1:
        for axis, index in enumerate(tally.worst.at):
            across = list(region.points(spread(region.shape, _ACROSS)))
            across[axis] = np.full(_ACROSS, index)
            groups.append(tuple(across))
    if tally.mismatched and region.size > WHOLE:
        spots = [spot.at for spot in (tally.worst, tally.nonfinite) if spot]
        groups.append(tuple(np.array(spots, np.int64).T))
    points = tuple([np.concatenate(parts) for parts in zip(*groups, strict=True)])
    return points, len(groups[0][0])
