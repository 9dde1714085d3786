"""`Outcome`, the result of evaluating one pair, and the one pass of the engine that gives it."""

import math
from typing import NamedTuple

from tensormatch.core.margin import Margin
from tensormatch.engine import scan
from tensormatch.engine.cpu.identical import measure_if_identical
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics


class Outcome(NamedTuple):
    """The result of evaluating one pair."""

    passed: bool
    criterion: Criterion | None = None
    """The criterion as it was applied, or ``None`` if no values were scanned."""
    statistics: Statistics | None = None
    """``None`` if only a verdict was asked for, or if no values were scanned."""
    peak: float = 0.0
    """The largest finite ``|expected|`` that the scan reported, or zero."""
    rms: float = 0.0
    """The root mean square of expected. Without statistics it is only a lower bound."""
    nans: int = 0
    """How many NaN matched. Without statistics it is only an upper bound."""
    weak: str | None = None
    """For a pass that could hardly have failed, the reason why it means little."""
    failed_extra_checks: tuple[tuple[str, Statistics], ...] = ()
    """The name and statistics of each extra check that failed, if statistics were asked for."""
    margin: Margin | None = None
    """Under a baseline, the test that came nearest to failing, or that failed."""
    pair: Pair | None = None
    """The pair that the statistics refer to, if it has another mask or other limits."""
    difference: str | None = None
    """What is wrong, for a failure that the criterion's limits do not describe."""
    overflows: int = 0
    """Under a baseline, how many infinities were excused as overflow, and so were not judged."""


def scanned(
    pair: Pair, criterion: Criterion, statistics: bool, scanner: scan.Scanner | None = None
) -> Outcome:
    """One pass of the engine over the values."""
    if not statistics:
        passed, peak, squares, nans = scan.screen(pair, criterion)
        # The squares were summed in float32, and may have come out a little high.
        norm = max(math.sqrt(squares), peak) * 0.999
        return Outcome(passed, criterion, None, peak, norm / (pair.actual.size**0.5 or 1), nans)
    if scanner is None:
        found = measure_if_identical(pair) or scan.measure(pair, criterion)
    else:
        found = scan.measure(pair, criterion, scanner)
    passed = criterion.accepts(found)
    return Outcome(passed, criterion, found, found.peak, found.rms, found.nan_matched)
