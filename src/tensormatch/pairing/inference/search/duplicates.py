"""Accounts for the sources that equal another: replicas on several ranks, and tied weights."""

import itertools
from collections.abc import Iterator

from tensormatch.core.grouping import grouped
from tensormatch.engine.fingerprints import FingerprintIndex
from tensormatch.pairing.inference.search.copies import Copy, Solved, Tensors
from tensormatch.pairing.names import may_be_tied

Place = tuple[str, ...]
"""A number in expected's keys, as the text before it."""
Places = set[Place]

_RANKS = 1 << 12


def with_duplicates(tensors: Tensors, solved: Solved) -> tuple[Solved, Solved]:
    """``solved`` with a copy from each replica, and the second sources of tied weights."""
    ranks = _ranks(tensors, solved)
    solved = {
        key: [_from_first_rank(tensors, key, copies[0], ranks)] if len(copies) == 1 else [*copies]
        for key, copies in solved.items()
    }
    uses = _Uses(tensors, solved)
    tied = {key: tensors.expected[key] for key in uses.of_source if may_be_tied([key])}
    embeddings = FingerprintIndex(tied, is_cast=lambda one, other: False)
    ties: Solved = {}
    for source in uses.left_over():
        if place := uses.add_as_replica(solved, source, ranks):
            ranks.add(place)
        elif source not in uses.of_source and may_be_tied([source]):
            uses.add_like(ties, source, embeddings.find(tensors.expected[source]))
    return solved, ties


class _Uses:
    """The copies that are taken of each source, with the keys of actual that take them."""

    def __init__(self, tensors: Tensors, solved: Solved) -> None:
        self.tensors = tensors
        uses = ((key, copy) for key, copies in solved.items() for copy in copies)
        self.of_source = grouped(uses, lambda use: use[1].source.key)

    def left_over(self) -> list[str]:
        """The sources that are not used up, by their numbers, and the constants last.

        A fused tensor is a replica in part, if its rank shares a key head with another.
        """
        tensors, names = self.tensors, self.tensors.expected_names
        used = {key: sum(c.block.size for _, c in uses) for key, uses in self.of_source.items()}
        keys = [key for key, view in tensors.expected.items() if used.get(key, 0) < view.size]
        return sorted(keys, key=lambda key: (_is_constant(tensors, key), names[key].numbers))

    def add_as_replica(self, solved: Solved, source: str, ranks: Places) -> Place | None:
        """Use ``source`` as a lower rank's is used. Returns the number that counts those ranks."""
        name = self.tensors.expected_names[source]
        for position, place in enumerate(_places(name.stem.parts)):
            if place not in ranks and _is_constant(self.tensors, source):
                continue  # Constants are equal by chance, so they count only across known ranks.
            steps = range(1, min(name.numbers[position], _RANKS) + 1)
            lower = (name.moved(position, -by) for by in steps)
            twin = next((key for key in lower if key in self.of_source), None)
            if self.add_like(solved, source, twin):
                return place
        return None

    def add_like(self, solved: Solved, source: str, twin: str | None) -> bool:
        """Add each use of ``twin`` that ``source`` can serve as well. Returns whether any can."""
        tensors, own = self.tensors, self.of_source.get(source, [])
        others = [use for use in self.of_source.get(twin or "", ()) if not _has(own, *use)]
        found = [(key, tensors.with_source(copy, source)) for key, copy in others]
        equal = [(key, copy) for key, copy in found if copy and tensors.holds(key, [copy])]
        for key, copy in equal:
            solved.setdefault(key, []).append(copy)
            self.of_source.setdefault(source, []).append((key, copy))
        return bool(equal)


def _has(uses: list[tuple[str, Copy]], key: str, copy: Copy) -> bool:
    """Whether one of a source's ``uses`` gives ``key`` the part that ``copy`` takes of another."""
    start = copy.block.source_origin
    return any(taker == key and use.block.source_origin == start for taker, use in uses)


def _places(parts: tuple[str, ...]) -> Iterator[Place]:
    return (parts[: position + 1] for position in range(len(parts) - 1))


def _is_constant(tensors: Tensors, source: str) -> bool:
    return tensors.constant(tensors.expected[source]) is not None


def _ranks(tensors: Tensors, solved: Solved) -> Places:
    """The numbers that differ among one tensor's sources, or among one source's takers."""
    takers: dict[str, list[str]] = {}
    groups = []
    for key, copies in solved.items():
        groups.append({tensors.expected_names[copy.source.key] for copy in copies})
        takers.setdefault(copies[0].source.key, []).append(key)
    groups += [{tensors.actual_names[key] for key in keys} for keys in takers.values()]
    pairs = (pair for group in groups for pair in itertools.pairwise(sorted(group)))
    return {place for a, b in pairs if a.stem == b.stem for place in a.differences(b)}


def _from_first_rank(tensors: Tensors, key: str, copy: Copy, ranks: Places) -> Copy:
    """``copy`` from rank 0 if that has a replica, so that all of actual's ranks get one rule."""
    name = tensors.expected_names[copy.source.key]
    for position, place in enumerate(_places(name.stem.parts)):
        if place in ranks and name.numbers[position] and not _is_constant(tensors, copy.source.key):
            first = tensors.with_source(copy, name.moved(position, -name.numbers[position]))
            if first and tensors.holds(key, [first]):
                return first
    return copy
