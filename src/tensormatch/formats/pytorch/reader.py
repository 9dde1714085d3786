"""PyTorch's two file formats, read without PyTorch."""

import pickle
import re
from typing import Any

from tensormatch.backends.containers import Walk
from tensormatch.formats.contents import Contents, read_whole
from tensormatch.formats.io.source import Held, Part, Source
from tensormatch.formats.io.zips import Archive
from tensormatch.formats.location import Location
from tensormatch.formats.pytorch.pickle_tensors import PickleWalker, add_objects
from tensormatch.formats.pytorch.tensors import Storage
from tensormatch.formats.pytorch.unpickler import bytes_of, unpickle
from tensormatch.formats.unparsed import add_unparsed

_LITERAL = re.compile(rb"(?<=CONSTANTS\.)c\d+|(?<![\w.\"])-?\d+\.?\d*(?:e[-+]?\d+)?")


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
        _add_constants(contents, archive, folder)
    for name in archive.members:
        if name.startswith(f"{folder}extra/"):  # What `torch.jit.save` was given as extra files.
            add_unparsed(contents, name, archive.open(name), key=name.removeprefix(folder))
    return contents


def _add_constants(contents: Contents, archive: Archive, folder: str) -> None:
    """Add what TorchScript's code refers to. Freezing a module moves all its weights there."""
    is_frozen = not contents.views
    for key, view in _read_pickle(archive, folder, "constants").views.items():
        if view.size and is_frozen:
            contents.add(f"CONSTANTS.c{key}", view)
        elif view.size:
            contents.add_auxiliary(f"CONSTANTS.c{key}", "TorchScript constant", view)
    files = [name for name in archive.members if re.fullmatch(r".*/code/.*\.py", name)]
    literals = [_LITERAL.findall(read_whole(archive.open(name), "the code")) for name in files]
    # The names of files and variables differ between two traces of one module.
    text = b"; ".join(sorted(b" ".join(found) for found in literals if found)).decode()
    contents.add_auxiliary("CONSTANTS.in_code", "TorchScript constant", text)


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

    held = Held(read_whole(archive.open(f"{folder}{name}.pkl"), "the pickle"), source.label)
    contents = Contents("pytorch", source.label)
    add_objects(contents, source, unpickle(held, held.stream(), storage_of), held.size)
    return contents


def read_legacy(location: Location) -> Contents:
    """Read the format from before PyTorch 1.6."""
    contents = Contents("pytorch", location.label)
    add_objects(contents, location.file, *_legacy_object(location.file))
    return contents


def _legacy_object(source: Source) -> tuple[Any, int]:
    """The object in a legacy file, and the bytes that its pickles take.

    It has five pickles: a magic number, a version, system details, the object, and the order of
    its storages. The storages follow, each after its length.
    """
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
    return root, pickle_bytes


def read_pickle(location: Location) -> Contents:
    """Read what `pickle.dump` wrote."""
    contents = Contents("pickle", location.label)
    add_pickled(contents, location.file, 0)
    return contents


def add_pickled(contents: Contents, source: Source, start: int) -> None:
    """Add what a bare pickle holds."""
    add_objects(contents, source, _bare_object(source, start), source.size)


def as_pickled(value: Any, path: str) -> Walk:
    """What a file would give for an object in memory, below ``path``."""
    held = Held(pickle.dumps(value, protocol=2), path)
    return PickleWalker(held, held.size).walk(_bare_object(held, 0), path)


def _bare_object(source: Source, start: int) -> Any:
    """The object in a bare pickle, which has each of PyTorch's storages as a whole legacy file."""

    def storage_in(file: Any) -> Any:
        return _legacy_object(Held(bytes_of(file), source.label))[0]

    stream = source.stream(start)
    root = unpickle(source, stream, None, {"torch.storage._load_from_bytes": storage_in})
    if rest := source.size - stream.tell():
        raise source.error(f"{rest:,} bytes follow the pickle; was more appended?")
    return root


def _key(key: Any) -> str:
    if not isinstance(key, str | int):
        raise TypeError("a storage's key is not text")
    return str(key)
