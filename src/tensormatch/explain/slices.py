"""Reads the same few places from many slices of an axis, to compare slice with slice."""

from collections.abc import Sequence

import numpy as np

from tensormatch.explain.axes import Axis
from tensormatch.explain.sample import spread, values_at
from tensormatch.explain.trial import Trial


def slices_through(
    trial: Trial, axes: Sequence[Axis], at: tuple[int, ...]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each axis, some values of both sides that have the same index on it as ``at``."""
    sample = trial.sample
    if sample.whole and trial.pair.mask is None:
        a, e = sample.actual.reshape(trial.shape), sample.expected.reshape(trial.shape)
        boxes = [(slice(None),) * axis.number + (at[axis.number],) for axis in axes]
        return [(a[box].ravel(), e[box].ravel()) for box in boxes]
    rows = rows_at(trial, [(axis, np.array([at[axis.number]])) for axis in axes], 32)
    return [(a[0], e[0]) for a, e in rows]


def rows_at(
    trial: Trial, wanted: Sequence[tuple[Axis, np.ndarray]], width: int, moved: bool = False
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each axis and its indices, both sides' values: a row of up to ``width`` an index.

    Each side is read once, since on a device every read is a wait. Masked values are NaN;
    or, if the slices may have ``moved`` from under the mask, only those masked in every row.
    """
    groups = []
    for axis, indices in wanted:
        k = axis.number
        others = spread((*trial.shape[:k], 1, *trial.shape[k + 1 :]), width)
        points = np.empty((len(others), len(indices), len(others[0])), np.int64)
        points[:] = np.array(others)[:, None]
        points[k] = indices[:, None]
        groups.append(points)
    flat = [points.reshape(len(points), -1) for points in groups]
    joined = tuple(np.concatenate(flat, 1) if flat[1:] else flat[0])
    a, e = values_at(trial.actual, joined), values_at(trial.expected, joined)
    kept = None if trial.pair.mask is None else trial.pair.mask.take(joined)
    rows, start = [], 0
    for points in groups:
        part, shape = slice(start, start := start + points[0].size), points.shape[1:]
        actual, expected = a[part].reshape(shape), e[part].reshape(shape)
        if kept is not None:
            shown = kept[part].reshape(shape).any(0) if moved else kept[part].reshape(shape)
            actual, expected = np.where(shown, actual, np.nan), np.where(shown, expected, np.nan)
        rows.append((actual, expected))
    return rows
