"""`TensorBase`: the data of a `Tensor`, and the attributes that need no operation."""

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
        """The number of dimensions."""
        return len(self._names)

    @property
    def shape(self) -> Shape:
        """The size of each dimension. For a blocked layout, this is the logical shape."""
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
        """The kind of memory that holds the values: ``host``, ``pinned`` or ``device``."""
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
        """The shape of `storage`, which for a blocked layout includes the padding."""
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
        """Whether PyTorch records gradients for this Tensor. It can be assigned."""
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
        """Return the number of dimensions, as `ndim` does.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.dim()
        2
        """
        return len(self._names)

    def numel(self) -> int:
        """Return the number of values.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.numel()
        6
        """
        return math.prod(self.shape)

    ndimension = dim
    nelement = numel

    def element_size(self) -> int:
        """Return the number of bytes that one value takes, rounded up.

        >>> import tensormatch as tm
        >>> tm.named.zeros(2, dtype="float16").element_size()
        2
        """
        return self.dtype.nbytes(1)

    def is_floating_point(self) -> bool:
        """Whether the dtype is a real floating-point type.

        >>> import tensormatch as tm
        >>> tm.named.zeros(2, dtype="bfloat16").is_floating_point()
        True
        """
        if self.backend == "torch":  # It also has packed floats, which are no element type here.
            return self._data.is_floating_point()
        return self.dtype.kind == "float"

    def is_signed(self) -> bool:
        """Whether the dtype can hold negative values.

        >>> import tensormatch as tm
        >>> tm.named.zeros(2, dtype="uint8").is_signed()
        False
        """
        if self.backend == "torch":
            return self._data.is_signed()
        return (
            self.dtype.kind in ("int", "float", "complex") and self.dtype.name != "float8_e8m0fnu"
        )

    def is_complex(self) -> bool:
        """Whether the dtype is a complex type.

        >>> import tensormatch as tm
        >>> tm.named.zeros(2, dtype="complex64").is_complex()
        True
        """
        return self._data.is_complex() if self.backend == "torch" else self.dtype.kind == "complex"

    def size(self, dim: Any = ...) -> Any:
        """Return the shape, or the size of one dimension.

        Args:
            dim: The dimension's name or position.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.size(), x.size("C")
        ((2, 3), 3)
        """
        return self.shape if dim is ... else self._of_dim(self.shape, dim)

    def stride(self, dim: Any = ...) -> Any:
        """Return the strides, or the stride of one dimension, in values and not bytes.

        Args:
            dim: The dimension's name or position.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.stride(), x.stride("N")
        ((3, 1), 3)
        """
        strides = self.strides
        if strides is None:
            raise Error("this tensor's storage is not strided")
        return strides if dim is ... else self._of_dim(strides, dim)

    def _of_dim(self, values: tuple[int, ...], dim: Any) -> int:
        if not values and isinstance(dim, int):
            raise DimensionError(f"Dimension out of range: got {dim}, but a scalar has none")
        return values[position(self._names, dim)]

    def is_contiguous(self, **options: Any) -> bool:
        """Whether the values lie in row-major order, without gaps.

        Args:
            **options: For a PyTorch Tensor, those of its own method, such as ``memory_format``.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.is_contiguous(), x.T.is_contiguous()
        (True, False)
        """
        if self.backend == "torch":
            return self._data.is_contiguous(**options)
        shape, strides = self.shape, self.strides
        if strides is None:
            return False
        steps = zip(shape, strides, row_major_strides(shape), strict=True)
        return 0 in shape or all(size == 1 or step == dense for size, step, dense in steps)

    # Values, without their names.

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Return the values as a NumPy array, which shares their memory where it can.

        Args:
            force: Whether to first detach a PyTorch tensor and copy it to the host, if needed.

        >>> import tensormatch as tm
        >>> tm.named.ones(N=2).numpy()
        array([1., 1.], dtype=float32)
        """
        array = self.array
        if force and self.backend == "torch":
            array = array.detach().cpu().resolve_conj().resolve_neg()
        return framework_of(array).to_numpy(array)

    def item(self) -> Any:
        """Return the only value as a Python number.

        >>> import tensormatch as tm
        >>> tm.named.ones(N=2).sum().item()
        2.0
        """
        if self.numel() != 1:
            raise Error(f"a tensor of shape {self.shape} is not one value; use any() or all()")
        return self.array.item()

    def tolist(self) -> Any:
        """Return the values as Python numbers in nested lists.

        >>> import tensormatch as tm
        >>> tm.named.ones(N=1, C=2).tolist()
        [[1.0, 1.0]]
        """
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
    """Build a Tensor from an array and names that are known to fit it, without ``__init__``."""
    framework_of(data).extend()
    tensor = object.__new__(cls)
    tensor._data = data
    tensor._names = names
    return tensor
