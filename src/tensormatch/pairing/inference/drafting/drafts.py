"""`Draft`: a rule whose keys are still stems and numbers, so that those of layers can be joined."""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.pairing.maps.keys import Number, literal
from tensormatch.pairing.maps.rules import Rule, Source, Take
from tensormatch.pairing.names import Stem, interleaved


class Evidence(NamedTuple):
    """What the values showed of one tensor, or of its shards on all ranks."""

    actual: tuple[str, ...]
    sources: tuple[str, ...]
    """The keys of all sources, in the order of their places."""
    takes: tuple[Take | None, ...]
    """What is taken of each."""
    shapes: tuple[Shape, Shape]
    """Of the first of `actual`, and of the first source."""
    start: tuple[int, ...]
    """The numbers in the first source's key, and then the index of the first value taken."""
    layers: frozenset[tuple[int, ...]]
    """The numbers in each source's key, and then the first slice that is taken of a stack."""
    replicas: frozenset[tuple[int, int]]
    """Each number in actual's key that counts replicas, as its position and their count."""
    axes: frozenset[tuple[int, int]]
    """Which axis of the first source becomes which of actual's."""
    repeated: frozenset[str]
    """The sources whose values stand more than once within one of actual's tensors."""
    shuffled: frozenset[str]
    """The sources whose slices change their order along an axis, as rotary halves do."""
    scaled: frozenset[str]
    """The sources that are multiplied or divided by a constant."""
    way: Hashable
    """How the values are arranged, whichever layer they come from."""
    flaw: str | None
    """What looks wrong in the way that it takes layers, experts or ranks, if anything does."""


class Draft(NamedTuple):
    body: Rule
    """The rule without its keys."""
    stems: tuple[Stem, ...]
    """Of actual's key, and then of each source's."""
    numbers: tuple[Number, ...]
    """The numbers of all those keys in a row."""
    own_evidence: Evidence | None = None
    """Only a draft for a single layer has it."""
    members: tuple["Draft", ...] = ()
    """The drafts for single layers that were joined into this one."""

    @property
    def singles(self) -> tuple["Draft", ...]:
        return self.members or (self,)

    @property
    def evidence(self) -> Evidence:
        """The evidence of the first layer."""
        evidence = self.singles[0].own_evidence
        assert evidence is not None
        return evidence

    @property
    def constants(self) -> tuple[int, ...]:
        return tuple(number.constant for number in self.numbers)

    @property
    def owners(self) -> list[int]:
        """For each number, which of the stems it belongs to."""
        return [index for index, stem in enumerate(self.stems) for _ in stem.widths]

    @property
    def form(self) -> Hashable:
        """All that two drafts must share to be joined."""
        return self.stems, tuple(number.terms for number in self.numbers), frozen(self.body)

    def rule(self) -> Rule:
        keys = self._keys()
        actual = next(keys)
        sources = [
            each._replace(key=next(keys)) if isinstance(each, Source) else each
            for each in self.body.sources
        ]
        return self.body._replace(actual=actual, sources=tuple(sources))

    def _keys(self) -> Iterator[str]:
        """The template of actual's key, and then of each source's."""
        numbers = map(str, self.numbers)
        for parts, widths in self.stems:
            yield interleaved([literal(part) for part in parts], islice(numbers, len(widths)))


Suspect = tuple[Draft, str]
"""A draft for a single layer, and the reason to doubt it."""


def frozen(rule: Rule) -> Hashable:
    return rule._replace(sizes=frozenset(rule.sizes.items()))  # type: ignore[arg-type]
