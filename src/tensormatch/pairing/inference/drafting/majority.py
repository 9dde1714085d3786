"""Lets the rule of most layers stand for all, so that a layer that breaks it fails the comparison.

A model may also have layers of several kinds. Their rules are bounded to their own layers instead.
"""

from collections.abc import Iterator

from tensormatch.core.errors import Error
from tensormatch.pairing.inference.drafting.drafts import Draft, Evidence
from tensormatch.pairing.inference.drafting.generalizing import join, tidied
from tensormatch.pairing.inference.drafting.suspects import out_of_order
from tensormatch.pairing.inference.search.copies import Tensors
from tensormatch.pairing.maps.building import Views, build, matches
from tensormatch.pairing.maps.keys import template
from tensormatch.pairing.names import Stem


class Majority:
    """Decides for each joined draft, from the one with the most layers on, how far it applies."""

    def __init__(self, tensors: Tensors, expected: Views, singles: list[Draft]) -> None:
        self.tensors, self.expected, self.singles = tensors, expected, singles
        self._makers = {key: each for each in singles for key in each.evidence.actual}
        self._takers = {key: each for each in singles for key in each.evidence.sources}
        self._disordered = {each.evidence for pair in out_of_order(singles) for each in pair}
        self._overruled: set[Evidence] = set()
        self._settled: set[Evidence] = set()
        self._support: dict[Evidence, int] = {}
        """How many layers share each one's rule."""
        self._wanted: dict[str, str] = {}
        """The first source of each of actual's keys, by the rule that most of its layers have."""
        self._layers: dict[tuple[str, int], set[Stem]] = {}
        for stem, numbers in tensors.expected_names.values():
            if numbers:
                self._layers.setdefault((stem.parts[0], numbers[0]), set()).add(stem)

    def drafts(self) -> Iterator[Draft]:
        joined = sorted(join(self.singles), key=lambda each: -len(each.singles))
        self._support = {one.evidence: len(each.singles) for each in joined for one in each.singles}
        for draft in (each for each in reversed(joined) if len(each.singles) > 1):
            self._wanted |= {
                key: source for source, key in self._applications(tidied(draft)).items()
            }
        for draft in joined:
            members = [each for each in draft.singles if each.evidence not in self._overruled]
            self._settled |= {each.evidence for each in members}
            if len(members) == len(draft.singles) and (general := self._general(tidied(draft))):
                yield general
                continue
            for bounded in join(members, bounded=True):
                yield from [bounded] if self._fits(bounded) else filter(self._fits, bounded.singles)

    def _general(self, draft: Draft) -> Draft | None:
        """``draft``, if it should apply wherever it can. It overrules the layers in its way."""
        own = {each.evidence.actual[0] for each in draft.singles}
        shapes = {each.evidence.shapes for each in draft.singles}
        agreeing, breaking = [], []
        for source, key in self._applications(draft).items():
            is_there = key in self.tensors.actual_names
            rival = self._makers.get(key) if is_there else self._takers.get(source)
            if key in own or rival is None or rival.evidence in self._overruled:
                continue
            if rival.evidence in self._settled:
                return None
            is_alike = (rival.evidence.shapes[0], self.expected[source].shape) in shapes
            breaks = (self._breaks if is_there else self._is_odd)(draft, rival, source)
            has_the_form = rival.form == draft.singles[0].form
            if is_there and has_the_form and rival.evidence.sources[0] == source:
                agreeing.append(rival)
            elif is_alike and breaks:
                breaking.append(rival)
            else:
                return None
        general = draft._replace(members=(*draft.singles, *agreeing))
        if not self._fits(general):
            return None
        self._overruled.update(rival.evidence for rival in (*agreeing, *breaking))
        return general

    def _applications(self, draft: Draft) -> dict[str, str]:
        """Each key that the first source matches, with the first key that is built from it."""
        rule = draft.rule()
        actual = template(rule.actual)
        first = dict.fromkeys(actual.names, 0)
        found = matches(rule.tensors[0], rule, self.expected)
        return {source: actual.key(first | binding) for source, binding in found.items()}

    def _breaks(self, draft: Draft, rival: Draft, source: str) -> bool:
        """Whether a layer is made otherwise than by ``draft``. Gaps in the numbers are no fault."""
        if rival.form != draft.singles[0].form or rival.evidence in self._disordered:
            return True
        taker = self._takers.get(source, rival)  # If each has the other's source, it is a swap.
        return self._wanted.get(taker.evidence.actual[0]) == rival.evidence.sources[0]

    def _is_odd(self, draft: Draft, rival: Draft, source: str) -> bool:
        """Whether one layer alone has another name in actual, though it is like the others."""
        is_alone = self._support[rival.evidence] == 1 < len(draft.singles)
        return is_alone and self._layer(source) == self._layer(draft.evidence.sources[0])

    def _layer(self, key: str) -> set[Stem] | None:
        """The weights that expected has in the layer of ``key``."""
        name = self.tensors.expected_names.get(key)
        return self._layers[name.stem.parts[0], name.numbers[0]] if name and name.numbers else None

    def _fits(self, draft: Draft) -> bool:
        """Whether the rule can be applied, and builds each tensor from the sources that it had."""
        try:
            built = build(draft.rule(), self.expected)
        except Error:
            return False
        made = {(each.key, each.uses[0].key) for each in built}
        return all(
            (each.evidence.actual[0], each.evidence.sources[0]) in made for each in draft.singles
        )
