"""What a failed assertion raises."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensormatch.report.model import Report


class MismatchError(AssertionError):
    """The error that a failed assertion raises. Its message is the text of its report.

    Args:
        report: What the comparison found. It is kept as the attribute ``report``.
        text: A message to use in place of the report's text.

    >>> import tensormatch as tm
    >>> try:
    ...     tm.assert_close([1.0, 2.0], [1.0, 2.5])
    ... except tm.MismatchError as error:
    ...     print(error.report.entries[0].max_abs)
    0.5
    """

    __module__ = "tensormatch"

    def __init__(self, report: "Report", text: str | None = None) -> None:
        super().__init__(str(report) if text is None else text)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, ""), {**vars(self), "args": self.args}
