"""Runs the same inputs again: the ``flaky`` clue."""

from dataclasses import replace
from typing import NamedTuple

from tensormatch.check.assertions import same_bits
from tensormatch.kernels.trials import Evidence, Harness, Trial
from tensormatch.report.kernels import Clue

_FIRST_ATTEMPT = 100
"""Beyond those of the survey."""
_STEADY_RERUNS, _UNSTEADY_RERUNS, _PASSING_RERUNS = 6, 20, 3


class Repeats(NamedTuple):
    clue: Clue | None
    steady: bool
    """Whether the same inputs always gave the same bits."""


def repeat(harness: Harness, survey: list[Trial], telling: Evidence) -> Repeats:
    """Rerun the failure until it passes, and a case that passed until it fails."""
    failed, steady = telling.trial, True
    for rerun in range(_UNSTEADY_RERUNS):
        if _flaky(harness, failed) or (steady and rerun == _STEADY_RERUNS):
            break
        again = harness.experiment(replace(failed.case, attempt=_FIRST_ATTEMPT + rerun))
        steady = steady and same_results(telling, again)
    clue = _flaky(harness, failed)
    passed = next((trial for trial in survey if trial.passed), None)
    for rerun in range(_PASSING_RERUNS):
        if clue is None and passed is not None:
            harness.experiment(replace(passed.case, attempt=_FIRST_ATTEMPT + rerun))
            clue = _flaky(harness, passed)
    return Repeats(clue, steady)


def same_results(one: Evidence, other: Evidence) -> bool:
    if one.verdict is None or other.verdict is None:
        return one.verdict is other.verdict
    ours, theirs = one.verdict.sides.actual, other.verdict.sides.actual
    return not (ours or theirs) or same_bits(ours, theirs)


def _flaky(harness: Harness, trial: Trial) -> Clue | None:
    case = replace(trial.case, attempt=0)
    runs = [each for each in harness.trials if replace(each.case, attempt=0) == case]
    passes, failures = sum(run.passed for run in runs), sum(run.failed for run in runs)
    if not (passes and failures):
        return None
    return Clue(
        "flaky",
        None,
        None,
        f"the same inputs ({case}) passed on {passes} of {passes + failures} runs: "
        "a race, or state that is kept between calls?",
    )
