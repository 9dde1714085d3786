"""The indices of each axis that hold mismatches. Every mismatch lies in their product."""

import itertools
import math

import numpy as np

from tensormatch.core.boxes import Box, Shape, with_range
from tensormatch.core.view import Points
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics, bin_bits
from tensormatch.explain.where.axes import Range, runs

_REFINED = 2
"""A long axis gets exact edges if it has at most this many ranges: each edge costs a scan."""


class Extent:
    """The ranges of one axis that hold mismatches."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray, size: int) -> None:
        self.starts, self.stops, self.size = starts, stops, size
        self.start, self.stop = int(starts[0]), int(stops[-1])
        self.count = self.stop - self.start if len(starts) == 1 else int((stops - starts).sum())

    @classmethod
    def between(cls, start: int, stop: int, size: int) -> "Extent":
        return cls(np.array([start]), np.array([stop]), size)

    @classmethod
    def of_hits(cls, hits: np.ndarray, size: int) -> "Extent":
        if np.count_nonzero(hits) == len(hits):
            return cls.between(0, size, size)
        bits = bin_bits(size)
        starts, stops = runs(hits.nonzero()[0])
        return cls(starts << bits, np.minimum(stops << bits, size) if bits else stops, size)

    @property
    def ranges(self) -> list[Range]:
        return list(zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def nth(self, ranks: np.ndarray) -> np.ndarray:
        """The index at each of ``ranks``, counting only the indices of this extent."""
        if len(self.starts) == 1:
            return ranks + self.start if self.start else ranks
        ends = (self.stops - self.starts).cumsum()
        return ranks + (self.stops - ends)[ends.searchsorted(ranks, "right")]

    def indices(self) -> np.ndarray:
        return self.nth(np.arange(self.count))

    def below(self, edges: np.ndarray) -> np.ndarray:
        """How many of the indices lie below each of ``edges``."""
        if len(self.starts) == 1:
            return np.minimum(np.maximum(edges - self.start, 0), self.count)
        run = np.maximum(self.starts.searchsorted(edges, "right") - 1, 0)
        lengths = self.stops - self.starts
        within = np.minimum(np.maximum(edges - self.starts[run], 0), lengths[run])
        return (lengths.cumsum() - lengths)[run] + within


class Region:
    """The product of each axis's `Extent`, which holds every mismatch."""

    def __init__(self, extents: list[Extent]) -> None:
        self.extents = extents
        self.shape = tuple([extent.count for extent in extents])
        self.size = math.prod(self.shape)

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls([Extent.between(0, size, size) for size in shape])

    @property
    def box(self) -> Box:
        return tuple([slice(extent.start, extent.stop) for extent in self.extents])

    @property
    def outermost(self) -> Extent:
        """The extent of the first axis that has more than one index."""
        return next(extent for extent in self.extents if extent.size > 1)

    def boxes(self, most: int) -> list[Box] | None:
        """The region as boxes, unless that takes more than ``most``."""
        if math.prod(len(extent.starts) for extent in self.extents) > most:
            return None
        return list(itertools.product(*([slice(*r) for r in e.ranges] for e in self.extents)))

    def points(self, ranks: Points) -> Points:
        """The indices in the tensor of places in the region."""
        return tuple([extent.nth(r) for extent, r in zip(self.extents, ranks, strict=True)])


def region_of(statistics: Statistics, pair: Pair | None, criterion: Criterion) -> Region:
    """The region of a scan's mismatches.

    The statistics record a very long axis in bins. Given a ``pair``, its edges are then made exact.
    """
    shape, location = statistics.shape, statistics.worst or statistics.nonfinite
    if statistics.mismatched == 1 and location is not None:
        places = zip(location.at, shape, strict=True)
        return Region([Extent.between(index, index + 1, size) for index, size in places])
    assert statistics.mismatch_indices is not None
    region = Region(list(map(Extent.of_hits, statistics.mismatch_indices, shape)))
    for axis, extent in enumerate(region.extents):
        bits = bin_bits(extent.size)
        if not bits or pair is None or len(extent.starts) > _REFINED:
            continue
        if statistics.mismatched == region.size:
            continue  # The edges are exact already.
        if extent.count == extent.size and statistics.mismatched < 0.99 * region.size:
            continue  # The mismatches are scattered along the whole axis.
        extents = [*region.extents]
        extents[axis] = _refined(region, axis, bits, pair, criterion)
        region = Region(extents)
    return region


def _refined(region: Region, axis: int, bits: int, pair: Pair, criterion: Criterion) -> Extent:
    """An axis's extent with exact edges, found by scanning the bin at each."""
    box, extent = region.box, region.extents[axis]

    def hit_in_bin(index: int) -> Extent:
        start = index >> bits << bits
        stop = min(start + (1 << bits), extent.size)
        part = pair.rearranged(lambda view: view.crop(with_range(box, axis, start, stop)))
        hits = scan.measure(part, criterion).mismatch_indices
        found = Extent.of_hits(np.ones(1) if hits is None else hits[axis], stop - start)
        return Extent.between(start + found.start, start + found.stop, extent.size)

    starts = [hit_in_bin(start).start for start, _ in extent.ranges]
    stops = [hit_in_bin(stop - 1).stop for _, stop in extent.ranges]
    return Extent(np.array(starts), np.array(stops), extent.size)
