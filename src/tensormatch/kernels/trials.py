"""`Harness`: runs the kernel on one case in guarded memory, and keeps a `Trial` of each run."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensormatch.check.assertions import same_bits
from tensormatch.core.boxes import Shape
from tensormatch.core.errors import Error
from tensormatch.core.view import Array
from tensormatch.kernels.cases import ALLOCATIONS, UPSTREAM, Case
from tensormatch.kernels.growth import Growth
from tensormatch.kernels.inputs import Inputs, Source
from tensormatch.kernels.judging import Judge, Verdict
from tensormatch.kernels.memory.guarded import Filler, Guarded, filler_word, placed
from tensormatch.kernels.outputs import Results, numeric_view, results_of
from tensormatch.kernels.reference import Reference, Truth
from tensormatch.kernels.runners.runner import Arrays, Outputs, Runner
from tensormatch.kernels.running.generators import forked_generators
from tensormatch.kernels.specification import Specification
from tensormatch.report.kernels import Status

MOST_RUNS = 200
REFUSALS = AssertionError, ValueError, NotImplementedError
_OVERWRITES_UPSTREAM = (
    "the backward pass overwrites its upstream gradient, which is wrong wherever another branch "
    "shares that, as a residual connection does"
)


class Overrun(NamedTuple):
    """A write outside a tensor."""

    input: str | None
    """The label of the input, or ``None`` for a tensor that the kernel allocated."""
    text: str


@dataclass
class Trial:
    """What happened in one case. It holds no tensors."""

    case: Case
    status: Status
    error: Exception | None = None
    """What the kernel raised, or why the case was skipped."""
    wrong: list[str] = field(default_factory=list)
    """The paths of the wrong results."""
    mutated: list[str] = field(default_factory=list)
    """The labels of the inputs that changed, although they are not in ``mutates``."""
    overruns: list[Overrun] = field(default_factory=list)
    margin: float | None = None
    biased: bool = False

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def excess(self) -> float:
        """How many times its limit the error of a failure is."""
        return self.margin if self.wrong and self.margin is not None else math.inf

    def fails_like(self, other: "Trial") -> bool:
        """Whether both failed with a symptom in common."""
        return self.failed and bool(
            (self.error is not None and type(self.error) is type(other.error))
            or set(self.wrong) & set(other.wrong)
            or set(self.mutated) & set(other.mutated)
            or (self.overruns and other.overruns)
        )


def trial_of(case: Case, trials: Iterable[Trial]) -> Trial | None:
    """The first of the trials that ran this case."""
    return next((trial for trial in trials if trial.case.repeats(case)), None)


class Evidence(NamedTuple):
    """A trial with its tensors. Few of these exist at a time."""

    trial: Trial
    verdict: Verdict | None = None
    changed: tuple[Arrays, Arrays] = ({}, {})
    """The mutated inputs after the run, and before it."""
    outputs: Outputs | None = None
    truth: Truth | None = None


class _Pass(NamedTuple):
    outputs: Outputs
    verdict: Verdict


@dataclass
class _Latest:
    """What the next case can reuse, if it has the same values."""

    case: Case
    inputs: Inputs
    truth: Truth | None = None
    passed: _Pass | None = None


class Harness:
    """Runs the cases of one check."""

    def __init__(self, specification: Specification, runner: Runner) -> None:
        self.specification, self.runner = specification, runner
        self.source = Source(specification, runner)
        self.reference = Reference(specification, runner, self.source)
        self.typical = Case(specification.dtypes[0], specification.typical)
        """The typical case of the first dtype."""
        self.trials: list[Trial] = []
        self.runs = 0
        self.on_run: Callable[[int], None] = lambda runs: None
        self.broken: Trial | None = None
        """The run that left the device unusable, as an illegal address does."""
        self.caution: str | None = None
        """What the kernel was seen to do that is right alone, but may be wrong in a model."""
        self.judge = Judge(specification, self.source, self.reference)
        self._latest: _Latest | None = None
        self.growth = Growth(specification)

    @property
    def runs_left(self) -> int:
        return 0 if self.broken else MOST_RUNS - self.runs

    def run(self, case: Case) -> Evidence:
        """Run and judge one case. Raises `Error` if an input or the reference fails."""
        inputs = self.inputs(case)
        trial = Trial(case, "failed")
        outputs, after = self._run_kernel(trial, inputs)
        typical = Case(case.dtype, self.specification.typical)  # Its reruns vary nothing either.
        is_typical = case.content == typical.content and case.strides is None
        if isinstance(trial.error, REFUSALS) and not is_typical and not self.broken:
            trial.status = "refused"
        if trial.error and (not trial.failed or any(t.failed and t.error for t in self.trials)):
            trial.error.__traceback__ = None  # Its frames hold tensors. Only the first is shown.
        evidence = Evidence(trial)
        if trial.failed and not self.broken:  # The kernel is not blamed where the reference fails.
            truth = self._truth(case, inputs)
            if outputs is not None:
                evidence = self._judged(trial, inputs, outputs, truth)
                evidence = evidence._replace(changed=(after, {p: inputs.arrays[p] for p in after}))
        self.trials.append(trial)
        return evidence

    def experiment(self, case: Case) -> Evidence:
        """Like `run`, but a case that cannot be run, or is over the budget, is skipped."""
        if not self.runs_left or not self.growth.allows(case.sizes):
            return Evidence(Trial(case, "skipped"))
        try:
            return self.run(case)
        except Error as error:
            return Evidence(Trial(case, "skipped", error))

    def outcome(self, case: Case) -> Trial:
        """The trial of a case, which is run only if it has not been."""
        return trial_of(case, self.trials) or self.experiment(case).trial

    def observe(self, case: Case) -> tuple[Results, Results] | None:
        """The kernel's results and the exact ones, unjudged; or ``None`` if either fails."""
        if not self.runs_left:
            return None
        try:
            inputs = self.inputs(case)
            outputs, _ = self._run_kernel(Trial(case, "failed"), inputs)
            if outputs is None:
                return None
            exact = self.reference.exact(case, inputs)
        except Error:
            return None
        in_place = not (outputs.returned and exact.returned)
        return results_of(outputs, in_place), results_of(exact, in_place)

    def inputs(self, case: Case) -> Inputs:
        if self._latest is None or self._latest.case.content != case.content:
            self._latest = None  # The former tensors go first.
            self._latest = _Latest(case, self.source.inputs(case))
        return self._latest.inputs

    def _truth(self, case: Case, inputs: Inputs) -> Truth:
        assert self._latest is not None
        if self._latest.truth is None or self._latest.truth.is_random:
            self._latest.truth = self.reference.truth(case, inputs)
        return self._latest.truth

    def _judged(self, trial: Trial, inputs: Inputs, outputs: Outputs, truth: Truth) -> Evidence:
        case = trial.case
        assert self._latest is not None
        passed = self._latest.passed
        if passed is not None and not truth.is_random and self._repeats(outputs, passed.outputs):
            verdict = passed.verdict
        else:
            verdict = self.judge.judge(case, inputs, outputs, truth)
            if not verdict.wrong:
                self._latest.passed = _Pass(outputs, verdict)
        trial.wrong, trial.margin, trial.biased = verdict.wrong, verdict.margin, verdict.biased
        if not (trial.wrong or trial.mutated or trial.overruns):
            trial.status = "passed"
        tensors = {f"input {path}": array for path, array in inputs.arrays.items()}
        views = {p: numeric_view(x) for p, x in (tensors | verdict.sides.baseline).items()}
        self.growth.note(case.sizes, {path: view.size for path, view in views.items() if view})
        return Evidence(trial, verdict, outputs=outputs, truth=truth)

    def _repeats(self, outputs: Outputs, former: Outputs) -> bool:
        """Whether two runs gave the same bits, which is far quicker to tell than a verdict."""
        options = self.specification.options
        if options.check_stride or options.check_layout or options.overrides:
            return False
        ours, theirs = (results_of(each, in_place=False) for each in (outputs, former))
        return bool(ours) and same_bits(ours, theirs)

    def _run_kernel(self, trial: Trial, inputs: Inputs) -> tuple[Outputs | None, Arrays]:
        """Note in ``trial`` what the kernel did. Returns its outputs and the inputs it changed."""
        case, runner = trial.case, self.runner
        guards: dict[str, Guarded] = {}
        copies = self._copies(case, inputs, guards)
        call = self.source.call(case, inputs, copies, of_kernel=True)
        if case.strides is not None and case.strides.path == UPSTREAM:
            call = call._replace(upstream=lambda shapes: self._strided_upstream(case, shapes))
        self.runs += 1
        try:
            with (
                forked_generators(runner.device, self.source.run_seed(case)),
                np.errstate(all="ignore"),
                runner.watching("zero" if ALLOCATIONS in case.cleared else case.filler) as strays,
            ):
                outputs = runner.call(self.specification.kernel, call)
        except Exception as error:
            trial.error = error
            self._test_device(trial)
            return None, {}
        finally:
            self.on_run(self.runs)
        # A later run may reuse a buffer of the kernel's, and `_inspect` overwrites inputs.
        kept = outputs._replace(
            returned=self._snapshots(outputs.returned),
            mutated=self._snapshots(outputs.mutated),
            gradients=self._snapshots(outputs.gradients),
        )
        if outputs.overwrote_upstream:
            self.caution = _OVERWRITES_UPSTREAM
        trial.overruns = [Overrun(None, text) for text in strays]
        changed = self._inspect(trial, inputs, copies, guards, call.mutable)
        return kept, changed

    def _snapshots(self, arrays: Arrays) -> Arrays:
        return {path: self.runner.snapshot(array) for path, array in arrays.items()}

    def _copies(self, case: Case, inputs: Inputs, guards: dict[str, Guarded]) -> Arrays:
        """The kernel's own copies of the inputs. Adds those that are guarded to ``guards``."""
        runner, copies = self.runner, {}
        for number, (path, array) in enumerate(inputs.arrays.items()):
            if not runner.has_strides or 0 in array.shape:
                copies[path] = runner.cast(array, runner.dtype_of(array))
                continue
            filler: Filler = "zero" if inputs.labels[path] in case.cleared else case.filler
            guards[path], copies[path] = self._guarded(case, path, array, filler, number)
        return copies

    def _guarded(
        self, case: Case, path: str, array: Array, filler: Filler, number: int
    ) -> tuple[Guarded, Array]:
        runner, shape = self.runner, tuple(array.shape)
        dtype, strides = runner.dtype_of(array), case.strides
        striding = strides.striding if strides is not None and strides.path == path else None
        placement = (None if striding else runner.placement(array)) or placed(shape, striding)
        guarded = Guarded(dtype, shape, placement, runner.framework.name, runner.device_of(array))
        guarded.surround(filler_word(dtype, filler, number))
        copy = guarded.lend()
        runner.write(copy, array)
        return guarded, copy

    def _strided_upstream(self, case: Case, shapes: Mapping[str, Shape]) -> Arrays:
        gradients = self.source.upstream(shapes, case.dtype)
        return {
            path: array if 0 in array.shape else self._guarded(case, UPSTREAM, array, "nan", -2)[1]
            for path, array in gradients.items()
        }

    def _inspect(
        self,
        trial: Trial,
        inputs: Inputs,
        copies: Arrays,
        guards: dict[str, Guarded],
        mutable: list[str],
    ) -> Arrays:
        """Note changed inputs and stray writes in ``trial``. Returns the changed inputs."""
        runner, changed = self.runner, {}
        for path, copy in copies.items():
            label = inputs.labels[path]
            if path not in mutable and not runner.same_bits(copy, inputs.arrays[path]):
                changed[path] = runner.snapshot(copy)
                if label not in trial.mutated:
                    trial.mutated.append(label)
            if (guarded := guards.get(path)) is not None:
                where = guarded.stray_writes() or (guarded.gaps_changed() and "between the values")
                if where:
                    trial.overruns.append(Overrun(label, f"the kernel writes {where} of {path}"))
        return changed

    def _test_device(self, trial: Trial) -> None:
        try:
            self.runner.wait()
        except Exception:
            self.broken = trial
