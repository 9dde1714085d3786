"""Values that were clamped, or overflowed to infinity."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.engine.cpu.reductions import all_true, largest
from tensormatch.engine.statistics import ErrorLocation
from tensormatch.explain.claims import EVERY_MISMATCH, Claim, guess
from tensormatch.explain.computed import Computed
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import Rounding, finite, median, smallest, spread_of
from tensormatch.report.words import number

_FLOAT_LIMITS = {
    grid.max: name
    for name in ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")
    if (grid := DTYPES[name].grid)
}
_LIMITS = _FLOAT_LIMITS | {127.0: "int8", 255.0: "uint8", 32767.0: "int16", 2.0**31 - 1: "int32"}
"""The largest values of types that results are often squeezed through."""


def saturated(evidence: Evidence) -> Iterator[Claim]:
    """Actual is expected, clamped to a range or overflowed to infinity."""
    if not evidence.fits_float64 or "complex" in evidence.kinds:
        return
    first = evidence.statistics.nonfinite
    if first is None or math.isfinite(first.actual):  # A clamp takes infinities too.
        yield from _clamped(evidence)
    elif math.isinf(first.actual) and math.isfinite(first.expected):
        yield from _overflowed(evidence)


def _clamped(evidence: Evidence) -> Iterator[Claim]:
    statistics = evidence.statistics
    worst = statistics.worst or statistics.nonfinite
    if worst is None or not _may_be_a_bound(evidence, worst):
        return
    sample, value = evidence.sample, float(worst.actual)
    top, bottom = largest(finite(sample.actual)), smallest(finite(sample.actual))
    # More work may have followed the clamp, and moved its values a little.
    limit = evidence.elementwise.atol + evidence.elementwise.rtol * abs(value)
    noise = min(2 * limit, worst.error / 8, (top - bottom) / 8)
    margin = max(5 * evidence.rounding * abs(value), noise)
    if abs(value - (top if worst.expected > value else bottom)) > margin:
        return
    if top - bottom <= 2 * margin:
        return
    actual, expected = finite(sample.actual[sample.bad]), sample.expected[sample.bad]
    over = actual[(actual >= top - margin) & (expected > actual)]
    under = actual[(actual <= bottom + margin) & (expected < actual)]
    if len(over) + len(under) < len(actual) or not (_is_a_bound(over) and _is_a_bound(under)):
        return
    low, high = median(under, -math.inf), median(over, math.inf)
    if len(over) == len(under) == 1 and statistics.mismatched == 2 and low != -high:
        return
    if not sample.complete and not (len(over) and len(under)) and value:
        # The sample may have missed the few values at the other end.
        size = min(abs(low), abs(high))
        if max(top, -bottom) <= size + margin:
            yield from _clamp(evidence, -size - (size in (127, 32767)), size, mirrored=True)
    yield from _clamp(evidence, low, high)


def _may_be_a_bound(evidence: Evidence, worst: ErrorLocation) -> bool:
    """Whether the worst value is a type's limit, or one of several that rounding cannot explain."""
    size, mismatched = abs(float(worst.actual)), evidence.statistics.mismatched
    roundings = 8 if mismatched >= 16 else 16
    noise = roundings * evidence.rounding * size if evidence.rounding else 1
    return size in _LIMITS or (mismatched >= 2 and not 0 < worst.error <= noise)


def _is_a_bound(values: np.ndarray) -> bool:
    """A few different values near the end of the range are there by chance."""
    return all_true(values == values[:1]) or len(values) >= 8


def _clamp(evidence: Evidence, low: float, high: float, mirrored: bool = False) -> Iterator[Claim]:
    if math.isinf(low) or math.isinf(high):
        side = f"most {high:.6g}" if math.isinf(low) else f"least {low:.6g}"
        text = f"actual is clamped to at {side}{', as by a ReLU' if low == 0 else ''}"
    else:
        text = f"actual is clamped to {'within ' if mirrored else ''}[{low:.6g}, {high:.6g}]"
    if name := _LIMITS.get(high if high < math.inf else -low):
        text += f", the limit of {name}"
    elif not _cuts_off_several(evidence, low, high):
        return
    least, most = (bound if math.isfinite(bound) else None for bound in (low, high))
    clamped = Computed(evidence.expected, lambda values, _: values.clip(low, high))
    values = evidence.sample.expected.clip(low, high)
    caveat = None
    if _is_soft(evidence, values, low, high):
        caveat = "but values near the bound are off too, as under a soft cap such as tanh"
    elif not name and not np.count_nonzero((low < values) & (values < high) & (values != 0)):
        caveat = "but it kept no value other than zero, so a sign or a step would do the same"
    yield Claim(
        evidence,
        guess("saturated", text, min=least, max=most),
        [evidence.pair._replace(expected=clamped)],
        expected=values,
        caveat=caveat,
        rounding=Rounding(evidence.rounding / 3),
        needed=0,
        conclusion=EVERY_MISMATCH,
    )


def _is_soft(evidence: Evidence, clamped: np.ndarray, low: float, high: float) -> bool:
    """Whether values within a factor of two of a bound fit the clamp much worse than others do.

    So do values that only tend to zero, as those of a GELU.
    """
    sample = evidence.sample
    tail = sample.actual[sample.expected < low] / low
    if low < 0 and len(tail) >= 8 and 0 <= 4 * smallest(tail) < largest(tail):
        return True
    errors = finite(abs(sample.actual - clamped) / abs(clamped))
    near = np.zeros(sample.size, bool)
    for bound in (low, high):
        near |= abs(np.log2(sample.expected / bound)) < 1
    usual = max(median(errors[clamped != 0]), evidence.rounding, 0.005)
    return median(errors[near]) > 4 * usual


def _cuts_off_several(evidence: Evidence, low: float, high: float) -> bool:
    """Whether a bound took in values of different sizes. Many faults can make one value smaller."""
    sample = evidence.sample
    actual, expected = sample.actual[sample.bad], sample.expected[sample.bad]
    if evidence.statistics.nonfinite or 0 in (low, high):
        return True
    if len(actual) < min(8, evidence.statistics.mismatched):
        return True  # The sample has too few to tell.
    over = expected > actual
    bounds = [np.ones_like(over)] if low == -high else [over, ~over]
    return any(
        spread_of(abs(expected[at]), evidence.rounding) > 2 * spread_of(abs(actual[at]), 0.0)
        for at in bounds
    )


def _overflowed(evidence: Evidence) -> Iterator[Claim]:
    """Actual is infinite just where expected is large."""
    sample, statistics = evidence.sample, evidence.statistics
    infinite = sample.error == np.inf
    actual, expected = sample.actual[infinite], sample.expected[infinite]
    if not len(actual) or not all_true(np.isinf(actual) & (actual * expected > 0)):
        return
    # Overflow on one side only, as of `exp`, leaves the other side's large values finite.
    signs = [sign for sign in (1.0, -1.0) if np.count_nonzero(actual * sign > 0)]
    kept = max(largest(finite(sample.actual) * sign) for sign in signs)
    room = 1 + 4 * evidence.rounding + evidence.elementwise.rtol
    lost = smallest(abs(expected)) * room
    limit = max((x for x in _FLOAT_LIMITS if kept <= x <= lost), default=None)
    if limit is None and (statistics.worst or statistics.mismatched < 3 or not 0 < kept <= lost):
        return
    edge = f"{limit:.6g}, the limit of {_LIMITS[limit]}" if limit else f"about {number(kept)}"
    text = f"actual overflows to infinity beyond {edge}"
    bound = (limit or (kept if sample.complete else kept / 2)) / room
    small = Computed(evidence.expected, lambda x, _: ~(abs(x) >= bound), DTYPES["bool"])
    if limit and statistics.worst and (grid := DTYPES[_LIMITS[limit]].grid):
        text += ", and the other values are rounded to that type"
        rounding: Rounding | None = Rounding(grid.rounding, grid.step)
        rounded = evidence.loosened(grid.rounding, grid.step)
        stayed = Computed(evidence.actual, lambda x, _: abs(x) != math.inf, DTYPES["bool"])
        checks = evidence.none_among(small, rounded) + evidence.none_among(stayed, rounded)
    else:
        # No mismatch is finite. That leaves two things to rule out: a small value lost, and NaN.
        nan = Computed(evidence.actual, lambda x, _: x != x, DTYPES["bool"])
        rounding, checks = None, evidence.none_among(small) + evidence.none_among(nan)
    yield Claim(
        evidence,
        guess("saturated", text, max=limit or kept, overflow=True),
        checks,
        expected=np.where(infinite, sample.actual, sample.expected),
        rounding=rounding,
        needed=0,
        conclusion=EVERY_MISMATCH,
    )
