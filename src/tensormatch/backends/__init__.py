"""One small adapter for each kind of array, behind `view_of`.

No framework is imported to recognize its arrays: if the program has not imported it, the value
cannot be one of them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensormatch.backends import foreign, numpy_arrays, sparse
from tensormatch.backends.numbers import numbers_view
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.view import View

Adapter = Callable[[Any], View | None]

_adapters: dict[type, Adapter] = {}


def view_of(value: Any) -> View | None:
    """A view of an array of any framework, or ``None`` for anything else.

    Python's numbers and lists are not arrays, and nor are arrays that hold several tensors:
    see `members_of`. An array without data raises `Error`.
    """
    kind = type(value)
    adapter = _adapters.get(kind)
    if adapter is None:
        adapter = _adapters[kind] = _adapter_for(value)
    return adapter(value)


def tensor_of(value: Any) -> View | None:
    """A view of an array, a number or a rectangular list of numbers; else ``None``."""
    return view_of(value) or (None if type(value) is dict else numbers_view(value))


def members_of(value: Any) -> Any:
    """The dict or list that a structured, object or nested array stands for; else ``value``."""
    if is_instance(value, "torch", "Tensor"):
        return list(value.unbind())
    if hasattr(type(value), "__tensormatch_view__"):
        return getattr(value, "array", value)
    if isinstance(value, str | bytes | Mapping) or not hasattr(type(value), "__array__"):
        return value
    array = np.asanyarray(value)
    if array.dtype.names is not None:
        return {name: array[name] for name in array.dtype.names}
    return array.tolist()


def _adapter_for(value: Any) -> Adapter:
    if hasattr(type(value), "__tensormatch_view__"):
        return _own_view
    if is_instance(value, "numpy.ma", "MaskedArray"):
        return numpy_arrays.masked_view
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        return numpy_arrays.array_view
    if is_instance(value, "torch", "Tensor"):
        from tensormatch.backends.torch_tensors import tensor_view

        return tensor_view
    if is_instance(value, "jax", "Array"):
        from tensormatch.backends.jax_arrays import jax_view

        return jax_view
    if is_instance(value, "xarray", "DataArray") or is_instance(value, "xarray", "Variable"):
        return _xarray_view
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame"):
        return _pandas_view
    if any(is_instance(value, "scipy.sparse", name) for name in ("sparray", "spmatrix")):
        return sparse.scipy_view
    return foreign.adapter_for(value)


def _own_view(value: Any) -> View | None:
    """``__tensormatch_view__`` returns a View, or any array that `view_of` knows."""
    supplied = value.__tensormatch_view__()
    return supplied if isinstance(supplied, View) else view_of(supplied)


def _xarray_view(value: Any) -> View:
    view = view_of(value.data) or numbers_view(value.data.tolist())
    if view is None:
        raise Error(f"an xarray of {value.dtype} values cannot be compared")
    return view.replace(names=tuple(map(str, value.dims)), labels=getattr(value, "indexes", None))


def _pandas_view(value: Any) -> View:
    types = set(value.dtypes) if value.ndim == 2 else {value.dtype}
    plain = len(types) == 1 and isinstance(next(iter(types)), np.dtype)
    view = numpy_arrays.array_view(value) if plain else None
    if view is None:  # One array of them all could round large integers.
        raise Error("a pandas object needs one NumPy dtype; convert it, or pass a dict of arrays")
    return view.replace(labels=dict(zip(("the index", "the columns"), value.axes, strict=False)))
