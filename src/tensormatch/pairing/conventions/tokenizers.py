"""Pairs what two models' tokenizers both state. Of a table, only the first difference is given."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain, starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from tensormatch.core.paths import joined
from tensormatch.formats.gguf.header import read_entries
from tensormatch.formats.io.source import Source
from tensormatch.formats.text.tokenizers import (
    MERGED,
    PROCESSORS_TEMPLATE,
    Tokenizer,
    content_of,
    digest,
    read_templates,
    read_tokenizer,
)
from tensormatch.pairing.conventions.gguf.tokenizer import Stated, copied
from tensormatch.pairing.conventions.setting import Setting

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import TensorMap

Files = Mapping[str, Source]
"""One folder's files by name. A GGUF file has the name `_GGUF`, and overrules the others."""

_GGUF = ""
_NEMO_PREFIX = re.compile(r"^[0-9a-f]+_")
"""It is new at every save."""
_GGUF_TEMPLATE = re.compile(r"tokenizer\.chat_template(\.(?P<name>.+))?")
_NO_NAME = re.compile(r"[^A-Za-z0-9]")


def by_folder(loaded: Mapping[str, "TensorMap"]) -> dict[str, Files]:
    folders: dict[str, dict[str, Source]] = {}
    for root, file in loaded.items():
        by_size = sorted(file._tokenizers.items(), key=lambda item: item[1].source.size)
        for path, (name, source) in by_size:
            files = folders.setdefault(joined(root, path.removesuffix(name).rstrip("./")), {})
            name = _NEMO_PREFIX.sub("", name)
            while name in files:
                name = f"other_{name}"
            files[name] = source
    return dict(folders)


def paired_tokenizers(actual: Files, expected: Files) -> Iterator[tuple[Setting, Setting]]:
    own, wanted = (read_entries(at[_GGUF]) if _GGUF in at else None for at in (actual, expected))
    if own is not None:
        stated = _of_gguf(own, expected) if wanted is None else _of_two_ggufs(own, wanted)
    elif wanted is not None:
        stated = ((name, one, other) for name, other, one in _of_gguf(wanted, actual))
    else:
        stated = _of_folders(actual, expected)
    # A GGUF file without a tokenizer, such as an adapter, uses another file's.
    has_tokenizer = own is None or any(key.startswith("tokenizer.") for key in own)
    if has_tokenizer and (own or wanted):
        stated = chain(stated, _of_templates(_templates(actual, own), _templates(expected, wanted)))
    for name, one, other in stated:
        yield Setting(name, name, one), Setting(name, name, other)


def _templates(files: Files, entries: dict[str, Any] | None = None) -> dict[str, list[str]]:
    """The lines of each chat template, under GGUF's name for it. ``entries`` are a GGUF file's."""
    if entries is None:
        texts = read_templates(files)
    else:
        keys = filter(None, map(_GGUF_TEMPLATE.fullmatch, entries))
        texts = {key["name"] or "default": str(entries[key.string]) for key in keys}
    return _in_lines(texts, "chat_template")


def _in_lines(texts: dict[str, str], prefix: str) -> dict[str, list[str]]:
    """Jinja drops one final newline."""
    return {
        prefix if name == "default" else f"{prefix}.{_NO_NAME.sub('_', name)}": (
            text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        )
        for name, text in texts.items()
    }


def _of_templates(actual: dict[str, list[str]], expected: dict[str, list[str]]) -> Stated:
    """A template may be gained, but no default stands in for a lost one."""
    for name, lines in expected.items():
        sides = (
            {f"line {at}": line for at, line in enumerate(side, 1)}
            for side in (actual.get(name, ()), lines)
        )
        yield _first_difference(name, *sides)


def _of_folders(actual: Files, expected: Files) -> Stated:
    shared = sorted(actual.keys() & expected.keys())
    changed = [name for name in shared if digest(actual[name]) != digest(expected[name])]
    for name in changed:
        if not name.startswith(MERGED):
            yield _first_difference(
                name, *(content_of(name, at[name]) for at in (actual, expected))
            )
    if not changed and actual.keys() == expected.keys():  # Copies need not be parsed.
        yield "files", shared, shared
        return
    one, other = read_tokenizer(actual), read_tokenizer(expected)
    own, wanted = one.tokens | one.added, other.tokens | other.added
    if one.tokens and other.tokens:
        gained = _gained_by_loading(one, other)
        yield _of_tokens(own, wanted, (own.keys() - gained) | wanted.keys())
        if one.is_generic and other.is_generic:
            ids = sorted(
                at for at in (one.special - gained) | other.special if at in own and at in wanted
            )
            marks = ({wanted[at]: at in side.special for at in ids} for side in (one, other))
            yield _first_difference("special", *marks)
    else:
        yield _of_tokens(own, wanted, own.keys() & wanted.keys())
    yield from _of_tables(one, other)
    yield from _of_templates(_templates(actual), _templates(expected))
    if PROCESSORS_TEMPLATE in actual.keys() | expected.keys():
        texts = (read_templates(files, of_processor=True) for files in (actual, expected))
        yield from _of_templates(*(_in_lines(each, "processor_chat_template") for each in texts))


def _gained_by_loading(actual: Tokenizer, expected: Tokenizer) -> set[int]:
    """The special tokens that a load and save may have added, since a class or a config names them.

    A role such as ``pad_token`` may be gained too, like any setting that only one side states.
    """
    if not (actual.is_generic and expected.is_generic):
        return actual.special
    roles = [value for name, value in actual.settings.items() if name.endswith("_token")]
    named = [*expected.named, *roles]
    return {at for at in actual.special if actual.added[at] in named}


def _of_tables(one: Tokenizer, other: Tokenizer) -> Stated:
    if one.merges and other.merges:
        yield _first_difference("merges", one.merges, other.merges)
    if one.scores and other.scores:
        count = min(len(one.scores), len(other.scores))
        scores = (np.array(side.scores[:count], np.float32).tolist() for side in (one, other))
        yield _first_difference("scores", *scores)
    for name, table in other.details.items():
        if keys := [key for key in table if key in one.details.get(name, ())]:
            sides = ({key: side.details[name][key] for key in keys} for side in (one, other))
            yield _first_difference(name, *sides)
    for name, value in other.settings.items():
        if name in one.settings:
            yield name, one.settings[name], value


def _of_two_ggufs(actual: dict[str, Any], expected: dict[str, Any]) -> Stated:
    """Their lists, except the templates' names. Single values are among the model's settings."""
    for key, wanted in expected.items():
        is_list = isinstance(wanted, list) and isinstance(actual.get(key), list)
        if is_list and key.startswith("tokenizer.") and key != "tokenizer.chat_templates":
            yield _first_difference(key.removeprefix("tokenizer."), actual[key], wanted)


def _of_gguf(entries: dict[str, Any], files: Files) -> Stated:
    return starmap(_first_difference, copied(entries, files))


def _of_tokens(one: dict[int, str], other: dict[int, str], ids: set[int]) -> tuple[str, Any, Any]:
    order = sorted(ids)
    return _first_difference(
        "tokens", *({at: side.get(at) for at in order} for side in (one, other))
    )


def _first_difference(name: str, one: Any, other: Any) -> tuple[str, Any, Any]:
    """Two tables, cut down to the first entry in which they differ."""
    if one == other:
        return name, True, True
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if not isinstance(one, dict) or not isinstance(other, dict):
        return name, one, other
    key = next(key for key in other | one if one.get(key, ...) != other.get(key, ...))
    _, own, wanted = _first_difference(name, one.get(key, "absent"), other.get(key, "absent"))
    return name, {key: own}, {key: wanted}
