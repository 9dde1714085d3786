"""What a reader is given: a path, and the user's hints about it."""

import operator
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.layouts.layout import Layout
from tensormatch.core.view import View
from tensormatch.formats.contents import read_json, refuse_pointer
from tensormatch.formats.io.source import File, Labeled, label_of
from tensormatch.formats.io.zips import Archive

CONFIG = "config.json"


class Hints(NamedTuple):
    """What a file may not say about itself: given by the user, or taken from the other side."""

    dtype: DType | None = None
    shape: Shape | None = None
    layout: Layout | None = None
    other: "Hints | None" = None
    """The hints for the other side of a comparison."""
    other_views: Mapping[str, View] = {}
    """The other side's tensors, if it was loaded first."""

    @classmethod
    def of(cls, dtype: Any = None, shape: Any = None, layout: Any = None) -> "Hints":
        """Parse the arguments of `load`."""
        if layout is not None:
            layout = Layout(layout)
        if str(dtype).startswith(">"):
            raise Error(f"a raw dump is read as little-endian, so its dtype cannot be {dtype}")
        return cls(None if dtype is None else dtype_of(dtype), _parse_shape(shape), layout)

    @property
    def lost_dtype(self) -> DType | None:
        """The dtype for an array stored as opaque bytes. Only the user's hints can give it."""
        return self.filled(self.other).dtype

    def filled(self, fallback: "Hints | View | None") -> "Hints":
        """With a missing dtype or shape taken from ``fallback``.

        The layout is never taken, because it is often just what two sides differ in.
        """
        if fallback is None:
            return self
        shape = fallback.shape if self.shape is None else self.shape
        return self._replace(dtype=self.dtype or fallback.dtype, shape=shape)

    def below(self, folder: str) -> "Hints":
        """The hints for a subfolder, whose keys lack its name."""
        prefix = f"{folder}."
        inside = {
            k.removeprefix(prefix): v for k, v in self.other_views.items() if k.startswith(prefix)
        }
        return self._replace(other_views=inside)


def _parse_shape(shape: Any) -> Shape | None:
    if shape is None:
        return None
    try:
        if isinstance(shape, str):
            return tuple(map(int, re.sub(r"[,x×]", " ", shape.strip(" ()[]")).split()))  # noqa: RUF001
        return tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
    except (TypeError, ValueError):
        raise Error(f"a shape is a sequence of whole numbers, not {shape!r}") from None


class Location(Labeled):
    """A path that is being loaded.

    Nothing is opened until a property asks for it, and then only once, so the table's tests and
    the reader share the work.
    """

    def __init__(self, path: str, hints: Hints, parent: "Location | None" = None) -> None:
        self.path, self.hints, self.label = path, hints, label_of(path)
        self.given = path
        """The path as the user wrote it, which may be an address on the Hub."""
        self.name = os.path.basename(path)
        self.ancestors: list[Location] = [*parent.ancestors, parent] if parent else []
        """The folders through which `load` came here, outermost first."""
        self.claimed: set[str] = parent.claimed if parent else set()
        """The absolute paths of the files that this load has read as part of another file."""

    @classmethod
    def of_file(cls, file: File) -> "Location":
        """A file that is open already, with no hints."""
        location = cls(file.given, Hints())
        location.file = refuse_pointer(file)
        return location

    def child(self, name: str) -> "Location":
        path = os.path.join(self.path, name)
        return Location(path, self.hints.below(name) if os.path.isdir(path) else self.hints, self)

    @cached_property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    @cached_property
    def listing(self) -> frozenset[str]:
        """All of a folder's entries, the hidden ones too. A file has none."""
        try:
            return frozenset(os.listdir(self.path) if self.is_folder else ())
        except OSError as error:
            raise self.error(str(error.strerror)) from error

    @cached_property
    def names(self) -> list[str]:
        """A folder's visible entries, with numbers in numeric order."""
        names = [name for name in self.listing if not name.startswith(".")]
        return sorted(
            names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name)
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        """A folder's ``config.json``, parsed. It is empty if there is none."""
        return read_json(self.child(CONFIG).file, "the config") if CONFIG in self.names else {}

    @cached_property
    def file(self) -> File:
        return refuse_pointer(File(self.path))

    @cached_property
    def head(self) -> bytes:
        """A file's first bytes, which are enough for any signature. A folder has none."""
        return b"" if self.is_folder else self.file.head(64)

    @cached_property
    def archive(self) -> Archive:
        """The file, opened as a zip archive."""
        return Archive(self.file)
