"""Which format a file is in, and the reader for it. Readers are imported only when needed."""

import os
import re

from tensormatch.core.dtypes import DType
from tensormatch.formats import safetensors_files
from tensormatch.formats.contents import Contents, refuse_pointer
from tensormatch.formats.io.source import File

_SIGNATURES = {
    # A length, then JSON. It comes first, since that length can spell any short signature.
    "safetensors": rb'.{4}\0{4}\s*\{\s*["}](?!\0)|(?![ -~\s]{8}|\x93NUMPY).{8}\{"[ -~]{16}',
    "npy": rb"\x93NUMPY",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "gguf": rb"GGUF",
    "hdf5": rb"\x89HDF\r\n\x1a\n",
    "pytorch": rb"\x80.(\x95.{8})?\x8a\n\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    "index": rb'(\xef\xbb\xbf)?\s*\{\s*"(metadata|weight_map)"\s*:',
}
_SUFFIXES = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".gguf": "gguf",
    ".onnx": "onnx",
    ".pb": "onnx",
    ".index.json": "index",
    **dict.fromkeys((".npz", ".keras"), "zip"),
    **dict.fromkeys((".h5", ".hdf5"), "hdf5"),
    **dict.fromkeys((".pt", ".pth", ".ckpt"), "pytorch"),
}
_UNSIGNED = ("safetensors", "onnx", "index", "hdf5")
"""Formats whose files need not start with the signature."""
_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)


def format_of(file: File) -> str | None:
    """The format, by content, or ``None`` for a file that may be a raw dump.

    A file whose name promises a format is never ``None``, however damaged it is.
    """
    head = refuse_pointer(file).head(64)
    for format, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL) and (format != "index" or _lists_shards(file)):
            return format
    name = os.path.basename(file.path).lower()
    promised = next((format for end, format in _SUFFIXES.items() if name.endswith(end)), None)
    if promised is None:
        from tensormatch.formats.onnx.wire import looks_like_onnx

        return "onnx" if looks_like_onnx(file) else None
    if not head:
        raise file.error("the file is empty")
    if _PAGE.match(head):
        raise file.error("this is a web page, not the data; download it again")
    if promised not in _UNSIGNED:
        raise file.error(
            f"damaged, cut short or misnamed: it does not start as {promised} files do"
        )
    return promised


def _lists_shards(file: File) -> bool:
    return b'"weight_map"' in file.head(1 << 16)


def read_file(file: File, format: str, dtype: DType | None = None) -> Contents:
    """``dtype`` is for arrays that have lost their own."""
    if format == "safetensors":
        return safetensors_files.read(file)
    if format == "npy":
        from tensormatch.formats.npy.files import read_npy

        return read_npy(file, dtype)
    if format == "zip":
        return _read_zip(file, dtype)
    if format == "index":
        from tensormatch.formats.folders.shards import read_index

        return read_index(file)
    if format == "pytorch":
        from tensormatch.formats.pytorch.reader import read_legacy

        return read_legacy(file)
    if format == "gguf":
        from tensormatch.formats.gguf.reader import read_gguf

        return read_gguf(file)
    if format == "onnx":
        from tensormatch.formats.onnx.reader import read_onnx

        return read_onnx(file)
    from tensormatch.formats.hdf5_files import read_hdf5

    return read_hdf5(file, dtype)


def _read_zip(file: File, dtype: DType | None) -> Contents:
    from tensormatch.formats.io.zips import Archive
    from tensormatch.formats.npy.files import read_npz

    archive = Archive(file)
    if pickles := [name for name in archive.members if name.rpartition("/")[2] == "data.pkl"]:
        from tensormatch.formats.pytorch.reader import read_archive

        main = min(pickles, key=len)
        folder = main.removesuffix("data.pkl")
        if other := next((name for name in pickles if not name.startswith(folder)), None):
            raise file.error(f"it holds several checkpoints, {main!r} and {other!r}; unpack it")
        return read_archive(archive, folder)
    if "model.weights.h5" in archive.members:
        from tensormatch.formats.hdf5_files import read_hdf5

        return read_hdf5(archive.open("model.weights.h5"), dtype)
    contents = read_npz(archive, dtype)
    if contents.skipped and not contents.views:
        raise file.error("this zip archive is not an npz, PyTorch or Keras file")
    return contents
