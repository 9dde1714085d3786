"""Makes `Allowance`s from yardsticks: results that are right but for their rounding.

A few large values would set the noise of every slice that they cross, and hide faults there. So
each of a tensor's `tiers` gets its own allowance, and the yardsticks are scanned again with loud
slices, such as an outlier channel, weighted down.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.engine.slices import groups
from tensormatch.engine.slices.allowance import Allowance, Noise
from tensormatch.engine.slices.sums import CHANNELS, COUNT, ERRORS, GROWTH, SQUARES
from tensormatch.engine.slices.tiers import Scans, Tier, tiers_of, totals
from tensormatch.engine.statistics import Statistics

_LOUD = 4.0, 16.0, 16.0
"""A slice is loud at this many times the median noise. Quieting some may bring others to light."""
_QUIETED, _FAINTEST = 2.0, 1e-60
"""A loud slice is weighted down to this many times the median noise, by at most this factor."""
_SPIKE = 6
"""The most roundings by which the yardsticks' worst value loosens other slices."""
_LEAST = 8
"""The fewest values whose noise sets a weight."""
_SPILL, _STRAY = 0.25, 2
"""Under a ceiling that cuts through the values, their noise does not end. So each may be off by the
first share of a rounding of the peak, and any one by the second of a rounding of the ceiling."""
_REACH = 4
"""For that, the ceiling counts as at most this many times the peak."""
_LOST = 0.01
"""One value may have canceled from the main tier's size. Outside a tail, that excuses at most this
share of its own tier's RMS."""


class Floors(NamedTuple):
    """The errors that each value may have, however exact the yardsticks are."""

    relative: float
    absolute: float
    typical: float
    """As a share of the tensor's RMS: what cancellation leaves in a value near zero."""


class Calibration(NamedTuple):
    """The limits on one tier."""

    allowances: list[Allowance]
    """If the first has weights, a second has none. They also quiet a fault that shares a loud row's
    batch and head, so a result must meet both."""
    found: list[Statistics]
    """Each yardstick's scan under the first allowance's slicing."""
    is_main: bool
    """Whether the tier is the tensor as one would see it: all of it, but for fill values."""
    is_tail: bool
    """As in `Tier`. A right baseline may lose such values altogether."""


@np.errstate(all="ignore")
def calibrate(
    shape: Shape, scans: Scans, sample: np.ndarray, floors: Floors, bias: bool
) -> list[Calibration]:
    """The limits on each tier of a tensor of this shape, from the top down.

    ``sample`` has the sizes of a few of its values, and ``bias`` asks to refuse biased rounding.
    """
    calibrations, canceled, lost = [], 0.0, 0.0
    tiers = tiers_of(scans, sample, floors.absolute)
    for tier, below in zip(tiers, [*tiers[1:], None], strict=True):
        if not tier.is_tail:
            canceled = floors.typical * tier.rms
        if tier.apart and not (below and below.apart):
            calibrations.append(_main(shape, scans, tier, floors, bias))
            lost = canceled
            continue
        allowance = _allowance(shape, tier, floors)
        if not tier.apart:
            allowance = _with_spill(allowance, tier, canceled, lost)
        calibrations.append(Calibration([allowance], tier.found, False, tier.is_tail))
    return calibrations


def _main(shape: Shape, scans: Scans, tier: Tier, floors: Floors, bias: bool) -> Calibration:
    plain = _allowance(shape, tier, floors)
    for loud in _LOUD:
        if not (weights := _weights(tier.found, floors.relative, loud)):
            break
        if tier.slicing.weights:
            weights = tuple(map(np.multiply, weights, tier.slicing.weights))
        slicing = replace(tier.slicing, weights=weights)
        tier = tier._replace(slicing=slicing, found=scans(slicing, tier.unit))
    first, *others = [_allowance(shape, tier, floors), plain] if tier.slicing.weights else [plain]
    noise = first.noise._replace(
        concentration=plain.noise.concentration, bias=_bias(tier.found) if bias else None
    )
    return Calibration([replace(first, noise=noise), *others], tier.found, True, False)


def _with_spill(allowance: Allowance, tier: Tier, canceled: float, lost: float) -> Allowance:
    """The allowance with room for the noise of the values just above its tier."""
    noise, ceiling = allowance.noise, min(tier.slicing.cutoffs.ceiling, _REACH * tier.peak)
    floor = max(noise.floor, canceled, _SPILL * noise.rounding * tier.peak)
    lost = lost if tier.is_tail else min(lost, _LOST * tier.rms)
    stray = max(_STRAY * noise.rounding * ceiling, lost)
    return replace(allowance, noise=noise._replace(floor=floor, stray=stray))


def _allowance(shape: Shape, tier: Tier, floors: Floors) -> Allowance:
    found = tier.found
    largest = max(each.max_excess for each in found)
    norm = max(math.sqrt(totals(each)[ERRORS]) for each in found)
    squares = totals(found[0])[SQUARES]
    noise = Noise(
        rounding=floors.relative,
        floor=max(floors.absolute, floors.typical * tier.rms),
        largest=largest,
        spike=min(largest / (tier.peak or 1), _SPIKE * floors.relative),
        concentration=min(largest * tier.unit / norm, 1.0) if norm else 0.0,
        relative=norm / math.sqrt(squares) if squares else 0.0,
        bias=None,
    )
    errors = [np.array([sums[ERRORS] for sums in axis]) for axis in _by_axis(found)]
    return Allowance(shape, tier.slicing, tier.unit, errors, noise)


def _bias(found: list[Statistics]) -> float:
    """The largest mean signed relative error of any yardstick."""
    growth = max(abs(totals(each)[GROWTH]) for each in found)
    return float(growth / (totals(found[0])[SQUARES] or 1))


def without_errors(found: Statistics) -> Statistics:
    """A result's scan as that of an exact yardstick would be."""
    sizes = np.ones((CHANNELS, 1), bool)
    sizes[[ERRORS, GROWTH]] = False
    slices = [np.where(sizes, sums, 0.0) for sums in found.slices or ()]
    return replace(found, slices=slices, max_excess=0.0)


def _by_axis(found: list[Statistics]) -> list[tuple[np.ndarray, ...]]:
    """For each axis, the sums of each yardstick."""
    return list(zip(*(each.slices or () for each in found), strict=True))


def _weights(
    found: list[Statistics], rounding: float, loud: float
) -> tuple[np.ndarray, ...] | None:
    """The weights that bring loud slices down to the others, or ``None`` if none is loud."""
    weights = []
    for sums in _by_axis(found):
        counts = sums[0][COUNT]
        starts = groups.starts(counts, _LEAST)
        squares = np.array([sums[0][SQUARES] * rounding**2, *(each[ERRORS] for each in sums)])
        noise = groups.joined(squares, starts).max(0) / np.maximum(groups.joined(counts, starts), 1)
        heard = np.sort(noise[noise > 0])
        median = heard[(len(heard) - 1) // 2] if len(heard) else 0.0
        quieted = np.where(noise > loud**2 * median, _QUIETED**2 * median / noise, 1.0)
        weights.append(groups.spread(np.maximum(quieted, _FAINTEST), starts, len(counts)))
    return tuple(weights) if any(axis.min() < 1 for axis in weights) else None
