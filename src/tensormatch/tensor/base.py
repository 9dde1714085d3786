"""What a `Tensor` holds, and what can be said about it without computing anything."""

import math
import operator
from typing import Any, TypeVar, cast

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.names import DimensionError, Names, position
from tensormatch.core.view import View
from tensormatch.tensor.frameworks import LAZY, Placement, framework_of


class TensorBase:
    """An array or a `View`, and a name for each dimension. Only `Tensor` extends this."""

    __slots__ = ("__weakref__", "_data", "_names")
    _data: Any
    _names: Names

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("TensorBase cannot be built directly; use tensormatch.Tensor")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if TensorBase in cls.__bases__ and cls.__module__ != "tensormatch":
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
        return framework_of(self._data).dtype_of(self._data)

    @property
    def backend(self) -> str:
        """The framework that `array` belongs to: ``numpy``, ``torch`` or ``jax``."""
        return framework_of(self._data).name

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The distance between neighbors along each dimension in values, if storage is strided."""
        return framework_of(self._data).strides(self._data)

    @property
    def placement(self) -> Placement:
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

    @property
    def device(self) -> Any:
        """The device, in the framework's own spelling."""
        return self._data.device

    @property
    def requires_grad(self) -> bool:
        return getattr(self._data, "requires_grad", False)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value != self.requires_grad:
            self._differentiable().requires_grad_(value)

    def _differentiable(self) -> Any:
        if self.backend != "torch":
            raise Error(
                f"only PyTorch's tensors record gradients, and this one is {self.backend}'s"
            )
        return self._data

    def dim(self) -> int:
        return len(self._names)

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, dim: Any = ...) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is ... else self._of_dim(self.shape, dim)

    def stride(self, dim: Any = ...) -> Any:
        strides = self.strides
        if strides is None:
            raise Error("this tensor's storage is not strided")
        return strides if dim is ... else self._of_dim(strides, dim)

    def _of_dim(self, values: tuple[int, ...], dim: Any) -> int:
        if not values and isinstance(dim, int):
            raise DimensionError(f"Dimension out of range: got {dim}, but a scalar has none")
        return values[position(self._names, dim)]

    def is_contiguous(self, **options: Any) -> bool:
        if self.backend == "torch":
            return self._data.is_contiguous(**options)
        shape, strides = self.shape, self.strides
        if strides is None:
            return False
        steps = zip(shape, strides, row_major_strides(shape), strict=True)
        return 0 in shape or all(size == 1 or step == dense for size, step, dense in steps)

    # Values, without their names.

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The values as a NumPy array. With ``force``, also from a device or a gradient graph."""
        array = self.array
        if force and self.backend == "torch":
            array = array.detach().cpu().resolve_conj().resolve_neg()
        return framework_of(array).to_numpy(array)

    def item(self) -> Any:
        if self.numel() != 1:
            raise Error(f"a tensor of shape {self.shape} is not one value; use any() or all()")
        return self.array.item()

    def tolist(self) -> Any:
        return self.array.tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self.array)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self._names:
            raise TypeError("a tensor without dimensions has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if framework_of(self._data) is LAZY else self._data.__dlpack_device__()

    def __getstate__(self) -> Any:
        attributes, slots = cast(Any, super().__getstate__())
        if framework_of(self._data) is LAZY and self.layout is None:  # It may hold an open file.
            slots["_data"] = self.array
        return attributes, slots

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state
        for name, value in {**(attributes or {}), **slots}.items():
            object.__setattr__(self, name, value)
        framework_of(self._data).extend()


T = TypeVar("T", bound=TensorBase)


def assemble(cls: type[T], data: Any, names: Names) -> T:
    """A Tensor from parts that are known to fit. A subclass's ``__init__`` does not run."""
    framework_of(data).extend()
    tensor = object.__new__(cls)
    tensor._data = data
    tensor._names = names
    return tensor
