"""pandas' frames, series, indexes and extension arrays."""

from typing import Any

import numpy as np

from tensormatch.backends.numpy_arrays import array_view, masked_view
from tensormatch.core.errors import Error
from tensormatch.core.view import View


def pandas_view(value: Any) -> View | None:
    """A view with the labels of its axes, or ``None`` for an unlabeled array of objects."""
    types = set(value.dtypes) if value.ndim == 2 else {value.dtype}
    # One array of several types could round large integers.
    view = _values(value, *types) if len(types) == 1 else None
    if not hasattr(value, "axes"):
        return view
    if view is None:
        raise Error("a pandas object needs one NumPy dtype; convert it, or pass a dict of arrays")
    return view.replace(labels=dict(zip(("the index", "the columns"), value.axes, strict=False)))


def pandas_items(array: Any) -> list[Any]:
    """The items of an array of objects, with ``None`` for each that is missing."""
    missing = array.to_flat_index().isna() if hasattr(array, "to_flat_index") else array.isna()
    return [None if absent else item for item, absent in zip(array.tolist(), missing, strict=True)]


def _values(value: Any, dtype: Any) -> View | None:
    """A nullable type gives a masked array, where ``__array__`` would turn integers into floats."""
    if isinstance(dtype, np.dtype):
        return array_view(value)
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", None))
    if not isinstance(plain, np.dtype) or plain.kind not in "biuf" or dtype.kind == "O":
        return None
    if plain.kind == "f":
        return array_view(value.to_numpy(plain, na_value=np.nan))
    filled = value.to_numpy(plain, na_value=plain.type(0))
    return masked_view(np.ma.array(filled, mask=np.asarray(value.isna())))
