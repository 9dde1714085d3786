"""`Report`, the result of a comparison: its data, and the ways to show it."""

from dataclasses import dataclass
from typing import Any

from tensormatch.report import data, text
from tensormatch.report.entry import Entry, Overview, ReportData


@dataclass(repr=False, eq=False)
class Report(ReportData):
    """The result of a comparison. It is true if everything matches, and prints as a summary.

    `compare` returns one, and a `MismatchError` carries one as its ``report``. It holds numbers
    and text but no tensors, so it is cheap to keep and can be pickled.

    >>> import tensormatch as tm
    >>> report = tm.compare({"w": [1.0, 2.0], "b": [0.5]}, {"w": [1.0, 2.5], "b": [0.5]})
    >>> bool(report)
    False
    >>> [(entry.path, entry.status, entry.mismatched) for entry in report.entries]
    [('w', 'differs', 1), ('b', 'match', 0)]

    Attributes:
        entries: One entry for each path, worst first, with the fields of the JSON report.
        ok: Whether every entry matches or is ignored.
        notes: Remarks on the comparison as a whole, such as a suggested renaming of keys.
        not_compared: The type of each object that holds no values, by path.
        msg: The caller's ``msg=``, which is printed first.
    """

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return str(self)

    def to_text(self, *, everything: bool = False, blocks: bool = False) -> str:
        """The report as text, which by default is the one screen that ``str`` gives.

        >>> import tensormatch as tm
        >>> print(tm.compare([1.0, 2.0], [1.0, 2.0]).to_text())
        the tensors match
        1 identical

        Args:
            everything: List every tensor, and give the details of every failure.
            blocks: Draw the maps of mismatches with Unicode blocks instead of ASCII.
        """
        return text.render(self, everything=everything, blocks=blocks)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values, as ``tensormatch diff --json`` prints it.

        NaN, infinity and complex numbers become strings, since JSON cannot hold them.

        >>> import tensormatch as tm
        >>> found = tm.compare([1.0, 2.0], [1.0, 2.5]).to_dict()
        >>> found["ok"], found["entries"][0]["max_abs"]
        (False, 0.5)
        """
        return data.to_dict(self)

    def to_html(self) -> str:
        """The report as one HTML page with charts, which loads nothing from the network.

        A notebook shows this page when a report is the value of a cell.

        >>> import tensormatch as tm
        >>> tm.compare([1.0, 2.0], [1.0, 2.5]).to_html().splitlines()[0]
        '<!DOCTYPE html>'
        """
        from tensormatch.report import html  # Its imports take 20 ms, and few reports need them.

        return html.page(self, self._overview())

    def _repr_html_(self) -> str:
        from tensormatch.report import html

        return html.embedded(self, self._overview())

    def _standalone_entries(self) -> list[Entry]:
        """The entries, for a page that shows those of many reports and nothing else of them."""
        return self.entries

    def _overview(self) -> Overview:
        return Overview(text.verdict(self), list(text.closing(self)))
