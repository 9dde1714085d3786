"""The settings in a JSON or YAML file other than ``config.json``, such as a preprocessor's."""

import re
from collections.abc import Mapping
from typing import Any

from tensormatch.core.paths import last_key
from tensormatch.formats.text.settings import PLACE, STAMP
from tensormatch.pairing.conventions.setting import (
    BOOKKEEPING,
    DEEPEST,
    Section,
    Setting,
    flattened,
)

_OF_OTHER_FILES = re.compile(
    r"""
    .*(processor|extractor)_(type|class) | device | inference_mode | revision | auto_mapping
    | pad_token_id | (train|validation|test)_ds | optim
    # Which tool quantized the weights, and how it packed them, as against what they stand for.
    | meta | producer | quant_method | (checkpoint_)?format | model_file_base_name
    """,
    re.VERBOSE,
)
_COUNTS_ELSEWHERE = re.compile(
    r"_class_name|_target_|quantization(_config)?|compression_config|init_lora_weights"
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")
"""PEFT repeats these initializations as it loads an adapter, which changes the model's weights."""
_NEMO_FILE = re.compile(r"^nemo:[0-9a-f]+_")
"""NeMo gives each file in its archive a new prefix at every save."""
_CLASS = re.compile(r"(\w+\.)*(?P<name>[A-Z]\w+?)((?<=Processor|Tokenizer)Fast)?")


def settings_in(parsed: Mapping[str, Any]) -> list[Setting]:
    stated = flattened(_with_sizes(parsed), "", _is_bookkeeping)
    settings = (Setting(key, key, _plainly(last_key(key), value)) for key, value in stated)
    return [setting for setting in settings if not _is_place(setting)]


def _is_place(setting: Setting) -> bool:
    """A number under such a key is something else, such as the direction of a scan."""
    has_such_a_key = any(map(PLACE.fullmatch, setting.name.split(".")))
    return has_such_a_key and type(setting.value) not in (int, float)


def _is_bookkeeping(key: str) -> bool:
    is_listed = any(kind.fullmatch(key) for kind in (BOOKKEEPING, _OF_OTHER_FILES, STAMP))
    return is_listed and not _COUNTS_ELSEWHERE.fullmatch(key)


def _with_sizes(parsed: Mapping[str, Any], depth: int = 0) -> Mapping[str, Any]:
    """``parsed``, where an image's size that is one number can face one that names its sides."""
    sections = (key for key, value in parsed.items() if isinstance(value, dict) and depth < DEEPEST)
    sizes = {key: _with_sizes(parsed[key], depth + 1) for key in sections}
    for key in ("size", "crop_size"):
        size = parsed.get(key)
        if isinstance(size, int):
            sizes[key] = dict.fromkeys(("height", "width", "shortest_edge"), size)
        elif isinstance(size, dict):
            sizes[key] = size | {"sides": sorted(side for side in size if size[side])}
    return {**parsed, **sizes}


def _plainly(key: str, value: Any, depth: int = 0) -> Any:
    """``value`` without what varies from one save to the next, or with a library's version."""
    if depth > DEEPEST or isinstance(value, Section):
        return value
    if key == "init_lora_weights":
        return value if str(value).startswith(_CHANGE_THE_BASE) else True
    if key == "layers_to_transform" and isinstance(value, int):  # 0 does not mean off here.
        return [value]
    if isinstance(value, str) and (named := _CLASS.fullmatch(value)):  # Classes move.
        return named["name"].replace("FeatureExtractor", "ImageProcessor")
    if isinstance(value, str):
        return _NEMO_FILE.sub("", value)
    if isinstance(value, dict):
        return {name: _plainly(name, item, depth + 1) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [_plainly("", item, depth + 1) for item in value]
    if key.endswith("_token_id") and len(items) == 1:
        return items[0]
    is_set = "modules" in key and all(isinstance(item, str) for item in items)  # As PEFT saves it.
    return sorted(items) if is_set else items
