"""The arrays of NumPy, JAX and Python's `array` module, from the calls that would rebuild them."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Held, Source
from tensormatch.formats.io.views import Unreadable, checked_shape
from tensormatch.formats.npy.storage import add_array
from tensormatch.formats.pytorch.unpickler import Call, bytes_of, name_of

_NUMPY = re.compile(r"numpy\.(?:ma\.core|_?core\.\w+)\.(scalar|_(ma)?reconstruct|_frombuffer)")
_TYPE_CODES = tuple("bBhHiIlLqQfd")
_PLAIN_DTYPE = re.compile(r"[biufcSUOVMm]\d+")


class _Array(NamedTuple):
    """What a pickle says of an array."""

    dtype: Any
    sizes: Any
    data: Any
    """Its bytes or, for an array of objects, a list of them in row-major order."""
    fortran: bool = False
    axes: Any = None
    """The order in which to take the stored axes, if it is neither C's nor Fortran's."""
    mask: Any = None
    own_state: Any = ()
    """What a subclass adds, such as its unit."""


def array_contents(source: Source, key: str, call: Call) -> dict[str, Any] | None:
    """The views, or the nested lists of objects, that an array gives by field; or ``None``.

    An array that is no record has the one field ``""``.
    """
    array = _parsed(call)
    if array is None:
        return None
    shape, declared = checked_shape(source, key, array.sizes), numpy_dtype(array.dtype)
    if isinstance(array.data, list):
        fields = _objects(array.data, shape, getattr(declared, "names", None))
        absent = np.frombuffer(bytes_of(array.mask or b""), bool)
        return fields | {"mask": absent.tolist()} if absent.any() else fields
    if declared is None or (isinstance(declared, np.dtype) and _is_opaque(declared)):
        cause = "has a dtype that cannot be read"
        return {"": Unreadable(source, key, DTYPES["uint8"], shape, cause)}
    views = _views(source, array.data, declared, shape, array.fortran)
    if array.axes is not None:
        if sorted(array.axes) != list(range(len(shape))):
            raise source.error(f"the order of the axes of {key!r} is damaged")
        for field, view in views.items():  # A field can have axes of its own, after the array's.
            views[field] = view.permute([*array.axes, *range(len(shape), len(view.shape))])
    if array.mask is not None:
        flags = np.ma.make_mask_descr(declared if isinstance(declared, np.dtype) else bool)
        for field, mask in _views(source, array.mask, flags, shape, array.fortran).items():
            if mask.read().any():
                views[field].present = mask.map(np.logical_not, DTYPES["bool"])
    return dict(views)


def subclass_state(call: Call) -> Any:
    """What a subclass of NumPy's array has pickled besides its values."""
    array = _parsed(call)
    return array.own_state if array else ()


def scalar_of(call: Call) -> Any:
    """The value of a NumPy scalar that is no object, or else ``None``."""
    array = _parsed(call) if call.maker.endswith(".scalar") else None
    dtype = array and numpy_dtype(array.dtype)
    if array is None or not isinstance(dtype, np.dtype) or _is_opaque(dtype):
        return None
    return np.frombuffer(bytes_of(array.data), dtype)[0]


def _parsed(call: Call) -> _Array | None:
    maker, args, state = call.maker, call.args, call.state
    if maker.startswith("jax") and maker.endswith("._reconstruct_array"):
        maker, args, state = name_of(args[0]) or "", args[1], args[2]
    if maker == "array.array" and args[0] in _TYPE_CODES:
        values = np.array(args[1] if args[1:] else [], args[0])
        return _Array(values.dtype, [len(values)], values.tobytes())
    if maker == "array._array_reconstructor" and args[1] in _TYPE_CODES:
        dtype, data = np.dtype(args[1]), bytes_of(args[3])
        return _Array(dtype, [len(data) // dtype.itemsize], data)
    made = _NUMPY.fullmatch(maker)
    if made is None:
        return None
    if made[1] == "scalar":
        return None if _is_array_call(args[1]) else _Array(args[0], (), args[1])
    if made[1] == "_frombuffer":
        data, dtype, sizes, order, *axes = args
        return _Array(dtype, sizes, data, order == "F", axes[0] if order == "K" else None)
    if made[2]:
        _, sizes, dtype, fortran, data, mask, *_ = state
        return _Array(dtype, sizes, data, bool(fortran), mask=mask)
    if len(state) == 2:  # A subclass either pairs its own state with NumPy's, or appends it.
        state = (*state[0], state[1])
    sizes, dtype, fortran, data, *own_state = state[1:] if len(state) > 4 else state
    return _Array(dtype, sizes, data, bool(fortran), own_state=own_state)


def _is_array_call(value: Any) -> bool:
    return isinstance(value, Call) and _NUMPY.fullmatch(value.maker) is not None


def _is_opaque(dtype: np.dtype) -> bool:
    return dtype.hasobject or not dtype.itemsize or (dtype.kind == "V" and not dtype.names)


def _views(
    source: Source, data: Any, declared: np.dtype | DType, shape: Shape, fortran: bool
) -> dict[str, View]:
    fields = Contents("", source.label)
    add_array(fields, "", Held(bytes_of(data), source.label), 0, declared, shape, fortran)
    return fields.views


def _objects(items: list[Any], shape: Shape, names: tuple[str, ...] | None) -> dict[str, Any]:
    if len(items) != math.prod(shape):
        raise ValueError("an array's objects do not fit its shape")
    columns = {name: [row[at] for row in items] for at, name in enumerate(names or ())}
    return {
        field: np.fromiter(column, object, len(column)).reshape(shape if items else 0).tolist()
        for field, column in (columns or {"": items}).items()
    }


def numpy_dtype(call: Any) -> np.dtype | DType | None:
    """The dtype that ``call`` would build. Its state is laid out by ``numpy.dtype.__reduce__``."""
    if isinstance(call, np.dtype):
        return call
    if call.maker != "numpy.dtype":
        return None
    code, (_, order, subarray, names, fields, itemsize, *rest) = call.args[0], call.state
    if names is not None:
        formats = [numpy_dtype(fields[name][0]) for name in names]
        if not all(isinstance(part, np.dtype) for part in formats):
            return None
        layout = {"offsets": [fields[name][1] for name in names], "itemsize": itemsize}
        return np.dtype({"names": names, "formats": formats, **layout})  # type: ignore[call-overload]
    if subarray is not None:
        base = numpy_dtype(subarray[0])
        return np.dtype((base, subarray[1])) if isinstance(base, np.dtype) else None
    if name := name_of(code):
        return DTYPES.get(name.removeprefix("ml_dtypes."))
    if not _PLAIN_DTYPE.fullmatch(code):
        return None
    if code[0] in "Mm":
        unit, count, *_ = rest[-1][1]
        code += "" if bytes_of(unit) == b"generic" else f"[{count}{bytes_of(unit).decode()}]"
    return np.dtype("O" if code[0] == "O" else code).newbyteorder(order)
