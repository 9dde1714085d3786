"""`write_draft`: says the copies of one tensor as a rule, with a pattern of einops for each."""

import itertools
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensormatch.pairing.inference.drafting.drafts import Draft, Evidence
from tensormatch.pairing.inference.drafting.folding import keys_reached
from tensormatch.pairing.inference.drafting.stacks import flaw_in
from tensormatch.pairing.inference.search.copies import Copies, Copy, Tensors
from tensormatch.pairing.inference.search.strides import Block, Digit, Moves, Step, on_key
from tensormatch.pairing.maps.keys import Number
from tensormatch.pairing.maps.rules import Rule, Source, Take, Zeros
from tensormatch.pairing.names import Name, Stem

_MAX_SOURCES = 256


class Irregular(Exception):
    """No rule can say where these copies lie."""


class _Runs(NamedTuple):
    """The places that digits reach on one axis: ``repeats`` runs that are ``every`` apart."""

    start: int
    length: int
    repeats: int = 1
    every: int = 0


def write_draft(tensors: Tensors, key: str, copies: Copies) -> Draft | None:
    """The rule for ``key`` and the keys that the copies' digits reach, if any rule can say it."""
    for attempt in (copies, [part for copy in copies for part in _unrolled(copy)]):
        with suppress(Irregular):
            return _draft(tensors, key, attempt)
    return None


def _unrolled(copy: Copy) -> Copies:
    """``copy`` in parts, without its short digits. Those may only pair two gates by chance."""
    block = copy.block
    short = [d for d in block.digits if d.length <= 4 and min(d.actual.axis, d.source.axis) >= 0]
    short = [digit for digit in short if min(digit.actual.by, digit.source.by) > 1]
    if not 0 < len(short) <= 2:
        return [copy]
    counts = np.indices([digit.length for digit in short]).reshape(len(short), -1)
    sides = block._replace(digits=tuple(short)).indices(list(counts))
    origins, source_origins = (np.transpose(side).tolist() for side in sides)
    rest = tuple(digit for digit in block.digits if digit not in short)
    pairs = zip(origins, source_origins, strict=True)
    return [Copy(copy.source, Block(tuple(to), tuple(start), rest)) for to, start in pairs]


def _draft(tensors: Tensors, key: str, copies: Copies) -> Draft:
    if len(copies) > _MAX_SOURCES:
        raise Irregular
    copies = sorted(copies, key=lambda copy: copy.block.origin)
    name, shape = tensors.actual_names[key], tensors.actual[key].shape
    key_moves = on_key(copies[0].block.moves)
    placeholders = _placeholders(name.stem, key_moves, "rank", taken=())
    sizes: dict[str, int | None] = {placeholders[step]: length for length, step in key_moves}
    parts = [_Part(tensors, copy, len(shape), placeholders, sizes) for copy in copies]
    concat, groups, sources = _layout(shape, copies, [part.source for part in parts])
    if len(parts) == 1 and (inferred := parts[0].sole_placeholder()):
        del sizes[inferred]
    body = Rule("", sources, {name: n for name, n in sizes.items() if n}, concat, groups)
    numbers = [*_numbers(name, placeholders), *(n for part in parts for n in part.numbers)]
    stems = name.stem, *(part.name.stem for part in parts)
    evidence = _evidence(tensors, keys_reached(name, key_moves), parts)
    return Draft(body, stems, tuple(numbers), evidence)


def _evidence(tensors: Tensors, keys: list[str], parts: list["_Part"]) -> Evidence:
    first = parts[0]
    block, names = first.copy.block, tensors.expected_names
    return Evidence(
        actual=tuple(keys),
        sources=tuple(key for part in parts for key in part.keys),
        takes=tuple(part.source.take for part in parts for _ in part.keys),
        shapes=(tensors.actual[keys[0]].shape, tensors.expected[first.keys[0]].shape),
        start=(*first.name.numbers, *block.source_origin),
        layers=frozenset(
            (*names[key].numbers, *_source_origin(part.copy.block, in_stack=True))
            for part in parts
            for key in part.keys
        ),
        replicas=frozenset(
            (~step.axis, n) for n, step, source in block.digits if step.axis < 0 and not source.by
        ),
        axes=frozenset((digit.source.axis, digit.actual.axis) for digit in _inner_digits(block)),
        repeated=frozenset(key for part in parts if _repeats(part.copy.block) for key in part.keys),
        shuffled=frozenset(
            key for part in parts if _shuffles(part.copy.block) for key in part.keys
        ),
        scaled=frozenset(key for part in parts if _scales(part.source) for key in part.keys),
        way=tuple(_way(part.name.stem, part.copy) for part in parts),
        flaw=flaw_in(tensors, [part.copy for part in parts]),
    )


def _repeats(block: Block) -> bool:
    """Whether values have more places than sources. Each layer may have an equal buffer."""
    places = math.prod(digit.length for digit in _inner_digits(block) if not digit.source.by)
    return places > math.prod(digit.length for digit in block.digits if not digit.actual.by)


def _shuffles(block: Block) -> bool:
    digits = (digit for digit in _inner_digits(block) if digit.length > 1 and digit.source.by)
    return any(
        (one.source.axis, one.actual.axis) == (other.source.axis, other.actual.axis)
        and (one.source.by < other.source.by) != (one.actual.by < other.actual.by)
        for one, other in itertools.combinations(digits, 2)
    )


def _scales(source: Source) -> bool:
    return source.multiply != source.divide


def _way(stem: Stem, copy: Copy) -> Hashable:
    """All that a copy has in common with that of another layer."""
    source, block = copy
    origins = block.origin, _source_origin(block, in_stack=False)
    return stem, source._replace(key=""), origins, _inner_digits(block)


def _inner_digits(block: Block) -> frozenset[Digit]:
    """The digits that stay within one of actual's tensors."""
    return frozenset(digit for digit in block.digits if digit.actual.axis >= 0)


def _source_origin(block: Block, *, in_stack: bool) -> tuple[int, ...]:
    """The origin along the source's axes of which a tensor takes one slice, or along the others."""
    kept = {digit.source.axis for digit in _inner_digits(block) if digit.source.by}
    return tuple(at for axis, at in enumerate(block.source_origin) if (axis in kept) != in_stack)


def _runs(start: int, moves: Moves, axis: int) -> _Runs:
    length, repeats, every = 1, 1, 0
    for by, size in sorted((step.by, n) for n, step in moves if step.by and step.axis == axis):
        if not every and by == length:
            length *= size
        elif (not every and by > length) or by == every * repeats:
            repeats, every = repeats * size, every or by
        else:
            raise Irregular
    return _Runs(start, length, repeats, every)


def _layout(
    shape: Sequence[int], copies: Copies, sources: list[Source]
) -> tuple[int, int, tuple[Source | Zeros, ...]]:
    """The axis along which copies lie side by side, their groups, and the zeros between them."""
    places = []
    for copy in copies:
        moves = copy.block.moves
        places.append([_runs(start, moves, axis) for axis, start in enumerate(copy.block.origin)])
    cut = {at for runs in places for at, size in enumerate(shape) if runs[at] != _Runs(0, size)}
    if not cut and len(copies) == 1:
        return 0, 1, tuple(sources)
    if len(cut) != 1:
        raise Irregular
    (axis,) = cut
    groups = places[0][axis].repeats
    every, rest = divmod(shape[axis], groups)
    found: list[Source | Zeros] = []
    reached = 0
    for source, runs in zip(sources, (each[axis] for each in places), strict=True):
        if rest or runs.start < reached or (runs.repeats, runs.every or every) != (groups, every):
            raise Irregular
        found += [Zeros((runs.start - reached) * groups), source]
        reached = runs.start + runs.length
    if reached > every:
        raise Irregular
    found.append(Zeros((every - reached) * groups))
    return axis, groups, tuple(each for each in found if each != Zeros(0))


def _placeholders(stem: Stem, moves: Moves, default: str, taken: Iterable[str]) -> dict[Step, str]:
    """A name for each digit on a key: what the text before its number says that it counts."""
    names: dict[Step, str] = {}
    for _, step in sorted(moves, key=lambda move: (~move[1].axis, -move[1].by)):
        before = stem.parts[~step.axis]
        word = re.search(r"(layer|block|expert|rank|stage|shard)s?[^a-z]*$", before.lower())
        names[step] = _unused(word[1] if word else default, {*names.values(), *taken})
    return names


def _unused(name: str, taken: set[str]) -> str:
    choices = (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3)))
    return next(choice for choice in choices if choice not in taken)


def _numbers(name: Name, placeholders: dict[Step, str]) -> list[Number]:
    numbers = []
    for position, (number, width) in enumerate(zip(name.numbers, name.stem.widths, strict=True)):
        terms = [(text, step.by) for step, text in placeholders.items() if step.axis == ~position]
        numbers.append(Number(tuple(sorted(terms, key=lambda term: -term[1])), number, width))
    return numbers


class _Part:
    """One copy as a source of a rule. It adds the sizes that its pattern needs to ``sizes``.

    All sources share those, so they also list the names whose sizes are left to einops.
    """

    def __init__(
        self,
        tensors: Tensors,
        copy: Copy,
        rank: int,
        placeholders: dict[Step, str],
        sizes: dict[str, int | None],
    ) -> None:
        self.copy, self.shape, self.sizes = copy, tensors.view(copy.source).shape, sizes
        self.name = tensors.expected_names[copy.source.key]
        digits = copy.block.digits
        self.names = {d: placeholders[d.actual] for d in digits if d.actual in placeholders}
        self.lengths = {digit: digit.length for digit in digits}
        key_moves = on_key(copy.block.source_moves)
        self.keys = keys_reached(self.name, key_moves)
        self.numbers = _numbers(self.name, self._name_stack(tensors, key_moves))
        sources, places = {d: d.source for d in digits}, {d: d.actual for d in digits}
        self.left = [_along(sources, axis) for axis in range(len(self.shape))]
        self.right = [_along(places, axis) for axis in range(rank)]
        self._join_neighbors()
        self._name_axes()
        self.source = self._cropped()._replace(key="", rearrange=self._pattern())

    def sole_placeholder(self) -> str | None:
        """A placeholder that is a whole axis of the source, and so needs no size."""
        whole = (group[0] for group in self.left if len(group) == 1)
        return next((self.names[digit] for digit in whole if digit.actual.axis < 0), None)

    def _name(self, digit: Digit, wanted: str, size: int | None) -> str:
        """Name a digit, with a suffix if that name has another size in this rule."""
        clashing = {name for name, other in self.sizes.items() if other != size}
        name = self.names[digit] = _unused(wanted, {*clashing, *self.names.values()})
        self.sizes[name] = size
        return name

    def _name_stack(self, tensors: Tensors, moves: Moves) -> dict[Step, str]:
        """Name the digits on the source's key. One that counts all that there are needs no size."""
        wanted, found = _placeholders(self.name.stem, moves, "n", self.names.values()), {}
        for digit in self.copy.block.digits:
            if digit.source in wanted:
                position = ~digit.source.axis
                beyond = self.name.moved(position, digit.length * digit.source.by)
                from_first = not self.name.numbers[position] and digit.source.by == 1
                is_all = from_first and beyond not in tensors.expected_names
                size = None if is_all else digit.length
                found[digit.source] = self._name(digit, wanted[digit.source], size)
        return found

    def _join_neighbors(self) -> None:
        """Let the inner of two digits vanish into the outer, if they stay side by side.

        A gap between them on either side is the business of ``take`` or ``groups``.
        """
        neighbors = {pair for group in self.right for pair in itertools.pairwise(group)}
        for group in self.left:
            for outer, inner in reversed(list(itertools.pairwise(group))):
                if (outer, inner) in neighbors:
                    self.lengths[outer] *= self.lengths.pop(inner)
        self.left, self.right = (
            [[digit for digit in group if digit in self.lengths] for group in side]
            for side in (self.left, self.right)
        )

    def _name_axes(self) -> None:
        """Name the other digits. The outermost in each axis of the source needs no size."""
        for axis, group in enumerate(self.left):
            base = ("row", "col")[axis] if len(self.shape) <= 2 else "abcdefgh"[axis % 8]
            unnamed = [digit for digit in group if digit not in self.names]
            for index, digit in enumerate(unnamed):
                name = f"{base}{index}" if len(unnamed) > 1 else base
                self._name(digit, name, self.lengths[digit] if index else None)
        for digit in self.lengths:
            if digit not in self.names:
                self._name(digit, "copy", digit.length)

    def _pattern(self) -> str | None:
        left, right = ([self._group(g) for g in side] for side in (self.left, self.right))
        if left == right:
            return None
        if left[1:] == right[1:] and left and right:  # So that a weight and its bias agree.
            left, right = [left[0], "..."], [right[0], "..."]
        return " ".join([*left, "->", *right])

    def _group(self, digits: list[Digit]) -> str:
        text = " ".join(self.names[digit] for digit in digits)
        return f"({text})" if len(digits) > 1 else text or "1"

    def _cropped(self) -> Source:
        """The source with the `Take` and the padding that leave just what the copy reaches."""
        moves = self.copy.block.source_moves
        takes, pad = [], []
        for axis, size in enumerate(self.shape):
            start, length, repeats, every = _runs(self.copy.block.source_origin[axis], moves, axis)
            if every and (repeats * every != size or start + length > every):
                raise Irregular
            if every or start or length < size:
                takes.append(Take(axis, start, min(start + length, size), every or None))
            pad.append(max(start + length - size, 0))
        source = self.copy.source
        if len(takes) > 1 or (takes and (source.flip or source.reshape)):
            raise Irregular
        return source._replace(take=next(iter(takes), None), pad=tuple(pad) if any(pad) else ())


def _along(steps: dict[Digit, Step], axis: int) -> list[Digit]:
    """The digits that move along one axis of one side, from the outermost to the innermost."""
    found = [digit for digit, step in steps.items() if step.by and step.axis == axis]
    return sorted(found, key=lambda digit: -steps[digit].by)
