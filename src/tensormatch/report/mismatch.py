"""What a failed assertion raises."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensormatch.report.model import Report


class MismatchError(AssertionError):
    """An assertion failed. `report` has the details.

    Given a function in place of a report, it calls that when the report or the message is first
    read, so a failure that is caught and dropped costs little more than a pass.
    """

    __module__ = "tensormatch"

    def __init__(self, report: "Report | Callable[[], Report]", text: str | None = None) -> None:
        super().__init__()
        self._source = report
        if not callable(report):
            self.args = (str(report) if text is None else text,)

    @property
    def report(self) -> "Report":
        if callable(source := self._source):
            source = self._source = source()
        return source

    @report.setter
    def report(self, report: "Report") -> None:
        self._source = report

    @cached_property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        return (str(self.report),)

    def __str__(self) -> str:
        return str(AssertionError(*self.args))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.args))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,), vars(self)
