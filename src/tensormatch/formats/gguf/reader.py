"""Reads GGUF files, with all the parts of a split model."""

import gguf

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantization import Quantization
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.gguf.bounds import SCHEMES
from tensormatch.formats.gguf.header import read_header
from tensormatch.formats.gguf.quants import quantized
from tensormatch.formats.io.companions import companion, numbered_names
from tensormatch.formats.io.source import File
from tensormatch.formats.io.views import Stored, Unreadable, checked_shape, refuse_overlap
from tensormatch.formats.location import Location
from tensormatch.tensor.tensor_map import TokenizerFile

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


def read(location: Location) -> Contents:
    """Read the whole model, whichever of its parts is at ``location``."""
    contents = _read_parts(location)
    contents.configs[""] = contents.metadata  # Unlike the metadata, a folder keeps this.
    return contents


def _read_parts(location: Location) -> Contents:
    file = location.file
    given = _read_part(file)
    count = given.metadata.get("split.count", "0")
    if count in ("0", "1"):
        return given
    names = numbered_names(file)
    if str(len(names)) != count:
        example = "name-00001-of-00002.gguf"
        raise file.error(f"it is one of {count} parts, which must be named like {example}")
    contents = Contents("gguf", file.label)
    for number, name in enumerate(names):
        sibling = companion(file, name, "the part")
        known = name == location.name and not number
        part = given if known else _read_part(sibling, contents.metadata)
        if (
            part.metadata.get("split.no") != str(number)
            or part.metadata.get("split.count") != count
        ):
            raise sibling.error(f"it does not say that it is part {number + 1} of {count}")
        contents.merge(part)
        contents.metadata = part.metadata | contents.metadata
        contents.companions.add(sibling.path)
    promised = contents.metadata.get("split.tensors.count", str(len(contents.views)))
    if promised != str(len(contents.views)):
        raise file.error(f"its parts hold {len(contents.views)} tensors, but promise {promised}")
    return contents


def _read_part(file: File, inherited: dict[str, str] | None = None) -> Contents:
    """Read one file. Later parts of a split model rely on the first one's metadata."""
    header = read_header(file)
    contents = Contents("gguf", file.label)
    contents.metadata = header.metadata
    if not inherited:  # Only the first part has a vocabulary.
        contents.tokenizers[""] = TokenizerFile("", file)
    weighted = "quantize.imatrix.file" in (inherited or header.metadata)
    ranges = []
    for key, sizes, code, offset in header.tensors:
        shape = checked_shape(file, key, sizes)
        if code not in gguf.GGML_QUANT_SIZES:
            cause = f"has the unknown type {code}; a later version of the gguf package may know it"
            contents.add(key, _undecodable(file, key, shape, f"type {code}", cause))
            continue
        kind = gguf.GGMLQuantizationType(code)
        length, width = gguf.GGML_QUANT_SIZES[kind]
        if (shape or (1,))[-1] % length:
            raise file.error(f"the rows of {key!r} are not whole blocks of {kind.name}")
        start = header.data_start + offset
        view = _tensor(file, key, start, shape, kind.name, header.byteorder, weighted)
        ranges.append((start, start + view.size // length * width, key))
        file.require(ranges[-1][1], repr(key))
        contents.add(key, view)
    refuse_overlap(file, ranges)
    return contents


def _tensor(
    file: File, key: str, start: int, shape: tuple[int, ...], kind: str, order: str, weighted: bool
) -> View:
    if kind in _PLAIN:
        return Stored(file, start, DTYPES[_PLAIN[kind]], shape, None, order)
    if kind in SCHEMES and order == "<":
        return quantized(file, start, shape, kind, weighted)
    stored_as = f"big-endian {kind}" if order == ">" else kind
    cause = f"is in {stored_as}, which the gguf package cannot decode"
    return _undecodable(file, key, shape, kind, cause)


def _undecodable(file: File, key: str, shape: tuple[int, ...], kind: str, cause: str) -> View:
    return Unreadable(file, key, DTYPES["float32"], shape, cause).replace(
        quantization=Quantization(kind, undecodable=cause)
    )
