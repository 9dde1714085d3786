"""Parses the header of a GGUF file, version 2 or 3, in either byte order.

The `gguf` package's reader checks no bounds, and takes seconds and hundreds of megabytes to make a
NumPy array of every token in a vocabulary. This one steps over such arrays.
"""

import json
from typing import Any, Literal, NamedTuple

import numpy as np

from tensormatch.formats import limits
from tensormatch.formats.io.source import Source

_SCALARS = dict(enumerate(("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?")))
_SCALARS |= {10: "u8", 11: "i8", 12: "f8"}
"""NumPy's dtype for each of GGUF's codes for a scalar metadata value."""
_UINT32, _STRING, _ARRAY = 4, 8, 9
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_SHORT = 1024


class TensorInfo(NamedTuple):
    name: str
    sizes: list[int]
    """In NumPy's order, which is the reverse of the file's."""
    type_code: int
    offset: int
    """From `Header.data_start`."""


class Header(NamedTuple):
    metadata: dict[str, str]
    """Every single value and short list of numbers, as text."""
    tensors: list[TensorInfo]
    data_start: int
    byteorder: Literal["<", ">"]


def read_header(source: Source) -> Header:
    with source.parsing("the header"):
        return _Parser(source).header()


def read_entries(source: Source) -> dict[str, Any]:
    """The header's metadata, with the lists that `read_header` steps over."""
    parser = _Parser(source, keeps_lists=True)
    with source.parsing("the header"):
        return parser.header().metadata | parser.lists


class _Parser:
    """A position in the header. Each length is checked before anything is allocated for it."""

    def __init__(self, source: Source, keeps_lists: bool = False) -> None:
        self.keeps_lists = keeps_lists
        self.lists: dict[str, list[Any]] = {}
        self.source, self.stream, self.position = source, source.stream(), 0
        self.end = min(source.size, limits.HEADER_BYTES)
        self.big_endian = False

    def header(self) -> Header:
        self._skip(len(b"GGUF"))
        version_bytes = self._bytes(4)
        self.big_endian = version_bytes.startswith(b"\0\0")  # The version is a small number.
        version = int.from_bytes(version_bytes, "big" if self.big_endian else "little")
        if version not in _VERSIONS:
            raise self.source.error(f"it is in GGUF version {version}; only 2 and 3 can be read")
        tensor_count, entry_count = self._count("tensors"), self._count("metadata entries")
        metadata = self._metadata(entry_count)
        tensors = [self._tensor_info() for _ in range(tensor_count)]
        alignment = int(metadata.get("general.alignment", _DEFAULT_ALIGNMENT))
        if alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        data_start = self.position + -self.position % alignment
        return Header(metadata, tensors, data_start, ">" if self.big_endian else "<")

    def _metadata(self, count: int) -> dict[str, str]:
        metadata: dict[str, str] = {}
        seen = set()
        for _ in range(count):
            name, kind = self._string().decode(), self._uint(4)
            if name in seen:
                raise self.source.error(f"the name {name!r} is repeated in the header")
            if name == "general.alignment" and kind != _UINT32:
                raise ValueError("its alignment is not a uint32")
            seen.add(name)
            if kind == _ARRAY:
                items = self._array(depth=1)
                if items is not None and self.keeps_lists:
                    self.lists[name] = items
                elif items is not None and not name.startswith("tokenizer."):
                    metadata[name] = json.dumps(items)
            elif kind == _STRING:
                metadata[name] = self._string().decode(errors="replace")
            else:
                dtype = self._scalar_dtype(kind)
                metadata[name] = str(np.frombuffer(self._bytes(dtype.itemsize), dtype)[0])
        return metadata

    def _tensor_info(self) -> TensorInfo:
        name, rank = self._string().decode(), self._uint(4)
        sizes = np.frombuffer(self._bytes(8 * rank), self._ordered("u8"))
        return TensorInfo(name, sizes[::-1].tolist(), self._uint(4), self._uint(8))

    def _array(self, depth: int) -> list[Any] | None:
        """A short list of numbers, such as one for each layer. Others need ``keeps_lists``."""
        limits.require_shallow(self.source, depth)
        kind, count = self._uint(4), self._uint(8)
        if kind not in (_STRING, _ARRAY):
            dtype = self._scalar_dtype(kind)
            if count <= _SHORT or self.keeps_lists:
                return list(np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist())
            self._skip(count * dtype.itemsize)
            return None
        self._require(8 * count)  # Each item has at least its length.
        if kind == _STRING and self.keeps_lists:
            return [self._string().decode(errors="backslashreplace") for _ in range(count)]
        for _ in range(count):
            if kind == _ARRAY:
                self._array(depth + 1)
            else:
                self._string()
        return None

    def _scalar_dtype(self, kind: int) -> np.dtype:
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return self._ordered(_SCALARS[kind])

    def _ordered(self, dtype: str) -> np.dtype:
        return np.dtype(dtype).newbyteorder(">" if self.big_endian else "<")

    def _count(self, what: str) -> int:
        count = self._uint(8)
        if count > limits.ENTRIES:
            raise self.source.error(f"it lists {count:,} {what}; the limit is {limits.ENTRIES:,}")
        return count

    def _string(self) -> bytes:
        return self._bytes(self._uint(8))

    def _uint(self, width: int) -> int:
        return int.from_bytes(self._bytes(width), "big" if self.big_endian else "little")

    def _bytes(self, count: int) -> bytes:
        self._require(count)
        self.position += count
        return self.stream.read(count)

    def _skip(self, count: int) -> None:
        self._require(count)
        self.position = self.stream.seek(self.position + count)

    def _require(self, count: int) -> None:
        if (stop := self.position + count) > self.end:
            self.source.require(stop, "the header")
            limits.require_small(self.source, stop, "the header")
