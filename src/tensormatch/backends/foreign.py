"""Arrays of any other library: DLPack, NumPy's array protocols and the buffer protocol."""

import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from tensormatch.backends.numpy_arrays import array_view, masked_view
from tensormatch.core.boxes import Box
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.view import View

_DECLARED_TYPES = ("dtype", "schema", "type")
_INTEGERS = re.compile(r"\bu?int\d", re.IGNORECASE)
_PYTHON = (bool, int, float, complex, list, tuple, type(None))
_DLPACK_GPUS = (2, 10)  # kDLCUDA and kDLROCM
_DLPACK_MANAGED = 13


def adapter_for(value: Any) -> Callable[[Any], View | None]:
    if isinstance(value, str | bytes | Mapping | type) or type(value) in _PYTHON:
        return _no_view
    if hasattr(value, "__dlpack__") and not hasattr(value, "magnitude"):  # Pint forwards it.
        return _dlpack_view
    if hasattr(value, "__array__") and hasattr(value, "chunks"):  # Dask, h5py, Zarr.
        return _chunked_view
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return _converted_view
    return _buffer_view


def _no_view(value: Any) -> None:
    return None


def _converted_view(value: Any) -> View | None:
    """A view of what ``__array__`` gives, unless that has lost some of the values."""
    kind = type(value).__name__
    if getattr(value, "n_frames", 1) > 1:
        raise Error(f"this {kind} has {value.n_frames} frames; pass a list of them")
    view = _whole_view(getattr(value, "magnitude", value) if hasattr(value, "units") else value)
    declared = next((getattr(value, at) for at in _DECLARED_TYPES if hasattr(value, at)), "")
    if view and view.dtype.kind == "float" and _INTEGERS.search(str(declared)):
        raise Error(f"this {kind} gives its integers to NumPy as floats; convert it yourself")
    return view


def _whole_view(value: Any) -> View | None:
    array = np.asanyarray(value)
    return masked_view(array) if _is_masked(array) else array_view(array)


def _is_masked(array: Any) -> bool:
    return is_instance(array, "numpy.ma", "MaskedArray")


def _chunked_view(value: Any) -> View | None:
    dtype = dtype_of(value.dtype)
    is_masked = _is_masked(getattr(value, "_meta", None))  # Dask's `__array__` drops the mask.
    if dtype.kind == "other" or not value.dtype.isnative or not all(n > 0 for n in value.shape):
        return _whole_view(value.compute() if is_masked else value)
    view = SlicedView(value, dtype, "cpu", np.asarray)
    if is_masked:
        present = value.map_blocks(_unmasked, dtype=bool, meta=np.empty((0,) * value.ndim, bool))
        view.present = SlicedView(present, DTYPES["bool"], "cpu", np.asarray)
    return view


def _unmasked(block: Any) -> np.ndarray:
    return ~np.ma.getmaskarray(block)


def _buffer_view(value: Any) -> View | None:
    try:
        return array_view(memoryview(value))
    except (TypeError, ValueError):  # No buffer, or one of a type that NumPy lacks.
        return None


def _dlpack_view(value: Any) -> View | None:
    device, index = value.__dlpack_device__()
    if device in (*_DLPACK_GPUS, _DLPACK_MANAGED) and hasattr(value, "get"):  # CuPy can download.
        # PyTorch has no negative strides, and aborts the process when DLPack offers it one.
        shareable = device != _DLPACK_MANAGED and min(value.strides, default=0) >= 0
        if shareable and (view := through_torch(value)):
            return view
        return SlicedView(value, dtype_of(value.dtype), f"cuda:{index}", type(value).get)
    if device == _DLPACK_MANAGED:  # NumPy and PyTorch would not wait for the kernels that write it.
        raise Error(f"cannot read a {type(value).__name__} on a GPU; copy it to the host first")
    try:
        return array_view(np.from_dlpack(value))
    except (BufferError, RuntimeError, TypeError) as error:  # A device or type that NumPy lacks.
        if view := through_torch(value):
            return view
        raise Error(f"cannot read a {type(value).__name__} through DLPack: {error}") from error


def through_torch(value: Any) -> View | None:
    """A view of a DLPack array by way of PyTorch, if that is installed and can take it."""
    if find_spec("torch") is None:
        return None
    import torch

    from tensormatch.backends.torch_tensors import tensor_view  # It imports PyTorch.

    try:
        tensor = torch.from_dlpack(value)
    except (AssertionError, BufferError, RuntimeError, TypeError):  # A CPU-only build asserts.
        return None
    return tensor_view(tensor)


class SlicedView(View):
    """An array that its own library slices, and brings into the host's memory block by block."""

    def __init__(
        self, array: Any, dtype: DType, device: str, to_host: Callable[[Any], np.ndarray]
    ) -> None:
        super().__init__(dtype, tuple(array.shape))
        self.array = array
        self.device = device
        self.to_host = to_host

    def block(self, box: Box) -> np.ndarray:
        return self.to_host(self.array[box]).view(self.dtype.carrier)
