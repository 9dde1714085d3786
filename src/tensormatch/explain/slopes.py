"""How the errors that a fitted factor or offset leaves change with the value.

Over a narrow range of values, a factor or an offset fits any curve, and even a fill, to within a
rounding. Only the slope tells them apart, so there it has to be measured well.
"""

import math
from typing import NamedTuple

import numpy as np

from tensormatch.engine.cpu.reductions import sum_of_squares
from tensormatch.explain.claims import Line

_FLAT = 0.02
"""The steepest slope that is no evidence of a curve, however well it is measured."""
_NARROW = 0.25
"""A range is narrow if the values' standard deviation is under this share of their RMS."""
_NEAREST_CURVE = 0.1
"""Over a narrow range, the usual curves leave a slope of at least this."""


class Slope(NamedTuple):
    """The slope of the errors against the values, which is zero if the line is the fault."""

    size: float
    uncertainty: float
    """How much of `size` noise and rounding could explain."""
    spread: float
    """The standard deviation of the values, as a share of their RMS."""

    @classmethod
    def of(
        cls, values: np.ndarray, errors: np.ndarray, blur: np.ndarray, slices: np.ndarray | None
    ) -> "Slope":
        """The slope within ``slices``. Rounding moved each value by at most its ``blur``."""
        if slices is not None:  # A value that is alone in its slice says nothing.
            paired = np.bincount(slices)[slices] > 1
            values, errors, blur, slices = (x[paired] for x in (values, errors, blur, slices))
        centered = values - _means(values, slices)
        squares = sum_of_squares(centered)
        spread = math.sqrt(squares / (sum_of_squares(values) or 1.0))
        if spread < 2.0**-48:  # No more than the rounding of the means.
            return cls(0.0, math.inf, 0.0)
        by_chance = 4 * math.sqrt(sum_of_squares(centered * errors))
        # Expected's own rounding errors spread its values, and are missing from actual.
        by_rounding = sum_of_squares(blur) / 3
        size = abs(float(centered @ errors)) / squares
        return cls(size, (by_chance + by_rounding) / squares, spread)

    @property
    def width(self) -> float:
        """1 for a wide range of values, falling to 0 as a narrow one closes."""
        return min(self.spread / _NARROW, 1.0)

    def shows_a_curve(self) -> bool:
        return self.size > _FLAT + self.uncertainty

    def could_hide_a_curve(self, line: Line) -> bool:
        """Whether the range is narrow, and the slope too vague to confirm ``line`` there."""
        if self.width == 1:
            return False
        if line.factor and line.offset:
            return True  # Together they are the tangent of any curve.
        # A curve would hardly give a round number. That leaves a fill, whose slope is 1.
        return (
            self.uncertainty >= 1 if line.round else self.size + self.uncertainty > _NEAREST_CURVE
        )


def _means(values: np.ndarray, slices: np.ndarray | None) -> np.ndarray | float:
    if slices is None:
        return float(values.sum()) / max(len(values), 1)
    sums, counts = np.bincount(slices, values), np.bincount(slices)
    return np.asarray(sums[slices] / counts[slices])
