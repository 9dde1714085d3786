"""`save`: from containers of arrays to a file or folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensormatch.backends import members_of, tensor_of
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.formats import manifest, safetensors_files
from tensormatch.formats.contents import Contents, require_shallow
from tensormatch.formats.io.replacing import replacing, replacing_folder
from tensormatch.formats.io.source import File, label_of
from tensormatch.tensor.tensor_map import TensorMap


def save(
    tensors: Any, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a `TensorMap`, a mapping of arrays or one array, block by block and atomically.

    The path chooses the format: ``.safetensors``, ``.npz``, ``.npy``, or, without a suffix or with
    a final slash, a folder of npy files. ``metadata`` defaults to a `TensorMap`'s own.
    """
    path = os.fsdecode(path)
    found = Contents("", f"cannot save {label_of(path)}")
    _collect(found, "", tensors, 0)
    if metadata is None:
        metadata = tensors._own_metadata() if isinstance(tensors, TensorMap) else {}
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise found.error("metadata must map strings to strings")
    try:
        _write(path, found.views, dict(metadata))
    except (Error, OSError, ValueError) as error:
        raise found.error(getattr(error, "strerror", None) or str(error)) from error


def _collect(found: Contents, key: str, value: Any, depth: int) -> None:
    require_shallow(found, depth)
    if isinstance(value, TensorMap):
        value = value.views()
    view = tensor_of(value)
    if view is None:
        members = members_of(value)
        if not isinstance(members, Mapping | list | tuple):
            raise found.error(f"{key!r} is of type {type(value).__name__}, not a tensor")
        for name, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            _collect(found, joined(key, str(name)), member, depth + 1)
    elif view.quantization:
        raise found.error(f"{key!r} would lose its {view.type_name} dtype; dequantize it first")
    elif view.present is not None:
        raise found.error(f"{key!r} would lose its mask; fill it first")
    elif view.dtype.carrier.hasobject or view.dtype.carrier.kind == "V":
        raise found.error(f"{key!r} has the dtype {view.dtype}, which cannot be stored")
    else:
        found.add(key, view)


def _write(path: str, views: dict[str, View], metadata: dict[str, str]) -> None:
    from tensormatch.formats.npy import files as numpy_files

    suffix = os.path.splitext(path)[1].lower()
    target = Path(path).resolve() if os.path.isdir(path) else Path(path)
    if not suffix or target.is_dir():
        _write_folder(target, views, metadata)
    elif suffix in (".safetensors", ".npz"):
        writer = numpy_files.write_npz if suffix == ".npz" else safetensors_files.write
        with replacing(target) as out:
            writer(out, views, metadata)
    elif suffix != ".npy":
        raise Error("the path must end in .safetensors, .npz or .npy, or in / for a folder")
    elif list(views) != [""]:
        raise Error("an npy file holds one array and no keys; save as .safetensors or .npz")
    elif not views[""].dtype.native:
        raise Error(f"an npy file would lose the dtype {views[''].dtype}; save as .safetensors")
    else:
        with replacing(target) as out:
            numpy_files.write_npy(out, views[""])


def _write_folder(target: Path, views: dict[str, View], metadata: dict[str, str]) -> None:
    from tensormatch.formats.npy.files import write_npy

    files = _file_names(views)
    if target.exists():
        _refuse_strangers(target, {*files.values(), manifest.FILE_NAME, ".DS_Store"})
    with replacing_folder(target) as folder:
        notes = {}
        for key, view in views.items():
            with open(folder / files[key], "xb") as out:
                notes[key] = {"file": files[key], **write_npy(out, view)}
        text = manifest.write_manifest(metadata=metadata, tensors=notes)
        (folder / manifest.FILE_NAME).write_text(text)


def _file_names(views: dict[str, View]) -> dict[str, str]:
    """Names that stay inside the folder, and are distinct even where case is ignored."""
    files, taken = {}, set()
    for index, key in enumerate(views):
        stem = quote(key, safe="").lstrip(".")[:200] or "tensor"
        if stem.lower() in taken:
            stem += f"+{index}"
        taken.add(stem.lower())
        files[key] = f"{stem}.npy"
    return files


def _refuse_strangers(folder: Path, replaced: set[str]) -> None:
    """A folder is replaced whole, so each file must be from an earlier save or be rewritten."""
    if folder.resolve() == Path.cwd():
        raise Error("the working directory cannot be replaced; name a folder inside it")
    if (folder / manifest.FILE_NAME).exists():
        notes = manifest.read_manifest_file(File(str(folder / manifest.FILE_NAME)))["tensors"]
        replaced |= {str(note.get("file")) for note in notes.values()}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() or entry.name not in replaced:
            raise Error(f"the folder holds {entry.name!r}, which would be lost; choose another")
