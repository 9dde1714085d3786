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
from tensormatch.explain.evidence import Finder, Trial
from tensormatch.report.findings import Cause

_HINTS = 2


def causes_of(
    trial: Trial, finders: Sequence[Finder], known: Collection[Finder] | None = None
) -> tuple[list[Cause] | None, Finder | None]:
    """The first verified cause with its finder, or else the first hints.

    If only ``known`` finders may be tried, to find nothing says nothing, and gives ``None``.
    """
    hints: dict[str, Cause] = {}
    for finder in finders:
        if known is None or finder in known:
            for cause in filter(None, finder(trial)):
                if cause.verified:
                    return [cause, *trial.equivalents], finder
                hints.setdefault(cause.kind, cause)
    return (list(hints.values())[:_HINTS] if finders and known is None else None), None


def suited_to(trial: Trial) -> Sequence[Finder]:
    actual, expected, tally = trial.actual, trial.expected, trial.tally
    if "other" in (actual.dtype.kind, expected.dtype.kind):
        return ()
    if tally.mismatched == 1 and (tally.nonfinite or 0.9 * tally.error_norm <= tally.max_abs):
        return _ONE_VALUE
    if tally.mismatched == 1:  # Among noise. Values that moved would be wrong in two places.
        return _OF_VALUES
    if actual.sequential and expected.sequential:
        return _IN_ORDER
    return (*_IN_ORDER, _transposed) if actual.sequential or expected.sequential else _ALL


def for_other_shape(trial: Trial) -> Sequence[Finder]:
    actual, expected = trial.stored, trial.expected
    if actual.sequential and expected.sequential:
        return ()
    if actual.sequential or expected.sequential:
        return (_transposed,)
    # A blocked layout is also a transpose of its storage, but its name says more.
    stored = layouts.of_actual, layouts.of_expected
    same_rank = len(actual.shape) == len(expected.shape)
    moves = (_transposed, *stored) if same_rank else (*stored, _transposed)
    return (*moves, _split_heads, bits.other_width)


def _transposed(trial: Trial) -> Iterator[Cause | None]:
    if trial.stored.size == trial.size and trial.may_have_moved:
        yield from search(trial, trial.stored, transposes.transposes(trial))


def _moved(trial: Trial) -> Iterator[Cause | None]:
    if trial.may_have_moved:
        families = [*transposes.transposes(trial), *orders.along_axes(trial)]
        yield from search(trial, trial.stored, families)


def _split_heads(trial: Trial) -> Iterator[Cause | None]:
    if trial.stored.size == trial.size > 64 and trial.scrambled:
        yield from search(trial, trial.stored, transposes.split_heads(trial))


def _within_region(trial: Trial) -> Iterator[Cause | None]:
    """A fault of one tile, or one head, which the rest of the tensor would contradict."""
    box = trial.region.box
    if not 8 <= math.prod(extent(box)) <= min(2 * trial.tally.mismatched, trial.size - 1):
        return
    if trial.criterion.max_rel_l2 is not None:
        return  # The rest has no mismatches, but may yet fail as a whole.
    found, finder = causes_of(trial.within_region(), _LOCAL)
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
