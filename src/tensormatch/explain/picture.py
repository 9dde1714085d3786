"""Reduces a sample's errors to the small grid and the histogram that reports draw."""

import math
from functools import lru_cache, partial

import numpy as np

from tensormatch.core.view import Points
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import finite
from tensormatch.explain.where.axes import Axis
from tensormatch.explain.where.region import Region
from tensormatch.report.findings import Histogram, Picture, PictureAxis
from tensormatch.report.picture import UNSEEN

Sides = tuple[PictureAxis, PictureAxis]

_CELLS = 64
_BINS = 24
_FULL = 0.9999
"""If this share of the values mismatch, every cell is drawn as full."""


def picture_of(evidence: Evidence) -> Picture:
    """The picture of a failure, over the two axes that say most about it."""
    diagonals = evidence.pattern.diagonals if evidence.pattern else None
    axes = evidence.axes[-2:] if diagonals is not None else _most_confining(evidence)
    if evidence.statistics.mismatched == 1:
        return _of_one_value(evidence, axes)
    sample = evidence.sample
    # A sampled cell needs a few values, for its share to mean anything.
    most = _CELLS if sample.complete or len(axes) == 1 else math.isqrt(sample.even // 4)
    if sample.whole and len(axes) == 2:
        most = _CELLS // 2  # A small tensor's failure should stay quick.
    sides, volume = _grid(tuple(axes), most, evidence.size)
    if evidence.statistics.mismatched >= _FULL * evidence.size:
        shares, telling = [[1.0] * volume.shape[1]] * len(volume), False
    else:
        found = _shares(evidence, sides, volume, diagonals)
        least = found.min()
        shares, telling = found.tolist(), bool(least == 0 or least <= 0.5 < found.max())
    measure = partial(_measured, sides, sample.points, sample.error, sample.bad, sample.even)
    return Picture(*sides, shares, telling, not sample.whole, measure)


def _of_one_value(evidence: Evidence, axes: list[Axis]) -> Picture:
    """The picture of a single mismatch, made from the statistics without reading a value."""
    location = evidence.statistics.worst or evidence.statistics.nonfinite
    assert location is not None
    sides, volume = _grid(tuple(axes), _CELLS, evidence.size)
    points = tuple(np.array(location.at)[:, None])
    row, column = divmod(int(_cells(sides, points)[0]), volume.shape[1])
    shares = [[0.0] * volume.shape[1] for _ in range(len(volume))]
    shares[row][column] = 1 / float(volume[row, column])
    error = np.array([location.error if evidence.statistics.worst else np.inf], float)
    measure = partial(_measured, sides, points, error, np.ones(1, bool), 1)
    return Picture(*sides, shares, False, True, measure)


def _shares(
    evidence: Evidence, sides: Sides, volume: np.ndarray, diagonals: np.ndarray | None
) -> np.ndarray:
    """The share of each cell's values that mismatch, estimated if the sample is not complete."""
    sample, region, mismatched = evidence.sample, evidence.region, evidence.statistics.mismatched
    if mismatched == region.size:
        return _inside(region, sides) / volume
    cells, bad = _cells(sides, sample.points)[: sample.even], sample.bad[: sample.even]
    wrong = np.bincount(cells[bad], minlength=volume.size).reshape(volume.shape)
    if sample.complete:
        return wrong / volume
    inside = _inside(region, sides)
    seen = np.bincount(cells, minlength=volume.size).reshape(volume.shape)
    density = np.where(seen > 0, wrong / seen, mismatched / region.size)
    possible = inside > 0
    if diagonals is not None:
        possible &= _crossed(diagonals, *(np.array(side.edges) for side in sides))
    return np.maximum(density * inside / volume, UNSEEN) * possible


def _measured(
    sides: Sides, points: Points, error: np.ndarray, bad: np.ndarray, even: int
) -> tuple[list[list[float]], Histogram]:
    errors = np.zeros([len(side.edges) - 1 for side in sides])
    np.maximum.at(errors.reshape(-1), _cells(sides, points), finite(error))
    return errors.tolist(), _histogram(error[:even], bad[:even])


def _cells(sides: Sides, points: Points) -> np.ndarray:
    """The cell of each point, counted in row-major order."""
    rows, columns = sides
    assert columns.axis is not None
    cells = points[columns.axis] // columns.edges[1]
    if rows.axis is not None:
        cells += points[rows.axis] // rows.edges[1] * (len(columns.edges) - 1)
    return cells


@lru_cache(maxsize=64)
def _grid(axes: tuple[Axis, ...], most: int, size: int) -> tuple[Sides, np.ndarray]:
    """The rows and columns, and how many values each cell spans."""
    rows = _side(axes[0], most) if axes[1:] else PictureAxis(None, None, 1, [0, 1])
    columns = _side(axes[-1], most)
    depth = size / (rows.size * columns.size)
    return (rows, columns), np.outer(np.diff(rows.edges) * depth, np.diff(columns.edges))


def _inside(region: Region, sides: Sides) -> np.ndarray:
    """How many values of the region each cell spans."""

    def shares(side: PictureAxis) -> np.ndarray:
        if side.axis is None:
            return np.ones(1)
        extent = region.extents[side.axis]
        return np.diff(extent.below(np.array(side.edges))) / extent.count

    return np.outer(*map(shares, sides)) * float(region.size)


def _most_confining(evidence: Evidence) -> list[Axis]:
    """The two axes that confine the mismatches most; otherwise the longest."""

    def interest(axis: Axis) -> tuple[float, int, int]:
        return -evidence.region.shape[axis.number] / axis.size, min(axis.size, _CELLS), axis.number

    wide = [axis for axis in evidence.axes if axis.size > 1] or evidence.axes[:1]
    return wide if len(wide) <= 2 else sorted(sorted(wide, key=interest)[-2:])


def _side(axis: Axis, most: int) -> PictureAxis:
    """The cells along an axis. They are a power of two wide, to line up with a kernel's tiles."""
    width = 1 << (-(-axis.size // max(most, 1)) - 1).bit_length()
    return PictureAxis(axis.number, axis.name, axis.size, [*range(0, axis.size, width), axis.size])


def _crossed(diagonals: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Whether any of the flagged diagonals runs through each cell."""
    before = np.concatenate([[0], diagonals.cumsum()])
    lowest = columns[:-1] - rows[1:, None] + rows[-1]
    highest = columns[1:] - rows[:-1, None] + rows[-1] - 1
    return before[highest] > before[lowest]


def _histogram(error: np.ndarray, bad: np.ndarray) -> Histogram:
    """Counts the errors in bins that each span a whole number of powers of two."""
    nonfinite = int(np.count_nonzero(error == np.inf))
    some = finite(error) > 0
    logs = np.frexp(error[some])[1] - 1
    exact = len(error) - len(logs) - nonfinite
    if not len(logs):
        return Histogram([], [], [], exact, nonfinite)
    low, high = int(logs.min()), int(logs.max()) + 1
    octaves = -(-(high - low) // _BINS)
    count = -(-(high - low) // octaves)
    bins = (logs - low) // octaves
    edges = [2.0 ** min(low + i * octaves, 1023.999) for i in range(count + 1)]
    counts = np.bincount(bins, minlength=count).tolist()
    mismatched = np.bincount(bins[bad[some]], minlength=count).tolist()
    return Histogram(edges, counts, mismatched, exact, nonfinite)
