"""Pairs the settings that two models both state."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensormatch.backends.containers import Leaves, Other, Walk
from tensormatch.core.errors import Error
from tensormatch.core.grouping import grouped
from tensormatch.core.paths import joined, last_key, parent_of
from tensormatch.core.words import counted
from tensormatch.formats.text.settings import SUFFIXES
from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.conventions.gguf import metadata
from tensormatch.pairing.conventions.gguf.pooling import poolings
from tensormatch.pairing.conventions.onnx.nodes import paired_nodes
from tensormatch.pairing.conventions.other_settings import settings_in
from tensormatch.pairing.conventions.quantization import paired_schemes, unfollowed_schemes
from tensormatch.pairing.conventions.setting import Setting
from tensormatch.pairing.conventions.tokenizers import by_folder, paired_tokenizers
from tensormatch.pairing.selection import Selection

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import Operator, TensorMap

Model = metadata.Metadata | dict[str, Any] | Error
"""Where a model states its settings: in GGUF's metadata, or in a config that may be unreadable."""
_T = TypeVar("_T")
_PROCESSOR = re.compile(r"(.*\.)?processor_config\.json")
_IN_PROCESSOR = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
"""The sections of a processor's settings that were files of their own before Transformers 5."""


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
    models, originals = _models(actual.files), _models(expected.files)
    for root, one, other in _facing(models, originals, selection):
        compare = _of_other_files if _is_file(root) else _of_models
        pairs += compare(root, one, other, selection)
    for root, own, wanted in _facing(poolings(models), poolings(originals), selection):
        if own.spelling != wanted.spelling:  # Those of one format are paired above.
            aliases = joined(root, own.name), "config"
            pairs.append(SettingPair(joined(root, f"config.{own.name}"), own, wanted, aliases))
    for path, own, wanted in unfollowed_schemes(actual.files, expected.files):
        pairs.append(SettingPair(path, own, wanted, ("config",)))
    for root, graph, partner in _facing(_graphs(actual.files), _graphs(expected.files), selection):
        for path, own, wanted in paired_nodes(graph, partner):
            pairs.append(SettingPair(joined(root, path), own, wanted))
    tokenizers = _facing(by_folder(actual.files), by_folder(expected.files), selection)
    for root, files, partners in tokenizers:
        if selection.selects(path := joined(root, "tokenizer"), "tokenizer"):
            for own, wanted in paired_tokenizers(files, partners):
                pairs.append(SettingPair(joined(path, own.name), own, wanted, (path, "tokenizer")))
    return pairs


def _facing(
    actual: Mapping[str, _T], expected: Mapping[str, _T], selection: Selection
) -> Iterator[tuple[str, _T, _T]]:
    """What both sides have at one path. It follows a rename of the tensors below that path."""

    def moved(root: str) -> str:
        path = selection.renamed(joined(root, "config"))
        return parent_of(path) if last_key(path) == "config" else root

    offered = {**actual, **{moved(root): actual[root] for root in actual if moved(root) != root}}
    for root, held in expected.items():
        if (path := root if root in offered else moved(root)) in offered:
            yield path, offered[path], held


def lone_settings(actual: Walk, expected: Walk, selection: Selection) -> dict[str, str]:
    """The files of settings that only one side has, as things that are not compared."""
    own, others = _stated(actual.files), _stated(expected.files)
    lone = (own.keys() - _models(expected.files)) | (others.keys() - _models(actual.files))
    listed = tuple(
        f"{joined(root, key)}."
        for root, file in (*actual.files.items(), *expected.files.items())
        for key, kind in file.skipped.items()
        if kind == "folder"
    )
    paths = (path for path in sorted(lone) if _is_file(path) and not path.startswith(listed))
    return {path: "settings" for path in paths if selection.selects(path)}


def _is_file(path: str) -> bool:
    """Whether settings are under their file's name, as all but a ``config.json`` are."""
    return path.lower().endswith(SUFFIXES)


def _of_other_files(
    path: str, actual: Model, expected: Model, selection: Selection
) -> Iterator[SettingPair]:
    if isinstance(actual, dict) and isinstance(expected, dict):
        for one, other in _paired(Config(settings_in(actual)), Config(settings_in(expected))):
            yield SettingPair(joined(path, other.spelling), one, other, ("config",))
    for model in (actual, expected):
        if isinstance(model, Error) and selection.selects(path, "config"):
            raise model


def _of_models(
    root: str, actual: Model, expected: Model, selection: Selection
) -> Iterator[SettingPair]:
    if unreadable := [model for model in (actual, expected) if isinstance(model, Error)]:
        if selection.selects(joined(root, "config"), "config"):
            raise unreadable[0]
        return
    pairs = list(_paired(_config(actual, expected), _config(expected, actual)))
    if isinstance(actual, dict) and isinstance(expected, dict):
        pairs += paired_schemes(actual, expected)
    for one, other in pairs:
        # A config's spelling is better known than GGUF's.
        label = one.spelling if isinstance(expected, metadata.Metadata) else other.spelling
        keys = one.spelling, other.spelling, last_key(label)
        aliases = [joined(root, prefix + key) for key in keys for prefix in ("config.", "")]
        yield SettingPair(joined(root, f"config.{label}"), one, other, (*aliases, "config"))


def _graphs(files: Mapping[str, "TensorMap"]) -> dict[str, Mapping[str, "Operator"]]:
    return {
        joined(root, key): graph
        for root, file in files.items()
        for key, graph in file.graphs.items()
    }


def _stated(files: Mapping[str, "TensorMap"]) -> dict[str, Model]:
    return {
        joined(root, key): config
        for root, file in files.items()
        for key, config in file.configs.items()
    }


def _models(files: Mapping[str, "TensorMap"]) -> dict[str, Model]:
    models = _stated(files)
    for root, model in models.items():
        if isinstance(model, dict) and "general.architecture" in model:
            models[root] = metadata.Metadata({key: str(value) for key, value in model.items()})
    for root, file in files.items():
        if file.metadata.get("format") == "gguf":  # It overrules a config that lies beside it.
            models[root] = metadata.Metadata(file.metadata)
    for path, model in list(models.items()):
        if isinstance(model, dict) and _PROCESSOR.fullmatch(path):
            folder = path.removesuffix("processor_config.json")
            for section, name in _IN_PROCESSOR.items():
                if isinstance(model.get(section), dict):
                    models.setdefault(folder + name, model[section])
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
            are_heeded = actual.heeds(one) and expected.heeds(other)
            if (one.spelling == other.spelling or are_heeded) and one.faces(other):
                yield one, other
