"""Finds the smallest case that still shows a fault."""

from collections.abc import Iterator
from dataclasses import replace

from tensormatch.kernels.trials import Evidence, Harness, Trial

_CLEAR = 2
"""An error must stay this many times its limit, lest the smaller case pass on another machine."""


def smallest(harness: Harness, telling: Evidence) -> Evidence:
    """Shrink one axis after another, for as long as the kernel fails in the same way."""
    best, least_excess = telling, min(_CLEAR, telling.trial.excess)
    for name in telling.trial.case.sizes:
        for size in _smaller(harness, best.trial, name):
            found = harness.experiment(replace(best.trial.case.resized(name, size), attempt=0))
            if found.trial.fails_like(telling.trial) and found.trial.excess >= least_excess:
                best = found
                break
    return best


def _smaller(harness: Harness, trial: Trial, name: str) -> Iterator[int]:
    """The sizes to try, in rising order, without those that are known to pass."""
    current, listed = trial.case.sizes[name], harness.specification.listed.get(name)
    typical = harness.specification.typical
    along = [
        each
        for each in harness.trials
        if each.case.is_plain and {**each.case.sizes, name: typical[name]} == typical
    ]
    failing = {each.case.sizes[name] for each in along if each.fails_like(trial)}
    passing = {each.case.sizes[name] for each in along if each.passed} - failing
    ladder = {1, *((1 << bits) + 1 for bits in range(current.bit_length()))}
    if trial.case.is_plain and failing:
        ladder = (ladder - passing) | failing
    return (size for size in sorted(listed or ladder) if 0 < size < current)
