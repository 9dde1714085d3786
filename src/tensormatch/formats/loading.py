"""`load`: from a path to a lazy `TensorMap`."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import File
from tensormatch.formats.raw import Hints, described, hints_in_name, read_lone_dump
from tensormatch.formats.table import format_of, read_file
from tensormatch.tensor.tensor_map import TensorMap

PathLike = str | os.PathLike[str]


def load(path: PathLike, dtype: Any = None, shape: Any = None, layout: Any = None) -> TensorMap:
    """The tensors in a file or folder. Only headers are read now, and values when they are used.

    The format is recognized by content. ``dtype``, ``shape`` and ``layout`` describe a raw dump;
    ``dtype`` also serves for arrays that lost theirs, as bfloat16 does in an npy file.
    """
    return _load(os.fsdecode(path), Hints.of(dtype, shape, layout))


def load_pair(
    actual: PathLike,
    expected: PathLike,
    actual_hints: Mapping[str, Any] | None = None,
    expected_hints: Mapping[str, Any] | None = None,
) -> tuple[TensorMap, TensorMap]:
    """Both sides of a comparison, each with `load`'s other arguments as its hints.

    A raw dump takes the dtype and shape that it was not given from the other side.
    """
    paths = os.fsdecode(actual), os.fsdecode(expected)
    hints = [Hints.of(**(given or {})) for given in (actual_hints, expected_hints)]
    needs = [_need(path, given) for path, given in zip(paths, hints, strict=True)]
    loaded: dict[int, TensorMap] = {}
    for side in sorted((0, 1), key=needs.__getitem__):
        other = hints[1 - side].filled(hints_in_name(paths[1 - side]))
        others = loaded[1 - side].views() if loaded else {}
        loaded[side] = _load(paths[side], hints[side]._replace(other=other, others=others))
    return loaded[0], loaded[1]


def _need(path: str, hints: Hints) -> int:
    """How much a side may need from the other, which is then loaded first."""
    if os.path.isdir(path):
        return int(any(Path(path).glob("*.raw")) or any(Path(path).glob("*.bin")))
    return 2 * (format_of(File(path)) is None) + (hints.layout is not None)


def _load(path: str, hints: Hints) -> TensorMap:
    # A large header makes many lasting objects, which the collector would scan again and again.
    collecting = gc.isenabled()
    gc.disable()
    try:
        contents = _read(path, hints)
    finally:
        if collecting:
            gc.enable()
    loaded = TensorMap._of_file(
        contents.views, contents.metadata, format=contents.format, path=path
    )
    loaded.skipped, loaded.auxiliary = contents.skipped, contents.auxiliary
    return loaded


def _read(path: str, hints: Hints) -> Contents:
    if os.path.isdir(path):
        from tensormatch.formats.folders.tree import read_folder

        contents = read_folder(path, hints)
        if not contents.views and manifest.FILE_NAME not in os.listdir(path):
            raise contents.error("the folder holds no tensors in any known format")
        return contents
    file = File(path)
    format = format_of(file)
    if format is None:
        return read_lone_dump(file, hints)
    contents = read_file(file, format, hints.lost_dtype)
    return described(file, contents, hints)
