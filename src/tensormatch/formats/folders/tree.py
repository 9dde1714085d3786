"""A plain folder: every tensor file in it and below it, under that file's path."""

import os
import re

from tensormatch.formats.contents import Contents
from tensormatch.formats.folders.shards import read_numbered
from tensormatch.formats.io.companions import NUMBERED
from tensormatch.formats.limits import require_shallow
from tensormatch.formats.location import Location
from tensormatch.formats.raw import read_dump, trtexec_name
from tensormatch.formats.table import RAW, recognize

NOT_TENSORS = re.compile(r".*\.(json|jinja|md|txt|ya?ml|py)|LICENSE|.*\.model", re.IGNORECASE)
"""Configs, documents, code and tokenizers. They are not even listed as skipped."""
_DUMP = re.compile(r".*\.(raw|bin|dat)", re.IGNORECASE)
_HAS_COMPANIONS = (".index.json", ".onnx")
"""Files that name other files. They are read first, so that those are not read twice."""


def read(folder: Location) -> Contents:
    return add_entries(Contents("folder", folder.label), folder, folder.names)


def read_subfolder(folder: Location) -> Contents:
    """Read a folder of any kind inside another, without following links in circles."""
    require_shallow(folder, len(folder.ancestors))
    if os.path.realpath(folder.path) in (os.path.realpath(each.path) for each in folder.ancestors):
        raise folder.error("this link leads back to a folder that holds it")
    return recognize(folder).read(folder)


def add_entries(contents: Contents, folder: Location, names: list[str]) -> Contents:
    """``contents`` with these entries of ``folder`` added, each below its name.

    If the folder that was loaded holds just one checkpoint, the result has that checkpoint's keys.
    """
    entries = {name: folder.child(name) for name in names}
    parts = _read_files(contents, [entry for entry in entries.values() if not entry.is_folder])
    for name, entry in entries.items():
        if entry.is_folder and ((part := read_subfolder(entry)).views or part.skipped):
            parts[name] = part
    with_tensors = [name for name, part in parts.items() if part.views]
    if len(with_tensors) == 1 and not folder.ancestors and not contents.views:
        (name,) = with_tensors
        only = parts[name]
        if "" not in only.views and not entries[name].is_folder:
            only.skipped |= contents.skipped | {other: "file" for other in parts if other != name}
            return only
    for name, entry in entries.items():
        if name in parts:
            contents.merge(parts[name], name if entry.is_folder else _stem(name))
    return contents


def _read_files(contents: Contents, files: list[Location]) -> dict[str, Contents]:
    """Read the files that hold tensors, by name, and list the others in ``contents.skipped``.

    A shard or a file of external data is read as part of the file that refers to it.
    """
    parts: dict[str, Contents] = {}
    unknown = []
    for file in sorted(files, key=lambda file: not file.name.endswith(_HAS_COMPANIONS)):
        if _is_claimed(file):
            continue
        format = recognize(file)
        if format is RAW:
            unknown.append(file)
            continue
        is_shard = NUMBERED.fullmatch(file.name) and not format.reads_all_shards
        parts[file.name] = read_numbered(file.file) if is_shard else format.read(file)
        file.claimed.update(map(os.path.abspath, parts[file.name].companions))
    for file in unknown:
        if _is_claimed(file):
            continue
        if _DUMP.fullmatch(file.name):
            counterpart = file.hints.other_views.get(_stem(file.name))
            parts[file.name] = read_dump(file.file, file.hints, counterpart)
        elif not NOT_TENSORS.fullmatch(file.name):
            contents.skipped[file.name] = "file"
    return parts


def _is_claimed(file: Location) -> bool:
    return os.path.abspath(file.path) in file.claimed


def _stem(name: str) -> str:
    """The key that a file's name gives: without its suffix, shard number or ``trtexec`` hints."""
    if numbered := NUMBERED.fullmatch(name):
        return numbered["stem"]
    return trtexec_name(name) or os.path.splitext(name.removesuffix(".index.json"))[0]
