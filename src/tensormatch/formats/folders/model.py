"""A model's folder, as Hugging Face's libraries save it."""

import os
import re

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
from tensormatch.formats.unparsed import as_bytes

_SHARED_KEYS = ("safetensors", "pytorch", "npz", "pickle")
"""Formats in which a copy of a model keeps its keys."""
_RANK = re.compile(r"consolidated\.\d\d\..*")
"""One rank's share of a model, as Meta's checkpoints are split."""


def read(folder: Location) -> Contents:
    """Read the model's weights under their own keys, and all else below the name of its file.

    Training state and copies of the model are auxiliary.
    """
    weights = folder.child(_main_file(folder))
    if (format := recognize(weights)) in (RAW, TEXT):
        raise weights.error("not in any known format")
    contents = read_checkpoint(weights, format)
    model = dict(contents.views)
    others = [name for name in folder.names if name != weights.name]
    for name, part in read_entries(folder, others, on_error=_deferred).items():
        if not _is_dispensable(name, part.contents, weights.name, model):
            contents.merge(part.contents, name)
        elif part.contents.views:
            contents.add_auxiliary(name, part.kind, part.contents.views)
        else:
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


def _is_dispensable(name: str, part: Contents, main: str, views: dict[str, View]) -> bool:
    """Whether a conversion may drop this entry: it is training state, or the same model again."""
    if TRAINING_STATE.fullmatch(name):
        return True
    if COPY_FOLDER.fullmatch(name):
        return part.format == "bytes" or not part.views or _is_as_large(part, views)
    file, model = weights_file(name), weights_file(main)
    if not COPY.fullmatch(name) or (file and model and file.checkpoint == model.checkpoint):
        return False
    if name.startswith("adapter_") != main.startswith("adapter_"):
        return False
    if part.format == "bytes" or _RANK.fullmatch(name):  # Its name is all that tells.
        return True
    if part.format in _SHARED_KEYS and not name.startswith("consolidated"):
        return 2 * len(views.keys() & part.views.keys()) >= len(part.views)
    return _is_as_large(part, views)


def _is_as_large(part: Contents, model: dict[str, View]) -> bool:
    return 4 * _count(part.views) >= _count(model)  # Packed codes can halve the count.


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
    contents.add("", as_bytes(File(entry.path)) if as_stored else Unreadable.after(error))
    return contents
