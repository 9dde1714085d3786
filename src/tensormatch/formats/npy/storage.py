"""Views of arrays stored as NumPy lays them out, which npy files, pickles and HDF5 all use."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.paths import joined
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import Field, Stored, checked_shape


def add_array(
    contents: Contents,
    key: str,
    source: Source,
    offset: int,
    declared: np.dtype | DType,
    shape: Shape,
    fortran: bool = False,
    given: DType | None = None,
) -> int:
    """Add the array at ``offset``, with a key for each field of a record, and return its end."""
    if isinstance(declared, DType):
        given = declared
        declared = np.dtype(f"V{given.carrier.itemsize}")
    end = offset + declared.itemsize * math.prod(shape)
    if end > source.size:
        source.require(end, f"an array of shape {shape}")
    strides = row_major_strides(shape[::-1])[::-1] if fortran else None
    if declared.fields is None and declared.subdtype is None:
        dtype = element_type(source, declared, given)
        contents.add(key, Stored(source, offset, dtype, shape, strides, declared.byteorder))
        return end
    steps = tuple(stride * declared.itemsize for stride in strides or row_major_strides(shape))
    for path, at, part, sizes, gaps in _fields(source, key, offset, declared, shape, steps):
        dtype = element_type(source, part, given)
        contents.add(path, Field(Stored(source, at, dtype, sizes, None, part.byteorder), gaps))
    return end


def _fields(
    source: Source, key: str, at: int, declared: np.dtype, shape: Shape, steps: tuple[int, ...]
) -> Iterator[tuple[str, int, np.dtype, Shape, tuple[int, ...]]]:
    """The key, offset, dtype, shape and strides in bytes of each innermost field of a record."""
    if declared.subdtype:
        steps += tuple(step * declared.base.itemsize for step in row_major_strides(declared.shape))
        shape = checked_shape(source, key, shape + declared.shape)
        yield from _fields(source, key, at, declared.base, shape, steps)
    elif declared.fields is None:
        yield key, at, declared, shape, steps
    else:
        for name in declared.names or ():
            field, shift = declared.fields[name][:2]
            yield from _fields(source, joined(key, name), at + shift, field, shape, steps)


def element_type(source: Source, declared: np.dtype, given: DType | None) -> DType:
    """The dtype that the file declares, or the ``given`` one if it declares opaque bytes."""
    if not declared.itemsize:
        raise source.error("its dtype has no size")
    if declared.kind != "V":
        return dtype_of(declared)
    if given is None or given.carrier.itemsize != declared.itemsize:
        likely = {1: "float8_e4m3fn", 2: "bfloat16"}.get(declared.itemsize, "...")
        raise source.error(
            f"the file has lost its dtype, and says only that each value takes {declared.itemsize} "
            f"bytes{f', which {given} does not' if given else ''}; give it, as in dtype={likely!r} "
            f"or --dtype {likely}"
        )
    return given
