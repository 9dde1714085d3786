"""Splits a tensor into tiers by the size of its values, so that large values hide no others.

The top tier is the whole tensor. If a few values dominate a tier, wherever they lie, the next one
holds only those far below its peak. That leaves out a mask's fill values, or a large diagonal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensormatch.engine.slices.sums import COUNT, FOURTHS, SQUARES, Cutoffs, Slicing
from tensormatch.engine.statistics import Statistics, unit_for

Scans = Callable[[Slicing, float], list[Statistics]]
"""Scans each yardstick against expected, with this slicing and unit. There is at least one."""

_POWERABLE = 2.0**160
"""Between this and its inverse, sums of fourth powers neither overflow nor underflow."""
_STEP, _GAP = 16, 256
"""A tier's ceiling is the peak above over the first. It stands apart beyond the second."""
_MOST = 6
"""The most tiers, each of which costs a scan of every operand."""
_LIGHT_TAILS, _HEAVY_TAILS = 3.5, 10
"""Bounds on the kurtosis, which is 3 for normal noise. Beyond the second, a few values dominate."""
_AT_THE_PEAK = 0.75
"""The share of the sum of squares that fill values hold, if they are all alike."""
_UNDER, _BEYOND = 0.75, 0.25
"""A sample shows hidden values by this share under the next ceiling, or this one beyond a gap."""
_BULK, _FEWEST = 1 / 3, 4
"""Cancellation leaves a smaller share of the values under a ceiling, or fewer of them."""
_NEARLY_ALL = 0.9
"""A tail that fades, as a sigmoid's does, leaves a smaller share of its values under a ceiling."""


class Tier(NamedTuple):
    """The expected values under one ceiling."""

    slicing: Slicing
    unit: float
    found: list[Statistics]
    """Each yardstick's scan of them."""
    apart: bool = True
    """Whether a wide gap lies under each tier above, as under the -1e9 of a mask."""
    is_tail: bool = False
    """Whether its values only trail off from those above, with no typical size of their own."""

    @property
    def peak(self) -> float:
        return self.found[0].peak

    @property
    def nonzeros(self) -> float:
        return float(totals(self.found[0])[COUNT])

    @property
    def rms(self) -> float:
        return math.sqrt(totals(self.found[0])[SQUARES] / max(self.nonzeros, 1)) / self.unit

    @property
    def kurtosis(self) -> float:
        squares, fourths = totals(self.found[0])[[SQUARES, FOURTHS]]
        return float(fourths / squares * self.nonzeros / squares)

    @property
    def is_even(self) -> bool:
        """Whether no values are far above most."""
        return self.kurtosis <= _HEAVY_TAILS and self.peak <= _STEP * self.rms


@np.errstate(all="ignore")
def tiers_of(scans: Scans, sample: np.ndarray, floor: float) -> list[Tier]:
    """The tiers from the top down, to the first that lies within the error ``floor`` of zero.

    ``sample`` has the sizes of a few of the values.
    """
    tiers = [_scanned(scans, Slicing(), 1.0, floor)]
    while len(tiers) < _MOST and (above := tiers[-1]).peak > floor:
        if not _may_hide_values(above, sample):
            break
        under = Slicing(cutoffs=Cutoffs(above.peak / _STEP, math.inf))
        tier = _scanned(scans, under, above.unit, floor)
        has_gap = tier.peak < above.peak / _GAP
        if not tier.peak or not (has_gap or tier.nonzeros >= max(_BULK * above.nonzeros, _FEWEST)):
            break
        most = _HEAVY_TAILS if tier.nonzeros >= _NEARLY_ALL * above.nonzeros else _LIGHT_TAILS
        is_tail = not has_gap and tier.kurtosis > most
        tiers.append(tier._replace(apart=has_gap and above.apart, is_tail=is_tail))
    return tiers


def totals(found: Statistics) -> np.ndarray:
    """The sums of all the slices together."""
    assert found.slices is not None
    return found.slices[0].sum(1)


def _scanned(scans: Scans, slicing: Slicing, unit: float, floor: float) -> Tier:
    """A tier, in a unit in which neither its values nor the errors that it allows overflow."""
    found = scans(slicing, unit)
    top = max(found[0].peak, floor, *(each.max_excess for each in found))
    fitting = unit_for(top) if top and not 1 / _POWERABLE < top < _POWERABLE else 1.0
    return Tier(slicing, fitting, found if fitting == unit else scans(slicing, fitting))


def _may_hide_values(tier: Tier, sample: np.ndarray) -> bool:
    """Whether the large values are few, or so many and so large that they may be fill values."""
    if not tier.is_even:
        return True
    sizes = sample[(sample > 0) & (sample <= tier.peak)]
    if len(sizes):  # Fill values need not be alike: a causal and a padding mask add up.
        under, beyond = (np.mean(sizes < tier.peak / factor) for factor in (_STEP, _GAP))
        return bool(under >= _UNDER or beyond >= _BEYOND or beyond == under)
    squares, fourths = totals(tier.found[0])[[SQUARES, FOURTHS]]
    return bool(fourths > _AT_THE_PEAK * (tier.peak * tier.unit) ** 2 * squares)
