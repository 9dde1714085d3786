"""Where the mismatches lie, and tested causes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.view import View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.tally import Tally
from tensormatch.report.model import Entry


class Failure(NamedTuple):
    """One tensor whose values or shape differ."""

    entry: Entry
    actual: View
    expected: View
    criterion: Criterion
    """What each value was held to."""
    pair: Pair | None
    """The scanned pair, with its mask. Like `tally`, ``None`` when the shapes differ."""
    tally: Tally | None
    verdict: Criterion | None = None
    """The criterion that failed, if it also limits the tensor as a whole."""


_IN_FULL = 24
"""This many failures get every cause tried, and a picture."""
_WORK = 1 << 32
"""The values that may be read, over all the others, to try the causes that those had."""
_SETUP = 1 << 21
"""What starting on a tensor costs, counted in values."""


def explain_all(failures: Sequence[Failure]) -> None:
    """Fill in the findings of the failures' entries. They come worst first."""
    from tensormatch.explain.entry import explain, locate_only

    known, work = set(), _WORK
    with np.errstate(all="ignore"):
        for place, failure in enumerate(failures):
            cost = failure.expected.size + _SETUP
            if place < _IN_FULL:
                known.add(explain(failure))
            elif any(known) and cost <= work:
                work -= cost
                explain(failure, known)
            else:
                locate_only(failure)
