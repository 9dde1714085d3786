"""Where and why one tensor differs, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True, slots=True)
class Where:
    """The indices of one axis that hold mismatches."""

    axis: int
    name: str | None
    ranges: list[tuple[int, int]]
    """Half-open and ascending. They cover every mismatch."""
    exact: bool = True
    """False if the ranges also cover clean indices, because there were too many to list."""
    period: int | None = None
    phases: list[tuple[int, int]] | None = None
    """With a period: the ranges of ``index % period`` that hold the mismatches."""


@dataclass(frozen=True, slots=True)
class Cause:
    """A fault that may explain the mismatches. One that is not `verified` is only a hint."""

    kind: str
    verified: bool
    text: str
    parameters: dict[str, Any] = field(default_factory=dict)
    """What was done to the expected values, such as ``{"factor": 0.125}``."""
    error_left: float | None = None
    """The relative L2 error once the fault is undone, measured on a sample of a large tensor."""
    fix: str | None = None
    """An expression in ``actual`` that undoes the fault."""


@dataclass(frozen=True, slots=True)
class PictureAxis:
    """The rows or the columns of a picture."""

    axis: int | None
    """The tensor's axis, or ``None`` for the single row of a picture of one axis."""
    name: str | None
    size: int
    edges: list[int]
    """Cell ``i`` covers ``edges[i]:edges[i + 1]``. They run from 0 to `size`."""


@dataclass(frozen=True, slots=True)
class Histogram:
    """The absolute errors of the values that a picture looked at."""

    edges: list[float]
    """Positive and ascending, evenly spaced on a logarithmic scale. Empty without any bin."""
    counts: list[int]
    """For each bin, how many errors lie between its two edges."""
    mismatched: list[int]
    """How many of each count are mismatches."""
    exact: int
    """Values without any error, which no bin holds."""
    nonfinite: int
    """Mismatches of NaN or infinity, which no bin holds."""


@dataclass(frozen=True)
class Picture:
    """The errors on a grid of at most 64 x 64 cells. A cell spans the whole of any other axis."""

    rows: PictureAxis
    columns: PictureAxis
    shares: list[list[float]]
    """By row and column, the share of a cell's values that mismatch. Zero only if none does."""
    telling: bool
    """Whether a map is worth drawing. It is not for one mismatch, or if all cells look alike."""
    sampled: bool
    """Whether shares, errors and histogram come from a sample. A cell that may hold a mismatch,
    though its sample has none, then has a tiny share."""
    measure: Callable[[], tuple[list[list[float]], Histogram]] = field(compare=False, repr=False)
    """Computes `errors` and `histogram` on demand, since only the HTML page shows them."""

    @cached_property
    def _measured(self) -> tuple[list[list[float]], Histogram]:
        return self.measure()

    @property
    def errors(self) -> list[list[float]]:
        """The largest finite error seen in each cell, whether or not it is a mismatch."""
        return self._measured[0]

    @property
    def histogram(self) -> Histogram:
        return self._measured[1]
