"""Folders: a model's, one that `save` wrote, or any tree of tensor files."""

import os
import re
from collections.abc import Set
from functools import partial

from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, companion, require_shallow
from tensormatch.formats.folders.shards import NUMBERED, read_numbered
from tensormatch.formats.io.source import File, label_of
from tensormatch.formats.raw import Hints, read_dump, trtexec_name
from tensormatch.formats.table import format_of, read_file

_WEIGHTS = [
    f"{stem}{index}"
    for stem in (
        *(f"{name}.safetensors" for name in ("model", "diffusion_pytorch_model", "adapter_model")),
        *(f"{name}.bin" for name in ("pytorch_model", "diffusion_pytorch_model", "adapter_model")),
    )
    for index in ("", ".index.json")
]
"""What holds a model's weights, in the order that Hugging Face's loaders try."""
_SAME_MODEL = re.compile(r"((diffusion_)?(pytorch|tf|flax|rust)_model|model|consolidated)[-.].*")
"""The same weights again, in another format or precision."""
_CONFIGS = {"config.json", "adapter_config.json"}
_DUMP = re.compile(r".*\.(raw|bin|dat)", re.IGNORECASE)
_PROSE = re.compile(r".*\.(json|jinja|md|txt|ya?ml|py)|LICENSE|.*\.model", re.IGNORECASE)


def read_folder(
    path: str, hints: Hints, above: tuple[str, ...] = (), used: Set[str] = frozenset()
) -> Contents:
    """``above`` are the folders that led here, and ``used`` the files that theirs drew on."""
    contents = Contents("folder", label_of(path))
    require_shallow(contents, len(above))
    if os.path.realpath(path) in above:
        raise contents.error("this link leads back to a folder that holds it")
    above = (*above, os.path.realpath(path))
    names = _listing(path)
    if manifest.FILE_NAME in names:
        names = _add_saved(contents, path, names)
    elif weights := _weights_among(names):
        return _read_model(path, weights, names, hints, above)
    parts = _read_each(contents, path, names, hints, above, set(used))
    filled = [name for name, part in parts.items() if part.views]
    if len(filled) == 1 and len(above) == 1 and not contents.views:
        name, only = filled[0], parts[filled[0]]
        if "" not in only.views and not os.path.isdir(os.path.join(path, name)):
            only.skipped |= contents.skipped | {other: "file" for other in parts if other != name}
            return only
    for name, part in parts.items():
        contents.merge(part, name if os.path.isdir(os.path.join(path, name)) else _stem(name))
    return contents


def _listing(path: str) -> list[str]:
    """The visible entries, with numbers in their numeric order."""
    try:
        names = [name for name in os.listdir(path) if not name.startswith(".")]
    except OSError as error:
        raise Error(f"{label_of(path)}: {error.strerror}") from error
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


def _stem(name: str) -> str:
    if numbered := NUMBERED.fullmatch(name):
        return numbered["stem"]
    return trtexec_name(name) or os.path.splitext(name.removesuffix(".index.json"))[0]


def _weights_among(names: list[str]) -> str | None:
    """The file that stands for the folder, if this is a model's folder."""
    found = [name for name in _WEIGHTS if name in names]
    telling = found and (found[0].endswith(".json") or found[1:] or _CONFIGS & set(names))
    return found[0] if telling else None


def _read_model(
    path: str, weights: str, names: list[str], hints: Hints, above: tuple[str, ...]
) -> Contents:
    """Such folders often hold the same weights in several formats, so the rest is only listed."""
    file = File(os.path.join(path, weights))
    format = format_of(file)
    if format is None:
        raise file.error("not in any known format")
    contents = read_file(file, format, hints.lost_dtype)
    used = {os.path.basename(each) for each in (file.path, *contents.companions)}
    for name in names:
        entry = os.path.join(path, name)
        if not os.path.isdir(entry):
            if name in used or _PROSE.fullmatch(name):
                continue
            if _SAME_MODEL.fullmatch(name):
                contents.skipped[name] = "file"
            else:
                read = partial(_views_in, os.path.abspath(entry), hints.lost_dtype)
                contents.set_aside(name, "file", read)
        elif _weights_among(_listing(entry)) and not name.startswith("checkpoint-"):
            contents.merge(read_folder(entry, hints, above), name)
        else:
            contents.skipped[name] = "folder"
    return contents


def _views_in(path: str, dtype: DType | None) -> dict[str, View]:
    file = File(path)
    format = format_of(file)
    return read_file(file, format, dtype).views if format else {}


def _add_saved(contents: Contents, path: str, names: list[str]) -> list[str]:
    """Add what `save` wrote, and return the other names."""
    from tensormatch.formats.npy.files import read_noted

    file = File(os.path.join(path, manifest.FILE_NAME))
    fields = manifest.read_manifest_file(file)
    contents.metadata = fields["metadata"]
    used = {manifest.FILE_NAME}
    for key, note in fields["tensors"].items():
        contents.merge(read_noted(companion(file, note.get("file"), "the file"), note, None), key)
        used.add(note["file"])
    return [name for name in names if name not in used]


def _read_each(
    contents: Contents,
    path: str,
    names: list[str],
    hints: Hints,
    above: tuple[str, ...],
    used: set[str],
) -> dict[str, Contents]:
    """The entries that hold tensors, by name. Shards and external data count with their owner."""
    parts: dict[str, Contents] = {}
    unknown: list[str] = []
    folders = {name for name in names if os.path.isdir(os.path.join(path, name))}
    for name in sorted(names, key=lambda name: not name.endswith((".index.json", ".onnx"))):
        entry = os.path.join(path, name)
        if name in folders or os.path.abspath(entry) in used:
            continue
        file = File(entry)
        if (format := format_of(file)) is None:
            unknown.append(name)
            continue
        numbered = format != "gguf" and NUMBERED.fullmatch(name)
        parts[name] = read_numbered(file) if numbered else read_file(file, format, hints.lost_dtype)
        used |= set(map(os.path.abspath, parts[name].companions))
    for name in unknown:
        entry = os.path.join(path, name)
        if os.path.abspath(entry) in used:
            continue
        if _DUMP.fullmatch(name):
            parts[name] = read_dump(File(entry), hints, hints.others.get(_stem(name)))
        elif not _PROSE.fullmatch(name):
            contents.skipped[name] = "file"
    for name in sorted(folders):
        part = read_folder(os.path.join(path, name), hints.below(name), above, used)
        if part.views or part.skipped:
            parts[name] = part
    return {name: parts[name] for name in names if name in parts}
