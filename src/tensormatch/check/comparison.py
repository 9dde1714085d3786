"""The one loop over pairs: `Comparison.results`, which evaluates two containers path by path."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from tensormatch.backends.containers import Leaf, Leaves, Other, Unreadable, leaves
from tensormatch.check.attributes import mislabeled
from tensormatch.check.criteria.baseline import Rounding
from tensormatch.check.evaluation import ObjectComparison, TensorComparison
from tensormatch.check.options import Options
from tensormatch.check.outcome import Outcome
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.engine import scan, subnormals
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Plan, plan_for
from tensormatch.pairing.pairs import pair_up

if TYPE_CHECKING:
    from concurrent.futures import Executor

LeafComparison = TensorComparison | ObjectComparison
Weak = list[tuple[str, str]]
"""The path and the reason of each check that passed but means little."""


class Result(NamedTuple):
    """The evaluation of the pair at one path."""

    path: str
    comparison: LeafComparison
    outcome: Outcome
    scanner: scan.Scanner | None
    """What scanned the pair, if an executor's workers did. Any further scan should use it too."""


class Verdict(NamedTuple):
    """Whether two whole operands match, and which checks of a pass were weak."""

    passed: bool
    weak: Weak


class Comparison:
    """The comparison of two whole operands: containers, files, or lone tensors at the path ``""``.

    The constructor pairs their leaves. After that there are three depths of answer:

    - `verdict` says whether they match, and stops at the first mismatch.
    - `reporting.measure` gives a report with the statistics of every pair.
    - `reporting.Measurement.explained` adds where the mismatches lie, and why.

    None of these warns, raises `MismatchError` or tells the pytest plugin: `assertions` does that.
    """

    def __init__(self, actual: Any, expected: Any, options: Options) -> None:
        self.options = options
        self.pairing = pairing = pair_up(actual, expected, options.selection)
        self.paths = pairing.paired()
        for override in options.overrides or ():
            if override.matches.idle(pairing.known_paths) is not None:
                raise Error(f"the override for {override.pattern!r} matches no path")
        if not self.paths and not self._lacks_a_path():
            raise Error("no path is on both sides, so there is nothing to compare")
        if self._pairs_no_tensor() and not self._lacks_a_path():
            raise Error("no tensor is on both sides, so there is nothing to compare")

        self._in_lockstep = False
        """Whether this is a container with DTensors, whose ranks must all make the same scans."""
        for path in self.paths:
            for leaf in (pairing.actual[path], pairing.expected[path]):
                if isinstance(leaf, Unreadable):
                    raise located(leaf.error, path)
                if path and isinstance(leaf, View) and leaf.sharded:
                    self._in_lockstep = True
        if options.names is not None:
            self._check_rank(len(options.names))

        # These save work when a failed verdict is followed by a report.
        self._kept_results: list[Result] | None = None
        self._failed: dict[str, LeafComparison] = {}
        self._option_leaves: dict[int, Leaves] = {}

    def verdict(self) -> Verdict:
        """Whether the operands match, by the least work."""
        if self._in_lockstep:  # An early exit on one rank would leave the others waiting.
            self._kept_results = list(self.results(statistics=True))
        if self._lacks_a_path():
            return Verdict(False, [])
        weak = []
        with closing(self.results(statistics=False)) as results:
            for path, comparison, outcome, _ in results:
                if not outcome.passed:
                    self._failed[path] = comparison
                    return Verdict(False, [])
                if outcome.weak:
                    weak.append((path, outcome.weak))
        return Verdict(True, weak)

    def results(self, *, statistics: bool) -> Generator[Result, None, None]:
        """Evaluate each pair in turn. Closing the generator cancels an executor's pending scans."""
        if self._kept_results is not None:
            return (result for result in self._kept_results)
        comparisons = zip(self.paths, map(self._comparison_at, self.paths), strict=True)
        if self.options.executor is None:
            return _evaluated(comparisons, statistics, None)
        return _evaluated_on_workers(comparisons, self.options.executor)

    def passes_if_close(self, path: str) -> bool:
        """Whether the values at ``path`` must be copies, but meet their dtype's tolerances."""
        strict = self._comparison_at(path)
        if not (isinstance(strict, TensorComparison) and strict.wants_copy):
            return False
        options = strict.options._replace(close=True, check_dtype=False)
        loose = TensorComparison(
            strict.actual, strict.expected, options, self._mask_at(path, options)
        )
        return loose.evaluate(statistics=False).passed

    def _pairs_no_tensor(self) -> bool:
        """Whether both sides have tensors, but none of them has a partner."""
        sides = self.pairing.actual, self.pairing.expected
        if any(isinstance(side[path], View) for path in self.paths for side in sides):
            return False
        return all(any(isinstance(leaf, View) for leaf in side.values()) for side in sides)

    def _lacks_a_path(self) -> bool:
        """Whether a path is on one side only, and no option accepts that."""
        pairing, at = self.pairing, self.options.at
        if len(self.paths) == len(pairing.actual) == len(pairing.expected):
            return False
        return not (
            all(at(path).ignore_missing for path in pairing.missing())
            and all(at(path).ignore_unexpected for path in pairing.unexpected())
        )

    @subnormals.kept
    def _comparison_at(self, path: str) -> LeafComparison:
        if path in self._failed:
            return self._failed[path]
        actual, expected = self.pairing.actual[path], self.pairing.expected[path]
        if not (isinstance(actual, View) and isinstance(expected, View)):
            return ObjectComparison(actual, expected)
        try:
            options = self.options.at(path)
            mask, rounding = self._mask_at(path, options), self._rounding_at(path, options)
            if mask is not None and (axis := _misplaced(mask, actual, expected)):
                raise Error(f"the mask has other labels for {axis}; reindex it")
            return TensorComparison(actual, expected, options, mask, rounding)
        except Error as error:
            raise located(error, path) from error.__cause__

    def _mask_at(self, path: str, options: Options) -> View | None:
        """The mask for one path. A lone mask applies to every path."""
        if options.mask is None:
            return None
        masks = self._leaves_of(options.mask)
        return _tensor(masks.get(path, masks.get("")), "mask")

    def _rounding_at(self, path: str, options: Options) -> Rounding | None:
        """The baseline for one path. A lone one serves the only path, or an override's paths."""
        given = options.baseline
        if given is None:
            return None
        lone_applies = len(self.paths) == 1 or given is not self.options.baseline

        def view_in(container: Any) -> View | None:
            found = {} if container is None else self._leaves_of(container)
            return _tensor(found.get(path, found.get("") if lone_applies else None), "baseline")

        if isinstance(given, Rounding):
            return given.at(path, view_in)
        if (view := view_in(given)) is None:
            raise Error("the baseline has no tensor at this path")
        return Rounding(view, trusted=True)

    def _leaves_of(self, option: Any) -> Leaves:
        """The leaves of a mask or baseline, which is flattened only once."""
        if id(option) not in self._option_leaves:
            found = leaves(option)
            if "" not in found and found.keys().isdisjoint(self.pairing.known_paths):
                raise Error(f"the mask or baseline has other paths, such as {next(iter(found))!r}")
            self._option_leaves[id(option)] = found
        return self._option_leaves[id(option)]

    def _check_rank(self, count: int) -> None:
        """Refuse ``names`` that fit no tensor."""
        sides = *self.pairing.actual.values(), *self.pairing.expected.values()
        ranks = {len(leaf.shape) for leaf in sides if isinstance(leaf, View)}
        if ranks and count not in ranks:
            found = " or ".join(map(str, sorted(ranks)))
            raise Error(f"names has {count} names, but the tensors have {found} dimensions")


def located(error: Error, path: str) -> Error:
    """``error``, with the path at which it arose before its message."""
    return Error(f"{path}: {error}") if path else error


def _evaluated(
    comparisons: Iterable[tuple[str, LeafComparison]],
    statistics: bool,
    scanner: scan.Scanner | None,
) -> Generator[Result, None, None]:
    for path, comparison in comparisons:
        try:
            outcome = comparison.evaluate(statistics=statistics, scanner=scanner)
        except Error as error:
            raise located(error, path) from error.__cause__
        yield Result(path, comparison, outcome, scanner)


def _evaluated_on_workers(
    comparisons: Iterable[tuple[str, LeafComparison]], executor: "Executor"
) -> Generator[Result, None, None]:
    """The same loop, with the scans on an executor's workers, which always return statistics."""
    from tensormatch.engine.cluster import Cluster  # `concurrent.futures` is slow to import.

    with Cluster(executor) as cluster:
        yield from _evaluated(cluster.ahead(comparisons, _first_scan), True, cluster.measure)


def _first_scan(item: tuple[str, LeafComparison]) -> tuple[Pair, Plan] | None:
    """The scan that `TensorComparison.evaluate` will ask for, so that workers can start early."""
    _, comparison = item
    if not isinstance(comparison, TensorComparison) or (pair := comparison.pair) is None:
        return None
    if comparison.yardsticks is not None:  # Its scans depend on each other's results.
        return None
    return pair, plan_for(pair.actual.dtype, pair.expected.dtype, comparison.tolerance.criterion)


def _misplaced(mask: View, actual: View, expected: View) -> str | None:
    """An axis on which a labeled mask, applied by position, would leave out the wrong values."""
    if len(mask.shape) < len(expected.shape) and not any(mask.names):
        return None  # A series' index broadcasts along a frame's columns.
    return mislabeled(mask, expected if expected.labels else actual)


def _tensor(leaf: Leaf | None, role: str) -> View | None:
    if isinstance(leaf, Unreadable):
        raise leaf.error
    if isinstance(leaf, Other):
        raise Error(f"the {role} must be a tensor, not a {type(leaf.value).__name__}")
    return leaf
