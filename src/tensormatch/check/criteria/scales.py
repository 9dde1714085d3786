"""Fits a scale to each block and row of a quantized tensor whose bound in steps could hide one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.check.outcome import Outcome
from tensormatch.core.quantization import BlockFit, loosest_fit
from tensormatch.core.words import counted
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion, ScaleError
from tensormatch.engine.pair import Pair
from tensormatch.engine.slices.sums import CHANNELS, ERRORS, FOURTHS, GROWTH, SQUARES, Slicing

_AT_ONCE = 1 << 14
"""A scan keeps separate sums for this many slices."""
_MOVED = 3
"""A right quantizer may move this many of a block's largest values the same way."""


class _Fault(NamedTuple):
    """The runs of one length that have a wrong scale, and the first of them."""

    length: int
    number: int
    start: int
    """Its first value, in row-major order."""
    scale: ScaleError


class _Judge(NamedTuple):
    """The limits on the factor of a run of values."""

    criterion: Criterion
    fit: BlockFit

    @np.errstate(all="ignore")
    def fault(self, sums: np.ndarray, length: int, start: int) -> _Fault | None:
        """The runs of ``length`` values from ``start`` on whose ``sums`` show a wrong scale."""
        squares = sums[SQUARES]
        factor = 1 + sums[GROWTH] / squares
        fitted, rest = factor**2 * squares, sums[ERRORS] - (factor - 1) * sums[GROWTH]
        # A run of like values shows less noise than it may have, so it gets that of all the runs.
        noise = np.sqrt(np.maximum(rest / fitted, max(np.nansum(rest) / np.nansum(fitted), 0)))
        # One value with this share of the squares moves the factor by `leverage` times the noise.
        share = np.sqrt(sums[FOURTHS]) / squares
        leverage = np.sqrt(share / (1 - share))
        high = self.criterion.highest_scale(noise, _MOVED * leverage)
        high += self.fit.underflow * np.sqrt(length / squares)
        high += self.fit.leeway if length <= self.fit.length else 0
        low = 1 / (1 + noise**2) / high
        wrong = np.flatnonzero((factor < low) | (factor > high))
        if not len(wrong):
            return None
        first = int(wrong[0])
        scale = ScaleError(factor[first], low[first], high[first])
        return _Fault(length, len(wrong), start + first * length, scale)


def failure(pair: Pair, outcome: Outcome, scanner: scan.Scanner | None) -> Outcome | None:
    """The outcome for a pair that passed as quantized, if a block or row has a wrong scale."""
    sides = pair.actual, pair.expected
    fit = loosest_fit(side.quantization for side in sides if side.quantization)
    if not (fit and pair.shape and pair.actual.size) or any(side.sharded for side in sides):
        return None
    assert outcome.criterion is not None
    judge = _Judge(outcome.criterion, fit)
    faults = list(_faults(pair, judge, scanner or scan.measure_here))
    if not faults:
        return None
    return outcome._replace(passed=False, difference=_in_words(faults, pair))


def _faults(pair: Pair, judge: _Judge, scanner: scan.Scanner) -> Iterator[_Fault]:
    """Scans the pair as a matrix with a block in each row, some thousands of them at a time."""
    block = pair.shape[-1] if pair.shape[-1] % judge.fit.length else judge.fit.length
    count, in_a_row = pair.actual.size // block, pair.shape[-1] // block
    in_a_row = in_a_row if in_a_row <= _AT_ONCE else 1
    blocks = pair._replace(extra_atol=None).rearranged(lambda view: view.reshape((count, block)))
    step = _AT_ONCE // in_a_row * in_a_row
    for start in range(0, count, step):
        box = slice(start, min(start + step, count)), slice(0, block)
        part = blocks.part(box)._replace(frame=None)
        slices = scan.slice_sums(part, judge.criterion, Slicing(), 1.0, scanner).slices
        assert slices is not None
        for run in {1, in_a_row}:
            sums = slices[0].reshape(CHANNELS, -1, run).sum(axis=-1)
            if fault := judge.fault(sums, run * block, start * block):
                yield fault


def _in_words(faults: list[_Fault], pair: Pair) -> str:
    """Speaks of rows if any is wrong as a whole, and otherwise of blocks."""
    first = max(faults, key=lambda fault: fault.length)
    count = sum(fault.number for fault in faults if fault.length == first.length)
    *outer, column = map(int, np.unravel_index(first.start, pair.shape))
    place = ", ".join([*map(str, outer), f"{column}:{column + first.length}"])
    kind = "row" if first.length == pair.shape[-1] else "block"
    return f"wrong scale in {counted(count, kind)}: at [{place}], {first.scale}"
