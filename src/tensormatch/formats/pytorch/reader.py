"""PyTorch's two file formats, read without PyTorch."""

from typing import Any

from tensormatch.formats.contents import Contents, read_whole
from tensormatch.formats.io.source import Held, Part, Source
from tensormatch.formats.io.zips import Archive
from tensormatch.formats.location import Location
from tensormatch.formats.pytorch.pickle_tensors import add_objects
from tensormatch.formats.pytorch.tensors import Storage
from tensormatch.formats.pytorch.unpickler import unpickle


def read_zip(location: Location) -> Contents:
    """Read the zip format. TorchScript keeps its code's constants in a second pickle."""
    archive = location.archive
    pickles = [name for name in archive.members if name.rpartition("/")[2] == "data.pkl"]
    main = min(pickles, key=len)
    folder = main.removesuffix("data.pkl")
    if other := next((name for name in pickles if not name.startswith(folder)), None):
        raise location.error(f"it holds several checkpoints, {main!r} and {other!r}; unpack it")
    contents = _read_pickle(archive, folder, "data")
    if f"{folder}constants.pkl" in archive.members:
        for key, view in _read_pickle(archive, folder, "constants").views.items():
            if view.size:
                contents.add_auxiliary(f"CONSTANTS.c{key}", "TorchScript constant", view)
    return contents


def _read_pickle(archive: Archive, folder: str, name: str) -> Contents:
    """Read a pickle in ``folder``. Each storage that it refers to is a member of the archive."""
    source = archive.source
    marker = f"{folder}byteorder"
    big_endian = marker in archive.members and archive.open(marker).head(3) == b"big"

    def storage_of(reference: Any) -> Storage:
        _, kind, key, _, count = reference
        storage = Storage(kind, count)
        storage.source = archive.open(f"{folder}{name}/{_key(key)}")
        storage.source.require(storage.nbytes, "the storage")
        storage.byteorder = ">" if big_endian else "<"
        return storage

    pickle = Held(read_whole(archive.open(f"{folder}{name}.pkl"), "the pickle"), source.label)
    contents = Contents("pytorch", source.label)
    add_objects(contents, source, unpickle(pickle, pickle.stream(), storage_of), pickle.size)
    return contents


def read_legacy(location: Location) -> Contents:
    """Read the format from before PyTorch 1.6.

    It has five pickles: a magic number, a version, system details, the object, and the order of
    its storages. The storages follow, each after its length.
    """
    source = location.file
    storages: dict[str, Storage] = {}

    def storage_of(reference: Any) -> Any:
        if reference[0] == "module":  # A class, with its source code.
            return reference[1]
        _, kind, key, _, count, window = reference
        if window is not None:
            raise source.error("it holds views of storages, which only PyTorch before 0.4 wrote")
        return storages.setdefault(_key(key), Storage(kind, count))

    stream = source.stream()
    *_, root, order = [unpickle(source, stream, storage_of) for _ in range(5)]
    at = pickle_bytes = stream.tell()
    with source.parsing("the list of storages"):
        if sorted(map(_key, order)) != sorted(storages):
            raise ValueError("it does not match the tensors")
    for storage in (storages[_key(key)] for key in order):
        count = int.from_bytes(source.fetch(at, at + 8, "a storage"), "little")
        if storage.dtype.nbytes(count) != storage.nbytes:
            raise source.error(f"the length of the storage at byte {at:,} is damaged")
        storage.source = Part(source, at + 8, storage.nbytes, source.label)
        at += 8 + storage.nbytes
        source.require(at, "a storage")
    if at < source.size:
        raise source.error(f"{source.size - at:,} bytes follow the tensors; was more appended?")
    contents = Contents("pytorch", source.label)
    add_objects(contents, source, root, pickle_bytes)
    return contents


def add_pickled(contents: Contents, source: Source, start: int) -> None:
    """Add what a bare pickle holds, as in an npy file of objects."""
    add_objects(contents, source, unpickle(source, source.stream(start)), source.size)


def _key(key: Any) -> str:
    if not isinstance(key, str | int):
        raise TypeError("a storage's key is not text")
    return str(key)
