"""Where the mismatches lie, and tested causes."""

from collections.abc import Sequence
from typing import NamedTuple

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


def explain_all(failures: Sequence[Failure]) -> None:
    """Fill in the findings of the failures' entries. They come worst first."""
