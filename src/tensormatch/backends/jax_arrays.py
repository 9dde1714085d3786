"""JAX's arrays, on any device."""

from typing import Any

import jax
import numpy as np

from tensormatch.backends.foreign import SlicedView, through_torch
from tensormatch.backends.numpy_arrays import array_view
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import View


def jax_view(array: Any) -> View | None:
    if isinstance(array, jax.core.Tracer):
        raise Error("a traced JAX array has no values; compare outside jit, grad and vmap")
    if array.is_deleted():
        raise Error("this JAX array was deleted or donated, so it has no values")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    device, *others = sorted(array.devices(), key=lambda device: device.id)
    if not others and device.platform == "cpu":
        return array_view(array)
    if not others and device.platform == "gpu" and (view := through_torch(array)):
        return view
    platform = "cuda" if device.platform == "gpu" else device.platform
    ids = ",".join(str(each.id) for each in (device, *others))
    return SlicedView(array, dtype_of(array.dtype), f"{platform}:{ids}", np.asarray)
