"""Accounts for the sources that equal another: replicas on several ranks, and tied weights."""

import itertools
from collections.abc import Iterator

from tensormatch.engine.fingerprints import FingerprintIndex
from tensormatch.pairing.inference.search.copies import Copy, Solved, Tensors
from tensormatch.pairing.names import may_be_tied

Places = set[tuple[str, ...]]
"""Numbers in expected's keys, each as the text before it."""

_RANKS = 1 << 12


def with_duplicates(tensors: Tensors, solved: Solved) -> tuple[Solved, Solved]:
    """``solved`` with a copy from each replica, and the second sources of tied weights."""
    names, ranks = tensors.expected_names, _ranks(tensors, solved)
    solved = {
        key: [_from_first_rank(tensors, key, copies[0], ranks)] if len(copies) == 1 else [*copies]
        for key, copies in solved.items()
    }
    takers: dict[str, list[tuple[str, Copy]]] = {}
    for key, copies in solved.items():
        for copy in copies:
            takers.setdefault(copy.source.key, []).append((key, copy))

    def add(target: Solved, source: str, twin: str | None) -> bool:
        others = [
            each for each in takers.get(twin or "", ()) if not _has(takers.get(source, []), *each)
        ]
        found = [(key, tensors.with_source(copy, source)) for key, copy in others]
        equal = [(key, copy) for key, copy in found if copy and tensors.holds(key, [copy])]
        for key, copy in equal:
            target.setdefault(key, []).append(copy)
            takers.setdefault(source, []).append((key, copy))
        return bool(equal)

    ties: Solved = {}
    tied = {key: tensors.expected[key] for key in takers if may_be_tied([key])}
    embeddings = FingerprintIndex(tied, is_cast=lambda one, other: False)
    # A fused tensor is a replica in part, if its rank shares a key head with another.
    used = {key: sum(copy.block.size for _, copy in uses) for key, uses in takers.items()}
    unused = [key for key, view in tensors.expected.items() if used.get(key, 0) < view.size]
    # Constants come last. They are equal by chance, so they count only across known ranks.
    for source in sorted(unused, key=lambda key: (_is_constant(tensors, key), names[key].numbers)):
        for position, place in enumerate(_places(names[source].stem.parts)):
            if place not in ranks and _is_constant(tensors, source):
                continue
            steps = range(1, min(names[source].numbers[position], _RANKS) + 1)
            lower = (names[source].moved(position, -by) for by in steps)
            if add(solved, source, next((key for key in lower if key in takers), None)):
                ranks.add(place)
                break
        else:
            if source not in takers and may_be_tied([source]):
                add(ties, source, embeddings.find(tensors.expected[source]))
    return solved, ties


def _has(uses: list[tuple[str, Copy]], key: str, copy: Copy) -> bool:
    """Whether one of a source's ``uses`` gives ``key`` the part that ``copy`` takes of another."""
    start = copy.block.source_origin
    return any(taker == key and use.block.source_origin == start for taker, use in uses)


def _places(parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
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
