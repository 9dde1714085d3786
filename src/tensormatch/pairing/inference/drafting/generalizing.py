"""Joins the drafts of single layers into one for all, whose keys have placeholders such as {i}."""

import math
from collections.abc import Iterable

from tensormatch.core.grouping import grouped
from tensormatch.pairing.inference.drafting.drafts import Draft
from tensormatch.pairing.maps.keys import Number

Vector = tuple[int, ...]

PLACEHOLDERS = "ijklmpqrstuvwxyz"
_DIRECTIONS = 24


def join(drafts: Iterable[Draft], *, bounded: bool = False) -> list[Draft]:
    """As few drafts as there can be, by giving numbers that count together a placeholder.

    A placeholder stands for any number, unless it is ``bounded`` to exactly the drafts given.
    """
    joined = []
    for group in grouped(drafts, lambda draft: draft.form).values():
        group.sort(key=lambda draft: draft.constants)
        fewer = _join_once(group, bounded)
        joined += join(fewer, bounded=bounded) if len(fewer) < len(group) else group
    return joined


def _join_once(group: list[Draft], bounded: bool) -> list[Draft]:
    """Join along the direction in which the most drafts line up."""
    steps = [step for step in _directions(group) if bounded or _is_new(group[0], step)]
    options = [(step, _lines(group, step, bounded)) for step in steps]
    options = [option for option in options if _is_telling(group[0], *option)]
    if not options:
        return group
    step, lines = max(options, key=lambda option: max(map(len, option[1])))
    if bounded:
        return [_along(line, step, len(line)) if len(line) > 1 else line[0] for line in lines]
    longest = max(lines, key=len)[0]
    return [_aligned(_along(line, step, None), longest, step) for line in lines]


def _aligned(draft: Draft, model: Draft, step: Vector) -> Draft:
    """``draft`` moved along ``step`` to start where ``model`` does, though it lacks some layers."""
    leading = next(at for at, by in enumerate(step) if by)
    times = (draft.constants[leading] - model.constants[leading]) // step[leading]
    pairs = zip(draft.numbers, step, strict=True)
    numbers = tuple(each._replace(constant=each.constant - times * by) for each, by in pairs)
    return draft._replace(numbers=numbers) if min(n.constant for n in numbers) >= 0 else draft


def _directions(group: list[Draft]) -> list[Vector]:
    """Steps between the drafts' numbers that move every key forward, the shortest first."""
    vectors, owners = [draft.constants for draft in group], group[0].owners
    found = set()
    for anchor in (vectors[0], vectors[len(vectors) // 2], vectors[-1]):
        for vector in vectors:
            step = [high - low for low, high in zip(*sorted([anchor, vector]), strict=True)]
            moved = {owner for owner, by in zip(owners, step, strict=True) if by}
            if len(moved) == len(group[0].stems) and min(step) >= 0:
                found |= {tuple(step), tuple(by // math.gcd(*step) for by in step)}
    return sorted(found, key=lambda step: (sum(step), step))[:_DIRECTIONS]


def _is_new(draft: Draft, step: Vector) -> bool:
    """Whether ``step`` moves a number that cannot take any value already."""
    moved = (number for by, number in zip(step, draft.numbers, strict=True) if by)
    return any(all(name in draft.body.sizes for name, _ in number.terms) for number in moved)


def _lines(group: list[Draft], step: Vector, bounded: bool) -> list[list[Draft]]:
    """The drafts, sorted into lines along ``step``. A bounded line has no gaps."""
    leading = next(at for at, by in enumerate(step) if by)
    lines: dict[Vector, list[list[Draft]]] = {}
    for draft in group:
        constants = draft.constants
        times = constants[leading] // step[leading]
        base = tuple(value - times * by for value, by in zip(constants, step, strict=True))
        runs = lines.setdefault(base, [])
        gap = runs and constants[leading] - runs[-1][-1].constants[leading] > step[leading]
        if not runs or (bounded and gap):
            runs.append([])
        runs[-1].append(draft)
    return [run for runs in lines.values() for run in runs]


def _is_telling(draft: Draft, step: Vector, lines: list[list[Draft]]) -> bool:
    """Any two drafts lie on some line. It takes a third, or a reason, to trust a long step."""
    longest = max(map(len, lines))
    counts_on = any(by > 1 and number.terms for by, number in zip(step, draft.numbers, strict=True))
    return longest > 2 or (longest == 2 and (max(step) == 1 or counts_on))


def _along(line: list[Draft], step: Vector, size: int | None) -> Draft:
    first = line[0]
    taken = {name for number in first.numbers for name, _ in number.terms}
    name = next(name for name in PLACEHOLDERS if name not in taken)
    numbers = tuple(_plus(number, name, by) for number, by in zip(first.numbers, step, strict=True))
    sizes = {**first.body.sizes, name: size} if size else first.body.sizes
    members = tuple(single for draft in line for single in draft.singles)
    return Draft(first.body._replace(sizes=sizes), first.stems, numbers, None, members)


def _plus(number: Number, name: str, factor: int) -> Number:
    terms = sorted([*number.terms, (name, factor)], key=lambda term: -term[1])
    return number._replace(terms=tuple(terms)) if factor else number


def tidied(draft: Draft) -> Draft:
    """An unbounded draft as it is best read."""
    return _renamed(_from_zero(draft))


def _from_zero(draft: Draft) -> Draft:
    """``{i}`` for ``{i}``, in place of ``{i+1}`` for ``{i+1}``."""
    numbers = list(draft.numbers)
    for name in PLACEHOLDERS:
        factors = {at: by for at, each in enumerate(numbers) if (by := dict(each.terms).get(name))}
        times = min((numbers[at].constant // by for at, by in factors.items()), default=0)
        for at, by in factors.items():
            numbers[at] = numbers[at]._replace(constant=numbers[at].constant - times * by)
    return draft._replace(numbers=tuple(numbers))


def _renamed(draft: Draft) -> Draft:
    """``draft`` with its placeholders in the order of the alphabet, from left to right."""
    used = (name for number in draft.numbers for name, _ in number.terms)
    ours = dict.fromkeys(name for name in used if name in tuple(PLACEHOLDERS))
    new = dict(zip(ours, PLACEHOLDERS, strict=False))
    numbers = [
        number._replace(terms=tuple((new.get(name, name), by) for name, by in number.terms))
        for number in draft.numbers
    ]
    return draft._replace(numbers=tuple(numbers))
