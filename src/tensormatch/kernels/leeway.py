"""The further room that rounding gives a result which fails at first sight.

Finding it costs many runs of the reference, so only a failure pays for it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensormatch.check.criteria.tolerances import sum_rounding
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.kernels.cases import Case
from tensormatch.kernels.choices import (
    Choices,
    GradientChoices,
    IntegerChoices,
    add,
    explore,
    unexplained,
)
from tensormatch.kernels.inputs import Inputs, Source
from tensormatch.kernels.outputs import (
    GRADIENT,
    Results,
    Sides,
    numeric_view,
    on_host,
    results_of,
    root_mean_square,
    rounding_of,
    typed_like,
    unit_of,
)
from tensormatch.kernels.reference import Reference
from tensormatch.kernels.specification import Specification

_COARSE = 8
"""How many of the kernel's own roundings may flip a choice, where the reference rounds first."""
_FLIP = 16
"""An error of this many roundings is a flipped choice."""
_FEWEST_DRAWS, _MOST_DRAWS = 4, 16
_NEAR_MISS = 4
"""Below this many times the limit, a failure is worth the most draws."""
_GROSS = 1 / 16
"""The relative error that a gradient may have at large values. Attention's scores reach 1e5 there,
and even a float32 log-sum-exp of those is off by several percent."""
_ILL_CONDITIONED = 4
"""Gradients get that room only if one of them magnifies a change of the inputs this many times."""
_SAVED_ROUNDINGS = 2
"""How many times their own error the saved activations may move the largest gradient."""
_VANISHED = 2**-10
"""A gradient this far below its typical size is what remains of terms that cancel."""

Pairs = Iterator[tuple[str, np.ndarray, np.ndarray]]
"""Results by path, each with a more precise one."""


class Leeway:
    """What the failures of one check share."""

    def __init__(self, specification: Specification, source: Source, reference: Reference) -> None:
        self.specification, self.reference, self._source = specification, reference, source
        self._rounds_first: dict[DType, bool] = {}

    def room(
        self, case: Case, inputs: Inputs, sides: Sides, wrong: list[str], sizes: Mapping[str, float]
    ) -> "Room":
        """``sizes`` has the typical size of each result."""
        return Room(self, case, inputs, sides, self._choices(case, sides, wrong, sizes), sizes)

    def rounds_before_choosing(self, dtype: DType, in_place: bool) -> bool:
        """Whether this type flips a choice of the reference in the typical case, as in a router."""
        if dtype not in self._rounds_first:
            case = Case(dtype, self.specification.typical)
            pairs = self.narrow_results(case, self._source.inputs(case), in_place, _MOST_DRAWS // 2)
            self._rounds_first[dtype] = any(_flips(one, other, dtype) for _, one, other in pairs)
        return self._rounds_first[dtype]

    def narrow_results(self, case: Case, inputs: Inputs, in_place: bool, draws: int) -> Pairs:
        """The reference's results for slightly other inputs, in the case's type and in float32."""
        amount = _COARSE * rounding_of(case.dtype) / 2
        for draw in range(draws):
            narrow, single = self.reference.narrow_and_single(case, inputs, amount, 2 * draw)
            yield from _paired(results_of(narrow, in_place), results_of(single, in_place))

    def _choices(
        self, case: Case, sides: Sides, wrong: list[str], sizes: Mapping[str, float]
    ) -> dict[str, Choices]:
        """A search for each wrong result that nudges could explain."""
        options, found = self.specification.options, {}
        renamed = {options.selection.renamed(path): x for path, x in sides.actual.items()}
        for path, actual, exact in _paired({p: renamed.get(p) for p in wrong}, sides.expected):
            if np.any(np.isnan(actual) & ~np.isnan(exact)):
                return {}  # No nudge explains it, so the case has failed.
            if actual.dtype == exact.dtype and not options.at(path).has_criterion:
                unit = unit_of(sides.baseline.get(path), case.dtype)
                kind = GradientChoices if path.startswith(GRADIENT) else Choices
                floor = sum_rounding(case.dtype) * sizes.get(path, 0)
                found[path] = (
                    kind(actual, exact, unit, floor) if unit else IntegerChoices(actual, exact)
                )
        return found


class Room:
    """The leeway of one failure. Each of its `steps` may add to it."""

    def __init__(
        self,
        leeway: Leeway,
        case: Case,
        inputs: Inputs,
        sides: Sides,
        choices: dict[str, Choices],
        sizes: Mapping[str, float],
    ) -> None:
        self._leeway, self._case, self._inputs = leeway, case, inputs
        self._sides, self._choices, self._sizes = sides, choices, sizes
        self._unexplained = unexplained(choices)

    def steps(self) -> list[Callable[[float], bool]]:
        """Each takes how many times its limit the error is, and returns whether it applied."""
        if not self._choices:
            return []
        return [self._nudge, self._round_inputs, self._round_scores, self._round_steps]

    def sides(self) -> Sides:
        """The sides with the nearest right choices. The baseline keeps the errors that it had."""
        expected, baseline, nudged = dict(self._sides.expected), dict(self._sides.baseline), {}
        for path, each in self._choices.items():
            expected[path] = typed_like(each.nearest, expected[path])
            if not isinstance(each, IntegerChoices):
                nudged[path] = each.nearest + each.spread
                baseline[path] = _moved(baseline[path], each)
        return self._sides._replace(expected=expected, baseline=baseline, nudged=nudged)

    def explains_little(self) -> bool:
        return self._unexplained / 2 < unexplained(self._choices) < self._unexplained

    def _nudge(self, excess: float) -> bool:
        """Move the inputs by the error of a float32 sum. That shows conditioning, and ties."""
        amount = 2 * sum_rounding(self._case.dtype)
        for path, each in self._choices.items():
            if isinstance(each, IntegerChoices):
                for pair in self._leeway.reference.favoring(
                    self._case, self._inputs, each.actual, amount / 2
                ):
                    add({path: each}, [results_of(x, self._sides.in_place) for x in pair])
        explore(self._choices, self._nudged(amount))
        return True

    def _round_inputs(self, excess: float) -> bool:
        """Allow what one more rounding of the inputs, and of saved activations, would change.

        A backward pass recomputes from what it saved in the kernel's type, and a forward pass may
        round an operand that it has scaled. Large values magnify that in a right kernel, as
        they do in flash attention, where the reference may cancel exactly.
        """
        case, gradients = self._case, self._gradients()
        paths = list(self._choices) if case.has_large_values and case.dtype.bits < 32 else gradients
        if not paths:
            return False
        amount = 2 * max(rounding_of(case.dtype), sum_rounding(case.dtype))
        draws = _MOST_DRAWS if case.has_large_values or excess < _NEAR_MISS else _FEWEST_DRAWS
        errors = self._errors(self._rounded(amount, draws, paths))
        if case.dtype.bits < 32 and not case.has_large_values:
            errors = self._bounded(errors, amount, draws)
        self._allow(errors)
        for path in gradients if case.values is None else ():
            choices, tiny = self._choices[path], _VANISHED * self._sizes.get(path, 0)
            if root_mean_square(choices.exact) < tiny:
                choices.allow(tiny)
        return True

    def _bounded(
        self, errors: dict[str, np.ndarray], amount: float, draws: int
    ) -> dict[str, np.ndarray]:
        """Shrink the errors of gradients that only saved logarithms can have made so large.

        A backward pass such as CTC's takes the exponential of long sums, which any kernel keeps in
        float32. Elsewhere a gradient errs by its conditioning, or by a few roundings of terms that
        cancel, for whose size the largest gradient stands.
        """
        exact = {p: on_host(x) for p, x in self._sides.expected.items() if p.startswith(GRADIENT)}
        sizes = [max(_size(x), self._sizes.get(p, 0)) for p, x in exact.items() if x is not None]
        bound = _SAVED_ROUNDINGS * amount * max(sizes, default=0)
        large = {path: self._sides.expected[path] for path in errors if _size(errors[path]) > bound}
        if not large:
            return errors
        nudged = map(self._nudged(amount), range(draws))
        moves = self._errors(pair for results in nudged for pair in _paired(results, large))
        return errors | {
            path: errors[path] * min(max(bound, _size(moved)) / _size(errors[path]), 1)
            for path, moved in moves.items()
        }

    def _round_scores(self, excess: float) -> bool:
        """Allow much more to gradients that large values make ill-conditioned.

        A saturated softmax hides from the reference how little a recomputed one can be trusted.
        """
        if not (self._case.has_large_values and self._gradients()):
            return False
        amount, exact = 4 * rounding_of(DTYPES["bfloat16"]), self._sides.expected
        every = [path for path in exact if path.startswith(GRADIENT)]
        errors = self._errors(self._rounded(amount, _MOST_DRAWS, every))
        if not any(
            np.linalg.norm(moves)
            > _ILL_CONDITIONED * amount * np.linalg.norm(np.nan_to_num(values))
            for _, moves, values in _paired(errors, exact)
        ):
            return False
        self._allow(errors)
        for path in self._gradients():
            self._choices[path].allow(_GROSS * np.abs(self._choices[path].exact))
        return True

    def _round_steps(self, excess: float) -> bool:
        """Allow the reference's own errors close to these inputs, since one baseline may be lucky.

        If its choices flip in the case's type, so may the kernel's. If they do not, as for the top
        k of an input, neither may the kernel's.
        """
        case, leeway, in_place = self._case, self._leeway, self._sides.in_place
        if case.dtype.bits >= 32:
            return False
        flips = leeway.rounds_before_choosing(case.dtype, in_place)
        draws = _MOST_DRAWS if flips or excess < _NEAR_MISS else _FEWEST_DRAWS

        def watched() -> Pairs:
            nonlocal flips
            for path, narrow, single in leeway.narrow_results(case, self._inputs, in_place, draws):
                flips = flips or _flips(narrow, single, case.dtype)
                yield path, narrow, single

        self._allow(self._errors(watched()))
        if flips:
            explore(self._choices, self._nudged(_COARSE * rounding_of(case.dtype)), coarse=True)
        return True

    def _nudged(self, amount: float) -> Callable[[int], Results]:
        nudged, in_place = self._leeway.reference.nudged, self._sides.in_place
        return lambda draw: results_of(nudged(self._case, self._inputs, amount, draw), in_place)

    def _rounded(self, amount: float, draws: int, paths: list[str]) -> Pairs:
        """The results for inputs and saved activations that are off by ``amount``.

        Among many rows, some sum over the upstream gradient cancels by chance, but the roundings
        of its terms do not. Every other draw therefore gives that gradient other signs.
        """
        reference, inputs, in_place = self._leeway.reference, self._inputs, self._sides.in_place
        for draw in range(draws):
            case, exact = self._case, self._sides.expected
            if draw % 2 and self._gradients():
                case = replace(case, signs=draw)
                exact = results_of(reference.exact(case, inputs), in_place)
            results = results_of(reference.rounded(case, inputs, amount, draw), in_place)
            yield from _paired(results, {path: exact.get(path) for path in paths})

    def _gradients(self) -> list[str]:
        return [path for path in self._choices if path.startswith(GRADIENT)]

    def _errors(self, pairs: Pairs) -> dict[str, np.ndarray]:
        """For each value, the root mean square of its errors in some draws."""
        squares: dict[str, Any] = defaultdict(float)
        counts: Counter[str] = Counter()
        for path, one, other in pairs:
            view = numeric_view(self._sides.expected.get(path))
            if view is not None and one.shape == view.shape:
                error = np.abs(one - other).astype(np.float64)
                squares[path] = squares[path] + np.where(np.isfinite(error), error, 0) ** 2
                counts[path] += 1
        return {path: np.sqrt(squares[path] / count) for path, count in counts.items()}

    def _allow(self, errors: Mapping[str, np.ndarray]) -> None:
        for path in errors.keys() & self._choices.keys():
            self._choices[path].allow(errors[path])


def _size(values: np.ndarray) -> float:
    """The root mean square of the finite values, with the largest in full."""
    finite = values[np.isfinite(values)]
    return float(np.linalg.norm(finite) / np.sqrt(max(finite.size, 1)))


def _moved(baseline: Any, choices: Choices) -> Any:
    own, view = on_host(baseline), numeric_view(baseline)
    assert own is not None and view is not None
    changed = np.isfinite(choices.exact) & (choices.nearest != choices.exact)
    if own.shape != changed.shape or not changed.any():
        return baseline
    nearer = np.abs(own - choices.nearest) < np.abs(own - choices.exact)
    return typed_like(
        np.where(changed & ~nearer, own + choices.nearest - choices.exact, own), baseline
    )


def without_overflows(sides: Sides, wrong: list[str], usual: int) -> Sides | None:
    """Excuse NaN and infinities, if the reference has more than the ``usual`` at these values.

    They are then beyond the operation's range. An overflow spreads by the order of the work, so
    its places may differ.
    """
    results = (on_host(result) for result in sides.baseline.values())
    if sum(int((~np.isfinite(own)).sum()) for own in results if own is not None) <= usual:
        return None
    expected, baseline = dict(sides.expected), dict(sides.baseline)
    for path, actual, exact in _paired({p: sides.actual.get(p) for p in wrong}, sides.expected):
        own = on_host(sides.baseline.get(path))
        if own is not None and own.shape == exact.shape and exact.dtype.kind != "i":
            excused = ~(np.isfinite(actual) & np.isfinite(exact))
            expected[path] = np.where(excused, actual, exact)
            baseline[path] = typed_like(np.where(excused, actual, own), sides.baseline[path])
    return sides._replace(expected=expected, baseline=baseline)


def _paired(results: Results, precise: Results) -> Pairs:
    for path, result in results.items():
        if path in precise:
            one, other = on_host(result), on_host(precise[path])
            if one is not None and other is not None and one.shape == other.shape:
                yield path, one, other


def _flips(narrow: np.ndarray, single: np.ndarray, dtype: DType) -> bool:
    limit = _FLIP * rounding_of(dtype) * (np.abs(single) + root_mean_square(single))
    return bool(np.any(np.abs(narrow - single) > (0 if narrow.dtype.kind == "i" else limit)))
