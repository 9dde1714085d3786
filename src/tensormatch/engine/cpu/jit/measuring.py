"""The loop that Numba compiles for statistics: `measure`, which goes through a block in chunks.

Most chunks need only a `glance`, in float32 if that holds the values. One that may hold NaN, a
value at the very edge of its limit or a new record gets a `survey`, which is exact.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensormatch.engine import rules
from tensormatch.engine.cpu.jit.kernels import (
    CAREFUL,
    CHUNK,
    HASTY,
    add_square,
    extra_atol,
    read,
    screen_atol,
)
from tensormatch.engine.plan import MARGIN, UNDERFLOW32, Limits
from tensormatch.engine.statistics import EXACT_SUMS

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.rules import (
        BITWISE,
        INF,
        ROUNDED,
        finite,
        in_units,
        judge,
        magnitudes,
        moduli,
        modulus,
        overshoot,
        relative,
        settle,
        uncast,
        where,
    )

    load_words = lane_type = loaded = add = larger = rules.where
    ROUGH = EXTRA = BITWISE

# The ways to measure a chunk. Each does more, and suits more chunks, than the one before.
MATCHING, FINITE, ANY = np.arange(3)
# What `find` can look for: a given error, a mismatch with that error, or one of NaN or infinity.
ERROR, MISMATCH, NONFINITE = np.arange(3)

LEAST_SQUARABLE = 2.0**-56
"""Beside a value this large, a chunk's subnormal squares in float32 lose no digit that counts."""
PATIENCE = 8
"""After two glances in a row have been in vain, this many chunks go straight to a survey."""


class Survey(NamedTuple):
    """The counts, sums and maxima of one chunk. See `Statistics`."""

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


class Records(NamedTuple):
    """The maxima of the chunks so far."""

    max_rel: float
    max_excess: float
    largest: float
    worst: float


def judge_at(actual: Any, expected: Any, i: int, limits: Limits, numbers: Any) -> Any:
    """The exact verdict on a finite value, and its excess."""
    same_bits, atol = True, limits.atol
    if BITWISE:
        x, x2 = load_words(actual, i)
        y, y2 = load_words(expected, i)
        same_bits = (x == y) & (x2 == y2)
    if EXTRA:
        atol += extra_atol(limits, i)
    a, a2, e, e2 = numbers
    return judge(a, a2, e, e2, same_bits, limits.rtol, atol, limits.max_ulp)


def judge_roughly(error: Any, size: Any, i: int, limits: Limits) -> Any:
    """Whether a value clearly matches, whether it clearly does not, and its excess or less."""
    close = overshoot(error, error, size, lane_type(limits.screen_rtol)) <= screen_atol(limits, i)
    rtol, atol = lane_type(limits.rtol / MARGIN), lane_type(limits.atol / MARGIN + UNDERFLOW32)
    if EXTRA:
        atol += lane_type(extra_atol(limits, i)) * lane_type(1 / MARGIN)
    excess = overshoot(error, error, size, rtol) - atol
    return close | (error == 0), excess > 0, excess


def is_squarable(top: Any) -> bool:
    return bool(top == 0 or top > LEAST_SQUARABLE)


def glance(
    actual: Any, expected: Any, chunk: Any, limits: Limits, flags: Any, records: Any, way: Any
) -> Any:
    """The `Survey` of a chunk of finite values, whether it can be trusted, and whether some miss.

    Callers pass a constant ``way``, so that each gets only the code it needs. Only a `CAREFUL`
    one counts and flags mismatches. No relative error is computed, which spares a division.
    """
    # Counts are floats: they then share the vector lanes of the values that they count.
    none, one = lane_type(0), lane_type(1)
    errors = actuals = expecteds = largest = peak = top_actual = inexact = beaten = none
    unclear = mismatched = max_excess = uncasts = none
    worst = -one
    record = lane_type(records.max_rel / (MARGIN if ROUGH else 1 - 2.0**-51))
    for i in range(chunk[0], chunk[1]):
        a, a2, e, e2 = numbers = read(actual, expected, i, limits, lane_type)
        error, size_a, size_e = moduli(a, a2, e, e2)
        if ROUGH:
            close, wrong, excess = judge_roughly(error, size_e, i, limits)
            # The gap between two floats is exact if it is at most half of one of them.
            inexact = larger(inexact, where(error + error > size_e, error, none))
            top_actual = larger(top_actual, size_a)
        else:
            close, excess = judge_at(actual, expected, i, limits, numbers)
            wrong = not close
        errors = add_square(errors, in_units(error, limits.unit))
        actuals = add_square(actuals, in_units(size_a, limits.unit))
        expecteds = add_square(expecteds, in_units(size_e, limits.unit))
        largest, peak = larger(largest, error), larger(peak, size_e)
        beaten = larger(beaten, where(size_e > 0, error - record * size_e, none))
        unclear = add(unclear, where(close, none, one))
        if ROUNDED:
            cast = uncast(np.float64(a), np.float64(a2), np.float64(e), np.float64(e2))
            uncasts = add(uncasts, where(cast, one, none))
        if way == CAREFUL:
            flags[i] = wrong
            mismatched = add(mismatched, where(wrong, one, none))
            worst = larger(worst, where(wrong, error, -one))
            max_excess = larger(max_excess, where(wrong, excess, none))

    trusted = errors + actuals + expecteds < INF and beaten <= 0
    if ROUGH:
        trusted &= record < INF and max_excess <= records.max_excess
        trusted &= is_squarable(largest) and is_squarable(peak) and is_squarable(top_actual)
        trusted &= not (0 < inexact == largest >= lane_type(records.largest))
        trusted &= not (inexact >= worst >= max(lane_type(records.worst), none))
    wide = np.float64
    found = Survey(
        mismatched=wide(mismatched),
        nonfinite=0.0,
        nans=0.0,
        uncasts=wide(uncasts),
        error_squares=wide(errors),
        actual_squares=wide(actuals),
        expected_squares=wide(expecteds),
        peak=wide(peak),
        max_rel=0.0,
        max_excess=wide(max_excess),
        largest=wide(largest),
        worst=wide(worst),
    )
    return found, trusted, unclear > mismatched


def examine(actual: Any, expected: Any, i: int, limits: Limits) -> Any:
    """Everything about one value, exactly."""
    a, a2, e, e2 = read(actual, expected, i, limits, np.float64)
    top = finite(modulus(e, e2))
    a, a2, e, e2, agree, nan = settle(a, a2, e, e2, limits.equal_nan)
    close, excess = judge_at(actual, expected, i, limits, (a, a2, e, e2))
    cast = uncast(a, a2, e, e2) if ROUNDED else False
    return magnitudes(a, a2, e, e2), top, agree, nan, close, excess, cast


def survey(actual: Any, expected: Any, chunk: Any, limits: Limits, flags: Any) -> Survey:
    errors = actuals = expecteds = largest = max_rel = peak = uncasts = 0.0
    mismatched = nonfinite = nans = max_excess = 0.0
    worst = -1.0
    for i in range(chunk[0], chunk[1]):
        sizes, top, agree, nan, close, excess, cast = examine(actual, expected, i, limits)
        error, size_a, size_e = sizes
        errors = add_square(errors, in_units(error, limits.unit))
        actuals = add_square(actuals, in_units(size_a, limits.unit))
        expecteds = add_square(expecteds, in_units(size_e, limits.unit))
        largest, peak = larger(largest, error), larger(peak, top)
        max_rel = larger(max_rel, relative(error, size_e))
        # In floats, since LLVM unpacks booleans from the lanes to combine them.
        bad, astray = where(close, 0.0, 1.0), where(agree, 0.0, 1.0)
        missed, bad = bad > astray, larger(bad, astray)
        flags[i] = bad > 0
        mismatched, nonfinite = add(mismatched, bad), add(nonfinite, astray)
        nans = add(nans, where(nan, 1.0 - bad, 0.0))
        worst = larger(worst, where(missed, error, -1.0))
        max_excess = larger(max_excess, where(missed, excess, 0.0))
        if ROUNDED:
            uncasts = add(uncasts, where(cast, 1.0, 0.0))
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
    )


def measure_chunk(
    actual: Any, expected: Any, chunk: Any, limits: Limits, flags: Any, records: Any, way: Any
) -> Any:
    """Measure a chunk in the ``way`` that suited the last, and again if that was not enough.

    Returns its survey, and whether a glance was enough.
    """
    if way == MATCHING:
        found, trusted, more = glance(actual, expected, chunk, limits, flags, records, HASTY)
        if trusted and not more:
            return found, True
        way = FINITE if trusted else ANY
    if way == FINITE:
        found, trusted, more = glance(actual, expected, chunk, limits, flags, records, CAREFUL)
        if trusted and not more:
            return found, True
    return survey(actual, expected, chunk, limits, flags), False


def find(
    actual: Any, expected: Any, start: int, count: int, limits: Limits, error: float, wanted: Any
) -> int:
    """The index of the first ``wanted`` value from ``start``, or -1 if ``start`` is -1.

    It keeps within the block even if another thread has since overwritten that value.
    """
    while 0 <= start < count - 1:
        (gap, _, _), _, agree, _, close, _, _ = examine(actual, expected, start, limits)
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
    exact = ROUGH and (count <= EXACT_SUMS or limits.gain != 1 or limits.bias != 0)
    way, surveys = ANY, 0
    for start in range(0, count, CHUNK):
        chunk = start, min(start + CHUNK, count)
        records = Records(max_rel, max_excess, largest, worst)
        found, glanced = measure_chunk(actual, expected, chunk, limits, flags, records, way)
        surveys = 0 if glanced else surveys + 1
        way = FINITE if found.mismatched else MATCHING
        if exact or (surveys > 2 and surveys % PATIENCE != 0):
            way = ANY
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
    judge_at,
    judge_roughly,
    is_squarable,
    glance,
    examine,
    survey,
    measure_chunk,
    find,
    measure,
]
