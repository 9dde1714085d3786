"""Values that went through a narrower type."""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType, Grid
from tensormatch.engine.cpu.reductions import all_true
from tensormatch.engine.criterion import Criterion
from tensormatch.explain.claims import EVERY_MISMATCH, EVIDENCE_BITS, Claim, guess
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import Rounding, Sample, finite


class _Steps(NamedTuple):
    """The values that a narrower type holds: those of a float type, or multiples of `least`."""

    name: str
    mantissa: int | None
    least: float

    def at(self, value: float) -> float:
        """The distance between neighbors around ``value``."""
        if self.mantissa is None or not value:
            return self.least
        return max(math.ldexp(1, math.frexp(value)[1] - 1 - self.mantissa), self.least)

    def around(self, values: np.ndarray) -> np.ndarray:
        if self.mantissa is None:
            return np.full(len(values), self.least)
        steps = np.ldexp(1.0 * (values != 0), np.frexp(values)[1] - 1 - self.mantissa)
        return np.maximum(steps, self.least)


def _float(name: str, grid: Grid | None = None) -> _Steps:
    grid = grid or DTYPES[name].grid
    assert grid is not None
    return _Steps(name, grid.mantissa, grid.step)


_BFLOAT16, _FLOAT16, _FLOAT32 = map(_float, ("bfloat16", "float16", "float32"))
_TF32 = _float("tf32", Grid(10, -126, 3.4e38))
_KNOWN = (
    *(_BFLOAT16, _FLOAT16, _TF32, _FLOAT32),
    *map(_float, ("float8_e4m3fn", "float8_e5m2")),
    _Steps("whole numbers", None, 1.0),
)


def underflowed(evidence: Evidence) -> Iterator[Claim]:
    """Actual is all zero, because its type cannot hold values as small as the expected ones."""
    statistics, dtype = evidence.statistics, evidence.actual.dtype
    if dtype.grid is None or statistics.nonfinite or statistics.actual_squares:
        return
    if 0 < statistics.peak <= dtype.grid.step / 2:  # The statistics prove it, without a scan.
        text = f"every expected value is too small for {dtype}, and underflows to zero"
        cause = guess("rounded", text, side="actual", to=dtype.name, truncated=False)
        zeros = np.zeros(evidence.sample.size)
        yield Claim(evidence, cause, (), expected=zeros, needed=0, conclusion="")


def rounded(evidence: Evidence) -> Iterator[Claim]:
    """One side is the other, rounded or truncated to a narrower type."""
    statistics, location, kinds = evidence.statistics, evidence.statistics.worst, evidence.kinds
    if location is None or statistics.nonfinite or "complex" in kinds or "float" not in kinds:
        return
    if evidence.actual.quantization or evidence.expected.quantization:
        return  # Its values lie on the steps of its codes, whatever the fault.
    a, e, error = float(location.actual), float(location.expected), float(location.error)
    if not 1e-150 < error < 1e150 or not 1e-150 < abs(e or a) < 1e150:
        return
    # The worst error suggests how many bits or decimal places were kept.
    digits = round(-math.log2(error / abs(e or a)) - 0.5)
    decimals = max(-math.ceil(math.log10(1.9 * error)), 1)
    others = [_Steps(f"{m} mantissa bits", m, 1e-300) for m in (digits, digits - 1) if m > 0]
    if decimals < 9:
        others.append(_Steps(f"{decimals} decimal places", None, 10.0**-decimals))
    for side, known in (("actual", (*_KNOWN, *others)), ("expected", _KNOWN[:4])):
        for steps in known:
            # The worst value alone rules out most types, and a few more nearly all the rest.
            if _fits(evidence, side, steps, a, e) and all(
                _fits(evidence, side, steps, *pair) for pair in _few_mismatches(evidence.sample)
            ):
                yield from _claim(evidence, side, steps)


def _fits(evidence: Evidence, side: str, steps: _Steps, a: float, e: float) -> bool:
    """Whether one side lies on the steps, and at most one of them from the other."""
    step, value = steps.at(max(abs(a), abs(e))), a if side == "actual" else e
    if not abs(a - e) <= 1.25 * step:
        return False
    limit = evidence.elementwise.atol + evidence.elementwise.rtol * abs(e)
    margin = min(limit, step / 4) + abs(value) * 2.0**-23
    return abs(math.remainder(value, steps.at(value))) <= margin


def _few_mismatches(sample: Sample) -> Iterator[tuple[float, float]]:
    places = sample.bad.nonzero()[0][:8]
    return zip(sample.actual[places].tolist(), sample.expected[places].tolist(), strict=True)


def _claim(evidence: Evidence, side: str, steps: _Steps) -> Iterator[Claim]:
    """The claim that one side is the other on these steps, unless that is so only by chance."""
    sample, bad = evidence.sample, evidence.sample.bad
    narrow, wide = finite(sample.actual), finite(sample.expected)
    dtype, other = evidence.actual.dtype, evidence.expected.dtype
    if side == "expected":
        narrow, wide, dtype, other = wide, narrow, other, dtype
    if not _loses_digits(steps, dtype, other):
        return
    step, wide_step = steps.around(narrow), steps.around(wide)
    multiples = np.rint(narrow / step)
    nearest = multiples * step
    if _lies_on_steps_anyway(evidence, side, nearest, wide, multiples):
        return
    changed = (wide != np.rint(wide / wide_step) * wide_step)[bad]
    if 2 * np.count_nonzero(changed) <= len(changed):
        return  # Rounding would have left these values as they were.
    off, step = narrow - nearest, np.maximum(step, wide_step)
    verb = _verb(sample, narrow, wide, step, abs(off))
    if verb is None:
        return
    # A few values could lie on the steps by chance, and all lie on those of their own type.
    is_own = steps.name == dtype.name
    truncated_to_own = is_own and verb == "truncated"
    if len(changed) < 16 and (truncated_to_own or not all_true(abs(off) <= step / 16)):
        return
    if is_own and not _holds_throughout(verb, narrow, wide, step):
        return

    text = _text(side, verb, steps, dtype)
    # Being on the narrow grid is the evidence. What the whole must show is that no error is larger.
    yield Claim(
        evidence,
        guess("rounded", text, side=side, to=steps.name, truncated=verb == "truncated"),
        [Check(evidence.pair, _criterion_for(evidence, steps, verb))],
        actual=np.where(sample.error <= 1.25 * step, sample.expected + off, sample.actual),
        rounding=Rounding(2.0**-23),  # Decimal steps have no exact floats.
        # Values that were rounded to the same one lie on the steps by the same chance.
        needed=EVIDENCE_BITS * len(changed) / len(np.unique(nearest[bad])),
        conclusion=EVERY_MISMATCH,
    )


def _lies_on_steps_anyway(
    evidence: Evidence, side: str, narrow: np.ndarray, wide: np.ndarray, multiples: np.ndarray
) -> bool:
    """Whether something other than rounding makes ``narrow`` whole ``multiples`` of the steps."""
    bad = evidence.sample.bad
    if 16 * np.count_nonzero(multiples[bad]) < np.count_nonzero(wide[bad]):
        return True  # Zero is on every grid.
    if not np.ptp(narrow[bad] if evidence.statistics.mismatched >= 16 else narrow):
        return True  # One value, everywhere or at many mismatches, comes from a clamp or a fill.
    return side == "expected" and not _uses_every_digit(multiples)


def _criterion_for(evidence: Evidence, steps: _Steps, verb: str) -> Criterion:
    """The criterion that failed, with room for a rounding or a truncation to ``steps``."""
    reach = 0.5 if verb == "rounded" else 1.0
    relative = 0.0 if steps.mantissa is None else reach * 2.0**-steps.mantissa
    return evidence.loosened(relative * (1 + relative), reach * steps.least)


def _loses_digits(steps: _Steps, dtype: DType, other: DType) -> bool:
    """Whether a side of ``dtype`` can show rounding to ``steps``, against a side of ``other``."""
    grid = dtype.grid
    if grid is None or steps.mantissa is None or steps.mantissa < grid.mantissa:
        return True
    return steps.name == dtype.name and other.grid is not None and other.grid > grid


def _text(side: str, verb: str, steps: _Steps, dtype: DType) -> str:
    text = f"{side} is {'expected' if side == 'actual' else 'actual'} {verb} to {steps.name}"
    if steps.name == dtype.name:
        too_tight = ", so the tolerance is too tight" if verb == "rounded" else ""
        return f"{text}, its own type{too_tight}"
    return text + (" (or tf32, which has the same digits)" if steps is _FLOAT16 else "")


def _uses_every_digit(multiples: np.ndarray) -> bool:
    """Whether values look rounded, which leaves half of them odd multiples of the step.

    Ones or an arange lie on the steps too, but were never rounded.
    """
    some = multiples[:1024]
    odd = int(np.count_nonzero(some % 2))
    return odd > 0.3 * int(np.count_nonzero(some)) and len(np.unique(some)) >= 16


def _verb(
    sample: Sample, narrow: np.ndarray, wide: np.ndarray, step: np.ndarray, off: np.ndarray
) -> str | None:
    """Whether the mismatches were ``rounded`` or ``truncated`` to ``step``, or neither.

    ``off`` is how far each narrow value lies from a multiple of its step.
    """
    bad = sample.bad
    narrow, wide, step, error = narrow[bad], wide[bad], step[bad], sample.error[bad]
    margin = np.minimum(sample.limit[bad], step / 4)
    if not all_true(off[bad] <= margin + abs(narrow) * 2.0**-23) or (error / step).mean() < 0.15:
        return None  # The errors of rounding spread over the whole step.
    if all_true(error <= step / 2 + margin):
        return "rounded"
    one_way = all_true(abs(narrow) <= abs(wide) + margin) or all_true(narrow <= wide + margin)
    return "truncated" if one_way and all_true(error <= step + margin) else None


def _holds_throughout(verb: str, narrow: np.ndarray, wide: np.ndarray, step: np.ndarray) -> bool:
    """Whether the values that match were treated so too, which a factor near 1 would not do."""
    if verb == "rounded":
        beyond = [abs(narrow - wide) - step / 2]
    else:
        beyond = [abs(narrow) - abs(wide), narrow - wide]
    return any(np.mean(each > step / 64) < 0.02 for each in beyond)


def truncated_alike(evidence: Evidence) -> Iterator[Claim]:
    """Both sides were cast to one type, actual by truncation: half of it is a step nearer zero."""
    statistics, dtype = evidence.statistics, evidence.actual.dtype
    if dtype is not evidence.expected.dtype or dtype.kind != "float" or statistics.nonfinite:
        return
    if statistics.mismatched < 32 or statistics.max_abs > 2 * evidence.rounding * statistics.peak:
        return
    sample = evidence.sample
    a, e = abs(finite(sample.actual)), abs(finite(sample.expected))
    lower = int(np.count_nonzero(a < e))
    if lower < 32 or not 0.3 < lower / np.count_nonzero(e) < 0.7 or np.count_nonzero(a > e):
        return
    # A small factor would also lower values by a step, but mostly those high in their binade.
    fraction = np.frexp(e)[0]
    if abs(fraction[a < e].mean() - fraction[e > 0].mean()) > 0.002 + 0.4 / math.sqrt(lower):
        return
    one_step = Criterion(
        atol=sys.float_info.max, max_ulp=1, equal_nan=evidence.elementwise.equal_nan
    )
    text = f"actual is truncated to {dtype} where expected is rounded to the nearest"
    yield Claim(
        evidence,
        guess("rounded", text, side="actual", to=dtype.name, truncated=True),
        [Check(evidence.pair, one_step)],
        actual=np.where(
            sample.error <= _float(dtype.name).around(e), sample.expected, sample.actual
        ),
        needed=0,
        conclusion="no value is off by more than one step",
        worth_a_hint=False,
    )
