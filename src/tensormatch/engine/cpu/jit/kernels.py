"""The loops that Numba compiles for a verdict. Each of `same` and `screen` becomes a C function.

Like those of the modules beside this one, they take the addresses of flat, contiguous blocks, and
of structs for their limits and results.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensormatch.engine import rules
from tensormatch.engine.plan import MARGIN, Limits

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.rules import (
        KIND,
        REAL,
        both_nan,
        clearly_close,
        finite,
        least_modulus,
        overshoot,
        where,
    )

    load_actual = load_expected = load_words = load_extra = screen_type = rules.where
    loaded = add = multiply_add = larger = as_bytes = rules.where
    EXTRA = SCREEN_MAX = KIND

CHUNK = 2048
"""Values between branches. A chunk stays in the cache in case it is read again."""
STREAMS = 4
"""Parts of a block that are read side by side: a core's prefetcher keeps each of them ahead."""

# The ways to scan a chunk. As Python's constants, each would make Numba compile its callee again.
HASTY, CAREFUL = np.array([False, True])


def read(actual: Any, expected: Any, i: int, limits: Limits, real: Any) -> Any:
    gain, bias = limits.gain, limits.bias
    a, a2 = load_actual(actual, i)
    e, e2 = load_expected(expected, i)
    return multiply_add(real(a), real(gain), real(bias)), real(a2) * real(gain), real(e), real(e2)


def extra_atol(limits: Limits, i: int) -> Any:
    """What one value adds to ``atol``. A damaged scale, which is NaN or infinite, adds nothing."""
    return finite(load_extra(as_bytes(limits.extra_atol), i)[0])


def screen_atol(limits: Limits, i: int) -> Any:
    """The ``atol`` within which a value clearly matches. It is finite, so infinity never does."""
    atol, top = screen_type(limits.screen_atol), screen_type(SCREEN_MAX)
    if EXTRA:
        atol += screen_type(extra_atol(limits, i)) * screen_type(MARGIN)
        atol = where(atol < top, atol, top)
    return atol


def add_square(total: float, value: float) -> float:
    return multiply_add(value, value, total)


def stream_length(count: int) -> int:
    """The values in each stream: an odd number of cache lines, so that streams share no set."""
    return max((count // (STREAMS * 64) - 1) | 1, 0) * 64


def same(actual: Any, expected: Any, count: int) -> bool:
    """Whether ``count`` words of eight bytes are equal."""
    length, changed = stream_length(count), np.uint64(0)
    for start in range(0, length, CHUNK):
        for i in range(start, min(start + CHUNK, length)):
            for stream in range(STREAMS):
                at = i + stream * length
                changed |= load_words(actual, at)[0] ^ load_words(expected, at)[0]
        if changed:
            return False
    for i in range(length * STREAMS, count):
        changed |= load_words(actual, i)[0] ^ load_words(expected, i)[0]
    return not changed


def screen_value(actual: Any, expected: Any, i: int, limits: Limits, careful: bool) -> Any:
    """Whether a value clearly matches, its size, and 1 for NaN. NaN and infinity need care."""
    rtol, atol = screen_type(limits.screen_rtol), screen_atol(limits, i)
    a, a2, e, e2 = read(actual, expected, i, limits, screen_type)
    size = least_modulus(e, e2)
    if not careful:
        return overshoot(a - e, a2 - e2, size, rtol) <= atol, size, screen_type(0)
    nans_match = limits.equal_nan & (KIND == REAL) & both_nan(a, e)
    nan = where(nans_match, screen_type(1), screen_type(0))
    return clearly_close(a, a2, e, e2, rtol, atol) | nans_match, finite(size), nan


def screen_chunk(
    actual: Any, expected: Any, start: int, length: int, limits: Limits, careful: bool
) -> Any:
    """Screen a chunk of each stream. Returns a count of doubts, and the sums of `Screening`."""
    doubts = peak = squares = nans = screen_type(0)
    for i in range(start, min(start + CHUNK, length)):
        # Written out, since LLVM vectorizes only the innermost loop.
        clear0, size0, nan0 = screen_value(actual, expected, i, limits, careful)
        clear1, size1, nan1 = screen_value(actual, expected, i + length, limits, careful)
        clear2, size2, nan2 = screen_value(actual, expected, i + 2 * length, limits, careful)
        clear3, size3, nan3 = screen_value(actual, expected, i + 3 * length, limits, careful)
        clear = clear0 & clear1 & clear2 & clear3
        doubts = add(doubts, where(clear, screen_type(0), screen_type(1)))
        peak = larger(peak, larger(larger(size0, size1), larger(size2, size3)))
        squares = add(squares, add_square(add_square(size0 * size0, size1), size2) + size3 * size3)
        if careful:
            nans = add(nans, nan0 + nan1 + nan2 + nan3)
    return doubts, peak, squares, nans


def screen(actual: Any, expected: Any, count: int, given: Any, sums: Any) -> bool:
    """Whether all values clearly match. If so, it writes `Screening`'s three sums."""
    limits = loaded(given)
    length = stream_length(count)
    peak = squares = nans = 0.0
    for i in range(length * STREAMS, count):
        clear, size, nan = screen_value(actual, expected, i, limits, CAREFUL)
        if not clear:
            return False
        peak, squares, nans = max(peak, size), squares + size * size, nans + nan
    careful = False
    for start in range(0, length, CHUNK):
        if not careful:
            found = screen_chunk(actual, expected, start, length, limits, HASTY)
            careful = found[0] > 0
        if careful:
            found = screen_chunk(actual, expected, start, length, limits, CAREFUL)
        doubts, top, more_squares, more_nans = found
        if doubts:
            return False
        peak, squares, nans = max(peak, top), squares + more_squares, nans + more_nans
    sums[0], sums[1], sums[2] = peak, squares, nans
    return True


FUNCTIONS: list[Any] = [
    read,
    extra_atol,
    screen_atol,
    add_square,
    stream_length,
    same,
    screen_value,
    screen_chunk,
    screen,
]
