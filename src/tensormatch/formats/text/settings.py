"""JSON and YAML files that state settings, which are compared where both sides state them."""

import re
from typing import Any

from tensormatch.backends.containers import RequiredKind
from tensormatch.core.errors import Error
from tensormatch.formats.contents import Contents, parse_any_json, read_whole
from tensormatch.formats.io.source import Source

YAML = (".yaml", ".yml")
SUFFIXES = (".json", *YAML)
STAMP = re.compile(
    r"(.*_)?(version_*|date|timestamp|commit)|created|(created|saved|exported|updated)_(on|by)"
    r"|(.*_)?(created|saved|exported|updated|converted|started|finished)_at"
)
"""The keys that tell when and by what a file was written."""
PLACE = re.compile(r"(.*_)?(path|filepath|dir|host|hostname)")
"""The keys whose text tells where."""
_STANDARD = re.compile(
    r"""
    config(uration)? | params
    # Transformers, Diffusers and PEFT.
    | (generation|(video_)?preprocessor|processor|feature_extractor|scheduler|adapter)_config
    | (modular_)?model_index
    # Sentence Transformers, OpenCLIP and NeMo.
    | modules | config_sentence_transformers | (sentence_\w+|router|data|open_clip|model)_config
    # Trainers.
    | (train(ing)?_)?args | hparams | (train(ing)?|ds|deepspeed|accelerate)_config
    # Quantizers and exporters.
    | ((hf_)?quant|quantize|quantization|ort|genai|openvino)_config | recipe | .*\.onnx
    """,
    re.VERBOSE,
)
"""The names of the settings that libraries write, and that conversions are known to drop."""
_CUSTOM = re.compile(r"(.*[-_.])?(config|settings|args)([-_.].*)?")


def is_settings(name: str) -> bool:
    stem = name.lower().rpartition(".")[0]
    is_named_so = _STANDARD.fullmatch(stem) or _CUSTOM.fullmatch(stem)
    return name.lower().endswith(SUFFIXES) and is_named_so is not None


def add_settings(contents: Contents, name: str, source: Source, *, key: str) -> None:
    """Add a file of settings. Unless its name is a standard one, the other side must have it."""
    try:
        parsed = parse(name, source)
        contents.configs[key] = parsed if isinstance(parsed, dict) else {"items": parsed}
    except Error as error:  # A damaged file matters only once it is compared.
        contents.configs[key] = error
    is_standard = _STANDARD.fullmatch(name.lower().rpartition(".")[0])
    if not is_standard and re.search(rb"\d", source.head(1 << 20)):
        contents.add_auxiliary(key, RequiredKind("settings"), "a file of settings")


def parse(name: str, source: Source) -> Any:
    """The content of a JSON or YAML file, as values of JSON."""
    if not name.lower().endswith(YAML):
        return parse_any_json(source, read_whole(source, "the JSON"), "the JSON")
    from tensormatch.formats.text.yaml_files import as_json  # PyYAML would slow every start.

    return parse_any_json(source, as_json(source), "the YAML")
