"""The settings of the layers in a Keras model, and their wiring, whatever their names."""

import json
import re
from collections import Counter
from typing import Any

from tensormatch.formats import limits
from tensormatch.formats.contents import parse_json
from tensormatch.formats.io.source import Source

_OF_ONE_BUILD = re.compile(
    r"name|module|registered_name|shared_object_id|(build|compile)_config|build_input_shape"
    r"|inbound_nodes|(input|output)_layers|dtype|trainable|seed"
    r"|.*_(initializer|regularizer|constraint)"
)
_IDLE = re.compile(r"InputLayer|\w*Dropout\w*|GaussianNoise|Random(?!Crop)\w+")
"""The layers that do nothing outside of training."""
_COMMUTATIVE = ("Add", "Multiply", "Average", "Maximum", "Minimum")


def read_layers(source: Source, text: bytes | str) -> dict[str, Any]:
    """The settings in a config that Keras wrote into ``source``."""
    parsed = parse_json(source, text, "the config")
    with source.parsing("the config"):
        return _plain(parsed.get("config") or {}, source, 0)


def _plain(value: Any, source: Source, depth: int) -> Any:
    limits.require_shallow(source, depth)
    if isinstance(value, list):
        return [_plain(item, source, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    stated = {key: item for key, item in value.items() if not _OF_ONE_BUILD.fullmatch(key)}
    if isinstance(stated.get("layers"), list):
        del stated["layers"]
        stated |= _Graph(value).settings()
    return {key: _plain(item, source, depth + 1) for key, item in stated.items()}


def _is_in_training(layer: dict[str, Any]) -> bool:
    """Whether the model calls a layer with ``training=True``, even when it predicts."""
    return '"training": true' in json.dumps(layer.get("inbound_nodes"))


def _own_settings(layer: dict[str, Any]) -> dict[str, Any]:
    """A layer's config, in which an activation that is an object can face one that is a word."""
    config = dict(layer["config"])
    if isinstance(used := config.get("activation"), dict):
        own = used.get("config")
        name = own if isinstance(own, str) else used.get("class_name")
        config |= {"activation": name, "activation_config": own}
    if layer["class_name"] == "Cast":  # Any other layer's dtype is only its precision.
        config["to"] = config.get("dtype")
    return config


class _Graph:
    """A model's layers, each known by its class and a count. Its name varies between builds."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.model = model
        self.layers = {layer["name"]: layer for layer in model["layers"] if "name" in layer}
        self.labeled: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        for layer in model["layers"]:
            if not _IDLE.fullmatch(kind := layer["class_name"]) or _is_in_training(layer):
                self.labeled[f"{kind}_{seen[kind]}"] = layer
                seen[kind] += 1
        self.labels = {layer.get("name"): label for label, layer in self.labeled.items()}
        for number, name in enumerate(self._sources(model.get("input_layers"))):
            self.labels[name[0]] = f"input_{number}"

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {"layers": list(self.labeled)}
        for label, layer in self.labeled.items():
            found[label] = _own_settings(layer)
            if calls := layer.get("inbound_nodes"):
                is_unordered = layer["class_name"] in _COMMUTATIVE
                # Keras 2 wrote a call as a list, in other terms, so the two are never paired.
                key = "calls" if isinstance(calls[0], dict) else "inbound"
                found[label] = found[label] | {key: [self._text(c, is_unordered) for c in calls]}
        if "output_layers" in self.model:
            found["outputs"] = [*map(self._text, self._sources(self.model["output_layers"]))]
        return found

    def _source(self, value: Any) -> list[Any] | None:
        """The layer, call and output that ``value`` refers to, if it stands for a tensor."""
        if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
            value = value["config"]["keras_history"]
        is_reference = isinstance(value, list) and value[2:] and isinstance(value[1], int)
        return value if is_reference and str(value[0]) in self.layers else None

    def _sources(self, value: Any) -> list[list[Any]]:
        if source := self._source(value):
            return [source]
        inside = value.values() if isinstance(value, dict) else value if type(value) is list else ()
        return [source for item in inside for source in self._sources(item)]

    def _text(self, value: Any, is_unordered: bool = False) -> str:
        """A call's arguments. Versions differ in which of the unset ones they write."""
        if source := self._source(value):
            name, call, output, *keywords = source
            calls = self.layers[name].get("inbound_nodes") or [None]
            if name not in self.labels:  # An idle layer passes its input on.
                return "".join(map(self._text, self._sources(calls[min(call, len(calls) - 1)])[:1]))
            label = self.labels[name] + (f"#{call}" if calls[1:] else "")
            return label + (f"[{output}]" if output else "") + self._text(keywords)
        if isinstance(value, dict):
            stated = [k for k in sorted(value) if value[k] is not None and value[k] is not False]
            texts = {k: self._text(value[k], is_unordered) for k in stated}
            return ", ".join(
                text if key in ("args", "kwargs") else f"{key}={text}"
                for key, text in texts.items()
                if text
            )
        if isinstance(value, list):
            items = [text for item in value if (text := self._text(item, is_unordered))]
            return f"({', '.join(sorted(items) if is_unordered else items)})" if items else ""
        return repr(value)
