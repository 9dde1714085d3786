"""Raw dumps: files of bare values, whose dtype, shape and layout come from hints."""

import math
import operator
import os
import re

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.core.layouts.layout import Layout, known_layouts
from tensormatch.core.names import Names
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import File
from tensormatch.formats.io.views import checked_shape, dense
from tensormatch.formats.location import Hints, Location

_TRTEXEC = re.compile(r"(?P<name>.+)\.(?:in|out)put\.(?P<sizes>(?:\d+\.)*)\.?(?P<dtype>\w+)\.raw")
_TRTEXEC_DTYPES = {"fp4": "float4_e2m1fn", "e8m0": "float8_e8m0fnu"}
_USUAL_DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "int8", "uint8"),
    *("int16", "int32", "int64", "int4", "float4_e2m1fn", "complex128"),
)


def trtexec_name(path: str) -> str | None:
    """The tensor's name, if ``trtexec`` wrote this file."""
    parts = _TRTEXEC.fullmatch(os.path.basename(path))
    return parts["name"] if parts else None


def hints_in_name(path: str) -> Hints | None:
    """What ``trtexec`` puts in a file's name, as in ``logits.output.1.1000.fp16.raw``."""
    parts = _TRTEXEC.fullmatch(os.path.basename(path))
    if parts is None:
        return None
    shape = tuple(map(int, parts["sizes"].split(".")[:-1]))
    try:
        return Hints(dtype_of(_TRTEXEC_DTYPES.get(parts["dtype"], parts["dtype"])), shape)
    except Error:
        return Hints(None, shape)


def read(location: Location) -> Contents:
    """Read a dump that is a whole side. It takes its counterpart's key, so that the two pair."""
    file, hints = location.file, location.hints
    key = next(iter(hints.other_views)) if len(hints.other_views) == 1 else trtexec_name(file.path)
    if key is None or key not in hints.other_views:
        return read_dump(file, hints, None)
    contents = read_dump(file, hints, hints.other_views[key])
    contents.views = {key: contents.views[""]}
    return contents


def read_dump(file: File, hints: Hints, counterpart: View | None) -> Contents:
    """Read a dump. ``counterpart`` is the tensor that it will be compared with, if known."""
    hints = hints.filled(hints_in_name(file.path)).filled(counterpart).filled(hints.other)
    dtype, shape, layout = hints.dtype, hints.shape, hints.layout
    if dtype is None:
        wanted = "dtype" if shape is not None else "dtype and shape"
        cause = f"not in any known format; if it is a raw dump, give its {wanted}"
        raise file.error(cause if file.size else "the file is empty")
    if dtype.kind == "other":
        raise file.error(f"a raw dump cannot hold {dtype} values")
    names = counterpart.names if counterpart and counterpart.shape == shape else None
    if shape is None and layout is not None:
        raise file.error(f"a dump in {layout} needs its logical shape")
    if not file.size and (shape is None or 0 not in shape):
        raise file.error("the file is empty")
    shape = _resolved(file, (-1,) if shape is None else shape, file.size * 8 // dtype.bits, layout)
    count = _stored_count(file, dtype, shape, layout, names)
    if dtype.nbytes(count) != file.size:
        raise file.error(_misfit(file, dtype, shape, layout, names))
    contents = Contents("raw", file.label)
    if layout is None:
        contents.add("", dense(file, 0, dtype, shape))
    else:
        contents.add("", BlockedView(dense(file, 0, dtype, (count,)), shape, layout, names))
    return contents


def apply_hints(file: File, contents: Contents, hints: Hints) -> Contents:
    """Reinterpret a file's only tensor by the hints, for a dump that was saved as an npy file."""
    if list(contents.views) != [""]:
        if hints.shape is not None or hints.layout is not None:
            raise file.error(f"this is a {contents.format} file; shape and layout are for dumps")
        return contents
    view, dtype, shape, layout = contents.views[""], hints.dtype, hints.shape, hints.layout
    if dtype is not None and dtype != view.dtype:
        holds_bits = view.dtype.kind in ("int", "uint") and not dtype.native
        if holds_bits and view.dtype.bits == dtype.bits >= 8:
            view = view.map(operator.methodcaller("view", dtype.carrier), dtype)
        elif hints.other is None:  # In a pair, it may have been meant for the other side alone.
            raise file.error(f"this {contents.format} file holds {view.dtype}, not {dtype}")
    if layout is not None:
        counterpart = (
            next(iter(hints.other_views.values())) if len(hints.other_views) == 1 else None
        )
        if (shape := hints.filled(counterpart).filled(hints.other).shape) is None:
            raise file.error(f"a dump in {layout} needs its logical shape")
    if shape is not None:
        shape = _resolved(file, shape, view.size, layout)
        if (count := _stored_count(file, view.dtype, shape, layout, None)) != view.size:
            wanted = _describe(view.dtype, shape, layout)
            raise file.error(f"{wanted} takes {count:,} values, but there are {view.size:,}")
        if layout is not None:
            view = BlockedView(view.reshape((count,)), shape, layout, None)
        elif shape != view.shape:
            view = view.reshape(shape)
    contents.views[""] = view
    return contents


def _resolved(file: File, shape: Shape, count: int, layout: Layout | None) -> Shape:
    """``shape``, with one size of -1 worked out from the ``count`` of values."""
    if shape.count(-1) == 1 and layout is None and (known := -math.prod(shape)) > 0:
        if count % known:
            raise file.error(f"its {count:,} values do not divide into the shape {list(shape)}")
        shape = tuple(count // known if size == -1 else size for size in shape)
    return checked_shape(file, "the dump", shape)


def _stored_count(
    file: File, dtype: DType, shape: Shape, layout: Layout | None, names: Names | None
) -> int:
    try:
        return math.prod(shape) if layout is None else layout.tiling(shape, dtype, names).size
    except Error as error:
        raise file.error(str(error)) from error


def _describe(dtype: DType, shape: Shape, layout: Layout | None) -> str:
    return f"{dtype}{list(shape)}" + (f" in {layout}" if layout else "")


def _misfit(
    file: File, dtype: DType, shape: Shape, layout: Layout | None, names: Names | None
) -> str:
    """The message for a file of the wrong size, with the dtypes and layouts that would fit."""

    def size(dtype: DType, layout: Layout | None) -> int:
        return dtype.nbytes(_stored_count(file, dtype, shape, layout, names))

    dtypes = [name for name in _USUAL_DTYPES if size(DTYPES[name], layout) == file.size]
    layouts = [
        str(each) for each in known_layouts(shape, dtype, names) if size(dtype, each) == file.size
    ]
    fits = [
        f"{what} {' or '.join(found)}"
        for what, found in (("dtype", dtypes), ("layout", layouts))
        if found
    ]
    advice = f"it would fit {', or '.join(fits)}" if fits else "no other dtype or known layout fits"
    expected = f"{_describe(dtype, shape, layout)} takes {size(dtype, layout)} bytes"
    return f"{expected}, but the file has {file.size}; {advice}"
