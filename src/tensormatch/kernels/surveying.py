"""Runs the cases that every check tries, and keeps the tensors of only the most telling one."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tensormatch.core.errors import Error
from tensormatch.core.words import listed
from tensormatch.kernels.cases import UPSTREAM, planned
from tensormatch.kernels.constants import Constant
from tensormatch.kernels.outputs import GRADIENT, numeric_view, unreturned
from tensormatch.kernels.refusals import Refusals
from tensormatch.kernels.sharing import constants_of
from tensormatch.kernels.specification import Given
from tensormatch.kernels.trials import REFUSALS, Evidence, Harness, Trial

_ENOUGH_VALUES = 256
"""With fewer, few causes can be told from chance."""
_CLEAR_FAILURE = 10


class Survey(NamedTuple):
    trials: list[Trial]
    telling: Evidence
    """The failure that is best to explain or, if there is none, the typical case."""
    left_out: int
    """How many more cases there would be without a limit."""
    unshared: tuple[Constant, ...] = ()
    """The reference's constant weights that no case varies."""
    blind_spot: str | None = None
    """What the kernel's refusals have left untried."""


def survey(harness: Harness, advance: Callable[[int, int], None]) -> Survey:
    """Raises `Error` if the typical case shows that the check would mean nothing."""
    specification = harness.specification
    ranks, constants = _ranks(harness), constants_of(harness)
    cases, left_out = planned(specification, ranks, constants.shared)
    harness.on_run = lambda runs: advance(runs, len(cases))
    if harness.runner.has_buffers or (specification.grad and specification.mutates):
        # This also teaches the runner which buffers the reference overwrites.
        first = harness.reference.truth(cases[0], harness.inputs(cases[0]))
        harness.source.unreturned = unreturned(first.baseline)
    telling = harness.run(cases[0])
    _validate(harness, telling)
    trials = [telling.trial]
    if isinstance(telling.trial.error, REFUSALS):
        return Survey(trials, telling, 0)
    draws_numbers = telling.truth is not None and telling.truth.is_random
    refusals = Refusals(specification, trials)
    for case in chain.from_iterable(map(refusals.in_place_of, cases[1:])):
        if not harness.runs_left:
            break
        if not harness.growth.allows(case.sizes):
            continue
        if draws_numbers and case.strides is not None:  # Dropout draws in the order of memory.
            continue
        # The user can foresee and rule out single sizes only, so a reference may refuse the rest.
        is_mixed = len(case.resized_axes(specification.typical)) > 1
        may_be_refused = case.values or case.constants or is_mixed or case not in cases
        found = harness.experiment(case) if may_be_refused else harness.run(case)
        trials.append(found.trial)
        # On a broken device, the tensors of an earlier failure cannot be read any more.
        if harness.broken or _interest(harness, found) > _interest(harness, telling):
            telling = found
        del found  # Its tensors go before the next case makes its own.
    if harness.judge.doubt and not telling.trial.failed:
        raise Error(harness.judge.doubt)
    return Survey(trials, telling, left_out, constants.unshared, refusals.blind_spot())


def failing_without_gradients(harness: Harness) -> Harness | None:
    """A harness for ``grad=False``, if the kernel takes another path for inference, a wrong one."""
    specification = replace(harness.specification, grad=False)
    other = Harness(specification, harness.runner)
    other.runs = harness.runs
    varied = [trial.case for trial in harness.trials if trial.case.constants]
    trials = [other.experiment(case).trial for case in (other.typical, *varied[:1])]
    harness.runs = other.runs
    return other if any(trial.failed and trial.error is None for trial in trials) else None


def _ranks(harness: Harness) -> dict[str, int]:
    """The number of axes of each input whose strides may vary."""
    specification, runner = harness.specification, harness.runner
    inputs = harness.inputs(harness.typical)
    for label in specification.mutates:
        if label not in inputs.labels.values():
            raise Error(f"mutates names {label!r}, which holds no array of the backend")
    if not runner.has_strides:
        return {}
    ranks = {
        path: array.ndim
        for path, array in inputs.arrays.items()
        # A callable that chooses its strides, as for a column-major operand, needs them.
        if not isinstance(specification.inputs[inputs.labels[path]], Given)
        and runner.placement(array) is None
    }
    return ranks | ({UPSTREAM: 2} if specification.grad else {})


def _validate(harness: Harness, typical: Evidence) -> None:
    if typical.verdict is None or typical.truth is None:
        return
    specification, baseline = harness.specification, typical.truth.baseline
    if specification.grad and not baseline.gradients:
        raise Error("grad=True needs an input that is given by its axes, or a module's parameters")
    if specification.grad and not any(
        p.startswith(GRADIENT) for p in typical.verdict.sides.baseline
    ):
        raise Error(
            "grad=True has no gradient to compare: no input is given by its axes, and the kernel "
            "takes none of the reference's parameters"
        )
    pairing = typical.verdict.comparison.pairing
    lone = [*pairing.missing(), *pairing.unexpected()]
    if lone := [p for p in lone if p.startswith(GRADIENT) and p in typical.trial.wrong]:
        raise Error(
            f"only one module has a parameter for {listed(lone)}; pair them with rename_keys, "
            "or leave them out with exclude"
        )
    if typical.truth.is_random and typical.verdict.weak:
        raise Error(
            "the reference draws random numbers, as dropout does, and they differ between its "
            "runs in two types; pass them as an input, or call eval() on a module"
        )


def _interest(harness: Harness, evidence: Evidence) -> tuple[float, ...]:
    """A key that ranks failures. The user knows the typical case best."""
    trial, verdict = evidence.trial, evidence.verdict
    if not trial.failed:
        return (0,)
    is_typical = trial.case.is_plain and trial.case.sizes == harness.specification.typical
    views = [numeric_view(verdict.sides.actual.get(path)) for path in trial.wrong if verdict]
    count = max((view.size for view in views if view), default=0)
    enough, clear = min(count, _ENOUGH_VALUES), min(trial.excess, _CLEAR_FAILURE)
    return 1, is_typical and trial.error is not None, bool(count), is_typical, enough, clear
