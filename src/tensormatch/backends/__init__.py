"""One small adapter for each kind of array, behind `view_of`.

No framework is imported to recognize its arrays: if the program has not imported it, the value
cannot be one of them. An adapter that imports its framework is itself imported on first use.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensormatch.backends import foreign, numpy_arrays, sparse
from tensormatch.backends.numbers import numbers_view
from tensormatch.backends.pandas_arrays import pandas_items, pandas_view
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.view import View

Adapter = Callable[[Any], View | None]

_adapters: dict[type, Adapter] = {}


def view_of(value: Any) -> View | None:
    """A view of an array of any framework, or ``None`` for anything else.

    Python's numbers and lists are not arrays, and nor are arrays that hold several tensors:
    see `contents_of`. An array whose values cannot be read raises `Error`.
    """
    kind = type(value)
    adapter = _adapters.get(kind)
    if adapter is None:
        adapter = _adapters[kind] = _adapter_for(value)
    try:
        return adapter(value)
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:  # Another library's `__array__` can raise anything.
        raise Error(f"cannot read this {kind.__name__}: {type(error).__name__}: {error}") from error


def tensor_of(value: Any) -> View | None:
    """A view of an array, a number or a rectangular list of numbers; else ``None``."""
    return view_of(value) or (None if type(value) is dict else numbers_view(value))


def contents_of(value: Any) -> Any:
    """The dict or list that a structured, object or nested array stands for; else ``value``."""
    if is_instance(value, "torch", "Tensor"):
        return list(value.unbind())
    if is_instance(value, "flax.nnx", "Variable"):
        return {"": _unboxed(value)}
    if _is_pandas(value):
        return pandas_items(value)
    if hasattr(type(value), "__tensormatch_view__"):
        return getattr(value, "array", value)
    if isinstance(value, str | bytes | Mapping) or not hasattr(type(value), "__array__"):
        return value
    array = np.asanyarray(value)
    if array.dtype.names is not None:
        return {name: array[name] for name in array.dtype.names}
    return array.tolist() if array.ndim else {"": array.item()}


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
    if is_instance(value, "flax.nnx", "Variable"):
        return lambda variable: view_of(_unboxed(variable))
    if _is_pandas(value):
        return pandas_view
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


def _is_pandas(value: Any) -> bool:
    is_labeled = any(
        is_instance(value, "pandas", kind) for kind in ("Series", "DataFrame", "Index")
    )
    return is_labeled or is_instance(value, "pandas.api.extensions", "ExtensionArray")


def _unboxed(variable: Any) -> Any:
    """The value in a Flax variable. Its accessors differ between versions, and run hooks."""
    (value,), _ = sys.modules["jax"].tree_util.flatten_one_level(variable)
    return value
