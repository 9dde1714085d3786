"""Scans two sparse tensors only where either stores a value: elsewhere both are zero."""

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.core.view import ArrayView
from tensormatch.engine.cpu import host
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan
from tensormatch.engine.statistics import ErrorLocation, Statistics, bin_bits, bin_count


def decide(pair: Pair, plan: Plan) -> float:
    return host.decide(_gathered(pair)[0], plan)


def tally(pair: Pair, plan: Plan) -> Statistics:
    if not pair.shape or not pair.actual.size:
        return host.tally(pair, plan)
    gathered, positions = _gathered(pair)
    flags = np.zeros(len(positions), bool)
    found = host.tally(gathered, plan, flags)

    def placed(spot: ErrorLocation | None) -> ErrorLocation | None:
        if spot is None:
            return None
        return spot._replace(at=tuple(map(int, np.unravel_index(positions[spot.at], pair.shape))))

    found.shape, found.count = pair.shape, pair.actual.size
    found.largest, found.worst = placed(found.largest), placed(found.worst)
    found.nonfinite = placed(found.nonfinite)
    if found.mismatched:
        points = np.unravel_index(positions[flags], pair.shape)
        found.hits = [
            np.bincount(indices >> bin_bits(size), minlength=bin_count(size)) > 0
            for indices, size in zip(points, pair.shape, strict=True)
        ]
    return found


def _gathered(pair: Pair) -> tuple[Pair, np.ndarray]:
    actual, expected = pair.actual, pair.expected
    assert isinstance(actual, SparseView) and isinstance(expected, SparseView)
    # The first position stands in for the implicit zeros, which win a tie when no error is larger.
    first = np.arange(min(actual.size, 1))
    positions = np.sort(
        np.concatenate([first, actual.positions, expected.positions]), kind="stable"
    )
    positions = positions[np.diff(positions, prepend=-1) > 0]
    sides = [ArrayView(side.at(positions), side.dtype) for side in (actual, expected)]
    return Pair(sides[0], sides[1]), positions
