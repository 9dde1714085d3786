"""Counts a report's tensors by how they agree or differ, and names the few that stand out."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median_low

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.grouping import grouped, largest_first
from tensormatch.core.paths import path_pattern
from tensormatch.core.words import abridged, counted
from tensormatch.report.details import closeness
from tensormatch.report.entry import Entry

_NAMED = 3
"""The most paths, or patterns of paths, that are named after a count."""
_FEW = 1 / 3
"""Tensors stand out if they are less than this share of those around them."""
_FAR = 30
"""A change stands out if it is this many times the usual one, in relative L2 error."""


def tally(entries: Sequence[Entry], kind: Callable[[Entry], str], among: int) -> str:
    """How many entries there are of each kind: ``290 changed, 1 with NaN or inf (lm_head)``.

    A kind's tensors are named if they are few ``among`` so many.
    """
    parts = []
    for group in largest_first(entries, kind):
        way = kind(group[0])
        count = counted(len(group), way) if way.endswith("cast") else f"{len(group):,} {way}"
        # Many tensors of one cast, such as all the norms, are a converter's habit and no finding.
        is_habit = group[0].ok and way != "identical" and len(group) > _NAMED
        parts.append(count if is_habit else count + names(group, among))
    return ", ".join(parts)


def names(entries: Sequence[Entry], among: int) -> str:
    """The paths in parentheses if they stand out ``among`` so many, and otherwise nothing."""
    paths = [entry.path for entry in entries]
    if len(paths) > _NAMED:
        paths = _patterns(paths)
    # Many tensors stand out if a few patterns name them all, as those of a frozen part.
    is_part = len(paths) <= _NAMED < len(entries) <= among / 2
    if len(entries) >= _FEW * among and not is_part:
        return ""
    return f" ({abridged(paths, _NAMED)})"


def _patterns(paths: Sequence[str]) -> list[str]:
    """The paths, with one pattern in place of those that differ only in their numbers."""
    return [
        f"{len(group):,} of {pattern}" if len(group) > 1 else group[0]
        for pattern, group in grouped(paths, path_pattern).items()
    ]


def unquantized(entries: Sequence[Entry]) -> str:
    """Counts the matrices that a quantizer left alone, if it did its work on any others."""
    sides = [(entry, entry.actual) for entry in entries if entry.actual and entry.expected]
    matrices = [(entry.path, side.dtype) for entry, side in sides if len(side.shape or ()) > 1]
    plain = [path for path, dtype in matrices if dtype in DTYPES]
    if not plain or not any(entry.quantized and side.dtype not in DTYPES for entry, side in sides):
        return ""
    usual = {path_pattern(path) for path, dtype in matrices if dtype not in DTYPES}
    plain.sort(key=lambda path: path_pattern(path) not in usual)  # A skipped layer comes first.
    named = abridged(_patterns(plain), _NAMED)
    return f"not quantized: {len(plain):,} of {len(matrices):,} matrices ({named})"


def agreement(entry: Entry) -> str:
    """How a matching entry agrees, in words that can follow a count."""
    if entry.agreement != "cast" or entry.actual is None or entry.expected is None:
        return closeness(entry) or "without values"
    source, target = entry.expected.dtype, entry.actual.dtype
    if entry.max_abs and _holds_all_of(target, source):  # Only the other way could round.
        source, target = target, source
    return f"exact {source} -> {target} cast"


def _holds_all_of(wide: str, narrow: str) -> bool:
    return wide in DTYPES and narrow in DTYPES and DTYPES[wide].bits > DTYPES[narrow].bits


def differences(entries: Sequence[Entry]) -> Callable[[Entry], str]:
    """Tells how each of these entries differs, in words that can follow a count."""
    changes = [entry.rel_l2 for entry in entries if entry.rel_l2 and "values" in entry.problems]
    return partial(_difference, median_low(changes or [0.0]))


def _difference(usual_change: float, entry: Entry) -> str:
    if entry.nonfinite_mismatched:
        return "with NaN or inf"
    if "values" in entry.problems:
        return "changed far more" if (entry.rel_l2 or 0) > _FAR * usual_change else "changed"
    if "encoding" in entry.problems:
        return "undecodable"
    if "quantization" in entry.problems:
        return "wrong for a loader"
    if entry.agreement == "cast":
        return "cast to another dtype"
    return f"with other {entry.problems[0].removesuffix('s')}s"
