"""`collect`: checks that go on after a failure, and raise them all at the end."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack

from tensormatch.check.assertions import failure
from tensormatch.check.options import INEXACT, Keywords, Options, parse, parse_exact
from tensormatch.check.signatures import takes_options
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.words import counted
from tensormatch.report.mismatch import MismatchError
from tensormatch.report.model import Report

__tracebackhide__ = True


class Collector:
    """The context that `collect` returns. It keeps the failures of its checks until it exits."""

    def __init__(self) -> None:
        self._open = False
        self._original = os.getpid(), id(self)
        self._checks = 0
        self._failures: list[tuple[str, Report]] = []

    def __enter__(self) -> Self:
        self._open = True
        return self

    def __exit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._open = False
        error = self._error()
        self._checks, self._failures = 0, []
        if error is None:
            return
        if raised is not None and _ends_the_run(raised):
            raised.add_note(f"Before that, {error}")
        else:  # Any other exception may be caught, expected or taken for a skip.
            raise error

    @takes_options()
    def close(self, actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
        """Like `assert_close`, but keep a failure for the end. Returns whether the check passed.

        Args:
            actual: The result under test.
            expected: The reference.
        """
        return self._check(actual, expected, parse(options))

    @takes_options(without=INEXACT)
    def equal(self, actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
        """Like `assert_equal`, but keep a failure for the end. Returns whether the check passed.

        Args:
            actual: The result under test.
            expected: The reference.
        """
        return self._check(actual, expected, parse_exact(options))

    def _check(self, actual: Any, expected: Any, options: Options) -> bool:
        if not self._open:
            raise Error("nothing would raise this check's failure: use `with collect() as check:`")
        self._checks += 1
        report = failure(actual, expected, options)
        if report is not None:
            if self._original != (os.getpid(), id(self)):  # A worker's copy never exits.
                raise MismatchError(report)
            caller = sys._getframe(2)
            place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
            self._failures.append((f"check {self._checks} at {place}", report))
        return report is None

    def _error(self) -> MismatchError | None:
        if not self._failures:
            return None
        entries = [
            replace(entry, path=f"{report.msg or label}: {entry.path}".removesuffix(": "))
            for label, report in self._failures
            for entry in report.entries
        ]
        title = f"{len(self._failures):,} of {counted(self._checks, 'check')} failed"
        texts = [f"{label}: {report}" for label, report in self._failures]
        return MismatchError(Report(entries, msg=title), "\n\n".join([title, *texts]))


def _ends_the_run(raised: BaseException) -> bool:
    return isinstance(raised, KeyboardInterrupt) or is_instance(raised, "_pytest.outcomes", "Exit")


def collect() -> Collector:
    """Return a context whose checks go on after a failure, and which raises them all at its end.

    Its methods ``close`` and ``equal`` take the arguments of `assert_close` and `assert_equal`.
    In another process, they raise a failure at once.

    Raises:
        MismatchError: When the ``with`` block ends, if any check in it failed. An exception that
            ended the block is its context.

    >>> import tensormatch as tm
    >>> try:
    ...     with tm.collect() as check:
    ...         passed = [check.close(1.0, 2.0), check.equal(3, 3), check.equal(4, 5)]
    ... except tm.MismatchError as error:
    ...     print(passed, error.report.msg)
    [False, True, False] 2 of 3 checks failed
    """
    return Collector()
