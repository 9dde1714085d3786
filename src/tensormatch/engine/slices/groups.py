"""Joins neighboring slices that hold too few values to be judged alone."""

import numpy as np

from tensormatch.engine.slices.sums import COUNT, FOURTHS, SQUARES


@np.errstate(all="ignore")
def effective_counts(sums: np.ndarray) -> np.ndarray:
    """For how many values of normal noise each slice counts.

    Errors average out over many values, but not over the few that dominate a row of a softmax.
    """
    evenness = 3 * sums[SQUARES] * (sums[SQUARES] / sums[FOURTHS])
    return np.fmin(sums[COUNT], evenness)


def starts(counts: np.ndarray, least: int) -> np.ndarray:
    """Where groups of neighbors start, such that each holds at least ``least`` values.

    A slice with twice as many stands alone. If there are too few in all, there is one group.
    """
    if counts.min() >= least:
        return np.arange(len(counts))
    running = np.cumsum(np.minimum(counts, 2 * least))
    ends = np.flatnonzero(np.diff(running // (2 * least), prepend=0))
    ends = ends[np.diff(running[ends], prepend=0) >= least]
    ends = ends[running[-1] - running[ends] >= least]
    return np.concatenate([[0], ends + 1])


def joined(sums: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The sums of each group, from those of each bin along the last axis."""
    return sums if len(starts) == sums.shape[-1] else np.add.reduceat(sums, starts, axis=-1)


def spread(values: np.ndarray, starts: np.ndarray, bins: int) -> np.ndarray:
    """Each group's value, for each of its bins."""
    return np.repeat(values, np.diff(starts, append=bins))
