"""`collect`: checks that go on after a failure, and raise them all at the end."""

import sys
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack

from tensormatch.check.assertions import failure
from tensormatch.check.options import Keywords, Options, parse, parse_exact
from tensormatch.core.errors import Error
from tensormatch.core.plurals import counted
from tensormatch.report.mismatch import MismatchError
from tensormatch.report.model import Report

__tracebackhide__ = True


class Collector:
    def __init__(self) -> None:
        self._open = False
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
        if isinstance(raised, Exception | KeyboardInterrupt):
            raised.add_note(f"Before that, {error}")
        else:  # A skip or a clean exit must not hide the failures.
            raise error

    def close(self, actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
        """Like `assert_close`, but a failure is kept for the end. Returns whether it passed."""
        return self._check(actual, expected, parse(options))

    def equal(self, actual: Any, expected: Any, **options: Unpack[Keywords]) -> bool:
        """Like `assert_equal`, but a failure is kept for the end. Returns whether it passed."""
        return self._check(actual, expected, parse_exact(options))

    def _check(self, actual: Any, expected: Any, options: Options) -> bool:
        if not self._open:
            raise Error("nothing would raise this check's failure: use `with collect() as check:`")
        self._checks += 1
        report = failure(actual, expected, options)
        if report is not None:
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


def collect() -> Collector:
    """``with collect() as check: check.close(a, b)`` raises every failure when the block ends."""
    return Collector()
