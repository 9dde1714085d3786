"""Splits a tensor into tiers by the size of its values, so that large values hide no others.

The top tier is the whole tensor. If large values dominate a tier, wherever they lie, the next one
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
_CROWDED, _CROWD = 1 / 4, 16
"""Cancellation spreads values evenly under a ceiling. They have another source if they crowd under
this share of it, and there are this many."""
_TELLING, _UNDER = 6, 0.75
"""A sample shows the spread by this many values under a ceiling. This share of them is too many."""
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
    tiers = [above := _scanned(scans, Slicing(), 1.0, floor)]
    for _ in range(_MOST - 1):
        ceiling, hides = above.peak / _STEP, _hides_values(above, sample)
        if above.peak <= floor or (hides is False and above.is_even):
            break
        tier = _scanned(scans, Slicing(cutoffs=Cutoffs(ceiling, math.inf)), above.unit, floor)
        if not tier.peak:
            break
        has_gap = tier.peak < above.peak / _GAP
        is_bulk = tier.nonzeros >= max(_BULK * above.nonzeros, _FEWEST)
        is_crowd = tier.nonzeros >= _CROWD and tier.rms <= _CROWDED * ceiling
        is_tail = not has_gap and (not is_bulk or _fades(tier, above))
        above = tier._replace(apart=has_gap and above.apart, is_tail=is_tail)
        if has_gap or is_bulk or is_crowd:
            tiers.append(above)
        elif not hides:  # Otherwise look further down, under the values that canceled.
            break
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


def _hides_values(tier: Tier, sample: np.ndarray) -> bool | None:
    """Whether cancellation cannot explain the tier's small values. ``None`` if too few are seen."""
    sizes, ceiling = sample[(sample > 0) & (sample <= tier.peak)], tier.peak / _STEP
    under = sizes[sizes < ceiling]
    if len(under) < _TELLING:
        return None
    return bool(len(under) >= _UNDER * len(sizes) or np.median(under) < _CROWDED * ceiling)


def _fades(tier: Tier, above: Tier) -> bool:
    if tier.nonzeros >= _NEARLY_ALL * above.nonzeros:
        return tier.kurtosis > _HEAVY_TAILS
    return tier.kurtosis > _LIGHT_TAILS or (above.is_tail and above.is_even)
