"""The functions that users call. `docs/reference.md` describes their options."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Unpack

from tensormatch.check.comparison import Comparison, Weak
from tensormatch.check.options import Keywords, Options, parse, parse_exact
from tensormatch.check.reporting import Progress, measure
from tensormatch.core.errors import Error, WeakCheckWarning
from tensormatch.report.mismatch import MismatchError
from tensormatch.report.model import Report

__tracebackhide__ = True  # pytest leaves this module's frames out of its tracebacks.

watchers: list[Callable[[Report, Comparison], None]] = []
"""Called with each failed assertion while its operands are intact, so that pytest can save them."""


def compare(actual: Any, expected: Any, **options: Unpack[Keywords]) -> Report:
    """Compare two tensors or containers of them. Raises `Error` only if that is not possible."""
    report = full_report(actual, expected, parse(options))
    weak = [(entry.path, entry.weak) for entry in report.entries if entry.weak]
    if weak and report.ok:
        _warn_of(weak)
    return report


def assert_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Raise `MismatchError` unless ``|actual - expected| <= atol + rtol * |expected|``."""
    _assert_match(actual, expected, parse(options))


def assert_equal(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Raise `MismatchError` unless all values are equal. -0 equals 0, and NaN equals NaN."""
    _assert_match(actual, expected, parse_exact(options))


def assert_not_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Raise `MismatchError` if `assert_close` would pass."""
    _assert_mismatch(actual, expected, parse(options))


def assert_not_equal(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Raise `MismatchError` if `assert_equal` would pass."""
    _assert_mismatch(actual, expected, parse_exact(options))


def all_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
    """Whether `assert_close` would pass. Stops at the first mismatch."""
    return matches(actual, expected, parse(options))


def all_equal(actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
    """Whether `assert_equal` would pass. Stops at the first mismatch."""
    return matches(actual, expected, parse_exact(options))


def matches(actual: Any, expected: Any, options: Options, warn: bool = True) -> bool:
    """Whether the operands match, by the least work. ``warn`` asks to be warned of a weak pass."""
    comparison = Comparison(actual, expected, options)
    return _passes(comparison) if warn else comparison.verdict().passed


def full_report(
    actual: Any, expected: Any, options: Options, progress: Progress | None = None
) -> Report:
    """The report with statistics and explanations: what `compare` and the command give."""
    return measure(Comparison(actual, expected, options), progress).explained()


def failure(actual: Any, expected: Any, options: Options) -> Report | None:
    """The report if the operands differ, which `watchers` see too. A pass costs only a verdict."""
    comparison = Comparison(actual, expected, options)
    if _passes(comparison):
        return None
    report = measure(comparison).explained()
    if report.ok:
        raise Error("the values changed while they were being compared")
    for watcher in watchers:
        watcher(report, comparison)
    return report


def _assert_match(actual: Any, expected: Any, options: Options) -> None:
    if (report := failure(actual, expected, options)) is not None:
        raise MismatchError(report)


def _assert_mismatch(actual: Any, expected: Any, options: Options) -> None:
    comparison = Comparison(actual, expected, options)
    if comparison.verdict().passed:
        report = measure(comparison).explained()
        report.notes.append("a difference was expected")
        raise MismatchError(report)


def _passes(comparison: Comparison) -> bool:
    passed, weak = comparison.verdict()
    if weak:
        _warn_of(weak)
    return passed


def _warn_of(weak: Weak) -> None:
    """Give one warning for all the weak checks, at the line that called this package."""
    from tensormatch.report import text  # Most passes never need the renderer.

    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensormatch."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text.weakness(weak), WeakCheckWarning, stacklevel=level)
