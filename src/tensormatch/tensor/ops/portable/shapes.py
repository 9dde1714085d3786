"""Operations that rearrange, cut, join or pick values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.names import DimensionError
from tensormatch.tensor.frameworks import framework_of
from tensormatch.tensor.memory import span
from tensormatch.tensor.ops.portable import Array, Dim, Dims, Operand, Sizes, along, as_tuple


def transpose(xp: Any, input: Array, dim0: Dim, dim1: Dim) -> Array:
    return xp.swapaxes(input, dim0, dim1) if input.ndim else input


def t(xp: Any, input: Array) -> Array:
    if input.ndim > 2:
        raise Error(f"t() needs at most 2 dimensions, not {input.ndim}; use transpose")
    return input.T


def permute(xp: Any, input: Array, *dims: Any) -> Array:
    return input.transpose(*dims)


def movedim(xp: Any, input: Array, source: Dims, destination: Sizes) -> Array:
    return xp.moveaxis(input, source, destination)


def reshape(xp: Any, input: Array, *shape: Sizes) -> Array:
    return input.reshape(as_tuple(shape))


def view(xp: Any, input: Array, *shape: Any) -> Array:
    if len(shape) == 1 and not isinstance(shape[0], int | np.integer | tuple | list):
        return input.view(framework_of(input).dtype(shape[0]))
    result = input.reshape(as_tuple(shape))
    if xp is np and input.size and not np.may_share_memory(result, input):
        raise Error("view cannot give this shape without a copy; use reshape")
    return result


def flatten(
    xp: Any, input: Array, start_dim: Dims = 0, end_dim: Dim = -1, out_dim: str | None = None
) -> Array:
    assert isinstance(start_dim, int) and isinstance(end_dim, int)
    merged = math.prod(input.shape[start_dim : end_dim + 1])
    return input.reshape(*input.shape[:start_dim], merged, *input.shape[end_dim + 1 :])


def unflatten(xp: Any, input: Array, dim: Dim, sizes: Any) -> Array:
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim:][1:])


def squeeze(xp: Any, input: Array, dim: Dims = None) -> Array:
    if dim is None or not input.ndim:
        return xp.squeeze(input)
    return xp.squeeze(input, tuple([at for at in as_tuple([dim]) if input.shape[at] == 1]))


def unsqueeze(xp: Any, input: Array, dim: Dim, name: str | None = None) -> Array:
    return xp.expand_dims(input, dim)


def expand(xp: Any, input: Array, *size: Sizes) -> Array:
    sizes = as_tuple(size)
    old = (-1,) * (len(sizes) - input.ndim) + input.shape
    return xp.broadcast_to(input, [old[at] if n == -1 else n for at, n in enumerate(sizes)])


def expand_as(xp: Any, input: Array, other: Array) -> Array:
    return xp.broadcast_to(input, other.shape)


def flip(xp: Any, input: Array, dims: Dims) -> Array:
    return xp.flip(input, dims)


def roll(xp: Any, input: Array, shifts: Sizes, dims: Dims = None) -> Array:
    return xp.roll(input, shifts, dims)


def diagonal(
    xp: Any,
    input: Array,
    offset: int = 0,
    dim1: Dim = 0,
    dim2: Dim = 1,
    *,
    outdim: str | None = None,
) -> Array:
    return xp.diagonal(input, offset, dim1, dim2)


def as_strided(
    xp: Any, input: Array, size: Sequence[int], stride: Sequence[int], storage_offset: int = 0
) -> Array:
    flat = input.ravel("K") if xp is np else input.ravel()
    if xp is np and input.size and not np.may_share_memory(flat, input):
        raise Error("as_strided needs an array without gaps; call contiguous() first")
    if min(storage_offset, *stride, 0) < 0 or storage_offset + span(size, stride) > flat.size:
        raise Error(f"as_strided would reach outside the tensor's {flat.size} values")
    if xp is np:
        steps = [step * flat.itemsize for step in stride]
        return np.lib.stride_tricks.as_strided(flat[storage_offset:], size, steps)
    return flat[storage_offset + np.tensordot(np.array(stride, int), np.indices(size), 1)]


def _at(input: Array, dim: Any, index: int | slice) -> Array:
    # The Ellipsis keeps a NumPy result an array, and so a view, even with no dimension left.
    return input[(*[slice(None)] * (dim % input.ndim), index, ...)]


def select(xp: Any, input: Array, dim: Dim, index: int) -> Array:
    return _at(input, dim, in_range(index, input.shape[dim]))


def unbind(xp: Any, input: Array, dim: Dim = 0) -> tuple[Array, ...]:
    return tuple([_at(input, dim, index) for index in range(input.shape[dim])])


def narrow(xp: Any, input: Array, dim: Dim, start: int, length: int) -> Array:
    first = start + input.shape[dim] * (start < 0)
    if not 0 <= first <= first + length <= input.shape[dim]:
        raise Error(f"start {start} and length {length} exceed the size {input.shape[dim]}")
    return _at(input, dim, slice(first, first + length))


def split(xp: Any, input: Array, split_size: Sizes, dim: Dim = 0) -> tuple[Array, ...]:
    size = input.shape[dim]
    if isinstance(split_size, Sequence):
        cuts = [0, *itertools.accumulate(split_size)]
    else:
        cuts = [0, *range(split_size, size, split_size), size] if split_size > 0 else [0, 0]
    if cuts[-1] != size or cuts != sorted(cuts):
        raise Error(f"cannot split a dimension of size {size} by {split_size}")
    return tuple([_at(input, dim, slice(*ends)) for ends in itertools.pairwise(cuts)])


def chunk(xp: Any, input: Array, chunks: int, dim: Dim = 0) -> tuple[Array, ...]:
    if chunks < 1:
        raise Error(f"chunks must be at least 1, not {chunks}")
    return split(xp, input, -(-input.shape[dim] // chunks) or [0] * chunks, dim)


def cat(xp: Any, tensors: Sequence[Array], dim: Dim = 0) -> Array:
    return xp.concatenate(tensors, dim)


def stack(xp: Any, tensors: Sequence[Array], dim: Dim = 0, name: str | None = None) -> Array:
    return xp.stack(tensors, dim)


def in_range(index: Any, size: int) -> Array:
    """Check the bounds of an index unless it is traced. JAX itself would clamp it, or give NaN."""
    if type(index) is int and -size <= index < size:
        return index
    if isinstance(index, list | tuple):  # Some of its entries may be traced.
        for each in index:
            in_range(each, size)
    elif not hasattr(index, "to_concrete_value") and np.size(index):
        low, high = np.min(np.asarray(index)), np.max(np.asarray(index))
        if low < -size or high >= size:
            worst = high if high >= size else low
            raise DimensionError(f"index {worst} is out of range for size {size}")
    return index


def index_select(xp: Any, input: Array, dim: Dim, index: Array) -> Array:
    return xp.take(input, xp.asarray(in_range(index, input.shape[dim])).reshape(-1), dim)


def index_fill(xp: Any, input: Array, dim: Dim, index: Array, value: Operand) -> Array:
    chosen = xp.asarray(in_range(index, input.shape[dim])) % (input.shape[dim] or 1)
    return xp.where(xp.isin(along(xp, input, dim), chosen), xp.asarray(value, input.dtype), input)


def _points(xp: Any, input: Array, dim: Dim, index: Array) -> tuple[Array, ...]:
    """Each value's own coordinates, with ``index`` in place of the one along ``dim``."""
    sizes = zip(index.shape, input.shape, strict=True)
    if any(have > room for at, (have, room) in enumerate(sizes) if at != dim):
        raise Error(f"an index of shape {index.shape} does not fit the shape {input.shape}")
    in_range(index, input.shape[dim])
    return tuple([index if at == dim else along(xp, index, at) for at in range(input.ndim)])


def gather(xp: Any, input: Array, dim: Dim, index: Array) -> Array:
    return input[_points(xp, input, dim, index)]


def scatter(xp: Any, input: Array, dim: Dim, index: Array, src: Operand) -> Array:
    values = src[tuple(map(slice, index.shape))] if getattr(src, "ndim", 0) else src
    points = _points(xp, input, dim, index)
    if xp is not np:
        return input.at[points].set(values)
    result = input.copy()
    result[points] = values
    return result
