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
        ROUNDED,
        clearly_close,
        finite_modulus,
        judge,
        measure,
        uncast,
        where,
    )

    load_actual = load_expected = load_words = screen_type = add = larger = rules.where

CHUNK = 2048
"""Values between branches. A chunk stays in the first-level cache for its later passes."""


def read(actual: Any, expected: Any, i: int, gain: Any, bias: Any, real: Any) -> Any:
    a, a2 = load_actual(actual, i)
    e, e2 = load_expected(expected, i)
    return real(a) * real(gain) + real(bias), real(a2) * real(gain), real(e), real(e2)


def screen_chunk(actual: Any, expected: Any, start: int, stop: int, limits: Any) -> Any:
    rtol, atol = screen_type(limits[0]), screen_type(limits[1])
    clear, peak = True, screen_type(0)
    for i in range(start, stop):
        a, a2, e, e2 = read(actual, expected, i, limits[2], limits[3], screen_type)
        clear &= clearly_close(a, a2, e, e2, rtol, atol)
        peak = larger(peak, finite_modulus(e, e2))
    return clear, peak


def screen(actual: Any, expected: Any, count: int, limits: Any) -> float:
    peak = 0.0
    for start in range(0, count, CHUNK):
        clear, top = screen_chunk(actual, expected, start, min(start + CHUNK, count), limits)
        if not clear:
            return UNCLEAR
        peak = max(peak, top)
    return peak


def measure_chunk(actual: Any, expected: Any, start: int, stop: int, limits: Any) -> Any:
    unit = limits[8]
    errors = actuals = expecteds = largest = max_rel = 0.0
    uncasts = 0
    for i in range(start, stop):
        a, a2, e, e2 = read(actual, expected, i, limits[2], limits[3], np.float64)
        error, relative, size_a, size_e = measure(a, a2, e, e2)
        errors = add(errors, (error * unit) * (error * unit))
        actuals = add(actuals, (size_a * unit) * (size_a * unit))
        expecteds = add(expecteds, (size_e * unit) * (size_e * unit))
        largest = larger(largest, error)
        max_rel = larger(max_rel, relative)
        if ROUNDED:
            uncasts += uncast(a, a2, e, e2)
    return errors, actuals, expecteds, largest, max_rel, uncasts


def judge_at(actual: Any, expected: Any, i: int, limits: Any) -> Any:
    a, a2, e, e2 = read(actual, expected, i, limits[2], limits[3], np.float64)
    same = True
    if BITWISE:
        x, x2 = load_words(actual, i)
        y, y2 = load_words(expected, i)
        same = (x == y) & (x2 == y2)
    return judge(a, a2, e, e2, same, limits[4], limits[5], limits[6], limits[7])


def judge_chunk(actual: Any, expected: Any, start: int, stop: int, limits: Any, flags: Any) -> Any:
    mismatched = agreed = nans = 0
    worst, max_excess = -1.0, 0.0
    for i in range(start, stop):
        agree, close, nan, error, excess = judge_at(actual, expected, i, limits)
        bad = not (agree & close)
        flags[np.uintp(i)] = bad
        mismatched += bad
        agreed += agree
        nans += nan & agree & close
        worst = larger(worst, where(bad & agree, error, -1.0))
        max_excess = larger(max_excess, where(bad & agree, excess, 0.0))
    return mismatched, stop - start - agreed, nans, worst, max_excess


def find(actual: Any, expected: Any, start: int, limits: Any, error: float, wanted: int) -> int:
    """From ``start``, the first value with this error (0), such a mismatch (1), or NaN (2)."""
    while start >= 0:
        agree, close, _, found, _ = judge_at(actual, expected, start, limits)
        if (found == error, found == error and agree and not close, not agree)[wanted]:
            break
        start += 1
    return start


def tally(actual: Any, expected: Any, flags: Any, limits: Any) -> Any:
    mismatched = nonfinite = nans = uncasts = 0
    errors = actuals = expecteds = peak = max_rel = max_excess = 0.0
    largest = worst = -1.0
    largest_from = worst_from = nonfinite_from = -1
    for start in range(0, len(flags), CHUNK):
        stop = min(start + CHUNK, len(flags))
        measured = measure_chunk(actual, expected, start, stop, limits)
        errors += measured[0]
        actuals += measured[1]
        expecteds += measured[2]
        if measured[3] > largest:
            largest, largest_from = measured[3], start
        max_rel = max(max_rel, measured[4])
        uncasts += measured[5]
        clear, top = screen_chunk(actual, expected, start, stop, limits)
        peak = max(peak, top)
        if BITWISE or not clear:
            judged = judge_chunk(actual, expected, start, stop, limits, flags)
            if judged[1] and not nonfinite:
                nonfinite_from = start
            mismatched += judged[0]
            nonfinite += judged[1]
            nans += judged[2]
            if judged[3] > worst:
                worst, worst_from = judged[3], start
            max_excess = max(max_excess, judged[4])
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
            [read, screen_chunk, screen, measure_chunk, judge_at, judge_chunk, find, tally],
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
