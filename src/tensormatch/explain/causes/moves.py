"""Values that are right, but in the wrong place.

Each family of moves says where in actual it would have put a few expected values. All those
places are read at once, and only a move that finds its values there is tested further.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.view import View
from tensormatch.engine.pair import Pair
from tensormatch.explain.evidence import FEW_EVIDENCE_BITS, Evidence
from tensormatch.explain.sample import abs_error, values_at
from tensormatch.report.findings import Cause

_TESTED = 4
"""The most moves that one search tests."""


class Moves(NamedTuple):
    """A family of candidate moves, such as every shift along one axis."""

    offsets: np.ndarray
    """For each move, the flat indices at which actual would hold the anchors' expected values."""
    test: Callable[[int], Iterable[Cause | None]]
    """Tests the move of one row."""


def search(evidence: Evidence, source: View, families: Iterable[Moves]) -> Iterator[Cause | None]:
    """Test the moves that best fit the anchors. Ties go to the earlier family."""
    anchors, sample = evidence.anchors, evidence.sample
    found = [family for family in families if len(family.offsets)]
    if not found:
        return
    offsets = np.concatenate([family.offsets for family in found])
    values = values_at(source, np.unravel_index(offsets.ravel(), source.shape))
    errors = abs_error(values.reshape(offsets.shape), sample.expected[anchors])
    before = np.minimum(
        sample.error[anchors], 4 * sample.magnitude[anchors] + 4 * sample.magnitude.mean()
    )
    near = (errors <= before / 8) | (errors <= np.minimum(sample.limit[anchors], before / 2))
    scores = near.sum(1)
    firsts = [0, *itertools.accumulate(len(family.offsets) for family in found)]
    for row in np.argsort(-scores, kind="stable")[:_TESTED].tolist():
        if scores[row] < 0.6 * len(anchors):
            return
        family = sum(first <= row for first in firsts) - 1
        yield from found[family].test(row - firsts[family])


def test_move(evidence: Evidence, cause: Cause, undo: Callable[[View], View]) -> Cause | None:
    """Test a cause whose ``undo`` gives expected's values, when read in row-major order."""
    pair = evidence.pair._replace(actual=evidence.stored)
    if (shape := undo(evidence.stored).shape) != evidence.shape:  # This reshape copies nothing.
        reshaped = evidence.pair.rearranged(lambda view: view.reshape(shape))
        pair = reshaped._replace(actual=evidence.stored)
    moved = with_actual(pair, undo, evidence.pair.extra_atol)
    flat = moved.actual if shape == evidence.shape else moved.actual.reshape(evidence.shape)
    return evidence.test(cause, evidence.sample.errors_of(flat), [moved], needed=FEW_EVIDENCE_BITS)


def with_actual(pair: Pair, change: Callable[[View], View], extra_atol: View | None = None) -> Pair:
    """The pair with actual changed. A quantized actual takes its ``extra_atol`` along."""
    extra_atol = extra_atol or pair.extra_atol
    if extra_atol is not None and pair.actual.quantization:
        pair = pair._replace(extra_atol=change(extra_atol))
    return pair._replace(actual=change(pair.actual))
