"""Clues from guarded memory: ``mutated``, ``out_of_bounds`` and ``unwritten``."""

from collections.abc import Iterator
from dataclasses import replace

from tensormatch.kernels.cases import ALLOCATIONS
from tensormatch.kernels.clues.reruns import same_results
from tensormatch.kernels.trials import Evidence, Harness, Trial
from tensormatch.report.kernels import Clue


def writes(survey: list[Trial]) -> Iterator[Clue]:
    """The inputs that changed, and the guards that were written, each at its first case."""
    found: dict[tuple[str, str | None], Clue] = {}
    for trial in survey:
        for label in trial.mutated:
            text = (
                f"the kernel changes its input {label} (at {trial.case}); "
                f"if it may, pass mutates=[{label!r}]"
            )
            found.setdefault(("mutated", label), Clue("mutated", label, None, text))
        for owner, text in trial.overruns:
            clue = Clue("out_of_bounds", owner, None, f"{text} (at {trial.case})")
            found.setdefault(("out_of_bounds", owner), clue)
    return iter(found.values())


def reads(harness: Harness, telling: Evidence, steady: bool) -> Iterator[Clue]:
    """Put zeros in place of each poison, and see whether the results depend on it."""
    trial, case = telling.trial, telling.trial.case
    if not (harness.runner.has_strides and trial.wrong):
        return

    def effect(*cleared: str) -> str | None:
        found = harness.experiment(replace(case, cleared=frozenset(cleared)))
        if found.verdict is not None and not found.trial.wrong:
            return "are right"
        # A kernel that ignores strides reads the gaps too, but that is a clue about layout.
        changes = steady and case.strides is None and found.verdict is not None
        return "change" if changes and not same_results(telling, found) else None

    labels = list(dict.fromkeys(harness.inputs(case).labels.values()))
    if not effect(*labels, ALLOCATIONS):
        return
    for label in labels:
        if how := effect(label):
            text = (
                f"the kernel reads memory beside {label}: at {case}, its results {how} "
                "when that memory holds zeros"
            )
            yield Clue("out_of_bounds", label, None, text)
    if how := effect(ALLOCATIONS):
        text = (
            f"part of a tensor that the kernel allocates is never written: at {case}, "
            f"its results {how} when new memory holds zeros"
        )
        yield Clue("unwritten", None, None, text)
