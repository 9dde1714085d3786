"""A plain folder: every tensor file in it and below it, under that file's path."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from tensormatch.backends.numbers import Listed
from tensormatch.core.errors import Error
from tensormatch.formats.contents import Contents
from tensormatch.formats.folders.shards import read_numbered
from tensormatch.formats.folders.weights_files import is_model_folder
from tensormatch.formats.io.companions import NUMBERED
from tensormatch.formats.limits import require_shallow
from tensormatch.formats.location import CONFIG, Location
from tensormatch.formats.raw import read_dump, trtexec_name
from tensormatch.formats.table import FORMATS, RAW, TEXT, UNREADABLE, Format, recognize
from tensormatch.formats.text.arrays import read_in_folder
from tensormatch.formats.text.tokenizers import TEMPLATES
from tensormatch.formats.unparsed import Bytes, add_unparsed, is_left_out, is_text

_DOCUMENTS = re.compile(r".*\.(json|jinja|md|txt|ya?ml|py|model)|LICENSE", re.IGNORECASE)
"""If these are left out, they are not even listed."""
_OF_TOOLS = re.compile(
    r"\.(git|hg|svn|dvc|venv|\w*cache|ipynb_checkpoints|DS_Store|_.*|nfs.*|tensormatch-.*|.*\.swp)"
    r"|\.(github|idea|vscode|hydra|huggingface|eval_results)|__pycache__|__MACOSX|wandb"
)
_DUMP = re.compile(r".*\.(raw|bin|dat)", re.IGNORECASE)
_HAS_COMPANIONS = re.compile(r".*(\.index(\.\w+)?\.json|\.weights\.json|\.onnx)")
"""Files that name other files. They are read first, so that those are not read twice."""

OnError = Callable[[Location, Error], Contents]


class Entry(NamedTuple):
    """What one file or subfolder holds."""

    contents: Contents
    kind: str
    """``file`` or ``folder``."""
    is_checkpoint: bool = False
    """Whether it is a file in a format that is made for tensors."""


def read(folder: Location) -> Contents:
    return add_entries(Contents("folder", folder.label), folder, folder.names)


def read_subfolder(folder: Location) -> Contents:
    """Read a folder of any kind inside another, without following links in circles."""
    require_shallow(folder, len(folder.ancestors))
    if os.path.realpath(folder.path) in (os.path.realpath(each.path) for each in folder.ancestors):
        raise folder.error("this link leads back to a folder that holds it")
    return recognize(folder).read(folder)


def read_checkpoint(file: Location, format: Format) -> Contents:
    """Read a file of a folder with its shards or external data, and mark those as read."""
    is_shard = NUMBERED.fullmatch(file.name) and not format.reads_all_shards
    contents = read_numbered(file.file) if is_shard else format.read(file)
    file.claimed.update(map(os.path.abspath, contents.companions))
    return contents


def add_entries(contents: Contents, folder: Location, names: list[str]) -> Contents:
    """``contents`` with these entries of ``folder`` added, each below its name.

    If the folder that was loaded holds just one checkpoint, the result has that checkpoint's keys.
    """
    entries = read_entries(folder, names)
    rivals = [name for name, entry in entries.items() if _holds_checkpoint(entry)]
    if len(rivals) == 1 and not folder.ancestors and not contents.views:
        only = entries[rivals[0]]
        if only.is_checkpoint and "" not in only.contents.views:
            contents = entries.pop(rivals[0]).contents
    taken = {_stem(name) for name, entry in entries.items() if entry.is_checkpoint}
    for name, entry in entries.items():
        is_text_array = entry.contents.format == "text" and _stem(name) not in taken
        by_stem = entry.is_checkpoint or is_text_array
        contents.merge(entry.contents, _stem(name) if by_stem else name)
        taken |= {_stem(name)} if by_stem else set()
    return contents


def _holds_checkpoint(entry: Entry) -> bool:
    views = entry.contents.views.values()
    if entry.kind == "folder":
        return not all(isinstance(view, Listed | Bytes) for view in views)
    return entry.is_checkpoint and bool(views)


def read_entries(
    folder: Location, names: list[str], on_error: OnError | None = None
) -> dict[str, Entry]:
    """Read these entries of ``folder``, and its hidden ones, in order.

    A shard or a file of external data is read as part of the file that refers to it. ``on_error``
    gives the contents of what cannot be read.
    """
    hidden = sorted(folder.listing.difference(folder.names))
    names = [name for name in (*names, *hidden) if not _OF_TOOLS.fullmatch(name)]
    needs_hints = not any(map(is_model_folder, (folder, *folder.ancestors)))
    found = {}
    for entry in sorted(map(folder.child, names), key=_reading_order):
        if os.path.abspath(entry.path) in entry.claimed or _is_hidden_clutter(entry):
            continue
        kind = "folder" if entry.is_folder else "file"
        try:
            found[entry.name] = _read_entry(entry, kind, needs_hints)
        except Error as error:
            if on_error is None:
                raise
            found[entry.name] = Entry(on_error(entry, error), kind)
    return {name: found[name] for name in names if name in found}


def _is_hidden_clutter(entry: Location) -> bool:
    """A hidden entry counts only if its content is in a known format."""
    if not entry.name.startswith(".") or entry.is_folder:
        return False
    try:
        return not any(row.matches(entry) for row in FORMATS)
    except Error:  # An editor's lock, say, which is a link that leads nowhere.
        return True


def _reading_order(entry: Location) -> tuple[bool, bool]:
    """Files that name others come first, and last the folders, which may hold external data."""
    return entry.is_folder, not _HAS_COMPANIONS.fullmatch(entry.name)


def _read_entry(entry: Location, kind: str, needs_hints: bool) -> Entry:
    """With ``needs_hints``, a file that is named like a raw dump has to be read as one."""
    if entry.is_folder:
        return Entry(read_subfolder(entry), kind)
    format, contents = recognize(entry), Contents("bytes", entry.label)
    if entry.name == CONFIG:  # The folder's own reader takes it.
        return Entry(contents, kind)
    if format is TEXT and (table := read_in_folder(entry)) is not None:
        return Entry(table, kind)
    if format not in (RAW, TEXT, UNREADABLE):
        return Entry(read_checkpoint(entry, format), kind, is_checkpoint=True)
    if format is RAW and needs_hints and _DUMP.fullmatch(entry.name):
        counterpart = entry.hints.other_views.get(_stem(entry.name))
        return Entry(read_dump(entry.file, entry.hints, counterpart), kind, is_checkpoint=True)
    if format is UNREADABLE and not is_text(entry.file):
        contents.add("", Bytes(entry.file))
    else:
        is_named_template = os.path.basename(os.path.dirname(entry.path)) == TEMPLATES
        name = f"{TEMPLATES}.{entry.name}" if is_named_template else entry.name
        add_unparsed(contents, name, entry.file, key="")
    if is_left_out(entry.name) and _DOCUMENTS.fullmatch(entry.name):
        contents.skipped.clear()
    return Entry(contents, kind)


def _stem(name: str) -> str:
    """The key that a file's name gives: without its suffix, shard number or ``trtexec`` hints."""
    if numbered := NUMBERED.fullmatch(name):
        return numbered["stem"]
    return trtexec_name(name) or os.path.splitext(name.removesuffix(".index.json"))[0]
