"""What to say when the errors look like rounding noise, and no cause was found.

Both kinds of advice would send the user the wrong way after a real fault, so the caller first
rules that out with `noise`.
"""

import math

from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import Statistics
from tensormatch.explain.claims import guess
from tensormatch.explain.noise import GROSS
from tensormatch.explain.sample import rounding_of
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

_NARROW_STEPS = {"tf32 or float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24}
"""The relative error of one rounding, in the types that a step is often computed in."""


def rounding_hint(statistics: Statistics, rounding: float, criterion: Criterion) -> Cause | None:
    """A hint at the kind of arithmetic that leaves errors of this size all over."""
    error = statistics.rel_l2
    if not rounding or statistics.count < 64 or statistics.mismatched < 2:
        return None
    if statistics.max_abs > 12 * statistics.error_norm / math.sqrt(statistics.count):
        return None  # A few values hold the error.
    if criterion.allowance is not None and error <= rounding:
        return None  # These limits allow that much noise, so it is a bias.
    if error <= 8 * rounding:
        text = f"the error is only {number(error / rounding, 2)}x one rounding, as summing in "
        if not criterion.rtol and (not criterion.atol or criterion.max_ulp == 0):
            # Exact comparisons are mostly of copied weights, where nothing was summed.
            return guess("rounded", text + "another order, or a small update, gives")
        if criterion.needs_statistics:
            return guess("rounded", text + "a narrow accumulator or another order gives")
        remedy = "baseline= or max_rel_l2= judges that fairly"
        return guess("rounded", f"{text}another order gives; {remedy}")
    for name, one_rounding in _NARROW_STEPS.items():
        if 0.35 <= error / one_rounding <= 1.5:
            text = f"errors of this size, all over, are typical of a step computed in {name}"
            return guess("rounded", text)
    return None


def passing_options(
    pair: Pair, criterion: Criterion, statistics: Statistics, typical: float
) -> dict[str, float] | None:
    """The options under which the values would just pass, unless they would hide gross errors.

    ``typical`` is the size of a typical expected value.
    """
    if criterion.allowance is not None or pair.extra_atol is not None:
        return None  # These limits already allow for all that rounding explains.
    if criterion.bitwise or not statistics.max_abs < 1e300:
        return None
    if criterion.exceeds_rel_l2(statistics):
        return {"max_rel_l2": rounded_up(statistics.rel_l2)}
    if criterion.max_ulp is None and criterion.rtol:
        rtol, atol = criterion.rtol, criterion.atol + statistics.max_excess
    else:
        rtol, atol = 0.0, statistics.max_abs
    if atol > max(GROSS, 4 * rounding_of(pair.actual, pair.expected).relative) * typical:
        return None
    return {"rtol": rtol, "atol": rounded_up(atol)}


def rounded_up(value: float) -> float:
    """``value`` rounded up to two significant digits."""
    nearest = float(f"{value:.2g}")
    if nearest == value or nearest > value * (1 + 1e-9):
        return nearest
    return float(f"{nearest + 10.0 ** (math.floor(math.log10(value)) - 1):.2g}")
