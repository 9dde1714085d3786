"""`build`: the tensors that one rule makes from expected's, as lazy views."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.pairing.maps import steps
from tensormatch.pairing.maps.keys import ANY, Binding, template
from tensormatch.pairing.maps.rules import Rule, Source, Zeros

Views = Mapping[str, View]

MAX_TENSORS = 1 << 20
"""The most tensors that one application of a rule may take or give."""


class Use(NamedTuple):
    """One of expected's keys, and the source in a rule that matched it."""

    key: str
    source: Source


class Built(NamedTuple):
    """A tensor that actual should have under ``key``."""

    key: str
    view: View
    uses: tuple[Use, ...]
    """What it is made from. A tensor that is split off a larger one lists all that one's uses."""
    rule: Rule
    binding: Binding
    """The placeholders that are not axes. With the rule, this builds the tensor again."""


def build(rule: Rule, views: Views) -> list[Built]:
    """Every tensor that ``rule`` makes from ``views``. Raises `Error` if it does not fit them."""
    return [built for binding in bindings(rule, views) for built in build_at(rule, views, binding)]


def bindings(rule: Rule, views: Views) -> list[Binding]:
    """The values of the placeholders that are not axes, for each time that ``rule`` applies.

    The binding of a stacked placeholder is the number of tensors in the stack.
    """
    actual_names = template(rule.actual).names
    found: dict[tuple[tuple[str, int | str], ...], Binding] = {}
    for source in rule.tensors:
        shared = [name for name in template(source.key).names if _is_fixed(name, rule, source)]
        for binding in _matches(source, rule, views):
            fixed = {name: binding[name] for name in shared}
            known = found.setdefault(tuple(sorted(fixed.items())), fixed)
            for name in binding.keys() - shared - set(actual_names):
                known[name] = max(int(known.get(name, 0)), int(binding[name]) + 1)
    return list(found.values())


def _is_fixed(name: str, rule: Rule, source: Source) -> bool:
    """Whether a placeholder in a source's key is no axis: actual has it too, or it is a copy's."""
    is_axis = name in steps.axis_names(source.rearrange or "")
    return not is_axis or name in template(rule.actual).names


def _matches(source: Source, rule: Rule, views: Views) -> Iterator[Binding]:
    wanted = template(source.key)
    for key in views if wanted.names else views.keys() & {wanted.key({})}:
        binding = wanted.match(key)
        if binding is not None and all(
            int(value) < rule.sizes.get(name, math.inf)
            for name, value in binding.items()
            if name != ANY
        ):
            yield binding


def build_at(rule: Rule, views: Views, binding: Binding) -> Iterator[Built]:
    """The tensors that ``rule`` makes for one of its `bindings`."""
    actual = template(rule.actual)
    split = [name for name in actual.names if name not in binding]
    parts = [
        source if isinstance(source, Zeros) else _part(source, rule, views, binding, split)
        for source in rule.sources
    ]
    tensors = [part for part in parts if isinstance(part, _Part)]
    uses = tuple(use for part in tensors for use in part.uses)
    counts = [_count(name, rule, tensors) for name in split]
    for index in _indices(counts):
        at = dict(zip(split, index, strict=True))
        pieces = [part if isinstance(part, Zeros) else part.at(at) for part in parts]
        view = steps.fused(pieces, rule.concat, rule.groups)
        yield Built(actual.key(binding | at), view, uses, rule, binding)


class _Part(NamedTuple):
    """A source after its pattern, with a leading axis for each placeholder that splits it."""

    source: Source
    view: View
    split: list[str]
    uses: list[Use]

    def at(self, index: Mapping[str, int]) -> View:
        view = steps.unstacked(self.view, [index[name] for name in self.split])
        return steps.computed(view, self.source)


def _part(source: Source, rule: Rule, views: Views, binding: Binding, split: list[str]) -> _Part:
    wanted = template(source.key)
    stack = [name for name in wanted.names if not _is_fixed(name, rule, source)]
    counts = tuple(rule.sizes.get(name) or int(binding.get(name, 1)) for name in stack)
    keys = [wanted.key(binding | dict(zip(stack, at, strict=True))) for at in _indices(counts)]
    if absent := [key for key in keys if key not in views]:
        raise Error(f"expected has no tensor {absent[0]!r}")
    split = [name for name in split if name in steps.axis_names(source.rearrange or "")]
    try:
        view = steps.stacked([steps.prepared(views[key], source) for key in keys], counts)
        if source.rearrange is not None:
            pattern = " ".join([*stack, source.rearrange.replace("->", f"-> {' '.join(split)} ")])
            view = steps.rearranged(view, pattern, rule.sizes)
    except Error as error:
        raise Error(f"{keys[0]}: {error}") from None
    return _Part(source, view, split, [Use(key, source) for key in keys])


def _count(name: str, rule: Rule, parts: list[_Part]) -> int:
    """How many values a placeholder takes that only actual's key has."""
    counts = {part.view.shape[part.split.index(name)] for part in parts if name in part.split}
    if len(counts) > 1:
        raise Error(f"the sources give {{{name}}} the sizes {min(counts)} and {max(counts)}")
    if not counts and name not in rule.sizes:
        raise Error(f"only actual has {{{name}}}, so sizes must say how many there are")
    return counts.pop() if counts else rule.sizes[name]


def _indices(counts: list[int] | tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if math.prod(count or 1 for count in counts) > MAX_TENSORS:
        raise Error(f"its placeholders stand for more than {MAX_TENSORS:,} tensors")
    return itertools.product(*map(range, counts))
