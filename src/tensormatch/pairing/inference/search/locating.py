"""Locates a tensor's values among sources: line by line, or in a small tensor value by value."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensormatch.core.dtypes import DType
from tensormatch.core.view import View
from tensormatch.engine.fingerprints import common_type, value_fingerprints
from tensormatch.pairing.inference.search.copies import Copies, Copy, Tensors, fingerprints
from tensormatch.pairing.inference.search.strides import (
    TAKEN,
    WILD,
    Block,
    Digit,
    Step,
    merged,
    take_blocks,
)
from tensormatch.pairing.maps.lines import Lines, Match
from tensormatch.pairing.maps.rules import Source

SMALL = 1 << 22
"""The most values of a tensor that is searched value by value."""
_VALUE_BUDGET = 1 << 28
"""The most values that such searches read in all."""
_VARIETY = 6
"""How many different values a block must have, to be no coincidence."""


class Located(NamedTuple):
    copies: Copies
    share: float
    """The share of the tensor's lines that the copies explain, leaving out those of zeros."""


NOWHERE = Located([], 0.0)


class Locator:
    """Searches sources, and keeps their fingerprints for the next search."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.lines = Lines()
        self._values_read = 0

    def by_lines(self, key: str, sources: Iterable[Source], own: Lines) -> Located:
        """Search ``sources`` in order until every line is found. ``own`` keeps the tensor's."""
        actual = self.tensors.actual[key]
        tilings: dict[tuple[int, DType], _Tiling] = {}
        for source in sources:
            for match in self.lines.shared(actual, self.tensors.view(source), own):
                if (match.axis, match.dtype) not in tilings:
                    tilings[match.axis, match.dtype] = _Tiling(match.actual)
                tilings[match.axis, match.dtype].add(source, match)
            complete = [self._copies(key, each) for each in tilings.values() if each.share == 1]
            if right := [copies for copies in complete if self.tensors.holds(key, copies)]:
                return Located(min(right, key=len), 1.0)
            tilings = {way: each for way, each in tilings.items() if each.share < 1}
        if not tilings:
            return NOWHERE
        best = max(tilings.values(), key=lambda tiling: tiling.share)
        return Located(self._copies(key, best.forgiving()), best.share)

    def _copies(self, key: str, tiling: "_Tiling") -> Copies:
        """The blocks of lines as blocks of values. One line of each shows the order within all."""
        copies = []
        for source, match, block in tiling.blocks:
            held = block.in_actual(match.actual)
            telling = (held != 0) & (held == block.in_source(match.expected))
            counts = np.unravel_index(telling.argmax(), held.shape)
            place, source_place = block.indices([np.array([count]) for count in counts])
            line = _line(self.tensors.actual[key], place, match.axis, match.dtype)
            wanted = _line(self.tensors.view(source), source_place, match.source_axis, match.dtype)
            length = self.tensors.actual[key].shape[match.axis]
            inner = _order_within(line, wanted, length)
            if not inner:
                return []
            copies += [Copy(source, _joined(block, each, match)) for each in inner]
        return copies

    def by_values(self, key: str, sources: Iterable[Source]) -> Located:
        """Search for runs of values, for a tensor that shares no whole line with its sources."""
        actual = self.tensors.actual[key]
        views = {source: self.tensors.view(source) for source in sources}
        views = {source: view for source, view in views.items() if 1 < view.size <= SMALL}
        if actual.size > SMALL or not views:
            return NOWHERE
        dtype = common_type(actual.dtype, next(iter(views.values())).dtype)
        left, copies = fingerprints(actual, dtype), Copies()
        while ((left != TAKEN) & (left != 0)).any():
            for source, view in views.items():
                self._values_read += view.size + actual.size
                if self._values_read > _VALUE_BUDGET:
                    return NOWHERE
                if blocks := take_blocks(left, fingerprints(view, dtype), _VARIETY):
                    copies += [Copy(source, block) for block in blocks]
                    views[source] = views.pop(source)  # Another source most likely comes next.
                    break
            else:
                return NOWHERE
        return Located(copies, 1.0)


class _Tiling:
    """The blocks that have been found among a tensor's lines along one axis."""

    def __init__(self, lines: np.ndarray) -> None:
        self.lines, self.left = lines, lines.copy()
        self.matches: list[tuple[Source, Match]] = []
        self.blocks: list[tuple[Source, Match, Block]] = []
        self.share = 0.0

    def add(self, source: Source, match: Match) -> None:
        self.matches.append((source, match))
        self.blocks += [(source, match, each) for each in take_blocks(self.left, match.expected)]
        self.share = 1 - np.count_nonzero(self._unexplained()) / np.count_nonzero(self.lines)

    def _unexplained(self) -> np.ndarray:
        return (self.left != TAKEN) & (self.left != 0)

    def forgiving(self) -> "_Tiling":
        """The same search, in which a line that was changed, and so is nowhere, fits any block."""
        again = _Tiling(self.lines)
        again.left[self._unexplained()] = WILD
        for source, match in self.matches:
            again.add(source, match)
        return again if len(again.blocks) <= len(self.blocks) else self


def _line(view: View, place: list[np.ndarray], axis: int, dtype: DType) -> np.ndarray:
    box = [slice(int(at[0]), int(at[0]) + 1) for at in place]
    box[axis] = slice(0, min(view.shape[axis], SMALL))
    return value_fingerprints(view.read(tuple(box)).ravel(), view.dtype, dtype)


def _order_within(line: np.ndarray, wanted: np.ndarray, length: int) -> list[Block]:
    """The blocks that put the values of ``wanted`` in the order of ``line``, if there are any."""
    if np.array_equal(line, wanted):
        return [Block((0,), (0,), (Digit(length, Step(0, 1), Step(0, 1)),))]
    blocks = take_blocks(line, wanted, least=2)
    return blocks if sum(block.size for block in blocks) == length else []


def _joined(lines: Block, within: Block, match: Match) -> Block:
    """One block of values, from a block of lines and a block of places within each line."""
    origin, source_origin = list(lines.origin), list(lines.source_origin)
    origin[match.axis], source_origin[match.source_axis] = *within.origin, *within.source_origin
    inner = [
        Digit(length, Step(match.axis, step.by), Step(match.source_axis, source_step.by))
        for length, step, source_step in within.digits
    ]
    return Block(tuple(origin), tuple(source_origin), merged([*lines.digits, *inner]))
