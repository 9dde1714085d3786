"""Makes an `Allowance` from yardsticks: results that are right but for their rounding.

A few large values would set the noise of every slice that they cross, and hide faults there. So
the yardsticks are scanned again when that happens: without the fill values of a mask, or with
loud slices, such as an outlier channel, weighted down.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.engine.slices import groups
from tensormatch.engine.slices.allowance import VALUE_FACTOR, Allowance, Noise
from tensormatch.engine.slices.sums import (
    CHANNELS,
    COUNT,
    ERRORS,
    FOURTHS,
    GROWTH,
    SQUARES,
    Cutoffs,
    Slicing,
)
from tensormatch.engine.statistics import Statistics, unit_for

Scans = Callable[[Slicing, float], list[Statistics]]
"""Scans each yardstick against expected, with this slicing and unit. There is at least one."""

_POWERABLE = 2.0**160
"""Between this and its inverse, sums of fourth powers neither overflow nor underflow."""
_FILLS, _GAP = 16, 256
"""Fill values lie within the first factor of the peak, and all others beyond the second."""
_AT_THE_PEAK = 0.75
"""The share of the sum of squares that fill values hold, if they are all alike."""
_LOUD = 4.0, 16.0, 16.0
"""A slice is loud at this many times the median noise. Quieting some may bring others to light."""
_QUIETED, _FAINTEST = 2.0, 1e-60
"""A loud slice is weighted down to this many times the median noise, by at most this factor."""
_SPIKE = 6
"""The most roundings by which the yardsticks' worst value loosens other slices."""
_LEAST = 8
"""The fewest values whose noise sets a weight."""


class Floors(NamedTuple):
    """The errors that each value may have, however exact the yardsticks are."""

    relative: float
    absolute: float
    typical: float
    """As a share of the tensor's RMS: what cancellation leaves in a value near zero."""


class Calibration(NamedTuple):
    allowance: Allowance
    unweighted: Allowance | None
    """If that has weights, one without. They also quiet a fault that shares a loud row's batch and
    head, so a result must meet both."""
    found: list[Statistics]
    """Each yardstick's scan under the allowance's slicing."""


@np.errstate(all="ignore")
def calibrate(
    shape: Shape, scans: Scans, sample: np.ndarray, floors: Floors, bias: bool
) -> Calibration:
    """The allowance for a tensor of this shape, of whose values ``sample`` has a few sizes.

    ``bias`` asks it to refuse biased rounding.
    """
    slicing, unit = Slicing(), 1.0
    found = scans(slicing, unit)
    if (scaled := _unit_of_scans(found)) != unit:
        found = scans(slicing, unit := scaled)
    if _may_have_fills(found[0], sample):
        without = Slicing(cutoffs=Cutoffs(found[0].peak / _FILLS, VALUE_FACTOR * floors.relative))
        rest = scans(without, unit)
        if 0 < rest[0].peak < found[0].peak / _GAP:
            slicing, found = without, rest
            if (scaled := _unit_of_scans(found)) != unit:
                found = scans(slicing, unit := scaled)
    plain = allowance = _allowance(shape, slicing, unit, found, floors)
    for loud in _LOUD:
        if not (weights := _weights(found, floors.relative, loud)):
            break
        if slicing.weights:
            weights = tuple(map(np.multiply, weights, slicing.weights))
        found = scans(slicing := replace(slicing, weights=weights), unit)
    if slicing.weights:
        allowance = _allowance(shape, slicing, unit, found, floors)
    noise = allowance.noise._replace(
        concentration=plain.noise.concentration, bias=_bias(found) if bias else None
    )
    return Calibration(replace(allowance, noise=noise), plain if slicing.weights else None, found)


def _allowance(
    shape: Shape, slicing: Slicing, unit: float, found: list[Statistics], floors: Floors
) -> Allowance:
    largest = max(each.max_excess for each in found)
    norm = max(math.sqrt(_totals(each)[ERRORS]) for each in found)
    squares, count = _totals(found[0])[[SQUARES, COUNT]]
    typical = math.sqrt(squares / max(count, 1)) / unit
    noise = Noise(
        rounding=floors.relative,
        floor=max(floors.absolute, floors.typical * typical),
        largest=largest,
        spike=min(largest / (found[0].peak or 1), _SPIKE * floors.relative),
        concentration=min(largest * unit / norm, 1.0) if norm else 0.0,
        relative=norm / math.sqrt(squares) if squares else 0.0,
        bias=None,
    )
    errors = [np.array([sums[ERRORS] for sums in axis]) for axis in _by_axis(found)]
    return Allowance(shape, slicing, unit, errors, noise)


def _bias(found: list[Statistics]) -> float:
    """The largest mean signed relative error of any yardstick."""
    growth = max(abs(_totals(each)[GROWTH]) for each in found)
    return float(growth / (_totals(found[0])[SQUARES] or 1))


def without_errors(found: Statistics) -> Statistics:
    """A result's scan as that of an exact yardstick would be."""
    sizes = np.ones((CHANNELS, 1), bool)
    sizes[[ERRORS, GROWTH]] = False
    slices = [np.where(sizes, sums, 0.0) for sums in found.slices or ()]
    return replace(found, slices=slices, max_excess=0.0)


def _by_axis(found: list[Statistics]) -> list[tuple[np.ndarray, ...]]:
    """For each axis, the sums of each yardstick."""
    return list(zip(*(each.slices or () for each in found), strict=True))


def _totals(found: Statistics) -> np.ndarray:
    assert found.slices is not None
    return found.slices[0].sum(1)


def _unit_of_scans(found: list[Statistics]) -> float:
    top = found[0].peak or max(each.max_excess for each in found)
    if not top or 1 / _POWERABLE < top < _POWERABLE:
        return 1.0
    return unit_for(top)


def _may_have_fills(found: Statistics, sample: np.ndarray) -> bool:
    """Whether the values that dominate stand apart from the rest, as the -1e9 of a mask do."""
    large = sample[(sample >= found.peak / _GAP) & (sample <= found.peak)]
    if len(large):  # They need not be alike: a causal and a padding mask add up.
        return bool(large.min() >= found.peak / _FILLS)
    totals, top = _totals(found), (found.peak * found.unit) ** 2
    if totals[SQUARES] < 1.5 * top and sum(size > 1 for size in found.shape) > 1:
        return False  # One value may be where a loud row meets a loud column: weights suit that.
    return bool(totals[FOURTHS] > _AT_THE_PEAK * top * totals[SQUARES])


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
