"""Finds the groups that an oversized scale has left with nothing but zeros.

Each of their values is rounded correctly, so only the other groups' scales show the fault.
"""

import math
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape, corner, tiles
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantized.groups import Groups
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import ArrayView, View

_OVERSIZED = 4
"""How many times the typical scale a group's must be, for its values to be looked at."""
_FEWEST = 16
"""Fewer values than this may all round to zero by chance."""
_SAMPLE, _AT_ONCE = 1 << 10, 1 << 18


class Wiped(NamedTuple):
    groups: View
    """True for each such group, in the shape of the scales."""
    typical_scale: np.float32


def wiped_groups(values: View, scale: View, groups: Groups) -> Wiped | None:
    """The groups of dequantized ``values`` that are all zeros under an oversized scale, if any."""
    axes = zip(values.shape, scale.shape, groups.block, strict=True)
    block = tuple(length if count == 1 else size for length, count, size in axes)
    if scale.size < 2 or math.prod(block) < _FEWEST:
        return None
    sample = np.sort(abs(scale.dtype.decode(scale.take(sample_points(scale.shape, _SAMPLE)))))
    typical = np.float32(sample[(len(sample) - 1) // 2])
    found = []
    for box in tiles(scale.shape, _AT_ONCE):
        oversized = np.argwhere(abs(scale.values(box)) / _OVERSIZED > typical) + corner(box)
        found.append(_without_values(oversized, values, block, groups.of_column))
    if not len(indices := np.concatenate(found)):
        return None
    is_wiped = np.zeros(scale.shape, bool)
    is_wiped[tuple(indices.T)] = True
    return Wiped(ArrayView(is_wiped, DTYPES["bool"]), typical)


def _without_values(
    indices: np.ndarray, values: View, block: Shape, of_column: View | None
) -> np.ndarray:
    """Those of the groups at ``indices`` that hold only zeros. A few values rule out most."""
    last, size, done = np.subtract(values.shape, 1), math.prod(block), 0
    while len(indices) and done < size:
        count = min(max(done, 2), max(_AT_ONCE // len(indices), 1), size - done)
        offsets = np.transpose(np.unravel_index(np.arange(done, done + count), block))
        points = np.minimum(indices[:, None] * block + offsets, last).reshape(-1, len(block))
        if of_column is not None:
            points[:, -1] = np.argsort(of_column.read(), kind="stable")[points[:, -1]]
        indices = indices[~values.take(tuple(points.T)).reshape(-1, count).any(axis=1)]
        done += count
    return indices
