"""Orbax's checkpoints. ``_METADATA`` lists the tree, and each leaf is a Zarr array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tensormatch.formats.contents import Contents, read_json
from tensormatch.formats.folders.tree import add_entries, read_subfolder
from tensormatch.formats.jax.zarr_arrays import array_in, array_in_database, names_in_database
from tensormatch.formats.location import Location
from tensormatch.formats.table import RAW, recognize

_TREE, _DATABASE, _STRINGS = "_METADATA", "manifest.ocdbt", "_strings.json"
_STEP, _NOTES = "_CHECKPOINT_METADATA", "array_metadatas"
_AGGREGATE = "checkpoint"
"""The msgpack file in which early versions kept small leaves."""
_OWN = re.compile(
    r"_[A-Z_]+|_sharding|_strings\.json|manifest\.ocdbt|checkpoint"
    r"|d|ocdbt\..*|array_metadatas|descriptor"
)
"""What Orbax writes besides a folder for each array or item."""
_EMPTY = {"None", "Dict", "List", "Tuple", "NamedTuple"}
_UNNAMED = ("default", "pytree")
"""What Orbax calls a tree that was saved without a name."""


def read(folder: Location) -> Contents:
    """Read the checkpoint, and anything else that was put into its folder."""
    contents = _read_checkpoint(folder)
    contents.metadata |= _custom_metadata(_json(folder, _STEP))
    if _TREE in folder.names or _DATABASE in folder.names:
        done = {key.partition("/")[0] for key in contents.views}
    else:
        done = {name for name in folder.names if folder.child(name).is_folder}
    others = [name for name in folder.names if name not in done and not _OWN.fullmatch(name)]
    return add_entries(contents, folder, others)


def _read_checkpoint(folder: Location) -> Contents:
    if _TREE in folder.names:
        return _read_tree(folder)
    contents = Contents("orbax", folder.label)
    if _DATABASE in folder.names:  # From before there was a list of the tree.
        manifest = folder.child(_DATABASE).file
        for name, version in names_in_database(manifest).items():
            contents.add(name, array_in_database(manifest, name, version, complete=False))
        return contents
    for name in folder.names:  # One step of a manager, with a folder for each item.
        if (item := folder.child(name)).is_folder:
            contents.merge(read_subfolder(item), "" if name in _UNNAMED else name)
    return contents


def _read_tree(folder: Location) -> Contents:
    contents, described = Contents("orbax", folder.label), _json(folder, _TREE)
    contents.metadata |= _custom_metadata(described)
    in_database = described.get("use_ocdbt", _DATABASE in folder.names)
    manifest = folder.child(_DATABASE).file if in_database else None
    version = 3 if described.get("use_zarr3") else 2
    complete = bool(described.get("store_array_data_equal_to_fill_value"))
    strings, aggregated = _json(folder, _STRINGS), _aggregated(folder)
    with folder.parsing(_TREE):
        listed = list(_leaves(described))
    for key, kind, is_stored in listed:
        if kind == "string":
            contents.add_auxiliary(key, "str", strings.get(key))
        elif kind in _EMPTY:
            contents.skipped[key] = kind
        elif not is_stored and key in aggregated.views:
            contents.add(key, aggregated.views[key])
        elif manifest is not None:
            contents.add(key, array_in_database(manifest, key, version, complete))
        else:
            contents.add(key, array_in(_below(folder, key), complete))
    _add_generators(contents, folder)
    return contents


def _custom_metadata(described: dict[str, Any]) -> dict[str, str]:
    custom = described.get("custom_metadata")
    return {key: json.dumps(x) for key, x in custom.items()} if isinstance(custom, dict) else {}


def _add_generators(contents: Contents, folder: Location) -> None:
    """Add the generator of each random key, which each process notes beside its arrays."""
    notes = folder.child(_NOTES)
    for name in notes.names if _NOTES in folder.names else ():
        with notes.parsing(name):
            for array in (each["array_metadata"] for each in _json(notes, name)[_NOTES]):
                if generator := (array.get("ext_metadata") or {}).get("random_key_impl"):
                    contents.add_auxiliary(f"{array['param_name']}@generator", "str", generator)


def _leaves(described: dict[str, Any]) -> Iterator[tuple[str, str, bool]]:
    """The key and kind of each leaf, and whether it is stored as an array of its own."""
    for leaf in described["tree_metadata"].values():
        key = ".".join(str(step["key"]) for step in leaf["key_metadata"])
        value = leaf["value_metadata"]
        yield key, str(value["value_type"]), not value.get("skip_deserialize")


def _json(folder: Location, name: str) -> dict[str, Any]:
    if name not in folder.names:
        return {}
    file = folder.child(name).file
    return read_json(file, name)


def _aggregated(folder: Location) -> Contents:
    file = folder.child(_AGGREGATE)
    if _AGGREGATE not in folder.names or file.is_folder or (format := recognize(file)) is RAW:
        return Contents("", folder.label)
    return format.read(file)


def _below(folder: Location, key: str) -> Location:
    """The folder of one array. Following the listings keeps a key from leading elsewhere."""
    for name in key.split("/"):
        if name not in folder.listing:
            raise folder.error(f"the array {key!r} is missing")
        folder = folder.child(name)
    return folder
