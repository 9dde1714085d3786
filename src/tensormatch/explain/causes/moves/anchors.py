"""Picks the likeliest of many moves, by where they would have put a few expected values.

Those few are the evidence's anchors. All their places are read at once, and only a move that finds
its values there is tested further.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensormatch.core.view import View
from tensormatch.engine.pair import Pair
from tensormatch.explain.claims import FEW_EVIDENCE_BITS, Claim
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import abs_error, values_at_offsets
from tensormatch.report.findings import Cause

_TESTED = 4
"""The most moves that one search tests."""


class Moves(NamedTuple):
    """A family of candidate moves, such as every shift along one axis."""

    offsets: np.ndarray
    """For each move, the offsets at which actual would hold the anchors' expected values."""
    claims: Callable[[int], Iterable[Claim]]
    """Makes the claims for the move in one row of `offsets`."""


def likeliest(evidence: Evidence, source: View, families: Iterable[Moves]) -> Iterator[Claim]:
    """The claims of the moves that best fit the anchors. Ties go to the earlier family."""
    anchors, sample = evidence.anchors, evidence.sample
    found = [family for family in families if len(family.offsets)]
    if not found:
        return
    values = values_at_offsets(source, np.concatenate([family.offsets for family in found]))
    errors = abs_error(values, sample.expected[anchors])
    unrelated = 4 * (sample.magnitude[anchors] + sample.magnitude.mean())
    before = np.minimum(sample.error[anchors], unrelated)
    near = (errors <= before / 8) | (errors <= np.minimum(sample.limit[anchors], before / 2))
    scores = near.sum(1)
    # Smooth values are near under several shifts, so the errors break a tie.
    ranking = np.lexsort((np.minimum(errors, before).sum(1), -scores))
    ends = np.cumsum([len(family.offsets) for family in found])
    for row in ranking[:_TESTED].tolist():
        if scores[row] < 0.6 * len(anchors):
            return
        place = int(ends.searchsorted(row, "right"))
        family = found[place]
        for claim in family.claims(row - int(ends[place]) + len(family.offsets)):
            # The more moves there were to choose from, the sooner one fits by chance.
            yield replace(claim, needed=claim.needed + math.log2(len(family.offsets)))


def undone_by(evidence: Evidence, cause: Cause, undo: Callable[[View], View]) -> Claim:
    """The claim that ``undo`` of actual has expected's values, when read in row-major order."""
    pair, shape = evidence.pair, undo(evidence.stored).shape
    if shape != evidence.shape:  # Reshaping expected copies nothing, as reshaping actual would.
        pair = pair.rearranged(lambda view: view.reshape(shape))
    pair = with_actual(pair._replace(actual=evidence.stored), undo, evidence.pair.extra_atol)
    undone = pair.actual if shape == evidence.shape else pair.actual.reshape(evidence.shape)
    return Claim(evidence, cause, [pair], evidence.sample.of(undone), needed=FEW_EVIDENCE_BITS)


def with_actual(pair: Pair, change: Callable[[View], View], extra_atol: View | None = None) -> Pair:
    """The pair with actual changed. A quantized actual takes its ``extra_atol`` along."""
    extra_atol = extra_atol or pair.extra_atol
    if extra_atol is not None and pair.actual.quantization:
        pair = pair._replace(extra_atol=change(extra_atol))
    return pair._replace(actual=change(pair.actual))
