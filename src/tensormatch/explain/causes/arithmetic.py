"""One factor, one offset or both, for the whole tensor."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.engine.statistics import Statistics
from tensormatch.explain.causes import fitting
from tensormatch.explain.causes.fitting import Fit, Values, plus
from tensormatch.explain.claims import Claim, Line, guess
from tensormatch.explain.computed import Computed
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import finite
from tensormatch.report.findings import Cause

_SCREENED = 1024
"""The most values to which a factor and an offset are fitted together."""


def factor_would_help(statistics: Statistics) -> bool:
    """Whether, by the scan's sums alone, the best factor would remove half of the squared error."""
    errors, expected = statistics.error_squares, statistics.expected_squares
    error_dot_expected = (statistics.actual_squares - expected - errors) / 2
    return error_dot_expected * error_dot_expected > 0.5 * errors * expected


def scaled(evidence: Evidence) -> Iterator[Claim]:
    """Actual is expected times one factor."""
    if not fitting.can_fit(evidence) or not factor_would_help(evidence.statistics):
        return
    values = Values.of(evidence.sample.actual, evidence.sample.expected)
    fit = values.factor()
    if not 1e-30 < abs(fit.value) < 1e30 or 3 * fit.uncertainty > abs(fit.value):
        return
    if (preference := values.preference(evidence.rounding)) < 0:
        return
    factor, remark = fitting.likely_factor(evidence, fit)
    text = f"actual is {factor:.6g} x expected{remark}"
    fix = "-actual" if factor == -1 else f"actual / {factor:.9g}"
    yield _linear(evidence, guess("scaled", text, fix, factor=factor), factor, None, not preference)


def offset(evidence: Evidence) -> Iterator[Claim]:
    """Actual is expected plus one constant."""
    if not fitting.can_fit(evidence):
        return
    sample = evidence.sample
    errors = finite(sample.actual - sample.expected).real
    if not errors.sum() ** 2 > 0.5 * len(errors) * (errors * errors).sum():
        return  # The best offset would not remove half of the squared error.
    values = Values.of(sample.actual, sample.expected)
    fit, preference = values.offset(), values.preference(evidence.rounding)
    if not math.isfinite(fit.value + fit.uncertainty) or preference > 0:
        return
    if added := fitting.likely_offset(evidence, fit):
        text, fix = f"actual is expected {plus(added)}", f"actual {plus(-added, 9)}"
        cause = guess("offset", text, fix, offset=added)
        yield _linear(evidence, cause, 1.0, fit._replace(value=added), not preference)


def scaled_and_offset(evidence: Evidence) -> Iterator[Claim]:
    """Actual is expected times one factor, plus one constant."""
    if not fitting.can_fit(evidence) or evidence.sample.size < 8:
        return
    actual, expected = evidence.sample.actual[:_SCREENED], evidence.sample.expected[:_SCREENED]
    # Differences from the first value cancel the offset, which leaves a plain factor.
    errors = finite(actual - expected)
    x, y = finite(expected) - finite(expected[0]), errors - errors[0]
    if not np.vdot(x, y).real ** 2 > 0.5 * np.vdot(x, x).real * np.vdot(y, y).real:
        return
    values = Values.of(actual, expected)
    slope = values.factor(
        center=(values.weights * values.expected).real.sum() / values.weights.sum()
    )
    if not 10 * slope.uncertainty < min(abs(slope.value), abs(slope.value - 1)):
        return
    factor = fitting.likely_factor(evidence, slope).value
    fit = values.offset(factor)
    if added := fitting.likely_offset(evidence, fit):
        text = f"actual is {factor:.6g} x expected {plus(added)}"
        fix = f"(actual {plus(-added, 9)}) / {factor:.9g}"
        cause = guess("scaled", text, fix, factor=factor, offset=added)
        yield _linear(evidence, cause, factor, fit._replace(value=added))


def _linear(
    evidence: Evidence, cause: Cause, factor: float, offset: Fit | None, ambiguous: bool = False
) -> Claim:
    """The claim that actual is ``factor * expected + offset``."""
    added = offset.value if offset else 0.0
    claim = Claim(
        evidence,
        cause,
        checks=(),
        actual=(evidence.sample.actual - added) / factor,
        rounding=fitting.rounding_once_undone(evidence, factor, offset),
        fitted=(factor != 1) + (added != 0),
        line=Line.of(factor, added),
        caveat=fitting.AMBIGUOUS if ambiguous else None,
    )
    pair, criterion = evidence.pair, claim.criterion
    if added and pair.mask is not None:  # A scan would add the bias to masked values too.
        pair = pair._replace(actual=Computed(pair.actual, lambda x, _: (x - added) / factor))
    else:
        criterion = criterion._replace(gain=1 / factor, bias=-added / factor)
    if pair.extra_atol is not None and evidence.actual.quantization:
        pair = pair._replace(extra_atol=Computed(pair.extra_atol, lambda x, _: x / abs(factor)))
    claim.checks = [Check(pair, criterion)]
    return claim
