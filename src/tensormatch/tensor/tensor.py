"""`Tensor`: any framework's array, with a name for each dimension."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core import name_rules
from tensormatch.core.errors import Error
from tensormatch.core.names import Names, NameSpec, has_names, parse_names, unify
from tensormatch.core.view import View
from tensormatch.tensor import blocked, memory, printing
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import LAZY, find_framework, framework_of
from tensormatch.tensor.interop import with_numpy
from tensormatch.tensor.meta import TensorMeta
from tensormatch.tensor.ops import indexing, methods, table
from tensormatch.tensor.ops.dispatch import apply, data_of, names_of, wrap, writable
from tensormatch.tensor.ops.portable import Dims, Sizes, as_tuple

if TYPE_CHECKING:
    from tensormatch.tensor.operations import Operations
else:
    Operations = TensorBase  # `methods.install` adds them, below.


class Tensor(Operations, metaclass=TensorMeta):
    """An array of NumPy, PyTorch or JAX with named dimensions. The array is not copied.

    ``names`` has an entry for each dimension, a string or ``None``; one string is split at spaces.
    Operations are spelled as in PyTorch, and take a name wherever they take a dimension. Any other
    attribute of the array is passed through, and the dimensions that it gives are unnamed.
    """

    __slots__ = ()
    __module__ = "tensormatch"

    def __init__(self, array: Any, names: NameSpec = None) -> None:
        if isinstance(array, TensorBase):
            array, names = array._data, array._names if names is None else names
        elif find_framework(array) is None or isinstance(array, np.generic):
            array = _as_array(array)
        framework_of(array).extend()
        self._data = array
        if names is None and isinstance(array, View):
            self._names = array.names
        else:
            self._names = parse_names(names, len(array.shape))

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        shape: Sizes | None = None,
        dtype: Any = None,
        names: NameSpec = None,
        *,
        offset: int = 0,
    ) -> Self:
        """A view of ``buffer`` from ``offset`` bytes on, which sees later writes to it."""
        return cls(memory.view_buffer(buffer, shape, dtype, offset), names)

    @classmethod
    def from_address(
        cls, address: Any, shape: Sizes, dtype: Any, names: NameSpec = None, *, owner: Any = None
    ) -> Self:
        """A view of host memory, which must stay valid. ``owner`` lives as long as the view."""
        return cls(memory.view_address(address, shape, dtype, owner), names)

    @classmethod
    def from_storage(
        cls, raw: Any, *, shape: Any, layout: Any, names: NameSpec = None, dtype: Any = None
    ) -> Self:
        """A view of values stored in a blocked ``layout``. ``shape`` is the logical shape."""
        return cls(blocked.from_storage(raw, shape, layout, names, dtype))

    def to_layout(self, layout: Any) -> Self:
        """The same values and logical shape, stored in ``layout``."""
        return type(self)(blocked.to_layout(self, layout))

    # Names.

    @property
    def names(self) -> Names:
        return self._names

    @names.setter
    def names(self, names: NameSpec) -> None:
        self._names = parse_names(names, self.ndim)

    def has_names(self) -> bool:
        return has_names(self._names)

    def rename(self, /, *names: Any, **changes: str | None) -> Self:
        """A view with other names: all of them, ``None`` for none, or ``old="new"``."""
        return self._with(self._data, name_rules.renamed(self._names, names, changes))

    def rename_(self, /, *names: Any, **changes: str | None) -> Self:
        self._names = name_rules.renamed(self._names, names, changes)
        return self

    def refine_names(self, *names: Any) -> Self:
        """Like `rename`, but it may only name the dimensions that have no name."""
        return self._with(self._data, name_rules.refined(self._names, names))

    def align_to(self, *names: Any) -> Self:
        """A view with its dimensions in this order. A new name is a new dimension of size 1."""
        plan = name_rules.aligned(self._names, names)
        ordered = self.permute([at for _, at in plan if at is not None])._data
        key = [None if at is None else slice(None) for _, at in plan]
        data = ordered[(*key, ...)] if len(plan) > self.ndim else ordered
        return self._with(data, tuple([name for name, _ in plan]))

    def align_as(self, other: Any) -> Self:
        return self.align_to(names_of(other))

    def _with(self, data: Any, names: Names) -> Self:
        return assemble(type(self), data, names)

    # Operations that are not PyTorch's, or that are more than one call of it.

    def contract(self, other: Any, dims: Dims = None) -> Self:
        """Multiply, and sum over the names ``dims``: by default all that both tensors have."""
        return apply(table.CONTRACT, (self, other, dims), {}, type(self))

    def equal(self, other: Any) -> bool:
        """Whether names, shape and values are all the same. ``None`` is no wildcard here."""
        if self._names != names_of(other) or self.shape != tuple(other.shape):
            return False
        return bool((self == other).all())

    def slice(self, shape: Sizes, offset: int = 0, names: NameSpec = None) -> Self:
        """A view, in ``shape``, of the flat run of values that starts ``offset`` values in."""
        shape = memory.parse_shape(shape)
        stop = offset + math.prod(shape)
        if not 0 <= offset <= stop <= self.numel():
            raise Error(f"values {offset} to {stop} would overrun the tensor's {self.numel()}")
        if framework_of(self._data) is LAZY:
            data = self._data.reshape((self.numel(),)).crop((slice(offset, stop),)).reshape(shape)
        elif self.is_contiguous():
            data = self.array.reshape(-1)[offset:stop].reshape(shape)
        else:
            raise Error("only a contiguous tensor has a flat view; call contiguous() first")
        return self._with(data, parse_names(names, len(shape)))

    def resize_(self, *size: Sizes) -> Self:
        shape, array = memory.parse_shape(as_tuple(size)), writable(self)
        if shape == self.shape:
            return self
        if self.has_names():
            raise Error(
                f"Cannot resize named tensor {list(self._names)} from {self.shape} to {shape}"
            )
        if self.backend == "torch":
            self._data = array.view_as(array).resize_(shape)  # Others may hold `array` too.
        elif math.prod(shape) <= array.size:
            self._data = array.reshape(-1)[: math.prod(shape)].reshape(shape)
        else:
            self._data = np.resize(array, shape)
        self._names = (None,) * len(shape)
        return self

    def resize_as_(self, other: Any) -> Self:
        self.resize_(tuple(other.shape))
        name_rules.check_destination(self._names, names_of(other))
        self._names = names_of(other)
        return self

    @property
    def T(self) -> Self:
        return self.permute(list(range(self.ndim))[::-1])

    @property
    def mT(self) -> Self:
        return self.transpose(-2, -1)

    @property
    def data(self) -> Self:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        """What ``x.data -= step`` ends with."""
        given = Tensor(value)
        if (given.ndim, given.backend) != (self.ndim, self.backend):
            raise Error(f"data must be a {self.backend} array of {self.ndim} dimensions")
        unify(self._names, given._names)
        if self.backend == "torch":
            self._data.data = given._data
        else:
            self._data = given._data

    @property
    def real(self) -> Self:
        return self._with(self.array.real, self._names)

    @property
    def imag(self) -> Self:
        return self._with(self.array.imag, self._names)

    # Autograd.

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def backward(self, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
        if has_names(names_of(gradient)):
            warnings.warn(
                "Autograd was passed a named grad tensor; its names are not checked", stacklevel=2
            )
        apply(table.UNKNOWN, (gradient, *args), kwargs, Tensor, self._differentiable().backward)

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        """``hook`` gets the plain gradient, and may return a Tensor in its place."""
        return self._differentiable().register_hook(lambda gradient: data_of(hook(gradient)))

    @property
    def grad(self) -> Self | None:
        return wrap(getattr(self._data, "grad", None), None, type(self))

    @grad.setter
    def grad(self, value: Any) -> None:
        self._differentiable().grad = data_of(value)

    # Python's protocols, and the frameworks'.

    def __getitem__(self, key: Any) -> Self:
        """Index by position, or by name: ``x[{"C": 0, "H": slice(2, 5)}]``."""
        return indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.put(self, key, value)

    def __iter__(self) -> Iterator[Self]:
        whole = self._with(self.array, self._names)  # Lazy data is decoded only once.
        return (whole[at] for at in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __repr__(self) -> str:
        return printing.describe(self)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return with_numpy.call_function(type(self), function, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return with_numpy.call_ufunc(self, ufunc, method, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from tensormatch.tensor.interop import with_torch  # It imports PyTorch.

        return with_torch.call_function(cls, function, args, kwargs or {})

    if not TYPE_CHECKING:  # A type checker would otherwise accept every misspelling.

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return methods.passed_through(self, name)


methods.install(Tensor)


def _as_array(value: Any) -> Any:
    if isinstance(value, np.generic | bool | int | float | complex | list | tuple | range):
        try:
            return np.asarray(value)
        except ValueError as error:
            raise Error(f"these values do not form an array: {error}") from error
    view = view_of(value)
    if view is None:
        raise Error(f"a Tensor wraps an array, not a {type(value).__name__}")
    return view
