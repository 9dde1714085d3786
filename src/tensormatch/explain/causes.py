"""Tries the causes in turn, simplest first, until one is verified."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np

from tensormatch.core.boxes import corner, extent
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.tally import Tally
from tensormatch.explain import arithmetic, bits, constants, matching, orders, rounding, transposes
from tensormatch.explain.moves import may_have_moved, search
from tensormatch.explain.region import Extent, Region, region_of
from tensormatch.explain.trial import Finder, Trial
from tensormatch.report.findings import Cause

_HINTS = 2


def _moved(trial: Trial) -> Iterator[Cause | None]:
    if may_have_moved(trial) and len(trial.anchors):
        families = [*transposes.transposes(trial), *orders.along_axes(trial)]
        yield from search(trial, trial.stored, families)


def _stored_otherwise(trial: Trial) -> Iterator[Cause | None]:
    if trial.gross and len(trial.anchors) and 16 * trial.tally.mismatched >= trial.tally.count:
        storage = transposes.storage_of(trial.stored)
        families = [*transposes.layouts(trial)]
        if storage is trial.stored and storage.size == trial.size:
            families += transposes.split_heads(trial)
        yield from search(trial, storage, families)


def _within_region(trial: Trial) -> Iterator[Cause | None]:
    """A fault of one tile, or one head, which the rest of the tensor would contradict."""
    box, tally = trial.region.box, trial.tally
    size = math.prod(extent(box))
    if not 8 <= size <= min(2 * tally.mismatched, 0.9 * trial.size) or not trial.afford(size):
        return
    part = trial.pair.rearranged(lambda view: view.crop(box))
    found = scan.scan(part, trial.each)
    inner = Trial(part, trial.each, found, region_of(found, None, trial.each), trial.names)
    inner.criterion, inner.allowance = trial.criterion, trial.allowance
    cause = next((cause for cause in _outcomes(inner, _LOCAL) if cause.verified), None)
    if cause is not None:
        text = cause.text.replace(f"{cause.fix} matches", "undone, it matches")
        parameters = cause.parameters | {"origin": corner(box), "shape": extent(box)}
        yield replace(cause, text=f"within that region, {text}", parameters=parameters, fix=None)


_LOCAL: tuple[Finder, ...] = arithmetic.scaled, arithmetic.offset, _moved, rounding.rounded
FINDERS: tuple[Finder, ...] = (
    constants.unwritten_region,
    constants.saturated,
    rounding.rounded,
    arithmetic.scaled,
    arithmetic.offset,
    constants.unwritten_anywhere,
    _moved,
    bits.reinterpreted,
    _stored_otherwise,
    arithmetic.per_index,
    arithmetic.scaled_and_offset,
    matching.any_order,
    _within_region,
    rounding.rounding_noise,
)


def _outcomes(trial: Trial, finders: Iterable[Finder]) -> Iterator[Cause]:
    return (cause for finder in finders for cause in finder(trial) if cause is not None)


def causes_of(
    trial: Trial, finders: Collection[Finder] = FINDERS
) -> tuple[list[Cause], Finder | None]:
    """The first verified cause with its finder, or else the best hints."""
    hints: dict[str, Cause] = {}
    for finder in finders:
        for cause in _outcomes(trial, [finder]):
            if cause.verified:
                return [cause, *trial.equivalents], finder
            hints.setdefault(cause.kind, cause)
    return list(hints.values())[:_HINTS], None


def _transposed(trial: Trial) -> Iterator[Cause | None]:
    if trial.stored.size == trial.size and len(trial.anchors):
        yield from search(trial, trial.stored, transposes.transposes(trial))


OTHER_SHAPE: tuple[Finder, ...] = _transposed, _stored_otherwise, bits.other_width


def without_pair(actual: View, expected: View, criterion: Criterion, names: Names) -> Trial:
    """A trial for tensors of different shapes. Until it is rearranged, actual counts as NaN."""
    shape = expected.shape
    unknown = ArrayView(np.broadcast_to(np.float64("nan"), shape), DTYPES["float64"])
    region = Region([Extent.between(0, size, size) for size in shape])
    trial = Trial(Pair(unknown, expected), criterion, Tally(shape), region, names)
    trial.stored = actual
    return trial
