"""The table of formats: how each is recognized, read and written.

To add a format, write a module with a reader, ``(Location) -> Contents``, and add a row to
`FORMATS`. A reader of a folder or an index passes the files inside it back to `recognize`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, library
from tensormatch.formats.folders.weights_files import is_model_folder
from tensormatch.formats.location import Location
from tensormatch.formats.onnx.wire import looks_like_onnx
from tensormatch.formats.quantized.joining import join_weights
from tensormatch.formats.text.arrays import is_text_array
from tensormatch.formats.text.metadata import add_stated_numbers
from tensormatch.formats.unreadable import is_unreadable

Test = Callable[[Location], bool]


class Extra(NamedTuple):
    """An extra of tensormatch, and the module that shows whether it is installed."""

    name: str
    module: str


@dataclass(frozen=True)
class Format:
    """One row of the table.

    Readers and writers are named as ``module:function`` in this package, and imported on first use.
    So a reader's module may import its optional library at the top.
    """

    name: str
    matches: Test
    """Recognizes the format by content."""
    reader: str
    suffixes: tuple[str, ...] = ()
    """The endings of names that promise this format."""
    suffix_suffices: bool = False
    """Whether to read a file that has the suffix but fails `matches`, rather than refuse it."""
    reads_all_shards: bool = False
    """Whether the reader, given one of several numbered files, finds the others by itself."""
    extra: Extra | None = None
    writer: str | None = None

    def read(self, location: Location) -> Contents:
        if self.extra:
            library(location, self.extra.module, self.extra.name)
        contents: Contents = resolve_name(f"{__package__}.{self.reader}")(location)
        add_stated_numbers(contents)
        try:
            if location.config:
                contents.configs[""] = location.config
        except Error as error:  # A damaged config matters only once it is compared.
            contents.configs[""] = error
        else:
            join_weights(contents, location)
        return contents

    def write(self, target: Path, views: Mapping[str, View], metadata: Mapping[str, str]) -> None:
        resolve_name(f"{__package__}.{self.writer}")(target, views, metadata)


def _starts_with(signature: bytes) -> Test:
    return lambda location: re.match(signature, location.head, re.DOTALL) is not None


_is_zip = _starts_with(rb"PK(\x03\x04|\x05\x06)")
_starts_like_index = _starts_with(rb'(\xef\xbb\xbf)?\s*\{\s*"(metadata|weight_map)"\s*:')
_is_web_page = _starts_with(rb"(?i)\s*<(!doctype|html|\?xml)")


def _zip_with(member: str) -> Test:
    pattern = re.compile(member, re.DOTALL)
    return lambda at: _is_zip(at) and any(map(pattern.fullmatch, at.archive.members))


def _is_index(location: Location) -> bool:
    may_be_index = _starts_like_index(location) or re.search(r"\.index\..*json$", location.name)
    return bool(may_be_index) and b'"weight_map"' in location.file.head(1 << 16)


def _is_pickle(location: Location) -> bool:
    """Two bytes could start a raw dump too, so this also asks for the last one, or a suffix."""
    if location.name.endswith((".pkl", ".pickle")):  # Protocols 0 and 1 have no signature.
        return _starts_with(rb"\x80[\x02-\x05]|[(c}\]]")(location)
    if not _starts_with(rb"\x80[\x02-\x05]")(location):
        return False
    file = location.file
    return location.hints.dtype is None and file.fetch(file.size - 1, file.size, "it") == b"."


def distcp_metadata(folder: Location) -> list[str]:
    """The files that place a distributed checkpoint's chunks: one for all ranks, or one each."""
    if ".metadata" in folder.listing:
        return [".metadata"]
    return [name for name in folder.names if re.fullmatch(r"__\d+\.metadata", name)]


def rank_shards(folder: Location) -> list[str]:
    """The safetensors files of a distributed checkpoint."""
    pattern = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
    return list(filter(pattern.fullmatch, folder.names))


def _is_distcp(location: Location) -> bool:
    if any(name.endswith(".distcp") for name in location.names):
        return True
    listed = [location.child(name) for name in distcp_metadata(location)[:1]]
    return any(not at.is_folder and b"torch.distributed" in at.head for at in listed)


def _holds(*names: str) -> Test:
    return lambda location: not location.listing.isdisjoint(names)


def _is_tar(location: Location) -> bool:
    signatures = b"ustar\x0000", b"ustar  \0"
    return not location.is_folder and location.file.head(265)[257:] in signatures


_starts_like_tree = _starts_with(rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]")
_FLAX_ARRAY = re.compile(
    rb"[\x01\x03]\x93[\x90-\x9f].{0,80}?[\xa4-\xb4](b?float|u?int|bool|complex)", re.DOTALL
)


def _is_flax(location: Location) -> bool:
    """A raw dump can start as a map does, so this also asks for a suffix, or an early array."""
    if not _starts_like_tree(location):
        return False
    return location.name.endswith(".msgpack") or bool(_FLAX_ARRAY.search(location.file.head(4096)))


SAVED_FOLDER = Format(
    "saved folder",
    lambda location: manifest.FILE_NAME in location.names,
    reader="folders.saved:read",
    writer="folders.saved:write",
)
UNREADABLE = Format("unreadable", is_unreadable, reader="unreadable:refuse")
TEXT = Format("text", is_text_array, reader="text.arrays:read")
"""It has no signature, so it is tried only for a file whose suffix promises no other format."""
RAW = Format("raw", lambda location: False, reader="raw:read")
"""What remains: a file that no row claims can only be read as bare values, given hints."""

FORMATS = (
    SAVED_FOLDER,
    Format("model folder", is_model_folder, reader="folders.model:read"),
    Format("distributed checkpoint", _is_distcp, reader="distributed.distcp:read"),
    Format(
        "distributed safetensors",
        lambda location: bool(rank_shards(location)),
        reader="distributed.safetensors_shards:read",
    ),
    Format(
        "Orbax",
        _holds("_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"),
        reader="jax.orbax:read",
        extra=Extra("zarr", "tensorstore"),
    ),
    Format(
        "Zarr",
        _holds(".zarray", ".zgroup", "zarr.json"),
        reader="jax.zarr_arrays:read",
        extra=Extra("zarr", "tensorstore"),
    ),
    Format("folder", lambda location: location.is_folder, reader="folders.tree:read"),
    # A tar starts with its first member's name, which can equal any signature.
    Format("tar", _is_tar, reader="folders.in_tar:read", suffixes=(".nemo",)),
    # Before the others: it starts with its header's length, which can equal any short signature.
    Format(
        "safetensors",
        _starts_with(rb'.{4}\0{4}\s*\{\s*["}](?!\0)|(?![ -~\s]{8}|\x93NUMPY).{8}\{"[ -~]{16}'),
        reader="safetensors_files:read",
        suffixes=(".safetensors",),
        suffix_suffices=True,
        writer="safetensors_files:write",
    ),
    Format(
        "PyTorch",
        _zip_with(r"(.*/)?data\.pkl"),
        reader="pytorch.reader:read_zip",
        suffixes=(".pt", ".pth", ".ckpt"),
    ),
    Format(
        "legacy PyTorch",
        _starts_with(rb"\x80.(\x95.{8})?\x8a\n\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"),
        reader="pytorch.reader:read_legacy",
    ),
    Format("pickle", _is_pickle, reader="pytorch.reader:read_pickle"),
    Format(
        "Keras",
        _zip_with(r"model\.weights\.h5"),
        reader="hdf5_files:read_keras",
        suffixes=(".keras",),
        extra=Extra("hdf5", "h5py"),
    ),
    Format(
        "npz",
        _is_zip,
        reader="npy.files:read_npz",
        suffixes=(".npz",),
        writer="npy.files:write_npz",
    ),
    Format(
        "npy",
        _starts_with(rb"\x93NUMPY"),
        reader="npy.files:read_npy",
        suffixes=(".npy",),
        writer="npy.files:write_npy",
    ),
    Format(
        "GGUF",
        _starts_with(rb"GGUF"),
        reader="gguf.reader:read",
        suffixes=(".gguf",),
        reads_all_shards=True,
        extra=Extra("gguf", "gguf"),
    ),
    Format(
        "HDF5",
        _starts_with(rb"\x89HDF\r\n\x1a\n"),
        reader="hdf5_files:read",
        suffixes=(".h5", ".hdf5"),
        suffix_suffices=True,  # A user block can come before the signature.
        extra=Extra("hdf5", "h5py"),
    ),
    Format(
        "Flax msgpack",
        _is_flax,
        reader="jax.flax_msgpack:read",
        extra=Extra("msgpack", "msgpack"),
    ),
    Format(
        "index",
        _is_index,
        reader="folders.shards:read_index",
        suffixes=(".index.json",),
        suffix_suffices=True,
    ),
    Format(
        "ONNX",
        lambda location: looks_like_onnx(location.file),
        reader="onnx.reader:read",
        suffixes=(".onnx", ".pb"),
        suffix_suffices=True,
        extra=Extra("onnx", "onnx"),
    ),
    UNREADABLE,
)
"""The first row that matches wins, so a specific row comes before a general one."""


def recognize(location: Location) -> Format:
    """The format of a file or folder: by its content, then by its suffix, and otherwise `RAW`.

    A file whose suffix promises a format is never taken for a raw dump, however damaged it is.
    """
    for format in FORMATS:
        if format.matches(location):
            return format
    name = location.name.lower()
    promised = next((format for format in FORMATS if name.endswith(format.suffixes)), None)
    if promised is None:
        return TEXT if TEXT.matches(location) else RAW
    if not location.head:
        raise location.error("the file is empty")
    if _is_web_page(location):
        raise location.error("this is a web page, not the data; download it again")
    if not promised.suffix_suffices:
        raise location.error(
            f"damaged, cut short or misnamed: it does not start as {promised.name} files do"
        )
    return promised
