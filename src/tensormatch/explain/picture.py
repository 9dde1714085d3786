"""Reduces a sample's errors to the small grid and the histogram that reports draw."""

import math

import numpy as np

from tensormatch.explain.axes import Axis
from tensormatch.explain.sample import finite, largest
from tensormatch.explain.trial import Trial
from tensormatch.report.findings import Histogram, Picture, PictureAxis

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
    sides = [_side(axis, most) for axis in axes]
    cells = np.zeros(sample.size, np.int64)
    inside = volume = np.ones(1)
    for axis, side in zip(axes, sides, strict=True):
        edges = np.array(side.edges)
        cells = cells * (len(edges) - 1) + sample.points[axis.number] // side.edges[1]
        if not sample.whole:
            below = region.extents[axis.number].below(edges)
            inside = (inside[:, None] * (below[1:] - below[:-1])).ravel()
        volume = (volume[:, None] * (edges[1:] - edges[:-1])).ravel()
    drawn = math.prod(axis.size for axis in axes)
    volume = volume * (trial.size / drawn)

    even, bad = cells[: sample.even], sample.bad[: sample.even]
    wrong = np.bincount(even[bad], minlength=len(volume))
    if sample.complete:
        shares = wrong / volume
    else:
        inside = inside * (region.size / math.prod(region.shape[axis.number] for axis in axes))
        seen = np.bincount(even, minlength=len(volume))
        density = np.where(seen > 0, wrong / seen, trial.tally.mismatched / region.size)
        possible = inside > 0
        if diagonals is not None:
            possible &= _crossed(diagonals, *(np.array(side.edges) for side in sides)).ravel()
        shares = np.maximum(density * inside / volume, _TINY) * possible
    errors, error = np.zeros(len(volume)), finite(sample.error)
    np.maximum.at(errors, cells, error)

    if len(sides) == 1:
        sides.insert(0, PictureAxis(None, None, 1, [0, 1]))
    grid = len(sides[0].edges) - 1, -1
    histogram = _histogram(error[: sample.even], bad, sample.error[: sample.even])
    rows = shares.reshape(grid).tolist(), errors.reshape(grid).tolist()
    return Picture(sides[0], sides[1], *rows, not sample.whole, histogram)


def _telling(trial: Trial) -> list[Axis]:
    """The two axes that confine the mismatches most; otherwise the longest."""

    def interest(axis: Axis) -> tuple[float, int, int]:
        return -trial.region.shape[axis.number] / axis.size, min(axis.size, _CELLS), axis.number

    wide = [axis for axis in trial.axes if axis.size > 1] or trial.axes
    return sorted(sorted(wide, key=interest)[-2:])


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


def _histogram(error: np.ndarray, bad: np.ndarray, raw: np.ndarray) -> Histogram:
    some = error > 0
    nonfinite = int(np.count_nonzero(raw == np.inf))
    logs = np.log2(error[some])
    exact = len(error) - len(logs) - nonfinite
    if not len(logs):
        return Histogram([], [], [], exact, nonfinite)
    low, high = math.floor(-largest(-logs)), math.floor(largest(logs)) + 1
    octaves = -(-(high - low) // _BINS)
    count = -(-(high - low) // octaves)
    bins = ((logs - low) * (1 / octaves)).astype(np.intp)
    edges = [2.0 ** min(low + i * octaves, 1023.999) for i in range(count + 1)]
    counts = (np.bincount(chosen, minlength=count).tolist() for chosen in (bins, bins[bad[some]]))
    return Histogram(edges, next(counts), next(counts), exact, nonfinite)
