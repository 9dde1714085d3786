"""Shortens a map: rules that differ only in words of their keys share ``{*}``, and idle ones go."""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator

from tensormatch.pairing.inference.drafting.drafts import frozen
from tensormatch.pairing.maps.building import Views, matches
from tensormatch.pairing.maps.keys import template
from tensormatch.pairing.maps.rules import Rule, Source


def shortened(rules: list[Rule], expected: Views) -> list[Rule]:
    """Rules that build the same tensors as ``rules``."""
    taken = [_taken(rule, expected) for rule in rules]
    uses = Counter(key for keys in taken for key in keys)
    makers = Counter(rule.actual for rule in rules)
    left = {
        number: rule
        for number, rule in enumerate(rules)
        if not _is_idle(rule) or makers[rule.actual] > 1 or any(uses[k] > 1 for k in taken[number])
    }
    shared: dict[Hashable, tuple[Rule, list[int]]] = {}
    for number, rule in left.items():
        for general in _with_any_words(rule):
            shared.setdefault(frozen(general), (general, []))[1].append(number)
    joined = {}
    for general, numbers in sorted(shared.values(), key=lambda each: -len(each[1])):
        if len(numbers) < 2 or not all(number in left for number in numbers):
            continue
        if _taken(general, expected) == set().union(*(taken[number] for number in numbers)):
            joined[numbers[0]] = general
            for number in numbers:
                del left[number]
    return [rule for _, rule in sorted((left | joined).items())]


def _taken(rule: Rule, expected: Views) -> set[str]:
    return {key for source in rule.tensors for key in matches(source, rule, expected)}


def _is_idle(rule: Rule) -> bool:
    """Whether a rule does only what happens anyway to a tensor that no rule takes."""
    return rule.sources == (Source(rule.actual),) and rule.suspect is None


def _with_any_words(rule: Rule) -> Iterator[Rule]:
    """``rule`` with ``{*}`` for each run of words that all its keys share, the shortest first."""
    words = list(re.finditer(r"[^./]+", rule.actual))
    runs = itertools.combinations_with_replacement(words, 2)
    for text in sorted((rule.actual[first.start() : last.end()] for first, last in runs), key=len):
        run = re.compile(rf"(?<![^./]){re.escape(text)}(?![^./])")
        keys = [rule.actual, *(source.key for source in rule.tensors)]
        if any(len(run.findall(key)) != 1 for key in keys):
            continue
        elsewhere = {name for key in keys for name in template(run.sub("", key)).names}
        if elsewhere.union(rule.sizes).isdisjoint(template(text).names):
            sources = [
                each._replace(key=run.sub("{*}", each.key)) if isinstance(each, Source) else each
                for each in rule.sources
            ]
            yield rule._replace(actual=run.sub("{*}", rule.actual), sources=tuple(sources))
