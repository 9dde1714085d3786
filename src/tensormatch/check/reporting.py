"""Builds the full report of a comparison."""

import math
from collections import Counter
from typing import TypeGuard

from tensormatch.check.comparison import Comparison, located
from tensormatch.check.entries import other_entry, side_of, tensor_entry
from tensormatch.check.walk import Leaf
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.engine import loops, scan
from tensormatch.engine.plan import Traits
from tensormatch.explain import Failure, explain_all
from tensormatch.report.model import Entry, Report

Outcome = tuple[Entry, Failure | None]


def report_of(comparison: Comparison, scanner: scan.Scanner = scan.tally) -> Report:
    pairing = comparison.pairing
    _announce(comparison)
    outcomes = [_outcome(comparison, path, scanner) for path in comparison.paths]
    outcomes += [(entry, None) for entry in _unpaired(comparison)]
    outcomes.sort(key=lambda outcome: severity(outcome[0]), reverse=True)
    if failures := [failure for _, failure in outcomes if failure is not None]:
        explain_all(failures)
    entries = [entry for entry, _ in outcomes]
    return Report(entries, pairing.notes, pairing.not_compared, comparison.options.msg)


def severity(entry: Entry) -> tuple[int, float, float]:
    """Sorts entries: wrong values by their relative error, other problems, unpaired, the rest."""
    if entry.ok:
        return -entry.ignored, 0, 0
    if entry.status != "differs":
        return 1, 0, 0
    if "values" not in entry.problems and "shape" not in entry.problems:
        return 2, 0, 0
    unbounded = entry.nonfinite_mismatched or entry.rel_l2 is None
    return 3, math.inf if unbounded else entry.rel_l2 or 0, entry.max_abs or 0


def _outcome(comparison: Comparison, path: str, scanner: scan.Scanner) -> Outcome:
    try:
        case = comparison.case(path)
        if not isinstance(case, bool):
            return tensor_entry(path, case, scanner)
    except Error as error:
        raise located(error, path) from error.__cause__
    actual, expected = comparison.pairing.actual[path], comparison.pairing.expected[path]
    return other_entry(path, actual, expected, case), None


def _unpaired(comparison: Comparison) -> list[Entry]:
    pairing = comparison.pairing
    missing = [
        Entry(path, "missing", expected=side_of(pairing.expected[path]))
        for path in comparison.unpaired["missing"]
    ]
    unexpected = [
        Entry(path, "unexpected", actual=side_of(pairing.actual[path]))
        for path in comparison.unpaired["unexpected"]
    ]
    for entry in missing + unexpected:
        entry.ignored = comparison.ignores(entry.status, entry.path)
    return missing + unexpected


def _announce(comparison: Comparison) -> None:
    """Tell the engine the size of the whole job, so that it compiles first if it will at all."""
    if len(comparison.paths) == 1:
        return
    work: Counter[Traits] = Counter()
    options = comparison.options
    for path in comparison.paths:
        actual, expected = comparison.pairing.actual[path], comparison.pairing.expected[path]
        if _compiled_on_host(actual) and _compiled_on_host(expected):
            ulps = options.max_ulp is not None
            traits = Traits(actual.dtype, expected.dtype, options.bitwise, ulps)
            work[traits] += loops.work("tally", actual.size)
    for traits, amount in work.items():
        loops.expect(traits, "tally", amount)


def _compiled_on_host(leaf: Leaf) -> TypeGuard[View]:
    return isinstance(leaf, View) and not (leaf.gpu or leaf.sparse or leaf.slack)
