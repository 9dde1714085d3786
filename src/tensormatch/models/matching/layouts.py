"""The ways in which a port may lay out the same values differently from its reference."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape, inverse, permuted
from tensormatch.core.view import ArrayView, View

_PERMUTED_RANK = 5
"""Up to this rank, every order of the axes is tried. Above it, only moves of one axis are."""

Picked = range | tuple[int, ...]


class Layout(NamedTuple):
    """Takes a port's tensor to the reference's shape: reshape, transpose or pick, and reshape."""

    via: Shape | None = None
    order: tuple[int, ...] | None = None
    picked: Picked | None = None
    """The indices to take along the middle axis of `via`, which then has three axes."""

    def apply(self, view: View, shape: Shape) -> View:
        if self == PLAIN and view.shape == shape:
            return view
        values = view.read().reshape(self.via or shape)
        if self.order is not None:
            values = values.transpose(self.order)
        if isinstance(self.picked, range):
            values = values[:, self.picked.start : self.picked.stop]
        elif self.picked is not None:
            values = values.take(self.picked, 1)
        return ArrayView(values.reshape(shape), view.dtype)

    def in_words(self, own: Shape, wanted: Shape) -> str | None:
        """What the port did to a value of the shape ``own``, or ``None`` if it did nothing."""
        if self.picked is not None:
            changes = {
                "fused or padded": math.prod(own) > math.prod(wanted),
                "channels reordered": isinstance(self.picked, tuple),
            }
            return ", ".join(words for words, applies in changes.items() if applies)
        if self.order is not None:
            return "channels last" if is_channels_last(self, own, wanted) else "axes transposed"
        return None if own == wanted else "flattened or reshaped"


PLAIN = Layout()


def is_channels_last(layout: Layout, own: Shape, wanted: Shape) -> bool:
    rank = len(wanted)
    return rank > 3 and len(own) == rank and layout.order == (0, rank - 1, *range(1, rank - 1))


def keeps_positions(layout: Layout) -> bool:
    """Whether no axis is shuffled, except the last as between the two layouts of rotary pairs."""
    if not isinstance(layout.picked, tuple):
        return True
    assert layout.via is not None
    order = np.array(layout.picked)
    widths = (width for width in range(4, len(order) + 1) if len(order) % width == 0)
    # The last axis may hold every head.
    heads = (order.reshape(-1, n) - np.arange(0, len(order), n)[:, None] for n in widths)
    return layout.via[2] == 1 and any((x == x[0]).all() and _interleaves(x[0]) for x in heads)


def _interleaves(order: np.ndarray) -> bool:
    """Whether ``order`` only interleaves the two halves of some range, or undoes that."""
    moved = np.flatnonzero(order != np.arange(len(order)))
    if not len(moved) or moved[0] == 0:
        return False
    part = order[moved[0] - 1 : moved[-1] + 2] - (moved[0] - 1)  # Its ends stay in their places.
    halves = np.argsort(np.arange(len(part)) % 2, kind="stable")
    return any(np.array_equal(part, each) for each in (halves, np.argsort(halves)))


def regroups_tokens(own: Shape, wanted: Shape) -> bool:
    """Whether two shapes differ only by merging, or only by splitting, the axes before the last."""
    return len(own) > 1 < len(wanted) and own[-1] == wanted[-1] and _regroups(own, wanted)


@lru_cache(maxsize=4096)
def rearrangements(own: Shape, wanted: Shape) -> tuple[Layout, ...]:
    """The layouts that take all of one shape to another of the same size, likeliest first."""
    found = [PLAIN] if _regroups(own, wanted) else []
    if len(own) == len(wanted) <= _PERMUTED_RANK:
        orders = [*_moves(len(own)), *permutations(range(len(own)))]
        found += [Layout(own, o) for o in orders if permuted(own, o) == wanted]
    for order in _moves(len(own)):
        if _regroups(permuted(own, order), wanted):
            found.append(Layout(own, order))
    for order in _moves(len(wanted)):
        if _regroups(own, via := permuted(wanted, order)):
            found.append(Layout(via, inverse(order)))
    distinct: dict[tuple[tuple[int, int], ...], Layout] = {}
    for layout in [*found, PLAIN]:
        distinct.setdefault(_effect(layout, own), layout)
    return tuple(distinct.values())


def places(layout: Layout, points: np.ndarray) -> np.ndarray:
    """Where the port's values at the row-major ``points`` lie in the reference's flat tensor."""
    if layout.via is None or layout.order is None:
        return points
    index = np.unravel_index(points, layout.via)
    moved = [index[axis] for axis in layout.order]
    return np.ravel_multi_index(moved, permuted(layout.via, layout.order))


@lru_cache(maxsize=4096)
def folds(own: Shape, wanted: Shape) -> tuple[tuple[Shape, Shape], ...]:
    """Both shapes as (outer, channels, inner), for each axis along which the port may have more.

    That covers fused projections, a padded vocabulary, and tokens that a port computes again.
    """
    found = []
    for axis in reversed(range(len(wanted))):
        outer, inner = math.prod(wanted[:axis]), math.prod(wanted[axis + 1 :])
        if outer not in _bounds(own) or math.prod(own) // inner not in _bounds(own):
            continue
        channels, rest = divmod(math.prod(own), outer * inner)
        if not rest and channels >= wanted[axis] and channels > 1:
            found.append(((outer, channels, inner), (outer, wanted[axis], inner)))
    return tuple(found)


def _bounds(shape: Shape) -> set[int]:
    return {1, *accumulate(shape, mul)}


def _regroups(one: Shape, other: Shape) -> bool:
    """Whether one shape comes from the other by only merging, or only splitting, its axes."""
    return _bounds(one) <= _bounds(other) or _bounds(other) <= _bounds(one)


def _moves(rank: int) -> Iterator[tuple[int, ...]]:
    """The orders that move one axis, starting with those that move the last."""
    for axis in reversed(range(rank)):
        rest = [other for other in range(rank) if other != axis]
        for place in (*range(1, rank), 0):
            if place != axis:
                yield (*rest[:place], axis, *rest[place:])


def _effect(layout: Layout, own: Shape) -> tuple[tuple[int, int], ...]:
    """The sizes and strides with which a layout reads. They are equal if the results are."""
    via = layout.via or own
    runs: list[tuple[int, int]] = []
    for axis in layout.order or range(len(via)):
        size, stride = via[axis], math.prod(via[axis + 1 :])
        if runs and size > 1 and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    return tuple(runs)
