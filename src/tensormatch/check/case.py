"""Two tensors that face each other, from their attributes to the verdict on their values."""

import numpy as np

from tensormatch.backends.numbers import Numbers
from tensormatch.check import attributes, tolerances
from tensormatch.check.options import CRITERIA, Options
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.tally import Tally


class Case:
    """Building one reads no values but a mask's and a baseline's."""

    def __init__(
        self,
        actual: View,
        expected: View,
        options: Options,
        mask: View | None = None,
        baseline: View | None = None,
    ) -> None:
        self.options = options
        if options.names is not None:
            actual, expected = (attributes.labelled(v, options.names) for v in (actual, expected))
        if options.align:
            actual = attributes.aligned(actual, expected.names)
        self.actual, self.expected = actual, expected
        self.differences = attributes.differences(actual, expected, options)
        if options.check_device or options.check_stride or options.check_layout:
            self.differences |= attributes.storage_differences(actual, expected, options)

        self.types = actual.dtype, expected.dtype
        """The types that decide the default tolerances."""
        if isinstance(actual, Numbers) or isinstance(expected, Numbers):
            actual, expected = _typed(actual, expected), _typed(expected, actual)
            self.types = _nominal(actual), _nominal(expected)
        if options.bitwise:
            actual, expected = self._of_one_width(actual, expected)
        slack = self._slack(actual, expected) if actual.slack or expected.slack else None
        self.tolerance = tolerances.resolve(*self.types, self.options, slack is not None)

        self.pair: Pair | None = None
        """``None`` if shapes or types leave no way to compare the values."""
        self.baseline: Tally | None = None
        self.riders: dict[str, Pair] = {}
        """Further pairs that must be exactly equal, by what they hold."""
        if "shape" not in self.differences and attributes.comparable(actual, expected):
            if actual.shape != expected.shape:
                actual = actual.rearranged(lambda view: view.reshape(expected.shape))
            self.pair = Pair(actual, expected, None, slack and slack.reshape(expected.shape))
            if mask or actual.present or expected.present:
                self._apply_masks(self.pair, mask)
            if baseline is not None:
                self._apply_baseline(self.pair, baseline)
            if options.bitwise and options.check_layout and not self.differences:
                from tensormatch.check.storage import stored_views

                if stored := stored_views(actual, expected):
                    self.riders["stored values, padding included"] = Pair(*stored)

    def passes(self) -> float | None:
        """The verdict by the least work, as `scan.decide` gives it."""
        if self.differences or self.pair is None:
            return None
        for rider in self.riders.values():
            if not scan.passes(rider, BITWISE):
                return None
        peak = scan.decide(self.pair, self.tolerance.criterion)
        if peak and (capped := self.tolerance.capped(peak)):
            peak = scan.decide(self.pair, capped)
            if peak is None and self.pair.expected.dtype.kind == "complex":  # Its peak was low.
                criterion, tally = self.measure()
                return tally.peak if criterion.accepts(tally) else None
        return peak

    def measure(self, scanner: scan.Scanner = scan.tally) -> tuple[Criterion, Tally]:
        """The criterion that applies in the end, and the full scan under it."""
        assert self.pair is not None
        tally = scan.scan(self.pair, self.tolerance.criterion, scanner)
        capped = self.tolerance.capped(tally.peak)
        if capped is None:
            return self.tolerance.criterion, tally
        return capped, scan.scan(
            self.pair, capped, scanner
        ) if tally.max_abs > capped.atol else tally

    def weakness(self, peak: float) -> str | None:
        """Why a pass means little, if it does. Only a suspicious ``peak`` costs another scan."""
        pair, criterion = self.pair, self.tolerance.criterion
        assert pair is not None
        if not peak:
            return "every value is NaN" if _all_nan(pair, criterion) else None
        if peak > self.tolerance.telling_peak() or self.tolerance.floor is not None:
            return None
        dtype = pair.expected.dtype
        zeros = ArrayView(np.zeros((1,) * len(pair.shape), dtype.carrier), dtype)
        if not scan.passes(pair._replace(actual=zeros.broadcast(pair.shape)), criterion):
            return None
        return f"zeros would have passed too: the largest expected value is only {peak:.3g}"

    def _of_one_width(self, actual: View, expected: View) -> tuple[View, View]:
        """The sides of a bitwise test, or, if their bits cannot be compared, a test by value."""
        if isinstance(actual, Numbers) and (stored := actual.stored_as(expected.dtype)):
            actual = stored
        elif isinstance(expected, Numbers) and (stored := expected.stored_as(actual.dtype)):
            expected = stored
        mine, theirs = actual.dtype, expected.dtype
        if mine is not theirs and (mine.bits, mine.part.bits) != (theirs.bits, theirs.part.bits):
            if not self.differences and not any(isinstance(v, Numbers) for v in (actual, expected)):
                raise Error(f"bitwise needs types of one width, not {mine} and {theirs}")
            self.options = self.options._replace(bitwise=False, rtol=0.0, atol=0.0)
        return actual, expected

    def _slack(self, actual: View, expected: View) -> View | None:
        """The room that quantisation needs, if that is what separates the sides."""
        options = self.options
        chosen = any(getattr(options, name) is not unset for name, unset in CRITERIA.items())
        if chosen or actual.type_name == expected.type_name or "shape" in self.differences:
            return None
        if actual.slack and expected.slack:
            from tensormatch.core.derived import Combined

            return Combined(actual.slack.reshape(expected.shape), expected.slack, np.add)
        return actual.slack or expected.slack

    def _apply_masks(self, pair: Pair, mask: View | None) -> None:
        from tensormatch.check import masks

        actual, expected = pair.actual, pair.expected
        if mask is not None:
            mask = masks.fitted(mask, pair.shape, attributes.merged(actual.names, expected.names))
        if actual.present or expected.present:
            presence = Pair(masks.presence(actual), masks.presence(expected), mask)
            self.riders["masks"] = presence
            mask = masks.both(mask, masks.both(actual.present, expected.present))
            if mask and actual.size and scan.passes(presence, BITWISE):
                masks.require_some(mask, "every value is masked")
        self.pair = pair._replace(mask=mask)

    def _apply_baseline(self, pair: Pair, baseline: View) -> None:
        if self.options.align:
            baseline = attributes.aligned(baseline, pair.expected.names)
        if self.options.flatten and baseline.size == pair.expected.size:
            baseline = baseline.reshape(pair.shape)
        if baseline.shape != pair.shape or attributes.clash(baseline.names, pair.expected.names):
            raise Error(
                f"the baseline's shape {baseline.shape} and names {baseline.names} do not fit "
                f"expected's, {pair.shape} and {pair.expected.names}"
            )
        criterion = self.tolerance.criterion
        self.baseline = scan.scan(
            pair._replace(actual=baseline), criterion._replace(equal_nan=True)
        )
        criterion = tolerances.against_baseline(criterion, self.baseline, *self.types)
        self.tolerance = tolerances.Tolerance(criterion)


BITWISE = Criterion(bitwise=True)


def _typed(view: View, other: View) -> View:
    return view.beside(_nominal(other)) if isinstance(view, Numbers) else view


def _nominal(view: View) -> DType:
    return view.nominal if isinstance(view, Numbers) else view.dtype


def _all_nan(pair: Pair, criterion: Criterion) -> bool:
    expected = pair.expected
    if not expected.size or not expected.dtype.grid:
        return False
    if pair.mask is None and not expected.sharded:
        first = expected.item((0,) * len(pair.shape))
        if first == first:
            return False
    tally = scan.scan(pair, criterion)
    return tally.nan_matched == tally.count
