"""Views of memory that the caller owns: a buffer, or a raw address."""

import ctypes
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, Shape, whole
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.packing import Unpacked
from tensormatch.core.spans import reach
from tensormatch.core.view import ArrayView, View

_ONNX_TYPES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 "
    "uint64 complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 "
    "float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2"
)
_ONNX_CODES = dict(enumerate(_ONNX_TYPES.split()))


class _Unknown(View):
    """A view whose ONNX type code is unknown. It has a shape, but its values cannot be read."""

    def block(self, box: Box) -> Any:
        raise Error(f"values of the dtype {self.dtype} cannot be read")


def parse_shape(shape: Any) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise Error(f"a shape is whole numbers, none of them negative, not {shape!r}")
    return sizes


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The values of storage from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else reach(whole(tuple(shape)), strides)


def view_buffer(buffer: Any, shape: Any, dtype: Any, offset: int) -> Any:
    try:
        memory = memoryview(buffer)
    except (TypeError, ValueError) as error:
        raise Error(f"a {type(buffer).__name__} does not expose a buffer: {error}") from error
    if not memory.c_contiguous:
        raise Error("the buffer has gaps or is not in row-major order; wrap it as Tensor(array)")
    if not 0 <= offset <= memory.nbytes:
        raise Error(f"the offset {offset} lies outside the buffer's {memory.nbytes} bytes")
    own = np.asarray(memory)
    raw = own.reshape(-1).view(np.uint8)[offset:]
    kind = _element_type(own.dtype if dtype is None else dtype)
    if shape is None and dtype is None and not offset:
        shape = own.shape
    if shape is None:
        if not kind.bits or raw.size * 8 % kind.bits:
            raise Error(f"{raw.size} bytes are not a whole number of {kind} values; give a shape")
        shape = raw.size * 8 // kind.bits
    shape = parse_shape(shape)
    count = math.prod(shape)
    if kind.nbytes(count) > raw.size:
        raise Error(
            f"{kind}{list(shape)} needs {kind.nbytes(count)} bytes, but there are {raw.size}"
        )
    raw = raw[: kind.nbytes(count)]
    if not kind.bits:
        return _Unknown(kind, shape)
    if kind.bits >= 8:
        return raw.view(with_byte_order(own.dtype if dtype is None else dtype)).reshape(shape)
    if 8 % kind.bits:
        raise Error(f"{kind} values straddle bytes, so they cannot be viewed in place")
    return Unpacked(ArrayView(raw, DTYPES["uint8"]), kind).crop((slice(0, count),)).reshape(shape)


def view_address(address: Any, shape: Any, dtype: Any, owner: Any) -> Any:
    address = address.value if isinstance(address, ctypes.c_void_p) else address
    size = _element_type(dtype).nbytes(math.prod(parse_shape(shape)))
    if not isinstance(address, int | np.integer) or address < 0 or (address == 0 and size):
        raise Error(f"{address!r} is not the address of any values")
    memory: Any = (ctypes.c_uint8 * size).from_address(int(address)) if size else bytearray()
    if size:
        memory.owner = owner  # The array refers to `memory`, and so keeps the owner alive.
    return view_buffer(memory, shape, dtype, 0)


def with_byte_order(dtype: Any) -> np.dtype:
    """NumPy's type for ``dtype``. Its spellings, such as ``">f4"``, also carry a byte order."""
    ordered = isinstance(dtype, np.dtype) or (isinstance(dtype, str) and dtype[:1] in "<>")
    return np.dtype(dtype) if ordered else _element_type(dtype).to_numpy()


def _element_type(dtype: Any) -> DType:
    """The `DType` for any spelling of one, or for the ONNX type code that a C runtime reports."""
    if isinstance(dtype, int | np.integer):
        known = DTYPES.get(_ONNX_CODES.get(int(dtype), ""))
        return known or DType(f"Unknown({dtype})", "other", 0, carrier=np.dtype("V"))
    found = dtype_of(dtype)
    if found.carrier.hasobject:
        raise Error("Python objects cannot be read from raw memory")
    return found
