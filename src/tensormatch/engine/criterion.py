"""What counts as a match for one pair of tensors, with every default already resolved."""

import math
from typing import NamedTuple, TypeVar

import numpy as np

from tensormatch.engine.slices.allowance import Allowance
from tensormatch.engine.statistics import Statistics

Number = TypeVar("Number", float, np.ndarray)

_SCALE_ROUNDING = 1 / 64
"""Blocks of like values all round their scales alike, and a scale may have only six bits."""


class ScaleError(NamedTuple):
    """The factor that best takes expected to actual, and the bounds that it lies outside."""

    factor: float
    low: float
    high: float

    def __str__(self) -> str:
        return (
            f"actual is about {self.factor:.4g} x expected, "
            f"where a correct quantization gives {self.low:.3f} to {self.high:.3f}"
        )


class Criterion(NamedTuple):
    """A value matches when it meets every limit here. The default is exact equality."""

    rtol: float = 0.0
    atol: float = 0.0
    equal_nan: bool = True
    bitwise: bool = False
    max_ulp: int | None = None

    # Limits on the tensor as a whole.
    max_rel_l2: float | None = None
    outliers: float = 0.0
    outlier_atol: float = 0.0
    max_scale_error: float = math.inf
    """See `Quantization`."""

    # The scan sees ``actual * gain + bias``: how a suspected factor or offset is undone.
    # The host masks values by zeroing both sides, so a bias must not be used with a mask.
    gain: float = 1.0
    bias: float = 0.0

    allowance: Allowance | None = None
    """Limits on each slice. For a pair of its shape, a `screen` judges by these alone, and the
    limits on each value only say where a failure lies. `accepts` knows nothing of them."""

    def per_value(self) -> "Criterion":
        """This criterion without its limits on sums, which only statistics can judge."""
        return Criterion(
            self.rtol,
            self.atol,
            self.equal_nan,
            self.bitwise,
            self.max_ulp,
            outliers=self.outliers,
            outlier_atol=self.outlier_atol,
            gain=self.gain,
            bias=self.bias,
        )

    @property
    def needs_statistics(self) -> bool:
        """Whether a pair can fail though each value matches. That holds for any new field."""
        return self != self.per_value()

    def accepts(self, statistics: Statistics) -> bool:
        """Whether a pair with these statistics matches."""
        if self.exceeds_rel_l2(statistics) or self.wrong_scale(statistics):
            return False
        if statistics.nonfinite_mismatched or statistics.worst is None:
            return not statistics.mismatched
        few = statistics.mismatched / statistics.count <= self.outliers
        return few and statistics.worst.error <= self.outlier_atol

    def exceeds_rel_l2(self, statistics: Statistics) -> bool:
        return self.max_rel_l2 is not None and statistics.rel_l2 > self.max_rel_l2

    def wrong_scale(self, statistics: Statistics) -> ScaleError | None:
        """The error of the tensor's overall scale, or ``None`` if quantization explains it.

        Rounding errors are uncorrelated with the original, which gives a factor of 1. Those of a
        least-squares fit are uncorrelated with its result, which gives the squared cosine.
        """
        cosine = statistics.cosine if self.max_scale_error < math.inf else None
        if cosine is None or cosine <= 0:  # Then the relative L2 error is 1 or more.
            return None
        factor = cosine * math.sqrt(statistics.actual_squares / statistics.expected_squares)
        # Errors average out over many values, but not over the few that may dominate the norm.
        chance = 2 * statistics.peak / statistics.expected_norm
        high = self.highest_scale(math.tan(math.acos(cosine)), chance)
        low = cosine**2 / high
        return None if low <= factor <= high else ScaleError(factor, low, high)

    def highest_scale(self, noise: Number, chance: Number) -> Number:
        """The largest factor that quantization explains, beside this relative error."""
        return 1 + _SCALE_ROUNDING + (self.max_scale_error + chance) * noise
