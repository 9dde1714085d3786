"""The table of causes, and the search that tries them in turn until one is verified.

To add a cause, write a `Finder` in a file of this folder, and give it a row in `CAUSES`.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

from tensormatch.core.boxes import corner, extent
from tensormatch.core.view import View
from tensormatch.explain.causes import (
    arithmetic,
    bits,
    layouts,
    orders,
    permutations,
    quantized,
    rounding,
    saturation,
    transposes,
    unwritten,
)
from tensormatch.explain.causes.moves import search
from tensormatch.explain.evidence import Evidence, Finder
from tensormatch.report.findings import Cause

_HINTS = 2


class Needs(IntEnum):
    """What a finder needs of a failure. Each level includes those before it."""

    ONE_ERROR = auto()
    """A single wrong value is enough."""
    MANY_ERRORS = auto()
    """Many values have errors, though only one may be a mismatch."""
    MANY_MISMATCHES = auto()
    """The finder reads only the sample and whole passes in storage order, as a stream allows."""
    ONE_SIDE_SEEKS = auto()
    """One side can be read in any order."""
    BOTH_SEEK = auto()


class Row(NamedTuple):
    """One row of `CAUSES`."""

    finder: Finder
    needs: Needs = Needs.BOTH_SEEK
    in_region: bool = False
    """Whether it is tried again on just the box around the mismatches."""
    any_shape: bool = False
    """Whether it is also tried when the shapes differ."""


def causes_of(
    evidence: Evidence, finders: Sequence[Finder], known: Collection[Finder] | None = None
) -> tuple[list[Cause] | None, Finder | None]:
    """The first verified cause and its finder, or else the first hints.

    With ``known``, only those finders are tried. Finding nothing then proves nothing, so the causes
    are ``None`` instead of empty.
    """
    hints: dict[str, Cause] = {}
    for finder in finders:
        if known is None or finder in known:
            for cause in filter(None, finder(evidence)):
                if cause.verified:
                    return [cause, *evidence.equivalents], finder
                hints.setdefault(cause.kind, cause)
    return (list(hints.values())[:_HINTS] if finders and known is None else None), None


def finders_for(evidence: Evidence) -> list[Finder]:
    """The finders that can work on a pair of equal shapes."""
    actual, expected, statistics = evidence.actual, evidence.expected, evidence.statistics
    if "other" in (actual.dtype.kind, expected.dtype.kind):
        return []
    if statistics.mismatched > 1:
        available = _access(actual, expected)
    elif statistics.nonfinite or 0.9 * statistics.error_norm <= statistics.max_abs:
        available = Needs.ONE_ERROR
    else:
        available = Needs.MANY_ERRORS
    return [row.finder for row in CAUSES if row.needs <= available]


def finders_for_shapes(evidence: Evidence) -> list[Finder]:
    """The finders that can work on a pair whose shapes differ."""
    available = _access(evidence.stored, evidence.expected)
    finders = [row.finder for row in CAUSES if row.any_shape and row.needs <= available]
    if len(evidence.stored.shape) != len(evidence.shape):
        # A blocked layout is also a transpose of its storage, but its name says more.
        finders.sort(key=lambda finder: finder not in (layouts.of_actual, layouts.of_expected))
    return finders


def _access(actual: View, expected: View) -> Needs:
    if actual.sequential and expected.sequential:
        return Needs.MANY_MISMATCHES
    return Needs.ONE_SIDE_SEEKS if actual.sequential or expected.sequential else Needs.BOTH_SEEK


def _moved(evidence: Evidence) -> Iterator[Cause | None]:
    """Transposes, flips and shifts. They share one search, so that the best fit is tested first."""
    actual, expected = evidence.stored, evidence.expected
    if actual.size != expected.size or not evidence.may_have_moved:
        return
    families = list(transposes.transposes(evidence))
    if actual.shape == expected.shape and _access(actual, expected) is Needs.BOTH_SEEK:
        families += orders.along_axes(evidence)
    yield from search(evidence, actual, families)


def _within_region(evidence: Evidence) -> Iterator[Cause | None]:
    """A cause that holds only in the box around the mismatches, such as one tile or one head."""
    box = evidence.region.box
    if (
        not 8
        <= math.prod(extent(box))
        <= min(2 * evidence.statistics.mismatched, evidence.size - 1)
    ):
        return
    if evidence.criterion.needs_statistics:
        return  # The rest has no mismatches, but may yet fail as a whole.
    found, finder = causes_of(
        evidence.within_region(), [row.finder for row in CAUSES if row.in_region]
    )
    if found and finder:
        cause = found[0]
        text = cause.text.replace(f"{cause.fix} matches", "undone, it matches")
        parameters = cause.parameters | {"origin": corner(box), "shape": extent(box)}
        yield replace(cause, text=f"within that region, {text}", parameters=parameters, fix=None)


CAUSES = (
    Row(quantized.faulty_parts, Needs.MANY_ERRORS),
    Row(saturation.saturated, Needs.ONE_ERROR),
    Row(unwritten.in_region, Needs.ONE_ERROR),
    Row(rounding.rounded, Needs.MANY_ERRORS),
    Row(rounding.truncated_alike, Needs.MANY_ERRORS),
    Row(arithmetic.scaled, Needs.MANY_ERRORS, in_region=True),
    Row(arithmetic.offset, Needs.MANY_ERRORS, in_region=True),
    Row(unwritten.anywhere, Needs.MANY_ERRORS),
    Row(_moved, Needs.ONE_SIDE_SEEKS, in_region=True, any_shape=True),
    Row(bits.reinterpreted, Needs.MANY_MISMATCHES),
    Row(layouts.of_actual, any_shape=True),
    Row(layouts.of_expected, any_shape=True),
    Row(transposes.split_heads, any_shape=True),
    Row(bits.other_width, any_shape=True),
    Row(permutations.any_order),  # Before per_index, since a shuffled arange has offsets too.
    Row(arithmetic.per_index),
    Row(arithmetic.scaled_and_offset),
    Row(_within_region),
    Row(rounding.rounding_noise, Needs.MANY_MISMATCHES),
)
"""Every cause, in the order in which they are tried: the simplest first."""
