"""Explains failures: `where` describes the mismatches, and `causes` tests what made them.

The entry point is `failures.explain_all`. It is not imported here, so that a pass never loads it.
"""

from typing import NamedTuple

from tensormatch.core.view import View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.report.entry import Entry


class Failure(NamedTuple):
    """One tensor whose values or shape differ."""

    entry: Entry
    actual: View
    expected: View
    criterion: Criterion
    """The limits on each value."""
    pair: Pair | None
    """The scanned pair, with its mask. It and `statistics` are ``None`` if shapes differ."""
    statistics: Statistics | None
    verdict: Criterion | None = None
    """The criterion that failed, which may also limit the tensor as a whole."""
