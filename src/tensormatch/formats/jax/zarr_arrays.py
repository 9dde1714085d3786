"""Zarr's arrays and groups, in versions 2 and 3. TensorStore decodes their chunks."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorstore

from tensormatch.backends.containers import Holder, leaves
from tensormatch.core.boxes import Box, Shape, blocks_touched, extent, holds, with_range, within
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents, read_json
from tensormatch.formats.folders.tree import read_entries
from tensormatch.formats.io.source import File, Labeled, Recent
from tensormatch.formats.io.tars import Member
from tensormatch.formats.io.views import checked_shape
from tensormatch.formats.location import Location

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
"""TensorStore's driver, by the name of an array's description."""
_CHUNK = re.compile(r"(c|\d+)(\.\d+)*")
"""The name of a chunk, or of a folder of them."""
_BAND_BYTES = 1 << 25
_held_bands = Recent(2)


def read(folder: Location) -> Contents:
    contents = Contents("zarr", folder.label)
    contents.holders[""] = Holder("Zarr", has_extras=True)
    for key, leaf in leaves(_attributes(folder)).items():
        if isinstance(leaf, View):
            contents.add_auxiliary(f"@{key}", "attribute", leaf)
    names = [name for name in folder.names if name != "zarr.json"]
    if _is_array(folder):
        contents.add("", array_in(folder))
        names = [name for name in names if not _CHUNK.fullmatch(name)]
    for name, entry in read_entries(folder, names).items():
        contents.merge(entry.contents, name)
    return contents


def _attributes(folder: Location) -> Any:
    """What the user has set on an array or group, such as the ``scale_factor`` of its codes."""
    if "zarr.json" in folder.listing:
        return read_json(folder.child("zarr.json").file, "zarr.json").get("attributes", {})
    return read_json(folder.child(".zattrs").file, ".zattrs") if ".zattrs" in folder.listing else {}


def _is_array(folder: Location) -> bool:
    if "zarr.json" not in folder.listing:
        return ".zarray" in folder.listing
    file = folder.child("zarr.json").file
    return read_json(file, "zarr.json").get("node_type") == "array"


def array_in(folder: Location, complete: bool = False) -> View:
    """The array in a folder. If it is ``complete``, an absent chunk is an error, and not a fill."""
    name = next((name for name in _DRIVERS if name in folder.listing), None)
    if name is None:
        raise folder.error("the array is missing")
    described = folder.child(name).file
    spec = {"driver": _DRIVERS[name], "fill_missing_data_reads": not complete}
    if isinstance(described, Member):
        return _Chunked(_InTar(folder.label, spec, described))
    return _Chunked(_Store(folder.label, spec | {"kvstore": _folder_of(described)}, described))


def array_in_database(manifest: File, name: str, version: int, complete: bool) -> View:
    """The array called ``name`` in an OCDBT database, which keeps many arrays in few files."""
    spec = {
        "driver": "zarr3" if version == 3 else "zarr",
        "kvstore": _database(manifest) | {"path": f"{name}/"},
        "fill_missing_data_reads": not complete,
    }
    return _Chunked(_Store(f"{os.path.dirname(manifest.label)}: {name!r}", spec, manifest))


def names_in_database(manifest: File) -> dict[str, int]:
    """The version of Zarr of each array in an OCDBT database, by its name."""
    with _reading(manifest):
        keys = tensorstore.KvStore.open(_database(manifest)).result().list().result()
    files = [key.decode().rpartition("/") for key in sorted(keys)]
    return {name: 2 if file == ".zarray" else 3 for name, _, file in files if file in _DRIVERS}


def _database(manifest: File) -> dict[str, Any]:
    if isinstance(manifest, Member):
        raise manifest.error("an OCDBT database cannot be read inside a tar; unpack it")
    return {"driver": "ocdbt", "base": _folder_of(manifest)}


def _folder_of(file: File) -> dict[str, str]:
    return {
        "driver": "file",
        "path": os.path.join(os.path.realpath(os.path.dirname(file.path)), ""),
    }


class _Store(Labeled):
    """Where an array lies. It is opened for each read, so it pickles and holds nothing."""

    def __init__(self, label: str, spec: dict[str, Any], described: File) -> None:
        self.label, self.spec, self.described = label, spec, described

    def opened(self, chunks: Box | None = None) -> Any:
        """The array, with at least these chunks."""
        if File(self.described.path).stamp[:2] != self.described.stamp[:2]:
            raise self.error("the array has changed since it was loaded; load it again")
        return tensorstore.open(self.spec, read=True).result()


class _InTar(_Store):
    """TensorStore cannot see into a tar, so it is handed the chunks that each read needs."""

    def __init__(self, label: str, spec: dict[str, Any], described: Member) -> None:
        super().__init__(label, spec, described)
        self.files = described.beside()

    def opened(self, chunks: Box | None = None) -> Any:
        memory = tensorstore.KvStore.open("memory://").result()
        for name, file in self.files.items():
            if name in _DRIVERS or (chunks is not None and _is_among(name, chunks)):
                memory[name] = file.head(file.size)
        return tensorstore.open(self.spec, kvstore=memory, read=True).result()


def _is_among(name: str, chunks: Box) -> bool:
    """Whether a file, named ``0.1`` or ``c/0/1``, holds one of ``chunks``."""
    index = map(int, re.findall(r"\d+", name))
    return all(part.start <= at < part.stop for at, part in zip(index, chunks, strict=False))


class _Chunked(View):
    """A chunk can only be decoded whole, so the band of chunks around a block is read, and kept."""

    sequential = True
    _band: tuple[Box, np.ndarray] | None = None

    def __init__(self, store: _Store) -> None:
        with _reading(store):
            array = store.opened()
            layout = array.chunk_layout
            self.chunk: Shape = tuple(layout.read_chunk.shape or ())
            self.file_chunk: Shape = tuple(layout.write_chunk.shape or ())
            shape = checked_shape(store.described, store.label, array.shape)
            super().__init__(dtype_of(array.dtype.numpy_dtype), shape)
        if self.dtype.kind == "other":
            raise store.error(f"its dtype, {array.dtype.name}, cannot be read")
        self.store = store

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_band": None}

    def release(self) -> None:
        self._band = None

    def block(self, box: Box) -> np.ndarray:
        if 0 in extent(box):
            return np.empty(extent(box), self.dtype.carrier)
        band = self._band
        if band is None or not holds(band[0], box):
            if band is None:
                _held_bands.admit(self)
            band = self._band = None  # Its memory is free again before the next band is read.
            band = self._band = self._read(self._around(box))
        is_done = all(part.stop == end for part, end in zip(box, self.shape, strict=True))
        if is_done and band[1].nbytes > _BAND_BYTES:  # The next array may need as much.
            self.release()
        return np.asarray(band[1][within(box, band[0])])

    def _around(self, box: Box) -> Box:
        """The chunks that ``box`` touches or, if that is too much, their part from ``box`` on."""
        touched = zip(blocks_touched(box, self.chunk), self.chunk, self.shape, strict=True)
        band = tuple(slice(at.start * size, min(at.stop * size, end)) for at, size, end in touched)
        room = max(_BAND_BYTES // self.dtype.carrier.itemsize, math.prod(self.chunk))
        for axis, wanted in enumerate(box):
            slab = math.prod(extent(band)) // extent(band)[axis]
            if math.prod(extent(band)) > room:
                stop = min(max(wanted.stop, wanted.start + room // slab), band[axis].stop)
                band = with_range(band, axis, wanted.start, stop)
        return band

    def _read(self, band: Box) -> tuple[Box, np.ndarray]:
        with _reading(self.store):
            array = self.store.opened(blocks_touched(band, self.file_chunk))
            values = array[band].read().result()
        return band, values.view(self.dtype.carrier)


@contextmanager
def _reading(store: Labeled) -> Iterator[None]:
    """TensorStore follows its messages with pages of detail, in brackets."""
    try:
        yield
    except ValueError as error:
        cause = ascii(str(error).partition(" [")[0])[1:-1]
        raise store.error(f"damaged, cut short or incomplete ({cause})") from error
