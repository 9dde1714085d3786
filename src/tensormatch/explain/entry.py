"""Fills in one failure's entry: where, why, and the picture."""

from collections.abc import Collection

from tensormatch.core.boxes import whole
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.pair import Pair
from tensormatch.explain import Failure, causes, patterns
from tensormatch.explain.axes import axes_of
from tensormatch.explain.picture import picture_of
from tensormatch.explain.region import region_of
from tensormatch.explain.trial import Finder, Trial
from tensormatch.explain.where import locate

_PICTURED = 13
"""Fewer values than this are shown as numbers."""
_HELD = 4 << 20
"""Bytes of a lazy side that are read into memory once, where each guess would read them again."""


def locate_only(failure: Failure) -> None:
    """What the tally says, without reading a value."""
    entry, tally = failure.entry, failure.tally
    if tally is not None and tally.mismatched and tally.shape:
        region = region_of(tally, None, failure.criterion)
        entry.where, entry.where_text = locate(axes_of(tally.shape, _names(failure)), region, tally)


def explain(failure: Failure, known: Collection[Finder] | None = None) -> Finder | None:
    """Try every cause, or only the ``known`` finders. Returns the finder that verified one."""
    entry, pair, tally = failure.entry, failure.pair, failure.tally
    actual, expected = failure.actual, failure.expected
    if actual.sharded or expected.sharded or not (expected.shape and actual.size and expected.size):
        locate_only(failure)
        return None
    numeric = "other" not in (actual.dtype.kind, expected.dtype.kind)
    if pair is None or tally is None:
        return _explain_shapes(failure, known) if numeric and actual.shape else None
    if not tally.mismatched:
        return None

    pair = pair.rearranged(_held)
    region = region_of(tally, pair, failure.criterion)
    trial = Trial(pair, failure.criterion, tally, region, _names(failure), failure.verdict)
    words, diagonals = patterns.diagonal(trial) or (patterns.long_period(trial), None)
    entry.where, entry.where_text = locate(trial.axes, region, tally, words)
    finder = None
    if numeric and trial.size > 1:
        entry.causes, finder = causes.causes_of(trial, _chosen(causes.FINDERS, known))
        entry.explained = known is None or finder is not None
    if known is None and trial.size >= _PICTURED:
        entry.picture = picture_of(trial, diagonals)
    return finder


def _explain_shapes(failure: Failure, known: Collection[Finder] | None) -> Finder | None:
    entry, actual, expected = failure.entry, _held(failure.actual), _held(failure.expected)
    trial = causes.without_pair(actual, expected, failure.criterion, expected.names)
    entry.causes, finder = causes.causes_of(trial, _chosen(causes.OTHER_SHAPE, known))
    if finder is None and known is None and (note := _same_but_for_shape(trial)):
        entry.notes.append(note)
    else:
        entry.explained = known is None or finder is not None
    return finder


def _same_but_for_shape(trial: Trial) -> str | None:
    actual, expected = trial.stored, trial.expected
    if actual.size == expected.size:
        pair = Pair(actual.reshape(expected.shape), expected)
        note = "the values match in row-major order: flatten=True"
    elif len(actual.shape) == len(expected.shape):
        common = tuple(map(min, actual.shape, expected.shape))
        pair = Pair(actual.crop(whole(common)), expected.crop(whole(common)))
        note = (
            f"the values match in the part that both have, [{', '.join(f':{n}' for n in common)}]"
        )
    else:
        return None
    return note if trial.passes([(pair, trial.criterion)]) else None


def _chosen(finders: tuple[Finder, ...], known: Collection[Finder] | None) -> Collection[Finder]:
    return finders if known is None else [finder for finder in finders if finder in known]


def _held(view: View) -> View:
    small = view.size * view.dtype.carrier.itemsize <= (
        _HELD if view.device == "cpu" else _HELD >> 4
    )
    if isinstance(view, ArrayView) or view.layout is not None or not small:
        return view
    held = ArrayView(view.read(), view.dtype, view.names)
    held.encoding = view.encoding
    return held


def _names(failure: Failure) -> tuple[str | None, ...]:
    return failure.entry.names or failure.expected.names
