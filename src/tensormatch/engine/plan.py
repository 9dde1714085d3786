"""How to run the rules for two types and a criterion: worked out once, used by every loop."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.engine import rules
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.slices.sums import Slicing

_INTEGERS = ("bool", "int", "uint")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
# The screen rounds a few times. This margin is wider than that, and than any underflow.
MARGIN, UNDERFLOW32, _UNDERFLOW64 = 1 - 2.0**-20, 2.0**-120, 2.0**-1000


class Traits(NamedTuple):
    """What a loop is compiled for."""

    actual: DType
    expected: DType
    bitwise: bool
    ulps: bool
    extra_atol: DType | None = None
    """The type of `Limits.extra_atol`, if the loop is given any."""

    @property
    def kind(self) -> int:
        sides = self.actual, self.expected
        if any(side.kind == "complex" for side in sides):
            return rules.COMPLEX
        return rules.WIDE if self.integers and max(s.bits for s in sides) == 64 else rules.REAL

    @property
    def integers(self) -> bool:
        return self.actual.kind in _INTEGERS and self.expected.kind in _INTEGERS

    @property
    def compilable(self) -> bool:
        """Whether two floats hold each value exactly. Only the NumPy loop takes other types."""
        return self.kind == rules.WIDE or all(_fits(s, 53) for s in (self.actual, self.expected))

    @property
    def narrow(self) -> bool:
        """Whether float32 holds each value exactly, so that the screen can run in it."""
        return _fits(self.actual, 24) and _fits(self.expected, 24)

    @property
    def rough(self) -> bool:
        """Whether float32 can tell most mismatches too, so that statistics can be taken in it."""
        return self.narrow and self.kind == rules.REAL and not (self.bitwise or self.ulps)

    @property
    def coarser(self) -> DType | None:
        """The float side with the fewest digits."""
        digits = {side: side.grid.mantissa for side in (self.actual, self.expected) if side.grid}
        return min(digits, key=digits.__getitem__, default=None)

    def constants(self) -> dict[str, Any]:
        """The traits as `rules` names them."""
        coarser = self.coarser
        grid = (coarser or DTYPES["float64"]).grid
        assert grid is not None
        spare = max(52 - grid.mantissa, 0)
        rounded = rules.NEITHER
        if self.actual.grid and self.expected.grid and self.actual.grid != self.expected.grid:
            rounded = rules.ACTUAL if coarser is self.actual else rules.EXPECTED
        return {
            "KIND": self.kind,
            "OVERFLOWS": any(s.grid and s.grid.mantissa > 23 for s in (self.actual, self.expected)),
            "BITWISE": self.bitwise,
            "ULPS": self.ulps,
            "ROUNDED": rounded,
            # The coarser type's grid: how many of float64's fraction bits it lacks, the values
            # between two powers of two, the least normal value, and `rules.rounded`'s factor.
            "SPARE_BITS": spare,
            "BINADE": 2 ** (52 - spare),
            "TINY": 2.0 ** max(grid.min_exponent, -1022),
            "ROUNDER": 1.5 * 2.0**spare if spare else 0.0,
        }


def _fits(dtype: DType, digits: int) -> bool:
    if dtype.grid:
        return dtype.grid.mantissa < digits
    return dtype.kind != "other" and dtype.bits <= digits


class Limits(NamedTuple):
    """What a loop is given at run time."""

    screen_rtol: Any
    screen_atol: Any
    gain: float
    bias: float
    rtol: float
    atol: Any
    max_ulp: int
    equal_nan: bool
    unit: float
    extra_atol: Any = None
    """More ``atol`` for each value of a block: an array, or its address for a compiled loop."""

    def widened(self) -> "Limits":
        """These limits with `extra_atol` added to the others, as the NumPy loop takes them."""
        extra = np.where(self.extra_atol < np.inf, self.extra_atol, 0)
        atol = np.add(extra, self.atol, dtype=np.float64)
        return self._replace(atol=atol, screen_atol=atol * MARGIN - UNDERFLOW32)


LIMITS_IN_C = "ddddddq?dq"
"""The fields of `Limits`, in the codes of `struct`."""


class Plan(NamedTuple):
    """A criterion in the form that the loops take, for one pair of types."""

    traits: Traits
    limits: Limits
    bytewise: bool
    """Whether to look first for equal bytes, which match with no arithmetic."""
    slicing: Slicing | None = None
    """Asks for the sums of each slice, in place of the usual statistics."""


@lru_cache(maxsize=1024)
def plan_for(actual: DType, expected: DType, criterion: Criterion, unit: float = 1.0) -> Plan:
    c = criterion
    traits = Traits(actual, expected, c.bitwise, c.max_ulp is not None)
    underflow = UNDERFLOW32 if traits.narrow else _UNDERFLOW64
    largest = _FLOAT32_MAX if traits.narrow else rules.MAX
    rtol, atol = (min(limit, largest) for limit in _surely_enough(traits, c))
    limits = Limits(
        screen_rtol=rtol * MARGIN if rtol > underflow else 0.0,
        screen_atol=atol * MARGIN - underflow,
        gain=c.gain,
        bias=c.bias,
        rtol=c.rtol,
        atol=c.atol,
        max_ulp=min(c.max_ulp or 0, 2**62),
        equal_nan=c.equal_nan,
        unit=unit,
    )
    exact = c.bitwise or (actual is expected and actual.kind != "other" and c.rtol == c.atol == 0)
    bytewise = exact and (c.equal_nan or traits.integers) and (c.gain, c.bias) == (1, 0)
    # Comparing bytes finds no peak, which a check with outliers needs to tell whether it is weak.
    return Plan(traits, limits, bytewise and not c.outliers)


def _surely_enough(traits: Traits, c: Criterion) -> tuple[float, float]:
    """The widest (rtol, atol) within which a value meets the criterion."""
    if traits.integers and not c.rtol and (c.gain, c.bias) == (1, 0):
        return 0.0, c.atol // 1 + 0.5 if c.atol < 2**52 else c.atol  # Gaps are whole.
    if c.max_ulp is None:
        return c.rtol, c.atol
    grid = traits.actual.grid
    if grid is None or traits.actual is not traits.expected or traits.kind == rules.COMPLEX:
        return 0.0, 0.0
    # One ULP is more than ``grid.rounding`` times the smaller value. Two values within this
    # relative gap are therefore fewer than ``max_ulp + 1`` ULPs apart.
    span = (min(c.max_ulp, 2**20) + 1) * grid.rounding
    rtol = span / (1 + span)
    return min(rtol, c.rtol) if c.atol < rules.MAX else rtol, 0.0
