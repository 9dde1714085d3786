"""An uncompressed tar, such as a ``.nemo`` file, read as the folder that it holds."""

import os
import posixpath
from functools import cached_property

from tensormatch.formats.contents import Contents, refuse_pointer
from tensormatch.formats.folders.tree import add_entries
from tensormatch.formats.io.source import File
from tensormatch.formats.io.tars import Tar
from tensormatch.formats.location import Hints, Location
from tensormatch.formats.table import recognize

_NEMO_WEIGHTS = "model_weights"
"""The folder of a ``.nemo`` file that holds a distributed checkpoint."""


def read(location: Location) -> Contents:
    tar, root = Tar(location.file), ""
    while True:  # Most tars wrap their content in one folder.
        names = {name for name in tar.folders[root] if not name.startswith("._")}
        if len(names) != 1 or posixpath.join(root, *names) not in tar.folders:
            break
        root = posixpath.join(root, *names)
    folder = _Inside(tar, root, location.hints)
    if posixpath.join(root, _NEMO_WEIGHTS) in tar.folders:
        weights = _Inside(tar, posixpath.join(root, _NEMO_WEIGHTS), location.hints)
        others = [name for name in folder.names if name != _NEMO_WEIGHTS]
        contents = add_entries(recognize(weights).read(weights), folder, others)
    else:
        contents = recognize(folder).read(folder)
    if not contents.views and not location.ancestors:
        raise location.error("the tar holds no tensors in any known format")
    return contents


class _Inside(Location):
    """A file or folder in a tar."""

    def __init__(self, tar: Tar, inner: str, hints: Hints, parent: Location | None = None) -> None:
        super().__init__(os.path.join(tar.file.given, inner), hints, parent)
        self.tar, self.inner = tar, inner

    def child(self, name: str) -> Location:
        inner = posixpath.join(self.inner, name)
        hints = self.hints.below(name) if inner in self.tar.folders else self.hints
        return _Inside(self.tar, inner, hints, self)

    @cached_property
    def is_folder(self) -> bool:
        return self.inner in self.tar.folders

    @cached_property
    def listing(self) -> frozenset[str]:
        return frozenset(self.tar.folders.get(self.inner, ()))

    @cached_property
    def file(self) -> File:
        return refuse_pointer(self.tar.open(self.inner))
