"""`Evidence`: a failing pair, what is known about its errors, and a budget for reading more."""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import corner, extent
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.names import Names
from tensormatch.core.sampling import sample_points, spread
from tensormatch.core.view import ArrayView, Combined, Points, View
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import largest, sum_of_squares
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation, Statistics
from tensormatch.explain.sample import (
    Rounding,
    Sample,
    finite,
    median,
    rounding_of,
    tolerances,
    values_at,
)
from tensormatch.explain.where.axes import Axis, axes_of
from tensormatch.explain.where.describe import Pattern
from tensormatch.explain.where.region import Region, region_of

_ANCHORS = 16
_PASSES = 3
"""How often each value may be read to confirm guesses, over all of them."""
_SPARE = 1 << 23
"""How many values may be read beyond that, so that small tensors are never short of reads."""
_DOWNLOAD_COST = 8
"""How many values can be scanned in the time that it takes to fetch one from a GPU."""


Lookalikes = Callable[[], Iterable[tuple[str, View]]]
"""Gives the other expected tensors that actual resembles, with their paths."""


class Check(NamedTuple):
    """A pair that must match under a criterion."""

    pair: Pair
    criterion: Criterion


class Evidence:
    """A failing pair of tensors with at least one axis, and what is known about its errors."""

    def __init__(
        self,
        pair: Pair,
        criterion: Criterion,
        statistics: Statistics,
        region: Region,
        names: Names,
        verdict: Criterion | None = None,
    ) -> None:
        self.pair, self.statistics, self.region, self.names = pair, statistics, region, names
        self.actual, self.expected, self.shape = pair.actual, pair.expected, pair.shape
        self.size = pair.expected.size
        self.elementwise = criterion
        """The limits on single values, which define the mismatches."""
        self.criterion = verdict or criterion
        """The criterion that failed, which has to pass once a fault is undone."""
        self.stored = pair.actual
        """Actual in its own shape, which may differ from expected's."""
        self.cropped = False
        """Whether this is just the box around the mismatches of a larger pair."""
        self.above_noise = False
        """Whether the mismatches are just the gross errors of a pair that has small ones too."""
        self.pattern: Pattern | None = None
        """The shape of the mismatches, if one was recognized."""
        self.lookalikes: Lookalikes = tuple
        self.read_budget = _read_budget(pair.actual, pair.expected)
        """How many more values may be read to confirm guesses."""

    @cached_property
    def axes(self) -> list[Axis]:
        return axes_of(self.shape, self.names)

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.pair, self.elementwise, self.statistics, self.region)

    @cached_property
    def anchors(self) -> np.ndarray:
        """The positions in the sample of a few large errors, spread over all of it."""
        sample = self.sample
        wrong = sample.bad.nonzero()[0]
        if len(wrong) > _ANCHORS:
            errors = sample.error[wrong]
            # Where the error is unknown, a large value says more than a zero.
            errors = np.where(errors == np.inf, sample.magnitude[wrong], errors)
            wrong = wrong[errors >= median(errors[errors > 0])]
        if len(wrong) > _ANCHORS:  # An even step could follow one column.
            wrong = wrong[spread(wrong.shape, _ANCHORS)]
        return wrong

    @cached_property
    def anchor_points(self) -> Points:
        return tuple([indices[self.anchors] for indices in self.sample.points])

    @cached_property
    def one_rounding(self) -> Rounding:
        """The error of rounding to the coarser side's type."""
        return rounding_of(self.stored, self.expected)

    @property
    def rounding(self) -> float:
        """The relative part of `one_rounding`."""
        return self.one_rounding.relative

    @property
    def kinds(self) -> tuple[str, str]:
        """The kind of each side's type, such as ``float``."""
        return self.actual.dtype.kind, self.expected.dtype.kind

    @property
    def quantized(self) -> bool:
        """Whether `extra_atol` is a quantization's error, which moves with its values."""
        sides = self.actual, self.expected
        return self.pair.extra_atol is not None and any(side.quantization for side in sides)

    @cached_property
    def has_large_errors(self) -> bool:
        """Whether some errors are as large as those between unrelated values would be."""
        statistics = self.statistics
        if statistics.nonfinite_mismatched or not statistics.mismatched:
            return True
        # Errors of one size all over are most likely noise, so it takes larger ones to count.
        typical = statistics.error_norm / math.sqrt(statistics.mismatched)
        even = 2 * statistics.mismatched > statistics.count and statistics.max_abs <= 8 * typical
        error = typical / 2 if even else min(statistics.max_abs, 3 * typical)
        if 8 * error >= statistics.expected_norm / math.sqrt(statistics.count):
            return True
        # Values that lie far from zero differ from each other by much less than their size.
        values = finite(self.sample.expected[:256]).real
        return 24 * error >= largest(abs(values - values[:1]))

    @cached_property
    def keeps_norm(self) -> bool:
        """Whether both sides have the same norm, as they do if values only moved.

        Independent errors would add their squares to actual's.
        """
        statistics = self.statistics
        change = abs(statistics.actual_squares - statistics.expected_squares)
        if 4 * change <= statistics.error_squares:
            return True
        # Rounding changes the norm too, and by more than errors that are few or small do.
        blur = 8 * self.rounding * statistics.expected_squares / math.sqrt(statistics.count)
        rounded = self.rounding**2 * statistics.expected_squares / statistics.count
        return change <= blur and statistics.error_squares >= 16 * rounded * statistics.mismatched

    @property
    def may_have_moved(self) -> bool:
        """Whether values may have moved, which gives large errors or, at least, keeps the norm."""
        return (self.keeps_norm or self.has_large_errors) and len(self.anchors) > 0

    @property
    def scrambled(self) -> bool:
        """Whether values may have moved all over the tensor, or all that are not zero."""
        statistics = self.statistics
        many = 16 * statistics.mismatched >= statistics.count
        return (many or statistics.rel_l2 > 0.5) and self.may_have_moved

    @property
    def fits_float64(self) -> bool:
        """Whether the sample's numbers are the values themselves, and not roundings of them."""
        grids = [view.dtype.grid for view in (self.actual, self.expected)]
        if all(grids):
            return all(grid and grid.mantissa <= 52 for grid in grids)
        return self.statistics.peak + self.statistics.max_abs < 2.0**53

    def rows_at(
        self, axis: Axis, indices: np.ndarray, width: int, moved: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to ``width`` values of actual and of expected for each of the ``indices`` of an axis.

        Every row has the same places within its slice. Masked values are NaN. If the slices may
        have ``moved`` from under the mask, only the places that are masked in every row are.
        """
        k = axis.number
        others = sample_points((*self.shape[:k], 1, *self.shape[k + 1 :]), width)
        grid = np.empty((len(others), len(indices), len(others[0])), np.int64)
        grid[:] = np.array(others)[:, None]
        grid[k] = indices[:, None]
        points, shape = tuple(grid.reshape(len(grid), -1)), grid.shape[1:]
        actual = values_at(self.actual, points).reshape(shape)
        expected = values_at(self.expected, points).reshape(shape)
        if self.pair.mask is None:
            return actual, expected
        kept = self.pair.mask.take(points).reshape(shape)
        shown = kept.any(0) if moved else kept
        return np.where(shown, actual, np.nan), np.where(shown, expected, np.nan)

    def within_region(self) -> "Evidence":
        """The evidence of just the box around the mismatches, estimated without another scan."""
        box, sample, statistics = self.region.box, self.sample, self.statistics
        origin, shape = corner(box), extent(box)
        inside = np.ones(sample.size, bool)
        for indices, part in zip(sample.points, box, strict=True):
            inside &= (part.start <= indices) & (indices < part.stop)
        actual, expected = finite(sample.actual[inside]), finite(sample.expected[inside])
        weight = math.prod(shape) / max(len(actual), 1)

        def squares(values: np.ndarray) -> float:
            return weight * sum_of_squares(abs(values), statistics.unit)

        def moved(location: ErrorLocation | None) -> ErrorLocation | None:
            return location and location._replace(at=tuple(map(operator.sub, location.at, origin)))

        estimate = replace(
            statistics,
            shape=shape,
            count=math.prod(shape),
            mismatch_indices=None,
            error_squares=squares(actual - expected),
            actual_squares=squares(actual),
            expected_squares=squares(expected),
            worst=moved(statistics.worst),
            nonfinite=moved(statistics.nonfinite),
        )
        pair, region = self.pair.rearranged(lambda view: view.crop(box)), Region.whole(shape)
        inner = Evidence(pair, self.elementwise, estimate, region, self.names, self.criterion)
        inner.read_budget, inner.above_noise = self.read_budget, self.above_noise
        inner.cropped = True
        return inner

    def beyond(self, criterion: Criterion) -> "Evidence | None":
        """The evidence of just the errors that a looser ``criterion`` refuses. It costs a scan.

        Returns ``None`` if there are no such errors, or if the budget does not cover the scan.
        """
        if not self._spend(Check(self.pair, criterion)):
            return None
        statistics = scan.measure(self.pair, criterion)
        if not statistics.mismatched:
            return None
        region = region_of(statistics, self.pair, criterion)
        found = Evidence(self.pair, criterion, statistics, region, self.names)
        found.read_budget, found.lookalikes = self.read_budget, self.lookalikes
        found.above_noise = True
        return found

    def loosened(self, rtol: float, atol: float) -> Criterion:
        """The criterion with room for more rounding."""
        criterion = self.criterion
        base_rtol, base_atol = tolerances(criterion, self.one_rounding)
        if allowance := criterion.allowance:
            old = allowance.noise
            noise = old._replace(
                rounding=old.rounding + rtol / 3, floor=old.floor + atol / 3, bias=None
            )
            allowance = replace(allowance, noise=noise)
        return criterion._replace(
            allowance=allowance,
            rtol=base_rtol + rtol,
            atol=base_atol + atol,
            bitwise=False,
            max_ulp=None,
            # The average rounding error is under half of the largest.
            max_rel_l2=criterion.max_rel_l2 and criterion.max_rel_l2 + rtol / 2,
        )

    def none_among(self, flags: View, criterion: Criterion | None = None) -> list[Check]:
        """The checks that no mismatch lies where ``flags`` are true, if none in the sample does."""
        if self.sample.complete:
            return []
        if self.pair.mask is not None:
            flags = Combined(flags, self.pair.mask, np.logical_and)
        pair = self.pair._replace(mask=flags).rearranged(lambda view: view.crop(self.region.box))
        return [Check(pair, criterion or self.elementwise)]

    def passes(self, checks: Iterable[Check]) -> bool | None:
        """Whether every check passes, or ``None`` if the read budget does not cover them."""
        for check in checks:
            if not self._spend(check):
                return None
            if not scan.passes(*check):
                return False
        return True

    def _spend(self, check: Check) -> bool:
        """Take the cost of a check's scan from the budget, if it has that much left."""
        pair = check.pair
        cost = pair.actual.size
        if pair.actual.sparse and pair.expected.sparse and not (pair.mask or check.criterion.bias):
            cost = 0  # Only the stored values are read, as the comparison read them.
        elif self.stored.gpu or self.expected.gpu:
            sides = pair.actual, pair.expected
            if any(view.device != "cpu" and not view.gpu for view in sides):
                cost *= _DOWNLOAD_COST
        if cost > self.read_budget:
            return False
        self.read_budget -= cost
        return True


def without_pair(actual: View, expected: View, criterion: Criterion) -> Evidence:
    """The evidence of two tensors that were not scanned, because their shapes differ.

    Actual counts as all NaN until a guess rearranges it.
    """
    shape = expected.shape
    unknown = ArrayView(np.broadcast_to(np.float64("nan"), shape), DTYPES["float64"])
    pair = Pair(unknown, expected)
    each = criterion._replace(bitwise=False)
    evidence = Evidence(
        pair, each, Statistics(shape), Region.whole(shape), expected.names, criterion
    )
    evidence.stored = actual
    evidence.read_budget = _read_budget(actual, expected)
    return evidence


def _read_budget(actual: View, expected: View) -> int:
    """How many values may be read to confirm guesses. A sparse tensor's size does not count."""
    return _SPARE + (0 if actual.sparse or expected.sparse else _PASSES * expected.size)
