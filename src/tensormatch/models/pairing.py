"""Decides which output of one recording faces which of the other."""

import json
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from tensormatch.check.options import Options
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.models.keys import INPUT, Key
from tensormatch.models.tape import VERSION
from tensormatch.tensor.tensor_map import TensorMap

_CANDIDATES = 8
"""How many outputs of one module are tried as the partner of an ONNX value."""


class Output(NamedTuple):
    key: Key
    view: View
    position: int
    """In the order of running."""


class Paired(NamedTuple):
    actual: Output
    expected: Output


Distance = Callable[[Paired], float]


class Run:
    """One recording, after renames and filters."""

    def __init__(
        self, recording: TensorMap, role: str, options: Options, rename: Callable[[str], str]
    ) -> None:
        metadata = recording.metadata
        _require_recording(metadata, metadata.get("path", role))
        self.inferred = metadata.get("runtime") == "onnx"
        """Whether the modules' outputs were inferred from a graph, and so have no true names."""
        self.opaque: dict[str, str] = json.loads(metadata.get("opaque", "{}"))
        self.inputs: dict[Key, Output] = {}
        self.outputs: list[Output] = []
        self.modules: dict[str, list[Output]] = defaultdict(list)
        origins: dict[str, str] = {}
        for position, (text, view) in enumerate(recording.views().items()):
            key = Key.parse(text)
            module = key.module and rename(key.module)
            if (first := origins.setdefault(module, key.module)) != key.module:
                raise Error(f"rename_keys gives {first!r} and {key.module!r} one path, {module!r}")
            output = Output(key._replace(module=module), view, position)
            if key.part == INPUT:
                self.inputs[output.key] = output
            elif _selected(output.key, options):
                self.outputs.append(output)
                self.modules[module].append(output)
        self.paths = origins.keys()
        if "" not in origins:
            found = "".join(f", only a {kind}" for kind in list(self.opaque.values())[:1])
            raise Error(f"the {role} model's output holds no tensor{found}")


def _require_recording(metadata: dict[str, str], name: str) -> None:
    version = metadata.get("recording")
    if version is None:
        raise Error(
            f"{name} is not a recording, so its order means nothing; see tensormatch.record"
        )
    if version != VERSION:
        raise Error(
            f"{name} is a recording in format {version}, and this tensormatch reads {VERSION}"
        )


def spellings(key: Key) -> list[str]:
    """What a glob may match: a module, one call, one part, or the name of a final output."""
    return [key.module or key.part, str(key._replace(part="")), str(key)]


def _selected(key: Key, options: Options) -> bool:
    names = spellings(key)
    included = options.include is None or any(map(options.include, names))
    return included and not (options.exclude and any(map(options.exclude, names)))


def runs(actual: TensorMap, expected: TensorMap, options: Options) -> tuple[Run, Run]:
    """As for files, expected's paths are renamed only where that gives them a partner."""
    mine = Run(actual, "actual", options, options.renamed)

    def rename(path: str) -> str:
        new = options.renamed(path)
        return new if path not in mine.paths and new in mine.paths else path

    return mine, Run(expected, "expected", options, rename)


def pair_up(actual: Run, expected: Run, distance: Distance) -> list[Paired]:
    """The pairs, in the order that expected ran them."""
    pairs = []
    for module, theirs in expected.modules.items():
        mine = actual.modules.get(module, [])
        if module and (actual.inferred or expected.inferred):
            pairs += _by_value(mine, theirs, distance)
        else:
            pairs += _by_name(mine, theirs)
    if actual.inferred != expected.inferred:
        pairs = _with_fusions(pairs, actual, expected, distance)
    return sorted(pairs, key=lambda pair: pair.expected.position)


def _by_name(mine: list[Output], theirs: list[Output]) -> list[Paired]:
    """Within each call, what is left pairs in order, as a tuple's parts do with a dict's."""
    spare = {output.key: output for output in mine}
    pairs = [Paired(spare.pop(e.key), e) for e in theirs if e.key in spare]
    taken = {pair.expected.key for pair in pairs}
    left: dict[int, tuple[list[Output], list[Output]]] = defaultdict(lambda: ([], []))
    for side, outputs in enumerate((spare.values(), [e for e in theirs if e.key not in taken])):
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


def _by_value(mine: list[Output], theirs: list[Output], distance: Distance) -> list[Paired]:
    """A graph keeps neither the order of a tuple nor the bounds of calls, so the nearest pair."""
    if len(mine) == len(theirs) and not any(output.key.part for output in mine + theirs):
        return [pair for pair in map(Paired, mine, theirs) if _alike(*pair)]
    candidates = []
    for index, a in enumerate(mine):
        place = index * len(theirs) / len(mine)
        alike = sorted((abs(at - place), at) for at, e in enumerate(theirs) if _alike(a, e))
        candidates += [Paired(a, theirs[at]) for _, at in alike[:_CANDIDATES]]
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


def _with_fusions(
    pairs: list[Paired], actual: Run, expected: Run, distance: Distance
) -> list[Paired]:
    """Exporters fold a batch norm into the convolution before it, and keep one name for both."""
    side, outputs = (
        ("expected", expected.outputs) if actual.inferred else ("actual", actual.outputs)
    )
    following = {before.key: after for before, after in pairwise(outputs)}
    taken = {getattr(pair, side).key for pair in pairs}
    result = []
    for pair in pairs:
        own = getattr(pair, side)
        after = following.get(own.key)
        if after and after.key.module and after.key not in taken and _alike(own, after):
            fused = pair._replace(**{side: after})
            pair = fused if distance(fused) < distance(pair) / 2 else pair
        result.append(pair)
    return result
