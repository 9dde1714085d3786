"""Reads the same few places from many slices of an axis, to compare slice with slice."""

import numpy as np

from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import spread, values_at
from tensormatch.explain.where.axes import Axis


def rows_at(
    evidence: Evidence, axis: Axis, indices: np.ndarray, width: int, moved: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Both sides' values: a row of up to ``width`` for each of the axis's ``indices``.

    Masked values are NaN; or, if the slices may have ``moved`` from under the mask, only those
    masked in every row.
    """
    k = axis.number
    others = spread((*evidence.shape[:k], 1, *evidence.shape[k + 1 :]), width)
    grid = np.empty((len(others), len(indices), len(others[0])), np.int64)
    grid[:] = np.array(others)[:, None]
    grid[k] = indices[:, None]
    points, shape = tuple(grid.reshape(len(grid), -1)), grid.shape[1:]
    actual, expected = (values_at(view, points).reshape(shape) for view in evidence.pair[:2])
    if evidence.pair.mask is None:
        return actual, expected
    kept = evidence.pair.mask.take(points).reshape(shape)
    shown = kept.any(0) if moved else kept
    return np.where(shown, actual, np.nan), np.where(shown, expected, np.nan)
