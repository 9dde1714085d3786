"""Turns the flat indices that a loop returns into the `ErrorLocation`s of `Statistics`."""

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


def error_location(error: float, at: tuple[int, ...], actual: Any, expected: Any) -> ErrorLocation:
    """The location of an error. Between integers, the exact gap replaces the rounded one."""
    if isinstance(actual, int) and isinstance(expected, int):
        return ErrorLocation(abs(actual - expected), at, actual, expected)
    return ErrorLocation(error, at, actual, expected)


def add_block(
    statistics: Statistics,
    sums: Sums,
    box: Box,
    actual: np.ndarray,
    expected: np.ndarray,
    flags: np.ndarray,
    traits: Traits,
) -> None:
    """Add what a host loop found in the flat blocks of ``box``."""

    def worse_of(
        current: ErrorLocation | None, error: float, flat: int, among: Any
    ) -> ErrorLocation | None:
        if flat < 0 or (current is not None and error < float(current.error)):
            return current
        if error >= EXACT_BELOW and traits.integers:
            a, e = traits.actual.decode(actual), traits.expected.decode(expected)
            flat = _widest_gap(a, e, error, among)
        a = traits.actual.decode(actual[flat : flat + 1]).item()
        e = traits.expected.decode(expected[flat : flat + 1]).item()
        return worse(current, error_location(error, index_in(box, flat), a, e))

    statistics.add(sums)
    statistics.largest = worse_of(statistics.largest, sums.largest, sums.largest_at, True)
    if sums.mismatched:
        statistics.worst = worse_of(statistics.worst, sums.worst, sums.worst_at, flags)
        statistics.nonfinite = worse_of(statistics.nonfinite, 0.0, sums.nonfinite_at, flags)
        statistics.mark(box, flags, sums.mismatched)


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
