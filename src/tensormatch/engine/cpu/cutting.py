"""Cuts a pair into the blocks that suit its storage, and says how many threads share them."""

from collections.abc import Iterator

from tensormatch.core.boxes import Box, storage_order, tiles
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.cpu import threads
from tensormatch.engine.pair import Pair

SMALL = 1 << 16
"""A pair of up to this many values is one block."""
_COPIED = 1 << 18
"""The most values in a block that has to be copied: the copy should stay in the core's cache."""
_ALONE = 6 << 20
"""Bytes that one core screens from its cache in the time that it takes to wake another."""
_BUDGET = 32 << 20
"""Bytes that the blocks of all threads may take together."""


def _order(view: View) -> tuple[int, ...]:
    strides = view.strides
    return tuple(range(len(view.shape))) if strides is None else storage_order(strides)


def _leader(pair: Pair) -> tuple[View, View]:
    """The side whose storage order the scan follows, and the other."""
    if pair.expected.sequential or 0 in (pair.actual.strides or ()):
        return pair.expected, pair.actual
    return pair.actual, pair.expected


def in_storage_order(pair: Pair) -> Pair:
    """With axes permuted so that a side needs no copy. Indices then no longer mean anything."""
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
    if needs_copies(pair):
        limit = min(limit, _COPIED)
    if leader.device != "cpu" or other.device != "cpu":
        workers = 1  # Only the caller's thread is on the caller's stream.
    width = 1 + _width(pair)
    workers = min(workers, -(-leader.size // _COPIED), 4 if limit <= SMALL else workers)
    limit = min(limit, _BUDGET // (max(workers, 1) * width), max(leader.size // 8, _COPIED))
    orders = [_order(leader)] if leader.sequential else [_order(leader), _order(other)]
    return tiles(pair.shape, limit, *orders, grain=leader.grain or other.grain), workers


def _width(pair: Pair) -> int:
    return pair.actual.dtype.carrier.itemsize + pair.expected.dtype.carrier.itemsize or 1


def needs_copies(pair: Pair) -> bool:
    return pair.mask is not None or not (_in_place(pair.actual) and _in_place(pair.expected))


def _in_place(view: View) -> bool:
    """Whether row-major blocks come without a copy, as they do from mapped files."""
    if isinstance(view, ArrayView):
        return view.data.flags.c_contiguous and view.data.dtype.isnative
    return view.mapped
