"""The public assertions and `compare`, and what they share with the command and the plugin."""

import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from tensormatch.check.comparison import Comparison, Weak
from tensormatch.check.options import INEXACT, Keywords, Options, parse, parse_exact
from tensormatch.check.signatures import takes_options
from tensormatch.core.errors import Error, WeakCheckWarning
from tensormatch.report.mismatch import MismatchError

if TYPE_CHECKING:
    from tensormatch.check.reporting import Progress
    from tensormatch.report.model import Report

__tracebackhide__ = True  # pytest leaves this module's frames out of its tracebacks.

BITWISE = Options(bitwise=True)

watchers: list[Callable[["Report", Comparison], None]] = []
"""Called with each failed assertion while its operands are intact, so that pytest can save them."""


@takes_options()
def compare(actual: Any, expected: Any, **options: Unpack[Keywords]) -> "Report":
    """Compare two tensors, or two containers of them, and report where and why they differ.

    Args:
        actual: The result under test: a tensor of any framework, numbers, a loaded file, or any
            nesting of dicts, lists and dataclasses of them.
        expected: The reference, in the same forms. Relative errors are relative to it.

    Returns:
        A `Report` with one entry for each path, worst first. It is true if everything matches.

    Raises:
        Error: The operands cannot be compared, or an option is wrong.

    >>> import tensormatch as tm
    >>> report = tm.compare({"w": [1.0, 2.0], "b": 0.5}, {"w": [1.0, 2.5], "b": 0.5})
    >>> report.ok, report.entries[0].path, report.entries[0].max_abs
    (False, 'w', 0.5)
    """
    report = full_report(actual, expected, parse(options))
    weak = [(entry.path, entry.weak) for entry in report.entries if entry.weak]
    if weak and report.ok:
        warn_of(weak)
    return report


@takes_options()
def assert_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Assert that two tensors, or two containers of them, match within a tolerance.

    A value matches when ``|actual - expected| <= atol + rtol * |expected|``. Shapes, dtypes and
    the names of axes must agree too. A pass that could hardly have failed gives a
    `WeakCheckWarning`.

    Args:
        actual: The result under test: a tensor of any framework, numbers, a loaded file, or any
            nesting of dicts, lists and dataclasses of them.
        expected: The reference, in the same forms. Relative errors are relative to it.

    Raises:
        MismatchError: The operands differ. Its message and its ``report`` say where and why.
        Error: The operands cannot be compared, or an option is wrong.

    >>> import tensormatch as tm
    >>> tm.assert_close([0.1 + 0.2, 1.0], [0.3, 1.0])
    >>> try:
    ...     tm.assert_close([0.3, 0.0], [0.3, 1.0])
    ... except tm.MismatchError as error:
    ...     print(error.report.entries[0].worst.at)
    (1,)
    """
    _assert_match(actual, expected, parse(options))


@takes_options(without=INEXACT)
def assert_equal(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Assert that all values are equal: `assert_close` with no tolerance.

    -0 equals 0, and NaN equals NaN. To compare bits, give ``bitwise=True``.

    Args:
        actual: The result under test, in any form that `assert_close` takes.
        expected: The reference.

    Raises:
        MismatchError: The operands differ.

    >>> import tensormatch as tm
    >>> tm.assert_equal({"ids": [7, 8]}, {"ids": [7, 8]})
    >>> try:
    ...     tm.assert_equal(0.1 + 0.2, 0.3)
    ... except tm.MismatchError as error:
    ...     print(error.report.entries[0].mismatched)
    1
    """
    _assert_match(actual, expected, parse_exact(options))


@takes_options()
def assert_not_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Assert that the operands differ in some way that `assert_close` would not accept.

    Args:
        actual: The result under test, in any form that `assert_close` takes.
        expected: The reference.

    Raises:
        MismatchError: The operands match.

    >>> import tensormatch as tm
    >>> tm.assert_not_close([1.0, 2.0], [1.0, 2.1])
    """
    _assert_mismatch(actual, expected, parse(options))


@takes_options(without=INEXACT)
def assert_not_equal(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Assert that the operands differ in some way that `assert_equal` would not accept.

    Args:
        actual: The result under test, in any form that `assert_close` takes.
        expected: The reference.

    Raises:
        MismatchError: The operands are equal.

    >>> import tensormatch as tm
    >>> tm.assert_not_equal(0.1 + 0.2, 0.3)
    """
    _assert_mismatch(actual, expected, parse_exact(options))


@takes_options()
def all_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
    """Return whether `assert_close` would pass. It stops at the first mismatch.

    Args:
        actual: The result under test, in any form that `assert_close` takes.
        expected: The reference.

    >>> import tensormatch as tm
    >>> tm.all_close(0.1 + 0.2, 0.3), tm.all_close(0.1, 0.3)
    (True, False)
    """
    return matches(actual, expected, parse(options))


@takes_options(without=INEXACT)
def all_equal(actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
    """Return whether `assert_equal` would pass. It stops at the first mismatch.

    Args:
        actual: The result under test, in any form that `assert_close` takes.
        expected: The reference.

    >>> import tensormatch as tm
    >>> tm.all_equal([1, 2], [1, 2]), tm.all_equal(0.1 + 0.2, 0.3)
    (True, False)
    """
    return matches(actual, expected, parse_exact(options))


def matches(actual: Any, expected: Any, options: Options, warn: bool = True) -> bool:
    """Whether the operands match, by the least work. ``warn`` asks to be warned of a weak pass."""
    comparison = Comparison(actual, expected, options)
    return _passes(comparison) if warn else comparison.verdict().passed


def same_bits(actual: Any, expected: Any) -> bool:
    """Whether two tensors, or two containers of them, are equal bit for bit. It never warns."""
    return matches(actual, expected, BITWISE, warn=False)


def full_report(
    actual: Any, expected: Any, options: Options, progress: "Progress | None" = None
) -> "Report":
    """The report with statistics and explanations: what `compare` and the command give."""
    return _explained(Comparison(actual, expected, options), progress)


def failure(actual: Any, expected: Any, options: Options) -> "Report | None":
    """The report if the operands differ, which `watchers` see too. A pass costs only a verdict."""
    comparison = Comparison(actual, expected, options)
    if _passes(comparison):
        return None
    report = _explained(comparison)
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
        report = _explained(comparison)
        report.notes.append("a difference was expected")
        raise MismatchError(report)


def _explained(comparison: Comparison, progress: "Progress | None" = None) -> "Report":
    from tensormatch.check.reporting import measure  # A pass does not wait for these imports.

    return measure(comparison, progress).explained()


def _passes(comparison: Comparison) -> bool:
    passed, weak = comparison.verdict()
    if weak:
        warn_of(weak)
    return passed


def warn_of(weak: Weak) -> None:
    """Give one warning for all the weak checks, at the line that called this package."""
    from tensormatch.report import text  # Most passes never need the renderer.

    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensormatch."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text.weakness(weak), WeakCheckWarning, stacklevel=level)
