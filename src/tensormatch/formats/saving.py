"""`save`: from containers of arrays to a file or folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensormatch.backends.containers import Leaves, Other, Unreadable, Walk, walk
from tensormatch.backends.text import Printed
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats.io.source import File, label_of
from tensormatch.formats.loading import load
from tensormatch.formats.table import FORMATS, SAVED_FOLDER, Format
from tensormatch.tensor.tensor_map import TensorMap


def save(
    tensors: Any, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write tensors to a file or folder.

    Values are written block by block, and the destination is replaced only once they are complete.

    Args:
        tensors: A `TensorMap`, nested containers of arrays, or one array, on any device. Nested
            keys are joined with dots, as in a comparison.
        path: Its suffix chooses the format: ``.safetensors``, ``.npz`` or ``.npy``. Without a
            suffix, or with a final slash, it is a folder of npy files.
        metadata: Text entries to store with the tensors. The default is a `TensorMap`'s own.

    Raises:
        Error: If a value is not a tensor, would lose its mask or its quantized type, or cannot be
            written, or if the tensors' own file would lose its text.
            The destination is then unchanged.

    Examples:
        >>> import numpy as np
        >>> import tensormatch as tm
        >>> tm.save({"fc": {"weight": np.ones((2, 3))}}, "model.safetensors", metadata={"run": "7"})
        >>> loaded = tm.load("model.safetensors")
        >>> list(loaded), loaded.metadata["run"]
        (['fc.weight'], '7')
    """
    path = os.fsdecode(path)
    if metadata is None:
        metadata = tensors._own_metadata() if isinstance(tensors, TensorMap) else {}
    try:
        is_empty = isinstance(tensors, TensorMap) and not tensors and not tensors.skipped
        found = walk({} if is_empty else tensors)
        views = _storable_views(found.stored())
        _refuse_loss(found, path)
        if not all(isinstance(text, str) for entry in metadata.items() for text in entry):
            raise Error("metadata must map strings to strings")
        target = Path(path).resolve() if os.path.isdir(path) else Path(path)
        _format_for(path).write(target, views, dict(metadata))
    except (Error, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise Error(f"cannot save {label_of(path)}: {cause}") from error


def _refuse_loss(found: Walk, path: str) -> None:
    """Refuse to replace the tensors' own file if it holds more than they do, such as text.

    A folder's other files are checked as it is written.
    """
    if not os.path.isfile(path):
        return
    loaded = [file for file in found.files.values() if _is_same(file.metadata.get("path"), path)]
    if not loaded and any(_is_same(at, path) for at in {*map(_file_behind, found.leaves.values())}):
        loaded = [load(path)]
    for file in loaded:
        if lost := [key for key in file.skipped if key not in found.leaves]:
            kind = file.skipped[lost[0]]
            raise Error(f"it holds {lost[0]!r} ({kind}), which would be lost; choose another path")


def _is_same(origin: str | None, path: str) -> bool:
    return origin is not None and os.path.exists(origin) and os.path.samefile(origin, path)


def _file_behind(view: Any) -> str | None:
    while hasattr(view, "source"):
        view = view.source
    return view.path if isinstance(view, File) else None


def _storable_views(found: Leaves) -> dict[str, View]:
    views = {}
    for key, leaf in found.items():
        if isinstance(leaf, Unreadable):
            raise Error(f"{key!r}: {leaf.error}")
        if isinstance(leaf, Other):
            if isinstance(leaf.value, Mapping):  # It is empty, or the walk would have entered it.
                continue
            kind = leaf.value.kind if isinstance(leaf.value, Printed) else type(leaf.value).__name__
            raise Error(f"{key!r} is of type {kind}, not a tensor")
        if leaf.quantization:
            raise Error(f"{key!r} would lose its {leaf.type_name} dtype; dequantize it first")
        if leaf.present is not None:
            raise Error(f"{key!r} would lose its mask; fill it first")
        if leaf.dtype.carrier.hasobject or leaf.dtype.carrier.kind == "V":
            raise Error(f"{key!r} has the dtype {leaf.dtype}, which cannot be stored")
        views[key] = leaf
    return views


def _format_for(path: str) -> Format:
    suffix = os.path.splitext(path)[1].lower()
    if not suffix or os.path.isdir(path):
        return SAVED_FOLDER
    writable = {end: format for format in FORMATS if format.writer for end in format.suffixes}
    if suffix not in writable:
        raise Error(f"the path must end in {' or '.join(writable)}, or in / for a folder")
    return writable[suffix]
