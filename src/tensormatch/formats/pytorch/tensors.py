"""Views of the tensors that a PyTorch pickle describes, following ``torch._utils._rebuild_*``."""

from functools import partial
from typing import Any

import numpy as np

from tensormatch.backends.sparse import SparseView, format_name
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.packing import Unpacked
from tensormatch.core.quantized import affine
from tensormatch.core.view import View
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import Stored, Unreadable, checked_shape
from tensormatch.formats.pytorch.unpickler import Call, name_of

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Bool": "bool",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    **dict.fromkeys(("Untyped", "_Untyped", "QUInt4x2", "QUInt2x4"), "uint8"),
}
_ENCODINGS = {"QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32"}
_BYTES = DTYPES["uint8"]


class Storage:
    """The flat values behind one or more tensors. The reader sets `source` once it knows it."""

    source: Source
    byteorder = "<"

    def __init__(self, kind: Any, count: Any) -> None:
        self.kind = (name_of(kind) or "").rpartition(".")[2].removesuffix("Storage")
        if self.kind not in _STORAGES or type(count) is not int or count < 0:
            raise ValueError(f"a storage of the unknown kind {self.kind!r}")
        self.dtype = DTYPES[_STORAGES[self.kind]]
        self.nbytes = self.dtype.nbytes(count)
        self.count = count

    def view(self) -> View:
        return Stored(self.source, 0, self.dtype, (self.count,), None, self.byteorder)


def tensor_view(source: Source, key: str, call: Call) -> View | None:
    """A view of the tensor that ``call`` would build, or ``None`` if it builds no known kind."""
    maker, args = call.maker.removeprefix("torch._utils."), call.args
    while maker.startswith(("_rebuild_parameter", "torch._tensor._rebuild_from_type")):
        if maker.startswith("torch"):
            maker, args = name_of(args[0]) or "", args[2]
        elif isinstance(args[0], Call):
            maker, args = args[0].maker, args[0].args
        else:
            return None
        maker = maker.removeprefix("torch._utils.")
    if maker in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        return _with_flags(_strided(source, key, args, args[0].dtype), *args[6:7])
    if maker == "_rebuild_tensor_v3":
        return _with_flags(_of_dtype(source, key, args), *args[7:8])
    if maker == "_rebuild_qtensor":
        return _quantized(source, key, args)
    if maker == "_rebuild_sparse_tensor":
        return _sparse(source, key, args[0].args[0].removeprefix("torch."), args[1])
    if maker == "_rebuild_meta_tensor_no_storage":
        shape = checked_shape(source, key, args[1])
        cause = "was saved from the meta device, so it has no values"
        return Unreadable(source, key, DTYPES.get(_dtype_name(args[0]), _BYTES), shape, cause)
    return None


def _dtype_name(dtype: Any) -> str:
    return (name_of(dtype) or "").removeprefix("torch.")


def _strided(source: Source, key: str, args: Any, dtype: DType) -> View:
    storage, offset, sizes, strides = args[:4]
    shape = checked_shape(source, key, sizes)
    if len(strides) != len(shape) or not all(type(n) is int and n >= 0 for n in (offset, *strides)):
        raise source.error(f"the offset or strides of {key!r} are out of range")
    offset, filled = offset * dtype.carrier.itemsize, 0 not in shape
    # A stride that is never stepped along can be anything, even too large for NumPy.
    strides = tuple(
        step if filled and size > 1 else min(step, 1 << 40)
        for step, size in zip(strides, shape, strict=True)
    )
    view = Stored(storage.source, offset * filled, dtype, shape, strides, storage.byteorder)
    if view.end > storage.source.size:
        raise source.error(f"the offset or strides of {key!r} reach beyond its storage")
    return view


def _of_dtype(source: Source, key: str, args: Any) -> View:
    name = _dtype_name(args[6])
    if name == "float4_e2m1fn_x2":
        return Unpacked(_strided(source, key, args, _BYTES), DTYPES["float4_e2m1fn"])
    if name in DTYPES:
        return _strided(source, key, args, DTYPES[name])
    cause = f"has the dtype {name!r}, which cannot be read"
    return Unreadable(source, key, _BYTES, checked_shape(source, key, args[2]), cause)


def _with_flags(view: View, flags: Any = None) -> View:
    """PyTorch conjugates and negates lazily, and saves that as flags."""
    conjugate, negate = (bool(flags and flags.get(name)) for name in ("conj", "neg"))
    if not (conjugate or negate):
        return view
    return view.map(partial(_flip_signs, view.dtype, conjugate, negate), view.dtype)


def _flip_signs(dtype: DType, conjugate: bool, negate: bool, block: np.ndarray) -> np.ndarray:
    if dtype.native:
        block = np.conjugate(block) if conjugate else block
        return np.negative(block) if negate else block
    signs = negate << dtype.part.bits - 1
    if dtype.kind == "complex":
        signs |= (negate != conjugate) << dtype.bits - 1
    return block ^ dtype.carrier.type(signs)


def _quantized(source: Source, key: str, args: Any) -> View:
    encoding = _ENCODINGS.get(args[0].kind)
    if encoding is None:
        shape = checked_shape(source, key, args[2])
        return Unreadable(
            source, key, DTYPES["float32"], shape, "is packed in a way that cannot be read"
        )
    codes = _strided(source, key, args, args[0].dtype)
    _, *given = args[4]
    scale, zero = (
        _part(source, key, term) if isinstance(term, Call) else affine.constant(term)
        for term in given[:2]
    )
    view = affine.along_axis(encoding, codes, scale, zero, *given[2:])
    if view is None:
        raise source.error(f"the scales of {key!r} do not fit it")
    return view


def _part(source: Source, key: str, call: Call) -> View:
    view = tensor_view(source, key, call)
    if view is None:
        raise source.error(f"a part of {key!r} is not a tensor")
    return view


def _sparse(source: Source, key: str, layout: str, parts: Any) -> View:
    """A sparse tensor. Unlike dense ones, it is read into memory right away."""
    *indices, values = (
        _part(source, key, part) for part in parts[: 2 if layout == "sparse_coo" else 3]
    )
    sizes = parts[len(indices) + 1]
    shape = checked_shape(source, key, sizes.args[0] if isinstance(sizes, Call) else sizes)
    if any(
        isinstance(part, Stored) and part.size > part.source.size for part in (*indices, values)
    ):
        raise source.error(f"a part of {key!r} is larger than its storage")
    if layout == "sparse_coo":
        points = tuple(indices[0].read())
    elif layout in ("sparse_csr", "sparse_csc") and len(indices[0].shape) == 1:
        starts, inner = (each.read() for each in indices)
        outer = np.searchsorted(starts, np.arange(len(inner)), "right") - 1
        points = (outer, inner) if layout == "sparse_csr" else (inner, outer)
    else:
        return Unreadable(
            source, key, values.dtype, shape, f"is in a {layout!r} form that cannot be read"
        )
    if values.shape != (len(points[0]), *shape[len(points) :]):
        raise source.error(f"the values of {key!r} do not fit its indices")
    flat, slots = np.unique(np.ravel_multi_index(points, shape[: len(points)]), return_inverse=True)
    stored = values.read()
    if len(flat) < len(slots):  # Repeated entries add up.
        total = np.zeros((len(flat), *stored.shape[1:]), values.dtype.to_numpy())
        with np.errstate(all="ignore"):
            np.add.at(total, slots, stored.view(total.dtype))
        points, stored = np.unravel_index(flat, shape[: len(points)]), total.view(stored.dtype)
    return SparseView(points, stored, values.dtype, shape, format_name(layout))
