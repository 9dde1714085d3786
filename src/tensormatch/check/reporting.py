"""Builds the report of a comparison in two steps: `measure` it, then explain its failures."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeGuard

from tensormatch.backends.containers import Leaf
from tensormatch.check.comparison import Comparison, located
from tensormatch.check.entries import entry_of, side_of
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.core.words import both_spellings
from tensormatch.engine import subnormals
from tensormatch.engine.cpu.jit import policy
from tensormatch.engine.plan import Traits
from tensormatch.explain import Failure
from tensormatch.report.entry import Entry
from tensormatch.report.model import Report

Progress = Callable[[int, int], None]
"""Called after each tensor with the number of values done, and the number in all."""
_CLOSE = both_spellings("--close", "close=True")


@dataclass
class Measurement:
    """The statistics of every pair in a comparison, and what is needed to explain its failures.

    An explanation costs far more than the statistics. Code that tries many cases can keep their
    measurements and explain only the most telling one, provided that its operands have not changed.
    """

    comparison: Comparison
    report: Report
    """One entry for each path, worst first, without places, causes or suggested renames."""
    _failures: list[Failure]
    _explained: bool = False

    @subnormals.kept
    def explained(self) -> Report:
        """Add where and why to each failure in `report`, and return it."""
        if self._explained:
            return self.report
        self._explained = True
        # The modules that are imported below take long to load, and a pass needs none of them.
        unpaired = [e for e in self.report.entries if e.status in ("missing", "unexpected")]
        if not all(entry.ignored for entry in unpaired):
            from tensormatch.pairing.suggestions import suggest

            pairing, options = self.comparison.pairing, self.comparison.options
            if pairing.applied:
                from tensormatch.pairing.maps.tracing import misnamed_rules

                self.report.notes += misnamed_rules(pairing.applied, unpaired)
            self.report.notes += suggest(pairing, unpaired, _is_cast, options.check_dtype)
        if self._is_close():
            note = f"every difference is within its dtype's tolerance; to accept that: {_CLOSE}"
            self.report.notes.append(note)
        if self._failures:
            from tensormatch.explain.calibration import calibration_notes
            from tensormatch.explain.failures import explain_all

            pairing = self.comparison.pairing
            explain_all(self._failures, pairing.expected)
            pairs = [(pairing.actual[path], pairing.expected[path]) for path in pairing.paired()]
            self.report.notes += calibration_notes(self._failures, pairs)
        if (applied := self.comparison.pairing.applied) and not self.report.ok:
            from tensormatch.pairing.maps.tracing import trace

            trace(applied, self.report.entries, self._parts_differ)
        return self.report

    def _parts_differ(self, path: str, actual: View, expected: View) -> bool:
        options = self.comparison.options.at(path)._replace(check_dtype=False)
        return not TensorComparison(actual, expected, options).evaluate(statistics=False).passed

    def _is_close(self) -> bool:
        """Whether some values differ, and only because the dtype's tolerances were turned off."""
        paths = [entry.path for entry in self.report.entries if "values" in entry.problems]
        return bool(paths) and all(map(self.comparison.passes_if_close, paths))


@subnormals.kept
def measure(comparison: Comparison, progress: Progress | None = None) -> Measurement:
    """Evaluate every pair of ``comparison`` with statistics."""
    pairing = comparison.pairing
    sizes = {path: _size(pairing.expected[path]) for path in comparison.paths}
    done, total = 0, sum(sizes.values())
    entries, failures = [], []
    _announce_work(comparison)
    with closing(comparison.results(statistics=True)) as results:
        for result in results:
            try:
                entry, failure = entry_of(result)
            except Error as error:
                raise located(error, result.path) from error.__cause__
            entries.append(entry)
            if failure is not None:
                failures.append(failure)
            done += sizes[result.path]
            if progress is not None:
                progress(done, total)
    entries += _unpaired_entries(comparison)
    entries.sort(key=severity, reverse=True)
    failures.sort(key=lambda failure: severity(failure.entry), reverse=True)
    report = Report(entries, list(pairing.notes), pairing.not_compared, comparison.options.msg)
    return Measurement(comparison, report, failures)


def severity(entry: Entry) -> tuple[int, float, float]:
    """A key that ranks entries, highest first.

    The order is: wrong values or shapes (by their relative error), other problems, paths on one
    side only, matches, and ignored paths.
    """
    if entry.ok:
        return -1 if entry.ignored else 0, 0, 0
    if entry.status != "differs":
        return 1, 0, 0
    if "values" not in entry.problems and "shape" not in entry.problems:
        return 2, 0, 0
    unbounded = entry.nonfinite_mismatched or entry.rel_l2 is None
    return 3, math.inf if unbounded else entry.rel_l2 or 0, entry.max_abs or 0


def _size(leaf: Leaf) -> int:
    return leaf.size if isinstance(leaf, View) else 1


def _unpaired_entries(comparison: Comparison) -> list[Entry]:
    pairing, at = comparison.pairing, comparison.options.at
    missing = [
        Entry(p, "missing", ignored=at(p).ignore_missing, expected=side_of(pairing.expected[p]))
        for p in pairing.missing()
    ]
    unexpected = [
        Entry(p, "unexpected", ignored=at(p).ignore_unexpected, actual=side_of(pairing.actual[p]))
        for p in pairing.unexpected()
    ]
    return missing + unexpected


def _is_cast(one: View, other: View) -> bool:
    """Whether two tensors of different types hold the same values but for rounding."""
    options = Options(check_dtype=False, flatten=True)
    return TensorComparison(one, other, options).evaluate(statistics=False).passed


def _announce_work(comparison: Comparison) -> None:
    """Tell the engine the size of the whole job, so that it compiles first if it will at all."""
    options, pairing = comparison.options, comparison.pairing
    if len(comparison.paths) == 1 or options.executor is not None:
        return
    work: Counter[tuple[DType, DType]] = Counter()
    for path in comparison.paths:
        actual, expected = pairing.actual[path], pairing.expected[path]
        if _is_scanned_on_cpu(actual) and _is_scanned_on_cpu(expected):
            work[actual.dtype, expected.dtype] += actual.size
    for types, amount in work.items():
        traits = Traits(*types, options.bitwise, options.max_ulp is not None)
        policy.expect(traits, "measure", amount)


def _is_scanned_on_cpu(leaf: Leaf) -> TypeGuard[View]:
    return isinstance(leaf, View) and not (leaf.gpu or leaf.sparse)
