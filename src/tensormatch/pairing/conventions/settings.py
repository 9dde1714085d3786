"""Pairs the settings that two models both state, and tells whether they agree."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.pairing.conventions.config import Config, Setting
from tensormatch.pairing.conventions.gguf import metadata
from tensormatch.pairing.selection import Selection
from tensormatch.tensor.tensor_map import Operator, TensorMap

Files = Mapping[str, TensorMap]
Model = metadata.Metadata | dict[str, Any] | Error
"""Where a model states its settings: in GGUF's metadata, or in a config that may be unreadable."""


class SettingPair(NamedTuple):
    """One setting, as each side states it."""

    path: str
    actual: Setting
    expected: Setting
    aliases: tuple[str, ...] = ()
    """What else ``include`` and ``exclude`` may call it."""

    @property
    def agrees(self) -> bool:
        actual, expected = self.actual.value, self.expected.value
        if isinstance(actual, int) and isinstance(expected, int):
            return actual == expected
        if actual is None or expected is None:  # Null, false and zero all switch something off.
            return not (actual or expected)
        return bool(_in_float32(actual) == _in_float32(expected))


def pair_settings(actual: Files, expected: Files, selection: Selection) -> Iterator[SettingPair]:
    """The settings of the models that face each other among two sides' files."""
    actual_models = _models(actual)
    for root, expected_model in _models(expected).items():
        if root in actual_models:
            yield from _of_models(root, actual_models[root], expected_model, selection)
    for root, file in expected.items():
        if root in actual:
            yield from _of_operators(root, actual[root].operators, file.operators)


def _of_models(
    root: str, actual: Model, expected: Model, selection: Selection
) -> Iterator[SettingPair]:
    if unreadable := [model for model in (actual, expected) if isinstance(model, Error)]:
        if selection.selects(joined(root, "config")):
            raise unreadable[0]
        return
    for one, other in _paired(_config(actual, expected), _config(expected, actual)):
        # A config's spelling is better known than GGUF's.
        label = one.spelling if isinstance(expected, metadata.Metadata) else other.spelling
        keys = one.spelling, other.spelling, label.rpartition(".")[2]
        aliases = [joined(root, prefix + key) for key in keys for prefix in ("config.", "")]
        yield SettingPair(joined(root, f"config.{label}"), one, other, tuple(aliases))


def _of_operators(
    root: str, actual: Mapping[str, Operator], expected: Mapping[str, Operator]
) -> Iterator[SettingPair]:
    """The attributes of the nodes that compute a value of one name in one way."""
    for output, operator in expected.items():
        if (partner := actual.get(output)) is not None and partner.kind == operator.kind:
            for name in operator.attributes | partner.attributes:
                one, other = (
                    Setting(name, name, o.attributes.get(name)) for o in (partner, operator)
                )
                yield SettingPair(joined(root, f"{output}@{name}"), one, other)


def _models(files: Files) -> dict[str, Model]:
    models: dict[str, Model] = {}
    for root, file in files.items():
        models |= {joined(root, key): config for key, config in file.configs.items()}
        if file.metadata.get("format") == "gguf":  # It overrules a config that lies beside it.
            models[root] = metadata.Metadata(file.metadata)
    return models


def _config(model: Model, other: Model) -> Config:
    """The settings of ``model``, in the terms in which they can face those of ``other``."""
    if isinstance(model, metadata.Metadata):
        return model.config(facing_config=isinstance(other, dict))
    assert isinstance(model, dict)
    config = Config.of_json(model)
    return other.with_derived(config) if isinstance(other, metadata.Metadata) else config


def _paired(actual: Config, expected: Config) -> Iterator[tuple[Setting, Setting]]:
    """Pair the settings that take effect, and also any others that are spelled alike.

    A config may state one setting twice, and which is read depends on the library's version.
    """
    by_spelling = {(each.name, each.spelling): each for each in actual.settings}
    for setting in expected.settings:
        if setting is expected.in_effect[setting.name]:
            partner = actual.in_effect.get(setting.name)
        else:
            partner = by_spelling.get((setting.name, setting.spelling))
        if partner is not None:
            yield partner, setting


@np.errstate(over="ignore")
def _in_float32(value: Any) -> Any:
    """``value`` with its numbers rounded as GGUF stores them, and as a model computes with them."""
    return json.loads(
        json.dumps(value),
        parse_float=np.float32,
        parse_int=np.float32,
        parse_constant=str,
        object_hook=lambda held: held.get("__float__", held),  # Transformers' own Infinity.
    )
