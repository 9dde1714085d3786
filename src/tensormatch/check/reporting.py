"""Builds the full report of a comparison."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeGuard

from tensormatch.backends.containers import Leaf
from tensormatch.check.comparison import Comparison, located
from tensormatch.check.entries import other_entry, screened_entry, side_of, tensor_entry
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.weakness import Weak
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.engine import scan
from tensormatch.engine.cpu.jit import policy
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan, Traits, plan_for
from tensormatch.explain import Failure
from tensormatch.report.model import Entry, Report

Outcome = tuple[Entry, Failure | None]
Located = tuple[str, TensorComparison | bool]
Progress = Callable[[int, int], None]
"""Is told after each tensor how many values are done, and how many there are."""


def report_of(
    comparison: Comparison, progress: Progress | None = None, for_text: bool = False
) -> Report:
    """``for_text`` may leave out the statistics of matching tensors, which text does not show."""
    screening = for_text and comparison.options.executor is None
    pairing = comparison.pairing
    outcomes = []
    done, total = 0, sum(_size(pairing.expected[p]) for p in comparison.paths) if progress else 0
    if comparison.options.executor is None:
        _announce(comparison, screening)
    with _scans(comparison) as (cases, scanner):
        for path, case in cases:
            outcomes.append(_outcome(comparison, path, case, scanner, screening))
            if progress is not None:
                done += _size(pairing.expected[path])
                progress(done, total)
    unpaired, notes = _unpaired(comparison), list(pairing.notes)
    if not all(entry.ignored for entry in unpaired):
        from tensormatch.pairing.suggestions import add_evidence

        notes += add_evidence(pairing, comparison.options, unpaired)
    outcomes += [(entry, None) for entry in unpaired]
    outcomes.sort(key=lambda outcome: severity(outcome[0]), reverse=True)
    return Report(_explained(outcomes), notes, pairing.not_compared, comparison.options.msg)


def report_of_case(case: TensorComparison) -> Report:
    """The report of two lone tensors."""
    return Report(_explained([tensor_entry("", case, scan.tally)]), msg=case.options.msg)


def _explained(outcomes: list[Outcome]) -> list[Entry]:
    if failures := [failure for _, failure in outcomes if failure is not None]:
        from tensormatch.explain.batch import explain_all

        explain_all(failures)
    return [entry for entry, _ in outcomes]


def passes_on_workers(comparison: Comparison, weak: Weak) -> bool:
    """`Comparison.passes` through the executor. The first failure cancels the other scans."""
    if comparison.lacks_something():
        return False
    with _scans(comparison) as (cases, scanner):
        for path, case in cases:
            entry, _ = _outcome(comparison, path, case, scanner)
            if not entry.ok:
                return False
            if entry.weak:
                weak.append((path, entry.weak))
    return True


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


@contextmanager
def _scans(comparison: Comparison) -> Iterator[tuple[Iterator[Located], scan.Scanner]]:
    """The cases in order, and what scans them: this process, or the executor's workers."""
    if comparison.options.executor is None:
        yield comparison.cases(), scan.tally
    else:
        from tensormatch.engine.cluster import Cluster

        with Cluster(comparison.options.executor) as cluster:
            yield cluster.ahead(comparison.cases(), _first_scan), cluster.tally


def _first_scan(item: Located) -> tuple[Pair, Plan] | None:
    """The scan that `TensorComparison.measure` will ask for."""
    _, case = item
    if isinstance(case, bool) or (pair := case.pair) is None:
        return None
    return pair, plan_for(pair.actual.dtype, pair.expected.dtype, case.tolerance.criterion)


def _size(leaf: Leaf) -> int:
    return leaf.size if isinstance(leaf, View) else 1


def _outcome(
    comparison: Comparison,
    path: str,
    case: TensorComparison | bool,
    scanner: scan.Scanner,
    screening: bool = False,
) -> Outcome:
    if isinstance(case, TensorComparison):
        try:
            if screening and (entry := screened_entry(path, case)):
                return entry, None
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


def _announce(comparison: Comparison, screening: bool) -> None:
    """Tell the engine the size of the whole job, so that it compiles first if it will at all."""
    if len(comparison.paths) == 1:
        return
    work: Counter[tuple[DType, DType]] = Counter()
    options, (mine, theirs, *_) = comparison.options, comparison.pairing
    for path in comparison.paths:
        actual, expected = mine[path], theirs[path]
        if _compiled_on_host(actual) and _compiled_on_host(expected):
            work[actual.dtype, expected.dtype] += policy.work("tally", actual.size)
    for types, amount in work.items():
        traits = Traits(*types, options.bitwise, options.max_ulp is not None)
        policy.expect(traits, "tally", amount)
        if screening:
            policy.expect(traits, "screen", amount // 2)


def _compiled_on_host(leaf: Leaf) -> TypeGuard[View]:
    return isinstance(leaf, View) and not (leaf.gpu or leaf.sparse or leaf.quantization)
