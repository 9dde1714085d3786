"""`Judge`: decides whether a kernel's results are as right as rounding allows."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.numbers import Numbers
from tensormatch.check.baseline import Rounding
from tensormatch.check.comparison import Comparison
from tensormatch.check.options import Options
from tensormatch.check.reporting import Measurement, measure, severity
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.kernels.cases import Case
from tensormatch.kernels.choices import Choices, IntegerChoices, explore
from tensormatch.kernels.inputs import Inputs
from tensormatch.kernels.outputs import (
    GRADIENT,
    Results,
    numeric_view,
    on_host,
    results_of,
    root_mean_square,
    with_names_of,
)
from tensormatch.kernels.reference import FLOAT32, Reference, Truth
from tensormatch.kernels.runners.runner import Outputs
from tensormatch.kernels.specification import Specification
from tensormatch.report.entry import Entry

_SUMMED = 32
"""How many roundings of its accumulator a right sum in another order may be off by."""
_COARSE = 8
"""How many of the kernel's own roundings may flip a choice, where the reference rounds first."""
_FLIP = 16
"""An error of this many roundings is a flipped choice."""
_SAMPLE = 1 << 16


class Sides(NamedTuple):
    """The results of one case, by path."""

    actual: Results
    expected: Results
    """Those in float64, with the kernel's choices wherever the reference could make them too."""
    baseline: Results
    """The reference's own, in the case's type."""
    nudged: Results
    """Expected, off by as much as nudged inputs move it. It is empty until that is needed."""
    in_place: bool


class Verdict(NamedTuple):
    sides: Sides
    comparison: Comparison
    wrong: list[str]
    """The paths that differ in any way."""
    retyped: dict[str, str]
    """A sentence for each path whose type is not the reference's."""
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
            if entry.path in self.retyped:
                entry.fail("dtype", self.retyped[entry.path])
        measurement.report.entries.sort(key=severity, reverse=True)
        return measurement


class Judge:
    """Judges the cases of one check. It must see each dtype's typical case before its others."""

    def __init__(self, specification: Specification, reference: Reference) -> None:
        self._options, self._reference = specification.options, reference
        self._typical: dict[DType, dict[str, float]] = {}
        """The size of each result in the typical case, which is the scale of what may cancel."""
        self._rounds_first: set[DType] = set()
        """The types in which the reference was seen to choose otherwise than in float32."""

    def judge(self, case: Case, inputs: Inputs, outputs: Outputs, truth: Truth) -> Verdict:
        sides = _sides(outputs, truth)
        if case.dtype not in self._typical:
            self._typical[case.dtype] = {p: _size_of(x) for p, x in sides.expected.items()}
        verdict = self._compare(case, sides)
        if not verdict.wrong:
            return verdict
        with np.errstate(all="ignore"):
            if case.values is not None and (excused := _without_overflows(sides, verdict.wrong)):
                verdict = self._compare(case, sides := excused)
            if verdict.wrong:
                return self._with_choices(case, inputs, verdict)
        return verdict

    def _with_choices(self, case: Case, inputs: Inputs, verdict: Verdict) -> Verdict:
        """Judge a failure again, against all that the reference gives for nudged inputs."""
        sides = verdict.sides
        if not (choices := self._choices(case, sides, verdict.wrong)):
            return verdict
        before = sum(each.unexplained() for each in choices.values())
        settled = verdict
        with suppress(Error):  # A reference may insist on the very values that it was given.
            explore(choices, self._draws(case, inputs, sides, 2 * _summed(case.dtype)))
            settled = self._compare(case, _settled(sides, choices))
            if settled.wrong and self._rounds_before_choosing(case, inputs, sides):
                amount = _COARSE * _rounding(case.dtype)
                explore(choices, self._draws(case, inputs, sides, amount), coarse=True)
                settled = self._compare(case, _settled(sides, choices))
        left = sum(each.unexplained() for each in choices.values())
        # Where choices explain little, those that happen to fit would only hide the cause.
        is_chance = settled.wrong == verdict.wrong and before / 2 < left < before
        return verdict if is_chance else settled

    def _compare(self, case: Case, sides: Sides) -> Verdict:
        comparison = self._comparison(case, sides)
        pairing, at = comparison.pairing, self._options.at
        retyped = {
            path: difference
            for path in comparison.paths
            if at(path).check_dtype
            and (difference := _type_difference(pairing.actual[path], sides.baseline.get(path)))
        }
        wrong = [path for path in pairing.missing() if not at(path).ignore_missing]
        wrong += [path for path in pairing.unexpected() if not at(path).ignore_unexpected]
        wrong += retyped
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
        return Verdict(sides, comparison, wrong, retyped, margin, tests == {"bias"}, weak)

    def _comparison(self, case: Case, sides: Sides) -> Comparison:
        """The comparison under the user's options, with the automatic criterion where none is."""
        options, expected = self._options, dict(sides.expected)
        for path in expected:
            if options.at(path).has_criterion:
                expected[path] = _target(sides, path, options.at(path))
        # The types are checked against the baseline's instead.
        overrides = options.overrides and tuple(
            each._replace(changes=each.changes | {"check_dtype": False})
            for each in options.overrides
        )
        options = options._replace(check_dtype=False, overrides=overrides)
        if not options.has_criterion:
            options = options._replace(baseline=self._rounding(case, sides))
        return Comparison(sides.actual, expected, options)

    def _rounding(self, case: Case, sides: Sides) -> Rounding:
        units = {path: _unit(value, case.dtype) for path, value in sides.baseline.items()}
        # Where two right results make different choices, neither is a yardstick for the other.
        floats = [
            path
            for path, unit in units.items()
            if unit and _shape(sides.baseline[path]) == _shape(sides.expected.get(path))
        ]
        typical = {path: self._typical[case.dtype].get(path, 0.0) for path in floats}
        return Rounding(
            baseline={path: sides.baseline[path] for path in floats} or None,
            nudged=[sides.nudged] if sides.nudged else [],
            unit=units,
            typical=typical,
            floor={path: _summed(case.dtype) * size for path, size in typical.items()},
            bias=True,
        )

    def _choices(self, case: Case, sides: Sides, wrong: list[str]) -> dict[str, Choices]:
        """A search for each wrong result that nudges could explain."""
        found: dict[str, Choices] = {}
        renamed = {self._options.selection.renamed(p): x for p, x in sides.actual.items()}
        for path in wrong:
            actual, exact = on_host(renamed.get(path)), on_host(sides.expected.get(path))
            if actual is None or exact is None or self._options.at(path).has_criterion:
                continue
            if (actual.shape, actual.dtype) != (exact.shape, exact.dtype):
                continue
            if np.any(np.isnan(actual) & ~np.isnan(exact)):
                return {}  # No nudge explains it, so the case has failed.
            unit = _unit(sides.baseline.get(path), case.dtype)
            found[path] = Choices(actual, exact, unit) if unit else IntegerChoices(actual, exact)
        return found

    def _draws(
        self, case: Case, inputs: Inputs, sides: Sides, amount: float
    ) -> Callable[[int], Results]:
        return lambda draw: results_of(
            self._reference.nudged(case, inputs, amount, draw), sides.in_place
        )

    def _rounds_before_choosing(self, case: Case, inputs: Inputs, sides: Sides) -> bool:
        """Whether the reference itself lets a narrow type flip its choices, as a router does.

        If it does not, as for the top k of an input, neither may the kernel.
        """
        if case.dtype.bits >= 32 or case.dtype in self._rounds_first:
            return case.dtype in self._rounds_first
        rounding = _rounding(case.dtype)
        for draw in range(0, 8, 2):
            pair = self._reference.narrow_and_single(case, inputs, _COARSE * rounding, draw)
            narrow, single = (results_of(outputs, sides.in_place) for outputs in pair)
            if any(_flips(narrow[path], single.get(path), rounding) for path in narrow):
                self._rounds_first.add(case.dtype)
                return True
        return False


def _sides(outputs: Outputs, truth: Truth) -> Sides:
    in_place = not (outputs.returned and truth.baseline.returned)
    outputs = with_names_of(outputs, truth.baseline)
    actual, exact, baseline = (
        results_of(each, in_place) for each in (outputs, truth.exact, truth.baseline)
    )
    if not baseline:
        raise Error(
            "the reference returns nothing to compare; if it works in place, name the inputs "
            "that it overwrites in mutates"
        )
    if bool(outputs.weights) != bool(truth.exact.weights):  # A function has none to compare.
        for results in (actual, exact, baseline):
            for name in (*outputs.weights, *truth.exact.weights):
                results.pop(GRADIENT + name, None)
    return Sides(actual, exact, baseline, {}, in_place)


def _settled(sides: Sides, choices: dict[str, Choices]) -> Sides:
    """The sides with the nearest right choices. The baseline keeps the errors that it had."""
    expected, baseline, nudged = dict(sides.expected), dict(sides.baseline), {}
    for path, each in choices.items():
        expected[path] = _like(each.nearest, sides.expected[path])
        if not isinstance(each, IntegerChoices):
            nudged[path] = each.nearest + each.spread
            baseline[path] = _moved(sides.baseline[path], each)
    return sides._replace(expected=expected, baseline=baseline, nudged=nudged)


def _moved(baseline: Any, choices: Choices) -> Any:
    own, view = on_host(baseline), numeric_view(baseline)
    assert own is not None and view is not None
    changed = np.isfinite(choices.exact) & (choices.nearest != choices.exact)
    if own.shape != changed.shape or not changed.any():
        return baseline
    nearer = np.abs(own - choices.nearest) < np.abs(own - choices.exact)
    return _like(np.where(changed & ~nearer, own + choices.nearest - choices.exact, own), baseline)


def _without_overflows(sides: Sides, wrong: list[str]) -> Sides | None:
    """Excuse the kernel's NaN and infinities where values overflow the reference in its type too.

    An intermediate overflow spreads by the order of the work, so the places may differ.
    """
    pairs = [(on_host(x), on_host(sides.expected.get(path))) for path, x in sides.baseline.items()]
    if not any(one is not None and not np.isfinite(one).all() for one, _ in pairs):
        return None
    expected, baseline = dict(sides.expected), dict(sides.baseline)
    for path in wrong:
        actual, exact, own = (on_host(side.get(path)) for side in sides[:3])
        if actual is None or exact is None or own is None or actual.dtype.kind == "i":
            continue
        if actual.shape == exact.shape == own.shape and np.any(
            np.isfinite(own) < np.isfinite(exact)
        ):
            excused = ~(np.isfinite(actual) & np.isfinite(exact))
            expected[path] = np.where(excused, actual, exact)
            baseline[path] = _like(np.where(excused, actual, own), sides.baseline[path])
    return sides._replace(expected=expected, baseline=baseline)


def _target(sides: Sides, path: str, options: Options) -> Any:
    """What a user's criterion compares with: the exact result, rounded to the reference's type.

    A test for equality can only mean the result that the reference itself computes in that type.
    """
    limits = options.rtol, options.atol, options.max_ulp, options.max_rel_l2
    exact, baseline = on_host(sides.expected[path]), sides.baseline.get(path)
    if exact is None or not any(limits) or exact.shape != _shape(baseline):
        return baseline
    return _like(exact, baseline)


def _like(values: np.ndarray, model: Any) -> View:
    """NumPy's values in the type of another result."""
    view = numeric_view(model)
    assert view is not None
    with np.errstate(all="ignore"):
        typed = np.asarray(values).astype(view.dtype.to_numpy())
    return ArrayView(typed.view(view.dtype.carrier), view.dtype)


def _flips(narrow: Any, single: Any, rounding: float) -> bool:
    one, other = on_host(narrow), on_host(single)
    if one is None or other is None or one.shape != other.shape:
        return False
    limit = _FLIP * rounding * (np.abs(other) + root_mean_square(other))
    return bool(np.any(np.abs(one - other) > (0 if one.dtype.kind == "i" else limit)))


def _type_difference(actual: Any, baseline: Any) -> str | None:
    wanted = numeric_view(baseline)
    if not isinstance(actual, View) or wanted is None or actual.type_name == wanted.type_name:
        return None
    if isinstance(actual, Numbers) or isinstance(wanted, Numbers):
        return None
    return f"dtype {actual.type_name}, expected {wanted.type_name}"


def _restore_type(entry: Entry, baseline: Any) -> None:
    """Show expected in the type that the kernel should return, and not as float64."""
    if entry.expected is not None and (view := numeric_view(baseline)) is not None:
        entry.expected = entry.expected._replace(dtype=view.type_name)


def _unit(result: Any, dtype: DType) -> float:
    """The relative error that a value of this result may have; 0 if it is no float."""
    view = numeric_view(result)
    if view is None or view.dtype.grid is None:
        return 0.0
    return max(_rounding(dtype if isinstance(view, Numbers) else view.dtype), _summed(dtype))


def _summed(dtype: DType) -> float:
    """The relative error of a long sum, which kernels accumulate in float32 at least."""
    return _SUMMED * min(_rounding(dtype), _rounding(FLOAT32))


def _rounding(dtype: DType) -> float:
    assert dtype.grid is not None
    return dtype.grid.rounding


def _size_of(result: Any) -> float:
    view = numeric_view(result)
    if view is None or view.dtype.grid is None:
        return 0.0
    values = np.asarray(view.values()).reshape(-1)
    sample = values[:: len(values) // _SAMPLE | 1]
    return root_mean_square(np.abs(sample).astype(np.float64))


def _shape(result: Any) -> tuple[int, ...] | None:
    view = numeric_view(result)
    return None if view is None else view.shape
