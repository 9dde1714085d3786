"""Turns a failure against an `Allowance` into limits on each value, which say where it lies."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.margin import Margin
from tensormatch.core.view import Points, View
from tensormatch.engine.slices import groups
from tensormatch.engine.slices.allowance import L2_FACTOR, Allowance, Groups
from tensormatch.engine.slices.sums import COUNT, slice_bits
from tensormatch.engine.statistics import Statistics

_ROOM = 3.0
"""The limits are up to this many times the allowed RMS error, which rounding all but never is."""
_EVEN = 3.0
"""Slices whose allowances lie within this factor of the middle one share one limit."""


class ValueLimits(NamedTuple):
    rtol: float
    atol: float
    extra_atol: View | None = None


@np.errstate(all="ignore")
def value_limits(allowance: Allowance, found: Statistics, margin: Margin) -> ValueLimits:
    """Limits that some values of the failing slice miss, and few values elsewhere."""
    rounding = allowance.noise.rounding
    if margin.test == "bias":
        return ValueLimits(rounding, allowance.noise.floor)
    if margin.test == "value" or margin.passed:
        return ValueLimits(allowance.slicing.cutoffs.rounding, allowance.value_limit(found.peak))

    # Each of the two limits allows under half of the error, so not every value can be within both.
    room = min(0.499 * margin.ratio, _ROOM)
    allowed = []
    for axis, errors in enumerate(allowance.errors):
        of = allowance.groups(found, axis)
        allowed.append(groups.spread(_each(of) * room / allowance.unit, of.starts, errors.shape[1]))
    whole = float(_each(allowance.whole(found))[0]) * room / allowance.unit
    rtol, weights = max(room * L2_FACTOR, 1) * rounding, allowance.slicing.weights
    if margin.axis is not None and margin.start is not None:
        whole = float(
            allowed[margin.axis][margin.start >> slice_bits(allowance.shape[margin.axis])]
        )
    if weights is None and all(_is_even(axis, whole) for axis in allowed):
        return ValueLimits(rtol, whole if whole < math.inf else 0.0)
    if margin.test == "whole":
        allowed[0] = np.minimum(allowed[0], whole)
    return ValueLimits(rtol, 0.0, AllowedErrors(allowance.shape, allowed, weights))


def _each(of: Groups) -> np.ndarray:
    """The RMS error that each group allows. One without values sets no limit."""
    return np.where(of.sums[COUNT] > 0, of.limits / np.sqrt(of.sums[COUNT]), np.inf)


def _is_even(allowed: np.ndarray, middle: float) -> bool:
    return len(allowed) == 1 or bool(allowed.max() <= _EVEN * middle <= _EVEN**2 * allowed.min())


class AllowedErrors(View):
    """For each value, the least error that the slices through it allow, without their weights."""

    def __init__(
        self, shape: Shape, allowed: list[np.ndarray], weights: tuple[np.ndarray, ...] | None
    ) -> None:
        super().__init__(DTYPES["float64"], shape)
        self.allowed = allowed
        self.gains = weights and [axis**-0.5 for axis in weights]

    def block(self, box: Box) -> np.ndarray:
        return self.take(np.ix_(*(np.arange(part.start, part.stop) for part in box)))

    def take(self, points: Points) -> np.ndarray:
        bins = [
            indices >> slice_bits(size) for indices, size in zip(points, self.shape, strict=True)
        ]
        least = reduce(np.minimum, map(np.take, self.allowed, bins))
        return reduce(np.multiply, map(np.take, self.gains or (), bins), least)
