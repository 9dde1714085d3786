"""The settings of the layers in a ``.keras`` file, without what differs between two builds."""

import re
from collections import Counter
from typing import Any

from tensormatch.formats import limits
from tensormatch.formats.contents import read_json
from tensormatch.formats.io.source import Source

_OF_ONE_BUILD = re.compile(
    r"name|module|registered_name|shared_object_id|(build|compile)_config|build_input_shape"
    r"|inbound_nodes|(input|output)_layers|dtype|trainable|seed"
    r"|.*_(initializer|regularizer|constraint)"
)
_IDLE = re.compile(r"InputLayer|\w*Dropout\w*|GaussianNoise|Random\w+")
"""The layers that do nothing outside of training."""


def read_layers(source: Source) -> dict[str, Any]:
    """The settings in a ``config.json`` that Keras wrote."""
    parsed = read_json(source, "the config")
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
        layers = _by_class(stated.pop("layers"))
        stated |= {"layers": list(layers), **layers}
    return {key: _plain(item, source, depth + 1) for key, item in stated.items()}


def _by_class(layers: list[Any]) -> dict[str, Any]:
    """Each layer's settings, under its class and a count. Its name varies between builds."""
    seen: Counter[str] = Counter()
    found = {}
    for layer in layers:
        if not _IDLE.fullmatch(kind := layer["class_name"]):
            found[f"{kind}_{seen[kind]}"] = layer["config"]
            seen[kind] += 1
    return found
