"""Finds the rules that fit the values, but look like a converter's faults."""

import itertools
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from tensormatch.pairing.inference.copies import Tensors
from tensormatch.pairing.inference.drafts import Draft, Evidence, frozen
from tensormatch.pairing.maps.applying import in_ranges
from tensormatch.pairing.maps.rules import Take
from tensormatch.pairing.names import contradiction, look_swapped, may_be_tied, module_roles

Suspect = tuple[Draft, str]
"""A draft for a single layer, and the reason to doubt it."""


def suspects(tensors: Tensors, drafts: list[Draft]) -> dict[Evidence, str]:
    """The first reason to doubt each of the layers in ``drafts``, as a sentence."""
    singles = [single for draft in drafts for single in draft.singles]
    firsts = [draft.singles[0] for draft in drafts]
    found = itertools.chain(
        _reordered(singles),
        ((single, single.shown.flaw) for single in singles if single.shown.flaw),
        _unlike_the_others(tensors, singles),
        _crossed(drafts),
        _misnamed(firsts),
        _swapped(firsts),
        _used_twice(tensors, singles),
    )
    reasons: dict[Evidence, str] = {}
    for single, reason in found:
        reasons.setdefault(single.shown, f"{single.shown.actual[0]}: {reason}")
    return reasons


def out_of_order(singles: Iterable[Draft]) -> Iterator[tuple[Draft, Draft]]:
    """Neighboring layers, experts or ranks whose sources come in the opposite order."""
    rows: dict[Hashable, list[Draft]] = {}
    for single in singles:
        numbers = single.constants[: len(single.stems[0].widths)]
        for position in range(len(numbers)):
            others = numbers[:position], numbers[position + 1 :]
            rows.setdefault((single.stems[:2], others), []).append(single)
    for row in rows.values():
        row.sort(key=lambda single: single.constants)
        pairs = itertools.pairwise(row)
        yield from ((one, other) for one, other in pairs if one.shown.start > other.shown.start)


def _reordered(singles: list[Draft]) -> Iterator[Suspect]:
    for one, other in out_of_order(singles):
        source, earlier = one.shown.sources[0], other.shown.sources[0]
        if source == earlier:
            source, earlier = f"a later part of {source}", "an earlier one"
        yield one, f"out of order: it holds {source}, and {other.shown.actual[0]} holds {earlier}"


def _crossed(drafts: list[Draft]) -> Iterator[Suspect]:
    """Layers that go to the stages in turn, as four do whose middle two were exchanged."""
    for draft in drafts:
        places: dict[tuple[int, str], int] = {}
        for at, (owner, number) in enumerate(zip(draft.owners, draft.numbers, strict=True)):
            places |= {(owner, name): at for name, _ in number.terms}
        for number, owner in itertools.product(draft.numbers, set(draft.owners)):
            order = [places[owner, name] for name, _ in number.terms if (owner, name) in places]
            if order != sorted(order):
                yield draft.singles[0], f"out of order: its layers count as {number}"


def _unlike_the_others(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Layers of one weight that are made in different ways, where none was enough of a majority."""
    weights: dict[Hashable, dict[Hashable, list[Draft]]] = {}
    for single in singles:
        ways = weights.setdefault((single.stems[0], single.shown.shapes, single.shown.takes[0]), {})
        ways.setdefault((single.stems, frozen(single.body)), []).append(single)

    def layers(way: list[Draft]) -> set[tuple[int, ...]]:
        return {tensors.expected_names[single.shown.sources[0]].numbers for single in way}

    for ways in weights.values():
        usual, *others = sorted(ways.values(), key=len, reverse=True)
        stem = usual[0].stems[1]
        for way in others:
            numbers = min(layers(way))
            could_be = len(numbers) == len(stem.widths) and stem.key(numbers) in tensors.expected
            # If both ways draw on one layer, actual's number tells two weights of it apart.
            if could_be and layers(way).isdisjoint(layers(usual)):
                yield way[0], f"it is not made in the same way as {usual[0].shown.actual[0]}"


def _misnamed(singles: list[Draft]) -> Iterator[Suspect]:
    """Names that contradict the values. A fused tensor may be named after any one of its parts."""
    takers: dict[str, list[Draft]] = {}
    for single in sorted(singles, key=lambda single: single.shown.start):
        takers.setdefault(single.shown.sources[0], []).append(single)
    for source, sharing in takers.items():
        keys = [single.shown.actual[0] for single in sharing]
        is_split = all(single.shown.start != sharing[0].shown.start for single in sharing[1:])
        if is_split and (order := _other_order(source, keys)):
            yield sharing[0], f"{order[0]} comes before {order[1]} in {source}, against its name"
        for single, key in zip(sharing, keys, strict=True):
            sources = list(dict.fromkeys(single.shown.sources))
            pairs = itertools.product(keys if is_split else [key], sources)
            if all(itertools.starmap(contradiction, pairs)):
                yield single, str(contradiction(key, source))
            if order := _other_order(key, sources):
                yield single, f"it holds {order[0]} before {order[1]}, against its name"


def _other_order(fused: str, parts: list[str]) -> tuple[str, str] | None:
    """Two of ``parts`` that stand in another order than a name such as ``qkv`` gives them."""
    named = module_roles(fused)
    places = [
        (named.index(roles[0]), part)
        for part in parts
        if len(roles := module_roles(part)) == 1 and roles[0] in named
    ]
    firsts = dict(reversed(places))
    order = dict.fromkeys(place for place, _ in places)
    wrong = (pair for pair in itertools.pairwise(order) if pair[0] > pair[1])
    return next(((firsts[one], firsts[other]) for one, other in wrong), None)


def _swapped(singles: list[Draft]) -> Iterator[Suspect]:
    by_shapes: dict[Hashable, list[Draft]] = {}
    for single in singles:
        by_shapes.setdefault(single.shown.shapes, []).append(single)
    for group in by_shapes.values():
        for one, other in itertools.combinations(group[:256], 2):
            pairs = [(each.shown.actual[0], each.shown.sources[0]) for each in (one, other)]
            if look_swapped(*pairs):
                swap = f"it holds {pairs[0][1]}, and {pairs[1][0]} holds {pairs[1][1]}"
                yield one, f"the names say the opposite: {swap}"


def _used_twice(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Values with two places, other than replicas on ranks and tied embeddings."""
    uses: dict[str, list[tuple[Draft, Take | None]]] = {}
    for single in singles:
        for key, take in zip(single.shown.sources, single.shown.takes, strict=True):
            uses.setdefault(key, []).append((single, take))
    for source, users in uses.items():
        shape = tensors.expected[source].shape
        for (one, take), (other, other_take) in itertools.combinations(users[:256], 2):
            keys = one.shown.actual[0], other.shown.actual[0]
            if one.stems[0] != other.stems[0] and may_be_tied([source, *keys]):
                continue
            if (shared := _overlap(take, other_take, shape)) is not None:
                yield other, f"used twice: {source}{shared} is also in {keys[0]}"


def _overlap(one: Take | None, other: Take | None, shape: tuple[int, ...]) -> str | None:
    """What two uses of a source share, as a subscript that may be empty, or ``None``."""
    if one is None or other is None or one.axis != other.axis:
        return ""
    shared = np.intersect1d(one.indices(shape[one.axis]), other.indices(shape[one.axis]))
    return f"[{':, ' * one.axis}{in_ranges(shared)}]" if len(shared) else None
