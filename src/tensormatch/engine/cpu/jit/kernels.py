"""The loops that Numba compiles. Each of `same`, `screen` and `measure` becomes a C function.

They take the addresses of flat, contiguous blocks, and of structs for their limits and results.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensormatch.engine import rules
from tensormatch.engine.plan import Limits

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.rules import (
        BITWISE,
        INF,
        KIND,
        MAX,
        REAL,
        ROUNDED,
        both_nan,
        clearly_close,
        finite,
        in_units,
        judge,
        least_modulus,
        magnitudes,
        modulus,
        overshoot,
        relative,
        relative_excess,
        settle,
        uncast,
        where,
    )

    load_actual = load_expected = load_words = screen_type = rules.where
    loaded = add = multiply_add = larger = rules.where

CHUNK = 2048
"""Values between branches. A chunk stays in the cache in case it is read again."""
STREAMS = 4
"""Parts of a block that are read side by side: a core's prefetcher keeps each of them ahead."""

# The ways to screen a chunk, and to survey one. Each does more, and suits more chunks, than the one
# before. As Python's constants, each would make Numba compile its callee once more.
HASTY, CAREFUL = np.array([False, True])
MATCHING, FINITE, ANY = np.arange(3)
# What `find` can look for: a given error, a mismatch with that error, or one of NaN or infinity.
ERROR, MISMATCH, NONFINITE = np.arange(3)


class Survey(NamedTuple):
    """The counts, sums and maxima of one chunk. See `Statistics` for most of them."""

    mismatched: float
    nonfinite: float
    nans: float
    uncasts: float
    error_squares: float
    actual_squares: float
    expected_squares: float
    peak: float
    max_rel: float
    max_excess: float
    largest: float
    worst: float
    beaten: float
    """Above zero if a relative error that was not computed would have been the largest yet."""


def read(actual: Any, expected: Any, i: int, limits: Limits, real: Any) -> Any:
    gain, bias = limits.gain, limits.bias
    a, a2 = load_actual(actual, i)
    e, e2 = load_expected(expected, i)
    return multiply_add(real(a), real(gain), real(bias)), real(a2) * real(gain), real(e), real(e2)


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
    rtol, atol = screen_type(limits.screen_rtol), screen_type(limits.screen_atol)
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


def examine(actual: Any, expected: Any, i: int, limits: Limits, careful: bool) -> Any:
    """Everything about one value. Unless ``careful``, it must be finite on both sides."""
    a, a2, e, e2 = read(actual, expected, i, limits, np.float64)
    top = modulus(e, e2)
    agree, nan, same_bits = True, False, True
    if careful:
        a, a2, e, e2, agree, nan = settle(a, a2, e, e2, limits.equal_nan)
    if BITWISE:
        x, x2 = load_words(actual, i)
        y, y2 = load_words(expected, i)
        same_bits = (x == y) & (x2 == y2)
    close, excess = judge(a, a2, e, e2, same_bits, limits.rtol, limits.atol, limits.max_ulp)
    inexact = uncast(a, a2, e, e2) if ROUNDED else False
    return magnitudes(a, a2, e, e2), finite(top), agree, nan, close, excess, inexact


def survey(
    actual: Any, expected: Any, chunk: Any, limits: Limits, flags: Any, record: float, way: Any
) -> Any:
    """Sums over a chunk. Callers pass a constant ``way``, so each gets only the code it needs.

    Only `ANY` divides for the relative error. The others tell if it would have beaten ``record``.
    """
    # Counts are floats: they then share the vector lanes of the values that they count.
    errors = actuals = expecteds = largest = max_rel = peak = uncasts = 0.0
    mismatched = nonfinite = nans = max_excess = beaten = 0.0
    worst = -1.0
    start, stop = chunk
    for i in range(start, stop):
        found = examine(actual, expected, i, limits, way == ANY)
        (error, size_a, size_e), top, agree, nan, close, excess, inexact = found
        errors = add_square(errors, in_units(error, limits.unit))
        actuals = add_square(actuals, in_units(size_a, limits.unit))
        expecteds = add_square(expecteds, in_units(size_e, limits.unit))
        largest = larger(largest, error)
        peak = larger(peak, top if way == ANY else size_e)
        bad, astray = where(close, 0.0, 1.0), where(agree, 0.0, 1.0)
        missed = flag = not close
        if way == ANY:  # In floats, since LLVM unpacks booleans from the lanes to combine them.
            missed, bad = bad > astray, larger(bad, astray)
            flag = bad > 0
        mismatched = add(mismatched, bad)
        if ROUNDED:
            uncasts = add(uncasts, where(inexact, 1.0, 0.0))
        if way != MATCHING:
            flags[i] = flag
            worst = larger(worst, where(missed, error, -1.0))
            max_excess = larger(max_excess, where(missed, excess, 0.0))
        if way == ANY:
            max_rel = larger(max_rel, relative(error, size_e))
            nonfinite = add(nonfinite, astray)
            nans = add(nans, where(nan, 1.0 - bad, 0.0))
        else:
            beaten = larger(beaten, relative_excess(error, size_e, record))
    return Survey(
        mismatched,
        nonfinite,
        nans,
        uncasts,
        errors,
        actuals,
        expecteds,
        peak,
        max_rel,
        max_excess,
        largest,
        worst,
        beaten,
    )


def measure_chunk(
    actual: Any, expected: Any, chunk: Any, limits: Limits, flags: Any, record: float, way: Any
) -> Any:
    """Survey a chunk in the ``way`` that suited the last, and again if that was not enough.

    Returns the survey, and the way for the next chunk.
    """
    while way != ANY:
        if way == MATCHING:
            found = survey(actual, expected, chunk, limits, flags, record, MATCHING)
        else:
            found = survey(actual, expected, chunk, limits, flags, record, FINITE)
        if (
            not found.error_squares < INF
            or max(found.largest, found.peak) == MAX
            or found.beaten > 0
        ):
            break
        if way == FINITE or not found.mismatched:
            return found, FINITE if found.mismatched else MATCHING
        way = FINITE
    found = survey(actual, expected, chunk, limits, flags, record, ANY)
    return found, ANY if found.nonfinite + found.nans else FINITE


def find(
    actual: Any, expected: Any, start: int, count: int, limits: Limits, error: float, wanted: Any
) -> int:
    """The index of the first ``wanted`` value from ``start``, or -1 if ``start`` is -1.

    It keeps within the block even if another thread has since overwritten that value.
    """
    while 0 <= start < count - 1:
        (gap, _, _), _, agree, _, close, _, _ = examine(actual, expected, start, limits, CAREFUL)
        if wanted == NONFINITE:
            is_wanted = not agree
        else:
            is_wanted = gap == error and (wanted == ERROR or (agree and not close))
        if is_wanted:
            break
        start += 1
    return start


def measure(actual: Any, expected: Any, count: int, given: Any, flags: Any, sums: Any) -> None:
    """Write the block's `Sums` to ``sums``, and set ``flags`` at the mismatches."""
    limits = loaded(given)
    mismatched = nonfinite = nans = uncasts = 0
    errors = actuals = expecteds = peak = max_rel = max_excess = 0.0
    largest = worst = -1.0
    largest_from = worst_from = nonfinite_from = -1
    way = ANY
    for start in range(0, count, CHUNK):
        chunk = start, min(start + CHUNK, count)
        found, way = measure_chunk(actual, expected, chunk, limits, flags, max_rel, way)
        if found.largest > largest:
            largest, largest_from = found.largest, start
        if found.worst > worst:
            worst, worst_from = found.worst, start
        if found.nonfinite and not nonfinite:
            nonfinite_from = start
        mismatched += int(found.mismatched)
        nonfinite += int(found.nonfinite)
        nans += int(found.nans)
        uncasts += int(found.uncasts)
        errors += found.error_squares
        actuals += found.actual_squares
        expecteds += found.expected_squares
        peak = max(peak, found.peak)
        max_rel = max(max_rel, found.max_rel)
        max_excess = max(max_excess, found.max_excess)
    largest_at = find(actual, expected, largest_from, count, limits, largest, ERROR)
    worst_at = find(actual, expected, worst_from, count, limits, worst, MISMATCH)
    nonfinite_at = find(actual, expected, nonfinite_from, count, limits, 0.0, NONFINITE)
    totals = mismatched, nonfinite, nans, uncasts, errors, actuals, expecteds
    extremes = peak, max_rel, max_excess, largest, largest_at, worst, worst_at, nonfinite_at
    sums[0] = totals + extremes


FUNCTIONS: list[Any] = [
    read,
    add_square,
    stream_length,
    same,
    screen_value,
    screen_chunk,
    screen,
    examine,
    survey,
    measure_chunk,
    find,
    measure,
]
