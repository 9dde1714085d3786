"""`build`: the tensors that one rule makes from expected's, as lazy views."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensormatch.core.errors import Error
from tensormatch.core.typos import nearest_key
from tensormatch.core.view import View
from tensormatch.pairing.maps import steps
from tensormatch.pairing.maps.keys import ANY, Binding, template
from tensormatch.pairing.maps.rules import Rule, Source, Zeros

Views = Mapping[str, View]

MAX_TENSORS = 1 << 17
"""The most tensors that one rule may give, or stack at a time."""


class Use(NamedTuple):
    """One of expected's keys, and the source in a rule that matched it."""

    key: str
    source: Source


class Built(NamedTuple):
    """A tensor that actual should have under ``key``."""

    key: str
    view: View
    uses: tuple[Use, ...]
    """What it is made from. Tensors that are split off the same sources have the same uses."""
    rule: Rule


def build(rule: Rule, views: Views) -> list[Built]:
    """Every tensor that ``rule`` makes from ``views``. Raises `Error` if it does not fit them."""
    inputs = {source: _Input(source, rule, views) for source in rule.tensors}
    fixed = {name for each in inputs.values() for name in each.fixed}
    leaders = [each for each in inputs.values() if len(each.fixed) == len(fixed)]
    if not leaders:
        raise Error(f"no one source has all of the placeholders {', '.join(sorted(fixed))}")
    found: list[Built] = []
    for values in dict.fromkeys(values for each in leaders for values in each.stacks):
        binding = dict(zip(leaders[0].fixed, values, strict=True))
        found += _build_at(rule, inputs, binding)
        _require_few(len(found))
    return found


def matches(source: Source, rule: Rule, views: Views) -> dict[str, Binding]:
    """The keys of ``views`` that a source of ``rule`` takes, with their placeholders' values."""
    wanted = template(source.key)
    found = {}
    for key in views if wanted.names else views.keys() & {wanted.key({})}:
        binding = wanted.match(key)
        if binding is not None and all(
            int(value) < rule.sizes.get(name, math.inf)
            for name, value in binding.items()
            if name != ANY
        ):
            found[key] = binding
    return found


class _Part(NamedTuple):
    """A source after its pattern, with a leading axis for each placeholder that splits it."""

    source: Source
    view: View
    split: list[str]
    keys: list[str]

    def at(self, index: Mapping[str, int]) -> View:
        view = steps.unstacked(self.view, [index[name] for name in self.split])
        return steps.computed(view, self.source)


class _Input:
    """The tensors that one source matches."""

    def __init__(self, source: Source, rule: Rule, views: Views) -> None:
        self.source, self.rule, self.views = source, rule, views
        self.template = template(source.key)
        self.axes = steps.axis_names(source.rearrange or "")
        self.stacked = [name for name in self.template.names if name in self.axes]
        self.fixed = sorted(name for name in self.template.names if name not in self.axes)
        """The placeholders for whose every value the rule applies anew."""
        self.stacks: dict[tuple[int | str, ...], dict[str, int]] = {}
        """How far each stacked placeholder counts, by the values of the fixed ones."""
        for binding in matches(source, rule, views).values():
            counts = self.stacks.setdefault(tuple(binding[name] for name in self.fixed), {})
            for name in self.stacked:
                counts[name] = max(counts.get(name, 0), int(binding[name]) + 1)

    def part(self, binding: Binding, split: list[str]) -> _Part:
        found = self.stacks.get(tuple(binding[name] for name in self.fixed), {})
        counts = tuple(self.rule.sizes.get(name, found.get(name, 1)) for name in self.stacked)
        keys = [self.template.key(binding | at) for at in _indices(self.stacked, counts)]
        if absent := [key for key in keys if key not in self.views]:
            raise Error(f"expected has no tensor {absent[0]!r}{nearest_key(absent[0], self.views)}")
        split = [name for name in split if name in self.axes]
        try:
            views = [steps.prepared(self.views[key], self.source) for key in keys]
            view = steps.stacked(views, counts)
            if self.source.rearrange is not None:
                pattern = self.source.rearrange.replace("->", " ".join(["->", *split, ""]))
                view = steps.rearranged(view, " ".join([*self.stacked, pattern]), self.rule.sizes)
        except Error as error:
            raise Error(f"{keys[0]}: {error}") from None
        return _Part(self.source, view, split, keys)


def _build_at(rule: Rule, inputs: Mapping[Source, _Input], binding: Binding) -> Iterator[Built]:
    actual = template(rule.actual)
    split = [name for name in actual.names if name not in binding]
    parts = {source: each.part(binding, split) for source, each in inputs.items()}
    uses = tuple(Use(key, source) for source in rule.tensors for key in parts[source].keys)
    counts = [_count(name, rule, list(parts.values())) for name in split]
    for at in _indices(split, counts):
        pieces = [each if isinstance(each, Zeros) else parts[each].at(at) for each in rule.sources]
        view = steps.fused(pieces, rule.concat, rule.groups)
        yield Built(actual.key(binding | at), view, uses, rule)


def _count(name: str, rule: Rule, parts: list[_Part]) -> int:
    """How many values a placeholder takes that only actual's key has."""
    counts = {part.view.shape[part.split.index(name)] for part in parts if name in part.split}
    if len(counts) > 1:
        raise Error(f"the sources give {{{name}}} the sizes {min(counts)} and {max(counts)}")
    if not counts and name not in rule.sizes:
        raise Error(f"only actual has {{{name}}}, so sizes must say how many there are")
    return counts.pop() if counts else rule.sizes[name]


def _indices(names: list[str], counts: Sequence[int]) -> Iterator[dict[str, int]]:
    _require_few(math.prod(count or 1 for count in counts))
    for index in itertools.product(*map(range, counts)):
        yield dict(zip(names, index, strict=True))


def _require_few(count: int) -> None:
    if count > MAX_TENSORS:
        raise Error(f"its placeholders stand for more than {MAX_TENSORS:,} tensors")
