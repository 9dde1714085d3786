"""Rows that were read or written at the wrong distance from each other: a wrong stride."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape
from tensormatch.core.spans import read_strided
from tensormatch.core.view import Derived, View
from tensormatch.engine.cpu.reductions import all_true
from tensormatch.explain.claims import Claim, guess
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import abs_error, finite, values_at_offsets
from tensormatch.report.findings import Cause

_PADDING = 256
"""Every stride is tried that is at most this far from the right one, or from zero."""
_SEEN, _PROBES = 1024, 12
"""Of this many values after the first row, this many are looked for on the other side."""


class _Rows(NamedTuple):
    """A tensor as batches of rows, with the stride at which one side holds the other's rows."""

    batches: int
    rows: int
    columns: int
    stride: int
    written: bool
    """Whether expected's rows lie in actual at that stride. If not, it is the other way round."""

    @property
    def width(self) -> int:
        """How many values of each row survive. Rows that overlap overwrite each other."""
        return min(self.stride, self.columns) if self.written else self.columns

    @property
    def inside(self) -> int:
        """How many rows of a batch lie within it."""
        return min((self.rows * self.columns - self.width) // self.stride + 1, self.rows)


class _Strided(Derived):
    """The values of a flat view at other strides."""

    def __init__(self, flat: View, shape: Shape, strides: Shape) -> None:
        super().__init__(flat, shape)
        self.gpu, self.steps = False, strides

    def block(self, box: Box) -> np.ndarray:
        return read_strided(self._span, self.steps, box)

    def _span(self, start: int, stop: int) -> np.ndarray:
        return np.ascontiguousarray(self.source.read((slice(start, stop),)))


def wrong_stride(evidence: Evidence) -> Iterator[Claim]:
    """The first row is right, and each later one is further off by the same distance."""
    shape = evidence.shape
    if len(shape) < 2 or evidence.quantized or not evidence.may_have_moved:
        return
    if not _are_right(evidence, np.arange(2)):
        return
    for axis in reversed(range(len(shape) - 1)):
        columns = math.prod(shape[axis + 1 :])
        if columns == 1 or shape[axis] == 1 or _second_row_is_right(evidence, columns):
            continue
        for written in (False, True):
            stride = _likely_stride(evidence, columns, written)
            # The rows may run on through the axes before, or start afresh in each batch.
            for first in range(axis + 1) if stride else ():
                batches, rows = math.prod(shape[:first]), math.prod(shape[first : axis + 1])
                if shape[first] > 1:
                    yield from _claim(
                        evidence, _Rows(batches, rows, columns, stride, written), axis
                    )


def _second_row_is_right(evidence: Evidence, columns: int) -> bool:
    """Whether it starts with the right values, and those vary too much to fit anywhere."""
    offsets = columns + np.arange(min(columns, _PROBES))
    values = values_at_offsets(evidence.expected, offsets)
    return _are_right(evidence, offsets) and not all_true(_near(values, values[:1], evidence))


def _are_right(evidence: Evidence, offsets: np.ndarray) -> bool:
    actual = values_at_offsets(evidence.actual, offsets)
    return all_true(_near(actual, values_at_offsets(evidence.expected, offsets), evidence))


def _near(found: np.ndarray, wanted: np.ndarray, evidence: Evidence) -> np.ndarray:
    return abs_error(found, wanted) <= (finite(abs(wanted)) + evidence.sample.typical) / 32


def _likely_stride(evidence: Evidence, columns: int, written: bool) -> int:
    """The stride at which one side holds the start of the other's second row, or else zero."""
    source, target = evidence.actual, evidence.expected
    if written:
        source, target = target, source
    offsets = np.arange(columns, min(columns + _SEEN, evidence.size))
    values = finite(values_at_offsets(source, offsets))
    probes = values.nonzero()[0][:_PROBES]  # Zeros would be found anywhere.
    if len(probes) < 3:
        return 0
    (row, column), wanted = np.divmod(offsets[probes], columns), values[probes]

    def found_at(strides: np.ndarray, count: int) -> np.ndarray:
        places = strides[:, None] * row[:count] + column[:count]
        return values_at_offsets(target, np.minimum(places, evidence.size - 1))

    strides = _candidates(evidence.shape, columns)
    strides = strides[_near(found_at(strides, 1)[:, 0], wanted[0], evidence)]
    if not len(strides):
        return 0
    found = found_at(strides, len(probes))
    votes = _near(found, wanted, evidence).sum(1)
    best = np.lexsort((finite(abs(found - wanted)).sum(1), -votes))[0]
    return int(strides[best]) if votes[best] >= 3 else 0


@lru_cache(maxsize=64)
def _candidates(shape: Shape, columns: int) -> np.ndarray:
    """Small strides, padded ones, multiples, powers of two, and the sizes of other axes."""
    nearby = np.arange(-_PADDING, _PADDING + 1)
    aligned = [-(-columns // tile) * tile for tile in (512, 1024, 1 << columns.bit_length())]
    multiples = [columns * times for times in (*range(2, 9), *shape)]
    sizes = [size * columns // other for size in shape for other in shape if columns % other == 0]
    strides = np.concatenate([nearby, columns + nearby, [*aligned, *multiples, *sizes, *shape]])
    return np.unique(strides[(strides > 1) & (strides != columns)])


def _cause(evidence: Evidence, rows: _Rows, axis: int) -> Cause:
    what = "the rows" if len(evidence.shape) == 2 else f"the slices of {evidence.axes[axis].title}"
    verb = "written" if rows.written else "read"
    text = f"{what} were {verb} with a stride of {rows.stride}, not {rows.columns}"
    if rows.stride > rows.columns and rows.written:
        text += f" (or a buffer whose stride is {rows.stride} was read as contiguous)"
    elif rows.stride > rows.columns:
        text += f" (or a buffer whose stride is {rows.stride} was written as contiguous)"
    return guess("strided", text, axis=axis, stride=rows.stride, written=rows.written)


def _claim(evidence: Evidence, rows: _Rows, axis: int) -> Iterator[Claim]:
    sample, batch = evidence.sample, rows.rows * rows.columns
    row, column = np.divmod(sample.offsets % batch, rows.columns)
    covers = (row < rows.inside) & (column < rows.width)
    if rows.inside < 2 or 16 * np.count_nonzero(covers & sample.bad) < np.count_nonzero(sample.bad):
        return
    moved = sample.offsets + covers * row * (rows.stride - rows.columns)

    def at_stride(view: View, stride: int) -> View:
        shape = rows.batches, rows.inside, rows.width
        return _Strided(view.reshape((evidence.size,)), shape, (batch, stride, 1))

    pair = evidence.pair.rearranged(lambda view: at_stride(view, rows.columns))
    claim = Claim(evidence, _cause(evidence, rows, axis), (), covers=covers)
    if rows.inside == rows.rows and rows.width == rows.columns:
        claim.conclusion = "that accounts for every value"
    elif rows.stride % rows.columns:
        claim.conclusion = "that accounts for every value that stayed within the tensor"
    else:  # Whole rows were skipped, as many a reordering of rows begins by doing.
        claim.caveat = "that accounts for the first rows, and the others would lie outside"
    if rows.written:
        claim.actual = values_at_offsets(evidence.actual, moved)
        claim.checks = [pair._replace(actual=at_stride(evidence.actual, rows.stride))]
    else:
        claim.expected = values_at_offsets(evidence.expected, moved)
        claim.checks = [pair._replace(expected=at_stride(evidence.expected, rows.stride))]
    yield claim
