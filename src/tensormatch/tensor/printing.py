"""A Tensor as text. Only the values that are shown are read."""

import math

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.names import has_names
from tensormatch.core.view import View
from tensormatch.tensor.base import TensorBase
from tensormatch.tensor.frameworks import is_array

_MOST_VALUES = 256


def describe(tensor: TensorBase) -> str:
    data, prefix = tensor._data, f"{type(tensor).__name__}("
    if not is_array(data):  # A pytree's placeholder.
        return f"{prefix}{data!r}, names={tensor._names})"
    fields = [f"shape={tensor.shape}", f"dtype={tensor.dtype}"]
    if tensor.backend != "numpy":
        fields.append(f"backend={tensor.backend!r}")
    if tensor.placement == "device" and hasattr(data, "device"):
        fields.append(f"device={str(data.device)!r}")
    if tensor.layout is not None:
        fields.append(f"layout={str(tensor.layout)!r}")
    if getattr(data, "grad_fn", None) is not None:
        fields.append(f"grad_fn=<{type(data.grad_fn).__name__}>")
    elif getattr(data, "requires_grad", False):
        fields.append("requires_grad=True")
    if has_names(tensor._names):
        fields.append(f"names={tensor._names}")
    try:
        view = tensor.__tensormatch_view__()
        values = "..." if view is None else _values(view, prefix)
    except Error:  # Traced, on the meta device, or of an unknown type.
        values = "..."
    gap = "\n" + " " * len(prefix) if "\n" in values else " "
    return f"{prefix}{values},{gap}{', '.join(fields)})"


def _values(view: View, prefix: str) -> str:
    if view.size <= _MOST_VALUES:
        return np.array2string(view.values(), separator=", ", prefix=prefix, threshold=view.size)
    for edge in (3, 2, 1):
        if math.prod([min(size, 2 * edge) for size in view.shape]) <= _MOST_VALUES:
            break
    else:
        return "..."
    if view.sequential:  # Reaching its last values would mean reading all of them.
        return "..."
    # One index more than is shown makes NumPy print its "..." there.
    ends = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.arange(n) for n in view.shape]
    grid = np.meshgrid(*ends, indexing="ij")
    shown = view.dtype.decode(view.take(tuple([indices.ravel() for indices in grid])))
    return np.array2string(
        shown.reshape(grid[0].shape), separator=", ", prefix=prefix, threshold=0, edgeitems=edge
    )
