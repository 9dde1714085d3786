"""Faults in the parts of a quantized tensor: its scales, its zero points or its packing."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine, Dequantized
from tensormatch.core.quantized.repairs import Repair, repairs, rescaled
from tensormatch.core.view import View
from tensormatch.engine.pair import quantization_error
from tensormatch.explain.claims import EVERY_MISMATCH, Claim, Line, guess
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import Rounding, abs_error, finite, values_at

_FEWEST = 32
"""With fewer values, a repair could fit by chance."""
_TESTED = 3
_FIT_ERROR = 0.02
"""How far a fitted factor may be from the true one, since clipping shrinks a correct tensor."""


def faulty_parts(evidence: Evidence) -> Iterator[Claim]:
    """Only a fault whose repair makes the whole tensor pass is named. There are no hints."""
    if evidence.size < _FEWEST or not len(evidence.anchors):
        return
    sides = {"actual": evidence.actual, "expected": evidence.expected}
    for (role, side), other in zip(sides.items(), reversed(sides.values()), strict=True):
        if not isinstance(side, Dequantized):
            continue
        if side.oversized is not None:
            yield _oversized(evidence, role, side, other)
        for repair in _likeliest(evidence, side.parts, other):
            yield _claim(evidence, role, repair, other)
        for factor, repaired in _wrong_scales(evidence, side, other):
            text = f"the scales are about {factor:.3g} x the right ones"
            claim = _claim(evidence, role, Repair("wrong_scale", text, repaired), other)
            claim.cause.parameters["factor"] = factor
            line = Line.of(factor, 0.0)
            yield replace(claim, rounding=Rounding(_FIT_ERROR / 3), line=line)


def _oversized(evidence: Evidence, role: str, side: Dequantized, other: View) -> Claim:
    """The claim that the values are rounded correctly, but to scales that are too large."""
    assert side.oversized is not None
    count, total = side.oversized.number, side.parts.scale.size
    which = "the scale is" if total == 1 else f"{count:,} of {total:,} scales are"
    text = f"{which} so large that most codes go unused"
    repair = Repair("oversized_scale", text, side.parts._replace(any_scale=True))
    claim = _claim(evidence, role, repair, other)
    # What was lost cannot be put back, so only the check of the whole tensor tests this.
    return replace(claim, actual=None, expected=evidence.sample.actual, conclusion=EVERY_MISMATCH)


def _likeliest(evidence: Evidence, parts: Affine, other: View) -> list[Repair]:
    """The repairs that bring a few wrong values closest. A tie goes to the earlier one."""
    points = evidence.anchor_points
    wanted = values_at(other, points)

    def error_of(candidate: Affine) -> float:
        return float(abs_error(values_at(candidate.view(), points), wanted).sum())

    before = error_of(parts)
    scored = [(error_of(repair.parts), repair) for repair in repairs(parts)]
    scored.sort(key=lambda found: found[0])
    return [repair for error, repair in scored[:_TESTED] if error < 0.75 * before]


def _wrong_scales(
    evidence: Evidence, side: Dequantized, other: View
) -> Iterator[tuple[float, Affine]]:
    """Factors by which all scales may be off, with the repairs. Any offsets may share a factor."""
    parts, sample = side.parts, evidence.sample
    found, wanted = sample.of(side), sample.of(other)
    if parts.bias is not None:  # A small value is then the sum of two large ones, each a bit off.
        parts = parts._replace(rounding=2 * parts.levels.rounding + _FIT_ERROR / 2)
    for factor in _factors(found, wanted):
        bias = parts.bias and terms.times(parts.bias, 1 / factor)
        yield factor, rescaled(parts, 1 / factor)._replace(bias=bias)
    if parts.bias is not None:
        offsets = sample.of(rescaled(parts, 0.0).view())
        for factor in _factors(found - offsets, wanted - offsets):
            yield factor, rescaled(parts, 1 / factor)


def _factors(found: np.ndarray, wanted: np.ndarray) -> Iterator[float]:
    """The factor that takes ``wanted`` to ``found``, if it is clearly not 1.

    Few bits make the fit rough, so a power of two near it follows.
    """
    found, wanted = finite(found.real), finite(wanted.real)
    factor = float(found @ wanted / (wanted @ wanted))
    spread = float(np.std(found / factor - wanted) / np.linalg.norm(wanted))
    is_clear = abs(factor - 1) > 2 * _FIT_ERROR + 3 * spread and spread < _FIT_ERROR
    if is_clear and 1e-30 < abs(factor) < 1e30:
        yield factor
        if exponent := round(math.log2(abs(factor))):
            yield math.copysign(2.0**exponent, factor)


def _claim(evidence: Evidence, role: str, repair: Repair, other: View) -> Claim:
    repaired, pair = repair.parts.view(), evidence.pair
    pair = pair._replace(actual=repaired) if role == "actual" else pair._replace(expected=repaired)
    if pair.extra_atol is not None:
        pair = pair._replace(extra_atol=quantization_error(repaired, other))
    text = repair.text if role == "actual" else f"in expected, {repair.text}"
    sample = evidence.sample
    return Claim(
        evidence,
        guess(repair.kind, text, side=role),
        [pair],
        actual=sample.of(repaired) if role == "actual" else None,
        expected=sample.of(repaired) if role == "expected" else None,
        extra_atol=finite(sample.of(pair.extra_atol)) if pair.extra_atol else None,
        needed=0,
        conclusion="undone, it matches",
        worth_a_hint=False,
    )
