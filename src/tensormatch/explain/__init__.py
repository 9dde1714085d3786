"""Where the mismatches lie, and tested causes. `batch` is the way in, and loads the rest."""

from typing import NamedTuple

from tensormatch.core.view import View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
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
    tally: Statistics | None
    verdict: Criterion | None = None
    """The criterion that failed, which may also limit the tensor as a whole."""
