"""Finds the other files that belong to a file: its shards, parts and external data."""

import os
import re
from pathlib import Path
from typing import Any

from tensormatch.formats.contents import refuse_pointer
from tensormatch.formats.io.source import File
from tensormatch.formats.io.tars import Member

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>[.\w]+)")
"""The name of one of several shards, such as ``model-00001-of-00002.safetensors``."""


def companion(file: File, name: Any, what: str) -> File:
    """Open the file that ``file`` refers to as ``name``. It must be in or below the same folder.

    In a Hugging Face cache, a snapshot's files may also be links to their repository's blobs.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise file.error(f"{what} has no valid file name")
    if isinstance(file, Member):
        return refuse_pointer(file.sibling(name))
    folder = os.path.realpath(os.path.dirname(file.path))
    path = os.path.join(folder, name)
    real = os.path.realpath(path)
    escapes = os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] == os.pardir
    if escapes or not (os.path.commonpath([real, folder]) == folder or _is_cached(folder, path)):
        raise file.error(f"{what} {name!r} lies outside the folder")
    if not os.path.exists(real):
        raise file.error(f"{what} {name!r} is missing")
    return refuse_pointer(File(os.path.join(os.path.dirname(file.given), name)))


def _is_cached(folder: str, path: str) -> bool:
    """Whether ``path`` links to a blob, which may in turn link into the cache's shared store."""
    snapshots = [parent for parent in Path(folder).parents if parent.name == "snapshots"]
    if not snapshots or not os.path.islink(path):
        return False
    repository = snapshots[0].parent
    target = os.path.join(os.path.dirname(path), os.readlink(path))
    blobs, store = repository / "blobs", repository.parent / "blobs"
    is_blob = os.path.realpath(os.path.dirname(target)) == os.path.realpath(blobs)
    real = os.path.realpath(target)
    return is_blob and any(real.startswith(os.path.realpath(r) + os.sep) for r in (blobs, store))


def numbered_names(shard: File) -> list[str]:
    """The names of all the shards that the name of ``shard`` implies, its own included."""
    parts = NUMBERED.fullmatch(os.path.basename(shard.path))
    if parts is None:
        return []
    first = min(int(parts["number"]), 1)
    # Some writers count from zero, and then give the last number in place of the count.
    numbers = range(first, int(parts["count"]) + 1)
    names = [f"{parts['stem']}-{n:05}-of-{parts['count']}{parts['suffix']}" for n in numbers]
    if not first and not os.path.lexists(os.path.join(os.path.dirname(shard.path), names[-1])):
        names.pop()
    return names
