"""`load`: from a path to a lazy `TensorMap`."""

import os
from collections.abc import Mapping
from typing import Any

from tensormatch.core.typos import nearest_file
from tensormatch.formats import limits
from tensormatch.formats.hub import as_address, local_path
from tensormatch.formats.io.source import label_of
from tensormatch.formats.location import CONFIG, Hints, Location
from tensormatch.formats.raw import apply_hints, hints_in_name
from tensormatch.formats.table import RAW, SAVED_FOLDER, TEXT, recognize
from tensormatch.tensor.tensor_map import TensorMap

PathLike = str | os.PathLike[str]


def load(path: PathLike, dtype: Any = None, shape: Any = None, layout: Any = None) -> TensorMap:
    """Open a file or folder of tensors.

    The format is recognized by content: safetensors, npy, npz, PyTorch, GGUF, ONNX, HDF5, Keras, a
    pickle, a model's folder (quantized or not), PyTorch's distributed checkpoints, Orbax, Zarr,
    Flax's msgpack, numbers as text, CSV, JSON or YAML, or a folder or tar of any of these.
    Anything else is read as a raw dump. Only headers are read now, and values when they are used.
    No code in a file is ever run.

    Args:
        path: The file or folder, or ``hf://owner/model[@revision][/path]`` to download a model.
        dtype: The type of a raw dump's values, or of an array that was stored without its type,
            as bfloat16 is in an npy file.
        shape: A raw dump's logical shape. One size may be -1 if there is no ``layout``.
        layout: How a raw dump's values are ordered, such as ``"NHWC"``. The default is row-major.

    Returns:
        The tensors by key. A file with one unnamed tensor has it under the key ``""``.

    Raises:
        Error: If the file is missing or damaged, needs an extra that is not installed, or does not
            fit ``dtype``, ``shape`` and ``layout``.

    Examples:
        >>> import numpy as np
        >>> import tensormatch as tm
        >>> np.savez("weights.npz", w=np.ones((2, 3)), b=np.zeros(2))
        >>> list(tm.load("weights.npz"))
        ['w', 'b']
        >>> np.arange(6, dtype="float16").tofile("out.bin")
        >>> tm.load("out.bin", dtype="float16", shape=(2, -1))[""].shape
        (2, 3)
    """
    return _load(_locate(path, Hints.of(dtype, shape, layout)))


def load_pair(
    actual: PathLike,
    expected: PathLike,
    actual_hints: Mapping[str, Any] | None = None,
    expected_hints: Mapping[str, Any] | None = None,
) -> tuple[TensorMap, TensorMap]:
    """Load both sides of a comparison. The hints are `load`'s keyword arguments for each.

    A raw dump takes a dtype or shape that it was not given from the other side.
    """
    sides = [
        _locate(path, Hints.of(**(hints or {})))
        for path, hints in ((actual, actual_hints), (expected, expected_hints))
    ]
    _refuse_lone_config(*sides)
    _refuse_lone_config(*reversed(sides))
    first, second = sorted(sides, key=_dependence)
    first_hints, second_hints = (
        side.hints.filled(hints_in_name(side.path)) for side in (first, second)
    )
    first.hints = first.hints._replace(other=second_hints)
    loaded = {first: _load(first)}
    second.hints = second.hints._replace(other=first_hints, other_views=loaded[first].views())
    loaded[second] = _load(second)
    return loaded[sides[0]], loaded[sides[1]]


def is_raw_dump(path: PathLike) -> bool:
    """Whether ``path`` is a file in no known format."""
    return recognize(_locate(path, Hints())) is RAW


def _locate(path: PathLike, hints: Hints) -> Location:
    given = os.fsdecode(path)
    location = Location(local_path(given), hints)
    location.given, location.label = given, label_of(given)
    if not os.path.lexists(location.path) and (hint := nearest_file(given) or as_address(given)):
        raise location.error(f"No such file or directory{hint}")
    return location


def _refuse_lone_config(side: Location, other: Location) -> None:
    """A model's settings can be compared with other settings, but not with weights."""
    if side.name == CONFIG and not side.is_folder and recognize(other) is not TEXT:
        folder = label_of(os.path.dirname(side.given) or os.curdir)
        raise side.error(f"it holds a model's settings, not its tensors; give its folder, {folder}")


def _dependence(side: Location) -> tuple[bool, ...]:
    """Ranks how much a side may need from the other. The one that needs less is loaded first."""
    if side.is_folder:
        has_dumps = any(name.endswith((".raw", ".bin")) for name in side.names)
        return False, False, has_dumps, any(name.endswith((".txt", ".csv")) for name in side.names)
    format = recognize(side)
    return format is RAW, format is TEXT, side.hints.layout is not None, False


def _load(location: Location) -> TensorMap:
    format = recognize(location)
    contents = format.read(location)
    if location.is_folder:
        if not contents.views and format is not SAVED_FOLDER:
            raise contents.error("the folder holds no tensors in any known format")
    elif format is not RAW and (format is not TEXT or "" in contents.views):
        contents = apply_hints(location.file, contents, location.hints)
    for key in (*contents.views, *contents.skipped):
        limits.require_short(contents, key)
    loaded = TensorMap._of_file(
        contents.views, contents.metadata, format=contents.format, path=location.given
    )
    loaded.skipped, loaded.auxiliary = contents.skipped, contents.auxiliary
    loaded._holders, loaded._tokenizers = contents.holders, contents.tokenizers
    loaded.configs, loaded.graphs = contents.configs, contents.graphs
    return loaded
