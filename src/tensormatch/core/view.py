"""`View`: a tensor's values described without copying them, and read block by block."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, whole
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.names import Names
from tensormatch.core.quantization import Quantization

if TYPE_CHECKING:
    from tensormatch.core.layouts.layout import Layout

Array = Any
"""A NumPy array of carriers, or, for a view on a device, that framework's own array."""

Points = tuple[np.ndarray, ...]
"""One integer array for each axis, all of one length: the indices of scattered values."""


class View:
    """Values of one type and logical shape, wherever and however they are stored.

    A subclass sets `dtype`, `shape` and `names`, and implements `block`. Nothing that a view
    returns may be written to: it is often the user's own memory.
    """

    dtype: DType
    shape: Shape
    names: Names

    device: str = "cpu"
    """Where the values live, in PyTorch's spelling: ``cpu``, ``cuda:0``."""
    gpu: bool = False
    """Whether blocks are PyTorch tensors on a CUDA or ROCm device."""
    data: Array | None = None
    """All the values as one strided array, where they exist in that form."""
    sequential: bool = False
    """Whether blocks are only cheap in storage order and from one thread, as in a zip stream."""
    grain: Shape | None = None
    """The extent of the pieces that are stored together, in a blocked layout."""
    mapped: bool = False
    """Whether row-major blocks cost no copy, as from a mapped file, so large ones are best."""
    sparse: bool = False
    """Whether this is a `backends.sparse.SparseView`."""
    sharded: bool = False
    """Whether the values are spread over processes, so that only a scan can read them."""
    layout: "Layout | None" = None
    """The blocked storage layout, if there is one."""
    quantization: Quantization | None = None
    """How the values are quantized, if they are. `dtype` is then what they decode to."""
    present: "View | None" = None
    """For a masked array: true where it has a value."""
    labels: Mapping[str, Any] | None = None
    """For xarray and pandas: the index of each axis that has one, by the axis's name."""

    def __init__(self, dtype: DType, shape: Shape, names: Names | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.names = names or (None,) * len(shape)

    def __tensormatch_view__(self) -> Self:
        return self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        """The type as users know it, and as `check_dtype` compares it."""
        return self.quantization.name if self.quantization else self.dtype.name

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The distance between neighbors along each axis, in values, if storage is strided."""
        return None

    def block(self, box: Box) -> Array:
        """The values in ``box``, left on their device. Any strides, byte order and alignment."""
        raise NotImplementedError

    def download(self, block: Array) -> np.ndarray:
        """One of this view's blocks as carriers on the host."""
        return block

    def read(self, box: Box | None = None) -> np.ndarray:
        """The carriers in ``box`` (by default all) on the host, in native byte order."""
        return _in_native_order(self.download(self.block(box or whole(self.shape))))

    def values(self, box: Box | None = None) -> np.ndarray:
        """Like `read`, decoded to a type that NumPy computes with."""
        return self.dtype.decode(self.read(box))

    def take(self, points: Points) -> np.ndarray:
        """The carriers at scattered indices. This default reads small boxes around them."""
        taken = np.empty(len(points[0]), self.dtype.carrier)
        pending = [np.arange(len(taken))] if len(taken) else []
        while pending:
            group = pending.pop()
            at = [indices[group] for indices in points]
            box = tuple(slice(int(i.min()), int(i.max()) + 1) for i in at)
            if math.prod(extent(box)) <= max(1 << 14, 64 * len(group)):
                local = tuple(i - part.start for i, part in zip(at, box, strict=True))
                taken[group] = self.read(box)[local]
            else:
                axis = next(axis for axis, size in enumerate(extent(box)) if size > 1)
                low = at[axis] < (box[axis].start + box[axis].stop) // 2
                pending += [group[~low], group[low]]
        return taken

    def item(self, index: Sequence[int]) -> Any:
        """The value at ``index`` as a Python number."""
        return self.values(tuple([slice(i, i + 1) for i in index])).item()

    def replace(self, **attributes: Any) -> Self:
        """The same values, with other attributes such as ``names``."""
        changed = object.__new__(type(self))
        changed.__dict__ = vars(self) | attributes
        return changed

    def rearranged(self, change: Callable[["View"], "View"]) -> "View":
        """Apply ``change``, one of the methods below, to the values, their bounds and mask."""
        if self.sharded:
            raise Error("the axes of a DTensor cannot be rearranged; give it the other's shape")
        return change(self).replace(
            quantization=self.quantization and self.quantization.rearranged(change),
            present=self.present and change(self.present),
            labels=self.labels,
        )

    # Each of these gives another view of the values, on their device, and copies nothing.

    def permute(self, order: Sequence[int]) -> "View":
        return _derived().Permuted(self, tuple(order))

    def crop(self, box: Box) -> "View":
        return _derived().Cropped(self, box)

    def reshape(self, shape: Shape) -> "View":
        """The same values in row-major order, without names."""
        return _derived().Reshaped(self, shape)

    def select(self, axis: int, indices: np.ndarray) -> "View":
        """The slices of ``axis`` at ``indices``, which may repeat."""
        return _derived().Selected(self, axis, indices)

    def broadcast(self, shape: Shape) -> "View":
        """Repeat the axes of size 1 to reach ``shape``, which has the same rank."""
        view = self
        for axis, size in enumerate(shape):
            if view.shape[axis] != size:
                view = view.select(axis, np.broadcast_to(0, size))
        return view

    def map(self, function: Callable[[np.ndarray], np.ndarray], dtype: DType) -> "View":
        """Each block's carriers passed through an elementwise ``function``, on the host."""
        return _derived().Mapped(self, function, dtype)


def _derived() -> ModuleType:
    from tensormatch.core import derived  # Its classes extend View.

    return derived


def _in_native_order(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class ArrayView(View):
    """Strided values in the host's memory."""

    data: np.ndarray

    def __init__(self, data: np.ndarray, dtype: DType, names: Names | None = None) -> None:
        self.data = data
        self.dtype = dtype
        self.shape = data.shape
        self.names = names or (None,) * data.ndim

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple([stride // (self.data.itemsize or 1) for stride in self.data.strides])

    def block(self, box: Box) -> np.ndarray:
        return self.data[box] if box else self.data

    def read(self, box: Box | None = None) -> np.ndarray:
        return _in_native_order(self.data[box] if box else self.data)

    def take(self, points: Points) -> np.ndarray:
        return _in_native_order(self.data[points])

    def item(self, index: Sequence[int]) -> Any:
        return self.data.item(tuple(index)) if self.dtype.native else super().item(index)

    def permute(self, order: Sequence[int]) -> View:
        names = tuple([self.names[axis] for axis in order])
        return ArrayView(self.data.transpose(order), self.dtype, names)

    def crop(self, box: Box) -> View:
        return ArrayView(self.block(box), self.dtype, self.names)

    def reshape(self, shape: Shape) -> View:
        if self.data.flags.c_contiguous or self.size <= 1 << 16:
            return ArrayView(self.data.reshape(shape), self.dtype)
        return super().reshape(shape)

    def broadcast(self, shape: Shape) -> View:
        return ArrayView(np.broadcast_to(self.data, shape), self.dtype, self.names)
