"""Turns the options and two types into a `Criterion`: the default tolerances, and their cap."""

import sys
from functools import cache
from typing import NamedTuple

from tensormatch.check.options import DEFAULTS, Options
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.quantization import MAX_REL_L2
from tensormatch.core.quantized.terms import times
from tensormatch.core.view import View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

_DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "longdouble": (1e-7, 1e-7),
}
"""The default ``rtol`` and ``atol`` of each float type."""
ANY_FINITE = sys.float_info.max
"""The ``atol`` of a criterion that sets no limit of that kind."""
SUMMED = 32
"""How many roundings of the accumulator's type a right sum in another order may be off by."""
_CAP = 0.01
"""The default ``atol`` is at most this share of the RMS of expected."""
_ENOUGH_TO_COUNT = 256
"""With fewer values, a share of them could be far off by chance."""


class Tolerance(NamedTuple):
    """A criterion before the values are known, which may still cap its ``atol``."""

    criterion: Criterion
    floor: float | None = None
    """The lowest that a default ``atol`` may be capped to. ``None`` means that no cap applies."""

    def capped(self, rms: float) -> Criterion | None:
        """The stricter criterion for tiny values, so that zeros never pass for them; or ``None``.

        ``rms`` is the root mean square of the finite expected values.
        """
        if self.floor is None or not 0 < rms < self.criterion.atol / _CAP:
            return None
        # Two digits keep the limit the same, in whatever order the squares were added.
        atol = max(float(f"{_CAP * rms:.2g}"), self.floor)
        return self.criterion._replace(atol=atol) if atol < self.criterion.atol else None

    def may_pass_zeros(self, peak: float) -> bool:
        """Whether zeros might pass for a tensor whose largest ``|expected|`` is ``peak``."""
        limits = self.criterion
        if self.floor is not None:  # The cap rules that out, but for its floor and for outliers.
            reach = max(limits.atol / _CAP, limits.outlier_atol) if limits.outliers else self.floor
            return peak <= reach
        if limits.max_ulp is not None or (limits.max_rel_l2 is not None and limits.max_rel_l2 < 1):
            return False
        return limits.rtol >= 1 or peak <= max(limits.atol / (1 - limits.rtol), limits.outlier_atol)


def negligible(rms: float) -> float:
    """The size up to which the defaults of float32 take a value for zero, in such a tensor."""
    return min(_DEFAULTS["float32"][1], _CAP * rms)


def resolve(actual: DType, expected: DType, options: Options) -> Tolerance:
    """The tolerance for two types under ``options``. A baseline's limits are added later."""
    return (
        _by_default(actual, expected) if options is DEFAULTS else _chosen(actual, expected, options)
    )


@cache
def _by_default(actual: DType, expected: DType) -> Tolerance:
    return _chosen(actual, expected, DEFAULTS)


def _chosen(actual: DType, expected: DType, options: Options) -> Tolerance:
    if options.bitwise or "other" in (actual.kind, expected.kind):
        return Tolerance(Criterion(equal_nan=options.equal_nan, bitwise=options.bitwise))
    floor = None
    if options.rtol is not None or options.atol is not None:
        rtol, atol = options.rtol or 0.0, options.atol or 0.0
    elif options.has_criterion:
        rtol, atol = 0.0, ANY_FINITE
    else:
        rtol, atol, floor = _default(actual, expected)

    max_ulp = options.max_ulp
    if max_ulp is not None:
        grids = [dtype.grid for dtype in (actual, expected) if dtype.grid]
        if not grids:  # Neighboring integers are one apart.
            if rtol:
                raise Error("max_ulp cannot be combined with rtol for integers")
            atol, max_ulp = min(atol, float(max_ulp)), None
        elif all(grid.mantissa > 52 for grid in grids):
            raise Error("max_ulp takes types up to float64")
    criterion = Criterion(
        rtol=rtol,
        atol=atol,
        equal_nan=options.equal_nan,
        max_ulp=max_ulp,
        max_rel_l2=options.max_rel_l2,
        outliers=options.outliers or 0.0,
        outlier_atol=options.outlier_atol or 0.0,
    )
    return Tolerance(criterion, floor)


def for_quantized(
    actual: View, expected: View, types: tuple[DType, DType], options: Options
) -> Tolerance:
    """The default tolerance when a side is quantized.

    The quantization's error comes with the pair, value by value. This adds room for one more
    rounding, and limits the error of the tensor as a whole.
    """
    sides = [q for side in (actual, expected) if (q := side.quantization) and q.max_error]
    rtol, atol = one_rounding(*types, *(cast for side in sides for cast in side.casts))
    criterion = resolve(*types, options._replace(rtol=rtol, atol=atol)).criterion
    return Tolerance(
        criterion._replace(
            max_rel_l2=min(sum(side.max_rel_l2 for side in sides), MAX_REL_L2),
            max_scale_error=sum(side.max_scale_error for side in sides),
        )
    )


def for_two_grids(pair: Pair) -> tuple[Pair, Criterion] | None:
    """A further check for two sides with integer codes of one width; otherwise ``None``.

    Each side may be half a step off, so a repacking that moves every code by one would pass. Two
    correct roundings differ by over 0.6 of a step at no more than 0.4 of the values.
    """
    one, other = pair.actual.quantization, pair.expected.quantization
    if not (one and other and one.integer_bits and one.integer_bits == other.integer_bits):
        return None
    if pair.extra_atol is None or pair.actual.size < _ENOUGH_TO_COUNT:
        return None
    narrower = pair._replace(extra_atol=times(pair.extra_atol, 0.6))
    return narrower, Criterion(outliers=0.6, outlier_atol=ANY_FINITE)


def _default(actual: DType, expected: DType) -> tuple[float, float, float | None]:
    """The default ``rtol`` and ``atol`` for two types, and the floor of the cap on ``atol``."""
    if actual.grid is None or expected.grid is None:
        return 0.0, 0.0, None
    coarser = min(actual, expected, key=lambda side: side.grid or ())
    rtol, atol = _DEFAULTS.get(coarser.part.name, (0.0, 0.0))
    if actual.part is not expected.part:
        least_rtol, least_atol = one_rounding(actual, expected)
        rtol, atol = max(rtol, least_rtol), max(atol, least_atol)
    floor = max(actual.grid.step, expected.grid.step)
    return rtol, atol, floor if coarser.part.name != "longdouble" else 0.0


@cache
def one_rounding(*types: DType) -> tuple[float, float]:
    """The (rtol, atol) that admit a correct rounding to any of these types."""
    grids = [dtype.grid for dtype in types if dtype.grid]
    if not grids:
        return 0.0, 0.0
    halves = 2 if any(dtype.kind == "complex" for dtype in types) else 1
    return max(grid.rounding for grid in grids), max(grid.step for grid in grids) * halves / 2


def sum_rounding(*types: DType) -> float:
    """The relative error of a long sum of these types, accumulated in float32 at least."""
    return SUMMED * min(one_rounding(*types)[0], one_rounding(DTYPES["float32"])[0])
