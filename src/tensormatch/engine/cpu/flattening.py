"""Reads a block of a pair as the loops take it: flat, contiguous, and zero where it is masked."""

import math
from functools import partial

import numpy as np

from tensormatch.core.boxes import Box, storage_order
from tensormatch.core.view import View
from tensormatch.engine.cpu import threads
from tensormatch.engine.cpu.cutting import SMALL
from tensormatch.engine.pair import Pair

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def flat(pair: Pair, box: Box | None = None) -> tuple[np.ndarray, np.ndarray, int]:
    """Both sides of a box in row-major order, and how many of their values count."""
    if box and pair.actual.sequential and pair.expected.sequential and pair.actual.size > SMALL:
        # Two compressed streams cannot be shared out by block, but each can have a thread.
        actual, expected = threads.both(partial(raveled, box=box), pair.actual, pair.expected)
    else:
        actual, expected = raveled(pair.actual, box), raveled(pair.expected, box)
    if pair.mask is None:
        return actual, expected, actual.size
    return masked(actual, expected, raveled(pair.mask, box))


def masked(
    actual: np.ndarray, expected: np.ndarray, keep: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Both blocks with zeros where ``keep`` is false, and how many values are kept."""
    count = int(np.count_nonzero(keep))
    if count == keep.size:
        return actual, expected, count
    return _zeroed(actual, keep), _zeroed(expected, keep), count


def raveled(view: View, box: Box | None) -> np.ndarray:
    block = view.read(box)
    if block.size >= 1 << 14 and block.strides[-1] and block.strides[-1] % 512 == 0:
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


def _zeroed(block: np.ndarray, keep: np.ndarray) -> np.ndarray:
    if block.itemsize in _WORDS and block.dtype.kind in "biufc":
        # Unlike `where`, a product has no branch to mispredict.
        return (block.view(_WORDS[block.itemsize]) * keep).view(block.dtype)
    return np.where(keep, block, np.zeros((), block.dtype))
