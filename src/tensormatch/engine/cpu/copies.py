"""Plans, and with NumPy makes, the copy that brings a strided block into row-major order."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape, storage_order


class Axis(NamedTuple):
    """An axis of a copy, with its steps in bytes."""

    size: int
    source_step: int
    target_step: int


@cache
def keep_temporaries_mapped() -> None:
    """Free one large array, after which glibc reuses smaller ones and does not unmap them.

    Copies of blocks and the rules' temporary arrays are made afresh each time. Until some large
    array is freed, as most programs soon do, page faults make them several times slower.
    """
    np.empty(8 << 20, np.uint8)


def transposition(block: np.ndarray) -> tuple[Axis, ...] | None:
    """The axes of a block whose copy is a transpose, or ``None`` for any other.

    They are merged where they can be. The target's innermost is first, and the source's second.
    There are at least four.
    """
    return _transposition(block.shape, block.strides, block.itemsize)


@lru_cache(maxsize=256)
def _transposition(shape: Shape, strides: tuple[int, ...], width: int) -> tuple[Axis, ...] | None:
    axes: list[Axis] = []
    step = width
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == axes[-1].size * axes[-1].source_step:
            axes[-1] = axes[-1]._replace(size=axes[-1].size * size)
        elif size > 1:
            axes.append(Axis(size, stride, step))
        step *= size
    inner = [axis for axis in axes[1:] if axis.source_step == width]
    if not inner or axes[0].source_step == width:
        return None
    outer = [axis for axis in axes[1:] if axis is not inner[0]]
    outer.sort(key=lambda axis: abs(axis.source_step))
    return axes[0], inner[0], *outer, *[Axis(1, 0, 0)] * (2 - len(outer))


def aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector store spans two."""
    raw = np.empty(size * dtype.itemsize + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size * dtype.itemsize].view(dtype)


def raveled(block: np.ndarray) -> np.ndarray:
    if block.strides[-1] and block.strides[-1] % 512 == 0:
        block = _padded(block)
    return block.ravel()


def _padded(block: np.ndarray) -> np.ndarray:
    """A copy in the same storage order whose last axis steps by an odd number of cache lines.

    Steps of a power of two all fall into one set of the cache, and a transposing copy straight
    from such a block is ten to a hundred times slower than these two.
    """
    order = storage_order(block.strides)
    stored = block.transpose(order)
    outer = stored.shape[: order.index(block.ndim - 1) + 1]
    inner = stored.size // math.prod(outer)
    room = (-(-inner * block.itemsize // 64) | 1) * 64 // block.itemsize if inner > 8 else inner
    copy = np.empty((*outer, room), block.dtype)[..., :inner].reshape(stored.shape)
    copy[...] = stored
    return copy.transpose(np.argsort(order))
