"""Puts a guess to the test: on the sample first, and then on the whole tensor."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from tensormatch.core.boxes import corner, extent
from tensormatch.core.derived import Combined
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView, Points, View
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import largest, sum_of_squares
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation, Statistics
from tensormatch.explain.causes.guesses import concluded, hint, outcome_of
from tensormatch.explain.sample import Sample, finite, rounding_of, tolerances
from tensormatch.explain.where.axes import Axis, axes_of
from tensormatch.explain.where.region import Region
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

Finder = Callable[["Evidence"], Iterator[Cause | None]]
"""Yields the outcome of each guess that it tests."""
Check = tuple[Pair, Criterion]

BITS = 20.0
"""The evidence that a verified cause needs: noise fits as well once in two to this power."""
FEW_BITS = 6.0
"""The same for a guess without free numbers, such as a flip, which noise can hardly imitate."""
_ANCHORS = 16
_PASSES = 3
"""Confirming may read each value this often, over all guesses."""
_SPARE = 1 << 23


class Evidence:
    """One failing pair, and all that is known of it. Its axes are at least one."""

    def __init__(
        self,
        pair: Pair,
        criterion: Criterion,
        tally: Statistics,
        region: Region,
        names: Names,
        verdict: Criterion | None = None,
    ) -> None:
        self.pair, self.tally, self.region, self.names = pair, tally, region, names
        self.actual, self.expected, self.shape = pair.actual, pair.expected, pair.shape
        self.each = criterion
        """What made each mismatch one."""
        self.criterion = verdict or criterion
        """What has to pass once a fault is undone."""
        self.stored = pair.actual
        """Actual in the shape that it came in."""
        self.cropped = False
        """Whether this is just the box around the mismatches of a larger pair."""
        self.triangular = False
        """Whether the mismatches keep to one side of the diagonal."""
        self.equivalents: list[Cause] = []
        """Other names for the cause that was verified."""
        self.size, self.rounding = pair.expected.size, rounding_of(pair)
        self.allowance = _allowance(pair.actual, pair.expected)
        """How many more values may be read to confirm guesses."""

    @cached_property
    def axes(self) -> list[Axis]:
        return axes_of(self.shape, self.names)

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.pair, self.each, self.tally, self.region)

    @cached_property
    def anchors(self) -> np.ndarray:
        """A few of the sample's points that are plainly wrong, from all over it."""
        sample = self.sample
        wrong = sample.bad.nonzero()[0]
        if len(wrong) > _ANCHORS:
            errors = sample.error[wrong]
            wrong = wrong[errors >= np.partition(errors, len(wrong) // 2)[len(wrong) // 2]]
        if len(wrong) > _ANCHORS:  # An even step could follow one column.
            wrong = wrong[(np.arange(_ANCHORS) * 0.618034 % 1 * len(wrong)).astype(int)]
        return wrong

    @cached_property
    def anchor_points(self) -> Points:
        return tuple([indices[self.anchors] for indices in self.sample.points])

    @cached_property
    def gross(self) -> bool:
        """Whether some errors are as large as those between unrelated values would be."""
        tally = self.tally
        if tally.nonfinite_mismatched or not tally.mismatched:
            return True
        # Errors of one size all over are most likely noise, so it takes larger ones to count.
        typical = tally.error_norm / math.sqrt(tally.mismatched)
        even = 2 * tally.mismatched > tally.count and tally.max_abs <= 8 * typical
        error = typical / 2 if even else min(tally.max_abs, 3 * typical)
        if 8 * error >= tally.expected_norm / math.sqrt(tally.count):
            return True
        values = finite(self.sample.expected[:256]).real  # They may lie far from zero.
        return 24 * error >= largest(abs(values - values[:1]))

    @cached_property
    def keeps_norm(self) -> bool:
        """Independent errors add their squares to the tensor's; moved values add nothing."""
        tally = self.tally
        change = abs(tally.actual_squares - tally.expected_squares)
        if 4 * change <= tally.error_squares:
            return True
        # Rounding changes the norm too, and by more than errors that are few or small do.
        blur = 8 * self.rounding * tally.expected_squares / math.sqrt(tally.count)
        rounded = self.rounding**2 * tally.expected_squares / tally.count
        return change <= blur and tally.error_squares >= 16 * rounded * tally.mismatched

    @property
    def may_have_moved(self) -> bool:
        """Moving values gives large errors or, if they are smooth, at least keeps their norm."""
        return (self.keeps_norm or self.gross) and len(self.anchors) > 0

    @property
    def scrambled(self) -> bool:
        """Whether values may have moved, all over."""
        return 16 * self.tally.mismatched >= self.tally.count and self.may_have_moved

    @property
    def fits_float64(self) -> bool:
        """Whether the sample's numbers are the values themselves, and not roundings of them."""
        grids = [view.dtype.grid for view in self.pair[:2]]
        if all(grids):
            return all(grid and grid.mantissa <= 52 for grid in grids)
        return self.tally.peak + self.tally.max_abs < 2.0**53

    def within_region(self) -> "Evidence":
        """A evidence of just the box around the mismatches, without scanning that again."""
        box, sample, tally = self.region.box, self.sample, self.tally
        origin, shape = corner(box), extent(box)
        inside = np.ones(sample.size, bool)
        for indices, part in zip(sample.points, box, strict=True):
            inside &= (part.start <= indices) & (indices < part.stop)
        a, e = finite(sample.actual[inside]), finite(sample.expected[inside])
        weight = math.prod(shape) / max(len(a), 1)
        squares = [weight * _norm(abs(values) * tally.unit) ** 2 for values in (a - e, a, e)]

        def moved(spot: ErrorLocation | None) -> ErrorLocation | None:
            return spot and spot._replace(at=tuple(map(operator.sub, spot.at, origin)))

        found = replace(tally, shape=shape, count=math.prod(shape), hits=None)
        found.error_squares, found.actual_squares, found.expected_squares = squares
        found.worst, found.nonfinite = moved(tally.worst), moved(tally.nonfinite)
        pair = self.pair.rearranged(lambda view: view.crop(box))
        inner = Evidence(pair, self.each, found, Region.whole(shape), self.names, self.criterion)
        inner.allowance, inner.cropped = self.allowance, True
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
            max_rel_l2=c.max_rel_l2 and c.max_rel_l2 + rtol / 2,  # Few values round by the most.
        )

    def none_among(self, flags: View, criterion: Criterion | None = None) -> bool | None:
        """Whether no mismatch lies where ``flags`` are true, given that none in the sample does."""
        if self.sample.complete:
            return True
        if self.pair.mask is not None:
            flags = Combined(flags, self.pair.mask, np.logical_and)
        pair, box = self.pair._replace(mask=flags), self.region.box
        return self.passes([(pair.rearranged(lambda view: view.crop(box)), criterion or self.each)])

    def passes(self, checks: Iterable[Check]) -> bool | None:
        """Whether every check passes, or ``None`` if it is too much work to tell."""
        on_gpu = self.stored.gpu or self.expected.gpu
        for pair, criterion in checks:
            fetched = on_gpu and any(view.device != "cpu" and not view.gpu for view in pair[:2])
            cost = pair.actual.size * (8 if fetched else 1)
            if pair.actual.sparse and pair.expected.sparse and not (pair.mask or criterion.bias):
                cost = 0  # Only the stored values are read, as the comparison read them.
            if cost > self.allowance:
                return None
            self.allowance -= cost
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
        needed: float = BITS,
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
        bits = self._evidence(left, fitted)
        relative = _norm(finite(left) / top) / (_norm(sample.magnitude / top) or 1.0)
        cause = replace(cause, error_left=float(f"{relative:.3g}"))
        limits = sample.limits(criterion)
        if (
            sample.extra_atol is not None and self.actual.quantization
        ):  # Another value's extra_atol may apply.
            limits = limits + 2 * largest(sample.extra_atol) * max(abs(criterion.gain), 1)
        missed = int(np.count_nonzero(left > limits))
        if missed > (2 * criterion.outliers * sample.size + 3 if criterion.outliers else 0):
            lost = np.count_nonzero(left == np.inf) / sample.size
            if bits < max(needed, BITS) or 3 * after > before or max(relative, lost) > 0.35:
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
        return concluded(cause, passed, outcome_of(cause, exact))

    def _may_be_drift(self, fitted: int) -> bool:
        """Whether a few values barely miss, as those of a long sum do, which all err one way."""
        sample, tally = self.sample, self.tally
        if self.cropped:  # Its mismatches chose the box, so they are bound to look alike.
            enough = 2048
        else:
            enough = 0 if fitted == 1 else 16 if 3 * tally.mismatched > tally.count else 256
        if not self.rounding or tally.mismatched >= enough * fitted:
            return False
        allowed = np.maximum(sample.limit, 2 * self.rounding * sample.magnitude)
        return bool(2 * np.count_nonzero(sample.error > 4 * allowed) < np.count_nonzero(sample.bad))

    def _evidence(self, left: np.ndarray, fitted: int) -> float:
        """How many bits of the errors a guess accounts for, less those that it was fitted to."""
        sample = self.sample
        grids = [view.dtype.grid for view in self.pair[:2] if view.dtype.grid]
        floor = sample.magnitude * max(grids).rounding + max(grids).step if grids else 0.25
        ratio = np.maximum(sample.error, floor) / np.maximum(left, floor)
        bits = np.minimum(np.maximum(np.log2(ratio[ratio == ratio]), -4), 24)
        kept = max(len(bits) - fitted, 0)
        if 0 < kept < len(bits):
            bits.partition(kept)
        return float(bits[:kept].sum())


def without_pair(actual: View, expected: View, criterion: Criterion) -> Evidence:
    """A evidence of tensors that were not scanned. Until it is rearranged, actual counts as NaN."""
    shape = expected.shape
    unknown = ArrayView(np.broadcast_to(np.float64("nan"), shape), DTYPES["float64"])
    pair = Pair(unknown, expected)
    each = criterion._replace(bitwise=False)
    evidence = Evidence(
        pair, each, Statistics(shape), Region.whole(shape), expected.names, criterion
    )
    evidence.stored = actual
    evidence.allowance = _allowance(actual, expected)
    return evidence


def _allowance(*views: View) -> int:
    """A sparse tensor's size says nothing of the work that its comparison took."""
    return _SPARE + (0 if any(view.sparse for view in views) else _PASSES * views[-1].size)


def _norm(values: np.ndarray) -> float:
    return math.sqrt(sum_of_squares(values))
