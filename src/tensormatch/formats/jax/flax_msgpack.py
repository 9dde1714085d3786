"""Flax's msgpack files, read in place: `msgpack` parses the tree, and arrays are only located."""

import math
from typing import Any

import msgpack

from tensormatch.backends.containers import Other, leaves
from tensormatch.core.assembled import concatenate
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import Stored, checked_shape
from tensormatch.formats.location import Location

_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4}
"""After the first byte of binary data or of an extension, this many bytes give its length."""
_FIXED_LENGTHS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_EXTENSIONS = {0xC7, 0xC8, 0xC9, *_FIXED_LENGTHS}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


def read(location: Location) -> Contents:
    source = location.file
    parser = _Parser(source)
    with source.parsing("the msgpack data"):
        tree = parser.value(0)
    if rest := source.size - parser.at:
        raise source.error(f"{rest:,} bytes follow the tensors; was more appended?")
    contents = Contents("flax msgpack", source.label)
    for key, leaf in (leaves(tree) if tree != {} else {}).items():
        if isinstance(leaf, View):
            contents.add(key, leaf)
        elif isinstance(leaf, Other) and isinstance(leaf.value, str | bytes | None):
            contents.add_auxiliary(key, type(leaf.value).__name__, leaf.value)
        else:
            contents.skipped[key] = "dict"
    return contents


class _Parser:
    """An `Unpacker` would copy each array and cannot seek, so a new one starts after each."""

    def __init__(self, source: Source) -> None:
        self.source, self.entries = source, 0
        self._seek(0)

    def _seek(self, at: int) -> None:
        self.start = at
        self.unpacker = msgpack.Unpacker(
            self.source.stream(at), read_size=1024, max_buffer_size=limits.HEADER_BYTES
        )

    @property
    def at(self) -> int:
        return self.start + self.unpacker.tell()

    def value(self, depth: int) -> Any:
        limits.require_shallow(self.source, depth)
        self.entries += 1
        if self.entries > limits.ENTRIES:
            raise self.source.error(f"it has more than the limit of {limits.ENTRIES:,} entries")
        (first,) = self.source.fetch(self.at, self.at + 1, "the tree")
        if first in _MAPS:
            return self._map(depth)
        if first in _LISTS:
            return [self.value(depth + 1) for _ in range(self.unpacker.read_array_header())]
        return self._extension() if first in _EXTENSIONS else self.unpacker.unpack()

    def _map(self, depth: int) -> Any:
        found = {}
        for _ in range(self.unpacker.read_map_header()):
            if (key := self.value(depth + 1)) in found:
                raise self.source.error(f"the name {key!r} is repeated")
            found[key] = self.value(depth + 1)
        return self._chunked(found) if _CHUNKED in found else found

    def _chunked(self, found: dict[str, Any]) -> View:
        """An array of over 1 GiB is flattened and cut up. Its lists are maps by index."""
        sizes, chunks = (
            [m[str(at)] for at in range(len(m))] for m in (found["shape"], found["chunks"])
        )
        shape = checked_shape(self.source, "a chunked array", sizes)
        if sum(chunk.size for chunk in chunks) != math.prod(shape):
            raise self.source.error(f"the chunks of an array do not fill its shape, {list(shape)}")
        return concatenate(chunks, 0).reshape(shape)

    def _length(self) -> int:
        """The length of the binary data or extension that starts here."""
        (first,) = self.unpacker.read_bytes(1)
        return _FIXED_LENGTHS.get(first) or int.from_bytes(
            self.unpacker.read_bytes(_LENGTH_BYTES[first])
        )

    def _extension(self) -> View | complex:
        length, (kind,) = self._length(), self.unpacker.read_bytes(1)
        end = self.at + length
        self.source.require(end, "an array")
        if kind == _COMPLEX:
            return complex(*self.unpacker.unpack())
        if kind not in (_ARRAY, _SCALAR) or self.unpacker.read_array_header() != 3:
            raise self.source.error(f"it holds an extension of type {kind}, which is not Flax's")
        shape = checked_shape(self.source, "an array", self.unpacker.unpack())
        try:
            dtype = dtype_of(name := self.unpacker.unpack())
        except Error:
            raise self.source.error(f"an array has the unknown dtype {name!r}") from None
        size, view = self._length(), Stored(self.source, self.at, dtype, shape)
        if not view.end == view.offset + size == end:
            raise self.source.error(f"an array of {size:,} bytes does not fit {dtype}{list(shape)}")
        self._seek(end)
        return view
