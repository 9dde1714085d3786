"""Reduces a sample's errors to the small grid and the histogram that reports draw."""

import math
from functools import lru_cache

import numpy as np

from tensormatch.explain.axes import Axis
from tensormatch.explain.region import Region
from tensormatch.explain.sample import finite
from tensormatch.explain.trial import Trial
from tensormatch.report.findings import Histogram, Picture, PictureAxis

Sides = tuple[PictureAxis, PictureAxis]

_CELLS = 64
_BINS = 24
_TINY = 1e-9
"""The share of a cell that may hold a mismatch, though the sample has none there."""


def picture_of(trial: Trial, diagonals: np.ndarray | None) -> Picture:
    """``diagonals`` flags those of the last two axes that can hold mismatches, if that is known."""
    sample, region = trial.sample, trial.region
    axes = trial.axes[-2:] if diagonals is not None else _telling(trial)
    # A sampled cell needs a few values, for its share to mean anything.
    most = _CELLS if sample.complete or len(axes) == 1 else math.isqrt(sample.even // 4)
    if sample.whole and len(axes) == 2:
        most = _CELLS // 2  # A small tensor's failure should stay quick.
    sides, volume = _grid(tuple(axes), most, trial.size)
    cells = sample.points[axes[-1].number] // sides[1].edges[1]
    if len(axes) == 2:
        cells += sample.points[axes[0].number] // sides[0].edges[1] * volume.shape[1]

    even, bad = cells[: sample.even], sample.bad[: sample.even]
    wrong = np.bincount(even[bad], minlength=volume.size).reshape(volume.shape)
    if sample.complete:
        shares = wrong / volume
    else:
        inside = _inside(region, sides)
        seen = np.bincount(even, minlength=volume.size).reshape(volume.shape)
        density = np.where(seen > 0, wrong / seen, trial.tally.mismatched / region.size)
        possible = inside > 0
        if diagonals is not None:
            possible &= _crossed(diagonals, *(np.array(side.edges) for side in sides))
        shares = np.maximum(density * inside / volume, _TINY) * possible
    errors, error = np.zeros(volume.size), finite(sample.error)
    np.maximum.at(errors, cells, error)

    nonfinite = int(np.count_nonzero(sample.error[: sample.even] == np.inf))
    histogram = _histogram(error[: sample.even], bad, nonfinite)
    by_cell: np.ndarray = errors.reshape(volume.shape)
    return Picture(*sides, shares.tolist(), by_cell.tolist(), not sample.whole, histogram)


@lru_cache(maxsize=64)
def _grid(axes: tuple[Axis, ...], most: int, size: int) -> tuple[Sides, np.ndarray]:
    """The rows and columns, and how many values each cell spans."""
    rows = _side(axes[0], most) if axes[1:] else PictureAxis(None, None, 1, [0, 1])
    columns = _side(axes[-1], most)
    depth = size / (rows.size * columns.size)
    return (rows, columns), np.outer(np.diff(rows.edges) * depth, np.diff(columns.edges))


def _inside(region: Region, sides: Sides) -> np.ndarray:
    """How many values of the region each cell spans."""
    shares = [np.ones(1), np.ones(1)]
    for place, side in enumerate(sides):
        if side.axis is not None:
            extent = region.extents[side.axis]
            below = extent.below(np.array(side.edges))
            shares[place] = (below[1:] - below[:-1]) / extent.count
    return shares[0][:, None] * float(region.size) * shares[1]


def _telling(trial: Trial) -> list[Axis]:
    """The two axes that confine the mismatches most; otherwise the longest."""

    def interest(axis: Axis) -> tuple[float, int, int]:
        return -trial.region.shape[axis.number] / axis.size, min(axis.size, _CELLS), axis.number

    wide = [axis for axis in trial.axes if axis.size > 1] or trial.axes[:1]
    return wide if len(wide) <= 2 else sorted(sorted(wide, key=interest)[-2:])


def _side(axis: Axis, most: int) -> PictureAxis:
    """Cells are a power of two wide, so that their edges fall on those of a kernel's tiles."""
    width = 1 << (-(-axis.size // max(most, 1)) - 1).bit_length()
    return PictureAxis(axis.number, axis.name, axis.size, [*range(0, axis.size, width), axis.size])


def _crossed(diagonals: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Whether any of the flagged diagonals runs through each cell."""
    before = np.concatenate([[0], diagonals.cumsum()])
    lowest = columns[:-1] - rows[1:, None] + rows[-1]
    highest = columns[1:] - rows[:-1, None] + rows[-1] - 1
    return before[highest] > before[lowest]


def _histogram(error: np.ndarray, bad: np.ndarray, nonfinite: int) -> Histogram:
    some = error > 0
    logs = np.frexp(error[some])[1] - 1
    exact = len(error) - len(logs) - nonfinite
    if not len(logs):
        return Histogram([], [], [], exact, nonfinite)
    low, high = int(logs[logs.argmin()]), int(logs[logs.argmax()]) + 1
    octaves = -(-(high - low) // _BINS)
    count = -(-(high - low) // octaves)
    bins = (logs - low) // octaves
    edges = [2.0 ** min(low + i * octaves, 1023.999) for i in range(count + 1)]
    counts = (np.bincount(chosen, minlength=count).tolist() for chosen in (bins, bins[bad[some]]))
    return Histogram(edges, next(counts), next(counts), exact, nonfinite)
