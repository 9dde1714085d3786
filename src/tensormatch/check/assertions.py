"""The functions that users call. `docs/reference.md` describes their options."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from tensormatch.check.options import Keywords, Options, parse, parse_exact
from tensormatch.check.subjects import Subject, subject_of
from tensormatch.check.weakness import Weak, warn_of, weak_in
from tensormatch.core.errors import Error
from tensormatch.report.mismatch import MismatchError

if TYPE_CHECKING:
    from tensormatch.report.model import Report

__tracebackhide__ = True  # pytest leaves this module's frames out of its tracebacks.

watchers: list[Callable[["Report", Any, Any, Options], None]] = []
"""Each is shown a failure while its operands are at hand: how the pytest plugin saves them."""


def compare(actual: Any, expected: Any, **options: Unpack[Keywords]) -> "Report":
    """Compare two tensors or containers of them. Raises `Error` only if that is not possible."""
    report = full_report(actual, expected, parse(options))
    if (weak := weak_in(report)) and report.ok:
        warn_of(weak)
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
    """The verdict by the least work."""
    subject = subject_of(actual, expected, options)
    return _passes(subject) if warn else subject.passes(None)


def full_report(actual: Any, expected: Any, options: Options) -> "Report":
    return subject_of(actual, expected, options).report()


def failure(actual: Any, expected: Any, options: Options) -> "Report | None":
    """The report if the operands differ. A pass costs no more than `matches`."""
    subject = subject_of(actual, expected, options)
    return None if _passes(subject) else _watched(_failing(subject), actual, expected, options)


def _assert_match(actual: Any, expected: Any, options: Options) -> None:
    subject = subject_of(actual, expected, options)
    if _passes(subject):
        return
    if not watchers and (copied := subject.copied()):
        raise MismatchError(partial(_failing, copied))
    raise MismatchError(_watched(_failing(subject), actual, expected, options))


def _assert_mismatch(actual: Any, expected: Any, options: Options) -> None:
    subject = subject_of(actual, expected, options)
    if subject.passes(None):
        report = subject.report()
        report.notes.append("a difference was expected")
        raise MismatchError(report)


def _passes(subject: Subject) -> bool:
    weak: Weak = []
    passed = subject.passes(weak)
    if passed and weak:
        warn_of(weak)
    return passed


def _failing(subject: Subject) -> "Report":
    report = subject.report()
    if report.ok:
        raise Error("the values changed while they were being compared")
    return report


def _watched(report: "Report", actual: Any, expected: Any, options: Options) -> "Report":
    for watcher in watchers:
        watcher(report, actual, expected, options)
    return report
