"""The report on a kernel, and its text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tensormatch.core.words import counted, listed
from tensormatch.report import text
from tensormatch.report.charts import safe
from tensormatch.report.entry import Entry, Overview, ReportData
from tensormatch.report.model import Report
from tensormatch.report.words import as_text, number

ClueKind = Literal[
    "size",
    "values",
    "layout",
    "ignored",
    "leaked",
    "mutated",
    "out_of_bounds",
    "unwritten",
    "flaky",
    "precision",
    "gradient",
]
Status = Literal["passed", "failed", "refused", "skipped"]

_ROW_CLASSES = {"passed": "match", "failed": "differs"}
_CLUES, _REASONS = 3, 3
"""The most clues, and the most reasons for refusals, that the short text has."""


@dataclass(frozen=True, slots=True)
class Clue:
    """What an experiment on a wrong kernel showed."""

    kind: ClueKind
    input: str | None
    """The label of the input that it concerns, or the name of a module's parameter."""
    axis: str | None
    """A name in ``sizes``."""
    text: str


@dataclass(frozen=True, slots=True)
class CaseResult:
    """The outcome of one case."""

    sizes: dict[str, int]
    dtype: str
    values: str | None
    """How the drawn values differ from standard normal ones."""
    strides: dict[str, str]
    """How an input is stored, by its label, if it is not contiguous."""
    status: Status
    margin: float | None
    """The largest error as a share of its limit, under the automatic criterion."""
    detail: str | None
    """What was wrong, or why the case was refused or skipped."""

    def __str__(self) -> str:
        return case_in_words(self.sizes, self.dtype, self.values, self.strides)


@dataclass(repr=False, eq=False)
class KernelReport(Report):
    """Its entries are those of the most telling failed case, or else of the typical one."""

    cases: list[CaseResult] = field(default_factory=list)
    """The cases of the check, the typical one first, without the experiments after a failure."""
    runs: int = 0
    """How many times the kernel was called."""
    margin: float | None = None
    """The largest margin of any case."""
    gradients: list[str] = field(default_factory=list)
    """The inputs and parameters that were differentiated."""
    clues: list[Clue] = field(default_factory=list)
    """What experiments on the kernel showed, most telling first."""
    telling: CaseResult | None = None
    """The case that the entries describe."""
    smallest: CaseResult | None = None
    """The smallest case that was found to show the fault."""
    repeat: dict[str, Any] = field(default_factory=dict)
    """The arguments of `check_kernel` that repeat it."""

    @property
    def ok(self) -> bool:
        return super().ok and all(case.status != "failed" for case in self.cases)

    def to_text(self, *, everything: bool = False, blocks: bool = False) -> str:
        """As for any report, but ``everything`` also lists every clue and every case."""
        lines = [conclusion(self), *(f"  {k:<8} {v}" for k, v in findings(self, everything))]
        if not self.ok:
            failures = ReportData([entry for entry in self.entries if not entry.ok])
            _, *details = text.render(failures, everything=everything, blocks=blocks).split("\n")
            # The types are those that the reference returns, so ignoring them is no remedy.
            details = [line for line in details if "--ignore-dtype" not in line]
            lines += [f"at {self.telling}:", *details]
        if everything:
            lines += ["cases:", *(f"  {_row(case)}" for case in self.cases)]
        return as_text(self.msg, lines + self.notes)

    def _standalone_entries(self) -> list[Entry]:
        first, *others = self.entries
        lines = [f"{label}: {line}" for label, line in findings(self, everything=False)]
        notes = [*first.notes, f"{conclusion(self)}; this is at {self.telling}", *lines]
        return [replace(first, notes=notes), *others]

    def _overview(self) -> Overview:
        lines = [f"{label}: {line}" for label, line in findings(self, everything=True)]
        lines += [*self.notes, f"The tensors below are those at {self.telling}."]
        return Overview(conclusion(self), lines, _table(self.cases, self.ok), unnamed="output")


def case_in_words(
    sizes: Mapping[str, int], dtype: str, values: str | None, strides: Mapping[str, str]
) -> str:
    """``R=16 N=129, bfloat16, x transposed``."""
    parts = [" ".join(f"{name}={size}" for name, size in sizes.items()), dtype]
    parts += [f"values {values}"] if values else []
    parts += [f"{path} {striding}" for path, striding in strides.items()]
    return ", ".join(filter(None, parts))


def conclusion(report: KernelReport) -> str:
    judged = [case for case in report.cases if case.status in ("passed", "failed")]
    if not report.ok:
        failed = sum(case.status == "failed" for case in judged)
        return f"the kernel is wrong in {failed} of {counted(len(judged), 'case')}"
    return f"the kernel is right in all {counted(len(judged), 'case')}"


def findings(report: KernelReport, everything: bool) -> Iterator[tuple[str, str]]:
    """The lines under the conclusion, each with its label."""
    for clue in report.clues if everything else report.clues[:_CLUES]:
        yield "clue", clue.text
    if report.smallest is not None:
        yield "smallest", f"{report.smallest}: {report.smallest.detail}"
        yield "repeat", ", ".join(f"{name}={value!r}" for name, value in report.repeat.items())
    if report.ok:
        yield from _tried([case for case in report.cases if case.status == "passed"])
        if report.gradients:
            yield "grad", _joined(report.gradients)
        if report.margin is not None:
            nearest = max(report.cases, key=lambda case: case.margin or 0)
            yield (
                "margin",
                f"the error is at most {number(report.margin, 2)} of the limit, at {nearest}",
            )
    for status in ("refused", "skipped"):
        reasons: dict[str | None, list[str]] = {}
        for case in report.cases:
            if case.status == status:
                reasons.setdefault(case.detail, []).append(_difference(case, report.cases[0]))
        shown = list(reasons) if everything else list(reasons)[:_REASONS]
        for reason in shown:
            yield status, f"{listed(dict.fromkeys(reasons.pop(reason)))} ({reason})"
        if reasons:
            yield status, listed(dict.fromkeys(x for rest in reasons.values() for x in rest))


def _tried(cases: list[CaseResult]) -> Iterator[tuple[str, str]]:
    sizes = [
        f"{name} = {_joined(map(str, sorted({case.sizes[name] for case in cases})))}"
        for name in cases[0].sizes
    ]
    yield "dtypes", _joined(case.dtype for case in cases)
    if sizes:
        yield "sizes", "; ".join(sizes)
    if values := [case.values for case in cases if case.values]:
        yield "values", "; ".join(dict.fromkeys(["standard normal", *values]))
    stridings: dict[str, list[str]] = {}
    for path, striding in (item for case in cases for item in case.strides.items()):
        stridings.setdefault(path, []).append(striding)
    if stridings:
        yield "strides", "; ".join(f"{path} {_joined(ways)}" for path, ways in stridings.items())


def _joined(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _difference(case: CaseResult, typical: CaseResult) -> str:
    """What sets a case apart from the typical one."""
    sizes = {name: size for name, size in case.sizes.items() if size != typical.sizes[name]}
    return case_in_words(sizes, "", case.values, case.strides) or "a rerun"


def _row(case: CaseResult) -> str:
    margin = "" if case.margin is None else number(case.margin, 2)
    return f"{case.status:<8} {margin:<8} {case}" + (f": {case.detail}" if case.detail else "")


def _table(cases: list[CaseResult], unfolded: bool) -> str:
    rows = []
    for case in cases:
        margin = "" if case.margin is None else number(case.margin, 2)
        cells = "".join(
            f"<td>{safe(x)}</td>" for x in (str(case), case.status, margin, case.detail or "")
        )
        rows.append(f'<tr class="{_ROW_CLASSES.get(case.status, "missing")}">{cells}</tr>')
    heads = "".join(f"<th>{x}</th>" for x in ("Case", "Status", "Error / limit", "Finding"))
    return (
        f'<section id="cases"><details{" open" if unfolded else ""}>'
        f"<summary>{counted(len(cases), 'case')}</summary>"
        f'<div class="scroll"><table><thead><tr>{heads}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div></details></section>"
    )
