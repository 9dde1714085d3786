"""What a reader finds in a file, and the checks that several readers share."""

import json
import os
import re
from importlib import import_module
from typing import Any

from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.io.source import File, Labeled, Source

_CACHED_REPOSITORY = re.compile(r"(.*)/snapshots/[^/]+(/.*)?")


class Contents(Labeled):
    """The makings of a `TensorMap`."""

    def __init__(self, format: str, label: str) -> None:
        self.format = format
        self.label = label
        self.views: dict[str, View] = {}
        self.skipped: dict[str, str] = {}
        self.auxiliary: dict[str, Any] = {}
        self.metadata: dict[str, str] = {}
        self.companions: set[str] = set()
        """The paths of other files that this one has drawn on, such as shards."""

    def add(self, key: str, view: View) -> None:
        if key in self.views:
            raise self.error(f"the name {key!r} is repeated")
        self.views[key] = view

    def set_aside(self, key: str, kind: str, value: Any) -> None:
        """List what is no part of the weights, but is compared if the other side has it too."""
        if key not in self.views:
            self.skipped[key], self.auxiliary[key] = kind, value

    def merge(self, other: "Contents", prefix: str = "") -> None:
        for key, view in other.views.items():
            self.add(joined(prefix, key), view)
        for key, kind in other.skipped.items():
            self.skipped[joined(prefix, key)] = kind
        for key, value in other.auxiliary.items():
            self.auxiliary[joined(prefix, key)] = value


def require_small(source: Source, size: int, what: str) -> None:
    if size > limits.HEADER_BYTES:
        raise source.error(f"{what} takes {size:,} bytes; the limit is {limits.HEADER_BYTES:,}")


def require_shallow(source: Labeled, depth: int) -> None:
    if depth > limits.NESTING:
        raise source.error(f"its nesting is deeper than the limit of {limits.NESTING} levels")


def parse_json(source: Source, text: bytes | str, what: str) -> dict[str, Any]:
    """A JSON object. Parsers disagree on what a repeated name means, so one is refused."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            name = next(name for name, _ in pairs if found.pop(name, pairs) is pairs)
            raise source.error(f"the name {name!r} is repeated in {what}")
        return found

    with source.parsing(what):
        try:
            parsed = json.loads(text, object_pairs_hook=unique)
        except RecursionError:
            require_shallow(source, limits.NESTING + 1)
    if not isinstance(parsed, dict):
        raise source.error(f"{what} is not a JSON object")
    return parsed


def read_whole(source: Source, what: str) -> bytes:
    require_small(source, source.size, what)
    return source.head(source.size)


def companion(file: File, name: Any, what: str) -> File:
    """The file that ``file`` calls ``name``, which must lie in or below its own folder.

    In a Hugging Face cache, a snapshot's files may also be links to their repository's blobs.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise file.error(f"{what} has no valid file name")
    folder = os.path.realpath(os.path.dirname(file.path))
    path = os.path.join(folder, name)
    real = os.path.realpath(path)
    climbs = os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == os.pardir
    if climbs or not (os.path.commonpath([real, folder]) == folder or _is_cached(folder, path)):
        raise file.error(f"{what} {name!r} lies outside the folder")
    if not os.path.exists(real):
        raise file.error(f"{what} {name!r} is missing")
    return refuse_pointer(File(os.path.join(os.path.dirname(file.given), name)))


def _is_cached(folder: str, path: str) -> bool:
    """Whether ``path`` links to a blob, which may in turn link into the cache's shared store."""
    cached = _CACHED_REPOSITORY.fullmatch(folder)
    if cached is None or not os.path.islink(path):
        return False
    target = os.path.join(os.path.dirname(path), os.readlink(path))
    blobs, store = (os.path.join(root, "blobs") for root in (cached[1], os.path.dirname(cached[1])))
    is_blob = os.path.realpath(os.path.dirname(target)) == os.path.realpath(blobs)
    real = os.path.realpath(target)
    return is_blob and any(real.startswith(os.path.realpath(r) + os.sep) for r in (blobs, store))


def refuse_pointer(file: File) -> File:
    if file.size < 1024 and b"version https://git-lfs" in file.head(32):
        raise file.error("this is a Git LFS pointer, not the data; run `git lfs pull`")
    return file


def library(source: Source, module: str, extra: str) -> Any:
    """The optional library that reading ``source`` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        advice = f"pip install 'tensormatch[{extra}]'"
        raise source.error(f"reading it needs the {module} package: {advice}") from error
