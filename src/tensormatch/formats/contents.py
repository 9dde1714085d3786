"""What a reader finds in a file, and the helpers that several readers share."""

import json
from importlib import import_module
from typing import Any

from tensormatch.backends.containers import Holder
from tensormatch.core.errors import Error
from tensormatch.core.paths import attached, joined
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.io.source import File, Labeled, Source
from tensormatch.tensor.tensor_map import Operator, TokenizerFile


class Contents(Labeled):
    """A reader's result. `load` turns it into a `TensorMap`, whose attributes it shares."""

    def __init__(self, format: str, label: str) -> None:
        self.format = format
        self.label = label
        self.views: dict[str, View] = {}
        self.skipped: dict[str, str] = {}
        self.auxiliary: dict[str, Any] = {}
        self.holders: dict[str, Holder] = {}
        """The objects, groups and datasets that have a place for attributes."""
        self.metadata: dict[str, str] = {}
        self.configs: dict[str, dict[str, Any] | Error] = {}
        self.graphs: dict[str, dict[str, Operator]] = {}
        self.tokenizers: dict[str, TokenizerFile] = {}
        self.companions: set[str] = set()
        """The paths of the other files that were read for this one, such as its shards."""

    def add(self, key: str, view: View) -> None:
        if key in self.views:
            raise self.error(f"the name {key!r} is repeated")
        self.views[key] = view

    def add_auxiliary(self, key: str, kind: str, value: Any) -> None:
        """Add something that is not a weight, and is compared only if both sides have it."""
        if key not in self.views:
            self.skipped[key], self.auxiliary[key] = kind, value

    def set_aside(self, key: str, kind: str) -> None:
        """Make one of the tensors auxiliary."""
        self.add_auxiliary(key, kind, self.views.pop(key))

    def merge(self, other: "Contents", prefix: str = "") -> None:
        """Add everything in ``other``, with its keys below ``prefix``."""
        for key, view in other.views.items():
            self.add(joined(prefix, key), view)
        for key, kind in other.skipped.items():
            self.skipped[attached(prefix, key)] = kind
        for key, value in other.auxiliary.items():
            self.auxiliary[attached(prefix, key)] = value
        for key, holder in other.holders.items():
            self.holders[attached(prefix, key)] = holder
        self.merge_settings(other, prefix)

    def merge_settings(self, other: "Contents", prefix: str) -> None:
        """Add what ``other`` has that counts only where both sides have it."""
        for key, config in other.configs.items():
            self.configs[joined(prefix, key)] = config
        for key, graph in other.graphs.items():
            self.graphs[joined(prefix, key)] = graph
        for key, file in other.tokenizers.items():
            self.tokenizers[joined(prefix, key)] = file


def parse_json(source: Source, text: bytes | str, what: str) -> dict[str, Any]:
    """Parse a JSON object."""
    parsed = parse_any_json(source, text, what)
    if not isinstance(parsed, dict):
        raise source.error(f"{what} is not a JSON object")
    return parsed


def read_json(source: Source, what: str) -> dict[str, Any]:
    """Read a file that holds a JSON object. Errors call it ``what``."""
    return parse_json(source, read_whole(source, what), what)


def parse_any_json(source: Labeled, text: bytes | str, what: str) -> Any:
    """Parse JSON. A repeated name is refused, since parsers disagree on its meaning."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            name = next(name for name, _ in pairs if found.pop(name, pairs) is pairs)
            raise source.error(f"the name {name!r} is repeated in {what}")
        return found

    _require_few_values(source, text, what)
    with source.parsing(what):
        try:
            parsed = json.loads(text, object_pairs_hook=unique)
        except RecursionError:
            limits.require_shallow(source, limits.NESTING + 1)
    limits.require_shallow(source, _depth(parsed))
    return parsed


def _depth(parsed: Any) -> int:
    """How many levels of lists and objects a value of JSON has."""
    depth, level = 0, [parsed]
    while holders := [each for each in level if type(each) in (list, dict)]:
        depth += 1
        level = [
            item for each in holders for item in (each.values() if type(each) is dict else each)
        ]
    return depth


def _require_few_values(source: Labeled, text: Any, what: str) -> None:
    """Refuse JSON whose values would fill the memory: each takes many times its size in text."""
    marks = ",[{" if isinstance(text, str) else b",[{"
    if len(text) > limits.JSON_VALUES < sum(map(text.count, marks)):
        raise source.error(f"{what} has more than the limit of {limits.JSON_VALUES:,} values")


def read_whole(source: Source, what: str) -> bytes:
    limits.require_small(source, source.size, what)
    return source.head(source.size)


def refuse_pointer(file: File) -> File:
    """Return ``file``, unless it is the placeholder that Git LFS leaves for a large file."""
    if file.size < 1024 and b"version https://git-lfs" in file.head(32):
        raise file.error("this is a Git LFS pointer, not the data; run `git lfs pull`")
    return file


def library(source: Labeled, module: str, extra: str) -> Any:
    """Import an optional library that ``source`` needs, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        advice = f"pip install {module} (the extra tensormatch[{extra}])"
        raise source.error(f"reading it needs the {module} package: {advice}") from error
