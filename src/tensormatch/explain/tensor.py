"""Explains one tensor: where, why, and the picture."""

from collections.abc import Collection
from typing import NamedTuple

from tensormatch.core.boxes import whole
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.explain.causes import search
from tensormatch.explain.evidence import Evidence, Finder, without_pair
from tensormatch.explain.picture import picture_of
from tensormatch.explain.where import patterns
from tensormatch.explain.where.axes import axes_of
from tensormatch.explain.where.describe import locate
from tensormatch.explain.where.region import region_of
from tensormatch.report.findings import Cause, Picture, Where

_PICTURED = 13
"""Fewer values than this are shown as numbers."""
_HELD, _DOWNLOADED = 8 << 20, 256 << 10
"""A side of up to so many bytes is read from its file or device once, not by each guess."""


class Findings(NamedTuple):
    where: list[Where] | None = None
    where_text: str | None = None
    causes: list[Cause] | None = None
    """``None`` if they were not looked for."""
    finder: Finder | None = None
    """The one that verified a cause."""
    picture: Picture | None = None
    note: str | None = None


def explain(
    pair: Pair,
    criterion: Criterion,
    tally: Statistics,
    names: Names | None = None,
    verdict: Criterion | None = None,
    known: Collection[Finder] | None = None,
) -> Findings:
    """Where and why a scanned pair has mismatches under ``criterion``.

    ``verdict`` is the criterion that failed, if it also limits the tensor as a whole. With
    ``known``, only those finders are tried; if there are none, no value is read.
    """
    actual, expected, names = pair.actual, pair.expected, names or pair.expected.names
    if not tally.mismatched or expected.size == 1:
        return Findings()
    if actual.sharded or expected.sharded or (known is not None and not known):
        region = region_of(tally, None, criterion)
        return Findings(*locate(axes_of(tally.shape, names), region, tally))

    if tally.mismatched > 1:
        pair = pair.rearranged(_held)
    streamed = pair.actual.sequential or pair.expected.sequential
    region = region_of(tally, None if streamed else pair, criterion)
    evidence = Evidence(pair, criterion, tally, region, names, verdict)
    pattern = patterns.recognized(evidence)
    evidence.triangular = pattern is not None and pattern.triangular
    where = locate(evidence.axes, patterns.sharpened(evidence), tally, pattern)
    found = search.causes_of(evidence, search.suited_to(evidence), known)
    pictured = known is None and evidence.size >= _PICTURED
    picture = picture_of(evidence, pattern.diagonals if pattern else None) if pictured else None
    return Findings(*where, *found, picture)


def explain_shapes(
    actual: View, expected: View, criterion: Criterion, known: Collection[Finder] | None = None
) -> Findings:
    """Why two tensors of different shapes may yet hold the same values."""
    for view in (actual, expected):
        if view.sharded or view.dtype.kind == "other" or not (view.shape and view.size):
            return Findings()
    if known is not None and not known:
        return Findings()
    if actual.dtype.bits != expected.dtype.bits:
        criterion = criterion._replace(bitwise=False)
    evidence = without_pair(_held(actual), _held(expected), criterion)
    found, finder = search.causes_of(evidence, search.for_other_shape(evidence), known)
    if finder is None and known is None and (note := _same_but_for_shape(evidence)):
        return Findings(note=note)
    return Findings(causes=found, finder=finder)


def _same_but_for_shape(evidence: Evidence) -> str | None:
    actual, expected = evidence.stored, evidence.expected
    if actual.size == expected.size:
        pair = Pair(actual.reshape(expected.shape), expected)
        note = "the values match in row-major order: flatten=True"
    elif len(actual.shape) == len(expected.shape):
        common = tuple(map(min, actual.shape, expected.shape))
        pair = Pair(actual.crop(whole(common)), expected.crop(whole(common)))
        slices = ", ".join(f":{size}" for size in common)
        note = f"the values match in the part that both have, [{slices}]"
    else:
        return None
    return note if evidence.passes([(pair, evidence.criterion)]) else None


def _held(view: View) -> View:
    if isinstance(view, ArrayView) or view.layout is not None or view.quantization:
        return view
    room = _HELD if view.sequential else _HELD // 4 if view.device == "cpu" else _DOWNLOADED
    if view.size * view.dtype.carrier.itemsize > room:
        return view
    return ArrayView(view.read(), view.dtype, view.names)
