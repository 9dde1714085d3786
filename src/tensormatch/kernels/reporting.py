"""Turns trials into a `KernelReport`. Only the most telling case is explained."""

import cmath
import os
import sys
from collections.abc import Iterator
from typing import Any

from tensormatch.check.assertions import BITWISE, same_bits
from tensormatch.check.comparison import Comparison
from tensormatch.check.reporting import measure
from tensormatch.core.words import counted, listed
from tensormatch.kernels.cases import MOST_CASES
from tensormatch.kernels.inputs import raised
from tensormatch.kernels.outputs import GRADIENT
from tensormatch.kernels.reference import Truth
from tensormatch.kernels.runners.runner import Outputs
from tensormatch.kernels.specification import Specification
from tensormatch.kernels.surveying import Survey
from tensormatch.kernels.trials import Evidence, Trial
from tensormatch.report.details import headline, margin_in_words
from tensormatch.report.entry import Entry
from tensormatch.report.findings import Cause
from tensormatch.report.kernels import CaseResult, Clue, KernelReport

_TRUNCATED = 8
"""Truncation puts an error, or its bias, at less than this many times the limit."""


def report_of(specification: Specification, survey: Survey) -> KernelReport:
    """The report on the survey, which has no clues yet."""
    telling = survey.telling
    entries, notes = _entries(telling)
    margins = [trial.margin for trial in survey.trials if trial.margin is not None]
    return KernelReport(
        entries,
        [*notes, *_notes(specification, survey)],
        msg=specification.options.msg,
        cases=[_result(trial, _symptoms(trial)) for trial in survey.trials],
        margin=max(margins, default=None),
        telling=_result(telling.trial, _symptoms(telling.trial)),
        gradients=[e.path.removeprefix(GRADIENT) for e in entries if e.path.startswith(GRADIENT)],
    )


def add_clues(report: KernelReport, clues: list[Clue]) -> None:
    """Add the clues, and withdraw a guess that the experiments refute.

    NaN in a result looks unwritten, also where it comes from an overflow or from a guard.
    """
    report.clues = clues
    kinds = {clue.kind for clue in clues}
    if "unwritten" not in kinds and kinds & {"values", "layout", "out_of_bounds"}:
        for entry in report.entries:
            entry.causes = [cause for cause in entry.causes if not _is_unwritten_nan(cause)]


def _is_unwritten_nan(cause: Cause) -> bool:
    return cause.kind == "unwritten" and not cmath.isfinite(cause.parameters.get("value", 0))


def add_smallest(report: KernelReport, specification: Specification, smallest: Evidence) -> None:
    trial, case = smallest.trial, smallest.trial.case
    detail = _symptoms(trial)
    if trial.wrong and smallest.verdict is not None:
        worst = smallest.verdict.measured().report.entries[0]
        is_measured = worst.margin is not None and worst.problems == ["values"]
        fault = margin_in_words(worst) if is_measured else headline(worst)
        detail = f"in {worst.path}, {fault}" if worst.path else fault
    report.smallest = _result(trial, detail)
    sizes: dict[str, Any] = {"sizes": {name: [size] for name, size in case.sizes.items()}}
    if 0 in case.sizes.values():  # The typical size cannot be 0.
        sizes["sizes"] = {
            n: [s] if s else [specification.typical[n], 0] for n, s in case.sizes.items()
        }
    report.repeat = sizes | {"dtype": case.dtype.name, "seed": specification.seed}


def comparison_of(evidence: Evidence) -> Comparison | None:
    """The tensors of a failure that are worth saving."""
    if evidence.trial.wrong and evidence.verdict is not None:
        return evidence.verdict.comparison
    return Comparison(*evidence.changed, BITWISE) if evidence.trial.mutated else None


def _entries(evidence: Evidence) -> tuple[list[Entry], list[str]]:
    """An entry for each result, changed input, stray write or exception; and the notes on them."""
    trial, entries, notes = evidence.trial, [], []
    if trial.mutated:
        for entry in measure(Comparison(*evidence.changed, BITWISE)).explained().entries:
            entry.notes.append("this is an input, after the kernel ran and before")
            entries.append(entry)
    for owner, text in trial.overruns:
        entries.append(entry := Entry(owner or "kernel"))
        entry.fail("memory", text)
    if trial.error is not None:
        entries.append(entry := Entry("kernel"))
        entry.fail("exception", f"raised {raised(trial.error)}")
    if evidence.verdict is not None:
        report = evidence.verdict.measured().explained()
        entries = report.entries + entries if trial.wrong else entries + report.entries
        notes = report.notes
    return sorted(entries, key=lambda entry: entry.ok), notes


def _notes(specification: Specification, survey: Survey) -> Iterator[str]:
    telling, trials = survey.telling, survey.trials
    if survey.left_out:
        yield f"{counted(survey.left_out, 'more case')} would not fit into {MOST_CASES} runs"
    if not telling.trial.failed:
        return
    crash = next((trial for trial in trials if trial.failed and trial.error), None)
    if crash is not None and crash.error is not None and telling.trial.error is None:
        yield f"at {crash.case}, the kernel raised {raised(crash.error)}"
    wrong = dict.fromkeys(trial.case.dtype.name for trial in trials if trial.failed)
    ran = dict.fromkeys(trial.case.dtype.name for trial in trials)
    if right := [name for name in ran if name not in wrong]:
        yield f"the kernel is wrong in {listed(wrong)}, and right in {listed(right)}"
    if telling.truth is not None and telling.outputs is not None and telling.trial.wrong:
        yield from _setup_notes(specification, telling.trial, telling.outputs, telling.truth)


def _setup_notes(
    specification: Specification, trial: Trial, outputs: Outputs, truth: Truth
) -> Iterator[str]:
    """What may explain wrong results without a fault in the kernel's arithmetic."""
    if truth.is_random:
        yield "the reference draws random numbers, which the kernel has to draw in the same way"
    if trial.case.dtype.name == "bfloat16" and trial.excess < _TRUNCATED and _interprets_triton():
        yield "Triton's interpreter truncates to bfloat16 where a GPU rounds; check float16 in it"
    if outputs.detached and any(path.startswith(GRADIENT) for path in trial.wrong):
        yield "no output of the kernel requires grad; does it lack a torch.autograd.Function?"
    ours, theirs = outputs.weights, truth.baseline.weights
    shared = [name for name in ours if name in theirs]
    if unequal := [n for n in shared if not same_bits(ours[n], theirs[n])]:
        yield f"the two modules hold different values in {unequal[0]}; was it meant to be copied?"
    if not set(trial.wrong).isdisjoint(specification.mutates):
        yield "an input in mutates is compared with what the reference leaves in its own copy"


def _interprets_triton() -> bool:
    return "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") == "1"


def _symptoms(trial: Trial) -> str | None:
    if trial.error is not None:
        return str(trial.error) if trial.status == "skipped" else raised(trial.error)
    symptoms = [overrun.text for overrun in trial.overruns]
    if trial.mutated:
        symptoms.insert(0, f"the kernel changes {listed(trial.mutated)}")
    if trial.wrong:
        symptoms.insert(0, f"wrong {listed(path or 'output' for path in trial.wrong)}")
    return "; ".join(symptoms) or None


def _result(trial: Trial, detail: str | None) -> CaseResult:
    case = trial.case
    sizes, dtype = dict(case.sizes), case.dtype.name
    return CaseResult(sizes, dtype, *case.variation, trial.status, trial.margin, detail)
