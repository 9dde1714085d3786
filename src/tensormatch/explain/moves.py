"""Values that are right, but in the wrong place.

Each family of moves says where in actual it would have put a few expected values. All those
places are read at once, and only a move that finds its values there is tested further.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.view import View
from tensormatch.explain.sample import gap, values_at
from tensormatch.explain.trial import Trial
from tensormatch.report.findings import Cause

_TESTED = 4


class Moves(NamedTuple):
    offsets: np.ndarray
    """A row for each move: the row-major places in actual of the anchors' expected values."""
    test: Callable[[int], Iterable[Cause | None]]
    """Tests the move of one row."""


def may_have_moved(trial: Trial) -> bool:
    """Moving values gives large errors or, if they are smooth, at least keeps their norm."""
    return (keeps_norm(trial) or trial.gross) and len(trial.anchors) > 0


def keeps_norm(trial: Trial) -> bool:
    """Independent errors add their squares to the tensor's; moved values add nothing."""
    tally = trial.tally
    return 4 * abs(tally.actual_squares - tally.expected_squares) <= tally.error_squares


def search(trial: Trial, source: View, families: Iterable[Moves]) -> Iterator[Cause | None]:
    """Test the moves that fit best; of those that fit equally, the first."""
    anchors, sample = trial.anchors, trial.sample
    found = [family for family in families if len(family.offsets)]
    if not found:
        return
    offsets = np.concatenate([family.offsets for family in found])
    values = values_at(source, np.unravel_index(offsets.ravel(), source.shape))
    errors = gap(values.reshape(offsets.shape), sample.expected[anchors])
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
