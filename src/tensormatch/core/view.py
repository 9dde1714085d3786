"""`View`: a tensor's values described without copying them, and read block by block.

`ArrayView` holds an array in memory. The `Derived` views rearrange another view lazily, and are
built through `View`'s methods.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensormatch.core.boxes import (
    Box,
    Shape,
    extent,
    halves,
    inverse,
    moved,
    permuted,
    row_major_strides,
    whole,
    with_item,
    with_range,
)
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.names import Names
from tensormatch.core.quantization import Quantization
from tensormatch.core.spans import axis_groups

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
    max_ulp: int = 0
    """For values that stand for a converter's own arithmetic: how far off a copy may be."""
    max_abs: float = 0.0
    """The same as a distance, for a sum whose terms may cancel."""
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
        """Bring one of this view's blocks to the host, as carriers."""
        return block

    def read(self, box: Box | None = None) -> np.ndarray:
        """The carriers in ``box`` (by default all) on the host, in native byte order."""
        return _in_native_order(self.download(self.block(box or whole(self.shape))))

    def read_folded(self, box: Box | None = None) -> np.ndarray:
        """Like `read`, but in any shape with the same row-major order, if that spares a copy."""
        return self.read(box)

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
        return Permuted(self, tuple(order))

    def crop(self, box: Box) -> "View":
        return Cropped(self, box)

    def reshape(self, shape: Shape) -> "View":
        """The same values in row-major order, without names."""
        return Reshaped(self, shape)

    def select(self, axis: int, indices: np.ndarray) -> "View":
        """The slices of ``axis`` at ``indices``, which may repeat."""
        return Selected(self, axis, indices)

    def broadcast(self, shape: Shape) -> "View":
        """Repeat the axes of size 1 to reach ``shape``, which has the same rank."""
        view = self
        for axis, size in enumerate(shape):
            if view.shape[axis] != size:
                view = view.select(axis, np.broadcast_to(0, size))
        return view

    def map(self, function: Callable[[np.ndarray], np.ndarray], dtype: DType) -> "View":
        """Each block's carriers passed through an elementwise ``function``, on the host."""
        return Mapped(self, function, dtype)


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


class Derived(View):
    """A view whose blocks are made from another's, and stay on its device."""

    def __init__(self, source: View, shape: Shape, names: Names | None = None) -> None:
        super().__init__(source.dtype, shape, names)
        self.source = source
        self.device = source.device
        self.gpu = source.gpu
        self.sequential = source.sequential
        # The bounds of each value follow only through `View.rearranged`.
        self.quantization = source.quantization and source.quantization._replace(max_error=None)

    def download(self, block: Array) -> np.ndarray:
        return block if isinstance(block, np.ndarray) else self.source.download(block)


class InOrder(Derived):
    """A derived view that keeps its source's axes, and so is best read in the same order."""

    @property
    def strides(self) -> tuple[int, ...] | None:
        return self.source.strides


class Permuted(Derived):
    def __init__(self, source: View, order: tuple[int, ...]) -> None:
        names = tuple(source.names[axis] for axis in order)
        super().__init__(source, permuted(source.shape, order), names)
        self.order = order
        self.inverse = inverse(order)

    @property
    def strides(self) -> tuple[int, ...]:
        strides = self.source.strides or row_major_strides(self.source.shape)
        return permuted(strides, self.order)

    def block(self, box: Box) -> Array:
        block = self.source.block(tuple([box[axis] for axis in self.inverse]))
        return (block.permute if self.gpu else block.transpose)(self.order)

    def take(self, points: Points) -> np.ndarray:
        return self.source.take(tuple(points[axis] for axis in self.inverse))


class Cropped(InOrder):
    def __init__(self, source: View, box: Box) -> None:
        super().__init__(source, extent(box), source.names)
        self.origin = [part.start for part in box]
        self.mapped = source.mapped and self.shape[1:] == source.shape[1:]

    def block(self, box: Box) -> Array:
        return self.source.block(moved(box, self.origin))

    def take(self, points: Points) -> np.ndarray:
        return self.source.take(tuple(i + by for i, by in zip(points, self.origin, strict=True)))


class Selected(Derived):
    def __init__(self, source: View, axis: int, indices: np.ndarray) -> None:
        shape = with_item(source.shape, axis, len(indices))
        super().__init__(source, shape, source.names)
        self.axis = axis
        self.indices = indices

    def block(self, box: Box) -> Array:
        axis, wanted = self.axis, self.indices[box[self.axis]]
        low, high = (int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else (0, 0)
        if self.source.data is None and high - low > 4 * len(wanted):
            return self._in_halves(box)  # Reading the whole span would not be bounded.
        span = self.source.block(with_range(box, axis, low, high))
        return span.take(wanted - low, axis) if _is_dense(span) else _pick(span, axis, wanted - low)

    def _in_halves(self, box: Box) -> np.ndarray:
        return np.concatenate([self.read(half) for half in halves(box, self.axis)], self.axis)

    def take(self, points: Points) -> np.ndarray:
        axis = self.axis
        return self.source.take((*points[:axis], self.indices[points[axis]], *points[axis + 1 :]))


def _is_dense(array: Array) -> bool:
    """Whether ``array`` is contiguous and aligned. `numpy.take` would copy any other whole."""
    return isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned


def _pick(array: Array, axis: int, indices: np.ndarray) -> Array:
    return array[(slice(None),) * axis + (indices,)]


class Reshaped(Derived):
    """Reads the smallest box of its source that holds a block, so splitting an axis is no copy."""

    def __init__(self, source: View, shape: Shape) -> None:
        super().__init__(source, shape)
        self.gpu = False
        self.mapped = source.mapped
        self.groups = axis_groups(source.shape, shape)

    def block(self, box: Box) -> np.ndarray:
        count = math.prod(extent(box))
        if not count:
            return np.empty(extent(box), self.dtype.carrier)
        covers = [group.cover(box) for group in self.groups]
        sizes = [math.prod(extent(cover.box)) for cover in covers]
        if math.prod(sizes) > max(4 * count, 1 << 16):
            return self._in_halves(box, sizes)
        read = self.source.read(tuple([part for cover in covers for part in cover.box]))
        flat = read.reshape(sizes)[tuple([slice(cover.skip, None) for cover in covers])]
        strides = [
            step * stride
            for group, stride in zip(self.groups, flat.strides, strict=True)
            for step in row_major_strides(group.new)
        ]
        return as_strided(flat, extent(box), strides)

    def _in_halves(self, box: Box, sizes: list[int]) -> np.ndarray:
        """Cut a box whose values lie far apart, in the group of axes that wastes the most."""
        waste = [
            size / math.prod(extent(box[group.axes]))
            for group, size in zip(self.groups, sizes, strict=True)
        ]
        first = self.groups[waste.index(max(waste))].axes.start
        axis = next(axis for axis in range(first, len(box)) if extent(box)[axis] > 1)
        return np.concatenate([self.block(half) for half in halves(box, axis)], axis)

    def take(self, points: Points) -> np.ndarray:
        if not self.source.shape:
            return super().take(points)
        flat = np.ravel_multi_index(points, self.shape)
        return self.source.take(np.unravel_index(flat, self.source.shape))


class Mapped(InOrder):
    def __init__(
        self, source: View, function: Callable[[np.ndarray], np.ndarray], dtype: DType
    ) -> None:
        super().__init__(source, source.shape, source.names)
        self.function = function
        self.dtype = dtype
        self.gpu = False
        self.quantization = None

    def block(self, box: Box) -> np.ndarray:
        return np.asarray(self.function(self.source.read(box)))

    def take(self, points: Points) -> np.ndarray:
        return self.function(self.source.take(points))


class Combined(View):
    """Two views of one shape and type, joined value by value on the host."""

    def __init__(self, one: View, other: View, join: np.ufunc) -> None:
        super().__init__(one.dtype, one.shape)
        self.sides = one, other
        self.join = join

    @classmethod
    def of(cls, one: View | None, other: View | None, join: np.ufunc) -> View | None:
        """The two views joined or, if one is ``None``, the other."""
        return cls(one, other, join) if one and other else one or other

    def block(self, box: Box) -> np.ndarray:
        return np.asarray(self.join(*(side.read(box) for side in self.sides)))

    def take(self, points: Points) -> np.ndarray:
        return self.join(*(side.take(points) for side in self.sides))
