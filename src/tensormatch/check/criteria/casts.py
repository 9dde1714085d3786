"""The criterion for copied values, ``close=False``: equality, or a correct cast between two types.

A cast gives the nearest value of the new type and no other. A tolerance of one rounding would not
do, since it also admits the neighbors, such as the same weight one training step later.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.check.criteria.tolerances import ANY_FINITE
from tensormatch.check.options import Options
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics

_UNDERFLOW = 0.5
"""The largest relative L2 error of a cast. Beyond it, the values were too small for the type."""
_SELDOM = 1e-3
"""About the share of correct casts of one value that `Reading.fits` takes for a damaged copy."""


class Reading(NamedTuple):
    """Another way in which two tensors may be a correct cast."""

    pair: Pair
    criterion: Criterion
    least_error: float = 0.0
    """The smallest relative L2 error that such a cast leaves in a large tensor."""

    def fits(self, statistics: Statistics) -> bool:
        if not self.criterion.accepts(statistics):
            return False
        return statistics.rel_l2 >= self.least_error * _SELDOM ** (1 / max(statistics.count, 1))


def criterion_for(target: DType, source: DType, options: Options) -> Criterion:
    """What values of the type ``target`` meet if they are a correct cast of ``source``'s."""
    equality = Criterion(equal_nan=options.equal_nan)
    if target.grid is None or source.grid is None:
        return equality
    if target.grid.mantissa < source.grid.mantissa:
        return equality._replace(max_ulp=0, atol=ANY_FINITE, max_rel_l2=_UNDERFLOW)
    if target.grid.step > source.grid.step:  # As from bfloat16 to float16: only tiny values round.
        return equality._replace(atol=target.grid.step / 2, max_rel_l2=_UNDERFLOW)
    return equality


def criterion_for_computed(actual: View, expected: View, options: Options) -> Criterion | None:
    """For values that a converter computed, which two libraries may round differently."""
    if actual.dtype.grid is None or expected.dtype.grid is None:
        return None
    if max_abs := max(actual.max_abs, expected.max_abs):
        rounding = max(actual.dtype.grid.rounding, expected.dtype.grid.rounding)
        return Criterion(rtol=2 * rounding, atol=max_abs, equal_nan=options.equal_nan)
    if max_ulp := max(actual.max_ulp, expected.max_ulp):
        allowed = max_ulp if min(actual.dtype.bits, expected.dtype.bits) >= 32 else 1
        return Criterion(max_ulp=allowed, atol=ANY_FINITE, equal_nan=options.equal_nan)
    return None


def other_readings(pair: Pair, options: Options) -> Iterator[Reading]:
    """What to try when actual is not expected, cast in one step."""
    actual, expected = pair.actual.dtype, pair.expected.dtype
    if actual.grid is None or expected.grid is None:
        return
    if expected is DTYPES["float64"] and actual.bits < 32:  # PyTorch rounds to float32 first.
        halfway = pair.expected.map(_to_float32, DTYPES["float32"])
        yield Reading(pair._replace(expected=halfway), criterion_for(actual, expected, options))
    if actual.grid.mantissa > expected.grid.mantissa:
        # Expected may be the cast. A widened copy with a few wrong bits also rounds to it, but
        # lies much nearer than rounding leaves a tensor.
        yield Reading(pair, criterion_for(expected, actual, options), expected.grid.rounding / 8)


@np.errstate(over="ignore")
def _to_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)
