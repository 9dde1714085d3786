"""Tells rounding noise from gross errors, by each error's share of its value's size."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.core.sampling import spread
from tensormatch.engine.cpu.reductions import largest
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.statistics import Statistics
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import Sample, distinct, median, tolerances

_GAP = 8
"""Noise ends where errors are this many times the median of all smaller ones."""
_FEWEST = 8
"""It takes this many small errors to know the level of noise."""
_LOUDEST = 0.3
"""No noise is taken to reach beyond this share of a value."""
_MAX_REL_L2 = 0.02
"""The relative L2 error that a long computation in bfloat16 may leave."""
_FINE = 2.0**-20
"""A type whose rounding error is below this is fine, as float32 is."""
_GROUPS = 8
"""A bias is looked for in this many ranges of values, and of each axis."""
_ENOUGH = 80 * _GROUPS
"""This many values show a bias beyond chance."""
_BIAS = 0.55
"""Errors are biased if their mean is this share of their RMS."""
GROSS = 0.1
"""An error of this share of its value is gross, unless the type itself is that coarse."""


def gross_errors(evidence: Evidence) -> Evidence | None:
    """The evidence of just the gross errors, if they stand above noise that mismatches too."""
    statistics, region = evidence.statistics, evidence.region
    if statistics.mismatched < 2 or "other" in evidence.kinds or not evidence.fits_float64:
        return None
    filled = statistics.mismatched >= 0.9 * region.size and region.boxes(1)
    if filled and region.size < evidence.size:
        return None  # Mismatches of noise would lie all over.
    sample = evidence.sample
    level = noise_level(sample)
    if level is None:
        return None
    noise = level * (sample.magnitude + sample.typical)
    # A sample may miss the few mismatches of noise that would blur the region.
    suspect = sample.bad & (sample.error <= noise) if sample.complete else noise > sample.limit
    if not np.count_nonzero(suspect):
        return None
    rtol, atol = tolerances(evidence.elementwise, evidence.one_rounding)
    above_noise = Criterion(
        rtol=max(rtol, level),
        atol=max(atol, level * sample.typical),
        equal_nan=evidence.elementwise.equal_nan,
    )
    gross = evidence.beyond(above_noise)
    return gross if gross and gross.statistics.mismatched < statistics.mismatched else None


def noise_level(sample: Sample) -> float | None:
    """A relative error that no noise reaches, or ``None`` if no errors stand far above the rest."""
    errors = np.sort(_relative_errors(sample)[sample.error > 0])
    fewest = max(_FEWEST, len(errors) // 32)
    if len(errors) <= fewest:
        return None
    # Each error is held against the median of those below it.
    ends = _GAP * errors[np.arange(fewest, len(errors)) // 2]
    gaps = (errors[fewest:] > ends).nonzero()[0]
    if not len(gaps):
        return None
    level = 2 * float(ends[gaps[0]])  # A large tensor's noise reaches further than a sample's.
    return level if level <= _LOUDEST and 2 * level <= errors[-1] else None


def _relative_errors(sample: Sample) -> np.ndarray:
    """Noise grows with a value, but does not vanish with it, so the typical size counts too."""
    return sample.error / np.maximum(sample.magnitude + sample.typical, 5e-324)


def may_be_rounding(statistics: Statistics, rounding: float) -> bool:
    """Whether the statistics are those of rounding errors: small, and either slight or all over.

    ``rounding`` is the relative error of one rounding, or zero between integers.
    """
    worst = statistics.worst
    if worst is None or statistics.nonfinite or statistics.rel_l2 > max(_MAX_REL_L2, rounding):
        return False
    if not rounding:
        return bool(worst.error <= 1)
    share = _worst_share(statistics)
    if share > max(GROSS, 4 * rounding):
        return False
    return _is_slight(share, rounding) or share <= 12 * statistics.rel_l2


def _worst_share(statistics: Statistics) -> float:
    """The worst error as a share of its value, or of the values' RMS if that is larger."""
    assert statistics.worst is not None
    rms = statistics.expected_norm / math.sqrt(statistics.count)
    return float(statistics.worst.error) / max(float(abs(statistics.worst.expected)), rms, 5e-324)


def _is_slight(share: float, rounding: float) -> bool:
    """Whether arithmetic in the tensors' own type could leave a relative error of ``share``."""
    return share <= (1024 if rounding < _FINE else 8) * rounding


def has_only_noise(evidence: Evidence) -> bool:
    """Whether no sampled error is gross. The statistics miss one that large values dwarf."""
    sample, most = evidence.sample, max(GROSS, 4 * evidence.rounding)
    if largest(_relative_errors(sample)[sample.bad]) > most:
        return False
    if noise_level(sample) is not None:
        return False
    if distinct(sample.actual, 2) == 1 and distinct(sample.expected, 4) == 4:
        return False  # Noise does not level values.
    rounding = evidence.rounding
    is_slight = not rounding or _is_slight(_worst_share(evidence.statistics), rounding)
    if is_slight and rounding < _FINE:
        return True  # Long sums drift one way, and so small an error is hardly a fault.
    return (is_slight or _errors_are_random(sample)) and not _is_biased(sample, rounding)


def _is_biased(sample: Sample, rounding: float) -> bool:
    """Whether values of like size or place are mostly off in one direction, by over a rounding.

    One rounding can be common to all, as that of a constant is.
    """
    expected, errors = sample.expected.real, (sample.actual - sample.expected).real
    shown = (np.isfinite(errors) & ((expected != 0) | (errors != 0))).nonzero()[0]
    if len(shown) > _ENOUGH:
        shown = shown[spread(shown.shape, _ENOUGH)]
    expected, sizes = expected[shown], np.maximum(sample.magnitude[shown], sample.typical)
    upward = errors[shown] / np.maximum(sizes, 5e-324)
    outward, squares = upward * np.sign(expected), upward * upward
    for groups in _groupings(sample, shown):
        counts, norms = np.bincount(groups), np.sqrt(np.bincount(groups, squares))
        most = np.maximum(counts * rounding, norms * np.maximum(_BIAS * np.sqrt(counts), 4))
        for signed in (upward, outward):
            if np.count_nonzero(abs(np.bincount(groups, signed)) > most):
                return True
    return False


def _groupings(sample: Sample, shown: np.ndarray) -> Iterator[np.ndarray]:
    """Ways to number the ``shown`` points by group: all in one, by value, and along each axis."""
    expected = sample.expected.real[shown]
    count = len(expected)
    yield np.zeros(count, np.intp)
    if (groups := min(count // 32, _GROUPS)) < 2:
        return
    by_value = np.empty(count, np.intp)
    by_value[expected.argsort()] = np.arange(count) * groups // count
    yield by_value
    for indices, size in zip(sample.points, sample.shape, strict=True):
        yield indices[shown] * groups // size


def _errors_are_random(sample: Sample) -> bool:
    """Whether the errors are like those of a step that was computed in a narrower type.

    Such errors touch most values, and do not drown the differences between values.
    """
    shown = np.isfinite(sample.expected) & ((sample.expected != 0) | (sample.actual != 0))
    expected, sizes = sample.expected[shown].real, _relative_errors(sample)[shown]
    if not len(sizes) or 64 * median(sizes) < largest(sizes):
        return False
    # Errors far above the spread are noise on what is in effect a constant.
    deviation = median(abs(expected - median(expected)))
    return not deviation / 2 < median(sample.error[shown]) < 4 * deviation
