"""The usual faults in a quantized tensor's parts, each with the parts that would be right."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensormatch.core.assembled import concatenate
from tensormatch.core.boxes import inverse, whole, with_range
from tensormatch.core.packing import AWQ_PLACES
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine, Dequantized, constant
from tensormatch.core.view import View

Change = Callable[[View], View]

_ORDERS = {
    "the two nibbles of each byte are swapped": (1, 0),
    "the two nibbles of each byte are swapped, in AWQ's order": (2, 3, 0, 1, 6, 7, 4, 5),
    "the nibbles of each word are reversed": (7, 6, 5, 4, 3, 2, 1, 0),
    "the bytes of each word are reversed": (6, 7, 4, 5, 2, 3, 0, 1),
    "the nibbles are in plain order where AWQ's is needed": inverse(AWQ_PLACES),
    "the nibbles are in AWQ's order where plain order is needed": AWQ_PLACES,
}
"""Where each of a run of codes is found, after each mistake in packing them."""


class Repair(NamedTuple):
    """A fault that a tensor may have. Only a test of the values can tell whether it does."""

    kind: str
    text: str
    parts: Affine


def repairs(parts: Affine) -> Iterator[Repair]:
    """Every fault that has no number to be fitted."""
    yield from _inverted(parts)
    yield from _zero_points(parts)
    yield from _nibbles(parts)
    yield from _misplaced_scales(parts)


def rescaled(parts: Affine, factor: float) -> Affine:
    """``parts`` with every scale multiplied by ``factor``."""
    shared = parts.factor or constant(1, len(parts.codes.shape))
    return parts._replace(factor=terms.times(shared, factor))


def _inverted(parts: Affine) -> Iterator[Repair]:
    levels = parts.levels  # They depend on the scale's type, which the reciprocal does not keep.
    inverted = parts._replace(
        scale=terms.reciprocal(parts.scale), rounding=2 * levels.rounding, clipping=levels.clipping
    )
    yield Repair("inverted_scale", "each scale is the reciprocal of the right one", inverted)
    if parts.factor is not None:
        inverted = parts._replace(factor=terms.reciprocal(parts.factor))
        yield Repair(
            "inverted_scale", "the global scale is the reciprocal of the right one", inverted
        )


def _zero_points(parts: Affine) -> Iterator[Repair]:
    if parts.codes.dtype.grid or parts.codebook:
        return
    zero = parts.zero or constant(0, len(parts.codes.shape))
    add = terms.codes_plus if zero.dtype.kind == "uint" else terms.plus
    for error, word in ((1, "high"), (-1, "low")):
        repaired = parts._replace(zero=add(zero, -error))
        text = f"the zero points are off by one: too {word}"
        if parts.bias is not None:  # The faulty offsets were rounded once more.
            repaired = repaired._replace(rounding=2 * parts.levels.rounding)
            text += f", which moves the offsets one step {'down' if error > 0 else 'up'}"
        yield Repair("zero_point", text, repaired)


def _nibbles(parts: Affine) -> Iterator[Repair]:
    """Codes are packed along one of the last two axes, and zero points along the first of them."""
    if parts.codes.dtype.bits != 4:
        return
    rank = len(parts.codes.shape)
    rows = max(rank - 2, 0)
    for text, order in _ORDERS.items():
        zero = parts.zero and _reordered(parts.zero, rows, order)
        for axis in range(rows, rank):
            if codes := _reordered(parts.codes, axis, order):
                yield Repair("nibble_order", text, parts._replace(codes=codes))
                if zero is not None:
                    yield Repair("nibble_order", text, parts._replace(codes=codes, zero=zero))
        if zero is not None:
            yield Repair("nibble_order", f"in the zero points, {text}", parts._replace(zero=zero))


def _reordered(view: View, axis: int, order: tuple[int, ...]) -> View | None:
    shape, run = view.shape, len(order)
    if shape[axis] % run:
        return None
    runs = view.reshape((*shape[:axis], shape[axis] // run, run, *shape[axis + 1 :]))
    return runs.select(axis + 1, np.array(order)).reshape(shape)


def _misplaced_scales(parts: Affine) -> Iterator[Repair]:
    if parts.groups.of_column is not None:
        in_runs = parts._replace(groups=parts.groups._replace(of_column=None))
        yield Repair("misplaced_scales", "g_idx is wrong: the groups are runs of columns", in_runs)
    for how, move in _moves(parts.scale):
        text = f"the scales are on the wrong blocks, {how}"
        moved = parts._replace(scale=_moved(parts.scale, move))
        yield Repair("misplaced_scales", text, moved)
        zero, bias = (
            move(term) if term and term.shape == parts.scale.shape else term
            for term in (parts.zero, parts.bias)
        )
        if zero is not parts.zero or bias is not parts.bias:
            yield Repair("misplaced_scales", text, moved._replace(zero=zero, bias=bias))


def _moved(scale: View, move: Change) -> View:
    """Where the scales are quantized too, it is their codes that a converter handles."""
    if isinstance(scale, Dequantized):
        return scale.parts._replace(codes=move(scale.parts.codes)).view()
    return move(scale)


def _moves(scale: View) -> Iterator[tuple[str, Change]]:
    """Each way to misplace scales, and its undoing. Files keep them by rows or by columns."""
    long_axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
    for by, way in ((1, "later"), (-1, "earlier")):
        for axis in long_axes:
            along = f" along axis {axis}" if len(scale.shape) > 1 else ""
            yield f"one block {way}{along}", partial(_rolled_back, axis=axis, by=by)
        if len(long_axes) > 1:
            yield f"one block {way}", partial(_flat_rolled_back, by=by)
            yield f"one block {way}", _by_columns(partial(_flat_rolled_back, by=by))
    if len(long_axes) > 1:
        yield "as if transposed", _read_as_transposed
        yield "as if transposed", _by_columns(_read_as_transposed)


def _rolled_back(view: View, axis: int, by: int) -> View:
    box, length = whole(view.shape), view.shape[axis]
    cut = by % length
    parts = with_range(box, axis, cut, length), with_range(box, axis, 0, cut)
    return concatenate([view.crop(part) for part in parts], axis)


def _flat_rolled_back(view: View, by: int) -> View:
    return _rolled_back(view.reshape((view.size,)), 0, by).reshape(view.shape)


def _read_as_transposed(view: View) -> View:
    return terms.transposed(view.reshape(terms.transposed(view).shape))


def _by_columns(change: Change) -> Change:
    return lambda view: terms.transposed(change(terms.transposed(view)))
