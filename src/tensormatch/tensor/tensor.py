"""`Tensor`: any framework's array, with a name for each dimension."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.errors import Error
from tensormatch.core.names import Names, NameSpec, has_names, parse_names, unify
from tensormatch.core.view import View
from tensormatch.tensor import blocked, memory, name_rules, printing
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
    """A NumPy, PyTorch or JAX array with named dimensions. The array is not copied.

    Operations are spelled as in PyTorch, and take a name wherever they take a dimension. Any other
    attribute of the array is passed through, and the dimensions that it gives are unnamed.

    Args:
        array: An array, a Tensor, or numbers in nested lists.
        names: A name or ``None`` for each dimension, or one string that is split at spaces. By
            default a Tensor's names are kept, and an array has none.

    >>> import tensormatch as tm
    >>> tm.Tensor([[1, 2], [3, 4]], "row col").sum("col")
    Tensor([3, 7], shape=(2,), dtype=int64, names=('row',))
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
        """View a buffer as a Tensor, which sees later writes to it.

        Args:
            buffer: Any contiguous object with the buffer protocol.
            shape: By default the buffer's own, or flat if ``dtype`` or ``offset`` is given.
            dtype: A dtype, or one of ONNX's integer type codes. By default the buffer's own.
            names: The names of the dimensions.
            offset: The number of bytes before the first value.

        >>> import tensormatch as tm
        >>> tm.Tensor.from_buffer(bytes([9, 1, 2]), dtype="uint8", offset=1).tolist()
        [1, 2]
        """
        return cls(memory.view_buffer(buffer, shape, dtype, offset), names)

    @classmethod
    def from_address(
        cls, address: Any, shape: Sizes, dtype: Any, names: NameSpec = None, *, owner: Any = None
    ) -> Self:
        """View host memory at an address as a Tensor. The memory must stay valid.

        Args:
            address: An integer or a ``ctypes.c_void_p``.
            shape: The shape of the values, which lie in row-major order.
            dtype: A dtype, or one of ONNX's integer type codes.
            names: The names of the dimensions.
            owner: An object to keep alive for as long as the view is.

        >>> import tensormatch as tm
        >>> x = tm.named.tensor([1.0, 2.0])
        >>> tm.Tensor.from_address(x.address, 2, "float32", owner=x).tolist()
        [1.0, 2.0]
        """
        return cls(memory.view_address(address, shape, dtype, owner), names)

    @classmethod
    def from_storage(
        cls, raw: Any, *, shape: Any, layout: Any, names: NameSpec = None, dtype: Any = None
    ) -> Self:
        """View storage that is in a blocked layout as a Tensor of its logical shape.

        Args:
            raw: The storage, padding included: a flat array, one of the storage shape, or bytes.
            shape: The logical shape.
            layout: A `Layout`, or any spelling of one.
            names: The names of the logical dimensions.
            dtype: The element type, if ``raw`` holds bytes or unsigned words.

        >>> import tensormatch as tm
        >>> x = tm.Factory("float32").arange((2, 3)).to_layout("FRACTAL_NZ")
        >>> tm.Tensor.from_storage(x.storage, shape=(2, 3), layout="FRACTAL_NZ").tolist()
        [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]
        """
        return cls(blocked.from_storage(raw, shape, layout, names, dtype))

    def to_layout(self, layout: Any) -> Self:
        """Copy the values into a storage layout, padded with zeros. The logical shape stays.

        Args:
            layout: A `Layout`, or any spelling of one.

        >>> import tensormatch as tm
        >>> x = tm.Factory("float32").arange((2, 3)).to_layout("FRACTAL_NZ")
        >>> x.shape, x.storage.size > 6
        ((2, 3), True)
        """
        return type(self)(blocked.to_layout(self, layout))

    # Names.

    @property
    def names(self) -> Names:
        """The name of each dimension, or ``None`` where it has none. It can be assigned."""
        return self._names

    @names.setter
    def names(self, names: NameSpec) -> None:
        self._names = parse_names(names, self.ndim)

    def has_names(self) -> bool:
        """Whether any dimension has a name.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.has_names(), x.rename(None).has_names()
        (True, False)
        """
        return has_names(self._names)

    def rename(self, /, *names: Any, **changes: str | None) -> Self:
        """Return a view with other names.

        Args:
            *names: A name for every dimension, or one ``None`` to drop them all.
            **changes: In place of ``names``, the ones to change, as ``old="new"``.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.rename("B", "K").names, x.rename(C="K").names
        (('B', 'K'), ('N', 'K'))
        """
        return self._with(self._data, name_rules.renamed(self._names, names, changes))

    def rename_(self, /, *names: Any, **changes: str | None) -> Self:
        """Change this Tensor's names, and return it. The arguments are those of `rename`.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.rename_(C="K") is x, x.names
        (True, ('N', 'K'))
        """
        self._names = name_rules.renamed(self._names, names, changes)
        return self

    def refine_names(self, *names: Any) -> Self:
        """Return a view in which unnamed dimensions have names. No name may change.

        Args:
            *names: A name for every dimension. ``...`` stands for several that stay as they are.

        >>> import tensormatch as tm
        >>> tm.named.zeros(2, 3).refine_names(..., "C").names
        (None, 'C')
        """
        return self._with(self._data, name_rules.refined(self._names, names))

    def align_to(self, *names: Any) -> Self:
        """Return a view with its dimensions in the given order.

        Args:
            *names: The new order. A new name adds a dimension of size 1, and ``...`` stands for
                the dimensions that are not listed.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.align_to("C", "H", ...).shape
        (3, 1, 2)
        """
        plan = name_rules.aligned(self._names, names)
        ordered = self.permute([at for _, at in plan if at is not None])._data
        key = [None if at is None else slice(None) for _, at in plan]
        data = ordered[(*key, ...)] if len(plan) > self.ndim else ordered
        return self._with(data, tuple([name for name, _ in plan]))

    def align_as(self, other: Any) -> Self:
        """Return a view that broadcasts against another Tensor by name.

        Args:
            other: The Tensor whose order of names to follow. It must have all of this one's.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> tm.named.ones(N=2).align_as(x).shape
        (2, 1)
        """
        return self.align_to(names_of(other))

    def _with(self, data: Any, names: Names) -> Self:
        return assemble(type(self), data, names)

    # Operations that are not PyTorch's, or that are more than one call of it.

    def contract(self, other: Any, dims: Dims = None) -> Self:
        """Multiply by another Tensor, and sum over names that both have.

        Args:
            other: The other Tensor. Its dimensions are found by name, in any order.
            dims: The names to sum over, by default all shared ones. The rest are a batch.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.contract(tm.named.ones(K=5, C=3)).names
        ('N', 'K')
        """
        return apply(table.CONTRACT, (self, other, dims), {}, type(self))

    def equal(self, other: Any) -> bool:
        """Whether the names, shape and values are all the same.

        Args:
            other: A Tensor or an array. An unnamed dimension equals only an unnamed one.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> x.equal(x.clone()), x.equal(x.rename(None))
        (True, False)
        """
        if self._names != names_of(other) or self.shape != tuple(other.shape):
            return False
        return bool((self == other).all())

    def slice(self, shape: Sizes, offset: int = 0, names: NameSpec = None) -> Self:
        """View a run of consecutive values of a contiguous Tensor in another shape.

        Args:
            shape: The shape of the view, which must not overrun the Tensor.
            offset: The number of values before the first one, in row-major order.
            names: The names of the view's dimensions.

        >>> import tensormatch as tm
        >>> tm.Tensor([[0, 1, 2], [3, 4, 5]]).slice(2, offset=2).tolist()
        [2, 3]
        """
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
        """Change the shape in place, and return this Tensor. Added values are arbitrary.

        Args:
            *size: The new shape. For a Tensor with names, it must be the current one.

        >>> import tensormatch as tm
        >>> tm.named.zeros(2, 3).resize_(4).shape
        (4,)
        """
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
        """Take another Tensor's shape and names in place, as `resize_` allows.

        Args:
            other: A Tensor or an array.

        >>> import tensormatch as tm
        >>> x = tm.named.zeros(N=2, C=3)
        >>> tm.named.empty(0).resize_as_(x).names
        ('N', 'C')
        """
        self.resize_(tuple(other.shape))
        name_rules.check_destination(self._names, names_of(other))
        self._names = names_of(other)
        return self

    @property
    def T(self) -> Self:
        """A view with the dimensions, and their names, in reverse order."""
        return self.permute(list(range(self.ndim))[::-1])

    @property
    def mT(self) -> Self:
        """A view with the last two dimensions, and their names, swapped."""
        return self.transpose(-2, -1)

    @property
    def data(self) -> Self:
        """The same values, cut off from gradients. Assigning to it replaces the values."""
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        # ``x.data -= step`` ends with this assignment.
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
        """The real part of each value, with the same names."""
        return self._with(self.array.real, self._names)

    @property
    def imag(self) -> Self:
        """The imaginary part of each value, with the same names."""
        return self._with(self.array.imag, self._names)

    # Autograd.

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether PyTorch records gradients for this Tensor, and return it.

        Args:
            requires_grad: Whether to record them. Only a PyTorch Tensor can.

        >>> import tensormatch as tm
        >>> tm.named.ones(N=2, backend="torch").requires_grad_().requires_grad
        True
        """
        self.requires_grad = requires_grad
        return self

    def backward(self, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
        """Run PyTorch's backward pass from this Tensor.

        Args:
            gradient: The gradient with respect to this Tensor, unless it is a scalar. Its names
                are not checked.
            *args, **kwargs: Those of `torch.Tensor.backward`.

        >>> import tensormatch as tm
        >>> x = tm.named.ones(N=2, backend="torch", requires_grad=True)
        >>> (3 * x).sum("N").backward()
        >>> x.grad.tolist()
        [3.0, 3.0]
        """
        if has_names(names_of(gradient)):
            warnings.warn(
                "Autograd was passed a named grad tensor; its names are not checked", stacklevel=2
            )
        apply(table.UNKNOWN, (gradient, *args), kwargs, Tensor, self._differentiable().backward)

    def register_hook(self, hook: Callable[[Any], Any]) -> Any:
        """Call a function with each gradient of this Tensor, and return PyTorch's handle.

        Args:
            hook: Takes the plain gradient, and may return a tensor or Tensor to replace it.

        >>> import tensormatch as tm
        >>> x = tm.named.ones(N=2, backend="torch", requires_grad=True)
        >>> handle = x.register_hook(print)
        >>> x.sum().backward()
        tensor([1., 1.])
        """
        return self._differentiable().register_hook(lambda gradient: data_of(hook(gradient)))

    @property
    def grad(self) -> Self | None:
        """The gradient that PyTorch has accumulated, as an unnamed Tensor, or ``None``."""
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
