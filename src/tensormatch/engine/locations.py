"""Turns the flat indices that a loop returns into a tally's spots."""

from typing import Any

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.engine.plan import Traits
from tensormatch.engine.statistics import ErrorLocation, Statistics, Sums, worse

EXACT_BELOW = 2.0**53
"""Float64 holds every integer below this."""


def index_in(box: Box, flat: int) -> tuple[int, ...]:
    """The index of the value that is number ``flat`` of ``box`` in row-major order."""
    index = []
    for part in reversed(box):
        flat, within = divmod(flat, part.stop - part.start)
        index.append(part.start + within)
    return tuple(index[::-1])


def spot(error: float, at: tuple[int, ...], actual: Any, expected: Any) -> ErrorLocation:
    if isinstance(actual, int) and isinstance(expected, int):
        return ErrorLocation(abs(actual - expected), at, actual, expected)
    return ErrorLocation(error, at, actual, expected)


def add_block(
    tally: Statistics,
    sums: Sums,
    box: Box,
    actual: np.ndarray,
    expected: np.ndarray,
    flags: np.ndarray,
    traits: Traits,
) -> None:
    """Add what a host loop found in the flat blocks of ``box``."""

    def challenge(
        holder: ErrorLocation | None, error: float, flat: int, among: Any
    ) -> ErrorLocation | None:
        if flat < 0 or (holder is not None and error < float(holder.error)):
            return holder
        if error >= EXACT_BELOW and traits.integers:
            a, e = traits.actual.decode(actual), traits.expected.decode(expected)
            flat = _widest_gap(a, e, error, among)
        a = traits.actual.decode(actual[flat : flat + 1]).item()
        e = traits.expected.decode(expected[flat : flat + 1]).item()
        return worse(holder, spot(error, index_in(box, flat), a, e))

    tally.add(sums)
    tally.largest = challenge(tally.largest, sums.largest, sums.largest_at, True)
    if sums.mismatched:
        tally.worst = challenge(tally.worst, sums.worst, sums.worst_at, flags)
        tally.nonfinite = challenge(tally.nonfinite, 0.0, sums.nonfinite_at, flags)
        tally.mark(box, flags, sums.mismatched)


def _widest_gap(actual: np.ndarray, expected: np.ndarray, rounded: float, among: Any) -> int:
    """Where the integers are furthest apart, when several gaps may round to ``rounded``."""
    best, at = -1, -1
    among = np.broadcast_to(among, actual.shape)
    for start in range(0, actual.size, step := 1 << 16):
        a, e = actual[start : start + step], expected[start : start + step]
        near = np.abs(a.astype(float) - e.astype(float)) >= rounded - 2.0**13
        places = np.flatnonzero(near & among[start : start + step])
        gaps = np.abs(a[places].astype(object) - e[places].astype(object))
        if len(places) and gaps.max() > best:
            best, at = gaps.max(), start + int(places[gaps.argmax()])
    return at
