"""Sparse tensors of PyTorch and SciPy, as a sorted list of their stored values."""

import math
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, row_major_strides
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import Points, View


class SparseView(View):
    """Zero but for ``stored``, which lie at the rising row-major ``positions``."""

    sparse = True

    def __init__(self, points: Points, values: np.ndarray, dtype: DType, shape: Shape) -> None:
        """``points`` are distinct, and index the leading axes; ``values`` hold the other axes."""
        super().__init__(dtype, shape)
        if self.size >= 2**63:
            raise Error(f"a sparse tensor of shape {shape} has more than 2**63 values")
        starts = np.zeros(len(values), np.int64)
        for indices, stride in zip(points, row_major_strides(shape), strict=False):
            starts += indices.astype(np.int64) * stride
        order = np.argsort(starts, kind="stable")
        inner = np.arange(math.prod(values.shape[1:]))
        self.positions = (starts[order, None] + inner).reshape(-1)
        self.stored = values[order].reshape(-1)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """The carriers at row-major ``positions``."""
        values = np.zeros(len(positions), self.dtype.carrier)
        slots = np.searchsorted(self.positions, positions)
        found = slots < len(self.positions)
        found[found] = self.positions[slots[found]] == positions[found]
        values[found] = self.stored[slots[found]]
        return values

    def take(self, points: Points) -> np.ndarray:
        return self.at(np.ravel_multi_index(points, self.shape))

    def block(self, box: Box) -> np.ndarray:
        dense = np.zeros(extent(box), self.dtype.carrier)
        if not box or not dense.size:
            return self.at(np.arange(dense.size)).reshape(dense.shape)
        ends = np.ravel_multi_index([(part.start, part.stop - 1) for part in box], self.shape)
        near = slice(*np.searchsorted(self.positions, [ends[0], ends[1] + 1]))
        points = np.stack(np.unravel_index(self.positions[near], self.shape), -1)
        points -= [part.start for part in box]
        inside = ((points >= 0) & (points < dense.shape)).all(-1)
        dense[tuple(points[inside].T)] = self.stored[near][inside]
        return dense


def scipy_view(matrix: Any) -> View:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    return SparseView(entries.coords, entries.data, dtype_of(entries.dtype), entries.shape)
