"""Looks beneath the noise of half precision, by comparing the same two modules in float32."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from tensormatch.check.options import CRITERIA, Options, Override
from tensormatch.check.tolerances import ANY_FINITE
from tensormatch.models.divergence import report_on
from tensormatch.models.keys import lineage
from tensormatch.models.recording import record
from tensormatch.models.runtimes.torch_models import cast
from tensormatch.models.runtimes.widening import HALF, Event, Widened
from tensormatch.report.layers import ModelReport, module_in_words
from tensormatch.report.words import number

_REWRITTEN = 0.25
"""Weights this far apart, whose layers agree in half precision, are one weight in two forms."""


def force_recheck(
    first: ModelReport, actual: nn.Module, expected: nn.Module, inputs: Any, options: Options
) -> ModelReport:
    """Both runs have to agree: an overflow, for one, shows only in the narrow type."""
    second, _ = _in_float32(actual, expected, inputs, options)
    if second.ok and not first.ok:
        first.notes.append("they agree in float32, so this comes from the models' own types")
        return first
    return _noted(second, first)


def try_recheck(
    first: ModelReport, actual: nn.Module, expected: nn.Module, inputs: Any, options: Options
) -> ModelReport | str:
    """The verdict in float32, or why there is none to be trusted."""
    try:
        second, sides = _in_float32(actual, expected, inputs, _without_criteria(options))
        doubt = _narrowed(sides) if second.ok else _doubt(first, second, sides)
    except Exception as error:  # The models' own code runs here, in a type that it may refuse.
        line = str(error).partition("\n")[0]
        return f"it raised {type(error).__name__}: {line}"
    if doubt:
        return doubt
    if not second.ok:
        return _noted(second, first)
    note = f"rechecked in float32, where the largest error is {number(second.noise)}"
    return replace(first, notes=[*first.notes, note])


def find_earlier_fault(
    first: ModelReport, actual: nn.Module, expected: nn.Module, inputs: Any, options: Options
) -> ModelReport:
    """A fault that starts beneath the noise may break through only many layers later."""
    second = try_recheck(first, actual, expected, inputs, options)
    if isinstance(second, str):
        return first
    passed = {layer.key for layer in takewhile(lambda layer: not layer.diverges, first.layers)}
    earlier = any(layer.diverges and layer.key in passed for layer in second.layers)
    return second if earlier else first


def _in_float32(
    actual: nn.Module, expected: nn.Module, inputs: Any, options: Options
) -> tuple[ModelReport, Sequence[Widened]]:
    of_actual = Widened(actual, options.selection.renamed)
    of_expected = Widened(
        expected, partial(options.selection.renamed_toward, dict(of_actual.modules))
    )
    sides = of_expected.other, of_actual.other = of_actual, of_expected
    inputs, recordings = cast(inputs, torch.float32), []
    for side in sides:
        with side.applied():
            recordings.append(record(side.model, inputs, layer_inputs=True))
    return report_on(recordings[0], recordings[1], options), sides


def _noted(second: ModelReport, first: ModelReport) -> ModelReport:
    outcome = f"are within a noise of {number(first.noise)}" if first.ok else "differ too"
    second.notes.append(
        f"this is a run in float32, with equally rounded weights; in their own types they {outcome}"
    )
    return second


def _without_criteria(options: Options) -> Options:
    """A layer with a criterion of its own has met it, and ``max_ulp`` depends on the type."""
    anything = CRITERIA | {"atol": ANY_FINITE}
    overrides = tuple(
        Override(
            glob, matches, changes if CRITERIA.keys().isdisjoint(changes) else changes | anything
        )
        for glob, matches, changes in options.overrides or ()
    )
    return options._replace(overrides=overrides or None)


def _narrowed(sides: Sequence[Widened]) -> str | None:
    narrow = (event for side in sides for event in side.events if event.doubt == HALF)
    return next((f"{module_in_words(event.module)} {HALF}" for event in narrow), None)


def _doubt(first: ModelReport, second: ModelReport, sides: Sequence[Widened]) -> str | None:
    """Why a correct port might have diverged in this way."""
    blamed = second.first_divergence
    layer = next((layer for layer in second.layers if layer.diverges), None)
    # A fault is no larger for being computed precisely.
    if blamed is None or not layer or layer.nonfinite or (layer.rel_l2 or 1) > 2 * first.noise:
        return "the models compute something else in that type"
    paired = {"", *(layer.path for layer in second.layers)}
    of_actual, of_expected = (_reaching(blamed, side, paired) for side in sides)
    doubts = (f"{module_in_words(e.module)} {e.doubt}" for e in of_actual + of_expected if e.doubt)
    cause = next(doubts, None)
    if not cause and _rounded_apart({e.weight for e in of_actual + of_expected if e.weight}, sides):
        cause = "the weights there could not be rounded alike"
    found = f"{module_in_words(blamed)} is then off by {number(layer.rel_l2 or 0)}"
    return cause and f'{found}, but {cause}; recheck="float32" counts it as a divergence'


def _reaching(blamed: str, side: Widened, paired: set[str]) -> list[Event]:
    """The events that may have changed a module's result, and that no output has cleared."""

    def reaches(event: Event) -> bool:
        compared = [path for path in lineage(event.module) if path in paired][-1]
        return compared in lineage(blamed) or blamed in lineage(compared)

    return list(filter(reaches, side.events[: side.ends.get(blamed)]))


def _rounded_apart(names: set[str], sides: Sequence[Widened]) -> bool:
    """Whether rounding left the sides with different numbers, as when one folds in a scale.

    Weights that were only renamed, fused or permuted still have the same sum of bit patterns.
    """
    sums = [0] * len(sides)
    for name in names:
        found = {at: side.weights[name] for at, side in enumerate(sides) if name in side.weights}
        eps = max(torch.finfo(t.dtype).eps for t in found.values() if t.is_floating_point())
        wide = {at: sides[at].wide(name, t.detach()).cpu() for at, t in found.items()}
        if len(wide) == len(sides) and _is_fault(wide[0], wide[1], eps):
            continue
        for at, values in wide.items():
            if not torch.equal(values, values.round()):  # A mask loses nothing to rounding.
                sums[at] += int(values.view(torch.int32).sum())
    return len(set(sums)) > 1


def _is_fault(of_actual: torch.Tensor, of_expected: torch.Tensor, eps: float) -> bool:
    """Rounding twice moves a few values of a weight, and each by one step."""
    if (
        of_actual.shape != of_expected.shape
        or torch.dist(of_actual, of_expected) > _REWRITTEN * of_expected.norm()
    ):
        return False
    few = (of_actual != of_expected).sum() <= of_actual.numel() / 4 + 1
    return not (few and torch.allclose(of_actual, of_expected, rtol=eps, atol=1e-7))
