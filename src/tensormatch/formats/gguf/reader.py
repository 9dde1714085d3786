"""GGUF, through the `gguf` package, with all the parts of a split model."""

import os
from functools import cache
from typing import Any

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantization import Quantization
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.contents import (
    Contents,
    companion,
    library,
    require_shallow,
    require_small,
)
from tensormatch.formats.folders.shards import numbered_names
from tensormatch.formats.gguf.bounds import SCHEMES
from tensormatch.formats.io.source import File
from tensormatch.formats.io.views import Stored, Unreadable, checked_shape, refuse_overlap

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_STRING, _ARRAY = 8, 9


def read_gguf(file: File) -> Contents:
    """The whole model, whichever of its parts ``file`` is."""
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
        known = name == os.path.basename(file.path) and not number
        part = given if known else _read_part(sibling, contents.metadata)
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (
            str(number),
            count,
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
    gguf = library(file, "gguf", "gguf")
    contents = Contents("gguf", file.label)
    with file.parsing("the header"):
        reader = _reader_type(gguf.GGUFReader)(file)
        for name, field in reader.fields.items():
            if not name.startswith("GGUF.") and field.types[0] != _ARRAY:
                value = field.parts[-1]
                text = (
                    value.tobytes().decode(errors="replace")
                    if field.types[0] == _STRING
                    else value[0]
                )
                contents.metadata[name] = str(text)
    weighted = "quantize.imatrix.file" in (inherited or contents.metadata)
    order = ">" if reader.endianess == gguf.GGUFEndian.BIG else "<"
    ranges = []
    for field in reader.described:
        key, (*_, sizes, code, offset) = field.name, field.parts
        shape = checked_shape(file, key, sizes.tolist()[::-1])
        if code[0] not in gguf.GGML_QUANT_SIZES:
            raise file.error(f"{key!r} has the unknown type {code[0]}; a later gguf may know it")
        kind = gguf.GGMLQuantizationType(code[0])
        length, width = gguf.GGML_QUANT_SIZES[kind]
        if (shape or (1,))[-1] % length:
            raise file.error(f"the rows of {key!r} are not whole blocks of {kind.name}")
        start = int(reader.data_offset) + int(offset[0])
        view = _tensor(file, key, start, shape, kind.name, order, weighted)
        ranges.append((start, start + view.size // length * width, key))
        file.require(ranges[-1][1], repr(key))
        contents.add(key, view)
    refuse_overlap(file, ranges)
    return contents


def _tensor(
    file: File, key: str, start: int, shape: tuple[int, ...], kind: str, order: str, weighted: bool
) -> View:
    from tensormatch.formats.gguf.quants import quantized

    if kind in _PLAIN:
        return Stored(file, start, DTYPES[_PLAIN[kind]], shape, None, order)
    if kind in SCHEMES and order == "<":
        return quantized(file, start, shape, kind, weighted)
    cause = f"is in {'big-endian ' * (order == '>')}{kind}, which the gguf package cannot decode"
    return Unreadable(file, key, DTYPES["float32"], shape, cause).replace(
        quantization=Quantization(kind)
    )


@cache
def _reader_type(base: Any) -> Any:
    class Reader(base):  # type: ignore[misc]
        """The package's reader, with its bounds checked, that only describes the tensors.

        It also steps over arrays: as it stands, it takes seconds and hundreds of megabytes to
        make NumPy objects of every token in a vocabulary.
        """

        def __init__(self, file: File) -> None:
            self.file = file
            self.stream = file.stream()
            super().__init__(file.path)
            del self.data

        def _check(self, stop: int) -> None:
            self.file.require(stop, "the header")
            require_small(self.file, stop, "the header")

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            dtype = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            length = dtype.itemsize * int(count)
            self._check(int(offset) + length)
            self.stream.seek(offset)
            return np.frombuffer(self.stream.read(length), dtype)

        def _build_tensor_info(self, offset: int, count: int) -> Any:
            if count > limits.ENTRIES:
                raise self.file.error(
                    f"it lists {count:,} tensors; the limit is {limits.ENTRIES:,}"
                )
            return super()._build_tensor_info(offset, count)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            self.described = fields

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            if kind != _ARRAY:
                return super()._get_field_parts(offset, kind)
            return self._array_end(offset, 1) - offset, [], [], [_ARRAY]

        def _array_end(self, at: int, depth: int) -> int:
            require_shallow(self.file, depth)
            kind, count = int(self._get(at, np.uint32)[0]), int(self._get(at + 4, np.uint64)[0])
            at += 12
            if kind not in (_STRING, _ARRAY):
                return at + count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
            self._check(at + 8 * count)
            for _ in range(count):
                if kind == _ARRAY:
                    at = self._array_end(at, depth + 1)
                else:
                    self.stream.seek(at)
                    at += 8 + int.from_bytes(
                        self.stream.read(8), "big" if self.endianess else "little"
                    )
                    self._check(at)
            return at

    return Reader
