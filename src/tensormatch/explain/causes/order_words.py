"""Recognizes and words an order of an axis: expected's slice ``i`` is actual's ``order[i]``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensormatch.explain.causes.guesses import guess
from tensormatch.explain.where.axes import Axis
from tensormatch.report.findings import Cause

_LISTED = 1024
"""The longest order that goes into a cause's parameters."""


def woven(index: Any, group: Any, ways: Any) -> Any:
    """Where ``index`` goes when each ``group`` is cut into ``ways`` parts that then take turns."""
    within, part = index % group, group // ways
    return index - within + within % part * ways + within // part


def reversal(axes: Sequence[Axis]) -> Cause:
    numbers = [axis.number for axis in axes]
    text = f"actual is flipped along {' and '.join(axis.title for axis in axes)}"
    where = {"axis": numbers[0]} if len(axes) == 1 else {}
    return guess("reversed", text, f"flip(actual, {numbers})", axes=numbers, **where)


def shift(axis: Axis, by: int) -> Cause:
    fix = f"roll(actual, {-by}, {axis.number})"
    if 2 * abs(by) == axis.size > 16:
        return guess("reordered", f"the halves of {axis.title} are swapped", fix, axis=axis.number)
    text = f"along {axis.title}, actual[i] is expected[i {'-' if by > 0 else '+'} {abs(by)}]"
    return guess("shifted", text, fix, axis=axis.number, by=by)


def interleaving(axis: Axis, group: int, ways: int) -> Cause:
    within = f"in each {group} of {axis.title}" if group < axis.size else f"along {axis.title}"
    pairs, halves = "interleaved (a0 b0 a1 b1 ...)", "half-split (a0 a1 ... b0 b1 ...)"
    if 2 in (ways, group // ways):
        mine, theirs = (pairs, halves) if ways == 2 else (halves, pairs)
        text = f"{within}, actual is {mine} and expected {theirs}, as in RoPE's two conventions"
    else:
        text = f"{within}, expected is {ways} x {group // ways} and actual its transpose"
    return guess("reordered", text, None, axis=axis.number, group=group, ways=ways)


def described(axis: Axis, order: np.ndarray) -> tuple[Cause, bool]:
    """The simplest account of ``order``, and whether it has no pattern and so was free to fit."""
    size, index = axis.size, np.arange(axis.size)
    if np.array_equal(order, index[::-1]):
        return reversal([axis]), False
    by = int(order[0])
    if np.array_equal(order, (index + by) % size):
        return shift(axis, by if 2 * by <= size else by - size), False
    ways = int(order[1] - order[0])
    if by == 0 and 1 < ways < size:
        group = int((order == 1).argmax()) * ways
        if size % group == 0 and np.array_equal(order, woven(index, group, ways)):
            return interleaving(axis, group, ways), False

    # Blocks of neighbors that moved together, such as heads within a flat axis.
    starts = (order[1:] - order[:-1] != 1).nonzero()[0] + 1
    block = int(np.gcd.reduce(np.concatenate([starts, order[starts], [size, by]])))
    coarse = order[::block] // block
    moved = (coarse != index[: len(coarse)]).nonzero()[0].tolist()
    listed: dict[str, Any] = {"order": order.tolist()} if size <= _LISTED else {}
    if len(moved) == 2:
        one, other = (axis.at([(i * block, (i + 1) * block)]) for i in moved)
        text = f"{one} and {other.rpartition(' ')[2]} are swapped"
    elif np.array_equal(order, index ^ 1):
        text = f"neighbors along {axis.title} are swapped in pairs"
    elif block > 1 and np.array_equal(coarse, index[: len(coarse)] ^ 1):
        text = f"the halves of each {2 * block} of {axis.title} are swapped"
    else:
        what = axis.many if block == 1 else f"blocks of {block} along {axis.title}"
        held = ", ".join(map(str, np.argsort(coarse)[moved[:8]].tolist()))
        places, more = ", ".join(map(str, moved[:8])), ", ..." * (len(moved) > 8)
        text = (
            f"{len(moved):,} of the {len(coarse):,} {what} are in another order: "
            f"actual's {places}{more} are expected's {held}{more}"
        )
    return guess("reordered", text, None, axis=axis.number, **listed), True
