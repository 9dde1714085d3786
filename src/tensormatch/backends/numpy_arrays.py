"""NumPy's arrays and scalars, with the types of ``ml_dtypes``, and masked arrays."""

from typing import Any

import numpy as np

from tensormatch.core.dtypes import DTYPES, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View


def array_view(value: Any) -> View | None:
    array = np.asarray(value)
    dtype = dtype_of(array.dtype)
    if not dtype.native:
        array = array.view(dtype.carrier.newbyteorder(array.dtype.byteorder))
    elif dtype.kind == "other" and (array.dtype.names or (array.dtype == object and array.size)):
        return None
    return ArrayView(array, dtype)


def masked_view(value: Any) -> View | None:
    view = array_view(value.data)
    if view is None and value.dtype.names is None:
        raise Error("a masked array of objects cannot be compared; give it a numeric dtype")
    if view is not None and value.mask is not np.ma.nomask:
        view.present = ArrayView(np.asarray(value.mask), DTYPES["bool"]).map(
            np.logical_not, DTYPES["bool"]
        )
    return view
