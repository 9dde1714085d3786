"""The data of a report. It holds numbers and text, never tensors."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.core.margin import Margin
from tensormatch.core.names import Names
from tensormatch.report.findings import Cause, Picture, Where

Status = Literal["match", "differs", "missing", "unexpected"]
SETTING = "setting"
"""The `Side.dtype` of a model's setting, such as its number of heads."""


class Side(NamedTuple):
    """The type, shape and axis names of one operand.

    For a leaf that is not a tensor, `dtype` is its Python type and `shape` is ``None``.
    """

    dtype: str
    shape: Shape | None
    names: Names = ()


class Value(NamedTuple):
    """The actual and the expected value at one index."""

    at: tuple[int, ...]
    actual: Any
    expected: Any


@dataclass(slots=True)
class Entry:
    """The outcome for one path. `docs/reference.md` describes the fields, as JSON has them."""

    path: str
    status: Status = "match"
    problems: list[str] = field(default_factory=list)
    agreement: Literal["identical", "cast", "close"] | None = None
    ignored: bool = False
    actual: Side | None = None
    expected: Side | None = None

    count: int = 0
    mismatched: int = 0
    nan_matched: int = 0
    nonfinite_mismatched: int = 0
    max_abs: float | None = None
    max_abs_index: tuple[int, ...] | None = None
    max_rel: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    snr_db: float | None = None
    roundings: float | None = None

    criterion: str | None = None
    quantized: bool = False
    rtol: float | None = None
    atol: float | None = None
    margin: Margin | None = None
    passes_with: dict[str, float] | None = None
    worst: Value | None = None
    first_nonfinite: Value | None = None
    values: tuple[Any, Any] | None = None
    differences: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    weak: str | None = None

    where: list[Where] = field(default_factory=list)
    where_text: str | None = None
    causes: list[Cause] = field(default_factory=list)
    explained: bool = False
    picture: Picture | None = None

    @property
    def ok(self) -> bool:
        return self.status == "match" or self.ignored

    @property
    def verified_cause(self) -> Cause | None:
        """The first of `causes` that was verified, and is no mere hint."""
        return next((cause for cause in self.causes if cause.verified), None)

    @property
    def is_setting(self) -> bool:
        return self.expected is not None and self.expected.dtype == SETTING

    @property
    def names(self) -> Names:
        """The names of the axes that indices refer to: expected's, filled in from actual's."""
        if self.expected is None or self.actual is None:
            return ()
        if self.actual.shape != self.expected.shape:
            return self.expected.names
        return tuple(e or a for a, e in zip(self.actual.names, self.expected.names, strict=True))

    def fail(self, problem: str, difference: str | None = None) -> None:
        """Mark the entry as differing in ``problem``, such as ``"dtype"``."""
        self.status = "differs"
        if problem not in self.problems:
            self.problems.append(problem)
        if difference is not None:
            self.differences[problem] = difference


@dataclass(repr=False, eq=False)
class ReportData:
    """The fields of a `Report`, which are all that its renderers need."""

    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    not_compared: dict[str, str] = field(default_factory=dict)
    """Objects in a file that hold no values: their types, by path."""
    msg: str | None = None

    @property
    def ok(self) -> bool:
        """Whether every entry matches or is ignored."""
        return all(entry.ok for entry in self.entries)


class Overview(NamedTuple):
    """The top of a report's HTML page, which each kind of report fills in its own way."""

    title: str
    lines: list[str]
    chart: str = ""
    """HTML that goes between the header and the table."""
    cards: int = 1000
    """The most failures that get a section. The table has all the others."""
    unnamed: str = '""'
    """What the table calls a tensor whose path is empty."""
