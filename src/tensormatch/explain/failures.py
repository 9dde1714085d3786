"""Explains the failures of a comparison: where each one's mismatches lie, why, and a picture."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensormatch.core.boxes import whole
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.fingerprints import NearestIndex
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.explain import Failure, advice, noise
from tensormatch.explain.causes import search
from tensormatch.explain.causes.arithmetic import factor_would_help
from tensormatch.explain.claims import Finder
from tensormatch.explain.evidence import Check, Evidence, Lookalikes, without_pair
from tensormatch.explain.picture import picture_of
from tensormatch.explain.sample import rounding_of
from tensormatch.explain.where import patterns
from tensormatch.explain.where.axes import axes_of
from tensormatch.explain.where.describe import Place, locate
from tensormatch.explain.where.region import region_of
from tensormatch.report.entry import Entry
from tensormatch.report.words import number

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
_MANY = 16
"""This many mismatches do not keep to one part of a tensor by chance."""

_Known = Collection[Finder] | None
"""The only finders to try, or ``None`` for all. If there are none, no value is read."""


@np.errstate(all="ignore")
def explain_all(failures: Sequence[Failure], expected: Mapping[str, object]) -> None:
    """Fill in the findings of each failure's entry, within a bound on the total work.

    The failures must be sorted worst first. ``expected`` has every expected leaf, by its path.
    """
    index = NearestIndex(expected)
    known: set[Finder] = set()
    work = _WORK
    for place, failure in enumerate(failures):
        cost, lookalikes = failure.expected.size + _SETUP, partial(_lookalikes, index, failure)
        if place < _IN_FULL:
            if finder := _explain(failure, lookalikes, None):
                known.add(finder)
        elif cost <= work:
            work -= cost
            _explain(failure, lookalikes, known)
        else:
            _explain(failure, lookalikes, ())


def _lookalikes(index: NearestIndex, failure: Failure) -> Iterator[tuple[str, View]]:
    return index.nearest(failure.actual, other_than=failure.entry.path)


def _explain(failure: Failure, lookalikes: Lookalikes, known: _Known) -> Finder | None:
    """Explain one failure in its entry. Returns the finder of its verified cause, if any."""
    entry, pair, statistics = failure.entry, failure.pair, failure.statistics
    if pair is None or statistics is None:
        return _explain_shapes(failure, lookalikes, known)
    if not statistics.mismatched:
        return None
    unread = pair.actual.sharded or pair.expected.sharded or (known is not None and not known)
    if unread or pair.expected.size == 1:
        _explain_from_statistics(failure, pair, statistics)
        return None

    if statistics.mismatched > 1:
        pair = pair.rearranged(_in_memory)
    streamed = pair.actual.sequential or pair.expected.sequential
    region = region_of(statistics, None if streamed else pair, failure.criterion)
    names = entry.names or pair.expected.names
    evidence = Evidence(pair, failure.criterion, statistics, region, names, failure.verdict)
    evidence.lookalikes = lookalikes
    place = _locate(evidence)
    entry.where, entry.where_text = place.axes, place.words
    causes, finder = search.causes_of(evidence, search.finders_for(evidence), known)
    entry.causes, entry.explained = causes or [], causes is not None

    if finder is None and not streamed and (gross := noise.gross_errors(evidence)):
        evidence = _explain_gross_errors(entry, gross, place, known) or evidence
    elif not (entry.causes or (place.confined and statistics.mismatched >= _MANY)):
        _advise(entry, evidence)
    if known is None and evidence.size >= _PICTURED:
        entry.picture = picture_of(evidence)
    return finder


def _locate(evidence: Evidence) -> Place:
    evidence.pattern = patterns.recognized(evidence)
    region = patterns.sharpened(evidence)
    return locate(evidence.axes, region, evidence.statistics, evidence.pattern)


def _explain_gross_errors(
    entry: Entry, gross: Evidence, everything: Place, known: _Known
) -> Evidence | None:
    """Explain just the errors that stand above noise. Returns ``gross`` if `where` now has them."""
    place = _locate(gross)
    causes, finder = search.causes_of(gross, search.finders_for(gross), known)
    if causes and finder:  # The tensor would still fail with that fault undone.
        entry.causes = [replace(causes[0], verified=False)]
    elif causes and not entry.causes:
        entry.causes = causes
    if not place.confined or place.axes == everything.axes != []:
        return None
    level = number(100 * gross.elementwise.rtol, 1 if gross.elementwise.rtol < 0.095 else 2)
    rest = f"those are the gross errors, and the other mismatches are off by under about {level}%"
    entry.where, entry.where_text = place.axes, f"{place.part}; {rest}"
    return gross


def _advise(entry: Entry, evidence: Evidence) -> None:
    """Point to rounding and to a tolerance, if nothing suggests a fault."""
    statistics = evidence.statistics
    if not _may_be_noise(evidence.pair, statistics) or not noise.has_only_noise(evidence):
        return
    typical = evidence.sample.typical
    entry.passes_with = advice.passing_options(
        evidence.pair, evidence.criterion, statistics, typical
    )
    found = advice.rounding_hint(statistics, evidence.rounding, evidence.criterion)
    if found and entry.explained:
        entry.causes = [found]


def _may_be_noise(pair: Pair, statistics: Statistics) -> bool:
    if "other" in (pair.actual.dtype.kind, pair.expected.dtype.kind):
        return False
    if not pair.actual.dtype.grid and not pair.expected.dtype.grid and pair.actual.dtype.bits > 16:
        return False  # Wide integers are indices or counts, which nothing rounds.
    return noise.may_be_rounding(statistics, rounding_of(pair.actual, pair.expected).relative)


def _explain_from_statistics(failure: Failure, pair: Pair, statistics: Statistics) -> None:
    """Say what is known without reading a value."""
    entry, suspect = failure.entry, False
    if pair.expected.size > 1:
        axes = axes_of(statistics.shape, entry.names or pair.expected.names)
        place = locate(axes, region_of(statistics, None, failure.criterion), statistics)
        entry.where, entry.where_text = place.axes, place.words
        suspect = statistics.mismatched >= _MANY and (
            place.confined or factor_would_help(statistics)
        )
    if not suspect and _may_be_noise(pair, statistics):
        criterion = failure.verdict or failure.criterion
        rms = statistics.expected_norm / math.sqrt(statistics.count)
        entry.passes_with = advice.passing_options(pair, criterion, statistics, rms)


def _explain_shapes(failure: Failure, lookalikes: Lookalikes, known: _Known) -> Finder | None:
    """Say why two tensors of different shapes may yet hold the same values."""
    entry, actual, expected, criterion, *_ = failure
    for view in (actual, expected):
        if view.sharded or view.dtype.kind == "other" or not (view.shape and view.size):
            return None
    if known is not None and not known:
        return None
    if actual.dtype.bits != expected.dtype.bits:
        criterion = criterion._replace(bitwise=False)
    evidence = without_pair(_in_memory(actual), _in_memory(expected), criterion)
    evidence.lookalikes = lookalikes
    causes, finder = search.causes_of(evidence, search.finders_for_shapes(evidence), known)
    if finder is None and known is None and (note := _same_but_for_shape(evidence)):
        entry.notes.append(note)
    else:
        entry.causes, entry.explained = causes or [], causes is not None
    return finder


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
    return note if evidence.passes([Check(pair, evidence.criterion)]) else None


def _in_memory(view: View) -> View:
    """A copy of ``view`` in host memory if it is small and slow to read, or else ``view``."""
    if isinstance(view, ArrayView) or view.layout is not None or view.quantization:
        return view
    room = _HELD if view.sequential else _HELD // 4 if view.device == "cpu" else _DOWNLOADED
    if view.size * view.dtype.carrier.itemsize > room:
        return view
    return ArrayView(view.read(), view.dtype, view.names)
