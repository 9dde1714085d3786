"""npy and npz. NumPy's own readers load an npz member whole, and refuse some types' headers."""

import ast
import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import IO, Any

import numpy as np

from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.formats import manifest
from tensormatch.formats.contents import Contents, parse_json
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import Field, Stored, checked_shape, row_major_blocks
from tensormatch.formats.io.zips import Archive

MAGIC = b"\x93NUMPY"
_HEADER_BYTES = 1 << 20
"""Lower than other formats' limit, since Python's own parser reads this one."""
_USUAL_HEADER = 128


def read_npy(source: Source, dtype: DType | None = None) -> Contents:
    """``dtype`` is used only if the file has lost its own."""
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
        spelt, fortran, sizes = _header(text.decode("utf-8" if lead[6] == 3 else "latin-1"))
    contents = Contents("npy", source.label)
    if isinstance(spelt, np.dtype) and spelt.hasobject:
        from tensormatch.formats.pytorch.reader import add_pickled

        add_pickled(contents, source, stop)
        return contents
    shape = checked_shape(source, "the array", sizes)
    end = add_array(contents, "", source, stop, spelt, shape, fortran, dtype)
    if end < source.size:
        raise source.error(f"{source.size - end:,} bytes follow the array; was more appended?")
    return contents


@lru_cache(maxsize=256)  # Parsing is the main cost of a small array, and headers repeat.
def _header(text: str) -> tuple[np.dtype | DType, bool, Any]:
    fields = ast.literal_eval(text.replace("L,", ",").replace("L)", ")"))  # Python 2's integers.
    descr, fortran = fields["descr"], fields["fortran_order"]
    if not isinstance(fortran, bool):
        raise ValueError("fortran_order is neither True nor False")
    if descr in ("<f1", "|f1"):  # Only ml_dtypes' float8_e5m2 calls itself this.
        return DTYPES["float8_e5m2"], fortran, fields["shape"]
    return np.lib.format.descr_to_dtype(descr), fortran, fields["shape"]


def add_array(
    contents: Contents,
    key: str,
    source: Source,
    offset: int,
    spelt: np.dtype | DType,
    shape: Shape,
    fortran: bool = False,
    given: DType | None = None,
) -> int:
    """Add an array in NumPy's storage, with a key for each field, and return where it ends."""
    if isinstance(spelt, DType):
        given = spelt
        spelt = np.dtype(f"V{given.carrier.itemsize}")
    end = offset + spelt.itemsize * math.prod(shape)
    if end > source.size:
        source.require(end, f"an array of shape {shape}")
    strides = row_major_strides(shape[::-1])[::-1] if fortran else None
    if spelt.fields is None and spelt.subdtype is None:
        dtype = element_type(source, spelt, given)
        contents.add(key, Stored(source, offset, dtype, shape, strides, spelt.byteorder))
        return end
    steps = tuple(stride * spelt.itemsize for stride in strides or row_major_strides(shape))
    for path, at, part, sizes, gaps in _fields(source, key, offset, spelt, shape, steps):
        dtype = element_type(source, part, given)
        contents.add(path, Field(Stored(source, at, dtype, sizes, None, part.byteorder), gaps))
    return end


def _fields(
    source: Source, key: str, at: int, spelt: np.dtype, shape: Shape, steps: tuple[int, ...]
) -> Iterator[tuple[str, int, np.dtype, Shape, tuple[int, ...]]]:
    """These arguments again for each plain field of records. ``steps`` are strides in bytes."""
    if spelt.subdtype:
        steps += tuple(step * spelt.base.itemsize for step in row_major_strides(spelt.shape))
        shape = checked_shape(source, key, shape + spelt.shape)
        yield from _fields(source, key, at, spelt.base, shape, steps)
    elif spelt.fields is None:
        yield key, at, spelt, shape, steps
    else:
        for name in spelt.names or ():
            field, shift = spelt.fields[name][:2]
            yield from _fields(source, joined(key, name), at + shift, field, shape, steps)


def element_type(source: Source, spelt: np.dtype, given: DType | None) -> DType:
    if not spelt.itemsize:
        raise source.error("its dtype has no size")
    if spelt.kind != "V":
        return dtype_of(spelt)
    if given is None or given.carrier.itemsize != spelt.itemsize:
        likely = {1: "float8_e4m3fn", 2: "bfloat16"}.get(spelt.itemsize, "...")
        raise source.error(
            f"the file has lost its dtype, and says only that each value takes {spelt.itemsize} "
            f"bytes{f', which {given} does not' if given else ''}; give it, as in dtype={likely!r} "
            f"or --dtype {likely}"
        )
    return given


def read_npz(archive: Archive, dtype: DType | None = None) -> Contents:
    contents = Contents("npz", archive.source.label)
    ours = archive.comment.startswith(f'{{"{manifest.MARK}"'.encode())
    if ours:
        contents.metadata = manifest.read_manifest(archive.source, archive.comment)["metadata"]
    for name, info in archive.members.items():
        member = archive.open(name)
        if not name.endswith(".npy") and member.head(len(MAGIC)) != MAGIC:
            contents.skipped[name] = "file"
            continue
        note = parse_json(member, info.comment, "the manifest") if ours and info.comment else {}
        contents.merge(read_noted(member, note, dtype), name.removesuffix(".npy"))
    return contents


def read_noted(source: Source, note: manifest.Note, dtype: DType | None) -> Contents:
    contents = read_npy(source, manifest.noted_dtype(source, note) or dtype)
    for view in contents.views.values():
        manifest.with_noted_names(source, view, note)
    return contents


def write_npy(out: IO[bytes], view: View) -> manifest.Note:
    """Returns what the file could not hold. A type that NumPy lacks is written as opaque bytes."""
    carrier = view.dtype.carrier.newbyteorder("<")
    descr = carrier.str if view.dtype.native else f"|V{carrier.itemsize}"
    header = {"descr": descr, "fortran_order": False, "shape": tuple(map(int, view.shape))}
    np.lib.format.write_array_header_1_0(out, header)
    for block in row_major_blocks(view):
        out.write(block.data)
    return manifest.note_on(view, with_dtype=not view.dtype.native)


def write_npz(out: IO[bytes], views: Mapping[str, View], metadata: Mapping[str, str]) -> None:
    """Notes go in the archive's comments, so that `numpy.load` finds the arrays and no more."""
    comment = manifest.write_manifest(metadata=metadata).encode()
    if len(comment) >= 1 << 16:
        raise Error("an npz file holds at most 64 KiB of metadata; save as .safetensors")
    with zipfile.ZipFile(out, "w") as archive:
        archive.comment = comment
        for key, view in views.items():
            info = zipfile.ZipInfo(f"{key}.npy")
            if info.filename != f"{key}.npy" or key.startswith("__MACOSX/"):
                raise Error(f"an npz file cannot hold the key {key!r}; save as .safetensors")
            with archive.open(info, "w", force_zip64=True) as member:
                note = write_npy(member, view)
            info.comment = json.dumps(note).encode() if note else b""
