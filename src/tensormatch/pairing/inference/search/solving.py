"""`Solver`: finds the copies that make up each of actual's tensors, by the cheapest search first.

Most tensors repeat the previous layer, which a sample confirms. So only about one layer is hashed.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from tensormatch.core.grouping import grouped
from tensormatch.core.view import View
from tensormatch.pairing.inference.search.arithmetic import guess_arithmetic
from tensormatch.pairing.inference.search.copies import Copies, Solved, Tensors, whole_copies
from tensormatch.pairing.inference.search.following import follow
from tensormatch.pairing.inference.search.locating import NOWHERE, Located, Locator
from tensormatch.pairing.inference.search.quantized import along_an_axis
from tensormatch.pairing.maps.lines import SHORTEST, Lines
from tensormatch.pairing.maps.rules import Source
from tensormatch.pairing.names import Name, Stem, contradiction, likeness, module_of, shared_start

_LIKELY = 24
"""How many of the likeliest sources are tried where each try is a guess."""
_NEIGHBORS = 4
_FAILURES = 3
"""After so many failed searches in a row, the other layers of a weight are not searched for."""
_MOSTLY = 0.75
"""The share of equal values that makes a tensor a damaged copy, rather than another tensor."""


class Solver:
    """The search for all tensors, which remembers how each source has been used so far."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.locator = tensors, Locator(tensors)
        self.solved: Solved = {}
        self._users: dict[str, dict[Stem, Name]] = {}
        """For each source, the first of each of actual's weights that took values of it."""
        self._sharing: set[tuple[str, ...]] = set()
        """The text before each of actual's numbers whose tensors share a source, as ranks do."""
        self._used: Counter[str] = Counter()
        """How many of each source's values have been copied."""
        self._feeds: set[tuple[Stem, Stem]] = set()
        self._arithmetic: dict[Source, None] = {}
        self._failures: Counter[Stem] = Counter()
        self._solved_in: dict[str, list[str]] = {}
        """The solved keys below each prefix."""
        self._blank = {key for key, view in tensors.actual.items() if self._is_blank(view)}
        self._modules = grouped(tensors.expected, module_of)

    def solve(self) -> None:
        """Fill `solved`. A tensor whose values are nowhere is left out."""
        keys = self._largest_first()
        blank = [key for key in keys if key in self._blank]
        for key in keys:
            self._record(key, self._first(key, self._namesake(key)))
        searches = (
            ([key for key in keys if key not in self._blank], self._search),
            (blank, self._beside_sibling),
            (blank, self._by_name),
        )
        for group, search in searches:
            for key in group:
                if key not in self.solved:
                    self._record(key, search(key))

    def _largest_first(self) -> list[str]:
        """Actual's keys by stem and number. Weights come first, since biases follow them."""
        names, sizes = self.tensors.actual_names, Counter[Stem]()
        for key, view in self.tensors.actual.items():
            sizes[names[key].stem] = max(sizes[names[key].stem], view.size)

        def order(key: str) -> tuple[int, int, Name]:
            return -sizes[names[key].stem], -len(names[key].numbers), names[key]

        return sorted(self.tensors.actual, key=order)

    def _is_blank(self, view: View) -> bool:
        """Whether a tensor's values say too little about where they come from."""
        return view.size < SHORTEST or self.tensors.constant(view) is not None

    def _record(self, key: str, copies: Copies) -> None:
        if not copies:
            return
        self.solved[key] = sorted(copies, key=lambda copy: copy.block.origin)
        stem, _ = name = self.tensors.actual_names[key]
        for source, block in copies:
            first = self._users.setdefault(source.key, {}).setdefault(stem, name)
            self._sharing |= first.differences(name)
            self._used[source.key] += block.size
            self._feeds.add((stem, self.tensors.expected_names[source.key].stem))
        for prefix in _prefixes(key):
            self._solved_in.setdefault(prefix, []).append(key)

    def _first(self, key: str, guesses: Iterable[Copies], share: float = 1.0) -> Copies:
        return next((each for each in guesses if self.tensors.holds(key, each, share)), [])

    def _namesake(self, key: str) -> Iterator[Copies]:
        if key in self.tensors.expected:
            yield from self._wholes(key, [Source(key)])

    def _wholes(self, key: str, sources: Iterable[Source]) -> Iterator[Copies]:
        """Each source as it is, or with its axes in another order."""
        shape = self.tensors.actual[key].shape
        for source in sources:
            view = self.tensors.view(source)
            yield from ([copy] for copy in whole_copies(source, view.shape, shape))

    def _search(self, key: str) -> Copies:
        """The copies of a tensor whose values can be looked for."""
        stem = self.tensors.actual_names[key].stem
        if copies := self._first(key, self._like_previous(key)) or self._beside_sibling(key):
            return copies
        if self._failures[stem] < _FAILURES:
            copies = self._locate(key)
            self._failures[stem] = 0 if copies else self._failures[stem] + 1
        return copies or self._first(key, self._like_previous(key), _MOSTLY)

    def _like_previous(self, key: str) -> Iterator[Copies]:
        """The copies of the previous layer, expert or rank, with their sources moved on too."""
        name, names = self.tensors.actual_names[key], self.tensors.expected_names
        for position in reversed(range(len(name.numbers))):
            previous = name.moved(position, -1)
            if previous not in self.solved:
                continue
            if self.tensors.actual[previous].shape != self.tensors.actual[key].shape:
                continue
            copies = self.solved[previous]
            if name.stem.parts[: position + 1] in self._sharing:
                yield copies  # The next layer's may be equal too, as tables of frequencies are.
            for at in range(min(len(names[copy.source.key].numbers) for copy in copies)):
                moved = [
                    self.tensors.with_source(c, names[c.source.key].moved(at, 1)) for c in copies
                ]
                if all(each and not self._is_taken(each.source.key, key) for each in moved):
                    yield list(filter(None, moved))

    def _locate(self, key: str) -> Copies:
        actual, ranked = self.tensors.actual[key], self._ranked(key)
        alike = [each for each in ranked if self.tensors.view(each).size == actual.size][:_LIKELY]
        if copies := self._first(key, self._wholes(key, alike)):
            return copies
        best = NOWHERE
        for located in self._attempts(key, ranked):
            if located.share == 1:
                return self._as_one(key, located.copies)
            best = max(best, located, key=lambda each: each.share)
        reshaped = [source._replace(reshape=actual.shape) for source in alike]
        if copies := self._first(key, self._wholes(key, reshaped)):
            return copies
        if copies := self._first(key, self._wholes(key, alike), _MOSTLY):
            return copies
        return best.copies if best.share >= 0.5 else []

    def _attempts(self, key: str, ranked: list[Source]) -> Iterator[Located]:
        """Ever costlier searches. Sources that other weights have used up come late."""
        own, actual = Lines(), self.tensors.actual[key]
        noisy = [s for s in ranked if actual.quantization or self.tensors.view(s).quantization]
        if copies := along_an_axis(self.tensors, key, noisy):
            yield Located(copies, 1.0)
        if actual.quantization:
            return
        ranked = [source for source in ranked if not self.tensors.view(source).quantization]
        free = [source for source in ranked if self._is_free(source.key, key)]
        yield self.locator.by_lines(key, free, own)
        likely = [*free[:_LIKELY], *ranked[len(free) :][:_LIKELY]]
        views = ((source, self.tensors.view(source)) for source in likely)
        guesses = (guess_arithmetic(actual, view, source) for source, view in views)
        if guess := next(filter(None, guesses), None):
            self._arithmetic[guess._replace(key="")] = None
            if copies := self._first(key, self._wholes(key, [guess])):
                yield Located(copies, 1.0)
        floats = [each.key for each in free if self.tensors.view(each).dtype.kind == "float"]
        changed = [steps._replace(key=each) for each in floats for steps in self._arithmetic]
        if changed:
            yield self.locator.by_lines(key, [*filter(None, [guess]), *free, *changed], own)
        yield self.locator.by_values(key, free)
        if guess:
            yield self.locator.by_values(key, [guess, *changed])
        if len(free) < len(ranked):
            yield self.locator.by_lines(key, ranked, own)

    def _as_one(self, key: str, copies: Copies) -> Copies:
        """One copy for many of one source, if it was reshaped, or is a flipped kernel."""
        source, actual = copies[0].source, self.tensors.actual[key]
        view = self.tensors.view(source)
        if {copy.source for copy in copies} != {source} or len(copies) == 1:
            return copies
        ways = [source._replace(reshape=actual.shape)] if view.size == actual.size else []
        if (rank := len(view.shape)) >= 3 and "conv" in (key + source.key).lower():
            ways += [source._replace(flip=(*axes,)) for axes in (range(2, rank), range(rank - 2))]
        return self._first(key, self._wholes(key, ways)) or copies

    def _is_free(self, source: str, key: str) -> bool:
        """Whether ``key`` could take values of ``source`` that no other weight has."""
        if self.tensors.actual_names[key].stem not in self._users.get(source, ()):
            return self._used[source] < self.tensors.expected[source].size
        return key not in self._blank or not self._is_taken(source, key)

    def _is_taken(self, source: str, key: str) -> bool:
        """Whether another layer of the same weight has ``source``. Another rank does not count."""
        name = self.tensors.actual_names[key]
        first = self._users.get(source, {}).get(name.stem)
        return first is not None and not first.differences(name) <= self._sharing

    def _ranked(self, key: str) -> list[Source]:
        """Every source, the likeliest first. Of two with equal values, the first is chosen."""
        name, names = self.tensors.actual_names[key], self.tensors.expected_names

        def order(source: str) -> tuple[bool, bool, bool, bool, int, int, Name]:
            other = names[source]
            return (
                not self._is_free(source, key),
                (name.stem, other.stem) not in self._feeds,
                self._is_taken(source, key),
                not set(other.numbers) <= set(name.numbers),
                -likeness(key, source),
                abs(len(other.numbers) - len(name.numbers)),
                other,
            )

        return [Source(source) for source in sorted(self.tensors.expected, key=order)]

    def _beside_sibling(self, key: str) -> Copies:
        """The copies of a tensor that is made as another in its module is, such as a bias."""
        module = module_of(key)
        siblings = (each for each in self._solved_in.get(module, ()) if module_of(each) == module)
        for sibling in itertools.islice(siblings, _NEIGHBORS if module else 0):
            copies = self.solved[sibling]
            beside = self._modules[module_of(copies[0].source.key)]
            free = [source for source in beside if self._is_free(source, key)]
            free.sort(key=lambda source: (bool(contradiction(key, source)), -likeness(key, source)))
            for source in free[:_LIKELY]:
                if found := follow(self.tensors, key, sibling, copies, Source(source)):
                    return found
        return []

    def _by_name(self, key: str) -> Copies:
        """The copies of a blank tensor: of the sources with its values, the likeliest by name."""
        if copies := self._beside_sibling(key):
            return copies
        solved = (each for prefix in _prefixes(key) for each in self._solved_in.get(prefix, ()))
        neighbors = list(itertools.islice(solved, _NEIGHBORS))
        for source in self._blank_sources(key, neighbors)[:_LIKELY]:
            if copies := self._first(key, self._wholes(key, [source])):
                return copies
            for neighbor in neighbors:
                if copies := follow(self.tensors, key, neighbor, self.solved[neighbor], source):
                    return copies
        return []

    def _blank_sources(self, key: str, neighbors: list[str]) -> list[Source]:
        tensors, names = self.tensors, self.tensors.expected_names
        value, stem = tensors.constant(tensors.actual[key]), tensors.actual_names[key].stem
        nearby = self.solved[neighbors[0]][0].source.key if neighbors else ""
        sources = []
        for source, view in tensors.expected.items():
            if not self._is_free(source, key):
                continue
            other = tensors.constant(view)
            if value is None or other is None:
                sources += [Source(source)] if view.size < SHORTEST**3 else []
            elif abs(other - value) <= 0.01 * abs(value):  # One may be the other's cast.
                sources.append(Source(source))
            elif value - other in (1, -1) and view.dtype.kind == "float":
                sources.append(Source(source, add=int((value - other).real)))

        def order(source: Source) -> tuple[bool, int, bool, bool, int, int]:
            return (
                bool(contradiction(key, source.key)),
                -_common_numbers(names[source.key], names[nearby]) if nearby else 0,
                bool(source.add),
                (stem, names[source.key].stem) not in self._feeds,
                -likeness(key, source.key),
                -likeness(nearby, source.key),
            )

        return sorted(sources, key=order)


def _prefixes(key: str) -> Iterator[str]:
    """The modules that hold ``key``, from the innermost to the root."""
    while key:
        key = module_of(key[:-1])
        yield key


def _common_numbers(one: Name, other: Name) -> int:
    """For how many numbers two keys start alike."""
    return shared_start(
        *(zip(each.stem.parts, each.numbers, strict=False) for each in (one, other))
    )
