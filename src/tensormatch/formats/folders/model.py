"""A model's folder, as Hugging Face's libraries save it."""

import os
import re
from collections import Counter

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.folders.shards import lists_only
from tensormatch.formats.folders.tree import read_checkpoint, read_entries
from tensormatch.formats.folders.weights_files import (
    COPY,
    COPY_FOLDER,
    TRAINING_STATE,
    is_model_folder,
    model_weights,
    weights_file,
)
from tensormatch.formats.io.source import File
from tensormatch.formats.io.views import Unreadable
from tensormatch.formats.location import Location
from tensormatch.formats.table import RAW, TEXT, recognize
from tensormatch.formats.unparsed import Bytes

_SHARED_KEYS = ("safetensors", "pytorch", "npz", "pickle")
"""Formats in which a copy of a model keeps its keys."""
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_RESULTS = re.compile(r"(all|train|eval|test|predict)_results\.json")
"""The logs that Transformers' ``Trainer`` saves beside a model."""


def read(folder: Location) -> Contents:
    """Read the model's weights under their own keys, and all else below the name of its file.

    Training state and copies of the model are auxiliary.
    """
    weights = folder.child(_main_file(folder))
    if (format := recognize(weights)) in (RAW, TEXT):
        raise weights.error("not in any known format")
    contents = read_checkpoint(weights, format)
    model = dict(contents.views)
    others = [n for n in folder.names if n != weights.name and not _RESULTS.fullmatch(n)]
    entries = read_entries(folder, others, on_error=_deferred)
    sizes: Counter[str] = Counter()
    for name, part in entries.items():
        sizes[_whole_of(name)] += _size(folder.child(name), part.contents)
    is_large = {name: 4 * sizes[_whole_of(name)] >= _count(model) for name in entries}
    for name, part in entries.items():
        if not _is_dispensable(name, part.contents, weights.name, model, is_large[name]):
            contents.merge(part.contents, name)
            continue
        contents.merge_settings(part.contents, name)
        if part.contents.views:
            contents.add_auxiliary(name, part.kind, part.contents.views)
        elif not part.contents.configs:
            contents.skipped[name] = part.kind
    return contents


def _main_file(folder: Location) -> str:
    """The file that gives the model. Loaders disagree on one that lies beside shards."""
    main, *others = model_weights(folder)
    forms = {file.form: file.name for file in (main, *others) if file.checkpoint == main.checkpoint}
    if "single" not in forms or len(forms) == 1:
        return main.name
    if "shard" not in forms and lists_only(folder.child(forms["index"]).file, forms["single"]):
        return forms["index"]
    shards = forms.get("index") or forms["shard"]
    raise folder.error(
        f"it holds both {forms['single']} and {shards}, so one is left from an earlier save; "
        "delete it, or give the other's path"
    )


def _is_dispensable(
    name: str, part: Contents, main: str, views: dict[str, View], is_large: bool
) -> bool:
    """Whether a conversion may drop this entry: it is training state, or the same model again.

    It ``is_large`` if it has a quarter as many values as the model, since codes can be packed.
    """
    if TRAINING_STATE.fullmatch(name):
        return True
    if COPY_FOLDER.fullmatch(name):
        return not part.views or is_large
    file, model = weights_file(name), weights_file(main)
    if not COPY.fullmatch(name) or (file and model and file.checkpoint == model.checkpoint):
        return False
    if name.startswith("adapter_") != main.startswith("adapter_"):
        return False
    if part.format == "bytes" and _INDEX.fullmatch(name):  # Its shards were not downloaded.
        return True
    if part.format in _SHARED_KEYS and not name.startswith("consolidated"):
        return 2 * len(views.keys() & part.views.keys()) >= len(part.views)
    return is_large


def _whole_of(name: str) -> str:
    """What the files of one copy have in common: its shards or ranks, or its graph and data."""
    return re.sub(r"-\d+-of-\d+|\.\d\d(?=\.)|[._]data$|\.(xml|bin)$", "", name)


def _size(entry: Location, part: Contents) -> int:
    """How many values an entry has. For a copy that cannot be read, each byte counts as one."""
    is_copy = COPY.fullmatch(entry.name) or COPY_FOLDER.fullmatch(entry.name)
    return _bytes_in(entry) if is_copy and part.format == "bytes" else _count(part.views)


def _bytes_in(entry: Location) -> int:
    """The size of a file or folder, once Git LFS has fetched what it points to."""
    if entry.is_folder:
        inside = map(entry.child, entry.names)
        return sum(_bytes_in(e) for e in inside if not (e.is_folder and os.path.islink(e.path)))
    try:
        return entry.file.size
    except Error:
        head = File(entry.path).head(1024) if os.path.isfile(entry.path) else b""
        stated = re.search(rb"^size (\d+)", head, re.MULTILINE)
        return int(stated[1]) if stated else 0


def _count(views: dict[str, View]) -> int:
    return sum(view.size for view in views.values())


def _deferred(entry: Location, error: Error) -> Contents:
    """What cannot be read beside a model fails only if it is compared, so it can be excluded.

    A copy is often a Git LFS pointer, or needs an extra. Its bytes stand for it.
    """
    is_spare = any(kind.fullmatch(entry.name) for kind in (COPY, COPY_FOLDER, TRAINING_STATE))
    if is_model_folder(entry) and not is_spare:
        raise error
    contents = Contents("bytes", entry.label)
    as_stored = is_spare and os.path.isfile(entry.path)
    contents.add("", Bytes(File(entry.path)) if as_stored else Unreadable.after(error))
    return contents
