"""For a failure's entry: the limits that were missed, and those that would have been met."""

import math

from tensormatch.check import tolerances
from tensormatch.check.evaluation import TensorComparison
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.statistics import Statistics
from tensormatch.report.words import number


def in_words(case: TensorComparison, criterion: Criterion) -> str:
    """What a mismatch is, to follow "3 of 8 values"."""
    c = criterion
    if c.bitwise:
        return "with other bits"
    limits = []
    if case.pair and case.pair.extra_atol:
        limits.append("what quantizing explains")
    elif case.baseline is not None:
        limits.append(f"{number(c.atol)}, the error that the baseline allows")
    elif c.atol != tolerances.ANY_FINITE:
        limits.append(f"rtol={c.rtol:g}, atol={c.atol:g}")
    if c.max_ulp is not None:
        limits.append(f"max_ulp={c.max_ulp}")
    words = f"beyond {', '.join(limits)}" if limits else "where NaN or infinity differ"
    if c.outliers:
        words += f", where {c.outliers:.3g} of them may miss by up to {c.outlier_atol:g}"
    return words


def scale_in_words(factor: float, low: float, high: float) -> str:
    limits = f"a correct quantization gives {low:.3f} to {high:.3f}"
    return f"wrong scale: actual is about {factor:.4g} x expected, where {limits}"


def just_enough(
    case: TensorComparison, criterion: Criterion, tally: Statistics
) -> dict[str, float] | None:
    """The options under which the values would just pass."""
    if tally.nonfinite_mismatched or criterion.bitwise or not tally.max_abs < 1e300:
        return None
    if any(dtype.kind == "other" for dtype in case.types):
        return None
    if criterion.max_rel_l2 is not None and tally.rel_l2 < 1e300:
        return {"max_rel_l2": _rounded_up(tally.rel_l2)}
    if criterion.max_ulp is None and criterion.rtol and not (case.pair and case.pair.extra_atol):
        return {"rtol": criterion.rtol, "atol": _rounded_up(criterion.atol + tally.max_excess)}
    return {"rtol": 0.0, "atol": _rounded_up(tally.max_abs)}


def _rounded_up(value: float) -> float:
    """To two digits."""
    nearest = float(f"{value:.2g}")
    if nearest == value or nearest > value * (1 + 1e-9):
        return nearest
    return float(f"{nearest + 10.0 ** (math.floor(math.log10(value)) - 1):.2g}")
