"""Reads a recording's keys back into modules and calls, with renames and filters applied."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensormatch.check.options import Options
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.models.keys import INPUT, Key
from tensormatch.models.recorder import VERSION
from tensormatch.models.runtimes import KINDS
from tensormatch.models.samples import Sample, unpacked
from tensormatch.tensor.tensor_map import TensorMap


class Output(NamedTuple):
    key: Key
    view: View
    position: int
    """In the order of running."""


class Run:
    """One recording, after renames and filters."""

    def __init__(
        self, recording: TensorMap, role: str, options: Options, rename: Callable[[str], str]
    ) -> None:
        metadata = recording.metadata
        name = metadata.get("path", role)
        _require_recording(metadata, name)
        self.inferred = any(k.infers_modules for k in KINDS if k.name == metadata.get("runtime"))
        """Whether the modules' outputs were inferred from a graph, and so have no true names."""
        self.opaque: dict[str, str] = json.loads(metadata.get("opaque", "{}"))
        self.inputs: dict[Key, Output] = {}
        self.samples: dict[Key, Sample] = {}
        """Of the inputs that were not kept whole, in the order of the calls."""
        for text, sample in unpacked(metadata.get("samples"), name).items():
            key = Key.parse(text)
            self.samples[key._replace(module=rename(key.module))] = sample
        self.outputs: list[Output] = []
        self.modules: dict[str, list[Output]] = defaultdict(list)
        origins: dict[str, str] = {}
        for position, (text, view) in enumerate(recording.views().items()):
            key = Key.parse(text)
            module = key.module and rename(key.module)
            if (first := origins.setdefault(module, key.module)) != key.module:
                raise Error(f"rename_keys gives {first!r} and {key.module!r} one path, {module!r}")
            output = Output(Key(module, key.call, key.part), view, position)
            if key.part == INPUT:
                self.inputs[output.key] = output
            elif options.selection.selects(*spellings(output.key)):
                self.outputs.append(output)
                self.modules[module].append(output)
        self.paths = origins.keys()
        if "" not in origins:
            found = "".join(f", only a {kind}" for kind in list(self.opaque.values())[:1])
            raise Error(f"the {role} model's output holds no tensor{found}")

    def sample(self, key: Key) -> Sample | None:
        return Sample.of(self.inputs[key].view) if key in self.inputs else self.samples.get(key)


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


def runs(actual: TensorMap, expected: TensorMap, options: Options) -> tuple[Run, Run]:
    of_actual = Run(actual, "actual", options, options.selection.renamed)
    return of_actual, Run(
        expected, "expected", options, partial(options.selection.renamed_toward, of_actual.paths)
    )
