"""What a check is about: two numbers, two tensors, or two containers.

Each gives its verdict by the least work, a full report, and a copy of itself whose report can be
built later. The heavier modules load only when they are needed.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tensormatch.backends import tensor_of
from tensormatch.check import quick, scalars
from tensormatch.check.copies import copies
from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.check.weakness import Weak, weak_in
from tensormatch.core.dtypes import DType
from tensormatch.core.view import View

if TYPE_CHECKING:
    from tensormatch.check.comparison import Comparison
    from tensormatch.report.model import Report


class Subject(Protocol):
    def passes(self, weak: Weak | None) -> bool:
        """The verdict. Adds each weak check of a pass to ``weak``."""

    def report(self) -> "Report": ...

    def copied(self) -> "Subject | None":
        """One that no later change to the operands can affect, if that is cheap to make."""


def subject_of(actual: Any, expected: Any, options: Options) -> Subject:
    if not options.by_path:
        if dtype := scalars.common_type(actual, expected, options):
            return _Numbers(actual, expected, dtype, options)
        if tensors := _tensors(actual, expected, options):
            return tensors
    from tensormatch.check.comparison import Comparison

    return _Containers(Comparison(actual, expected, options))


def _tensors(actual: Any, expected: Any, options: Options) -> "_Tensors | None":
    """``None`` unless each operand is one tensor. A `Comparison` then says what is amiss."""
    if not ((a := tensor_of(actual)) and (e := tensor_of(expected))):
        return None
    mask, baseline, names = options.mask, options.baseline, options.names
    if mask is not None and not (mask := tensor_of(mask)):
        return None
    if baseline is not None and not (baseline := tensor_of(baseline)):
        return None
    if names is not None and len(names) not in (len(a.shape), len(e.shape)):
        return None
    return _Tensors(a, e, options, mask, baseline)


class _Numbers(NamedTuple):
    actual: Any
    expected: Any
    dtype: DType
    options: Options

    def passes(self, weak: Weak | None) -> bool:
        verdict = scalars.verdict(self.actual, self.expected, self.dtype, self.options)
        return self._as_tensors().passes(weak) if verdict is None else verdict

    def report(self) -> "Report":
        return self._as_tensors().report()

    def copied(self) -> Subject:
        return self

    def _as_tensors(self) -> Subject:
        sides: Any = tensor_of(self.actual), tensor_of(self.expected)
        return _Tensors(sides[0], sides[1], self.options)


@dataclass(slots=True)
class _Tensors:
    actual: View
    expected: View
    options: Options
    mask: View | None = None
    baseline: View | None = None
    _case: TensorComparison | None = None

    def passes(self, weak: Weak | None) -> bool:
        if self.baseline is None:
            verdict = quick.verdict(self.actual, self.expected, self.mask, self.options)
            if verdict is not None:
                return verdict
        return self.case().passes_noting(weak, "")

    def report(self) -> "Report":
        from tensormatch.check.reporting import report_of_case

        return report_of_case(self.case())

    def copied(self) -> Subject | None:
        views = copies([self.actual, self.expected, self.mask, self.baseline], self.options)
        return None if views is None else _Tensors(views[0], views[1], self.options, *views[2:])

    def case(self) -> TensorComparison:
        if self._case is None:
            self._case = TensorComparison(
                self.actual, self.expected, self.options, self.mask, self.baseline
            )
        return self._case


class _Containers:
    _report: "Report | None" = None

    def __init__(self, comparison: "Comparison") -> None:
        self.comparison = comparison

    def passes(self, weak: Weak | None) -> bool:
        if self.comparison.collective:  # An early exit on one rank would leave the others waiting.
            report = self._report = self.report()
            if weak is not None:
                weak += weak_in(report)
            return report.ok
        if self.comparison.options.executor is None:
            return self.comparison.passes(weak)
        from tensormatch.check.reporting import passes_on_workers

        return passes_on_workers(self.comparison, [] if weak is None else weak)

    def report(self) -> "Report":
        from tensormatch.check.reporting import report_of

        return report_of(self.comparison) if self._report is None else self._report

    def copied(self) -> Subject | None:
        comparison = self.comparison.copied()
        return None if comparison is None else _Containers(comparison)
