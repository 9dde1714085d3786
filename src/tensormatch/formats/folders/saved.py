"""The folder that `save` writes: one npy file for each tensor, and a manifest that lists them."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents
from tensormatch.formats.folders.tree import add_entries
from tensormatch.formats.io.companions import companion
from tensormatch.formats.io.replacing import replacing_folder
from tensormatch.formats.io.source import File
from tensormatch.formats.location import Location
from tensormatch.formats.npy.files import read_noted, write_array


def read(folder: Location) -> Contents:
    """Read the tensors that the manifest lists, and any other files as in a plain folder."""
    file = folder.child(manifest.FILE_NAME).file
    fields = manifest.read_manifest_file(file)
    contents = Contents("folder", folder.label)
    contents.metadata = fields["metadata"]
    listed = {manifest.FILE_NAME}
    for key, note in fields["tensors"].items():
        contents.merge(read_noted(companion(file, note.get("file"), "the file"), note, None), key)
        listed.add(note["file"])
    return add_entries(contents, folder, [name for name in folder.names if name not in listed])


def write(target: Path, views: Mapping[str, View], metadata: Mapping[str, str]) -> None:
    files = _file_names(views)
    if target.exists():
        _refuse_other_files(target, {*files.values(), manifest.FILE_NAME, ".DS_Store"})
    with replacing_folder(target) as folder:
        notes = {}
        for key, view in views.items():
            with open(folder / files[key], "xb") as out:
                notes[key] = {"file": files[key], **write_array(out, view)}
        text = manifest.write_manifest(metadata=metadata, tensors=notes)
        (folder / manifest.FILE_NAME).write_text(text)


def _file_names(views: Mapping[str, View]) -> dict[str, str]:
    """A file name for each key: safe as a path, and distinct even where case is ignored."""
    files, taken = {}, set()
    for index, key in enumerate(views):
        stem = quote(key, safe="").lstrip(".")[:200] or "tensor"
        if stem.lower() in taken:
            stem += f"+{index}"
        taken.add(stem.lower())
        files[key] = f"{stem}.npy"
    return files


def _refuse_other_files(folder: Path, replaced: set[str]) -> None:
    """Refuse to replace a folder with a file that is neither rewritten nor from an earlier save."""
    if folder.resolve() == Path.cwd():
        raise Error("the working directory cannot be replaced; name a folder inside it")
    if (folder / manifest.FILE_NAME).exists():
        notes = manifest.read_manifest_file(File(str(folder / manifest.FILE_NAME)))["tensors"]
        replaced |= {str(note.get("file")) for note in notes.values()}
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() or entry.name not in replaced:
            raise Error(f"the folder holds {entry.name!r}, which would be lost; choose another")
