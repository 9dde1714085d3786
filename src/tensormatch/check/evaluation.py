"""Two tensors that face each other, from their attributes to the verdict on their values."""

import numpy as np

from tensormatch.backends.numbers import Numbers
from tensormatch.check import attributes, masks, tolerances
from tensormatch.check.options import Options
from tensormatch.check.weakness import Weak, weakness
from tensormatch.core.derived import Combined
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.quantization import MAX_REL_L2
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import scan
from tensormatch.engine.cpu.identical import tally_if_identical
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics


class TensorComparison:
    """Building one reads no values but a mask's and a baseline's."""

    def __init__(
        self,
        actual: View,
        expected: View,
        options: Options,
        mask: View | None = None,
        baseline: View | None = None,
    ) -> None:
        self.actual, self.expected = actual, expected = attributes.named(actual, expected, options)
        self.differences = attributes.differences(actual, expected, options)
        if isinstance(actual, Numbers) or isinstance(expected, Numbers):
            actual, expected = _typed(actual, expected, options), _typed(expected, actual, options)
        self.types = _nominal(actual), _nominal(expected)
        """The types that decide the default tolerances."""
        if options.bitwise and not self._bits_compare(actual, expected):
            options = options._replace(bitwise=False, rtol=0.0, atol=0.0)
        self.options = options

        self.pair: Pair | None = None
        """``None`` if shapes or types leave no way to compare the values."""
        self.extra_checks: dict[str, tuple[Pair, Criterion]] = {}
        """What must match besides the values, by its name."""
        self.baseline: Statistics | None = None
        if "shape" not in self.differences and attributes.comparable(actual, expected):
            self.pair = self._paired(actual, expected, mask)
        quantized = self.pair is not None and self.pair.extra_atol is not None
        self.tolerance = tolerances.resolve(*self.types, options, quantized)
        if quantized:
            coded = [q for side in (actual, expected) if (q := side.quantization) and q.max_error]
            criterion = self.tolerance.criterion._replace(
                max_rel_l2=min(sum(side.max_rel_l2 for side in coded), MAX_REL_L2),
                max_scale_error=sum(side.max_scale_error for side in coded),
            )
            self.tolerance = tolerances.Tolerance(criterion)
        if self.pair and baseline and all(dtype.kind != "other" for dtype in self.types):
            self._apply_baseline(self.pair, baseline)

    def passes(self) -> float | None:
        """The verdict by the least work, as `scan.screen` gives it."""
        if self.differences or self.pair is None:
            return None
        if self.extra_checks and not all(
            scan.passes(*rider) for rider in self.extra_checks.values()
        ):
            return None
        peak = scan.screen(self.pair, self.tolerance.criterion)
        if peak and (capped := self.tolerance.capped(peak)):
            peak = scan.screen(self.pair, capped)
            if peak is None and self.pair.expected.dtype.kind == "complex":  # Its peak was low.
                criterion, tally = self.measure()
                return tally.peak if criterion.accepts(tally) else None
        return peak

    def passes_noting(self, weak: Weak | None, path: str) -> bool:
        """The verdict. Adds a pass that means little to ``weak``."""
        peak = self.passes()
        if peak is not None and weak is not None and (reason := self.weakness(peak)):
            weak.append((path, reason))
        return peak is not None

    def measure(self, scanner: scan.Scanner = scan.tally) -> tuple[Criterion, Statistics]:
        """The criterion that applies in the end, and the full scan under it."""
        assert self.pair is not None
        same = tally_if_identical(self.pair) if scanner is scan.tally else None
        tally = same or scan.measure(self.pair, self.tolerance.criterion, scanner)
        capped = self.tolerance.capped(tally.peak)
        if capped is not None and tally.max_abs > capped.atol:
            tally = scan.measure(self.pair, capped, scanner)
        return capped or self.tolerance.criterion, tally

    def weakness(self, peak: float) -> str | None:
        assert self.pair is not None
        return weakness(self.pair, self.tolerance, peak)

    def _bits_compare(self, actual: View, expected: View) -> bool:
        """If not, a bitwise test goes by value, which then finds or explains the difference."""
        mine, theirs = actual.dtype, expected.dtype
        if isinstance(actual, Numbers) or isinstance(expected, Numbers):
            return mine is theirs
        if mine == theirs or (mine.bits, mine.part.bits) == (theirs.bits, theirs.part.bits):
            return True
        if not self.differences:
            raise Error(f"bitwise needs types of one width, not {mine} and {theirs}")
        return False

    def _paired(self, actual: View, expected: View, mask: View | None) -> Pair:
        options, shape = self.options, expected.shape
        if options.bitwise and options.check_layout and not self.differences:
            from tensormatch.check.storage import stored_views

            if stored := stored_views(actual, expected):
                self.extra_checks["stored values and padding"] = (
                    Pair(*stored),
                    Criterion(bitwise=True),
                )
        if actual.shape != shape:
            actual = actual.rearranged(lambda view: view.reshape(shape))
        pair = Pair(actual, expected)
        if mask or actual.present or expected.present:
            pair, presence = masks.applied(pair, mask, decode=not options.bitwise)
            if presence is not None:
                self.extra_checks["masks"] = presence, Criterion()
        if options.has_criterion:
            return pair
        if (ints := _both_ints(self.actual, self.expected)) is not None:
            among = masks.both(pair.mask, ArrayView(ints, DTYPES["bool"]))
            self.extra_checks["ints"] = pair._replace(mask=among), Criterion()
        one, other = (
            side.quantization and side.quantization.max_error for side in (actual, expected)
        )
        if (one or other) and actual.type_name != expected.type_name:
            return pair._replace(extra_atol=Combined.of(one, other, np.add))
        return pair

    def _apply_baseline(self, pair: Pair, view: View) -> None:
        from tensormatch.check import baseline

        self.baseline = tally = baseline.measured(view, pair, self.options)
        criterion = baseline.limited(self.tolerance.criterion, tally, _nominal(view), *self.types)
        self.tolerance = tolerances.Tolerance(criterion)


def _typed(view: View, other: View, options: Options) -> View:
    """Python's numbers take their type from the other side."""
    if not isinstance(view, Numbers):
        return view
    rounded = view.beside(_nominal(other))
    in_bits = options.bitwise and not isinstance(other, Numbers) and rounded.stored_as(other.dtype)
    return in_bits or rounded


def _nominal(view: View) -> DType:
    return view.nominal if isinstance(view, Numbers) else view.dtype


def _both_ints(actual: View, expected: View) -> np.ndarray | None:
    """Where two lists such as ``(loss, step)`` both hold an int: those get no default tolerance."""
    if not (isinstance(actual, Numbers) and isinstance(expected, Numbers)):
        return None
    mixed = actual.mixed and expected.mixed
    return actual.ints().reshape(expected.shape) & expected.ints() if mixed else None
