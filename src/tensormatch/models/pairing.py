"""Decides which output of one recording faces which of the other."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

from tensormatch.check.options import Options
from tensormatch.core.errors import Error
from tensormatch.models.keys import Key
from tensormatch.models.runs import Output, Run, runs, spellings
from tensormatch.tensor.tensor_map import TensorMap

Side = Literal["actual", "expected"]
SIDES: tuple[Side, Side] = "actual", "expected"

_CANDIDATES = 8
"""How many outputs of one module are tried as the partner of an ONNX value."""


class Paired(NamedTuple):
    actual: Output
    expected: Output


Distance = Callable[[Paired], float]


class Pairing(NamedTuple):
    actual: Run
    expected: Run
    pairs: list[Paired]
    """In the order that expected ran them."""

    @property
    def inferred(self) -> bool:
        return self.actual.inferred or self.expected.inferred

    def path(self, pair: Paired) -> str:
        """The module's. Of two that were fused, it is the one whose name the graph has kept."""
        return (pair.expected if self.expected.inferred else pair.actual).key.module

    def unpaired(self, side: Side) -> dict[Key, Output]:
        taken = {getattr(pair, side).key for pair in self.pairs}
        return {o.key: o for o in getattr(self, side).outputs if o.key not in taken}


def pair_up(
    actual: TensorMap, expected: TensorMap, options: Options, distance: Distance
) -> Pairing:
    of_actual, of_expected = runs(actual, expected, options)
    pairing = Pairing(of_actual, of_expected, [])
    for module, outputs in of_expected.modules.items():
        sides = of_actual.modules.get(module, []), outputs
        inferred = module and pairing.inferred
        pairing.pairs.extend(_by_value(*sides, distance) if inferred else _by_name(*sides))
    if of_actual.inferred != of_expected.inferred:
        _follow_fusions(pairing, distance)
    pairing.pairs.sort(key=lambda pair: pair.expected.position)
    _require_pairs(pairing, options)
    return pairing


def _require_pairs(pairing: Pairing, options: Options) -> None:
    actual, expected, pairs = pairing
    keys = [output.key for output in actual.outputs + expected.outputs]
    if not keys:
        raise Error("include and exclude leave nothing to compare")
    for glob in filter(None, [options.include, *(glob for _, glob, _ in options.overrides or ())]):
        if (idle := glob.idle([name for key in keys for name in spellings(key)])) is not None:
            raise Error(f"the pattern {idle!r} matches no layer")
    if not pairs or (any(key.module for key in keys) and not any(map(pairing.path, pairs))):
        of_actual, of_expected = ([*filter(None, run.modules)][:3] for run in (actual, expected))
        raise Error(
            f"no layer is in both models: actual has {of_actual or 'none'} and expected "
            f"{of_expected or 'none'}; pair them with rename_keys, "
            "or use compare for the outputs alone"
        )


def _by_name(of_actual: list[Output], of_expected: list[Output]) -> list[Paired]:
    """Within each call, what is left pairs in order, as a tuple's parts do with a dict's."""
    spare = {output.key: output for output in of_actual}
    pairs = [Paired(spare.pop(e.key), e) for e in of_expected if e.key in spare]
    taken = {pair.expected.key for pair in pairs}
    left: dict[int, tuple[list[Output], list[Output]]] = defaultdict(lambda: ([], []))
    for side, outputs in enumerate(
        (spare.values(), [e for e in of_expected if e.key not in taken])
    ):
        for output in outputs:
            left[output.key.call][side].append(output)
    matched = {key.call for key in taken}
    for call, (actuals, expecteds) in left.items():
        found = []
        for e in expecteds:
            if a := next((a for a in actuals if a.view.shape == e.view.shape), None):
                actuals.remove(a)
                found.append(Paired(a, e))
        if not found and call not in matched and actuals and expecteds:
            found = [Paired(actuals[0], expecteds[0])]  # Their shapes differ, which is a finding.
        pairs += found
    return pairs


def _by_value(
    of_actual: list[Output], of_expected: list[Output], distance: Distance
) -> list[Paired]:
    """A graph keeps neither the order of a tuple nor the bounds of calls, so the nearest pair."""
    if len(of_actual) == len(of_expected) and not any(
        output.key.part for output in of_actual + of_expected
    ):
        return [pair for pair in map(Paired, of_actual, of_expected) if _alike(*pair)]
    candidates = []
    for index, a in enumerate(of_actual):
        place = index * len(of_expected) / len(of_actual)
        alike = sorted((abs(at - place), at) for at, e in enumerate(of_expected) if _alike(a, e))
        candidates += [Paired(a, of_expected[at]) for _, at in alike[:_CANDIDATES]]
    pairs: list[Paired] = []
    actuals, expecteds = set(), set()
    for a, e in sorted(candidates, key=distance):
        if a.key not in actuals and e.key not in expecteds:
            actuals.add(a.key)
            expecteds.add(e.key)
            pairs.append(Paired(a, e))
    return pairs


def _alike(one: Output, other: Output) -> bool:
    floats = one.view.dtype.grid is not None, other.view.dtype.grid is not None
    return one.view.shape == other.view.shape and floats[0] == floats[1]


def _follow_fusions(pairing: Pairing, distance: Distance) -> None:
    """Exporters fold a batch norm into the convolution before it, and keep one name for both."""
    side: Side = "expected" if pairing.actual.inferred else "actual"
    lone = pairing.unpaired(side)
    following = {one.key: other for one, other in pairwise(getattr(pairing, side).outputs)}
    for index, pair in enumerate(pairing.pairs):
        own = getattr(pair, side)
        after = following.get(own.key)
        if after and after.key.module and after.key in lone and _alike(own, after):
            fused = pair._replace(**{side: after})
            if distance(fused) < distance(pair) / 2:
                pairing.pairs[index] = fused
