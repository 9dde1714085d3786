"""Pairs the settings that two models both state."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensormatch.backends.containers import Leaves, Other, Walk
from tensormatch.core.errors import Error
from tensormatch.core.grouping import grouped
from tensormatch.core.paths import joined, last_key
from tensormatch.core.words import counted
from tensormatch.pairing.conventions.config import Config, Setting
from tensormatch.pairing.conventions.gguf import metadata
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import Operator, TensorMap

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
    def paths(self) -> tuple[str, ...]:
        return self.path, *self.aliases


def add_settings(
    pairs: list[SettingPair], actual: Leaves, expected: Leaves, selection: Selection
) -> list[str]:
    """Add the selected settings that differ to both sides' leaves. A note counts the others."""
    agreeing = 0
    for pair in pairs:
        if not selection.selects(*pair.paths):
            continue
        if pair.actual == pair.expected:
            agreeing += 1
            continue
        path = pair.path
        if isinstance(held := actual.get(path), Other) and isinstance(held.value, Setting):
            continue  # GGUF states some settings twice, and one line tells enough.
        while path in actual or path in expected:  # A tensor may have that key too.
            path += "'"
        actual[path], expected[path] = Other(pair.actual), Other(pair.expected)
    verb = "matches" if agreeing == 1 else "match"
    return [f"{counted(agreeing, 'setting')} {verb}"] if agreeing else []


def pair_settings(actual: Walk, expected: Walk, selection: Selection) -> list[SettingPair]:
    """The settings of the models that face each other among two sides' files."""
    pairs: list[SettingPair] = []
    actual_models = _models(actual.files)
    for root, expected_model in _models(expected.files).items():
        if root in actual_models:
            pairs += _of_models(root, actual_models[root], expected_model, selection)
    for root, file in expected.files.items():
        if root in actual.files:
            pairs += _of_operators(root, actual.files[root].operators, file.operators)
    return pairs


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
        keys = one.spelling, other.spelling, last_key(label)
        aliases = [joined(root, prefix + key) for key in keys for prefix in ("config.", "")]
        yield SettingPair(joined(root, f"config.{label}"), one, other, tuple(aliases))


def _of_operators(
    root: str, actual: Mapping[str, "Operator"], expected: Mapping[str, "Operator"]
) -> Iterator[SettingPair]:
    """The attributes of the nodes that compute a value of one name in one way.

    An optimizer may put another operator in a node's place, but that one takes other inputs.
    """
    for output, operator in expected.items():
        partner = actual.get(output)
        if partner is not None and partner.kind != operator.kind:
            if partner.inputs == operator.inputs:
                one, other = (Setting("op_type", "op_type", o.kind) for o in (partner, operator))
                yield SettingPair(joined(root, f"{output}@op_type"), one, other)
        elif partner is not None:
            for name in operator.attributes | partner.attributes:
                one, other = (
                    Setting(name, name, o.attributes.get(name)) for o in (partner, operator)
                )
                yield SettingPair(joined(root, f"{output}@{name}"), one, other)


def _models(files: Mapping[str, "TensorMap"]) -> dict[str, Model]:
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
    by_name = grouped(actual.settings, lambda setting: setting.name)
    for other in expected.settings:
        for one in by_name.get(other.name, ()):
            if one.spelling == other.spelling or (actual.heeds(one) and expected.heeds(other)):
                yield one, other
