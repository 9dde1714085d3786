"""Joins copies that differ by a constant step in a key's number: stacks, shards and replicas."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tensormatch.pairing.inference.search.copies import Copies, Copy, Solved, Tensors
from tensormatch.pairing.inference.search.strides import STILL, Digit, Index, Moves, Step, on_key
from tensormatch.pairing.names import Name


class Placed(NamedTuple):
    """A copy, and the key of actual's tensor that holds its origin."""

    key: str
    copy: Copy


class _Seen(NamedTuple):
    """A copy as one side's keys see it."""

    name: Name
    moving: Index
    """Its origin on the other side, which may move with a number in the name."""
    fixed: Hashable
    """Everything else."""


def fold(tensors: Tensors, solved: Solved) -> Iterator[tuple[str, Copies]]:
    """The copies of each tensor or, where ranks share the work evenly, of the first rank's."""

    def from_source(placed: Placed) -> _Seen:
        source, block = placed.copy
        fixed = placed.key, source._replace(key=""), tensors.view(source).shape
        name = tensors.expected_names[source.key]
        return _Seen(name, block.origin, (fixed, block.source_origin, block.digits))

    def from_actual(placed: Placed) -> _Seen:
        source, block = placed.copy
        fixed = source, tensors.actual[placed.key].shape, block.origin, block.digits
        return _Seen(tensors.actual_names[placed.key], block.source_origin, fixed)

    placed = [Placed(key, copy) for key, copies in solved.items() for copy in copies]
    stacked = _fold_all(placed, from_source, lambda n, number, move: Digit(n, move, number))
    single = {key: _padded(tensors, key, copies) for key, copies in _by_key(stacked).items()}
    placed = [Placed(key, copy) for key, copies in single.items() for copy in copies]
    left = dict(single)
    for key, copies in _by_key(_fold_all(placed, from_actual, Digit)).items():
        copies = _with_common_digits(_with_empty_ranks(tensors, key, copies, solved))
        keys = keys_reached(tensors.actual_names[key], on_key(copies[0].block.moves))
        is_even = len({frozenset(on_key(copy.block.moves)) for copy in copies}) == 1
        if is_even and all(len(single.get(each, copies)) == len(copies) for each in keys):
            yield key, copies
            for each in keys:
                left.pop(each, None)
    yield from left.items()


def keys_reached(name: Name, moves: Moves) -> list[str]:
    """The keys that digits with these lengths and steps reach from ``name``."""
    keys = []
    for counts in itertools.product(*(range(length) for length, _ in moves)):
        numbers = list(name.numbers)
        for count, (_, step) in zip(counts, moves, strict=True):
            numbers[~step.axis] += count * step.by
        keys.append(name.stem.key(numbers))
    return keys


def _by_key(placed: list[Placed]) -> Solved:
    found: Solved = {}
    for key, copy in placed:
        found.setdefault(key, []).append(copy)
    return found


def _with_digits(copy: Copy, digits: tuple[Digit, ...]) -> Copy:
    return copy._replace(block=copy.block._replace(digits=digits))


def _fold_all(
    placed: list[Placed], see: Callable[[Placed], _Seen], digit: Callable[[int, Step, Step], Digit]
) -> list[Placed]:
    """Fold along each number in turn, and again while that helps: one rank may count two things."""
    positions = max((len(see(each).name.numbers) for each in placed), default=0)
    for position in reversed(range(positions)):
        while len(folded := list(_fold_once(placed, see, digit, position))) < len(placed):
            placed = folded
    return placed


def _fold_once(
    placed: list[Placed],
    see: Callable[[Placed], _Seen],
    digit: Callable[[int, Step, Step], Digit],
    position: int,
) -> Iterator[Placed]:
    groups: dict[Hashable, list[tuple[_Seen, Placed]]] = {}
    for each in placed:
        seen = see(each)
        others = seen.name.numbers[:position], seen.name.numbers[position + 1 :]
        groups.setdefault((seen.name.stem, others, seen.fixed), []).append((seen, each))
    for group in groups.values():
        group.sort(key=lambda item: item[0].name.numbers)
        steps = [_steps(one[0], other[0], position) for one, other in itertools.pairwise(group)]
        start = 0
        while start < len(group):
            key, copy = group[start][1]
            length, step = 1, steps[start] if start < len(steps) else None
            while step and steps[start + length - 1 : start + length] == [step]:
                length += 1
            if step:
                copy = _with_digits(copy, (*copy.block.digits, digit(length, *step)))
            yield Placed(key, copy)
            start += length


def _steps(one: _Seen, other: _Seen, position: int) -> tuple[Step, Step] | None:
    """The step between two copies' numbers and between their origins, if both lead forward."""
    pairs = enumerate(zip(one.moving, other.moving, strict=True))
    moves = [Step(axis, to - start) for axis, (start, to) in pairs if to != start]
    if one.name == other.name or len(moves) > 1 or any(move.by < 0 for move in moves):
        return None
    number = Step(~position, other.name.numbers[position] - one.name.numbers[position])
    return number, moves[0] if moves else STILL


def _padded(tensors: Tensors, key: str, copies: Copies) -> Copies:
    """A lone copy, continued beyond its source's end over the zeros that follow it in actual."""
    if len(copies) > 1:
        return copies
    (copy,) = copies
    shape, source_shape = tensors.actual[key].shape, tensors.view(copy.source).shape
    digits = []
    for digit in copy.block.digits:
        (axis, by), (source_axis, source_by) = digit.actual, digit.source
        sharing = [d for d in copy.block.digits if d.actual.by and d.actual.axis == axis]
        if by == source_by == 1 and source_axis >= 0 and len(sharing) == 1:
            reach = copy.block.source_origin[source_axis] + digit.length
            if reach == source_shape[source_axis] and not copy.block.origin[axis]:
                digit = digit._replace(length=shape[axis])
        digits.append(digit)
    return [_with_digits(copy, tuple(digits))]


def _with_empty_ranks(tensors: Tensors, key: str, copies: Copies, solved: Solved) -> Copies:
    """A lone copy, continued over the last ranks if they hold nothing but padding."""
    if len(copies) > 1:
        return copies
    (copy,) = copies
    name, shape = tensors.actual_names[key], tensors.actual[key].shape
    for rank in _rank_digits(tensors, name, copy):
        length = rank.length
        while (following := name.moved(~rank.actual.axis, length * rank.actual.by)) not in solved:
            view = tensors.actual.get(following)
            if not view or view.shape != shape or tensors.constant(view) != 0:
                break
            length += 1
        if length > rank.length:
            others = [digit for digit in copy.block.digits if digit != rank]
            return [_with_digits(copy, (*others, rank._replace(length=length)))]
    return copies


def _rank_digits(tensors: Tensors, name: Name, copy: Copy) -> Iterator[Digit]:
    """The digits that count shards. If padding starts on the first rank, each number may be one."""
    shape = tensors.view(copy.source).shape
    for length, step, (axis, by) in copy.block.digits:
        if step.axis < 0 and by:
            yield Digit(length, step, Step(axis, by))
        elif by == 1 and axis >= 0 and length > shape[axis] and not on_key(copy.block.moves):
            numbers = range(len(name.numbers))
            yield from (Digit(1, Step(~at, 1), Step(axis, length)) for at in numbers)


def _with_common_digits(copies: Copies) -> Copies:
    """The copies with their digits on actual's key cut alike.

    Where every rank has its own queries but two share a key head, a rank's number is two digits.
    """
    cuts = {step for copy in copies for _, step in on_key(copy.block.moves)}
    return [
        _with_digits(copy, tuple(part for digit in copy.block.digits for part in _cut(digit, cuts)))
        for copy in copies
    ]


def _cut(digit: Digit, cuts: set[Step]) -> Iterator[Digit]:
    for cut in sorted(cut for cut in cuts if cut.axis == digit.actual.axis):
        inner, rest = divmod(cut.by, digit.actual.by or cut.by)
        if 1 < inner < digit.length and not rest and not digit.length % inner:
            yield digit._replace(length=inner)
            source_step = digit.source._replace(by=digit.source.by * inner)
            digit = Digit(digit.length // inner, cut, source_step)
    yield digit
