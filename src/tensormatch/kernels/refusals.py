"""What to try in place of sizes that the kernel refuses, as one that needs aligned rows does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensormatch.core.words import listed
from tensormatch.kernels.cases import Case, alignment_of
from tensormatch.kernels.specification import Specification
from tensormatch.kernels.trials import Trial, trial_of

_ALIGNMENTS = 8, 16, 32, 64
"""What vector loads and tensor cores ask of a size."""


class Refusals:
    """Learns from the ``trials`` of a survey, as they are added, which sizes a kernel takes."""

    def __init__(self, specification: Specification, trials: Sequence[Trial]) -> None:
        self._typical, self._listed = specification.typical, specification.listed
        self._trials = trials

    def in_place_of(self, wanted: Case) -> Iterator[Case]:
        """The cases to run, up to the first that the kernel takes. It skips those that have run."""
        for case in self._choices(wanted):
            if trial_of(case, self._trials) is None:
                yield case
            if not self._is_refused(case):
                return

    def blind_spot(self) -> str | None:
        """A warning, if the kernel ran at only one size of an axis that should have varied."""
        refused = (trial.case for trial in self._trials if trial.status == "refused")
        tried = {name for case in refused for name in case.resized_axes(self._typical)}
        free = (name for name in self._typical if name not in self._listed)
        if not (stuck := [name for name in free if name in tried and not self._taken(name)]):
            return None
        return (
            f"the kernel refused every other size of {listed(stuck)}, so a fault at another would "
            f"pass; list those that it takes, as in {stuck[0]!r}: [{self._typical[stuck[0]]}]"
        )

    def _choices(self, wanted: Case) -> Iterator[Case]:
        axes = wanted.resized_axes(self._typical)
        if wanted.is_plain and len(axes) == 1:
            yield wanted
            yield from (wanted.resized(axes[0], n) for n in self._aligned(axes[0], wanted))
            return
        case = wanted  # Each size of a mix gives way to the nearest that the kernel takes alone.
        for name in axes:
            smaller = (size for size in self._taken(name) if size <= wanted.sizes[name])
            case = case.resized(name, max(smaller, default=self._typical[name]))
        # A kernel may refuse a mix of sizes, though it takes each.
        for name in axes[:-1]:
            if wanted.is_plain:
                yield case
            if not self._is_refused(replace(case, values=None, strides=None)):
                break
            case = case.resized(name, self._typical[name])
        yield case

    def _aligned(self, name: str, case: Case) -> Iterator[int]:
        """The nearest multiples of each alignment, on the same side of the typical size."""
        size, typical = case.sizes[name], self._typical[name]
        steps = [*_ALIGNMENTS, alignment_of(typical)]
        # A size that the kernel takes shows its alignment, unless it is a power of two.
        if telling := [alignment_of(n) for n in self._taken(name) if n.bit_count() > 1]:
            steps = [min(telling)]
        for step in () if name in self._listed else steps:
            if typical % step == 0:
                yield max(size // step, 1) * step if size < typical else -(-size // step) * step

    def _taken(self, name: str) -> set[int]:
        """The other sizes of one axis that the kernel has run at."""
        ran = (trial.case for trial in self._trials if trial.passed or trial.failed)
        return {case.sizes[name] for case in ran} - {self._typical[name]}

    def _is_refused(self, case: Case) -> bool:
        trial = trial_of(case, self._trials)
        return trial is not None and trial.status == "refused"
