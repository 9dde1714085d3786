"""The rules compiled by Numba: one vectorised loop for each pair of types, cached on disk."""

import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
from numba import types

from tensormatch.engine import numba_intrinsics, plan, rules
from tensormatch.engine.numba_intrinsics import PRIMITIVES, loader, word_loader
from tensormatch.engine.numpy_loop import UNCLEAR
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.porting import port
from tensormatch.engine.tally import Sums

if TYPE_CHECKING:  # `port` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.rules import (
        BITWISE,
        COMPLEX,
        INF,
        KIND,
        REAL,
        ROUNDED,
        both_nan,
        clearly_close,
        finite,
        in_units,
        judge,
        least_modulus,
        measure,
        modulus,
        relative,
        settle,
        uncast,
        where,
    )

    load_actual = load_expected = load_words = screen_type = add = multiply_add = larger = (
        rules.where
    )

CHUNK = 2048
"""Values between branches. A chunk stays in the first-level cache for its later passes."""


def read(actual: Any, expected: Any, i: int, gain: Any, bias: Any, real: Any) -> Any:
    a, a2 = load_actual(actual, i)
    e, e2 = load_expected(expected, i)
    return multiply_add(real(a), real(gain), real(bias)), real(a2) * real(gain), real(e), real(e2)


def add_square(total: float, value: float) -> float:
    return multiply_add(value, value, total)


def screen_chunk(actual: Any, expected: Any, chunk: Any, limits: Any, nans_match: bool) -> Any:
    """Whether all values clearly match, their peak, and whether all are surely finite."""
    rtol, atol = screen_type(limits[0]), screen_type(limits[1])
    unclear = peak = gaps = screen_type(0)
    for i in range(chunk[0], chunk[1]):
        a, a2, e, e2 = read(actual, expected, i, limits[2], limits[3], screen_type)
        clear = clearly_close(a, a2, e, e2, rtol, atol) | (nans_match & both_nan(a, e))
        unclear = add(unclear, where(clear, screen_type(0), screen_type(1)))
        peak = larger(peak, finite(least_modulus(e, e2)))
        gaps = add(gaps, a - e + (a2 - e2) if KIND == COMPLEX else a - e)
    return unclear == 0, peak, abs(gaps) < INF


def screen(actual: Any, expected: Any, count: int, limits: Any) -> float:
    peak = 0.0
    for start in range(0, count, CHUNK):
        chunk = start, min(start + CHUNK, count)
        clear, top, _ = screen_chunk(actual, expected, chunk, limits, False)
        if not clear and limits[7] and KIND == REAL:
            clear, top, _ = screen_chunk(actual, expected, chunk, limits, True)
        if not clear:
            return UNCLEAR
        peak = max(peak, top)
    return peak


def examine(actual: Any, expected: Any, i: int, limits: Any, careful: bool) -> Any:
    """Everything about one value. Unless ``careful``, it must be finite on both sides."""
    a, a2, e, e2 = read(actual, expected, i, limits[2], limits[3], np.float64)
    top = modulus(e, e2)
    agree, nan, same = True, False, True
    if careful:
        a, a2, e, e2, agree, nan = settle(a, a2, e, e2, limits[7])
    if BITWISE:
        x, x2 = load_words(actual, i)
        y, y2 = load_words(expected, i)
        same = (x == y) & (x2 == y2)
    close, excess = judge(a, a2, e, e2, same, limits[4], limits[5], limits[6])
    inexact = uncast(a, a2, e, e2) if ROUNDED else False
    return measure(a, a2, e, e2), finite(top), agree, nan, close, excess, inexact


def survey(
    actual: Any, expected: Any, chunk: Any, limits: Any, flags: Any, judging: bool, careful: bool
) -> Any:
    """Sums over a chunk. Callers pass constants, so each call compiles to only what it needs."""
    # Counts are floats: they then share the vector lanes of the values that they count.
    errors = actuals = expecteds = largest = max_rel = peak = uncasts = 0.0
    mismatched = nonfinite = nans = max_excess = 0.0
    worst = -1.0
    for i in range(chunk[0], chunk[1]):
        sizes, top, agree, nan, close, excess, inexact = examine(
            actual, expected, i, limits, careful
        )
        errors = add_square(errors, in_units(sizes[0], limits[8]))
        actuals = add_square(actuals, in_units(sizes[1], limits[8]))
        expecteds = add_square(expecteds, in_units(sizes[2], limits[8]))
        largest = larger(largest, sizes[0])
        max_rel = larger(max_rel, relative(sizes[0], sizes[2]))
        if KIND == COMPLEX:
            peak = larger(peak, top)
        if ROUNDED:
            uncasts = add(uncasts, where(inexact, 1.0, 0.0))
        if judging:
            flags[np.uintp(i)] = not (agree & close)
            mismatched = add(mismatched, where(agree & close, 0.0, 1.0))
            worst = larger(worst, where(close | (not agree), -1.0, sizes[0]))
            max_excess = larger(max_excess, where(agree, excess, 0.0))
        if careful:
            nonfinite = add(nonfinite, where(agree, 0.0, 1.0))
            nans = add(nans, where(nan & agree & close, 1.0, 0.0))
    counts = mismatched, nonfinite, nans, uncasts
    return counts, (errors, actuals, expecteds), (peak, max_rel, max_excess), largest, worst


def find(actual: Any, expected: Any, start: int, limits: Any, error: float, wanted: int) -> int:
    """From ``start``, the first value with this error (0), such a mismatch (1), or NaN (2)."""
    while start >= 0:
        sizes, _, agree, _, close, _, _ = examine(actual, expected, start, limits, True)
        if (sizes[0] == error, sizes[0] == error and agree and not close, not agree)[wanted]:
            break
        start += 1
    return start


def tally(actual: Any, expected: Any, flags: Any, limits: Any) -> Any:
    mismatched = nonfinite = nans = uncasts = 0
    errors = actuals = expecteds = peak = max_rel = max_excess = 0.0
    largest = worst = -1.0
    largest_from = worst_from = nonfinite_from = -1
    for start in range(0, len(flags), CHUNK):
        chunk = start, min(start + CHUNK, len(flags))
        clear, top, plain = screen_chunk(actual, expected, chunk, limits, False)
        if not plain:
            found = survey(actual, expected, chunk, limits, flags, True, True)
        elif BITWISE or not clear:
            found = survey(actual, expected, chunk, limits, flags, True, False)
        else:
            found = survey(actual, expected, chunk, limits, flags, False, False)
        counts, squares, maxima, chunk_largest, chunk_worst = found
        if chunk_largest > largest:
            largest, largest_from = chunk_largest, start
        if chunk_worst > worst:
            worst, worst_from = chunk_worst, start
        if counts[1] and not nonfinite:
            nonfinite_from = start
        mismatched += int(counts[0])
        nonfinite += int(counts[1])
        nans += int(counts[2])
        uncasts += int(counts[3])
        errors += squares[0]
        actuals += squares[1]
        expecteds += squares[2]
        peak = max(peak, top, maxima[0])
        max_rel = max(max_rel, maxima[1])
        max_excess = max(max_excess, maxima[2])
    return (
        (mismatched, nonfinite, nans, uncasts, errors, actuals, expecteds, peak, max_rel),
        (max_excess, largest, find(actual, expected, largest_from, limits, largest, 0)),
        (worst, find(actual, expected, worst_from, limits, worst, 1)),
        find(actual, expected, nonfinite_from, limits, 0.0, 2),
    )


_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_LIMITS = types.Tuple([types.float64] * 6 + [types.int64, types.boolean, types.float64])
# Numba notices changes only to the file of the function that it caches.
_SOURCES = [Path(str(module.__file__)) for module in (rules, plan, numba_intrinsics)]
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class NumbaLoop:
    """`NumpyLoop`'s twin. Each method is compiled, or read from the cache, on first use."""

    block = 1 << 21

    def __init__(self, traits: Traits) -> None:
        self._variant = "_".join(map(str, (*traits, _VERSION)))
        names = {
            "load_actual": loader(traits.actual, traits.kind),
            "load_expected": loader(traits.expected, traits.kind),
            "load_words": word_loader(traits.actual),
            "screen_type": np.float32 if traits.narrow else np.float64,
        }
        self._scope = port(
            traits.constants() | PRIMITIVES | names,
            self._inlined,
            [read, add_square, screen_chunk, screen, examine, survey, find, tally],
        )

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float:
        return self._screen(actual.view(np.uint8), expected.view(np.uint8), actual.size, limits[:])

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums:
        found = self._tally(actual.view(np.uint8), expected.view(np.uint8), flags, limits[:])
        return Sums(*found[0], *found[1], *found[2], found[3])  # type: ignore[call-arg]

    def prepare(self, method: str) -> None:
        getattr(self, f"_{method}")

    @cached_property
    def _screen(self) -> Callable[..., Any]:
        return self._compiled("screen", types.intp)

    @cached_property
    def _tally(self) -> Callable[..., Any]:
        return self._compiled("tally", types.boolean[::1])

    def _inlined(self, function: FunctionType) -> Any:
        function.__qualname__ = f"{function.__name__}_{self._variant}"  # Names the cache's file.
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
        return numba.njit(function, error_model="numpy", _nrt=False, **options)

    def _compiled(self, name: str, third: Any) -> Callable[..., Any]:
        function = self._scope[name].py_func
        signature = (_BYTES, _BYTES, third, _LIMITS)
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError, EOFError, UnpicklingError):  # No usable cache folder.
            return numba.njit(signature, **options)(function)
