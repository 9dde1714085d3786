"""Formats that are recognized only to be named, so that none is called a raw dump or damaged."""

import os
import re
from typing import NamedTuple, NoReturn

from tensormatch.formats.location import Location

_UNPACK = "unpack it first"
_EXPORT = "save its tensors as safetensors or npz"


class _Kind(NamedTuple):
    what: str
    remedy: str
    signature: bytes = b"(?!)"
    name: str = "(?!)"


_KINDS = (
    _Kind("a compressed tar archive", _UNPACK, name=r".*\.(tar\.(gz|bz2|xz|zst)|tgz)"),
    _Kind("compressed with gzip, maybe around a tar archive", _UNPACK, rb"\x1f\x8b\x08[\0-\x1f]"),
    _Kind("compressed with bzip2, maybe around a tar archive", _UNPACK, rb"BZh\d1AY&SY"),
    _Kind("compressed with xz, maybe around a tar archive", _UNPACK, rb"\xfd7zXZ\0"),
    _Kind("compressed with Zstandard, maybe around a tar archive", _UNPACK, rb"\x28\xb5\x2f\xfd"),
    _Kind("a msgpack file of an unknown layout", _EXPORT, name=r".*\.(msgpack|mpk)"),
    _Kind("an ExecuTorch program (.pte)", _EXPORT, rb".{4}ET\d\d", r".*\.pte"),
    _Kind("ExecuTorch's data (.ptd)", _EXPORT, rb".{4}FT01", r".*\.ptd"),
    _Kind("an OpenVINO model", _EXPORT, rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>)?\s*<net\b"),
    _Kind("a TensorFlow Lite model", _EXPORT, rb".{4}TFL3", r".*\.tflite"),
    _Kind("a TensorFlow checkpoint", _EXPORT, name=r".*\.data-\d{5}-of-\d{5}"),
    _Kind("a TensorRT engine", _EXPORT, name=r".*\.(engine|plan|trt)"),
    _Kind("a Core ML model", _EXPORT, name=r".*\.mlmodel"),
    _Kind("a Parquet table", _EXPORT, rb"PAR1\x15"),
    _Kind("a MATLAB file from before version 7.3", "save it with -v7.3", rb"MATLAB 5\.0 MAT"),
)
_OPENVINO_WEIGHTS = _Kind("the weights of an OpenVINO model", _EXPORT)


def is_unreadable(location: Location) -> bool:
    return _kind_of(location) is not None


def refuse(location: Location) -> NoReturn:
    kind = _kind_of(location)
    assert kind is not None
    raise location.error(f"this is {kind.what}, which cannot be read; {kind.remedy}")


def _kind_of(location: Location) -> _Kind | None:
    if location.is_folder:
        return None
    head, name = location.file.head(512), location.name.lower()
    for kind in _KINDS:
        if re.match(kind.signature, head, re.DOTALL) or re.fullmatch(kind.name, name):
            return kind
    stem, suffix = os.path.splitext(location.path)
    if suffix == ".bin" and location.hints.dtype is None and os.path.isfile(f"{stem}.xml"):
        graph = _kind_of(Location(f"{stem}.xml", location.hints))
        return _OPENVINO_WEIGHTS if graph and "OpenVINO" in graph.what else None
    return None
