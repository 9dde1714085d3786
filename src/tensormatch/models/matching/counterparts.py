"""Chooses the port's counterpart of each site: from a paired call, or else by its values."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from tensormatch.core.grouping import grouped
from tensormatch.core.view import View
from tensormatch.models.matching.layouts import (
    PLAIN,
    is_channels_last,
    keeps_positions,
    regroups_tokens,
)
from tensormatch.models.matching.lookup import RELATED, Match, Pool, Wanted, best_of, kind_of
from tensormatch.models.matching.sites import Place, Site
from tensormatch.models.traces.samples import Sample
from tensormatch.models.traces.trace import Slot, Trace, Value

FEW = 16
"""A tensor with fewer values than this may resemble another by chance."""
_NEAR = 0.1
"""A value of the right size with this score is better than any part of a larger one."""
_WINDOW, _SCANNED = 6, 96
"""Parts are sought in this many fitting values, among this many that follow a site's sources."""
_TIED = 1.05


class Counterparts:
    """Searches one trace."""

    def __init__(self, trace: Trace, renamed: Callable[[str], str] = str) -> None:
        self.trace, self.pool = trace, Pool(trace.values)
        values = trace.values if trace.outputs is None else ()
        self._saved = {renamed(value.origin): value.slot for value in values if value.slot}

    def in_call(self, wanted: Mapping[str, Wanted], slots: Mapping[str, Slot]) -> dict[str, Slot]:
        """Pair the arguments, or the results, of two paired calls.

        Tensors of one size pair only if both calls have equally many of them. Otherwise the port
        splits the work differently, as when it passes its residual separately.
        """
        paired: dict[str, Slot] = {}
        for own, offered in _by_size(wanted, slots):
            if len(own) == len(offered):
                paired |= self._nearest_first(own, offered)
        return {part: slot for part, slot in paired.items() if _can_face(wanted[part], slot.value)}

    def in_result(self, wanted: Mapping[str, Wanted], slots: Mapping[str, Slot]) -> dict[str, Slot]:
        """Pair the outputs of two whole models: by name, in order, and else by value."""
        paired = {part: slots[part] for part in _in_both(wanted, slots)} | _first(wanted, slots)
        taken = set(paired.values())
        own = {part: each for part, each in wanted.items() if part not in paired}
        offered = {part: slot for part, slot in slots.items() if slot not in taken}
        for of_size, slots_of_size in _by_size(own, offered):
            outer = [part for part in of_size if "." not in part]
            port_outer = [part for part in slots_of_size if "." not in part]
            is_only_output = len(slots) == len(port_outer) == 1
            if len(outer) == len(port_outer) or is_only_output:
                for part, other in zip(outer, port_outer, strict=False):
                    paired[part] = slots_of_size.pop(other)
                    del of_size[part]
            paired |= self._nearest_first(of_size, slots_of_size)
        # Outputs in the same place with different sizes are a finding, and not side outputs.
        taken = set(paired.values())
        for part, other in _in_line(list(wanted), list(slots)):
            if part not in paired and slots[other] not in taken and "." not in part:
                paired[part] = slots[other]
        for other, slot in slots.items():
            left = (part for part in wanted if part not in paired and slot not in paired.values())
            alike = (p for p in left if _is_misshapen(other, slot.value.view, p, wanted[p].view))
            paired |= dict.fromkeys(islice(alike, 1), slot)
        return paired

    def by_key(self, place: Place, wanted: Mapping[str, Wanted]) -> dict[str, Slot]:
        """Pair a mapping's values by the keys of a recording. Only a cache may differ in size."""
        paired, public, saved = {}, public_parts(wanted), self._saved
        for part, each in wanted.items():
            slot = saved.get(str(place._replace(key=place.key._replace(part=part))))
            if place.kind == "result" and part not in public:
                slot = slot or (saved.get(part) if _is_name(part) else None)
            elif slot and _group(slot.value.view) != _group(each.view):
                continue
            if slot and _can_face(each, slot.value):
                paired[part] = slot
        return paired

    def facing(self, wanted: Wanted, value: Value, site: Site, any_order: bool) -> Match:
        """A paired value as it stands if it has the wanted shape, and else in its best layout.

        A model's own outputs may only have their tokens flattened or their channels last, unless
        ``any_order`` is set. What lies deeper, as in a cache, may also be transposed or padded.
        """
        own, shape = value.view.shape, wanted.shape
        is_inner = site.place.kind == "result" and not site.is_public
        found = (
            (self.reordering(wanted, value) or self._padded(wanted, value)) if is_inner else None
        )
        if found and found.layout and keeps_positions(found.layout):
            return found
        if is_inner and own == shape and self._saved and value.view.size:
            return self.pool.scored(wanted, value, PLAIN)  # The layer that made it may be as near.
        if own == shape or value.view.size != wanted.view.size:
            return Match(value, PLAIN if own == shape else None, 0.0)
        matches = self.pool.rearranged(wanted, value)
        best = best_of(matches)
        match = best if best and best.score < RELATED else matches[0]
        flattened = match.layout == PLAIN and regroups_tokens(own, shape)
        usual = flattened or is_channels_last(match.layout or PLAIN, own, shape)
        return match if usual or any_order or not site.is_public else Match(value, None, 0.0)

    def _padded(self, wanted: Wanted, value: Value) -> Match | None:
        """The part of ``value`` that has the wanted values, if the rest is zero: a static cache."""
        is_larger = value.view.size > wanted.view.size
        best = best_of(self.pool.within(wanted, value)) if is_larger else None
        if best is None:
            return None
        inside, whole = (view.values() for view in (best.facing(wanted.shape), value.view))
        return best if np.count_nonzero(inside) == np.count_nonzero(whole) else None

    def reordering(self, wanted: Wanted, value: Value) -> Match | None:
        """A layout other than the plain one in which ``value`` has the wanted values."""
        view = value.view
        if view.size != wanted.view.size or view.size < FEW or isinstance(view, Sample):
            return None
        best = best_of([*self.pool.rearranged(wanted, value), *self.pool.within(wanted, value)])
        return best if best and best.score < _NEAR and best.layout != PLAIN else None

    def by_value(self, wanted: Wanted, cursor: int, hints: Iterable[Value] = ()) -> Match | None:
        """The port's nearest value, if it is related. ``hints`` may hold it as a part."""
        is_few = wanted.view.size < FEW  # But a mapping's result can be found in no other way.
        if wanted.kind == "other" or not wanted.view.size or (is_few and self.trace.outputs):
            return None
        best = self.pool.nearest(wanted)
        if is_few:
            return best if best and best.score < _NEAR else None
        if wanted.kind == "float":
            whole = (value for value in hints if not isinstance(value.view, Sample))
            for value in chain(whole, self._following(wanted, cursor)):
                if best and best.score < _NEAR:
                    break
                best = best_of([best, *filter(self._is_credible, self.pool.within(wanted, value))])
        return best if best and best.score < RELATED else None

    def _is_credible(self, part: Match) -> bool:
        """Of the many channels in a mapping, some few resemble any others by chance."""
        if self.trace.outputs is not None or part.score < _NEAR:
            return True
        assert part.layout and part.layout.via and part.layout.picked
        channels = len(part.layout.picked)
        return channels >= FEW or channels * FEW > part.layout.via[1]

    def as_last_token(self, wanted: Wanted) -> Match | None:
        """As `by_value`, but among values that hold one token only."""
        shapes = ((value, value.view.shape or (1,)) for value in self.trace.values)
        rows = math.prod(wanted.shape[:-1])
        values = [value for value, shape in shapes if rows in (math.prod(shape[:-1]), shape[-1])]
        return Counterparts(Trace(values=values)).by_value(wanted, -1)

    def _following(self, wanted: Wanted, cursor: int) -> Iterator[Value]:
        """The next few values that are large enough. A mapping has no order, so there all count."""
        values = self.trace.values
        ordered = self.trace.outputs is not None
        later = values[cursor + 1 : cursor + 1 + _SCANNED] if ordered else values
        last = max(wanted.shape[-1:], default=1)
        rows = wanted.view.size // last
        fitting = (v for v in later if v.view.size >= wanted.view.size and not v.view.size % rows)
        if ordered:
            return islice(fitting, _WINDOW)
        return (value for value in fitting if value.view.size > wanted.view.size)

    def _nearest_first(self, own: dict[str, Wanted], offered: dict[str, Slot]) -> dict[str, Slot]:
        if len(own) == len(offered) == 1:
            return dict(zip(own, offered.values(), strict=True))
        ranked = []
        for place, (part, wanted) in enumerate(own.items()):
            for other_place, slot in enumerate(offered.values()):
                whole = not isinstance(slot.value.view, Sample) and wanted.view.size
                best = best_of(self.pool.rearranged(wanted, slot.value)) if whole else None
                score = round(best.score, 9) if best and best.score < RELATED else math.inf
                ranked.append((score, abs(place - other_place), part, slot))
        paired: dict[str, Slot] = {}
        taken = set()
        for _, _, part, slot in sorted(ranked, key=lambda item: item[:2]):
            if part not in paired and slot not in taken:
                paired[part] = slot
                taken.add(slot)
        return paired


def mutual(sites: Sequence[Site], score: Callable[[Site], Match | None]) -> set[Place]:
    """The sites that are the nearest, or as near as any, to the value that is nearest to them.

    A part that is not near also competes with the sites that take the whole value: one pixel
    resembles the mean of a few.
    """
    found = {site: match for site in sites if (match := score(site)) and not site.follows}
    best: dict[tuple[Value, int] | Value, float] = defaultdict(lambda: math.inf)
    for site, match in found.items():
        best[match.part] = min(best[match.part], match.score)
        if match.value.view.size == site.size:
            best[match.value] = min(best[match.value], max(match.score, _NEAR))
    return {
        site.place
        for site, match in found.items()
        if match.score <= _TIED * min(best[match.part], best[match.value])
    }


def _can_face(wanted: Wanted, value: Value) -> bool:
    """The points of a sample lie elsewhere in any other layout."""
    whole = not isinstance(value.view, Sample) and not isinstance(wanted.view, Sample)
    return whole or value.view.shape == wanted.shape


def public_parts(parts: Collection[str]) -> set[str]:
    """The outputs of a model that lie no deeper in its result than the first one does."""
    depth = next(iter(parts), "").count(".")
    return {part for part in parts if part.count(".") <= depth}


def _in_both(own: Collection[str], offered: Collection[str]) -> Iterator[str]:
    """The parts with one meaning on both sides: names, and places in containers of one form."""
    ours, theirs = (grouped(parts, lambda part: part.partition(".")[0]) for parts in (own, offered))
    for outer, parts in ours.items():
        is_alike = set(parts) == set(theirs.get(outer, ())) != {outer}
        yield from (part for part in parts if part in offered and (is_alike or _is_name(part)))


def _first(wanted: Mapping[str, Wanted], slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """The first items of two tuples pair if they can, though a later one may be nearer."""
    part, other = (next((p for p in parts if p in ("", "0")), None) for parts in (wanted, slots))
    if (
        part is None
        or other is None
        or _group(wanted[part].view) != _group(slots[other].value.view)
    ):
        return {}
    return {part: slots[other]}


def _in_line(own: list[str], offered: list[str]) -> Iterator[tuple[str, str]]:
    """The parts whose places correspond: all, or all outside of containers, or else the first."""
    outer, port_outer = ([part for part in parts if "." not in part] for parts in (own, offered))
    if len(own) == len(offered):
        return zip(own, offered, strict=True)
    if len(outer) == len(port_outer) and not any(map(_is_name, (*outer, *port_outer))):
        return zip([*own[:1], *outer], [*offered[:1], *port_outer], strict=False)
    return zip(own[:1], offered[:1], strict=False)


def _is_misshapen(part: str, view: View, own_part: str, own: View) -> bool:
    """Whether an output without a partner is that one of the reference, but for its shape."""
    if part.partition(".")[2] != own_part.partition(".")[2] or kind_of(view) != kind_of(own):
        return False
    if view.shape[-1:] == own.shape[-1:]:
        return not ("." in part and _is_name(part) and _is_name(own_part))
    is_placed = part.isdecimal() and own_part.isdecimal()
    return is_placed and len(view.shape) == len(own.shape) and view.shape[:-1] == own.shape[:-1]


def _group(view: View) -> tuple[str, int]:
    return kind_of(view), view.size


def _is_name(part: str) -> bool:
    return bool(part) and not part.partition(".")[0].isdecimal()


def _by_size(
    wanted: Mapping[str, Wanted], slots: Mapping[str, Slot]
) -> Iterator[tuple[dict[str, Wanted], dict[str, Slot]]]:
    groups: dict[tuple[str, int], tuple[dict[str, Wanted], dict[str, Slot]]] = {}
    for part, each in wanted.items():
        groups.setdefault(_group(each.view), ({}, {}))[0][part] = each
    for part, slot in slots.items():
        if (key := _group(slot.value.view)) in groups:
            groups[key][1][part] = slot
    return iter(groups.values())
