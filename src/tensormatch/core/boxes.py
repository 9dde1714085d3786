"""Rectangular regions of a tensor, and how to cut a tensor into them."""

import itertools
import math
from collections.abc import Iterator, Sequence

Shape = tuple[int, ...]
Box = tuple[slice, ...]
"""One slice for each axis, with an integer start and stop inside the tensor, and no step."""


def whole(shape: Shape) -> Box:
    return tuple([slice(0, size) for size in shape])


def leading(shape: Shape, most: int) -> Box:
    """The first ``most`` indices of each axis."""
    return whole(tuple(min(size, most) for size in shape))


def extent(box: Box) -> Shape:
    return tuple([part.stop - part.start for part in box])


def corner(box: Box) -> tuple[int, ...]:
    return tuple([part.start for part in box])


def moved(box: Box, origin: Sequence[int]) -> Box:
    """``box``, which counts from ``origin``, counted from zero."""
    return tuple([slice(p.start + by, p.stop + by) for p, by in zip(box, origin, strict=True)])


def within(box: Box, outer: Box) -> Box:
    """``box`` counted from the corner of ``outer``."""
    return moved(box, [-at for at in corner(outer)])


def holds(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def with_range(box: Box, axis: int, start: int, stop: int) -> Box:
    """``box``, but from ``start`` to ``stop`` along ``axis``."""
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def blocks_touched(box: Box, block: Shape) -> Box:
    """Which blocks of this size ``box`` touches, counted in blocks."""
    pairs = zip(box, block, strict=True)
    return tuple([slice(part.start // size, -(-part.stop // size)) for part, size in pairs])


def halves(box: Box, axis: int) -> list[Box]:
    start, stop = box[axis].start, box[axis].stop
    middle = (start + stop) // 2
    return [with_range(box, axis, start, middle), with_range(box, axis, middle, stop)]


def with_item(values: Sequence[int], axis: int, value: int) -> tuple[int, ...]:
    """A shape or an index, but with ``value`` at ``axis``."""
    return (*values[:axis], value, *values[axis + 1 :])


def permuted(values: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """A shape, or any other number for each axis, with the axes in this order."""
    return tuple([values[axis] for axis in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The order of axes that undoes ``order``."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def storage_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from outermost to innermost. Broadcast axes count as outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis] or math.inf)))


def tiles(
    shape: Shape, limit: int, *orders: Sequence[int], grain: Shape | None = None, run: int = 256
) -> Iterator[Box]:
    """Cover ``shape`` with boxes of at most ``limit`` values.

    Boxes follow the first of ``orders`` (see `storage_order`; row-major by default) and also keep
    a ``run`` of neighbors for the others, so that a transposed side is read in whole cache lines.
    An axis is cut at multiples of a power of two, which keeps packed and blocked data aligned,
    and no finer than ``grain`` if the limit allows.
    """
    if 0 in shape:
        return
    first, *others = orders or [range(len(shape))]
    sizes = (
        list(map(min, grain, shape)) if grain and math.prod(grain) <= limit else [1] * len(shape)
    )
    for order in others:
        _grow(sizes, shape, order, limit, run=min(run, math.isqrt(limit)))
    _grow(sizes, shape, first, limit, run=limit)
    cuts = [
        [slice(at, min(at + sizes[axis], shape[axis])) for at in range(0, shape[axis], sizes[axis])]
        for axis in first
    ]
    places = inverse(first)
    for parts in itertools.product(*cuts):
        yield tuple([parts[place] for place in places])


def _grow(sizes: list[int], shape: Shape, order: Sequence[int], limit: int, run: int) -> None:
    """Widen a tile from the innermost axis outwards, until it holds ``run`` neighbors."""
    for axis in reversed(order):
        room = min(run, limit // (math.prod(sizes) // sizes[axis]))
        if room < shape[axis]:
            sizes[axis] = max(sizes[axis], 1 << max(room.bit_length() - 1, 0))
            return
        sizes[axis] = shape[axis]
        run //= shape[axis]
