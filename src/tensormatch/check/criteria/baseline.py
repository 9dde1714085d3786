"""The ``baseline`` criterion: errors may be a few times what rounding explains, slice by slice.

`check_kernel` and `compare_models` use it too, and give it a `Rounding` in place of a baseline.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.sparse import SparseView
from tensormatch.check import attributes, masks
from tensormatch.check.criteria.tolerances import ANY_FINITE, SUMMED, one_rounding, sum_rounding
from tensormatch.check.options import Options
from tensormatch.check.outcome import Outcome
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import Combined, View
from tensormatch.engine import scan, sparse
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.slices import groups
from tensormatch.engine.slices.allowance import Allowance, Groups
from tensormatch.engine.slices.calibration import Calibration, Floors, calibrate, without_errors
from tensormatch.engine.slices.locating import value_limits
from tensormatch.engine.slices.sums import COUNT, ERRORS, GROWTH, SQUARES, Slicing, slice_bits
from tensormatch.engine.slices.tiers import totals
from tensormatch.engine.statistics import Statistics

_ILL_CONDITIONED = 2
"""A lone baseline gets this many times as much, since only nudged inputs show conditioning."""
_SAMPLE = 256
"""How many values are read to tell whether large ones hide the others."""
_TRUSTED = 0.05, 0.25
"""A baseline's relative L2 error may be `SUMMED` of its own roundings, within these bounds."""
_TRUSTED_FACTOR = 0.01
"""The noise of coarse inputs averages out, so it explains no larger factor on all the values."""
_TRUSTED_SLICE = 0.5
"""The relative L2 error that any one of its slices may have."""
_CANCELED_ROUNDINGS, _CANCELED_SHARE = 128, 0.01
"""A slice that cancels may be off by this many roundings of the whole tensor's RMS, and by this
share of it at least. The gradients of a saturated softmax need more than `SUMMED` roundings."""
_FEW = 16
"""Fewer values than this may all be near zero by cancellation, with a large relative error."""

ByPath = Any
"""A float or ``None``; in an option, also a mapping from paths to floats."""


class Rounding(NamedTuple):
    """What tells how much error rounding explains. A plain ``baseline=`` is the first field alone.

    As an option it may hold containers, which pair with actual by path. A `TensorComparison`
    takes one with the views and numbers of its own path.
    """

    baseline: Any = None
    """A right result in the working precision."""
    nudged: Sequence[Any] = ()
    """Further yardsticks, such as the exact results for inputs that are a few roundings away."""
    unit: ByPath = None
    """The relative error that each value may have. By default it is one rounding of the result's
    type, and at least 32 of float32 (of float64, if the result is that precise)."""
    typical: ByPath = None
    """The size of the values that may have canceled. By default it is the RMS of expected."""
    floor: ByPath = None
    """The absolute error that each value may have. It is at least half a subnormal step."""
    bias: bool = False
    """Whether to refuse biased rounding, such as truncation."""
    trusted: bool = False
    """Whether it is an error that the baseline is far worse than rounding explains."""

    def at(self, path: str, view_in: Callable[[Any], View | None]) -> "Rounding":
        """The part for one path, whose tensor ``view_in`` finds in a container."""
        unit, typical, floor = (
            value.get(path) if isinstance(value, Mapping) else value
            for value in (self.unit, self.typical, self.floor)
        )
        nudged = [view for view in map(view_in, self.nudged) if view is not None]
        baseline = view_in(self.baseline)
        return Rounding(baseline, nudged, unit, typical, floor, self.bias, self.trusted)


class Yardsticks:
    """Judges one pair against its `Rounding`. Each scan is made once, on first use."""

    def __init__(
        self, rounding: Rounding, pair: Pair, types: tuple[DType, DType], options: Options
    ) -> None:
        self.rounding, self.pair, self.types = rounding, pair, types
        self.baseline = rounding.baseline and _fitted(rounding.baseline, pair, options)
        self.views = [_fitted(view, pair, options) for view in rounding.nudged]
        self.views[:0] = [self.baseline] if self.baseline else []
        self._allowances: list[Allowance] = []
        self._scans: dict[tuple[Slicing, float], Statistics] = {}

    def judge(self, criterion: Criterion, scanner: scan.Scanner) -> Outcome:
        """Scan actual. Of ``criterion``, only the rules for NaN and for outliers apply.

        The outcome has the margin, and limits on each value that show where a failure lies.
        """
        self._allowances = self._allowances or self._calibrated(criterion, scanner)
        outcomes = []
        for allowance in self._allowances:
            outcome = self._judged_by(allowance, criterion, scanner)
            if not outcome.passed:
                return outcome
            outcomes.append(outcome)
        margins = (outcome.margin for outcome in outcomes)
        return outcomes[0]._replace(margin=max(margins, key=attrgetter("ratio")))

    def _judged_by(
        self, allowance: Allowance, criterion: Criterion, scanner: scan.Scanner
    ) -> Outcome:
        pair, unit = self.pair, allowance.unit
        found = self._scan_of_actual(criterion, allowance.slicing, unit, scanner)
        nonfinite = found.nonfinite_mismatched
        if nonfinite and pair.actual.dtype.grid:
            pair = self._without_overflows(pair)
            found = scan.slice_sums(pair, criterion, allowance.slicing, unit, scanner)
        margin, strays = allowance.margin(found), allowance.with_strays
        has_outliers = allowance.slicing.cutoffs.outlier < math.inf
        if not margin.passed and strays is not allowance.slicing and not has_outliers:
            sparing = allowance.sparing_outliers(found.peak).slicing
            above = scan.slice_sums(pair, criterion, strays, unit, scanner)
            allowance = allowance.excusing(found, above)
            margin = allowance.margin(found)
            if not margin.passed and criterion.outliers:
                rest = scan.slice_sums(pair, criterion, sparing, unit, scanner)
                if _are_outliers(found, rest, self.pair.mask, criterion):
                    found, margin = rest, allowance.margin(rest)
        allowance = replace(allowance, slicing=strays)  # A cause must fit the large values too.
        rtol, atol, extra_atol = value_limits(allowance, found, margin)
        criterion = criterion._replace(rtol=rtol, atol=min(atol, ANY_FINITE), allowance=allowance)
        pair, nans = pair._replace(extra_atol=extra_atol), found.nan_matched
        outcome = Outcome(margin.passed, criterion, None, found.peak, 0, nans, margin=margin)
        return outcome._replace(pair=pair, overflows=nonfinite - found.nonfinite_mismatched)

    def _scan_of_actual(
        self, criterion: Criterion, slicing: Slicing, unit: float, scanner: scan.Scanner
    ) -> Statistics:
        if (slicing, unit) not in self._scans:
            self._scans[slicing, unit] = scan.slice_sums(
                self.pair, criterion, slicing, unit, scanner
            )
        return self._scans[slicing, unit]

    def _calibrated(self, criterion: Criterion, scanner: scan.Scanner) -> list[Allowance]:
        pair, baseline = self.pair, self.baseline

        def scans(slicing: Slicing, unit: float) -> list[Statistics]:
            if not self.views:  # The sizes of expected come with the scan that judges actual.
                return [without_errors(self._scan_of_actual(criterion, slicing, unit, scanner))]
            pairs = [pair._replace(actual=view) for view in self.views]
            return [scan.slice_sums(each, Criterion(), slicing, unit, scanner) for each in pairs]

        actual, expected = self.types
        if baseline and self._is_finer(baseline):
            actual = baseline.dtype  # A coarser actual may not loosen what the baseline shows.
        floors = _floors(self.rounding, actual, expected)
        tiers = calibrate(pair.shape, scans, _sample(pair), floors, self.rounding.bias)
        if baseline and self.rounding.trusted:
            self._require_finite(baseline, tiers[0].found[0])
            for tier in tiers:
                if not tier.is_tail:
                    self._require_accurate(baseline, tier, tiers[0].found[0].peak, scanner)
        if criterion.outliers:  # The main tier's limit counts them, and spares the fill values.
            main, *lower = dropwhile(lambda tier: not tier.is_main, tiers)
            spared = [each.sparing_outliers(main.found[0].peak) for each in main.allowances]
            tiers = [main._replace(allowances=spared), *lower]
        return [allowance for tier in tiers for allowance in tier.allowances]

    def _require_accurate(
        self, baseline: View, tier: Calibration, peak: float, scanner: scan.Scanner
    ) -> None:
        """Refuse a baseline that is wrong in a tier, since it would excuse as much."""
        allowance, found, types = tier.allowances[0], tier.found[0], (baseline.dtype, self.types[1])
        # What cancels to zero, as off an identity's diagonal, has no size of its own: assume 1.
        floor = min(SUMMED * one_rounding(*types)[0], _CANCELED_SHARE)
        if peak:
            floor = sum_rounding(*types) * min(peak, 1) if found.peak < peak else 0.0
        flaw = _flaw(allowance, found, floor, types)
        if flaw and (strays := allowance.with_strays) is not allowance.slicing:
            pair = self.pair._replace(actual=baseline)
            above = scan.slice_sums(pair, Criterion(), strays, allowance.unit, scanner)
            flaw = _flaw(allowance.excusing(found, above), found, floor, types)
        if flaw:
            raise Error(
                f"the baseline cannot be trusted: {flaw}, so it would excuse a wrong result; "
                "check it, and that expected is the precise result"
            )

    def _is_finer(self, baseline: View) -> bool:
        """Whether the baseline is finer than actual, and yet not simply the expected result."""
        own, grid = baseline.dtype.grid, self.types[0].grid
        if not (own and grid and own.mantissa > grid.mantissa and self.rounding.trusted):
            return False
        return not scan.passes(self.pair._replace(actual=baseline), Criterion())

    def _require_finite(self, baseline: View, found: Statistics) -> None:
        if not found.nonfinite_mismatched:
            return
        mask = masks.both(self.pair.mask, _unless_both(baseline, self._overflows(baseline.dtype)))
        if not scan.passes(Pair(baseline, self.pair.expected, mask), Criterion(atol=ANY_FINITE)):
            raise Error(
                "the baseline cannot be trusted: its NaN or infinities differ from expected's"
            )

    def _without_overflows(self, pair: Pair) -> Pair:
        """The pair without the infinities that the baseline shares, or that rounding gives."""
        actual, baseline = pair.actual, self.baseline
        kept = _unless_both(actual, self._overflows(actual.dtype))
        if baseline and (actual.sharded or pair.expected.sharded or not baseline.sharded):
            shared = _unless_both(actual, _signs_beyond(baseline, math.inf))
            kept = Combined(kept, shared, np.logical_and)
        if actual.sparse and pair.expected.sparse:
            return sparse.zeroed(pair, kept)
        return pair._replace(mask=masks.both(pair.mask, kept))

    def _overflows(self, dtype: DType) -> View:
        """The signs of the expected values that one more rounding takes past a type's range."""
        largest = dtype.grid.max * (1 - dtype.grid.rounding) if dtype.grid else math.inf
        return _signs_beyond(self.pair.expected, largest)


def _are_outliers(
    found: Statistics, rest: Statistics, mask: View | None, criterion: Criterion
) -> bool:
    """Whether the values that a tier's scan has beyond ``rest`` may be outliers."""
    compared = sparse.count_true(mask) if mask else math.prod(found.shape)
    few = (totals(found) - totals(rest))[COUNT] / compared <= criterion.outliers
    return bool(few and found.max_excess <= criterion.outlier_atol)


def _fitted(yardstick: View, pair: Pair, options: Options) -> View:
    """A yardstick with expected's shape and order of axes."""
    expected = pair.expected
    if options.align:
        yardstick = attributes.aligned(yardstick, expected.names)
    if options.flatten and yardstick.size == expected.size and yardstick.shape != pair.shape:
        yardstick = yardstick.rearranged(lambda view: view.reshape(pair.shape))
    if yardstick.shape != pair.shape or attributes.clash(yardstick.names, expected.names):
        raise Error(
            f"the baseline's shape {yardstick.shape} and names {yardstick.names} do not fit "
            f"expected's, {pair.shape} and {expected.names}"
        )
    if yardstick.present or yardstick.dtype.kind == "other":
        raise Error("the baseline must hold plain numbers; for padding, use the mask option")
    return yardstick


@np.errstate(all="ignore")
def _sample(pair: Pair) -> np.ndarray:
    """The sizes of a few of the expected values that are compared, unless that takes a scan."""
    expected, mask = pair.expected, pair.mask
    if not pair.shape or any(view.sharded or view.sequential for view in (expected, mask) if view):
        return np.zeros(0)
    if isinstance(expected, SparseView):
        stored = expected.positions[sample_points(expected.positions.shape, _SAMPLE)]
        points = np.unravel_index(stored, pair.shape)
    else:
        points = sample_points(pair.shape, _SAMPLE)
    sizes = abs(expected.dtype.decode(expected.take(points))).astype(np.float64)
    return sizes[mask.take(points)] if mask else sizes


def _floors(rounding: Rounding, actual: DType, expected: DType) -> Floors:
    unit, typical, floor = rounding.unit, rounding.typical, rounding.floor
    relative, step = one_rounding(actual, expected)
    summed = sum_rounding(actual, expected) if actual.grid else 0.0
    if rounding.trusted:
        summed *= _ILL_CONDITIONED
    if unit is not None:
        summed = min(summed, unit)
    return Floors(
        relative=max(relative, summed) if unit is None else unit,
        absolute=max(step, floor or 0.0, summed * (typical or 0.0)),
        typical=summed if typical is None else 0.0,
    )


@np.errstate(all="ignore")
def _flaw(
    allowance: Allowance, found: Statistics, floor: float, types: tuple[DType, DType]
) -> str | None:
    """How a baseline is wrong as a whole or in a slice, if each value may be off by ``floor``."""
    rounding, step = one_rounding(*types)
    step = max(step if types[0].grid else 1.0, floor)  # Integers may be rounded or truncated.
    total = allowance.whole(found)
    if not total.counts[0]:
        return None

    axes = [allowance.groups(found, axis) for axis in range(len(allowance.shape))]
    typical = _typical_square(total, axes, rounding)

    def excess(of: Groups, share: float) -> np.ndarray:
        limit = np.sqrt(np.maximum(of.sums[SQUARES], of.counts * typical)) * share
        limit *= 1 + _FEW / np.maximum(groups.effective_counts(of.sums), 1)
        has_shrunk = of.sums[GROWTH] < -share / 2 * of.sums[SQUARES]  # Noise would not do that.
        each = np.where(has_shrunk, step, max(step, allowance.noise.stray)) * allowance.unit
        return np.sqrt(of.sums[ERRORS]) - limit - np.sqrt(of.counts) * each

    least, most = _TRUSTED
    if excess(total, max(min(SUMMED * rounding, most), least))[0] > 0:
        if not total.sums[SQUARES, 0]:
            return f"it is up to {found.max_excess:.2g} where expected is all zeros"
        ceiling = allowance.slicing.cutoffs.ceiling
        among = f" among the values under {ceiling:.2g}" if ceiling < math.inf else ""
        return (
            f"its relative L2 error{among} is {allowance.noise.relative:.2g}, "
            f"far more than {types[0]} rounding explains"
        )
    if factor := _common_factor(
        total, max(SUMMED * rounding, _TRUSTED_FACTOR), step * allowance.unit
    ):
        return f"it is {factor:.3g} x expected, which {types[0]} rounding does not explain"
    for axis, (size, of) in enumerate(zip(allowance.shape, axes, strict=True)):
        if len(wrong := np.flatnonzero(excess(of, _TRUSTED_SLICE) > 0)):
            index = int(of.starts[wrong[0]]) << slice_bits(size)
            return f"near index {index} of axis {axis}, its error is about as large as the values"
    return None


def _common_factor(total: Groups, share: float, step: float) -> float | None:
    """A factor that makes most of the error, beyond ``share`` and each value's ``step``."""
    errors, squares, growth = total.sums[[ERRORS, SQUARES, GROWTH], 0]
    count, slope = groups.effective_counts(total.sums)[0], growth / squares
    is_large = abs(slope) > share + step * np.sqrt(total.counts[0] / squares)
    return float(1 + slope) if count >= _FEW and is_large and slope * growth > errors / 2 else None


def _typical_square(total: Groups, axes: Sequence[Groups], rounding: float) -> float:
    """The mean square to assume for a slice that cancels to zero.

    It is that of an ordinary slice, so that one large row excuses no more than its rounding does.
    """
    mean = float(total.sums[SQUARES, 0] / total.counts[0])
    slices = [(of.sums[SQUARES] / of.counts)[of.counts > 0] for of in axes]
    ordinary = min((float(np.median(each)) for each in slices if each.size), default=mean)
    least = mean * (max(_CANCELED_ROUNDINGS * rounding, _CANCELED_SHARE) / _TRUSTED_SLICE) ** 2
    return min(mean, max(ordinary, least))


def _signs_beyond(view: View, size: float) -> View:
    """1 or -1 where a real value is at least this large, and 0 elsewhere."""
    return view.map(partial(_signs, view.dtype, size), DTYPES["int8"])


@np.errstate(invalid="ignore")
def _signs(dtype: DType, size: float, carried: np.ndarray) -> np.ndarray:
    if dtype.kind == "complex":
        return np.zeros(carried.shape, np.int8)
    values = dtype.decode(carried)
    return np.subtract(values >= np.float64(size), values <= -np.float64(size), dtype=np.int8)


def _unless_both(view: View, signs: View) -> View:
    """False where ``view`` is infinite with the sign that ``signs`` has."""
    products = Combined(_signs_beyond(view, math.inf), signs, np.multiply)
    return products.map(partial(np.not_equal, 1), DTYPES["bool"])
