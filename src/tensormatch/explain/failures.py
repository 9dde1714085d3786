"""Explains the failures of a comparison: where each one's mismatches lie, why, and a picture."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import whole
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.explain import Failure
from tensormatch.explain.causes import search
from tensormatch.explain.evidence import Evidence, Finder, without_pair
from tensormatch.explain.picture import picture_of
from tensormatch.explain.where import patterns
from tensormatch.explain.where.axes import axes_of
from tensormatch.explain.where.describe import locate
from tensormatch.explain.where.region import region_of
from tensormatch.report.findings import Cause, Picture, Where

_IN_FULL = 24
"""This many failures, the worst, get every cause tried and a picture."""
_WORK = 1 << 32
"""On further tensors, only the causes found so far are tried, up to this many values in all."""
_SETUP = 1 << 21
"""The fixed cost of explaining a tensor, counted in values."""
_PICTURED = 13
"""The fewest values that get a picture. A report prints smaller tensors in full."""
_HELD, _DOWNLOADED = 8 << 20, 256 << 10
"""The most bytes that are copied from a file or a device once, to save each guess a read."""


class _Findings(NamedTuple):
    where: list[Where] | None = None
    where_text: str | None = None
    causes: list[Cause] | None = None
    """``None`` if they were not looked for."""
    finder: Finder | None = None
    """The finder whose cause was verified."""
    picture: Picture | None = None
    note: str | None = None


@np.errstate(all="ignore")
def explain_all(failures: Sequence[Failure]) -> None:
    """Fill in the findings of each failure's entry, within a bound on the total work.

    The failures must be sorted worst first.
    """
    known: set[Finder] = set()
    work = _WORK
    for place, failure in enumerate(failures):
        cost = failure.expected.size + _SETUP
        if place < _IN_FULL:
            finder = _fill(failure, None)
            known |= {finder} if finder else set()
        elif cost <= work:
            work -= cost
            _fill(failure, known)
        else:
            _fill(failure, ())


def _fill(failure: Failure, known: Collection[Finder] | None) -> Finder | None:
    """Explain one failure in its entry. Returns the finder of its verified cause, if any."""
    entry, actual, expected, criterion, pair, statistics, verdict = failure
    if pair is None or statistics is None:
        found = _explain_shapes(actual, expected, criterion, known)
    else:
        found = _explain_values(pair, criterion, statistics, entry.names, verdict, known)
    entry.where, entry.where_text = found.where or [], found.where_text
    entry.causes, entry.explained = found.causes or [], found.causes is not None
    entry.picture = found.picture
    if found.note:
        entry.notes.append(found.note)
    return found.finder


def _explain_values(
    pair: Pair,
    criterion: Criterion,
    statistics: Statistics,
    names: Names | None = None,
    verdict: Criterion | None = None,
    known: Collection[Finder] | None = None,
) -> _Findings:
    """Where and why a scanned pair has mismatches under ``criterion``.

    ``verdict`` is the criterion that failed, if it also limits the tensor as a whole. With
    ``known``, only those finders are tried; if there are none, no value is read.
    """
    actual, expected, names = pair.actual, pair.expected, names or pair.expected.names
    if not statistics.mismatched or expected.size == 1:
        return _Findings()
    if actual.sharded or expected.sharded or (known is not None and not known):
        region = region_of(statistics, None, criterion)
        return _Findings(*locate(axes_of(statistics.shape, names), region, statistics))

    if statistics.mismatched > 1:
        pair = pair.rearranged(_in_memory)
    streamed = pair.actual.sequential or pair.expected.sequential
    region = region_of(statistics, None if streamed else pair, criterion)
    evidence = Evidence(pair, criterion, statistics, region, names, verdict)
    pattern = patterns.recognized(evidence)
    evidence.triangular = pattern is not None and pattern.triangular
    where = locate(evidence.axes, patterns.sharpened(evidence), statistics, pattern)
    found = search.causes_of(evidence, search.finders_for(evidence), known)
    pictured = known is None and evidence.size >= _PICTURED
    picture = picture_of(evidence, pattern.diagonals if pattern else None) if pictured else None
    return _Findings(*where, *found, picture)


def _explain_shapes(
    actual: View, expected: View, criterion: Criterion, known: Collection[Finder] | None = None
) -> _Findings:
    """Why two tensors of different shapes may yet hold the same values."""
    for view in (actual, expected):
        if view.sharded or view.dtype.kind == "other" or not (view.shape and view.size):
            return _Findings()
    if known is not None and not known:
        return _Findings()
    if actual.dtype.bits != expected.dtype.bits:
        criterion = criterion._replace(bitwise=False)
    evidence = without_pair(_in_memory(actual), _in_memory(expected), criterion)
    found, finder = search.causes_of(evidence, search.finders_for_shapes(evidence), known)
    if finder is None and known is None and (note := _same_but_for_shape(evidence)):
        return _Findings(note=note)
    return _Findings(causes=found, finder=finder)


def _same_but_for_shape(evidence: Evidence) -> str | None:
    """A note if the values match once flattened, or once cropped to a common shape."""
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


def _in_memory(view: View) -> View:
    """A copy of ``view`` in host memory if it is small and slow to read, or else ``view``."""
    if isinstance(view, ArrayView) or view.layout is not None or view.quantization:
        return view
    room = _HELD if view.sequential else _HELD // 4 if view.device == "cpu" else _DOWNLOADED
    if view.size * view.dtype.carrier.itemsize > room:
        return view
    return ArrayView(view.read(), view.dtype, view.names)
