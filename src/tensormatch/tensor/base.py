"""What a `Tensor` holds, and what can be said about it without computing anything."""

import math
from typing import Any, Literal

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.names import Names
from tensormatch.core.view import View
from tensormatch.tensor.frameworks import framework_of


class TensorBase:
    """An array or a `View`, and a name for each dimension. Only `Tensor` extends this."""

    __slots__ = ("__weakref__", "_data", "_names")
    _data: Any
    _names: Names

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("TensorBase cannot be built directly; use tensormatch.Tensor")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if TensorBase in cls.__bases__ and cls.__module__ != "tensormatch.tensor.tensor":
            raise TypeError("TensorBase cannot be subclassed directly; extend tensormatch.Tensor")
        super().__init_subclass__(**kwargs)

    def __tensormatch_view__(self) -> View | None:
        view = view_of(self._data)
        if view is None or view.names == self._names:
            return view
        # A packed type such as float4_e2m1fn_x2 may be unpacked to another rank.
        return view.replace(names=self._names) if len(view.shape) == self.ndim else view

    @property
    def array(self) -> Any:
        """The framework's own array. For lazy or blocked data, a decoded NumPy copy."""
        return framework_of(self._data).operand(self._data)

    @property
    def ndim(self) -> int:
        return len(self._names)

    @property
    def shape(self) -> Shape:
        return tuple(self._data.shape)

    @property
    def dtype(self) -> DType:
        """The element type. It equals its name, and any framework's spelling of it."""
        return dtype_of(self._data.dtype)

    @property
    def backend(self) -> str:
        """The framework that `array` belongs to: ``numpy``, ``torch`` or ``jax``."""
        return framework_of(self._data).name

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The distance between neighbours along each dimension in values, if storage is strided."""
        return framework_of(self._data).strides(self._data)

    @property
    def placement(self) -> Literal["host", "pinned", "device"]:
        stored = self._stored()
        return framework_of(stored).placement(stored)

    @property
    def address(self) -> int | None:
        """Where the first value lies in memory, if the values are in memory."""
        stored = self._stored()
        return framework_of(stored).address(stored)

    @property
    def layout(self) -> Any:
        """The blocked storage `Layout`, or ``None`` for plain values."""
        return self._data.layout if isinstance(self._data, View) else None

    @property
    def storage(self) -> Any:
        """The values as they are stored, padding included."""
        return self.array if self.layout is None else self._data.storage

    @property
    def storage_shape(self) -> Shape:
        return self.shape if self.layout is None else self._data.storage_shape

    @property
    def nbytes(self) -> int:
        """The bytes that the stored values take, when packed."""
        if self.layout is not None:
            return self._data.nbytes
        return self.dtype.nbytes(math.prod(self.shape))

    def _stored(self) -> Any:
        return self._data if self.layout is None else self._data.storage

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.array, dtype, copy=copy)
