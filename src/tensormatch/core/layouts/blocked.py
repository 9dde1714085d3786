"""A tensor's logical values, read from storage that is reordered, blocked and padded."""

import math
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, within
from tensormatch.core.errors import Error
from tensormatch.core.layouts.layout import Layout, LayoutLike
from tensormatch.core.names import Names
from tensormatch.core.view import Array, Derived, Points, View

_WORTH_COPYING = 1 << 10


class BlockedView(Derived):
    """The values of logical ``shape`` that ``flat``, a view with one axis, holds in ``layout``.

    Narrow types come already decoded to one value an index, as from `packing.Unpacked`.
    """

    layout: Layout

    def __init__(
        self, flat: View, shape: Shape, layout: LayoutLike, names: Names | None = None
    ) -> None:
        self.layout = Layout(layout)
        self.tiling = tiling = self.layout.tiling(shape, flat.dtype, names)
        self.storage_shape = tiling.storage_shape
        self.nbytes = flat.dtype.nbytes(tiling.size)
        if flat.size > tiling.size and flat.dtype.nbytes(flat.size) == self.nbytes:
            flat = flat.crop((slice(0, tiling.size),))  # The spare bits of the last byte.
        if flat.size != tiling.size:
            raise Error(
                f"{flat.dtype}{list(shape)} in {self.layout} is stored as "
                f"{list(self.storage_shape)}, which is {tiling.size:,} values, "
                f"but the storage holds {flat.size:,}"
            )
        super().__init__(flat.reshape(tiling.digit_shape), shape, names)
        self.flat = flat
        self.grain = tiling.block_shape
        self.layout_names = self.names
        """The names that the layout's letters refer to, which renaming leaves as they were."""
        if tiling.strides is not None and self.source.data is not None:
            self.data = self.source.permute(tiling.logical_order).data

    def __reduce__(self) -> tuple[Any, ...]:
        # Several attributes view the storage, and each would be pickled as a copy of its own.
        arguments = self.flat, self.shape, self.layout, self.layout_names
        return BlockedView, arguments, {"names": self.names}

    @property
    def storage(self) -> Array:
        """The stored values with their padding. Storage that is not in memory is read whole."""
        return self.flat.read().view(self.dtype.to_numpy()).reshape(self.storage_shape)

    @property
    def strides(self) -> tuple[int, ...] | None:
        return self.tiling.strides

    def block(self, box: Box) -> Array:
        if 0 in extent(box):
            nothing = tuple([slice(0, 0) for _ in self.source.shape])
            return self.source.block(nothing).reshape(extent(box))
        digit_box, covered = self.tiling.cover(box)
        digits = self.source.block(digit_box)
        order = self.tiling.logical_order
        ordered = digits.permute(order) if self.gpu else _gathered(digits, order)
        unpacked = ordered.reshape(extent(covered))
        return unpacked if covered == box else unpacked[within(box, covered)]

    def read_folded(self, box: Box | None = None) -> np.ndarray:
        if box and 0 not in extent(box):
            digit_box, covered = self.tiling.cover(box)
            if covered == box and self.tiling.logical_order[-1] != len(digit_box) - 1:
                return self.source.read(digit_box).transpose(self.tiling.logical_order)
        return self.read(box)

    def take(self, points: Points) -> np.ndarray:
        return self.flat.take((self.tiling.offsets(points),))


def _gathered(digits: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    """``digits`` transposed, and copied where NumPy would start a loop for every few values."""
    ordered = digits.transpose(order)
    run = digits.shape[-1] * digits.itemsize if digits.size >= _WORTH_COPYING else 0
    if not 0 < run <= 64 or digits.strides[-1] != digits.itemsize:
        return ordered
    # These axes come after the one that is innermost in storage, as a convolution's window does.
    split = order.index(digits.ndim - 1) + 1
    window = ordered.shape[split:]
    if math.prod(window) > 16:
        return ordered
    if ordered.strides[split - 2] % 4096 == 0:  # Such steps all fall into one set of the cache.
        digits = np.ascontiguousarray(digits)
    runs = digits.view(f"V{run}").transpose(order[split:] + order[:split])
    planes = np.ascontiguousarray(runs).view(digits.dtype)
    if math.prod(window) == 1:
        return planes
    gathered = np.empty(ordered.shape, digits.dtype)
    for place in np.ndindex(window):
        gathered[..., *place] = planes[place]
    return gathered
