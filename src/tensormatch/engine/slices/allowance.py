"""`Allowance`: how much error rounding explains in each slice, and a result's margin against it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.margin import Margin, Test
from tensormatch.engine.slices import groups
from tensormatch.engine.slices.sums import (
    COUNT,
    ERRORS,
    FOURTHS,
    GROWTH,
    SQUARES,
    Slicing,
    slice_bits,
)
from tensormatch.engine.statistics import Statistics

L2_FACTOR, VALUE_FACTOR = 2.0, 3.0
"""How many times the noise an error may be, over many values: in L2, and at the worst value."""
_CHANCE = 8.0
"""Over ``n`` values, the first grows by this over ``sqrt(n)``, since the noise may be lucky."""
_LEAST, _MANY_SLICES = 16, 1024
"""The fewest values in a slice. Twice as many on a long axis, which gives chance more tries."""
_BIAS, _SIGNIFICANCE, _BIAS_SLICES = 1 / 8, 8.0, 8
"""The mean signed error that is allowed, in roundings, unless its t statistic is below this."""


class Noise(NamedTuple):
    """What rounding explains for one tensor, apart from the yardsticks' errors in each slice."""

    rounding: float
    """The relative error that each value may have."""
    floor: float
    """The absolute error that each value may have."""
    largest: float
    """The yardsticks' largest error."""
    spike: float
    """That error relative to the peak, within a bound. Chance may put such a one in any slice."""
    concentration: float
    """Their largest error over their L2 error: 1 if one value has it all."""
    relative: float
    """Their relative L2 error."""
    bias: float | None
    """Their mean signed relative error, or ``None`` if biased rounding is accepted."""
    stray: float = 0.0
    """The error of a value that is in this tier only because larger ones canceled."""


class Groups(NamedTuple):
    """The slices of one axis as they are judged, with thin neighbors joined."""

    starts: np.ndarray
    sums: np.ndarray
    counts: np.ndarray
    """How many values each holds, times its own weight."""
    limits: np.ndarray
    """The L2 error that each may have, weighted and scaled as its sums are."""

    @property
    def ratios(self) -> np.ndarray:
        return _ratios(np.sqrt(self.sums[ERRORS]), self.limits)


@dataclass(frozen=True, eq=False)
class Allowance:
    """Limits on the error of each slice of each axis, of the whole, and of each value.

    A slice's noise is the largest of these L2 norms there: the error of each yardstick, one
    rounding of each expected value, a spike on its largest values, a floor, and one stray.
    Its error may be a few times its noise.
    """

    shape: Shape
    slicing: Slicing
    unit: float
    """The power of two by which values are multiplied before they are squared."""
    errors: list[np.ndarray]
    """For each axis, the squared errors of each yardstick in each bin."""
    noise: Noise

    @np.errstate(all="ignore")
    def margin(self, found: Statistics) -> Margin:
        """The deciding test for a result whose scan used `slicing` and `unit`."""
        if found.nonfinite_mismatched:
            return self._margin(math.inf, "nonfinite")
        whole = self._margin(self.whole(found).ratios[0], "whole")
        axes = [self.groups(found, axis) for axis in range(len(self.errors))]
        slices = [self._worst_slice(axis, of) for axis, of in enumerate(axes) if len(of.starts) > 1]
        worst = max([whole, *slices], key=lambda margin: margin.ratio)
        everywhere = worst.axis is None or (worst.start, worst.stop) == (0, self.shape[worst.axis])
        if not whole.passed and (everywhere or whole.ratio >= worst.ratio / 2):
            return whole
        if not worst.passed:
            return worst
        value = self._margin(_ratios(found.max_excess, self.value_limit(found.peak)), "value")
        bias = self._margin(self._bias_ratio(found, axes), "bias")
        return max(worst, value, bias, key=lambda margin: margin.ratio)

    def value_limit(self, peak: float) -> float:
        """The largest error of any one value, if ``peak`` is the largest expected one."""
        noise = self.noise
        factor = VALUE_FACTOR * (1 + 2 * noise.concentration)  # One value may have been lucky.
        return factor * max(noise.largest, noise.rounding * peak, noise.floor, noise.stray)

    def sparing_outliers(self, peak: float) -> "Allowance":
        """This allowance for only the values within `value_limit`."""
        cutoffs = self.slicing.cutoffs._replace(outlier=self.value_limit(peak))
        return replace(self, slicing=replace(self.slicing, cutoffs=cutoffs))

    @property
    def with_strays(self) -> Slicing:
        """Its slicing, but with the values above the tier whose rounding does not explain them."""
        cutoffs = self.slicing.cutoffs
        if cutoffs.ceiling == math.inf:
            return self.slicing
        rounding = L2_FACTOR * self.noise.rounding
        return replace(self.slicing, cutoffs=cutoffs._replace(rounding=rounding))

    @np.errstate(all="ignore")
    def excusing(self, found: Statistics, with_strays: Statistics) -> "Allowance":
        """This allowance for a result that shows cancellation above the tier, given its two scans.

        A sum that cancels keeps the error of its terms. For each that falls into the tier, many
        more stay above it, where that error has passed. A fault among the small values leaves none.
        """
        assert found.slices is not None and with_strays.slices is not None
        strays = np.concatenate(with_strays.slices, 1) - np.concatenate(found.slices, 1)
        squares = np.where(strays[COUNT] > 0, np.fmax(strays[ERRORS], 0), 0.0)
        stray = math.sqrt((squares / np.maximum(strays[COUNT], 1)).max()) / self.unit
        ends = np.cumsum([axis.shape[1] for axis in self.errors])
        by_axis = np.split(squares, ends[:-1])
        errors = [np.vstack(both) for both in zip(self.errors, by_axis, strict=True)]
        return replace(
            self, errors=errors, noise=self.noise._replace(stray=max(stray, self.noise.stray))
        )

    def whole(self, found: Statistics) -> Groups:
        """The whole tensor as one group."""
        assert found.slices is not None
        return self._limited(found.slices[0], self.errors[0], np.zeros(1, int), None)

    def groups(self, found: Statistics, axis: int) -> Groups:
        assert found.slices is not None
        sums, weights = found.slices[axis], self.slicing.weights
        least = _LEAST * (2 if sums.shape[1] > _MANY_SLICES else 1)
        starts = groups.starts(groups.effective_counts(sums), least)
        return self._limited(sums, self.errors[axis], starts, weights[axis] if weights else None)

    def _limited(
        self, sums: np.ndarray, errors: np.ndarray, starts: np.ndarray, weights: np.ndarray | None
    ) -> Groups:
        counted = groups.joined(sums[COUNT] * (1 if weights is None else weights), starts)
        sums = groups.joined(sums, starts)
        noise = np.maximum.reduce(
            [
                np.sqrt(groups.joined(errors, starts).max(0, initial=0)),
                np.sqrt(sums[SQUARES]) * self.noise.rounding,
                sums[FOURTHS] ** 0.25 * self.noise.spike,
                np.sqrt(counted) * (self.noise.floor * self.unit),
                np.full(len(starts), self.noise.stray * self.unit),
            ]
        )
        chance = _CHANCE / np.sqrt(np.maximum(groups.effective_counts(sums), 1))
        return Groups(starts, sums, counted, (L2_FACTOR + chance) * noise)

    def _worst_slice(self, axis: int, of: Groups) -> Margin:
        """The margin of an axis's worst slice, whose range takes in neighbors that fail too."""
        ratios = of.ratios
        worst = int(ratios.round(4).argmax())
        first, stop = worst, worst + 1
        if ratios[worst] > 1:
            passing = np.flatnonzero(ratios <= 1)
            first = passing[passing < worst].max(initial=-1) + 1
            stop = passing[passing > worst].min(initial=len(ratios))
        size = self.shape[axis]
        edges = np.append(of.starts << slice_bits(size), size)
        margin = self._margin(ratios[worst], "slice")
        return margin._replace(axis=axis, start=int(edges[first]), stop=int(edges[stop]))

    def _bias_ratio(self, found: Statistics, axes: list[Groups]) -> float:
        """The mean signed relative error over its limit, or 0 if chance may have made it.

        The values of a row share the rounding of its sum, so the bias must hold along every axis.
        """
        total = self.whole(found).sums[:, 0]
        axes = [of for of in axes if len(of.starts) >= _BIAS_SLICES]
        if self.noise.bias is None or len(axes) < 2 or not total[SQUARES]:
            return 0.0
        bias = total[GROWTH] / total[SQUARES]
        scatter = max(np.linalg.norm(of.sums[GROWTH] - bias * of.sums[SQUARES]) for of in axes)
        if abs(total[GROWTH]) <= _SIGNIFICANCE * scatter:
            return 0.0
        underflow = self.noise.floor * self.unit * math.sqrt(total[COUNT] / total[SQUARES])
        limit = max(_BIAS * self.noise.rounding, underflow) + L2_FACTOR * abs(self.noise.bias)
        return float(_ratios(abs(bias), limit))

    def _margin(self, ratio: float | np.ndarray, test: Test) -> Margin:
        # The last digits depend on the order in which the sums were added up.
        return Margin(float(f"{ratio:.4g}"), test, noise=float(f"{self.noise.relative:.4g}"))


def _ratios(errors: np.ndarray | float, limits: np.ndarray | float) -> np.ndarray:
    """Errors over limits: zero without an error, and infinite if the error has overflowed."""
    return np.where(
        errors == 0, 0.0, np.where(errors < math.inf, np.divide(errors, limits), np.inf)
    )
