"""Values that were clamped, or overflowed to infinity."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.engine.cpu.reductions import all_true, largest
from tensormatch.explain.computed import Computed
from tensormatch.explain.evidence import Evidence, concluded, guess
from tensormatch.explain.sample import abs_error, finite
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

_FLOAT_LIMITS = {
    grid.max: name
    for name in ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")
    if (grid := DTYPES[name].grid)
}
_LIMITS = _FLOAT_LIMITS | {127.0: "int8", 255.0: "uint8", 32767.0: "int16", 2.0**31 - 1: "int32"}
"""The largest values of types that results are often squeezed through."""


def saturated(evidence: Evidence) -> Iterator[Cause | None]:
    """Actual is expected, clamped to a range or overflowed to infinity."""
    if not evidence.fits_float64 or "complex" in (
        evidence.actual.dtype.kind,
        evidence.expected.dtype.kind,
    ):
        return
    first = evidence.statistics.nonfinite
    if first is None or math.isfinite(first.actual):  # A clamp takes infinities too.
        yield from _clamped(evidence)
    elif math.isinf(first.actual) and math.isfinite(first.expected):
        yield _overflowed(evidence)


def _clamped(evidence: Evidence) -> Iterator[Cause | None]:
    statistics = evidence.statistics
    location = statistics.worst or statistics.nonfinite
    assert location is not None
    value = float(location.actual)
    roundings = 8 if statistics.mismatched >= 16 else 16
    noise = roundings * evidence.rounding * abs(value) if evidence.rounding else 1
    if abs(value) not in _LIMITS and (statistics.mismatched < 2 or 0 < location.error <= noise):
        return
    sample = evidence.sample
    a = finite(sample.actual)
    top, bottom = largest(a), -largest(-a)
    # More work may have followed the clamp, and moved its values a little.
    limit = evidence.elementwise.atol + evidence.elementwise.rtol * abs(value)
    margin = max(5 * evidence.rounding * abs(value), min(2 * limit, location.error / 8))
    if (
        abs(value - (top if location.expected > value else bottom)) > margin
        or top - bottom <= 2 * margin
    ):
        return
    a, e = a[sample.bad], sample.expected[sample.bad]
    over, under = a[(a >= top - margin) & (e > a)], a[(a <= bottom + margin) & (e < a)]
    if len(over) + len(under) < len(a):
        return
    if not all(all_true(side == side[:1]) or len(side) >= 8 for side in (over, under)):
        return  # A few values near the end of the range are no bound.
    low, high = _median(under, -math.inf), _median(over, math.inf)
    if len(over) == len(under) == 1 and statistics.mismatched == 2 and low != -high:
        return
    if not sample.complete and not (len(over) and len(under)) and value:
        # The sample may have missed the few values at the other end.
        size = min(abs(low), abs(high))
        if max(top, -bottom) <= size + margin:
            yield _test_clamp(evidence, -size - (size in (127, 32767)), size, mirrored=True)
    yield _test_clamp(evidence, low, high)


def _median(values: np.ndarray, otherwise: float) -> float:
    return float(np.sort(values)[len(values) // 2]) if len(values) else otherwise


def _test_clamp(
    evidence: Evidence, low: float, high: float, mirrored: bool = False
) -> Cause | None:
    sample = evidence.sample
    if math.isinf(low) or math.isinf(high):
        side = f"most {high:.6g}" if math.isinf(low) else f"least {low:.6g}"
        text = f"actual is clamped to at {side}{', as by a ReLU' if low == 0 else ''}"
    else:
        text = f"actual is clamped to {'within ' if mirrored else ''}[{low:.6g}, {high:.6g}]"
    if name := _LIMITS.get(high if high < math.inf else -low):
        text += f", the limit of {name}"
    least, most = (bound if math.isfinite(bound) else None for bound in (low, high))
    clamped = Computed(evidence.expected, lambda values, _: values.clip(low, high))
    left = abs_error(sample.actual, sample.expected.clip(low, high))
    cause = guess("saturated", text, min=least, max=most)
    criterion = evidence.loosened(evidence.rounding, 0)
    return evidence.test(
        cause, left, [evidence.pair._replace(expected=clamped)], criterion, needed=0
    )


def _overflowed(evidence: Evidence) -> Cause | None:
    """Actual is infinite just where expected is large."""
    sample, statistics = evidence.sample, evidence.statistics
    infinite = sample.error == np.inf
    a, e = sample.actual[infinite], sample.expected[infinite]
    if not len(a) or not all_true(np.isinf(a) & (a * e > 0)):
        return None
    # Overflow on one side only, as of `exp`, leaves the other side's large values finite.
    signs = [sign for sign in (1.0, -1.0) if np.count_nonzero(a * sign > 0)]
    survivors = finite(sample.actual)
    kept, lost = max(largest(survivors * sign) for sign in signs), -largest(-abs(e))
    room = 1 + 4 * evidence.rounding + evidence.elementwise.rtol
    limit = max((x for x in _FLOAT_LIMITS if kept <= x <= lost * room), default=None)
    if kept > lost * room or (
        limit is None and (statistics.worst or statistics.mismatched < 3 or kept <= 0)
    ):
        return None
    edge = f"{limit:.6g}, the limit of {_LIMITS[limit]}" if limit else f"about {number(kept)}"
    text = f"actual overflows to infinity beyond {edge}"
    bound = (limit or (kept if sample.complete else kept / 2)) / room
    small = Computed(evidence.expected, lambda x, _: ~(abs(x) >= bound), DTYPES["bool"])
    if statistics.worst is None:
        # No mismatch is finite. That leaves two things to rule out: a small value lost, and NaN.
        nan = Computed(evidence.actual, lambda x, _: x != x, DTYPES["bool"])
        passed = evidence.none_among(small) and evidence.none_among(nan)
    else:
        grid = DTYPES[_LIMITS[limit or 0]].grid
        assert grid is not None
        text += ", and the other values are rounded to that type"
        rounded = evidence.loosened(grid.rounding, grid.step)
        if np.count_nonzero(finite(sample.error) > sample.limits(rounded)):
            return None
        stayed = Computed(evidence.actual, lambda x, _: abs(x) != math.inf, DTYPES["bool"])
        passed = evidence.none_among(small, rounded) and evidence.none_among(stayed, rounded)
    cause = guess("saturated", text, max=limit or kept, overflow=True)
    return concluded(cause, passed, "; that accounts for every mismatch")
