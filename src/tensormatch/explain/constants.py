"""Mismatches that share a value: regions never written, clamps and overflows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensormatch.core.boxes import extent
from tensormatch.core.derived import Combined
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import View
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.tally import Spot
from tensormatch.explain.computed import Computed
from tensormatch.explain.sample import all_true, finite, gap, largest
from tensormatch.explain.trial import Trial, concluded, guess
from tensormatch.explain.where import tile_of
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

_FLOAT_LIMITS = {
    grid.max: name
    for name in ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")
    if (grid := DTYPES[name].grid)
}
_LIMITS = _FLOAT_LIMITS | {127.0: "int8", 255.0: "uint8", 32767.0: "int16", 2.0**31 - 1: "int32"}
"""The largest values of types that results are often squeezed through."""


def unwritten_region(trial: Trial) -> Iterator[Cause | None]:
    """Actual holds one value wherever the mismatching indices of the axes cross."""
    spot, sample, region = _suspect(trial), trial.sample, trial.region
    boxes = region.boxes(16) if spot else None
    if spot is None or boxes is None or 8 * trial.tally.mismatched < region.size:
        return
    values = sample.actual[sample.bad] if sample.whole else sample.actual[: sample.even]
    if not all_true(_is(values, spot.actual)) or trial.pair.mask is not None:
        return
    # Compared with one of its own values, actual never leaves its device.
    one = trial.actual.crop(tuple([slice(i, i + 1) for i in spot.at]))
    pairs = (Pair(trial.actual.crop(box), one.broadcast(extent(box))) for box in boxes)
    read = sample.complete and trial.tally.mismatched == region.size
    if read or trial.passes((pair, Criterion()) for pair in pairs):
        fewest = 16 if trial.actual.dtype.kind == "bool" else 2 if _blank(trial, spot) else 4
        everywhere = region.size == trial.size
        text = f"actual is all {_named(spot.actual)}{'' if everywhere else ' there'}"
        cause = guess("unwritten", text + _likely_reason(trial), value=spot.actual)
        at_end = region.box[-1].stop == trial.shape[-1] > 4 and len(trial.shape) == 1
        if trial.tally.mismatched >= fewest or (_blank(trial, spot) and at_end):
            yield concluded(cause, True)
        elif spot.actual == 0 and trial.actual.dtype.grid and trial.size > 1:
            yield guess("unwritten", "actual is exactly zero there", value=spot.actual)


def unwritten_anywhere(trial: Trial) -> Iterator[Cause | None]:
    """Actual holds one value at every mismatch, whatever shape they make."""
    spot, sample, mismatched = _suspect(trial), trial.sample, trial.tally.mismatched
    if spot is None or mismatched < (4 if _blank(trial, spot) else 32):
        return
    value = spot.actual
    wrong = sample.actual[sample.bad]
    share = np.count_nonzero(_is(wrong, value)) / max(len(wrong), 1)
    if trial.actual.dtype.kind == "bool":
        return
    if share < 1:
        if share > 0.25 and len(wrong) >= 32 and _blank(trial, spot):
            text = f"actual is {_named(value)} at about {share:.0%} of the mismatches"
            yield guess("unwritten", text, value=value)
        return
    cause = guess("unwritten", f"actual is {_named(value)} at every mismatch", value=value)
    others = Computed(trial.actual, lambda x, _: ~_is(x, value), DTYPES["bool"])
    yield concluded(cause, _none_among(trial, others))


def _none_among(trial: Trial, flags: View) -> bool | None:
    """Whether no mismatch lies where ``flags`` are true, given that none in the sample does."""
    if trial.sample.complete:
        return True
    mask, box = trial.pair.mask, trial.region.box
    pair = trial.pair._replace(
        mask=flags if mask is None else Combined(flags, mask, np.logical_and)
    )
    return trial.passes([(pair.rearranged(lambda view: view.crop(box)), trial.each)])


def _suspect(trial: Trial) -> Spot | None:
    """A mismatch whose value may be a filler, and not the expected one with an error."""
    tally = trial.tally
    spot = tally.nonfinite or tally.worst
    if spot is None or not np.count_nonzero(trial.sample.bad):
        return None
    if tally.nonfinite or spot.actual == 0:
        return spot
    noise = 32 * trial.sample.rounding * abs(spot.actual) if trial.actual.dtype.grid else 1
    return spot if spot.error > noise else None


def _blank(trial: Trial, spot: Spot) -> bool:
    """Whether the value is one that arithmetic on floats hardly ever gives by chance."""
    return bool(trial.actual.dtype.grid) and (spot.actual == 0 or spot.actual != spot.actual)


def _is(values: np.ndarray, value: Any) -> np.ndarray:
    return values != values if value != value else values == value


def _named(value: Any) -> str:
    if isinstance(value, int):
        return str(value) if value or isinstance(value, bool) else "zero"
    return "NaN" if value != value else number(value, 6) if value else "zero"


def _likely_reason(trial: Trial) -> str:
    cut = [
        (a, e) for a, e in zip(trial.axes, trial.region.extents, strict=True) if e.count < e.size
    ]
    if not cut:
        return ": was it ever written?"
    for axis, part in cut:
        tile = tile_of(part.start)
        if len(part.starts) == 1 and part.stop == part.size and part.count < tile:
            least = max(8, 1 << part.count.bit_length())
            tiles = f"{least}" if least == tile else f"{least} to {tile}"
            return f": a last partial tile (of {tiles}) along {axis.title} never written?"
    if all(tile_of(e.start | e.stop) and len(e.starts) == 1 for _, e in cut):
        return f": a block of {' x '.join(str(e.count) for _, e in cut)} skipped?"
    if len(cut) == 1 and cut[0][1].start == 1 < cut[0][1].count == cut[0][1].size - 1:
        return f": is only the first {cut[0][0].one} written?"
    if len(cut) == 1 and cut[0][1].start == cut[0][1].size - 1:
        return f": does a loop over {cut[0][0].title} stop one short?"
    return ": never written?"


def saturated(trial: Trial) -> Iterator[Cause | None]:
    if "complex" in (trial.actual.dtype.kind, trial.expected.dtype.kind):
        return
    tally = trial.tally
    if tally.nonfinite is None:
        yield from _clamped(trial)
    elif math.isinf(tally.nonfinite.actual) and math.isfinite(tally.nonfinite.expected):
        yield from _overflowed(trial)
    elif tally.nonfinite.actual == tally.nonfinite.actual:  # Infinities were clamped too.
        yield from _clamped(trial)


def _clamped(trial: Trial) -> Iterator[Cause | None]:
    sample, tally = trial.sample, trial.tally
    spot = tally.worst or tally.nonfinite
    a, e = finite(sample.actual), sample.expected
    if spot is None or not sample.size:
        return
    top, bottom = largest(a), -largest(-a)
    if spot.actual != (top if spot.expected > spot.actual else bottom) or top == bottom:
        return
    over = int(np.count_nonzero(sample.bad & (a == top) & (e > a)))
    under = int(np.count_nonzero(sample.bad & (a == bottom) & (e < a)))
    if over + under < np.count_nonzero(sample.bad):
        return
    low, high = (bottom if under else -math.inf), (top if over else math.inf)
    known = any(abs(bound) in _LIMITS for bound in (low, high))
    noise = 16 * sample.rounding * abs(spot.actual) if sample.rounding else 1
    if not known and (tally.mismatched < 2 + bool(over and under) or 0 < spot.error <= noise):
        return
    bounds = [(low, high)]
    if not sample.complete and not (over and under) and spot.actual:
        # The sample may have missed the few values at the other end.
        mirrored = -abs(spot.actual) - (abs(spot.actual) in (127, 32767)), abs(spot.actual)
        if mirrored[0] <= bottom and top <= mirrored[1]:
            bounds.insert(0, mirrored)
    cause = None
    for low, high in bounds:
        cause = _test_clamp(trial, float(low), float(high))
        if cause is not None and cause.verified:
            break
    yield cause


def _test_clamp(trial: Trial, low: float, high: float) -> Cause | None:
    sample = trial.sample
    if math.isinf(low) or math.isinf(high):
        side = f"most {high:.6g}" if math.isinf(low) else f"least {low:.6g}"
        text = f"actual is clamped to at {side}" + ", as by a ReLU" * (low == 0)
    else:
        text = f"actual is clamped to [{low:.6g}, {high:.6g}]"
    if name := _LIMITS.get(high if high < math.inf else -low):
        text += f", the limit of {name}"
    bounds = {"min": low if low > -math.inf else None, "max": high if high < math.inf else None}
    clamped = Computed(trial.expected, lambda values, _: values.clip(low, high))
    left = gap(sample.actual, sample.expected.clip(low, high))
    parts = [trial.pair._replace(expected=clamped)]
    criterion = trial.loosened(0, 0)
    return trial.test(guess("saturated", text, **bounds), left, parts, criterion, needed=0)


def _overflowed(trial: Trial) -> Iterator[Cause | None]:
    """Actual is infinite just where expected is large."""
    sample, tally = trial.sample, trial.tally
    if tally.worst is not None:
        return
    a, e = sample.actual[sample.bad], sample.expected[sample.bad]
    if not len(a) or not all_true(np.isinf(a) & (a * e > 0)):
        return
    # Overflow on one side only, as of `exp`, leaves the other side's large values finite.
    signs = [sign for sign in (1.0, -1.0) if np.count_nonzero(a * sign > 0)]
    survivors = finite(sample.actual)
    kept, lost = max(largest(survivors * sign) for sign in signs), -largest(-abs(e))
    room = 1 + 4 * sample.rounding + trial.each.rtol
    limit = max((x for x in _FLOAT_LIMITS if kept <= x <= lost * room), default=None)
    if kept > lost * room or (limit is None and (tally.mismatched < 3 or not kept)):
        return
    edge = f"{limit:.6g}, the limit of {_LIMITS[limit]}" if limit else f"about {number(kept)}"
    text = f"actual overflows to infinity beyond {edge}"
    cause = guess("saturated", text, max=limit or kept, overflow=True)
    # The tally says that no mismatch is finite. That leaves NaN, and infinity for a small value.
    bound = (limit or (kept if sample.complete else kept / 2)) / room
    nan = Computed(trial.actual, lambda x, _: x != x, DTYPES["bool"])
    small = Computed(trial.expected, lambda x, _: ~(abs(x) >= bound), DTYPES["bool"])
    passed = _none_among(trial, small) and _none_among(trial, nan)
    yield concluded(cause, passed, "; that accounts for every mismatch")
