"""The members of an uncompressed tar, as files that are read in place."""

import posixpath
import tarfile
from collections import defaultdict
from typing import Any

from tensormatch.formats import limits
from tensormatch.formats.io.source import File, Window


class Tar:
    """The listing of a tar. Paths in it have no ``./``, and its own folder is ``""``."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.depth: int = file.tar.depth + 1 if isinstance(file, Member) else 0
        limits.require_shallow(file, self.depth)
        self.members: dict[str, tarfile.TarInfo] = {}
        self.folders: dict[str, set[str]] = defaultdict(set)
        with file.parsing("the tar"), tarfile.open(fileobj=file.stream(), mode="r:") as archive:
            for count, info in enumerate(archive):
                if count == limits.ENTRIES:
                    raise file.error(f"it has more than the limit of {limits.ENTRIES:,} entries")
                if not info.isdir():
                    self._add(info)
            # `tarfile` takes a damaged or absent header for the end.
            if any(file.fetch(archive.offset, archive.offset + tarfile.BLOCKSIZE, "the tar's end")):
                raise file.error(f"the tar's header at byte {archive.offset:,} is damaged")

    def _add(self, info: tarfile.TarInfo) -> None:
        path = _normal(info.name)
        limits.require_shallow(self.file, path.count("/"))
        if self.members.setdefault(path, info) is not info:
            raise self.file.error(f"the name {path!r} is repeated")
        while path:
            path, name = posixpath.split(path)
            self.folders[path].add(name)

    def open(self, path: str) -> "Member":
        info = self.members.get(path)
        if info is not None and (info.islnk() or info.issym()):
            folder = posixpath.dirname(path) if info.issym() else ""
            info = self.members.get(_normal(posixpath.join(folder, info.linkname)))
        if info is None:
            raise self.file.error(f"{path!r} is missing, or links to something outside the tar")
        if not info.isreg() or info.issparse():
            raise self.file.error(f"{path!r} is not stored as a plain file; unpack it")
        return Member(self, path, info.offset_data, info.size)


def _normal(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


class Member(Window):
    """A file in a tar. Its path is the tar's, followed by its own."""

    def __init__(self, tar: Tar, inner: str, start: int, size: int) -> None:
        super().__init__(tar.file, start, size, inner)
        self.tar, self.inner = tar, inner

    def __getstate__(self) -> dict[str, Any]:
        return {name: held for name, held in vars(self).items() if name != "tar"}

    def sibling(self, name: str) -> "Member":
        return self.tar.open(_normal(posixpath.join(posixpath.dirname(self.inner), name)))

    def beside(self) -> dict[str, "Member"]:
        """Every file in and below this one's folder, by its path from there."""
        found, root = {}, posixpath.dirname(self.inner)
        pending = [root]
        while pending:
            folder = pending.pop()
            for path in (posixpath.join(folder, name) for name in self.tar.folders[folder]):
                if path in self.tar.folders:
                    pending.append(path)
                else:
                    found[path[len(root) :].lstrip("/")] = self.tar.open(path)
        return found
