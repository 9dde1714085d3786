"""Cuts a pair into blocks that suit its storage, and reads each block as flat arrays."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, storage_order, tiles
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.cpu import copies, threads
from tensormatch.engine.cpu.jit.policy import loop_for
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Traits

SMALL = 1 << 16
"""A pair of up to this many values is one block."""
_COPIED = 1 << 18
"""The most values in a block that has to be copied: the copy should stay in the core's cache."""
_TRANSPOSED = 1 << 20
"""The same for a block that only has to be reordered, which takes less time for each value."""
_RUN_IN_MEMORY, _RUN_IN_A_FILE = 64, 256
_WORTH_TRANSPOSING = 1 << 14
_ALONE = 6 << 20
"""Bytes that one core screens from its cache in the time that it takes to wake another."""
_BUDGET = 96 << 20
"""Bytes that the blocks of all threads may take together."""
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Block(NamedTuple):
    """Part of a pair as the loops take it: flat, contiguous, and zero where it is masked."""

    actual: np.ndarray
    expected: np.ndarray
    compared: int
    """How many of the values the mask keeps."""


def _order(view: View) -> tuple[int, ...]:
    strides = view.strides
    return tuple(range(len(view.shape))) if strides is None else storage_order(strides)


def _leader(pair: Pair) -> tuple[View, View]:
    """The side whose storage order the scan follows, and the other."""
    if pair.expected.sequential or 0 in (pair.actual.strides or ()):
        return pair.expected, pair.actual
    return pair.actual, pair.expected


def in_storage_order(pair: Pair) -> Pair:
    """The pair with its axes permuted so that one side needs no copy. This changes indices."""
    if not needs_copies(pair):
        return pair
    order = _order(_leader(pair)[0])
    return pair if list(order) == sorted(order) else pair.rearranged(lambda v: v.permute(order))


def is_one_block(pair: Pair, limit: int) -> bool:
    """Whether a screen is quickest on the whole pair, and in the caller's thread."""
    return pair.actual.size <= min(limit, _ALONE // _width(pair)) and not needs_copies(pair)


def cut(pair: Pair, limit: int) -> tuple[Iterator[Box], int]:
    """The blocks of a pair, and how many threads should share them."""
    leader, other = _leader(pair)
    workers = 1 if leader.sequential or other.sequential else threads.cores()
    in_memory = _is_in_memory(leader) and _is_in_memory(other)
    if needs_copies(pair):
        copies.keep_temporaries_mapped()
        limit = min(limit, _TRANSPOSED if in_memory and not pair.mask else _COPIED)
    if leader.device != "cpu" or other.device != "cpu":
        workers = 1  # Only the caller's thread is on the caller's stream.
    # The blocks must not depend on the number of threads, or else the sums' last digits would.
    limit = min(limit, max(leader.size // 8, _COPIED))
    room = _BUDGET // (limit * (1 + _width(pair) * needs_copies(pair)))
    workers = min(workers, room, -(-leader.size // _COPIED), 4 if limit <= SMALL else workers)
    orders = [_order(leader)] if leader.sequential else [_order(leader), _order(other)]
    # A short run of one side leaves room for whole rows of the other, which then need no copy.
    run = _RUN_IN_MEMORY if in_memory else _RUN_IN_A_FILE
    return tiles(pair.shape, limit, *orders, grain=leader.grain or other.grain, run=run), workers


def _is_in_memory(view: View) -> bool:
    return isinstance(view.source if isinstance(view, BlockedView) else view, ArrayView)


def _width(pair: Pair) -> int:
    return pair.actual.dtype.carrier.itemsize + pair.expected.dtype.carrier.itemsize or 1


def needs_copies(pair: Pair) -> bool:
    if pair.mask is not None or pair.extra_atol is not None:
        return True
    return not (_in_place(pair.actual) and _in_place(pair.expected))


def _in_place(view: View) -> bool:
    """Whether row-major blocks come without a copy, as they do from mapped files."""
    if isinstance(view, ArrayView):
        return view.data.flags.c_contiguous and view.data.dtype.isnative
    return view.mapped


def read_block(pair: Pair, box: Box | None = None) -> Block:
    """The values in ``box``, by default all, in row-major order."""
    if box and pair.actual.sequential and pair.expected.sequential and pair.actual.size > SMALL:
        # Two compressed streams cannot be shared out by block, but each can have a thread.
        actual, expected = threads.both(partial(raveled, box=box), pair.actual, pair.expected)
    else:
        actual, expected = raveled(pair.actual, box), raveled(pair.expected, box)
    if pair.mask is None:
        return Block(actual, expected, actual.size)
    keep = raveled(pair.mask, box)
    compared = int(np.count_nonzero(keep))
    if compared < keep.size:
        actual, expected = _zeroed(actual, keep), _zeroed(expected, keep)
    return Block(actual, expected, compared)


def raveled(view: View, box: Box | None) -> np.ndarray:
    """The carriers in ``box``, flat and contiguous."""
    block = view.read_folded(box)
    if block.size < _WORTH_TRANSPOSING or block.flags.c_contiguous or block.dtype.hasobject:
        return block.ravel()
    if block.itemsize not in _WORDS or not copies.transposition(block):
        return copies.raveled(block)
    words = dtype_of(_WORDS[block.itemsize])
    return loop_for(Traits(words, words, True, False), "gather", block.size).gather(block)


def _zeroed(block: np.ndarray, keep: np.ndarray) -> np.ndarray:
    if block.itemsize in _WORDS and block.dtype.kind in "biufc":
        # Unlike `where`, a product has no branch to mispredict.
        return (block.view(_WORDS[block.itemsize]) * keep).view(block.dtype)
    return np.where(keep, block, np.zeros((), block.dtype))
