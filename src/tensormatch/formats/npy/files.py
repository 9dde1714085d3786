"""Reads and writes npy and npz files.

NumPy's own readers would load an npz member whole, and refuse the headers of some narrow types.
"""

import ast
import json
import re
import zipfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, parse_json
from tensormatch.formats.io.replacing import replacing
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import checked_shape, row_major_blocks
from tensormatch.formats.location import Location
from tensormatch.formats.npy.storage import add_array
from tensormatch.formats.pytorch.reader import add_pickled
from tensormatch.formats.unparsed import add_unparsed

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 1 << 20
"""Lower than other formats' limit, since Python's own parser reads this one."""
_USUAL_HEADER = 128
_QUOTED_OR_LONG = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\d)L""")
"""A string, which stays as it is, or the suffix that Python 2 gave to long integers."""


def read_npy(location: Location) -> Contents:
    return _read_array(location.file, location.hints.lost_dtype)


def _read_array(source: Source, dtype: DType | None) -> Contents:
    """Read an array in the npy format. ``dtype`` is used only if it is stored as opaque bytes."""
    source.require(12, "the header")
    lead = source.head(_USUAL_HEADER)
    if not lead.startswith(MAGIC) or lead[6] not in (1, 2, 3):
        raise source.error("not an npy file of a known version")
    start = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:start], "little")
    if length > _HEADER_BYTES:
        raise source.error(f"the header takes {length:,} bytes; the limit is {_HEADER_BYTES:,}")
    stop = start + length
    text = (lead if stop <= len(lead) else source.fetch(0, stop, "the header"))[start:stop]
    with source.parsing("the header"):
        declared, fortran, sizes = _header(text.decode("utf-8" if lead[6] == 3 else "latin-1"))
    contents = Contents("npy", source.label)
    if isinstance(declared, np.dtype) and declared.hasobject:
        add_pickled(contents, source, stop)
        return contents
    shape = checked_shape(source, "the array", sizes)
    end = add_array(contents, "", source, stop, declared, shape, fortran, dtype)
    if end < source.size:
        raise source.error(f"{source.size - end:,} bytes follow the array; was more appended?")
    return contents


@lru_cache(maxsize=256)  # Parsing is the main cost of a small array, and headers repeat.
def _header(text: str) -> tuple[np.dtype | DType, bool, Any]:
    fields = ast.literal_eval(_QUOTED_OR_LONG.sub(r"\1", text))
    descr, fortran = fields["descr"], fields["fortran_order"]
    if not isinstance(fortran, bool):
        raise ValueError("fortran_order is neither True nor False")
    if descr in ("<f1", "|f1"):  # Only ml_dtypes' float8_e5m2 calls itself this.
        return DTYPES["float8_e5m2"], fortran, fields["shape"]
    return np.lib.format.descr_to_dtype(descr), fortran, fields["shape"]


def read_npz(location: Location) -> Contents:
    archive, dtype = location.archive, location.hints.lost_dtype
    contents = Contents("npz", archive.source.label)
    has_manifest = archive.comment.startswith(f'{{"{manifest.MARK}"'.encode())
    if has_manifest:
        contents.metadata = manifest.read_manifest(archive.source, archive.comment)["metadata"]
    has_arrays = not archive.members
    for name, info in archive.members.items():
        member = archive.open(name)
        if not name.endswith(".npy") and member.head(len(MAGIC)) != MAGIC:
            add_unparsed(contents, name, member, key=name)
            continue
        has_arrays = True
        note = (
            parse_json(member, info.comment, "the manifest")
            if has_manifest and info.comment
            else {}
        )
        contents.merge(read_noted(member, note, dtype), name.removesuffix(".npy"))
    if not has_arrays:
        raise location.error("this zip archive is not an npz, PyTorch or Keras file")
    return contents


def read_noted(source: Source, note: manifest.Note, dtype: DType | None) -> Contents:
    """Read an array that `write_array` wrote, with the dtype and names in its ``note``."""
    contents = _read_array(source, manifest.noted_dtype(source, note) or dtype)
    for view in contents.views.values():
        manifest.with_noted_names(source, view, note)
    return contents


def write_npy(target: Path, views: Mapping[str, View], metadata: Mapping[str, str]) -> None:
    """Write a lone npy file, which has no place for names or metadata."""
    if list(views) != [""]:
        raise Error("an npy file holds one array and no keys; save as .safetensors or .npz")
    if not views[""].dtype.native:
        raise Error(f"an npy file would lose the dtype {views[''].dtype}; save as .safetensors")
    with replacing(target) as out:
        write_array(out, views[""])


def write_array(out: IO[bytes], view: View) -> manifest.Note:
    """Write an array in the npy format, and return a note with what that format cannot hold.

    A dtype that NumPy lacks is written as opaque bytes.
    """
    carrier = view.dtype.carrier.newbyteorder("<")
    descr = carrier.str if view.dtype.native else f"|V{carrier.itemsize}"
    header = {"descr": descr, "fortran_order": False, "shape": tuple(map(int, view.shape))}
    np.lib.format.write_array_header_1_0(out, header)
    for block in row_major_blocks(view):
        out.write(block.data)
    return manifest.note_on(view, with_dtype=not view.dtype.native)


def write_npz(target: Path, views: Mapping[str, View], metadata: Mapping[str, str]) -> None:
    """Write an npz file. Notes go in zip comments, so that `numpy.load` sees only the arrays."""
    comment = manifest.write_manifest(metadata=metadata).encode()
    if len(comment) >= 1 << 16:
        raise Error("an npz file holds at most 64 KiB of metadata; save as .safetensors")
    with replacing(target) as out, zipfile.ZipFile(out, "w") as archive:
        archive.comment = comment
        for key, view in views.items():
            info = zipfile.ZipInfo(f"{key}.npy")
            if info.filename != f"{key}.npy" or key.startswith("__MACOSX/"):
                raise Error(f"an npz file cannot hold the key {key!r}; save as .safetensors")
            with archive.open(info, "w", force_zip64=True) as member:
                note = write_array(member, view)
            info.comment = json.dumps(note).encode() if note else b""
