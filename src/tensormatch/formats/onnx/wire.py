"""Just enough of protobuf's wire format to leave an ONNX file's weights on disk.

The `onnx` package parses a file whole. So it is given a copy in which each large array has been
replaced by an external-data entry that points back into the file.
"""

from collections.abc import Iterator
from typing import IO

from tensormatch.core.errors import Error
from tensormatch.formats import limits
from tensormatch.formats.io.source import Source

INLINE = "tensormatch:inline"
"""The key of such an entry. Its value is the array's offset and length."""

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {},
}
"""For each message of onnx.proto on the way to a tensor: the fields that lead there."""
_FIXED_WIDTH_DATA = (4, 9, 10)
"""A tensor's float_data, raw_data and double_data."""
_EXTERNAL_DATA = 13
_SMALL = 1 << 10
_KEPT_BYTES = 2**31 - 1
"""Protobuf's limit on a message. Typed integer fields vary in width, so they stay in the copy."""
_MODEL_FIELDS = {1, 2, 3, 4, 5, 6, 7, 8, 14, 20, 25, 26}


def _varint(source: Source, stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise source.error("cut short in the middle of a field")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise source.error("not a valid ONNX file: a number has no end")


def _fields(
    source: Source, stream: IO[bytes], at: int, end: int
) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field's number, wire type, and the offsets of its tag, its value and its end."""
    while at < end:
        stream.seek(at)
        number, wire = divmod(_varint(source, stream), 8)
        if not number or wire not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise source.error(f"not a valid ONNX file: no field starts at byte {at:,}")
        length = {_FIXED64: 8, _FIXED32: 4}.get(wire) or _varint(source, stream)
        start = stream.tell()
        stop = start if wire == _VARINT else start + length
        source.require(stop, "a field")
        if stop > end:
            raise source.error(f"not a valid ONNX file: the field at byte {at:,} is too long")
        yield number, wire, at, start, stop
        at = stop


def message_kind(source: Source) -> str:
    """Whether the file holds a "model" or a "tensor". Only a tensor's field 2 is a number."""
    for count, (number, wire, *_) in enumerate(_fields(source, source.stream(), 0, source.size)):
        if number == 2 and wire == _VARINT:
            return "tensor"
        if number == 7 or count > 4 * limits.RANK:
            break
    return "model"


def looks_like_onnx(source: Source) -> bool:
    """Whether a file's top-level fields are those of a model. Protobuf has no signature."""
    head = source.head(3)
    if len(head) < 3 or head[0] != 0x08 or not 0 < head[1] < 32:  # Field 1: the IR version.
        return False
    seen = set()
    try:
        for number, wire, *_ in _fields(source, source.stream(), 0, source.size):
            if number not in _MODEL_FIELDS or (wire == _VARINT) != (number in (1, 5)):
                return False
            if number < 8 and number in seen:
                return False
            seen.add(number)
    except Error:
        # A model that was cut short still has its producer's name in plain text, unlike a dump.
        name = source.head(4 + source.head(4)[-1])[4:]
        return 2 in seen and len(name) > 3 and name.isascii() and name.decode().isprintable()
    return {7, 8} <= seen


def skeleton(source: Source, kind: str) -> bytes:
    """The file's one message of this ``kind``, without its large arrays."""
    stream = source.stream()
    kept = fields = 0

    def copy(start: int, stop: int) -> bytes:
        nonlocal kept
        kept += stop - start
        if kept > _KEPT_BYTES:
            raise source.error(f"its graph takes more than the limit of {_KEPT_BYTES:,} bytes")
        stream.seek(start)
        return stream.read(stop - start)

    def slim(kind: str, first: int, end: int, depth: int) -> bytes:
        nonlocal fields
        limits.require_shallow(source, depth)
        pieces = []
        for number, wire, at, start, stop in _fields(source, stream, first, end):
            if (fields := fields + 1) > limits.ENTRIES:
                raise source.error(f"it has more than the limit of {limits.ENTRIES:,} entries")
            large = wire == _DELIMITED and stop - start > _SMALL
            if large and number in _CHILDREN[kind]:
                inner = slim(_CHILDREN[kind][number], start, stop, depth + 1)
                pieces.append(_delimited(number, inner))
            elif large and kind == "tensor" and number in _FIXED_WIDTH_DATA:
                where = f"{start} {stop - start}"
                entry = _delimited(1, INLINE.encode()) + _delimited(2, where.encode())
                pieces.append(_delimited(_EXTERNAL_DATA, entry))
            else:
                pieces.append(copy(at, stop))
        return b"".join(pieces)

    return slim(kind, 0, source.size, 0)


def _delimited(number: int, content: bytes) -> bytes:
    lead = bytearray()
    for value in (number << 3 | _DELIMITED, len(content)):
        while value >= 0x80:
            lead.append(value & 0x7F | 0x80)
            value >>= 7
        lead.append(value)
    return bytes(lead) + content
