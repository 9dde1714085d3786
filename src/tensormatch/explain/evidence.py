"""Tests a guess at a cause: on a sample first, and then on the whole tensor.

A cause starts as a `guess`. It ends as verified, as a hint, or is dropped.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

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
from tensormatch.explain.sample import Sample, finite, rounding_of, tolerances, values_at
from tensormatch.explain.where.axes import Axis, axes_of
from tensormatch.explain.where.region import Region
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

Finder = Callable[["Evidence"], Iterator[Cause | None]]
"""Looks for one kind of cause. It yields each guess that it tests, or ``None`` for a wrong one."""
Check = tuple[Pair, Criterion]

EVIDENCE_BITS = 20.0
"""The evidence that a verified cause needs: noise would fit as well once in ``2**bits`` tries."""
FEW_EVIDENCE_BITS = 6.0
"""The same for a guess without free numbers, such as a flip, which noise can hardly imitate."""
_ANCHORS = 16
_PASSES = 3
"""How often each value may be read to confirm guesses, over all of them."""
_SPARE = 1 << 23
"""How many values may be read beyond that, so that small tensors are never short of reads."""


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
        self.elementwise = criterion
        """The limits on single values, which define the mismatches."""
        self.criterion = verdict or criterion
        """The criterion that failed, which has to pass once a fault is undone."""
        self.stored = pair.actual
        """Actual in its own shape, which may differ from expected's."""
        self.cropped = False
        """Whether this is just the box around the mismatches of a larger pair."""
        self.triangular = False
        """Whether the mismatches keep to one side of the diagonal."""
        self.equivalents: list[Cause] = []
        """Other names for the cause that was verified."""
        self.size, self.rounding = pair.expected.size, rounding_of(pair)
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
            wrong = wrong[errors >= np.partition(errors, len(wrong) // 2)[len(wrong) // 2]]
        if len(wrong) > _ANCHORS:  # An even step could follow one column.
            wrong = wrong[spread(wrong.shape, _ANCHORS)]
        return wrong

    @cached_property
    def anchor_points(self) -> Points:
        return tuple([indices[self.anchors] for indices in self.sample.points])

    @cached_property
    def gross(self) -> bool:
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
        values = finite(self.sample.expected[:256]).real  # They may lie far from zero.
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
        """Whether values may have moved, which gives gross errors or, at least, keeps the norm."""
        return (self.keeps_norm or self.gross) and len(self.anchors) > 0

    @property
    def scrambled(self) -> bool:
        """Whether values may have moved all over the tensor."""
        return 16 * self.statistics.mismatched >= self.statistics.count and self.may_have_moved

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
        actual, expected = (
            values_at(view, points).reshape(shape) for view in (self.actual, self.expected)
        )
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
        a, e = finite(sample.actual[inside]), finite(sample.expected[inside])
        weight = math.prod(shape) / max(len(a), 1)
        squares = [weight * _norm(abs(values) * statistics.unit) ** 2 for values in (a - e, a, e)]

        def moved(location: ErrorLocation | None) -> ErrorLocation | None:
            return location and location._replace(at=tuple(map(operator.sub, location.at, origin)))

        found = replace(statistics, shape=shape, count=math.prod(shape), mismatch_indices=None)
        found.error_squares, found.actual_squares, found.expected_squares = squares
        found.worst, found.nonfinite = moved(statistics.worst), moved(statistics.nonfinite)
        pair = self.pair.rearranged(lambda view: view.crop(box))
        inner = Evidence(
            pair, self.elementwise, found, Region.whole(shape), self.names, self.criterion
        )
        inner.read_budget, inner.cropped = self.read_budget, True
        return inner

    def loosened(self, rtol: float, atol: float) -> Criterion:
        """The criterion with room for more rounding."""
        c = self.criterion
        base_rtol, base_atol = tolerances(c, self.rounding)
        return c._replace(
            rtol=base_rtol + rtol,
            atol=base_atol + atol,
            bitwise=False,
            max_ulp=None,
            # The average rounding error is under half of the largest.
            max_rel_l2=c.max_rel_l2 and c.max_rel_l2 + rtol / 2,
        )

    def none_among(self, flags: View, criterion: Criterion | None = None) -> bool | None:
        """Whether no mismatch lies where ``flags`` are true, given that none in the sample does."""
        if self.sample.complete:
            return True
        if self.pair.mask is not None:
            flags = Combined(flags, self.pair.mask, np.logical_and)
        pair, box = self.pair._replace(mask=flags), self.region.box
        return self.passes(
            [(pair.rearranged(lambda view: view.crop(box)), criterion or self.elementwise)]
        )

    def passes(self, checks: Iterable[Check]) -> bool | None:
        """Whether every check passes, or ``None`` if the read budget does not cover them."""
        on_gpu = self.stored.gpu or self.expected.gpu
        for pair, criterion in checks:
            fetched = on_gpu and any(
                view.device != "cpu" and not view.gpu for view in (pair.actual, pair.expected)
            )
            cost = pair.actual.size * (8 if fetched else 1)
            if pair.actual.sparse and pair.expected.sparse and not (pair.mask or criterion.bias):
                cost = 0  # Only the stored values are read, as the comparison read them.
            if cost > self.read_budget:
                return None
            self.read_budget -= cost
            if not scan.passes(pair, criterion):
                return False
        return True

    def test(
        self,
        cause: Cause,
        left: np.ndarray,
        parts: Iterable[Pair | Check],
        criterion: Criterion | None = None,
        fitted: int = 0,
        needed: float = EVIDENCE_BITS,
    ) -> Cause | None:
        """``cause`` as verified or as a hint, or ``None`` if it does not help.

        ``left`` is each sampled value's error once the fault is undone. If they all match under
        ``criterion``, ``parts`` have to as well. ``fitted`` counts the numbers that were chosen
        to suit the sample, and ``needed`` is the evidence that rules out chance.
        """
        sample, criterion = self.sample, criterion or self.criterion
        top = largest(finite(sample.error)) or largest(sample.magnitude) or 1.0
        before, after = (_norm(np.minimum(x / top, 4)) for x in (sample.error, left))
        if not 2 * after <= before or not before:
            return None
        exact = not np.count_nonzero(left)
        bits = self._bits_explained(left, fitted)
        relative = _norm(finite(left) / top) / (_norm(sample.magnitude / top) or 1.0)
        cause = replace(cause, error_left=float(f"{relative:.3g}"))
        limits = sample.limits(criterion)
        if sample.extra_atol is not None and self.actual.quantization:
            # A value that moved brings the quantization error of its old place.
            limits = limits + 2 * largest(sample.extra_atol) * max(abs(criterion.gain), 1)
        missed = int(np.count_nonzero(left > limits))
        if missed > (2 * criterion.outliers * sample.size + 3 if criterion.outliers else 0):
            lost = np.count_nonzero(left == np.inf) / sample.size
            if (
                bits < max(needed, EVIDENCE_BITS)
                or 3 * after > before
                or max(relative, lost) > 0.35
            ):
                return None
            rest = f"{missed:,} of {sample.size:,}{'' if sample.whole else ' sampled'} values"
            return hint(cause, f"undone, {rest} still miss (relative L2 {number(relative)})")
        if bits < needed:
            return hint(cause, "so few values could fit by chance") if bits > 3 else None
        if fitted and (4 * after > before or self._may_be_drift(fitted)):
            return None
        if fitted and relative > 0.9:
            return hint(cause, "rounding left too little of the values to confirm it")

        checks = [(part, criterion) if isinstance(part, Pair) else part for part in parts]
        if exact and criterion is self.criterion and not criterion.bitwise:
            strict = Criterion(equal_nan=criterion.equal_nan)
            exact = bool(self.passes((pair, strict) for pair, _ in checks))
            passed = exact or self.passes(checks)
        else:
            exact, passed = exact and sample.whole, self.passes(checks)
        return concluded(cause, passed, _outcome(cause, exact))

    def _may_be_drift(self, fitted: int) -> bool:
        """Whether only a few values miss, and barely.

        The rounding errors of a long sum look like that, and all have one sign, as a factor's do.
        """
        sample, statistics = self.sample, self.statistics
        if self.cropped:  # Its mismatches chose the box, so they are bound to look alike.
            enough = 2048
        else:
            enough = (
                0 if fitted == 1 else 16 if 3 * statistics.mismatched > statistics.count else 256
            )
        if not self.rounding or statistics.mismatched >= enough * fitted:
            return False
        allowed = np.maximum(sample.limit, 2 * self.rounding * sample.magnitude)
        return bool(2 * np.count_nonzero(sample.error > 4 * allowed) < np.count_nonzero(sample.bad))

    def _bits_explained(self, left: np.ndarray, fitted: int) -> float:
        """How many bits of the errors a guess accounts for, less those that it was fitted to."""
        sample = self.sample
        grids = [view.dtype.grid for view in (self.actual, self.expected) if view.dtype.grid]
        floor = sample.magnitude * max(grids).rounding + max(grids).step if grids else 0.25
        ratio = np.maximum(sample.error, floor) / np.maximum(left, floor)
        bits = np.minimum(np.maximum(np.log2(ratio[ratio == ratio]), -4), 24)
        kept = max(len(bits) - fitted, 0)
        if 0 < kept < len(bits):
            bits.partition(kept)
        return float(bits[:kept].sum())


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


def _read_budget(*views: View) -> int:
    """How many values may be read to confirm guesses. A sparse tensor's size does not count."""
    return _SPARE + (0 if any(view.sparse for view in views) else _PASSES * views[-1].size)


def _norm(values: np.ndarray) -> float:
    return math.sqrt(sum_of_squares(values))


def guess(kind: str, text: str, fix: str | None = None, /, **parameters: object) -> Cause:
    """A cause that has not been tested yet."""
    return Cause(kind, False, text, parameters, None, fix)


def hint(cause: Cause, caveat: str) -> Cause:
    """``cause`` as a hint, with the reason why it is not verified."""
    return replace(cause, text=f"{cause.text}; {caveat}")


def concluded(cause: Cause, passed: bool | None, outcome: str = "") -> Cause:
    """``cause``, which holds on the sample, as verified or as a hint.

    ``passed`` is the result on the whole tensor, or ``None`` if that was not checked.
    """
    if passed:
        return replace(cause, verified=True, text=cause.text + outcome)
    if passed is None:
        return hint(cause, "true of a sample, but the whole was not checked")
    return hint(cause, "true of a sample, but not of every value")


def _outcome(cause: Cause, exact: bool) -> str:
    """The end of a verified cause's text, which says how well it fits."""
    if cause.kind in ("rounded", "saturated"):
        return "; that accounts for every mismatch"
    left = f" (relative L2 {number(cause.error_left, 2)})" if cause.error_left else ""
    return f"; {cause.fix or 'undone, it'} matches{' exactly' if exact else left}"
