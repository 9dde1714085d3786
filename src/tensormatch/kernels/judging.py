"""`Judge`: decides whether a kernel's results are as right as rounding allows."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensormatch.check import attributes
from tensormatch.check.assertions import same_bits
from tensormatch.check.comparison import Comparison
from tensormatch.check.criteria.baseline import Rounding
from tensormatch.check.criteria.tolerances import sum_rounding
from tensormatch.check.options import Options
from tensormatch.check.reporting import Measurement, measure, severity
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.kernels.cases import Case
from tensormatch.kernels.inputs import Inputs, Source
from tensormatch.kernels.leaning import is_truncated, lean
from tensormatch.kernels.leeway import Leeway, without_overflows
from tensormatch.kernels.outputs import (
    GRADIENT,
    SAMPLE,
    Sides,
    in_words,
    numeric_view,
    on_host,
    results_of,
    root_mean_square,
    thinned,
    typed_like,
    unit_of,
    with_names_of,
    with_shared_gradients,
)
from tensormatch.kernels.reference import Reference, Truth
from tensormatch.kernels.runners.runner import Outputs
from tensormatch.kernels.specification import Specification
from tensormatch.report.entry import Entry

_GRADIENT_ROOM = 2
"""A gradient carries the roundings of two passes."""
_NO_ATTRIBUTES: dict[str, Any] = dict.fromkeys(
    ["check_dtype", "check_device", "check_stride", "check_layout"], False
)
"""These are checked against the reference's own results, and not those in float64."""
_GROSS, _GROSS_ROUNDINGS = 0.05, 16
"""An error of most values that is beyond both this share and this many roundings is gross."""
_MOST = 0.95
"""The quantile of the errors that shows a gross one in a part of the values."""
_CANCELED = 4
"""A result this many times smaller than its error is what remains of terms that cancel."""
_UNSTEADY = 30
"""Runs of the reference that differ by this many times the limit do not differ by rounding."""
_FEW = 8
"""Fewer values than this may all be near zero by chance."""


class _Typical(NamedTuple):
    """One result in the typical case."""

    size: float
    """Its root mean square, which is the scale of what may cancel in other cases."""
    nonfinite: int


class Verdict(NamedTuple):
    sides: Sides
    comparison: Comparison
    wrong: list[str]
    """The paths that differ in any way."""
    differences: dict[str, dict[str, str]]
    """By path, a sentence for each attribute, such as the type, that is not the reference's; and
    for values that lean or hold poison."""
    margin: float | None
    """The largest error as a share of its limit, under the automatic criterion."""
    biased: bool
    """Whether biased rounding is the only fault."""
    weak: bool
    """Whether some result passed a check that it could hardly have failed."""

    def measured(self) -> Measurement:
        """The statistics of every path, worst first."""
        measurement = measure(self.comparison)
        for entry in measurement.report.entries:
            _restore_type(entry, self.sides.baseline.get(entry.path))
            for problem, difference in self.differences.get(entry.path, {}).items():
                entry.fail(problem, difference)
                if problem == "values":
                    entry.agreement = entry.margin = None  # Those of the test that it passed.
        measurement.report.entries.sort(key=severity, reverse=True)
        return measurement


class Judge:
    """Judges the cases of one check. It must see each dtype's typical case before its others."""

    def __init__(self, specification: Specification, source: Source, reference: Reference) -> None:
        self._options, self._reference = specification.options, reference
        self._leeway = Leeway(specification, source, reference)
        self._typical: dict[DType, dict[str, _Typical]] = {}
        self.doubt: str | None = None
        """Why it would mean nothing if every case passed."""

    def judge(self, case: Case, inputs: Inputs, outputs: Outputs, truth: Truth) -> Verdict:
        sides = _sides(outputs, truth)
        if is_typical := case.dtype not in self._typical:
            self._typical[case.dtype] = {p: _typical(x) for p, x in sides.expected.items()}
        verdict = self._compare(case, sides)
        with np.errstate(all="ignore"):
            verdict = self._reconsidered(case, inputs, verdict) if verdict.wrong else verdict
            if case.values is None and not verdict.wrong:
                verdict = self._with_leans(case, sides, verdict)
            if is_typical and not verdict.wrong:
                self.doubt = self.doubt or self._unsteady(case, inputs, truth)
                if not truth.is_random:
                    self.doubt = self.doubt or self._gross_error(case, verdict)
        return verdict

    def _with_leans(self, case: Case, sides: Sides, verdict: Verdict) -> Verdict:
        """Fail the results that lean, among those that the automatic criterion judges in full."""
        sides, leans = sides._replace(actual=verdict.comparison.pairing.actual), {}
        for path in verdict.comparison.paths:
            options = self._options.at(path)
            is_plain = not (options.has_criterion or options.outliers) and options.mask is None
            if is_plain and (text := lean(sides, path, case.dtype)):
                leans[path] = {"values": text}
        if not leans:
            return verdict
        return verdict._replace(wrong=list(leans), differences=leans, margin=math.inf, biased=True)

    def _unsteady(self, case: Case, inputs: Inputs, truth: Truth) -> str | None:
        """What differs between the reference's runs would count as rounding, and excuse as much."""
        try:
            # A seeded generator repeats itself, but may give other numbers in another type.
            again = (self._reference.single if truth.is_random else self._reference.exact)(
                case, inputs
            )
        except Error:
            return None
        first, second = (results_of(each, in_place=False) for each in (truth.exact, again))
        if same_bits(first, second):
            return None
        margin = self._compare(case, Sides(second, first, first, {}, False)).margin or 0
        if not _UNSTEADY < margin < math.inf:  # Infinite for integers, which may differ at a tie.
            return None
        return (
            "the reference draws random numbers, or keeps a state, so that its runs differ; "
            "pass those as an input, or call eval() on a module"
        )

    def _gross_error(self, case: Case, verdict: Verdict) -> str | None:
        """A reference that is far off in the case's type lets a kernel be as far off."""
        for path in verdict.comparison.paths:
            if path.startswith(GRADIENT) or self._options.at(path).has_criterion:
                continue
            exact = verdict.sides.expected.get(path)
            results = verdict.sides.actual.get(path), verdict.sides.baseline.get(path)
            ours, theirs = (_usual_error(result, exact) for result in results)
            limit = max(_GROSS_ROUNDINGS * unit_of(results[1], case.dtype), _GROSS)
            if case.dtype.bits >= 32 and limit < _usual_error(*results, _MOST):
                # Few choices flip in this type, so a part counts too, such as another dropout mask.
                ours, theirs = (_usual_error(result, exact, _MOST) for result in results)
            if limit < min(ours, theirs) and theirs < _CANCELED:
                return (
                    f"the reference cannot be trusted: in {case.dtype}, {in_words(path)} is "
                    f"{theirs:.0%} off its float64 result, which would excuse the kernel's "
                    f"{ours:.0%}; let the reference compute in float32 and cast its result"
                )
        return None

    def _reconsidered(self, case: Case, inputs: Inputs, first: Verdict) -> Verdict:
        """Judge a failure again with each kind of leeway in turn, until it passes."""
        typical = self._typical[case.dtype]
        usual = sum(each.nonfinite for each in typical.values())
        sides = without_overflows(first.sides, first.wrong, usual) if case.values else None
        if sides is not None:
            first = self._compare(case, sides)
        verdict = first
        room = self._leeway.room(case, inputs, first.sides, first.wrong, self._sizes(case))
        with suppress(Error):  # A reference may insist on the very values that it was given.
            for widen in room.steps():
                if verdict.wrong and widen(verdict.margin or 0):
                    verdict = self._compare(case, room.sides())
        # Where choices explain little, those that happen to fit would only hide the cause.
        return first if verdict.wrong == first.wrong and room.explains_little() else verdict

    def _sizes(self, case: Case) -> dict[str, float]:
        return {path: each.size for path, each in self._typical[case.dtype].items()}

    def _compare(self, case: Case, sides: Sides) -> Verdict:
        verdict = self._verdict(case, sides, self._comparison(case, sides, bias=True))
        # One rounded statistic, saved for the backward pass, rightly leans many gradients one way.
        if verdict.biased and all(
            path.startswith(GRADIENT) and not is_truncated(sides, path) for path in verdict.wrong
        ):
            return self._verdict(case, sides, self._comparison(case, sides, bias=False))
        return verdict

    def _verdict(self, case: Case, sides: Sides, comparison: Comparison) -> Verdict:
        pairing, at = comparison.pairing, self._options.at
        differences = {}
        for path in comparison.paths:
            actual, baseline = pairing.actual[path], sides.baseline.get(path)
            if found := _differences(case, actual, baseline, at(path)):
                differences[path] = found
        wrong = [path for path in pairing.missing() if not at(path).ignore_missing]
        wrong += [path for path in pairing.unexpected() if not at(path).ignore_unexpected]
        wrong += differences
        ratios, tests, weak = [], set(), False
        for path, _, outcome, _ in comparison.results(statistics=False):
            weak = weak or outcome.weak is not None
            if outcome.margin is not None:
                ratios.append(outcome.margin.ratio)
            if not outcome.passed:
                wrong.append(path)
                tests.add(outcome.margin and outcome.margin.test)
        margin = max(ratios, default=None)
        if wrong and (margin is None or margin <= 1):
            margin = math.inf
        wrong = list(dict.fromkeys(wrong))
        return Verdict(sides, comparison, wrong, differences, margin, tests == {"bias"}, weak)

    def _comparison(self, case: Case, sides: Sides, bias: bool) -> Comparison:
        """The comparison under the user's options, with the automatic criterion where none is."""
        options, expected = self._options, dict(sides.expected)
        for path in expected:
            if path in sides.actual and not numeric_view(sides.actual[path]):
                expected[path] = sides.baseline.get(path)  # Name the type that was due.
            elif options.at(path).has_criterion:
                expected[path] = _target(sides, path, options.at(path))
        overrides = options.overrides and tuple(
            each._replace(changes=each.changes | _NO_ATTRIBUTES) for each in options.overrides
        )
        options = options._replace(**_NO_ATTRIBUTES, overrides=overrides)
        if not options.has_criterion:
            options = options._replace(baseline=self._rounding(case, sides)._replace(bias=bias))
        return Comparison(sides.actual, expected, options)

    def _rounding(self, case: Case, sides: Sides) -> Rounding:
        units = {path: unit_of(value, case.dtype) for path, value in sides.baseline.items()}
        units |= {p: _GRADIENT_ROOM * unit for p, unit in units.items() if p.startswith(GRADIENT)}
        # Where two right results make different choices, neither is a yardstick for the other.
        floats = [
            path
            for path, unit in units.items()
            if unit and _shape(sides.baseline[path]) == _shape(sides.expected.get(path))
        ]
        typical = {path: self._sizes(case).get(path, 0.0) for path in floats}
        tensors = {path: x for path, x in sides.expected.items() if numeric_view(x)}
        return Rounding(
            baseline=tensors | {path: sides.baseline[path] for path in floats} or None,
            nudged=[sides.nudged] if sides.nudged else [],
            unit=units,
            typical=typical,
            floor={path: sum_rounding(case.dtype) * size for path, size in typical.items()},
        )


def _sides(outputs: Outputs, truth: Truth) -> Sides:
    in_place = not (outputs.returned and truth.baseline.returned)
    outputs = with_names_of(outputs, truth.baseline)
    actual, exact, baseline = (
        results_of(each, in_place) for each in with_shared_gradients(outputs, *truth[:2])
    )
    if not baseline:
        raise Error(
            "the reference returns nothing to compare; if it works in place, name the inputs "
            "that it overwrites in mutates"
        )
    if not actual and "" in baseline:  # As None, and not as an empty container.
        actual = {"": None}
    return Sides(actual, exact, baseline, {}, in_place)


def _target(sides: Sides, path: str, options: Options) -> Any:
    """What a user's criterion compares with: the exact result, rounded to the reference's type.

    A test for equality can only mean the result that the reference itself computes in that type.
    """
    limits = options.rtol, options.atol, options.max_ulp, options.max_rel_l2
    exact, baseline = on_host(sides.expected[path]), sides.baseline.get(path)
    if exact is None or not any(limits) or exact.shape != _shape(baseline):
        return baseline
    return typed_like(exact, baseline)


def _differences(case: Case, actual: Any, baseline: Any, options: Options) -> dict[str, str]:
    """How a result's type, device and storage differ from those that the reference returns."""
    wanted = numeric_view(baseline)
    if not isinstance(actual, View) or wanted is None:
        return {}
    if case.strides is not None:  # Only the kernel's input has these strides to pass on.
        options = options._replace(check_stride=False, check_layout=False)
    found = attributes.differences(actual, wanted, options)
    found = {name: text for name, text in found.items() if f"check_{name}" in _NO_ATTRIBUTES}
    if options.mask is None and _holds_poison(actual) and not _holds_poison(wanted):
        found["values"] = "some values are neither True nor False, as if they were never written"
    return found


def _holds_poison(view: View) -> bool:
    """Whether a bool has a byte beyond 1, which would compare equal to True."""
    return view.dtype.kind == "bool" and bool(np.any(np.asarray(view.values()).view(np.uint8) > 1))


def _restore_type(entry: Entry, baseline: Any) -> None:
    """Show expected in the type that the kernel should return, and not as float64."""
    if entry.expected is not None and (view := numeric_view(baseline)) is not None:
        entry.expected = entry.expected._replace(dtype=view.type_name)


def _typical(result: Any) -> _Typical:
    view = numeric_view(result)
    if view is None or view.dtype.grid is None:
        return _Typical(0.0, 0)
    values = np.asarray(view.values()).reshape(-1)
    sample = np.abs(values[:: len(values) // SAMPLE | 1]).astype(np.float64)
    return _Typical(root_mean_square(sample), len(values) - int(np.isfinite(values).sum()))


def _usual_error(result: Any, exact: Any, quantile: float = 0.5) -> float:
    """The median error of a float result, or another, as a share of the size of its values."""
    view, precise = numeric_view(result), numeric_view(exact)
    if not (view and precise and view.dtype.grid and view.shape == precise.shape):
        return 0.0
    own, right = (thinned(each).astype(np.complex128) for each in (view, precise))
    errors = np.abs(own - right) / np.maximum(np.abs(right), root_mean_square(right))
    errors = errors[np.isfinite(errors)]
    return float(np.quantile(errors, quantile)) if len(errors) >= _FEW else 0.0


def _shape(result: Any) -> tuple[int, ...] | None:
    view = numeric_view(result)
    return None if view is None else view.shape
