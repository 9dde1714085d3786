"""The numbers that a file keeps in its text metadata, such as an adapter's alpha, as settings."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.formats.contents import Contents, parse_any_json

_KEY = "__metadata__.json"
_READ_ELSEWHERE = ("general.architecture", "keras_version", "recording")
"""Each of these entries marks metadata that has a reader of its own."""
_CONFIGS = ("config", "lora_adapter_metadata")
"""Libraries keep a model's settings in these, whatever else the metadata has."""
_PROVENANCE = re.compile(
    r"""
    (.*[._-])? ( (creation|created|save|saved|start|end|m)?_?time(stamp)? | date | created_?at
               | hash | sha\d* | pid | (run|job|session)(_?id)? | epoch | global_step )
    | step
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""The entries that tell when, and in which run, a file was written."""
_OF_TORCHAO = "_tensor_data_names"
"""An entry with this text tells how one tensor is stored, which shows in its values."""
_LONGEST_LITERAL = 1 << 16


def add_stated_numbers(contents: Contents) -> None:
    """Add the entries of the metadata that are more than text, as one file of settings."""
    try:
        if stated := dict(_stated(contents)):
            contents.configs[_KEY] = stated
    except Error as error:  # It matters only once it is compared.
        contents.configs[_KEY] = error


def _stated(contents: Contents) -> Iterator[tuple[str, Any]]:
    has_reader = not contents.metadata.keys().isdisjoint(_READ_ELSEWHERE)
    for name, text in contents.metadata.items():
        if _PROVENANCE.fullmatch(name) or (has_reader and name not in _CONFIGS):
            continue
        value = text if _OF_TORCHAO in text else _parsed(contents, name, text)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            yield name, value


def _parsed(contents: Contents, name: str, text: str) -> Any:
    """The value that JSON or Python's `str` turned into ``text``; else ``text``."""
    try:
        return parse_any_json(contents, text, f"the metadata {name!r}")
    except Error as error:
        if not isinstance(error.__cause__, ValueError):  # It is JSON, but ambiguous or too large.
            raise
    with suppress(ValueError):
        return float(text)
    if len(text) <= _LONGEST_LITERAL:
        failures = ValueError, TypeError, SyntaxError, MemoryError, RecursionError, OverflowError
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return text
