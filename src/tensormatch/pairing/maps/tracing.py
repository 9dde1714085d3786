"""Traces the mismatches in a built tensor to their sources, and finds what is there instead."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import with_item
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.grouping import grouped
from tensormatch.core.typos import nearest_key
from tensormatch.core.view import ArrayView, View
from tensormatch.engine.fingerprints import is_readable
from tensormatch.pairing.maps import steps
from tensormatch.pairing.maps.applying import Applied, in_ranges, in_short, selected
from tensormatch.pairing.maps.building import Built, build
from tensormatch.pairing.maps.lines import Lines, Match, line_axes
from tensormatch.pairing.maps.rules import Source, Zeros
from tensormatch.report.entry import Entry
from tensormatch.report.findings import Cause

Differs = Callable[[str, View, View], bool]
"""Whether two parts of the pair at a path differ, by that path's options."""

_ENTRIES = 24
"""The most failures that are traced."""
_PLACES = 3
"""The most places that are described in one tensor."""
_RULES = 3
"""The most rules that are said to be misnamed."""
_BUDGET = 1 << 28
"""The most values of expected that are searched in one report."""


class Place(NamedTuple):
    """The part of a built tensor that one source fills: its indices along each axis."""

    indices: list[np.ndarray]
    key: str | None
    """The source's key, or ``None`` for padding."""


def trace(applied: Applied, entries: list[Entry], differs: Differs) -> None:
    """Add the sources of each failure among ``entries``, and what its places hold instead."""
    search = _Search(applied)
    failures = [entry for entry in entries if not entry.ok and entry.path in applied.built]
    for number, entry in enumerate(failures):
        built, actual = applied.built[entry.path], applied.actual.get(entry.path)
        mismatch = entry.worst or entry.first_nonfinite
        traceable = isinstance(actual, View) and actual.shape == built.view.shape
        if number >= _ENTRIES or not traceable or mismatch is None or not mismatch.at:
            entry.notes.append(f"built from {in_short(applied.origins(entry.path))}")
            continue
        assert isinstance(actual, View)
        held, described = [], 0
        for place in _places(applied, built, mismatch.at):
            part = selected(actual, place.indices)
            if not differs(entry.path, part, selected(built.view, place.indices)):
                continue
            where = _in_words(place.indices, actual.shape)
            source = _source(applied, built, place)
            entry.notes.append(f"{where or 'it'} should hold {source}")
            if found := search.contents(part, built, place.key, source):
                held.append(f"{where} hold {found}" if where else f"it holds {found}")
            if (described := described + 1) == _PLACES:
                break
        if held:
            entry.causes.insert(0, Cause("source", True, "; ".join(held)))


def misnamed_rules(applied: Applied, unpaired: list[Entry]) -> Iterator[str]:
    """A line for each rule that builds only missing tensors, under keys like unexpected ones."""
    missing = {entry.path for entry in unpaired if entry.status == "missing" and not entry.ok}
    unexpected = [entry.path for entry in unpaired if entry.status == "unexpected"]
    rules = grouped(applied.built.values(), lambda built: built.rule.actual)
    unmatched = [
        group[0] for group in rules.values() if all(built.key in missing for built in group)
    ]
    for built in unmatched[:_RULES]:
        if hint := nearest_key(built.key, unexpected):
            yield f"actual has no key like the map's {built.rule.actual!r}{hint}"


def _rebuilt(built: Built, stand_ins: dict[str, View]) -> View:
    """``built`` again, from other tensors of its sources' shapes, and without arithmetic."""
    sources = tuple(
        each if isinstance(each, Zeros) else _without_arithmetic(each)
        for each in built.rule.sources
    )
    again = build(built.rule._replace(sources=sources), stand_ins)
    return next(each.view for each in again if each.key == built.key)


def _without_arithmetic(source: Source) -> Source:
    return source._replace(multiply=1, divide=1, add=0, function=None, dtype=None)


def _places(applied: Applied, built: Built, point: tuple[int, ...]) -> Iterator[Place]:
    """The place of the source at ``point``, and then of those that lie in line with it."""
    keys = list(dict.fromkeys(use.key for use in built.uses))
    numbers = {key: steps.numbered(applied.sources[key].shape, n) for n, key in enumerate(keys, 1)}
    labels = _rebuilt(built, numbers)
    points = {int(labels.item(point)): point}
    for axis, line in enumerate(_lines_through(labels, point)):
        for label, first in zip(*np.unique(line, return_index=True), strict=True):
            points.setdefault(int(label), with_item(point, axis, int(first)))
    for label, at in points.items():
        indices = [np.flatnonzero(line == label) for line in _lines_through(labels, at)]
        yield Place(indices, keys[label - 1] if label else None)


def _lines_through(view: View, point: tuple[int, ...]) -> Iterator[np.ndarray]:
    for axis, size in enumerate(view.shape):
        points = [np.full(size, at) for at in point]
        points[axis] = np.arange(size)
        yield view.take(tuple(points))


def _source(applied: Applied, built: Built, place: Place) -> str:
    """The tensor that should fill ``place``, with the rows or columns if it is only some."""
    if place.key is None:
        return "zeros"
    shape = applied.sources[place.key].shape
    others = {use.key: steps.numbered(applied.sources[use.key].shape, 0) for use in built.uses}
    corner = tuple(int(at[0]) for at in place.indices)
    taken = []
    for axis, size in enumerate(shape):
        counting = np.arange(size).reshape([-1 if at == axis else 1 for at in range(len(shape))])
        ruler = ArrayView(counting, DTYPES["int64"]).broadcast(shape)
        lines = _lines_through(_rebuilt(built, others | {place.key: ruler}), corner)
        first, *rest = [line[at] for line, at in zip(lines, place.indices, strict=True)]
        for line in rest:  # An axis that was split moves along several of the new axes.
            first = np.add.outer(np.unique(first), np.unique(line - line[0]))
        taken.append(np.unique(first))
    where = _in_words(taken, shape)
    return f"{where} of {place.key}" if where else place.key


def _in_words(indices: list[np.ndarray], shape: tuple[int, ...]) -> str:
    """Such as ``rows 512:640``. It is empty for a whole tensor."""
    partial = [axis for axis, size in enumerate(shape) if len(indices[axis]) < size]
    if len(shape) <= 2:
        nouns = ("rows", "columns") if len(shape) == 2 else ("values",)
        return " and ".join(f"{nouns[axis]} {in_ranges(indices[axis])}" for axis in partial)
    return " and ".join(f"slices {in_ranges(indices[axis])} of axis {axis}" for axis in partial)


class _Search:
    """Looks among expected's tensors for the lines of a part of actual, within one budget."""

    def __init__(self, applied: Applied) -> None:
        self.sources = {key: view for key, view in applied.sources.items() if is_readable(view)}
        self.lines = Lines()

    def contents(self, part: View, built: Built, wanted: str | None, source: str) -> str | None:
        """What ``part`` holds in place of the tensor ``wanted``, if all its lines can be found.

        ``source`` is the part of that tensor which it should hold, in words.
        """
        if not is_readable(part):
            return None
        own = Lines()
        holders: dict[int, list[str]] = {axis: [] for axis in line_axes(part.shape)}
        found: dict[int, np.ndarray] = {}
        for key in self._likely_first(built, wanted):
            if self.lines.hashed > _BUDGET and not self.lines.has(self.sources[key]):
                continue
            for match in self.lines.shared(part, self.sources[key], own):
                known = found.setdefault(match.axis, match.actual == 0)
                new = np.isin(match.actual, match.expected) & ~known
                if new.any():
                    holders[match.axis].append(key)
                    known |= new
                    if known.all():
                        keys, view = holders[match.axis], self.sources[key]
                        moved = keys == [wanted] and _other_part(key, view, match, source)
                        return moved or _instead(keys, wanted, built)
        return None

    def _likely_first(self, built: Built, wanted: str | None) -> list[str]:
        """The wanted source, the rule's others, and then the keys that are most like it."""
        used, words = {use.key for use in built.uses}, set(_words(wanted or ""))
        return sorted(
            self.sources,
            key=lambda key: (key != wanted, key not in used, len(words ^ set(_words(key)))),
        )


def _other_part(key: str, view: View, match: Match, wanted: str) -> str | None:
    """Such as ``rows 64:96 of qkv, not rows 32:64``, if actual has other lines than ``wanted``."""
    indices = [np.unique(at) for at in np.nonzero(np.isin(match.expected, match.actual))]
    indices[match.source_axis] = np.arange(view.shape[match.source_axis])
    held, wanted = _in_words(indices, view.shape), wanted.removesuffix(f" of {key}")
    is_sure = match.actual.all()  # Lines of zeros could come from anywhere.
    return f"{held} of {key}, not {wanted}" if is_sure and held not in ("", wanted) else None


def _words(key: str) -> list[str]:
    return re.split(r"[./]", key)


def _instead(holders: list[str], wanted: str | None, built: Built) -> str:
    if holders == [wanted]:
        if any(s != _without_arithmetic(s) for key, s in built.uses if key == wanted):
            return f"values of {wanted}, but without the rule's arithmetic"
        return f"values of {wanted}, but from other places in it"
    if wanted in holders:
        return f"a mix of {in_short(holders)}"
    return f"{in_short(holders)}, not {wanted or 'zeros'}"
