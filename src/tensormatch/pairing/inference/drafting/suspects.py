"""Finds the rules that fit the values, but look like a converter's faults."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator

import numpy as np

from tensormatch.core.grouping import grouped, largest_first
from tensormatch.pairing.inference.drafting.drafts import Draft, Evidence, Suspect
from tensormatch.pairing.inference.drafting.siblings import unlike_siblings
from tensormatch.pairing.inference.search.copies import Tensors
from tensormatch.pairing.maps.applying import in_ranges
from tensormatch.pairing.maps.rules import Take, Zeros
from tensormatch.pairing.maps.steps import axis_names
from tensormatch.pairing.names import (
    Stem,
    contradiction,
    is_vague_gate,
    leaf_of,
    look_swapped,
    may_be_tied,
    module_of,
    module_roles,
    numbered_name,
    part_of_a_model,
    serial_name,
)


def suspects(tensors: Tensors, drafts: list[Draft]) -> dict[Evidence, str]:
    """The first reason to doubt each of the layers in ``drafts``, as a sentence."""
    singles = [single for draft in drafts for single in draft.singles]
    firsts = [draft.singles[0] for draft in drafts]
    found = itertools.chain(
        _reordered(singles),
        ((single, single.evidence.flaw) for single in singles if single.evidence.flaw),
        _unlike_the_others(tensors, singles),
        _transposed(singles),
        _mixed_up(tensors, singles),
        _crossed(drafts),
        _misnamed(tensors, firsts),
        _swapped(firsts),
        _miscounted(singles),
        _used_twice(tensors, singles),
        _repeated(tensors, singles),
        _on_fewer_ranks(tensors, firsts),
        _moved_tokens(firsts),
        unlike_siblings(tensors, singles),
        _unlike_other_ranks(tensors, singles),
        _shaped_otherwise(tensors, singles),
    )
    reasons: dict[Evidence, str] = {}
    for single, reason in found:
        reasons.setdefault(single.evidence, f"{single.evidence.actual[0]}: {reason}")
    return reasons


def out_of_order(singles: Iterable[Draft]) -> Iterator[tuple[Draft, Draft]]:
    """Neighboring layers, experts or ranks whose sources come in the opposite order."""
    rows: dict[tuple[int, Hashable], list[Draft]] = {}
    for single in singles:
        numbers = single.constants[: len(single.stems[0].widths)]
        for count in (1, 2):
            for moving in itertools.combinations(range(len(numbers)), count):
                others = tuple(None if at in moving else n for at, n in enumerate(numbers))
                rows.setdefault((count, (single.stems[:2], others)), []).append(single)
    for (count, _), row in rows.items():
        if count == 1 or _count_together(row):
            pairs = itertools.pairwise(sorted(row, key=lambda single: single.constants))
            yield from (
                (one, other) for one, other in pairs if one.evidence.start > other.evidence.start
            )


def _count_together(row: list[Draft]) -> bool:
    """Whether two of actual's numbers count one thing, as a stage and a layer within it do."""
    starts = {single.evidence.start for single in row}
    varying = sum(len(set(column)) > 1 for column in zip(*starts, strict=False))
    return len(starts) == len(row) and varying == 1


def _reordered(singles: list[Draft]) -> Iterator[Suspect]:
    for one, other in out_of_order(singles):
        source, earlier = one.evidence.sources[0], other.evidence.sources[0]
        if source == earlier:
            source, earlier = f"a later part of {source}", "an earlier one"
        yield (
            one,
            f"out of order: it holds {source}, and {other.evidence.actual[0]} holds {earlier}",
        )


def _miscounted(singles: list[Draft]) -> Iterator[Suspect]:
    """Modules of one shape that one side names by a counter, in another order than the other's."""
    for step in (1, -1):
        rows: dict[Hashable, list[tuple[tuple[int, ...], tuple[int, ...], Draft]]] = {}
        for single in singles:
            counted, other = (single.evidence.actual[0], single.evidence.sources[0])[::step]
            (name, counters), (text, numbers) = serial_name(counted), numbered_name(other)
            rows.setdefault((name, text, single.evidence.shapes), []).append(
                (counters, numbers, single)
            )
        for row in rows.values():
            row.sort(key=lambda entry: entry[:2])
            for (_, earlier, one), (_, later, other_one) in itertools.pairwise(row):
                if earlier > later:
                    held = f"{other_one.evidence.actual[0]} holds {other_one.evidence.sources[0]}"
                    yield one, f"out of order: it holds {one.evidence.sources[0]}, and {held}"


def _crossed(drafts: list[Draft]) -> Iterator[Suspect]:
    """Layers that go to the stages in turn, as four do whose middle two were exchanged."""
    for draft in drafts:
        # In each key the numbers count from left to right, and the tensor's own axes come last.
        axes = axis_names(" ".join(source.rearrange or "" for source in draft.body.tensors))
        places = dict.fromkeys(itertools.product(range(len(draft.stems)), axes), len(draft.numbers))
        for at, (owner, number) in enumerate(zip(draft.owners, draft.numbers, strict=True)):
            places |= {(owner, name): at for name, _ in number.terms}
        for number, owner in itertools.product(draft.numbers, range(len(draft.stems))):
            order = [places[owner, name] for name, _ in number.terms if (owner, name) in places]
            if order != sorted(order):
                yield draft.singles[0], f"out of order: its layers or experts count as {number}"


def _unlike_the_others(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Layers of one weight that are made in different ways, where none was enough of a majority."""
    for weight in largest_first(singles, lambda each: (each.stems[0], each.evidence.shapes)):
        usual, *others = largest_first(weight, lambda each: each.evidence.way)
        stem, layers = usual[0].stems[1], _layers(usual)
        # If two ways draw on one layer, actual's number tells two weights or ranks of it apart.
        while sharing := [way for way in others if not layers.isdisjoint(_layers(way))]:
            others = [way for way in others if layers.isdisjoint(_layers(way))]
            layers.update(*map(_layers, sharing))
        for way in others:
            numbers = min(tensors.expected_names[each.evidence.sources[0]].numbers for each in way)
            if len(numbers) == len(stem.widths) and stem.key(numbers) in tensors.expected:
                yield way[0], f"it is not made in the same way as {usual[0].evidence.actual[0]}"


def _layers(singles: list[Draft]) -> set[tuple[int, ...]]:
    return {layer for single in singles for layer in single.evidence.layers}


def _unlike_other_ranks(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Shards of the same sources that differ in more than which slices they take."""
    for shards in largest_first(
        singles, lambda each: (each.stems[0], frozenset(each.evidence.sources))
    ):
        if tensors.varies(shards[0].evidence.sources[0]):
            yield from _minority(shards, _manner, "it is not made in the same way as")


def _manner(single: Draft) -> Hashable:
    evidence = single.evidence
    steps = {(each.flip, each.multiply, each.divide, each.add) for each in single.body.tensors}
    starts = grouped(zip(evidence.sources, evidence.takes, strict=True), lambda use: use[0])
    orders = ([take.start for _, take in uses if take] for uses in starts.values())
    goes_back = any(order != sorted(order) for order in orders)
    is_turned = any(
        (one[0] - other[0]) * (one[1] - other[1]) < 0
        for one, other in itertools.combinations(evidence.axes, 2)
    )
    return frozenset(steps), goes_back, is_turned, evidence.shuffled


def _shaped_otherwise(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Layers that take as much of like sources, and yet come out in different shapes."""

    def taken(single: Draft) -> Hashable:
        shapes = (tensors.expected[key].shape for key in single.evidence.sources)
        return single.stems, single.evidence.takes, *shapes

    for layers in largest_first(singles, taken):
        yield from _minority(
            layers, lambda each: each.evidence.shapes[0], "its shape is not that of"
        )


def _minority(
    singles: list[Draft], kind: Callable[[Draft], Hashable], words: str
) -> Iterator[Suspect]:
    kinds = grouped(singles, kind).values()
    usual, *others = sorted(kinds, key=lambda like: -sum(len(e.evidence.actual) for e in like))
    return ((other[0], f"{words} {usual[0].evidence.actual[0]}") for other in others)


def _on_fewer_ranks(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """A tensor that only some ranks have, while others are replicated on more of them."""
    most: Counter[tuple[str, ...]] = Counter()
    for single in singles:
        if not may_be_tied(single.evidence.sources):  # Two stages of a pipeline may share those.
            parts = single.stems[0].parts
            most |= Counter({parts[: at + 1]: count for at, count in single.evidence.replicas})
    ranks: dict[tuple[Stem, int], set[int]] = {}
    for stem, numbers in tensors.actual_names.values():
        for at, number in enumerate(numbers):
            ranks.setdefault((stem, at), set()).add(number)
    for single in singles:
        stem = single.stems[0]
        for at in range(len(stem.widths)):
            if (count := len(ranks[stem, at])) < (wanted := most[stem.parts[: at + 1]]):
                yield single, f"it is on {count} of the {wanted} ranks that have other replicas"


def _transposed(singles: list[Draft]) -> Iterator[Suspect]:
    """A layer with its axes in another order than most, though their order would fit it too."""
    for weight in largest_first(
        singles, lambda each: (each.stems, tuple(map(len, each.evidence.shapes)))
    ):
        usual, *others = largest_first(weight, lambda each: each.evidence.axes)
        axes = usual[0].evidence.axes
        for single in (single for way in others if len(way) < len(usual) for single in way):
            (shape, source_shape), own = single.evidence.shapes, single.evidence.axes
            is_whole = len(own) == len(axes) == len(shape) == len(source_shape)
            if is_whole and all(at >= 0 and source_shape[at] == shape[to] for at, to in axes):
                yield (
                    single,
                    f"its axes are not in the same order as in {usual[0].evidence.actual[0]}",
                )


def _mixed_up(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """A module whose tensors changed places, where only their order names them, as in Keras."""
    for weight in largest_first(
        singles, lambda each: (each.stems[0], leaf_of(each.evidence.actual[0]))
    ):
        usual, *others = largest_first(weight, lambda each: leaf_of(each.evidence.sources[0]))
        leaf = leaf_of(usual[0].evidence.sources[0])
        for single in (single for way in others if 2 * len(way) < len(usual) for single in way):
            source = single.evidence.sources[0]
            sibling = tensors.expected.get(module_of(source) + leaf)
            if sibling and sibling.shape == single.evidence.shapes[1]:
                yield single, f"it holds {source}, where the other layers have their {leaf}"


def _misnamed(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Names that contradict the values. A fused tensor may be named after any one of its parts."""
    in_order = sorted(singles, key=lambda single: single.evidence.start)
    for source, sharing in grouped(in_order, lambda single: single.evidence.sources[0]).items():
        keys = [single.evidence.actual[0] for single in sharing]
        is_split = all(single.evidence.start != sharing[0].evidence.start for single in sharing[1:])
        if is_split and (order := _other_order(source, keys)):
            yield sharing[0], f"{order[0]} comes before {order[1]} in {source}, against its name"
        for single, key in zip(sharing, keys, strict=True):
            sources = list(dict.fromkeys(single.evidence.sources))
            pairs = itertools.product(keys if is_split else [key], sources)
            is_vague = is_vague_gate(key, tensors.actual) or is_vague_gate(source, tensors.expected)
            if not is_vague and all(itertools.starmap(contradiction, pairs)):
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
    """Two weights of one shape and depth whose names each fit the other's source better."""

    def kind(single: Draft) -> Hashable:
        return single.evidence.shapes, tuple(len(stem.widths) for stem in single.stems[:2])

    for group in largest_first(singles, kind):
        for one, other in itertools.combinations(group[:256], 2):
            pairs = [(each.evidence.actual[0], each.evidence.sources[0]) for each in (one, other)]
            if look_swapped(*pairs):
                swap = f"it holds {pairs[0][1]}, and {pairs[1][0]} holds {pairs[1][1]}"
                yield one, f"the names say the opposite: {swap}"


def _used_twice(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """Values with two places, other than replicas on ranks and tied embeddings."""
    uses: dict[str, list[tuple[Draft, Take | None]]] = {}
    for single in singles:
        for key, take in zip(single.evidence.sources, single.evidence.takes, strict=True):
            uses.setdefault(key, []).append((single, take))
    for source, users in uses.items():
        shape = tensors.expected[source].shape
        for (one, take), (other, other_take) in itertools.combinations(users[:256], 2):
            keys = one.evidence.actual[0], other.evidence.actual[0]
            if one.stems[0] != other.stems[0] and may_be_tied([source, *keys]):
                continue
            if _share_key_heads(source, one, other):
                continue
            if (shared := _overlap(take, other_take, shape)) is not None:
                place = "elsewhere in it" if one is other else f"in {keys[0]}"
                yield other, f"used twice: {source}{shared} is also {place}"


def _repeated(tensors: Tensors, singles: list[Draft]) -> Iterator[Suspect]:
    """One rule that copies values, other than to ranks or to fill up the key and value heads."""
    for single in singles:
        evidence, own_roles = single.evidence, module_roles(single.evidence.actual[0])
        if not ((evidence.repeated or evidence.replicas) and tensors.varies(evidence.sources[0])):
            continue
        for source in sorted(evidence.repeated):
            if {"key", "value"}.isdisjoint(module_roles(source) or own_roles):
                yield single, f"used twice: it repeats the values of {source}"
        for at, count in sorted(evidence.replicas):
            if what := part_of_a_model(single.stems[0].parts[at]):
                yield single, f"used twice: {count} {what}s hold {evidence.sources[0]}"


def _moved_tokens(singles: list[Draft]) -> Iterator[Suspect]:
    """An embedding or an output layer whose slices left their places, which changes the tokens."""
    for single in singles:
        source, *others = dict.fromkeys(single.evidence.sources)
        if others or single.stems[1].widths or not may_be_tied([source]):
            continue
        starts = [take.start for take in single.evidence.takes if take]
        if starts != sorted(starts):
            yield single, f"out of order: it holds a later part of {source} before an earlier one"
        elif any(isinstance(each, Zeros) for each in single.body.sources[:-1]):
            yield single, f"its padding comes before values of {source}, and so moves them"


def _share_key_heads(source: str, one: Draft, other: Draft) -> bool:
    """Whether two ranks take their own queries of a fused tensor, and so may share its keys."""
    are_shards = one.stems[0] == other.stems[0] and one.evidence.start != other.evidence.start
    return are_shards and {"query", "key"} <= set(module_roles(source))


def _overlap(one: Take | None, other: Take | None, shape: tuple[int, ...]) -> str | None:
    """What two uses of a source share, as a subscript that may be empty, or ``None``."""
    one, other = one or other, other or one  # What overlaps the whole is the part that is taken.
    if one is None or other is None or one.axis != other.axis:
        return ""
    shared = np.intersect1d(one.indices(shape[one.axis]), other.indices(shape[one.axis]))
    return f"[{':, ' * one.axis}{in_ranges(shared)}]" if len(shared) else None
