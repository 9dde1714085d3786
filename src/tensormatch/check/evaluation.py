"""The one evaluation of a pair: `TensorComparison.evaluate`, which returns an `Outcome`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensormatch.backends.containers import Leaf, Other
from tensormatch.backends.numbers import Numbers
from tensormatch.check import attributes, masks
from tensormatch.check.criteria import casts, scales, tolerances, weakness, zeros
from tensormatch.check.criteria.baseline import Rounding, Yardsticks
from tensormatch.check.criteria.tolerances import Tolerance
from tensormatch.check.options import Options
from tensormatch.check.outcome import Outcome, scanned
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.margin import Margin
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import scan, subnormals
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair, quantization_error


class TensorComparison:
    """The comparison of one pair of tensors: attributes first, then values.

    The constructor compares the attributes, lines up the two sides and chooses the tolerance.
    Of all the values it reads only the mask's. `evaluate` reads the rest.
    """

    def __init__(
        self,
        actual: View,
        expected: View,
        options: Options,
        mask: View | None = None,
        rounding: Rounding | None = None,
    ) -> None:
        self.actual, self.expected = actual, expected = attributes.named(actual, expected, options)
        self.differences = attributes.differences(actual, expected, options)
        """A line of text for each attribute that differs, by the name of the problem."""
        if isinstance(actual, Numbers) or isinstance(expected, Numbers):
            actual, expected = _typed(actual, expected, options), _typed(expected, actual, options)
        self.types = _nominal(actual), _nominal(expected)
        """The types that decide the default tolerances."""
        if options.bitwise and not self._bits_are_comparable(actual, expected):
            options = options._replace(bitwise=False, rtol=0.0, atol=0.0)
        self.options = options

        self.pair: Pair | None = None
        """The values to scan, or ``None`` if the shapes or types leave no way to compare them."""
        self.extra_checks: dict[str, tuple[Pair, Criterion]] = {}
        """What must match besides the values, such as two masked arrays' masks, by its name."""
        line_up = self.differences.keys().isdisjoint(("shape", "encoding"))
        if line_up and attributes.comparable(actual, expected):
            self.pair = self._paired(actual, expected, mask)

        if self.quantized:
            self.tolerance = tolerances.for_quantized(actual, expected, self.types, options)
        elif options.wants_copies:
            computed = casts.criterion_for_computed(actual, expected, options)
            self.tolerance = Tolerance(computed or casts.criterion_for(*self.types, options))
        else:
            self.tolerance = tolerances.resolve(*self.types, options)
        self.yardsticks: Yardsticks | None = None
        """Under a baseline, what judges the values in place of the tolerance."""
        if self.pair and rounding and self.numeric and expected.size:
            self.yardsticks = Yardsticks(rounding, self.pair, self.types, options)

    @property
    def numeric(self) -> bool:
        """Whether both sides hold numbers, rather than strings, dates or objects."""
        return all(dtype.kind != "other" for dtype in self.types)

    @property
    def quantized(self) -> bool:
        """Whether each value may be off by what a correct quantization explains."""
        return self.pair is not None and self.pair.extra_atol is not None

    @property
    def _is_lossy(self) -> bool:
        """Whether one side may be the other, cast or quantized."""
        return self.types[0] is not self.types[1] or self.quantized

    @property
    def _refuses_zeros(self) -> bool:
        """Limits that the user has set apply as given. A baseline may have underflowed too."""
        return (
            self.yardsticks.rounding.trusted if self.yardsticks else not self.options.has_criterion
        )

    @property
    def _given_baseline(self) -> View | None:
        """The result that the user passed as ``baseline=``."""
        yardsticks = self.yardsticks
        return yardsticks.baseline if yardsticks and yardsticks.rounding.trusted else None

    @property
    def wants_copy(self) -> bool:
        """Whether the values must be equal or a correct cast."""
        return self.options.wants_copies and not self.quantized

    @subnormals.kept
    def evaluate(self, *, statistics: bool, scanner: scan.Scanner | None = None) -> Outcome:
        """Judge the pair. Without ``statistics``, stop at the first sign of a mismatch.

        A ``scanner`` gathers the statistics outside this process, on an executor's workers.
        """
        if self.pair is None or (self.differences and not statistics):
            return Outcome(False)
        tolerance = self.tolerance
        if self.wants_copy:
            outcome = self._compare_copies(self.pair, statistics, scanner)
        elif self.yardsticks is None:
            outcome = self._compare_values(self.pair, statistics, scanner)
        else:
            outcome = self._compare_slices(self.yardsticks, statistics, scanner)
            tolerance = Tolerance(outcome.criterion or tolerance.criterion)
        if outcome.passed and self._is_lossy and self._refuses_zeros:
            outcome = zeros.failure(self.pair, outcome, scanner) or outcome
        if outcome.passed and self.quantized and self.yardsticks is None:
            outcome = scales.failure(self.pair, outcome, scanner) or outcome
        if self.extra_checks:
            outcome = self._with_extra_checks(outcome, statistics)
        if self.differences:
            return outcome._replace(passed=False)
        baseline = self._given_baseline
        if outcome.passed and (reason := weakness.reason(self.pair, tolerance, outcome, baseline)):
            return outcome._replace(weak=reason)
        return outcome

    def _compare_values(
        self, pair: Pair, statistics: bool, scanner: scan.Scanner | None
    ) -> Outcome:
        """Scan the values, and scan again if they prove so tiny that ``atol`` must be capped."""
        outcome = scanned(pair, self.tolerance.criterion, statistics, scanner)
        found, capped = outcome.statistics, self.tolerance.capped(outcome.rms)
        if capped is None or (found and not found.max_abs):
            return outcome
        if found and found.max_abs <= capped.atol:
            return outcome._replace(criterion=capped)
        outcome = scanned(pair, capped, statistics, scanner)
        if not (outcome.passed or statistics):
            # A screen underestimates the RMS, so the cap may have been too strict.
            return self._compare_values(pair, True, scanner)._replace(statistics=None)
        return outcome

    def _compare_slices(
        self, yardsticks: Yardsticks, statistics: bool, scanner: scan.Scanner | None
    ) -> Outcome:
        outcome = yardsticks.judge(self.tolerance.criterion, scanner or scan.measure_here)
        pair, criterion, margin = outcome.pair, outcome.criterion, outcome.margin
        assert pair is not None and criterion is not None and margin is not None
        if not (statistics or criterion.outliers):
            return outcome
        values = scanned(pair, criterion.per_value(), statistics, scanner)
        if criterion.outliers and margin.passed and not values.passed:
            margin = Margin(math.inf, "value", noise=margin.noise)
        return outcome._replace(passed=margin.passed, statistics=values.statistics, margin=margin)

    def _compare_copies(
        self, pair: Pair, statistics: bool, scanner: scan.Scanner | None
    ) -> Outcome:
        """Scan for equality or a cast, and after a mismatch for the other kinds of cast."""
        criterion = self.tolerance.criterion
        if criterion.max_ulp == 0 and scanner is None:
            # Any scan counts the values that are no cast. Finding them takes over twice as long.
            counted = scanned(pair, criterion._replace(max_ulp=None), True)
            if counted.passed and counted.statistics and not counted.statistics.uncast:
                return counted._replace(criterion=criterion)
        outcome = scanned(pair, criterion, statistics, scanner)
        for reading in () if outcome.passed else casts.other_readings(pair, self.options):
            other = scanned(reading.pair, reading.criterion, True, scanner)
            if other.statistics and reading.fits(other.statistics):
                return other
        return outcome

    def _with_extra_checks(self, outcome: Outcome, statistics: bool) -> Outcome:
        checks = {name: scanned(*check, statistics) for name, check in self.extra_checks.items()}
        failed = {name: check.statistics for name, check in checks.items() if not check.passed}
        return outcome._replace(
            passed=outcome.passed and not failed,
            failed_extra_checks=tuple((name, found) for name, found in failed.items() if found),
        )

    def _bits_are_comparable(self, actual: View, expected: View) -> bool:
        """Whether a bitwise test is possible. If not, the values show or explain the difference."""
        one, other = actual.dtype, expected.dtype
        if isinstance(actual, Numbers) or isinstance(expected, Numbers):
            return one is other
        if one == other or (one.bits, one.part.bits) == (other.bits, other.part.bits):
            return True
        if not self.differences:
            raise Error(f"bitwise needs types of one width, not {one} and {other}")
        return False

    def _paired(self, actual: View, expected: View, mask: View | None) -> Pair:
        """Line up the values for a scan, and add the `extra_checks` that they call for."""
        options, shape = self.options, expected.shape
        whole_storage = options.bitwise and options.check_layout and not self.differences
        if whole_storage and (stored := attributes.stored_views(actual, expected)):
            self.extra_checks["stored values and padding"] = Pair(*stored), Criterion(bitwise=True)
        if actual.shape != shape:
            actual = actual.rearranged(lambda view: view.reshape(shape))
        pair = Pair(actual, expected)
        if mask or actual.present or expected.present:
            pair, presence = masks.applied(pair, mask, decode=not options.bitwise)
            if presence is not None:
                self.extra_checks["masks"] = presence, Criterion()
        if options.has_criterion:
            return pair
        if ints := _both_ints(self.actual, self.expected):
            self.extra_checks["ints"] = pair._replace(mask=masks.both(pair.mask, ints)), Criterion()
        if actual.type_name == expected.type_name:
            return pair
        pair = pair._replace(extra_atol=quantization_error(actual, expected))
        if within_a_step := tolerances.for_two_grids(pair):
            self.extra_checks["integer codes"] = within_a_step
        return pair


class ObjectComparison(NamedTuple):
    """The comparison of two leaves that are not both tensors, such as strings, with ``==``."""

    actual: Leaf
    expected: Leaf

    def evaluate(self, *, statistics: bool, scanner: scan.Scanner | None = None) -> Outcome:
        """Judge the pair. Objects have no statistics, so the arguments change nothing."""
        actual, expected = _as_object(self.actual), _as_object(self.expected)
        if isinstance(actual, View) or isinstance(expected, View):
            return Outcome(False)
        if isinstance(actual, Iterator) or isinstance(expected, Iterator):
            raise Error("an iterator cannot be compared without using it up; pass a list")
        try:
            return Outcome(bool(actual == expected))
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            kinds = f"{type(actual).__name__} and {type(expected).__name__}"
            raise Error(f"{kinds} are not tensors or containers, and == failed: {error}") from error


def _typed(view: View, other: View, options: Options) -> View:
    """Give Python's numbers, which have no dtype, the other side's type if it can hold them."""
    if not isinstance(view, Numbers):
        return view
    rounded = view.rounded_to(_nominal(other))
    if rounded is not view and zeros.lost_in_rounding(view, rounded):
        return view
    if options.bitwise and not isinstance(other, Numbers):
        return rounded.stored_as(other.dtype) or rounded
    return rounded


def _nominal(view: View) -> DType:
    """The type whose default tolerances apply to ``view``."""
    return view.nominal if isinstance(view, Numbers) else view.dtype


def _both_ints(actual: View, expected: View) -> View | None:
    """Where two lists such as ``(loss, step)`` both hold an int: those get no default tolerance."""
    if not (isinstance(actual, Numbers) and isinstance(expected, Numbers)):
        return None
    if not (actual.mixed and expected.mixed):
        return None
    return ArrayView(actual.ints().reshape(expected.shape) & expected.ints(), DTYPES["bool"])


def _as_object(leaf: Leaf) -> Any:
    """The object to give to ``==``. A scalar can equal a `Fraction`; a larger tensor cannot."""
    if isinstance(leaf, View):
        return leaf if leaf.shape else leaf.item(())
    assert isinstance(leaf, Other)
    return leaf.value
