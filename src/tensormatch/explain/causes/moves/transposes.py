"""Moves that involve several axes: transposes, with or without a reshape."""

import itertools
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from tensormatch.core.boxes import Shape, inverse, permuted, row_major_strides
from tensormatch.core.view import View
from tensormatch.explain.causes.moves.anchors import Moves, likeliest, undone_by
from tensormatch.explain.causes.moves.layouts import named_order
from tensormatch.explain.claims import Claim, guess
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.where.axes import divisors

Order = tuple[int, ...]


def _all_orders(rank: int) -> Iterator[Order]:
    """Every order of a few axes, and of many axes those that swap just two."""
    if rank <= 6:
        yield from itertools.permutations(range(rank))
    elif rank <= 16:
        for i, j in itertools.combinations(range(rank), 2):
            order = list(range(rank))
            order[i], order[j] = j, i
            yield tuple(order)


@lru_cache(maxsize=64)
def _orders(shape: Shape, stored: Shape) -> tuple[list[Order], np.ndarray]:
    """The distinct orders of the axes, simplest first, and each one's strides by original axis."""

    def complexity(order: Order) -> tuple[bool, int]:
        needs_reshape = permuted(shape, order) != stored
        return needs_reshape, sum(place != axis for place, axis in enumerate(order))

    rank = len(shape)
    orders = sorted(_all_orders(rank), key=complexity)
    plain = tuple(axis for axis in range(rank) if shape[axis] > 1)
    distinct: dict[Order, Order] = {}
    for order in orders:
        moved = tuple(axis for axis in order if shape[axis] > 1)
        if moved != plain or permuted(shape, order) == stored != shape:
            distinct.setdefault(moved, order)
    orders = list(distinct.values())
    strides = [permuted(row_major_strides(permuted(shape, o)), inverse(o)) for o in orders]
    return orders, np.array(strides, np.int64).reshape(len(orders), rank)


def transposes(evidence: Evidence) -> Iterator[Moves]:
    """The moves that permute the axes, with a reshape to actual's shape before or after."""
    shape, stored, points = evidence.shape, evidence.stored.shape, np.array(evidence.anchor_points)
    orders, strides = _orders(shape, stored)
    yield Moves(strides @ points, lambda row: [_permuted_first(evidence, orders[row])])

    back, strides = _orders(stored, stored)
    rows = [row for row, order in enumerate(back) if permuted(stored, order) != shape]
    if rows:
        flat = np.ravel_multi_index(evidence.anchor_points, shape)
        indices = flat // strides[rows][:, :, None] % np.array(stored)[:, None]
        offsets = np.array(row_major_strides(stored)) @ indices
        yield Moves(offsets, lambda row: [_reshaped_first(evidence, back[rows[row]])])


def _permuted_first(evidence: Evidence, order: Order) -> Claim:
    stored, shape = evidence.stored, permuted(evidence.shape, order)
    moved = [evidence.axes[axis] for place, axis in enumerate(order) if axis != place]
    if len(moved) == 2:
        first, second = sorted(moved)
        text = f"axes {first.number} and {second.number}"
        if first.name or second.name:
            text = f"{first.title} and {second.title}"
        text, fix = f"{text} are swapped", f"swapaxes({first.number}, {second.number})"
    else:
        listed = ", ".join(evidence.axes[axis].name or str(axis) for axis in order)
        text, fix = f"the axes are in the order ({listed})", f"permute{inverse(order)}"
    reshaped = shape != stored.shape
    if reshaped:
        text += f", and the result reshaped to {stored.shape}"
        fix = f"reshape{shape}.{fix}"
    cause = guess("transposed", text, f"actual.{fix}", order=list(order), reshaped=reshaped)

    def undo(view: View) -> View:
        return (view.reshape(shape) if reshaped else view).permute(inverse(order))

    claim = undone_by(evidence, cause, undo)
    if len(order) >= 4:
        claim.equivalents = named_order(evidence, order)
    return claim


def _reshaped_first(evidence: Evidence, order: Order) -> Claim:
    shape = permuted(evidence.stored.shape, order)
    text = f"the values were reshaped to {shape}, and then permuted by {inverse(order)}"
    fix = f"actual.permute{order}.reshape{evidence.shape}"
    cause = guess("transposed", text, fix, order=list(inverse(order)), reshaped=True)
    return undone_by(evidence, cause, lambda view: view.permute(order))


def split_heads(evidence: Evidence) -> Iterator[Claim]:
    """The last axis is heads x values, and the heads changed places with the axis before."""
    if len(evidence.shape) < 2 or evidence.shape[-2] == 1:
        return
    if not (evidence.stored.size == evidence.size > 64 and evidence.scrambled):
        return
    *leading, rows, columns = evidence.shape
    widths = np.array(divisors(columns, min(columns // 2, 512)), np.int64)[:, None]
    row, column = evidence.anchor_points[-2:]
    within = row * columns + column
    base = np.ravel_multi_index(evidence.anchor_points, evidence.shape) - within
    # Where each anchor lies if the heads were moved before the rows, and if they were moved back.
    split = (column // widths * rows + row) * widths + column % widths
    head, row_in_head = np.divmod(within // widths, rows)
    merged = row_in_head * columns + head * widths + within % widths

    def claims(index: int) -> Iterator[Claim]:
        width = int(widths[index % len(widths), 0])
        heads, axes = columns // width, evidence.axes
        pair = (heads, rows) if index < len(widths) else (rows, heads)
        shape, at = (*leading, *pair, width), len(leading)
        text = (
            f"with {axes[-1].title} split into {heads} heads of {width}, the heads and "
            f"{axes[-2].title} are swapped, as when a reshape lacks its transpose"
        )
        fix = f"actual.reshape{shape}.swapaxes({at}, {at + 1}).reshape{evidence.shape}"
        order = [*range(at), at + 1, at, at + 2]
        cause = guess("transposed", text, fix, order=order, split=shape)
        yield undone_by(evidence, cause, lambda view: view.reshape(shape).permute(order))

    offsets = base + np.concatenate([split, merged])
    yield from likeliest(evidence, evidence.stored, [Moves(offsets, claims)])
