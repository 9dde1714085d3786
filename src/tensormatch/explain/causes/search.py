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
    index_overflow,
    nibbles,
    other_keys,
    per_index,
    quantized,
    rounding,
    saturation,
    unwritten,
)
from tensormatch.explain.causes.moves import layouts, orders, permutations, strides, transposes
from tensormatch.explain.causes.moves.anchors import likeliest
from tensormatch.explain.claims import Claim, Finder
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.verification import verify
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


class Found(NamedTuple):
    """The result of a search."""

    causes: list[Cause] | None
    """The verified cause and its other names, or else hints. ``None`` if the search was partial."""
    finder: Finder | None = None
    """The finder whose cause was verified."""


def causes_of(
    evidence: Evidence, finders: Sequence[Finder], known: Collection[Finder] | None = None
) -> Found:
    """The first verified cause, or else the first hints. With ``known``, only those are tried."""
    hints: dict[str, Cause] = {}
    for finder in finders:
        if known is not None and finder not in known:
            continue
        for found in finder(evidence):
            if isinstance(found, Cause):
                hints.setdefault(found.kind, found)
            elif cause := verify(found):
                if cause.verified:
                    others = [replace(other, verified=True) for other in found.equivalents]
                    return Found([cause, *others], finder)
                if _fits_far_better(cause, hints.setdefault(cause.kind, cause)):
                    hints[cause.kind] = cause
    return Found(list(hints.values())[:_HINTS] if finders and known is None else None)


def _fits_far_better(cause: Cause, earlier: Cause) -> bool:
    return 4 * (cause.error_left or 0) < (earlier.error_left or 0)


def finders_for(evidence: Evidence) -> list[Finder]:
    """The finders that can work on a pair of equal shapes."""
    statistics = evidence.statistics
    if "other" in evidence.kinds:
        return []
    if statistics.mismatched > 1:
        available = _access(evidence.actual, evidence.expected)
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


def _moved(evidence: Evidence) -> Iterator[Claim]:
    """Transposes, flips and shifts. They share one search, so that the best fit is tested first."""
    actual, expected = evidence.stored, evidence.expected
    if actual.size != expected.size or not evidence.may_have_moved:
        return
    families = list(transposes.transposes(evidence))
    if actual.shape == expected.shape and _access(actual, expected) is Needs.BOTH_SEEK:
        families += orders.along_axes(evidence)
    yield from likeliest(evidence, actual, families)


def _within_region(evidence: Evidence) -> Iterator[Claim]:
    """A cause that holds only in the box around the mismatches, such as one tile or one head."""
    box = evidence.region.box
    size = math.prod(extent(box))
    if size < 8 or size == evidence.size or size > 2 * evidence.statistics.mismatched:
        return
    if evidence.criterion.exceeds_rel_l2(evidence.statistics):
        return  # The rest has no mismatches, but may yet fail as a whole.
    inner, place = evidence.within_region(), {"origin": corner(box), "shape": extent(box)}
    for finder in (row.finder for row in CAUSES if row.in_region):
        for claim in finder(inner):
            if isinstance(claim, Claim):
                text, parameters = claim.cause.text, claim.cause.parameters | place
                cause = Cause(claim.cause.kind, False, f"within that region, {text}", parameters)
                yield replace(claim, cause=cause, worth_a_hint=False, equivalents=())


CAUSES = (
    Row(quantized.faulty_parts, Needs.MANY_ERRORS),
    Row(rounding.underflowed, Needs.ONE_ERROR),
    Row(saturation.saturated, Needs.ONE_ERROR),
    Row(unwritten.in_region, Needs.ONE_ERROR),
    Row(rounding.rounded, Needs.MANY_ERRORS),
    Row(rounding.truncated_alike, Needs.MANY_ERRORS),
    Row(arithmetic.scaled, Needs.MANY_ERRORS, in_region=True),
    Row(arithmetic.offset, Needs.MANY_ERRORS, in_region=True),
    Row(unwritten.anywhere, Needs.MANY_ERRORS),
    Row(_moved, Needs.ONE_SIDE_SEEKS, in_region=True, any_shape=True),
    Row(other_keys.of_another_key, Needs.MANY_MISMATCHES, any_shape=True),
    Row(nibbles.swapped_nibbles, Needs.MANY_MISMATCHES),
    Row(bits.reinterpreted, Needs.MANY_MISMATCHES),
    Row(layouts.of_actual, any_shape=True),
    Row(layouts.of_expected, any_shape=True),
    Row(transposes.split_heads, any_shape=True),
    Row(bits.other_width, any_shape=True),
    Row(permutations.any_order),  # Before per_index, since a shuffled arange has offsets too.
    Row(index_overflow.wrapped),
    Row(strides.wrong_stride),
    Row(per_index.per_index),
    Row(arithmetic.scaled_and_offset),
    Row(_within_region),
    Row(index_overflow.from_an_offset, Needs.MANY_MISMATCHES),
)
"""Every cause, in the order in which they are tried: the simplest first."""
