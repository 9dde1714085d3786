"""Tries the causes in turn, simplest first, until one is verified."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tensormatch.core.boxes import corner, extent
from tensormatch.explain.causes import (
    arithmetic,
    bits,
    layouts,
    matching,
    orders,
    rounding,
    saturation,
    transposes,
    unwritten,
)
from tensormatch.explain.causes.moves import search
from tensormatch.explain.evidence import Evidence, Finder
from tensormatch.report.findings import Cause

_HINTS = 2


def causes_of(
    evidence: Evidence, finders: Sequence[Finder], known: Collection[Finder] | None = None
) -> tuple[list[Cause] | None, Finder | None]:
    """The first verified cause with its finder, or else the first hints.

    If only ``known`` finders may be tried, to find nothing says nothing, and gives ``None``.
    """
    hints: dict[str, Cause] = {}
    for finder in finders:
        if known is None or finder in known:
            for cause in filter(None, finder(evidence)):
                if cause.verified:
                    return [cause, *evidence.equivalents], finder
                hints.setdefault(cause.kind, cause)
    return (list(hints.values())[:_HINTS] if finders and known is None else None), None


def suited_to(evidence: Evidence) -> Sequence[Finder]:
    actual, expected, tally = evidence.actual, evidence.expected, evidence.tally
    if "other" in (actual.dtype.kind, expected.dtype.kind):
        return ()
    if tally.mismatched == 1 and (tally.nonfinite or 0.9 * tally.error_norm <= tally.max_abs):
        return _ONE_VALUE
    if tally.mismatched == 1:  # Among noise. Values that moved would be wrong in two places.
        return _OF_VALUES
    if actual.sequential and expected.sequential:
        return _IN_ORDER
    return (*_IN_ORDER, _transposed) if actual.sequential or expected.sequential else _ALL


def for_other_shape(evidence: Evidence) -> Sequence[Finder]:
    actual, expected = evidence.stored, evidence.expected
    if actual.sequential and expected.sequential:
        return ()
    if actual.sequential or expected.sequential:
        return (_transposed,)
    # A blocked layout is also a transpose of its storage, but its name says more.
    stored = layouts.of_actual, layouts.of_expected
    same_rank = len(actual.shape) == len(expected.shape)
    moves = (_transposed, *stored) if same_rank else (*stored, _transposed)
    return (*moves, _split_heads, bits.other_width)


def _transposed(evidence: Evidence) -> Iterator[Cause | None]:
    if evidence.stored.size == evidence.size and evidence.may_have_moved:
        yield from search(evidence, evidence.stored, transposes.transposes(evidence))


def _moved(evidence: Evidence) -> Iterator[Cause | None]:
    if evidence.may_have_moved:
        families = [*transposes.transposes(evidence), *orders.along_axes(evidence)]
        yield from search(evidence, evidence.stored, families)


def _split_heads(evidence: Evidence) -> Iterator[Cause | None]:
    if evidence.stored.size == evidence.size > 64 and evidence.scrambled:
        yield from search(evidence, evidence.stored, transposes.split_heads(evidence))


def _within_region(evidence: Evidence) -> Iterator[Cause | None]:
    """A fault of one tile, or one head, which the rest of the tensor would contradict."""
    box = evidence.region.box
    if not 8 <= math.prod(extent(box)) <= min(2 * evidence.tally.mismatched, evidence.size - 1):
        return
    if evidence.criterion.max_rel_l2 is not None:
        return  # The rest has no mismatches, but may yet fail as a whole.
    found, finder = causes_of(evidence.within_region(), _LOCAL)
    if found and finder:
        cause = found[0]
        text = cause.text.replace(f"{cause.fix} matches", "undone, it matches")
        parameters = cause.parameters | {"origin": corner(box), "shape": extent(box)}
        yield replace(cause, text=f"within that region, {text}", parameters=parameters, fix=None)


_ONE_VALUE: Sequence[Finder] = saturation.saturated, unwritten.in_region
_LOCAL: Sequence[Finder] = arithmetic.scaled, arithmetic.offset, _moved
_OF_VALUES: Sequence[Finder] = (
    saturation.saturated,
    unwritten.in_region,
    rounding.rounded,
    rounding.truncated_alike,
    arithmetic.scaled,
    arithmetic.offset,
    unwritten.anywhere,
)
_IN_ORDER: Sequence[Finder] = *_OF_VALUES, bits.reinterpreted, rounding.rounding_noise
"""Those that read no more than the sample and one pass in storage order, which suits a stream."""
_ALL: Sequence[Finder] = (
    *_OF_VALUES,
    _moved,
    bits.reinterpreted,
    layouts.of_actual,
    layouts.of_expected,
    _split_heads,
    matching.any_order,  # An arange in another order also has an offset for each index.
    arithmetic.per_index,
    arithmetic.scaled_and_offset,
    _within_region,
    rounding.rounding_noise,
)
