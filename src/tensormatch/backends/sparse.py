"""Sparse tensors of PyTorch and SciPy, as a sorted list of their stored values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, row_major_strides
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, Points, View


class SparseView(View):
    """Zero but for ``stored``, which lie at the rising row-major ``positions``."""

    sparse = True
    origin: View | None = None
    """The stored values where their owner keeps them, if it does. `stored` is a sorted copy."""

    def __init__(
        self, points: Points, values: np.ndarray, dtype: DType, shape: Shape, stored_as: str = "coo"
    ) -> None:
        """``points`` are distinct, and index the leading axes; ``values`` hold the other axes."""
        super().__init__(dtype, shape)
        self.stored_as = stored_as
        """The format that the values came in, as `format_name` spells it."""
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

    # The derived views would read every zero, which takes forever for a large graph's matrix.

    def reshape(self, shape: Shape) -> View:
        return self.replace(shape=shape, names=(None,) * len(shape))

    def permute(self, order: Sequence[int]) -> View:
        if list(order) == sorted(order):
            return self
        points = np.unravel_index(self.positions, self.shape)
        shape = tuple(self.shape[axis] for axis in order)
        names = tuple(self.names[axis] for axis in order)
        moved = tuple(points[axis] for axis in order)
        view = SparseView(moved, self.stored, self.dtype, shape, self.stored_as)
        return view.replace(names=names, device=self.device)

    def map(self, function: Callable[[np.ndarray], np.ndarray], dtype: DType) -> View:
        if function(np.zeros(1, self.dtype.carrier)).any():
            return super().map(function, dtype)
        return self.replace(stored=function(self.stored), dtype=dtype)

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


def format_name(layout: str, block: Sequence[int] = ()) -> str:
    """A sparse format's name in any library as one spelling, such as ``csr`` or ``bsr 2x2``."""
    name = layout.removeprefix("torch.").removeprefix("sparse_")
    return f"{name} {block[0]}x{block[1]}" if name in ("bsr", "bsc") else name


def scipy_view(matrix: Any) -> View:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    stored_as = format_name(matrix.format, getattr(matrix, "blocksize", ()))
    dtype = dtype_of(entries.dtype)
    view = SparseView(entries.coords, entries.data, dtype, entries.shape, stored_as)
    if matrix.format not in ("dok", "lil"):  # These keep Python's objects.
        view.origin = ArrayView(matrix.data, dtype)
    return view
