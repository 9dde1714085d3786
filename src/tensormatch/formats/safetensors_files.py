"""Reads and writes safetensors files.

The `safetensors` package would copy each tensor whole, and cannot give NumPy every dtype.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.packing import pack_bits
from tensormatch.core.view import View
from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, parse_json
from tensormatch.formats.io.replacing import replacing
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import (
    Stored,
    checked_shape,
    dense,
    refuse_overlap,
    row_major_blocks,
)
from tensormatch.formats.limits import HEADER_BYTES, require_small
from tensormatch.formats.location import Location

_METADATA = "__metadata__"
_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
_CODES = {name: code for code, name in _NAMES.items()}


def read(location: Location) -> Contents:
    source = location.file
    length = int.from_bytes(source.fetch(0, 8, "the header"), "little")
    require_small(source, length, "the header")
    start = 8 + length
    header = parse_json(source, source.fetch(8, start, "the header"), "the header")
    contents = Contents("safetensors", source.label)
    contents.metadata = header.pop(_METADATA, None) or {}
    if not manifest.maps_to(contents.metadata, str):
        raise source.error("the header's metadata is not all text")
    manifest_text = contents.metadata.pop(manifest.MARK, None)
    notes = manifest.read_manifest(source, manifest_text)["tensors"] if manifest_text else {}
    ranges = []
    for key, entry in header.items():
        view, stop = _tensor(source, start, key, entry)
        ranges.append((view.offset, stop, key))
        contents.views[key] = _as_noted(view, notes[key]) if key in notes else view
    refuse_overlap(source, ranges)
    if unused := source.size - start - sum([stop - first for first, stop, _ in ranges]):
        raise source.error(f"{unused:,} bytes of its data belong to no tensor")
    return contents


def _tensor(source: Source, start: int, key: str, entry: Any) -> tuple[Stored, int]:
    """The view that one entry of the header describes, and the offset of its end."""
    try:
        code, sizes, (first, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
        name = _NAMES.get(code)
    except (KeyError, TypeError, ValueError):
        raise source.error(f"the header's entry for {key!r} is damaged") from None
    if name is None:
        raise source.error(f"{key!r} has the unknown dtype {code!r}")
    if not (type(first) is type(stop) is int and 0 <= first <= stop < 1 << 63):
        raise source.error(f"the offsets of {key!r} are out of range")
    dtype, shape = DTYPES[name], checked_shape(source, key, sizes)
    if math.prod(shape) * dtype.bits != 8 * (stop - first):
        spanned = f"the offsets of {key!r} span {stop - first:,} bytes"
        raise source.error(f"{spanned}, which does not fit {name}{sizes}")
    if start + stop > source.size:
        raise source.error(
            f"cut short, or an offset is out of range: {key!r} ends at byte {start + stop:,} "
            f"of {source.size:,}"
        )
    return dense(source, start + first, dtype, shape), start + stop


def _as_noted(view: Stored, note: manifest.Note) -> View:
    source = view.source
    if dtype := manifest.noted_dtype(source, note):
        if view.dtype.name != "uint8" or view.shape[-1:] != (dtype.carrier.itemsize,):
            raise source.error(f"the manifest's dtype {dtype} does not fit its tensor")
        view = Stored(source, view.offset, dtype, view.shape[:-1])
    return manifest.with_noted_names(source, view, note)


def write(target: Path, views: Mapping[str, View], metadata: Mapping[str, str]) -> None:
    """Write a file. A dtype that the format lacks becomes bytes along a last axis, with a note."""
    if _METADATA in views or manifest.MARK in metadata:
        raise Error(f"the key {_METADATA!r} and the metadata {manifest.MARK!r} are reserved")
    codes = {key: _code(view) for key, view in views.items()}
    notes = {key: manifest.note_on(views[key], with_dtype=not code) for key, code in codes.items()}
    manifest_text = manifest.write_manifest(
        tensors={key: note for key, note in notes.items() if note}
    )
    # The header keeps the caller's order. The data goes widest first, which keeps it aligned.
    header: dict[str, Any] = {
        _METADATA: {**metadata, manifest.MARK: manifest_text},
        **dict.fromkeys(views),
    }
    order = sorted(views, key=lambda key: -views[key].dtype.carrier.itemsize if codes[key] else 0)
    end = 0
    for key in order:
        view, code = views[key], codes[key]
        width = view.dtype.carrier.itemsize
        start, end = end, end + (view.dtype.nbytes(view.size) if code else view.size * width)
        shape = view.shape if code else (*view.shape, width)
        header[key] = {"dtype": code or "U8", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_BYTES:
        raise Error(f"the header would take {len(text):,} bytes; the limit is {HEADER_BYTES:,}")
    with replacing(target) as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            bits = views[key].dtype.bits
            for block in row_major_blocks(views[key]):
                out.write((pack_bits(block, bits) if bits < 8 and codes[key] else block).data)


def _code(view: View) -> str | None:
    """The format's name for the dtype, unless it has none or the values end inside a byte."""
    return None if view.size * view.dtype.bits % 8 else _CODES.get(view.dtype.name)
