"""The manifest: versioned JSON in which `save` records what a format has no place for.

A *note* on a tensor holds its dimension names, and its type if the format has no name for it.
"""

import json
from typing import Any

import numpy as np

from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.names import parse_names
from tensormatch.core.view import View
from tensormatch.formats.contents import parse_json, read_whole
from tensormatch.formats.io.source import File, Source

VERSION = 1
MARK = "tensormatch"
FILE_NAME = "tensormatch.json"

Note = dict[str, Any]


def note_on(view: View, *, with_dtype: bool) -> Note:
    note: Note = {"names": view.names} if any(view.names) else {}
    if with_dtype:
        note["dtype"] = view.dtype.carrier.str if view.dtype.kind == "other" else view.dtype.name
    return note


def write_manifest(**fields: Any) -> str:
    return json.dumps({MARK: VERSION, **fields}, separators=(",", ":"))


def read_manifest(source: Source, text: bytes | str) -> dict[str, Any]:
    """Parse a manifest. The result always has ``metadata`` and ``tensors`` (notes by key)."""
    fields: dict[str, Any] = {"metadata": {}, "tensors": {}} | parse_json(
        source, text, "the manifest"
    )
    version = fields.get(MARK)
    if isinstance(version, int) and version > VERSION:
        raise source.error(
            f"saved in format version {version} by a later tensormatch, while this one reads "
            f"version {VERSION}; upgrade tensormatch"
        )
    if not (
        version == VERSION and maps_to(fields["metadata"], str) and maps_to(fields["tensors"], dict)
    ):
        raise source.error("the manifest is damaged")
    return fields


def read_manifest_file(file: File) -> dict[str, Any]:
    return read_manifest(file, read_whole(file, "the manifest"))


def maps_to(value: Any, kind: type) -> bool:
    return isinstance(value, dict) and all(isinstance(each, kind) for each in value.values())


def noted_dtype(source: Source, note: Note) -> DType | None:
    name = note.get("dtype")
    if name is None:
        return None
    with source.parsing("the manifest"):
        is_numpy_code = name[0] in "<>|" and name[1] in "USMm"
        try:
            return dtype_of(np.dtype(name) if is_numpy_code else name)
        except RuntimeError as error:
            raise source.error(f"the manifest names an unknown dtype, {name!r}") from error


def with_noted_names(source: Source, view: View, note: Note) -> View:
    if "names" in note:
        try:
            view.names = parse_names(note["names"], len(view.shape))
        except (RuntimeError, TypeError) as error:
            raise source.error("the manifest's dimension names do not fit a tensor") from error
    return view
