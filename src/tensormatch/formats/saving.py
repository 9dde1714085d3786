"""`save`: everything is written beside its destination, and takes its place only when complete."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np

from tensormatch.backends import members_of, view_of
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.formats import manifest, safetensors_files
from tensormatch.formats.contents import Contents, require_shallow
from tensormatch.formats.source import File, label_of
from tensormatch.tensor.tensor_map import TensorMap


def save(
    tensors: Any, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a `TensorMap`, a mapping of arrays or one array, block by block and atomically.

    The path chooses the format: ``.safetensors``, ``.npz``, ``.npy``, or, without a suffix or with
    a final slash, a folder of npy files. ``metadata`` defaults to a `TensorMap`'s own.
    """
    path = os.fspath(path)
    found = Contents("", f"cannot save {label_of(path)}")
    _collect(found, "", tensors, 0)
    if metadata is None:
        own = tensors.metadata if isinstance(tensors, TensorMap) else {}
        metadata = {name: text for name, text in own.items() if name not in ("format", "path")}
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
    view = view_of(np.asarray(value) if isinstance(value, int | float | complex) else value)
    if view is None:
        members = members_of(value)
        if not isinstance(members, Mapping | list | tuple):
            raise found.error(f"{key!r} is a {type(value).__name__}, not a tensor")
        for name, member in members.items() if isinstance(members, Mapping) else enumerate(members):
            _collect(found, joined(key, str(name)), member, depth + 1)
    elif view.encoding:
        raise found.error(f"{key!r} would lose its {view.encoding} dtype; dequantise it first")
    elif view.present is not None:
        raise found.error(f"{key!r} would lose its mask; fill it first")
    elif view.dtype.carrier.hasobject or view.dtype.carrier.kind == "V":
        raise found.error(f"{key!r} has the dtype {view.dtype}, which cannot be stored")
    else:
        found.add(key, view)


def _write(path: str, views: dict[str, View], metadata: dict[str, str]) -> None:
    from tensormatch.formats import numpy_files

    suffix = os.path.splitext(path)[1].lower()
    target = Path(path).resolve() if os.path.isdir(path) else Path(path)
    if not suffix or target.is_dir():
        _write_folder(target, views, metadata)
    elif suffix in (".safetensors", ".npz"):
        writer = numpy_files.write_npz if suffix == ".npz" else safetensors_files.write
        with _replacing(target) as out:
            writer(out, views, metadata)
    elif suffix != ".npy":
        raise Error("the path must end in .safetensors, .npz or .npy, or in / for a folder")
    elif list(views) != [""]:
        raise Error("an npy file holds one array and no keys; save as .safetensors or .npz")
    elif not views[""].dtype.native:
        raise Error(f"an npy file would lose the dtype {views[''].dtype}; save as .safetensors")
    else:
        with _replacing(target) as out:
            numpy_files.write_npy(out, views[""])


@contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """A hidden folder on the same file system as ``target``."""
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = target.parent / f".tensormatch-{os.urandom(8).hex()}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    """A link is replaced, not followed: it may lead into a cache that others share."""
    with _scratch(target) as scratch:
        with open(scratch / "new", "xb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        if target.exists():
            shutil.copymode(target, scratch / "new")
        os.replace(scratch / "new", target)


def _write_folder(target: Path, views: dict[str, View], metadata: dict[str, str]) -> None:
    from tensormatch.formats.numpy_files import write_npy

    files = _file_names(views)
    if target.exists():
        _refuse_strangers(target, {*files.values(), manifest.FILE_NAME, ".DS_Store"})
    with _scratch(target) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        notes = {}
        for key, view in views.items():
            with open(new / files[key], "xb") as out:
                notes[key] = {"file": files[key], **write_npy(out, view)}
        text = manifest.write_manifest(metadata=metadata, tensors=notes)
        (new / manifest.FILE_NAME).write_text(text)
        try:
            if target.exists():
                shutil.copymode(target, new)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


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
        file = File(str(folder / manifest.FILE_NAME))
        notes = manifest.read_manifest(file, file.head(file.size))["tensors"]
        replaced |= {str(note.get("file")) for note in notes.values()}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() or entry.name not in replaced:
            raise Error(f"the folder holds {entry.name!r}, which would be lost; choose another")
