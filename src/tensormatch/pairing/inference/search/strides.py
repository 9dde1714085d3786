"""Finds strided blocks that two arrays of fingerprints have in common.

Whatever einops can do to a tensor is one such block: counting through the block's digits steps
along one axis of each array at a time.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

Index = tuple[int, ...]

TAKEN, WILD = np.uint64(1), np.uint64(2)
"""These replace fingerprints of actual: the first matches nothing, and the second anything."""
_SEEDS = 4
_PARTNERS = 4
_HEADS = 256
_BLOCKS = 16
"""The most blocks from one source. More would be a shuffle, which no rule describes."""


class Step(NamedTuple):
    """A move along an axis. The axis ``~n`` is the nth number in the tensor's key."""

    axis: int
    by: int


STILL = Step(0, 0)
Moves = list[tuple[int, Step]]
"""The length of each of some digits, with its step on one side."""


class Digit(NamedTuple):
    """``length`` places at a constant step in actual, and the step between their sources."""

    length: int
    actual: Step
    source: Step


class Block(NamedTuple):
    """The places that counting through ``digits`` reaches from an origin on each side."""

    origin: Index
    source_origin: Index
    digits: tuple[Digit, ...]

    @property
    def size(self) -> int:
        return math.prod(digit.length for digit in self.digits)

    @property
    def moves(self) -> Moves:
        return [(digit.length, digit.actual) for digit in self.digits]

    @property
    def source_moves(self) -> Moves:
        return [(digit.length, digit.source) for digit in self.digits]

    def in_actual(self, array: np.ndarray) -> np.ndarray:
        """The block in an array of actual's shape, with one axis for each digit. It is no copy."""
        return _strided(array, self.origin, self.moves)

    def in_source(self, array: np.ndarray) -> np.ndarray:
        return _strided(array, self.source_origin, self.source_moves)

    def indices(self, counts: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The indices in actual and in the source where the digits have these values."""
        length = len(counts[0]) if counts else 1
        actual = [np.full(length, at) for at in self.origin]
        source = [np.full(length, at) for at in self.source_origin]
        for digit, count in zip(self.digits, counts, strict=True):
            actual[digit.actual.axis] += count * digit.actual.by
            if digit.source.by:
                source[digit.source.axis] += count * digit.source.by
        return actual, source


def on_key(moves: Moves) -> Moves:
    """The moves that count in a number of the tensor's key, and not along one of its axes."""
    return [(length, step) for length, step in moves if step.axis < 0]


def _strided(array: np.ndarray, origin: Index, moves: Moves) -> np.ndarray:
    rest: Any = (*(slice(at, None) for at in origin), ...)
    strides = [step.by and step.by * array.strides[step.axis] for _, step in moves]
    return as_strided(array[rest], [length for length, _ in moves], strides)


def take_blocks(actual: np.ndarray, source: np.ndarray, least: int = 1) -> list[Block]:
    """The blocks of ``actual`` that come from ``source``, which are marked as `TAKEN` there.

    A block needs ``least`` different fingerprints. Zeros, which may be padding, do not count.
    """
    blocks: list[Block] = []
    found = np.isin(actual, source) if least == 1 else np.ones(actual.shape, bool)
    while len(blocks) < _BLOCKS:
        found &= actual != TAKEN
        telling = found & (actual != 0)
        if not telling.any():
            break
        origins = dict.fromkeys(_index(flags.argmax(), actual) for flags in (found, telling))
        grown = [
            _grow(actual, source, Block(origin, seed, ()))
            for origin in origins
            for seed in _seeds(actual, source, origin)
        ]
        grown = [block for block in grown if _variety(block.in_source(source), least) >= least]
        if not grown:
            break
        blocks.append(max(grown, key=lambda block: block.size))
        blocks[-1].in_actual(actual)[...] = TAKEN
    return blocks


def _index(flat: np.intp, array: np.ndarray) -> Index:
    return tuple(map(int, np.unravel_index(flat, array.shape)))


def _variety(block: np.ndarray, wanted: int) -> int:
    """How many different fingerprints other than zero's there are, at least up to ``wanted``."""
    return len(np.unique(block[block != 0][: 64 * wanted]))


def _seeds(actual: np.ndarray, source: np.ndarray, origin: Index) -> list[Index]:
    """The places in ``source`` from which the one at ``origin`` most likely comes."""
    places = np.flatnonzero(source == actual[origin])
    if len(places) > _SEEDS:
        places = places[np.argsort(-_run_lengths(actual, source, origin, places), kind="stable")]
    return [_index(place, source) for place in places[:_SEEDS]]


def _run_lengths(
    actual: np.ndarray, source: np.ndarray, origin: Index, places: np.ndarray
) -> np.ndarray:
    """For each of ``places``, how many of its next neighbors follow ``origin`` in actual too."""
    longest, flat = np.zeros(len(places), int), source.ravel()
    strides = {math.prod(source.shape[axis + 1 :]) for axis in range(source.ndim)}
    for axis, stride, (by, source_by) in itertools.product(
        range(actual.ndim), strides, [(1, 1), (2, 1), (1, 2)]
    ):
        alive = np.arange(len(places))
        for count, wanted in enumerate(_line(actual, origin, axis)[::by][1:8], 1):
            ahead = places[alive] + count * source_by * stride
            alive = alive[flat.take(ahead, mode="clip") == wanted]
            longest[alive] = np.maximum(longest[alive], count)
    return longest


def _line(array: np.ndarray, origin: Index, axis: int) -> np.ndarray:
    """The values from ``origin`` on, along one axis."""
    index: Any = (*origin[:axis], slice(origin[axis], None), *origin[axis + 1 :])
    return array[index]


def _grow(actual: np.ndarray, source: np.ndarray, block: Block) -> Block:
    """Add digits to ``block`` while any fits, the longest first: short ones may fit by chance."""
    while True:
        digit = _next_digit(actual, source, block, _just_past)
        digit = digit or _next_digit(actual, source, block, _periods)
        if digit is None:
            return block._replace(digits=merged(block.digits))
        block = block._replace(digits=(*block.digits, digit))


def _just_past(array: np.ndarray, moves: Moves) -> list[Step]:
    """The steps that continue a block without a gap. One side nearly always has none."""
    steps = [Step(axis, 1) for axis in range(array.ndim)]
    return steps + [Step(step.axis, step.by * length) for length, step in moves if step.by]


def _periods(array: np.ndarray, moves: Moves) -> list[Step]:
    """The steps that divide an axis evenly, as from a part of one head to that of the next."""
    axes = {step.axis for _, step in moves if step.by}
    return [
        Step(axis, array.shape[axis] // count)
        for axis in sorted(axes)
        for count in range(2, _HEADS + 1)
        if not array.shape[axis] % count
    ]


def _next_digit(
    actual: np.ndarray,
    source: np.ndarray,
    block: Block,
    propose: Callable[[np.ndarray, Moves], list[Step]],
) -> Digit | None:
    """The longest digit that pairs a proposed step on one side with a step to the same value."""
    pairs = []
    for step in propose(actual, block.moves):
        if _room(actual, block.origin, block.moves, step) > 1:
            value = _line(actual, block.origin, step.axis)[step.by]
            pairs += [(step, other) for other in _steps_to(source, block.source_origin, value)]
            pairs += [(step, STILL)] if value == source[block.source_origin] else []
    for step in propose(source, block.source_moves):
        if _room(source, block.source_origin, block.source_moves, step) > 1:
            value = _line(source, block.source_origin, step.axis)[step.by]
            pairs += [(other, step) for other in _steps_to(actual, block.origin, value)]
    digits = (_longest(actual, source, block, *pair) for pair in dict.fromkeys(pairs))
    longer = (digit for digit in digits if digit.length > 1)
    return max(longer, key=lambda digit: (digit.length, digit.source.by > 0), default=None)


def _steps_to(array: np.ndarray, origin: Index, value: np.uint64) -> Iterator[Step]:
    for axis in range(array.ndim):
        places = np.flatnonzero(_line(array, origin, axis)[1:] == value)
        yield from (Step(axis, int(place) + 1) for place in places[:_PARTNERS])


def _room(array: np.ndarray, origin: Index, moves: Moves, step: Step) -> int:
    """How long a digit with this step can be, if it is to nest with the others and stay inside."""
    others = [(length, by) for length, (axis, by) in moves if axis == step.axis and by]
    if any(by <= step.by < by * length for length, by in others):
        return 1
    last = origin[step.axis] + sum((length - 1) * by for length, by in others)
    inside = (array.shape[step.axis] - 1 - last) // step.by + 1
    return min([inside, *(by // step.by for _, by in others if by > step.by)])


def _longest(
    actual: np.ndarray, source: np.ndarray, block: Block, step: Step, source_step: Step
) -> Digit:
    """The digit with these steps, as far as whole copies of ``block`` match along it."""
    room = _room(actual, block.origin, block.moves, step)
    if source_step.by:
        room = min(room, _room(source, block.source_origin, block.source_moves, source_step))
    longest = block._replace(digits=(Digit(room, step, source_step), *block.digits))
    held, wanted = longest.in_actual(actual), longest.in_source(source)
    length = 1
    while length < room:
        ahead = slice(length, 2 if length == 1 else 16 * length)
        same = (held[ahead] == wanted[ahead]) | (held[ahead] == WILD)
        fits = same.reshape(len(same), -1).all(axis=1)
        if not fits.all():
            return Digit(length + int(fits.argmin()), step, source_step)
        length += len(fits)
    return Digit(length, step, source_step)


def merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The same digits in one order, as few as can be: two that continue each other become one."""
    found: list[Digit] = []
    for digit in sorted((digit for digit in digits if digit.length > 1), key=lambda d: d.actual):
        if found and (digit.actual, digit.source) == _continuation(found[-1]):
            found[-1] = found[-1]._replace(length=found[-1].length * digit.length)
        else:
            found.append(digit)
    return tuple(found)


def _continuation(digit: Digit) -> tuple[Step, ...]:
    return tuple(Step(axis, by * digit.length) for axis, by in (digit.actual, digit.source))
