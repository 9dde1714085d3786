"""From options and types to a `Criterion`: the defaults, and their cap."""

import sys
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tensormatch.check.options import Options
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.engine.criterion import Criterion

_DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "longdouble": (1e-7, 1e-7),
}
ANY_FINITE = sys.float_info.max
"""The ``atol`` of a criterion that sets no limit of that kind."""
CAP = 0.01
"""The default ``atol`` is at most this share of the largest ``|expected|``."""


class Tolerance(NamedTuple):
    criterion: Criterion
    floor: float | None = None
    """For a default ``atol``, which may be capped: how low."""

    def capped(self, peak: float) -> Criterion | None:
        """The stricter criterion for a tensor of tiny values, so that zeros never pass for it."""
        if self.floor is None or not peak:
            return None
        atol = max(CAP * peak, self.floor)
        return self.criterion._replace(atol=atol) if atol < self.criterion.atol else None

    def may_be_weak(self, peak: float) -> bool:
        """Whether zeros might pass for a tensor with this largest ``|expected|``."""
        return bool(self.floor is None or self.criterion.outliers) and peak <= self.telling_peak()

    def telling_peak(self) -> float:
        """Above this largest ``|expected|``, the cap is idle and zeros could not have passed."""
        c = self.criterion
        if self.floor is not None:
            return max(c.atol / CAP, c.outlier_atol)
        if c.max_ulp is not None or (c.max_rel_l2 is not None and c.max_rel_l2 < 1):
            return 0.0
        return max(c.atol / (1 - c.rtol), c.outlier_atol) if c.rtol < 1 else ANY_FINITE


def resolve(actual: DType, expected: DType, options: Options, quantized: bool = False) -> Tolerance:
    """A baseline's limits are added later, once it has been measured."""
    return _resolved(actual, expected, options.settings, options.baseline is not None, quantized)


@lru_cache(maxsize=256)
def _resolved(
    actual: DType, expected: DType, settings: tuple[Any, ...], baseline: bool, quantized: bool
) -> Tolerance:
    o = Options(*settings)
    floor = None
    if o.bitwise or "other" in (actual.kind, expected.kind):
        return Tolerance(Criterion(equal_nan=o.equal_nan, bitwise=o.bitwise))
    if o.rtol is not None or o.atol is not None:
        rtol, atol = o.rtol or 0.0, o.atol or 0.0
    elif o.max_ulp is not None or o.max_rel_l2 is not None or baseline:
        rtol, atol = 0.0, ANY_FINITE
    elif quantized:  # The steps come value by value; this is room for one more rounding.
        rtol, atol = one_rounding(actual, expected)
    else:
        rtol, atol, floor = _default(actual, expected)
    max_ulp = o.max_ulp
    if max_ulp is not None and not (actual.grid or expected.grid):  # Integers are one apart.
        if rtol:
            raise Error("max_ulp cannot be combined with rtol for integers")
        atol, max_ulp = min(atol, float(max_ulp)), None
    elif max_ulp is not None and all(t.grid.mantissa > 52 for t in (actual, expected) if t.grid):
        raise Error("max_ulp takes types up to float64")
    whole = o.max_rel_l2, o.outliers or 0.0, o.outlier_atol or 0.0
    return Tolerance(Criterion(rtol, atol, o.equal_nan, False, max_ulp, *whole), floor)


def _default(actual: DType, expected: DType) -> tuple[float, float, float | None]:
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
