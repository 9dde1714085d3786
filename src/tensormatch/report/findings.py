"""Where and why one tensor differs, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Where:
    """The indices of one axis that hold mismatches."""

    axis: int
    name: str | None
    ranges: list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Cause:
    kind: str
    verified: bool
    text: str


@dataclass(frozen=True, slots=True)
class Picture:
    """The errors, reduced to a small grid."""
