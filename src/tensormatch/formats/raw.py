"""Raw dumps: bytes that say nothing about themselves, and the hints that describe them."""

import math
import operator
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.names import Names
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import File
from tensormatch.formats.io.views import checked_shape, dense

if TYPE_CHECKING:
    from tensormatch.core.layouts.layout import Layout

_TRTEXEC = re.compile(r"(?P<name>.+)\.(?:in|out)put\.(?P<sizes>(?:\d+\.)*)\.?(?P<dtype>\w+)\.raw")
_TRTEXEC_DTYPES = {"fp4": "float4_e2m1fn", "e8m0": "float8_e8m0fnu"}
_USUAL_DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "int8", "uint8"),
    *("int16", "int32", "int64", "int4", "float4_e2m1fn", "complex128"),
)


class Hints(NamedTuple):
    """What is known about a file from outside it."""

    dtype: DType | None = None
    shape: Shape | None = None
    layout: "Layout | None" = None
    other: "Hints | None" = None
    """The hints for the other side of a comparison."""
    others: Mapping[str, View] = {}
    """That side's tensors."""

    @classmethod
    def of(cls, dtype: Any = None, shape: Any = None, layout: Any = None) -> "Hints":
        if layout is not None:
            from tensormatch.core.layouts.layout import Layout

            layout = Layout(layout)
        if str(dtype).startswith(">"):
            raise Error(f"a raw dump is read as little-endian, so its dtype cannot be {dtype}")
        return cls(None if dtype is None else dtype_of(dtype), _parse_shape(shape), layout)

    @property
    def lost_dtype(self) -> DType | None:
        """The type of an array that lost its own. It is never guessed from the other's values."""
        return self.filled(self.other).dtype

    def filled(self, fallback: "Hints | View | None") -> "Hints":
        """With gaps filled. A layout is never borrowed: two sides usually differ in just that."""
        if fallback is None:
            return self
        shape = fallback.shape if self.shape is None else self.shape
        return self._replace(dtype=self.dtype or fallback.dtype, shape=shape)

    def below(self, folder: str) -> "Hints":
        prefix = f"{folder}."
        inside = {k.removeprefix(prefix): v for k, v in self.others.items() if k.startswith(prefix)}
        return self._replace(others=inside)


def _parse_shape(shape: Any) -> Shape | None:
    if shape is None:
        return None
    try:
        if isinstance(shape, str):
            return tuple(map(int, re.sub(r"[,x×]", " ", shape.strip(" ()[]")).split()))  # noqa: RUF001
        return tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))
    except (TypeError, ValueError):
        raise Error(f"a shape is a sequence of whole numbers, not {shape!r}") from None


def trtexec_name(path: str) -> str | None:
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


def read_lone_dump(file: File, hints: Hints) -> Contents:
    """A dump that is a whole side takes the key of its counterpart, so that the two pair."""
    key = next(iter(hints.others)) if len(hints.others) == 1 else trtexec_name(file.path)
    if key is None or key not in hints.others:
        return read_dump(file, hints, None)
    contents = read_dump(file, hints, hints.others[key])
    contents.views = {key: contents.views[""]}
    return contents


def read_dump(file: File, hints: Hints, counterpart: View | None) -> Contents:
    dtype, shape, layout, *_ = (
        hints.filled(hints_in_name(file.path)).filled(counterpart).filled(hints.other)
    )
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
        contents.add("", _blocked(dense(file, 0, dtype, (count,)), shape, layout, names))
    return contents


def described(file: File, contents: Contents, hints: Hints) -> Contents:
    """Hints applied to a file that describes itself. A dump may have been saved as an npy file."""
    if list(contents.views) != [""]:
        if hints.shape is not None or hints.layout is not None:
            raise file.error(f"this is a {contents.format} file; shape and layout are for dumps")
        return contents
    view, (dtype, shape, layout, *_) = contents.views[""], hints
    if dtype is not None and dtype != view.dtype:
        holds_bits = view.dtype.kind in ("int", "uint") and not dtype.native
        if holds_bits and view.dtype.bits == dtype.bits >= 8:
            view = view.map(operator.methodcaller("view", dtype.carrier), dtype)
        elif hints.other is None:  # In a pair, it may have been meant for the other side alone.
            raise file.error(f"this {contents.format} file holds {view.dtype}, not {dtype}")
    if layout is not None:
        counterpart = next(iter(hints.others.values())) if len(hints.others) == 1 else None
        if (shape := hints.filled(counterpart).filled(hints.other).shape) is None:
            raise file.error(f"a dump in {layout} needs its logical shape")
    if shape is not None:
        shape = _resolved(file, shape, view.size, layout)
        if (count := _stored_count(file, view.dtype, shape, layout, None)) != view.size:
            wanted = _spell(view.dtype, shape, layout)
            raise file.error(f"{wanted} takes {count:,} values, but there are {view.size:,}")
        if layout is not None:
            view = _blocked(view.reshape((count,)), shape, layout, None)
        elif shape != view.shape:
            view = view.reshape(shape)
    contents.views[""] = view
    return contents


def _resolved(file: File, shape: Shape, count: int, layout: "Layout | None") -> Shape:
    """``shape``, with one size of -1 worked out from the ``count`` of values."""
    if shape.count(-1) == 1 and layout is None and (known := -math.prod(shape)) > 0:
        if count % known:
            raise file.error(f"its {count:,} values do not divide into the shape {list(shape)}")
        shape = tuple(count // known if size == -1 else size for size in shape)
    return checked_shape(file, "the dump", shape)


def _stored_count(
    file: File, dtype: DType, shape: Shape, layout: "Layout | None", names: Names | None
) -> int:
    try:
        return math.prod(shape) if layout is None else layout.tiling(shape, dtype, names).size
    except Error as error:
        raise file.error(str(error)) from error


def _blocked(flat: View, shape: Shape, layout: "Layout", names: Names | None) -> View:
    from tensormatch.core.layouts.blocked import BlockedView

    return BlockedView(flat, shape, layout, names)


def _spell(dtype: DType, shape: Shape, layout: "Layout | None") -> str:
    return f"{dtype}{list(shape)}" + (f" in {layout}" if layout else "")


def _misfit(
    file: File, dtype: DType, shape: Shape, layout: "Layout | None", names: Names | None
) -> str:
    from tensormatch.core.layouts.layout import known_layouts

    def size(dtype: DType, layout: "Layout | None") -> int:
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
    expected = f"{_spell(dtype, shape, layout)} takes {size(dtype, layout)} bytes"
    return f"{expected}, but the file has {file.size}; {advice}"
