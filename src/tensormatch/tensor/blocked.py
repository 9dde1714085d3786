"""Putting a tensor's values into a storage layout, and adopting storage that is already in one."""

import math
from typing import Any

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.boxes import extent, tiles, whole
from tensormatch.core.dtypes import DTYPES, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.layouts.layout import Layout, LayoutLike
from tensormatch.core.layouts.tiling import Tiling
from tensormatch.core.names import parse_names
from tensormatch.core.packing import Unpacked
from tensormatch.core.view import Array, View
from tensormatch.tensor.base import TensorBase
from tensormatch.tensor.frameworks import framework_of
from tensormatch.tensor.memory import parse_shape, with_byte_order

_HOST_STEP = 1 << 18
"""Values packed at a time: few enough to be transposed within the cache."""
_GPU_STEP = 1 << 23


class AdoptedView(BlockedView):
    """A blocked view that keeps its storage as it came: a framework's array, or packed bytes."""

    array: Array

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.array, self.shape, self.layout, self.layout_names, self.dtype
        return from_storage, arguments, {"names": self.names}

    @property
    def storage(self) -> Array:
        is_packed = math.prod(self.array.shape) != self.tiling.size
        if is_packed or tuple(self.array.shape) == self.storage_shape:
            return self.array
        return self.array.reshape(self.storage_shape)


def to_layout(tensor: TensorBase, layout: LayoutLike) -> BlockedView:
    """A copy of ``tensor`` in ``layout``, padded with zeros, in its own framework and device."""
    view = storable_view(tensor)
    tiling = Layout(layout).tiling(view.shape, view.dtype, view.names)
    storage = _packed(view, tiling).reshape(tiling.storage_shape)
    model = framework_array(tensor)
    if not view.gpu:
        storage = _in_framework(storage.view(view.dtype.to_numpy()), model, view)
    elif model is not None and framework_of(model).name == "jax":  # PyTorch did the packing.
        storage = model.__array_namespace__().from_dlpack(storage)
    return from_storage(storage, view.shape, layout, view.names, None)


def from_storage(raw: Any, shape: Any, layout: LayoutLike, names: Any, dtype: Any) -> BlockedView:
    """A view of ``raw``, which is flat or in the storage shape. With ``dtype``, it may be bytes."""
    shape = parse_shape(shape)
    stored = storable_view(np.frombuffer(raw, np.uint8) if isinstance(raw, bytes) else raw)
    array = framework_array(raw)
    flat = stored.reshape((stored.size,))
    reinterpret = dtype is not None and dtype_of(dtype) != stored.dtype
    if reinterpret:
        flat, array = _reinterpreted(flat, array, dtype)
    kind = BlockedView if array is None else AdoptedView
    view = kind(flat, shape, layout, parse_names(names, len(shape)))
    if isinstance(view, AdoptedView):
        view.array = array
    given, needed = list(stored.shape), list(view.storage_shape)
    if not reinterpret and len(given) == len(needed) > 1 and given != needed:
        raise Error(
            f"{list(shape)} in {view.layout} is stored as {needed}, but the storage is {given}; "
            "flatten it if its order is right"
        )
    return view


def storable_view(value: Any) -> View:
    """A view of ``value``, which must be plain numbers: storage cannot hold scales or a mask."""
    view = view_of(value)
    if view is None or view.dtype.kind == "other":
        raise Error(f"this {type(value).__name__} is not an array of numbers")
    if view.quantization or view.present:
        lost = "scales" if view.quantization else "mask"
        raise Error(f"bare storage has no place for this array's {lost}; pass its plain values")
    return view


def framework_array(value: Any) -> Array | None:
    """The PyTorch, JAX or adopted array that stores ``value``, or else ``None``."""
    data = value._data if isinstance(value, TensorBase) else value
    if isinstance(data, AdoptedView):
        return data.array
    return None if framework_of(data).name == "numpy" else data


def _packed(view: View, tiling: Tiling) -> Array:
    """``view``'s values with one axis for each digit: on its GPU, or as carriers on the host."""
    if view.gpu:
        sample = view.block(whole((0,) * len(view.shape)))
        zeros, read, step = sample.new_zeros, view.block, _GPU_STEP
    else:
        zeros, read, step = lambda shape: np.zeros(shape, view.dtype.carrier), view.read, _HOST_STEP
    storage = zeros(tiling.digit_shape)
    order, volumes = tiling.logical_order, tiling.block_shape
    by_axis = (storage.permute if view.gpu else storage.transpose)(order)
    counts = tuple(-(-size // volume) for size, volume in zip(view.shape, volumes, strict=True))
    for blocks in tiles(counts, max(1, step // math.prod(volumes))):
        padded = [slice(b.start * v, b.stop * v) for b, v in zip(blocks, volumes, strict=True)]
        box = tuple(slice(p.start, min(p.stop, n)) for p, n in zip(padded, view.shape, strict=True))
        values = read(box)
        if box != tuple(padded):
            values, inside = zeros(extent(tuple(padded))), values
            values[whole(extent(box))] = inside
        digit_box, _ = tiling.cover(tuple(padded))
        target = tuple(digit_box[at] for at in order)
        by_axis[target] = values.reshape(extent(target))
    return storage


def _in_framework(values: np.ndarray, model: Array | None, view: View) -> Array:
    """``values`` as an array of ``model``'s framework, on its device."""
    framework = framework_of(model)
    if framework.name == "numpy" or (framework.name == "torch" and view.dtype.bits < 8):
        return values  # PyTorch has no arrays of single narrow values.
    return framework.from_numpy(values, view.device.partition(",")[0])


def _reinterpreted(flat: View, array: Array | None, spelling: Any) -> tuple[View, Array | None]:
    """Bytes, or unsigned words of the same width, read as values of another type."""
    dtype = dtype_of(spelling)
    if flat.dtype not in (DTYPES["uint8"], DTYPES.get(f"uint{dtype.bits}")):
        raise Error(f"storage of {flat.dtype} cannot be read as {dtype}; pass its bytes as uint8")
    if dtype.bits < 8:
        if 8 % dtype.bits or flat.dtype.bits != 8:
            raise Error(f"pass {dtype} values unpacked, as an array of that type, or use load")
        return Unpacked(flat, dtype), flat.read() if array is None else array
    if flat.dtype.nbytes(flat.size) % dtype.carrier.itemsize:
        raise Error(f"{flat.size:,} bytes are not a whole number of {dtype} values")
    if array is None or (dtype.native and not with_byte_order(spelling).isnative):
        words = np.ascontiguousarray(flat.read()).view(with_byte_order(spelling))
        return storable_view(words), None
    array = array.reshape(-1).view(framework_of(array).dtype(dtype))
    return storable_view(array), array
