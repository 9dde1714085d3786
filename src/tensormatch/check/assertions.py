"""The functions that users call. `docs/reference.md` describes their options."""

import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from tensormatch.backends import view_of
from tensormatch.check.case import Case
from tensormatch.check.options import Keywords, Options, parse, parse_exact
from tensormatch.check.quick import arrays_match, floats_match
from tensormatch.core.errors import Error, WeakCheckWarning

if TYPE_CHECKING:
    from tensormatch.check.comparison import Comparison
    from tensormatch.report.model import Report

__tracebackhide__ = True  # pytest leaves this module's frames out of its tracebacks.

watchers: list[Callable[["Report", Any, Any, Options], None]] = []
"""Each is shown a failure while its operands are at hand: how the pytest plugin saves them."""


def compare(actual: Any, expected: Any, **options: Unpack[Keywords]) -> "Report":
    """Compare two tensors or containers of them. Raises `Error` only if that is not possible."""
    return _warned(full_report(actual, expected, parse(options)))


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
    """The verdict by the least work."""
    return bool(_verdict(actual, expected, options, warn))


def _verdict(
    actual: Any, expected: Any, options: Options, warn: bool, reporting: bool = False
) -> "bool | Report":
    """A report if that is the quickest way, given that a failure needs one when ``reporting``."""
    plain = options.plain
    if plain and type(actual) is type(expected) is float:
        if floats_match(actual, expected, options):
            return True
    elif plain and (a := view_of(actual)) and (e := view_of(expected)):
        if quick := arrays_match(a, e, options):
            return True
        if quick is None and reporting:
            return _warned(full_report(a, e, options), warn)
        case = Case(a, e, options)
        peak = case.passes()
        if peak is not None and warn and (reason := case.weakness(peak)):
            _warn([("", reason)])
        return peak is not None
    weak: list[tuple[str, str]] = []
    comparison = _comparison(actual, expected, options)
    if comparison.collective:  # An early exit on one rank would leave the others waiting.
        from tensormatch.check.reporting import report_of

        return _warned(report_of(comparison), warn)
    if options.executor is None:
        passed = comparison.passes(weak if warn else None)
    else:
        from tensormatch.check.reporting import passes_on_workers

        passed = passes_on_workers(comparison, weak)
    if passed and warn:
        _warn(weak)
    return passed


def full_report(actual: Any, expected: Any, options: Options) -> "Report":
    from tensormatch.check.reporting import report_of

    return report_of(_comparison(actual, expected, options))


def failure(actual: Any, expected: Any, options: Options) -> "Report | None":
    """The report if the operands differ. A pass costs no more than `matches`."""
    if verdict := _verdict(actual, expected, options, warn=True, reporting=True):
        return None
    report = full_report(actual, expected, options) if isinstance(verdict, bool) else verdict
    if report.ok:
        raise Error("the values changed while they were being compared")
    for watcher in watchers:
        watcher(report, actual, expected, options)
    return report


def _assert_match(actual: Any, expected: Any, options: Options) -> None:
    if (report := failure(actual, expected, options)) is not None:
        from tensormatch.report.model import MismatchError

        raise MismatchError(report)


def _assert_mismatch(actual: Any, expected: Any, options: Options) -> None:
    if verdict := _verdict(actual, expected, options, warn=False):
        from tensormatch.report.model import MismatchError

        report = full_report(actual, expected, options) if isinstance(verdict, bool) else verdict
        report.notes.append("a difference was expected")
        raise MismatchError(report)


def _comparison(actual: Any, expected: Any, options: Options) -> "Comparison":
    from tensormatch.check.comparison import Comparison

    return Comparison(actual, expected, options)


def _warned(report: "Report", warn: bool = True) -> "Report":
    if warn and report.ok:
        _warn([(entry.path, entry.weak) for entry in report.entries if entry.weak])
    return report


def _warn(reasons: list[tuple[str, str]]) -> None:
    if reasons:
        from tensormatch.report.text import weakness

        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensormatch."):
            level, frame = level + 1, frame.f_back
        warnings.warn(weakness(reasons), WeakCheckWarning, stacklevel=level)
