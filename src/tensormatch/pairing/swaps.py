"""Tells renamed tensors from swapped ones. Both have an equal under another key."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.core.grouping import grouped
from tensormatch.pairing.names import Name, Stem, contradiction, look_swapped, parse_names


class Renaming(NamedTuple):
    """How the key of one weight changes in every layer."""

    actual: Stem
    expected: Stem
    shifts: tuple[int, ...]
    """How much greater each of expected's numbers is."""

    @classmethod
    def between(cls, actual: Name, expected: Name) -> "Renaming":
        pairs = zip(expected.numbers, _aligned(actual, expected.stem), strict=True)
        return cls(actual.stem, expected.stem, tuple(new - old for new, old in pairs))

    def applied(self, actual: Name) -> str:
        pairs = zip(_aligned(actual, self.expected), self.shifts, strict=True)
        return self.expected.key([number + shift for number, shift in pairs])

    @property
    def keeps_numbers(self) -> bool:
        return self.actual.widths == self.expected.widths and not any(self.shifts)


def _aligned(name: Name, other: Stem) -> tuple[int, ...]:
    """The last numbers of ``name``, as many as ``other`` has: a prefix may hold further ones."""
    count = len(other.widths)
    return (*(0,) * count, *name.numbers)[len(name.numbers) :]


class Review(NamedTuple):
    """The pairs of equal tensors, by actual's key, sorted by how far their names can be trusted."""

    safe: set[str]
    """Those that may be renamed one by one."""
    doubted: set[str]
    """Those that look swapped. The remaining ones are the other layers of these weights."""
    renamings: list[Renaming]
    """What several layers agree on. Applied to all of them, it shows a swap as a mismatch."""


def review(equals: Mapping[str, str], shapes: Mapping[str, Shape]) -> Review:
    """Sort ``equals``, which maps actual's keys to expected's. ``shapes`` has all of expected's."""
    actual, expected = parse_names(equals), parse_names(shapes)
    ways = {key: Renaming.between(actual[key], expected[equals[key]]) for key in equals}
    misnamed = _misnamed(equals, ways, shapes)
    weights = grouped(sorted(equals, key=actual.__getitem__), lambda key: actual[key].stem)
    found = Review(set(), set(), [])
    for keys in weights.values():
        (usual, count), *others = Counter(ways[key] for key in keys).most_common()
        has_majority = usual not in misnamed and all(count > other for _, other in others)
        if has_majority and count > 1:
            found.renamings.append(usual)
        sources = [expected[equals[key]] for key in keys]
        is_contested = any(
            shapes.get(rival) == shapes[equals[key]]
            for key in keys
            for way in (usual, *(way for way, _ in others[:3]))
            if (rival := way.applied(actual[key])) != equals[key]
        )
        if is_contested or _is_disordered(sources) or misnamed.intersection(map(ways.get, keys)):
            found.doubted.update(key for key in keys if not has_majority or ways[key] != usual)
        else:
            found.safe.update(keys)
    return found


def _is_disordered(sources: list[Name]) -> bool:
    pairs = itertools.pairwise(sources)
    return any(one.stem == other.stem and one.numbers > other.numbers for one, other in pairs)


def _misnamed(
    equals: Mapping[str, str], ways: Mapping[str, Renaming], shapes: Mapping[str, Shape]
) -> set[Renaming]:
    """The renamings whose words speak against them, as in ``wq`` for ``k_proj``."""
    examples = {way: (key, equals[key]) for key, way in ways.items()}
    found = {way for way, pair in examples.items() if contradiction(*pair)}
    for one, other in itertools.combinations(list(examples)[:256], 2):
        pairs = examples[one], examples[other]
        if shapes[pairs[0][1]] == shapes[pairs[1][1]] and look_swapped(*pairs):
            found |= {one, other}
    return found
