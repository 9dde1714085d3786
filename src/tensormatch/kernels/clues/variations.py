"""Clues from which cases of the survey fail: ``layout``, ``values`` and ``gradient``."""

from collections.abc import Iterator
from dataclasses import replace

from tensormatch.core.words import listed
from tensormatch.kernels.cases import UPSTREAM, Case
from tensormatch.kernels.outputs import GRADIENT
from tensormatch.kernels.trials import Harness, Trial, trial_of
from tensormatch.report.kernels import Clue

_CONTRAST = 2
"""An error that is near its limit in every case passes some by chance, whatever was varied."""
_MOST_INPUTS = 4
"""The most inputs that are tried one by one for the values that break a kernel."""
_MOST_WEIGHTS = 16
"""The most constant weights that are varied one by one."""


def layouts(survey: list[Trial]) -> Iterator[Clue]:
    stridings: dict[str, list[str]] = {}
    for trial in _against_a_right_plain_case(survey):
        if (strides := trial.case.strides) is not None:
            stridings.setdefault(strides.path, []).append(strides.striding)
    for path, ways in stridings.items():
        text = (
            f"right when {path} is contiguous, wrong when it is "
            f"{listed(dict.fromkeys(ways), 'or')}: are its strides ignored?"
        )
        yield Clue("layout", None if path == UPSTREAM else path, None, text)


def values(harness: Harness, survey: list[Trial]) -> Iterator[Clue]:
    failures = [trial for trial in _against_a_right_plain_case(survey) if trial.case.values]
    if not failures:
        return
    changes = dict.fromkeys(trial.case.values.text for trial in failures if trial.case.values)
    worst = max(failures, key=lambda trial: trial.excess)
    assert worst.case.values is not None
    labels = list(harness.specification.drawn)
    alone = labels
    if len(labels) > 1:
        cases = {x: replace(worst.case, values=worst.case.values._replace(only=x)) for x in labels}
        alone = [x for x in labels[:_MOST_INPUTS] if harness.experiment(cases[x]).trial.failed]
    text = f"right for standard normal values, wrong for those {listed(changes, 'or')}"
    if alone and len(labels) > 1:
        text += f"; {listed(alone, 'or')} {worst.case.values.text} is enough"
    yield Clue("values", alone[0] if len(alone) == 1 else None, None, text)


def redrawn(survey: list[Trial]) -> Iterator[Clue]:
    if any(trial.case.redraw for trial in _against_a_right_plain_case(survey)):
        text = (
            "right for the first random values, wrong for others of the same sizes: "
            "does it take a rare value, or is something kept from an earlier call?"
        )
        yield Clue("values", None, None, text)


def weights(harness: Harness, survey: list[Trial]) -> Iterator[Clue]:
    cases = (t.case for t in _against_a_right_plain_case(survey) if t.case.constants)
    if (case := next(cases, None)) is None:
        return
    for each in case.constants[:_MOST_WEIGHTS]:
        if harness.outcome(replace(case, constants=(each,))).failed:
            names = listed(each.ours)
            text = f"right only while all of {names} is {each.value:g}: is it ignored or misread?"
            yield Clue("values", each.ours[0], None, text)
            return
    yield Clue("values", None, None, "right only while the constant weights stay as they are")


def gradients(telling: Trial) -> Iterator[Clue]:
    if all(path.startswith(GRADIENT) for path in telling.wrong):
        for label in (path.removeprefix(GRADIENT) for path in telling.wrong):
            text = f"the outputs are right, and the gradient of {label} is not (at {telling.case})"
            yield Clue("gradient", label, None, text)


def _against_a_right_plain_case(survey: list[Trial]) -> Iterator[Trial]:
    """The failures that are clearly worse than a passing plain case of their type and sizes."""
    for trial in (trial for trial in survey if trial.failed):
        control = trial_of(Case(trial.case.dtype, trial.case.sizes), survey)
        if control and control.passed and trial.excess > _CONTRAST * (control.margin or 0):
            yield trial
