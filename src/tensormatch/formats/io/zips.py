"""Members of zip archives as sources. `zipfile` lists them, but reads each only from its start."""

import struct
import zipfile
import zlib
from typing import Any, NamedTuple

import numpy as np

from tensormatch.formats.io.source import Part, Recent, Source
from tensormatch.formats.io.views import refuse_overlap

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MARKS = 256
"""Places in a stream from which to resume. Each takes about 40 KiB."""
_STEP = 1 << 20
_marked_streams = Recent(4)


class Archive:
    """A zip archive whose members can be read by range."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with source.parsing("the zip archive"), zipfile.ZipFile(source.stream()) as archive:
            self.comment = archive.comment
            lead = min((info.header_offset for info in archive.infolist()), default=0)
            listed = [info for info in archive.infolist() if not _is_clutter(info.filename)]
        if lead > 0:  # Of several appended archives, `zipfile` would see only the last.
            raise source.error(f"{lead:,} bytes precede the zip archive; were several appended?")
        self.members: dict[str, zipfile.ZipInfo] = {}
        for info in listed:
            if self.members.setdefault(info.filename, info) is not info:
                raise source.error(f"the name {info.filename!r} is repeated")
        spans = [(info.header_offset, info.compress_size, info.filename) for info in listed]
        refuse_overlap(source, [(at, at + _LOCAL_HEADER.size + n, name) for at, n, name in spans])

    def open(self, name: str) -> Source:
        source, info = self.source, self.members.get(name)
        if info is None:
            raise source.error(f"the member {name!r} is missing")
        if info.flag_bits & 1:
            raise source.error(f"{name!r} is encrypted")
        at = max(info.header_offset, 0)
        header = source.fetch(at, at + _LOCAL_HEADER.size, repr(name))
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\3\4" or at != info.header_offset:
            raise source.error(f"the offset of {name!r} is damaged")
        start = at + len(header) + sum(lengths)
        source.require(start + info.compress_size, repr(name))
        stored = Part(source, start, info.compress_size, f"{source.label}: {name!r}")
        if info.compress_type == zipfile.ZIP_DEFLATED:
            return Inflated(stored, info.file_size, info.CRC)
        if info.compress_type != zipfile.ZIP_STORED:
            raise stored.error(
                "compressed by a method other than deflate; unpack it and zip it again"
            )
        return stored


def _is_clutter(name: str) -> bool:
    return name.endswith(("/", ".DS_Store")) or name.startswith("__MACOSX/")


class _Mark(NamedTuple):
    """A point in a stream. Its inflater is only ever copied, so threads share it without a lock."""

    position: int
    consumed: int
    checksum: int
    inflater: Any


class Inflated(Source):
    """A deflate stream. It is fastest in order, and otherwise resumes from the nearest mark."""

    sequential = True

    def __init__(self, packed: Source, size: int, checksum: int) -> None:
        self.packed, self.size, self.checksum, self.label = packed, size, checksum, packed.label
        self.marks: dict[int, _Mark] = {}
        if size > 1032 * (packed.size + 1):  # Deflate's best ratio.
            raise self.error("its size is damaged")

    def __reduce__(self) -> tuple[Any, ...]:
        return Inflated, (self.packed, self.size, self.checksum)

    def release(self) -> None:
        self.marks = {}

    def read(self, start: int, stop: int) -> np.ndarray:
        earlier = [mark for mark in list(self.marks.values()) if mark.position <= start]
        first = _Mark(0, 0, 0, zlib.decompressobj(-zlib.MAX_WBITS))
        position, consumed, checksum, inflater = max(earlier, key=lambda m: m[0], default=first)
        inflater = inflater.copy()
        found = np.empty(stop - start, np.uint8)
        spacing = max(_STEP, self.size // _MARKS)
        while position < stop:
            wanted = min((start if position < start else stop) - position, _STEP)
            # Little is offered at a time, since the inflater keeps a copy of what it leaves over.
            offered = min(wanted + 256, 1 << 16, self.packed.size - consumed)
            with self.parsing("the compressed data"):
                piece = inflater.decompress(self.packed.read(consumed, consumed + offered), wanted)
            if not piece and (inflater.eof or not offered):
                raise self.error("the compressed data is cut short")
            if position >= start:
                found[position - start :][: len(piece)] = np.frombuffer(piece, np.uint8)
            consumed += offered - len(inflater.unconsumed_tail)
            position += len(piece)
            checksum = zlib.crc32(piece, checksum)
            if position == self.size and checksum != self.checksum:
                raise self.error("the compressed data is damaged: its checksum is wrong")
            if position >= spacing and position // spacing not in self.marks:
                self._mark(
                    position // spacing, _Mark(position, consumed, checksum, inflater.copy())
                )
        if 1 << 12 < position < self.size:
            self._mark(0, _Mark(position, consumed, checksum, inflater))
        return found

    def _mark(self, slot: int, mark: _Mark) -> None:
        if not self.marks:
            _marked_streams.admit(self)
        self.marks[slot] = mark
