"""A model's folder, as Hugging Face's libraries save it."""

import os
import re
from functools import partial

from tensormatch.core.dtypes import DType
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.folders.tree import NOT_TENSORS, read_subfolder
from tensormatch.formats.location import Hints, Location
from tensormatch.formats.table import RAW, is_model_folder, model_weights, recognize

_SAME_MODEL = re.compile(r"((diffusion_)?(pytorch|tf|flax|rust)_model|model|consolidated)[-.].*")
"""A file with the same weights again, in another format or precision."""


def read(folder: Location) -> Contents:
    """Read the model's weights, and the models in its subfolders.

    Other checkpoints beside the weights are auxiliary, and copies of the model are only listed.
    """
    weights = folder.child(model_weights(folder)[0])
    format = recognize(weights)
    if format is RAW:
        raise weights.error("not in any known format")
    contents = format.read(weights)
    used = {weights.name, *map(os.path.basename, contents.companions)}
    for name in folder.names:
        entry = folder.child(name)
        if entry.is_folder:
            if is_model_folder(entry) and not name.startswith("checkpoint-"):
                contents.merge(read_subfolder(entry), name)
            else:
                contents.skipped[name] = "folder"
        elif name in used or NOT_TENSORS.fullmatch(name):
            continue
        elif _SAME_MODEL.fullmatch(name):
            contents.skipped[name] = "file"
        else:
            read_later = partial(_views_in, os.path.abspath(entry.path), folder.hints.lost_dtype)
            contents.add_auxiliary(name, "file", read_later)
    return contents


def _views_in(path: str, dtype: DType | None) -> dict[str, View]:
    location = Location(path, Hints(dtype))
    format = recognize(location)
    return {} if format is RAW else format.read(location).views
