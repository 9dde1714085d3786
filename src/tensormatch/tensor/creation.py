"""The functions of `named` that make new Tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.names import Names, NameSpec, parse_names, split_names
from tensormatch.tensor.base import assemble
from tensormatch.tensor.frameworks import framework_named
from tensormatch.tensor.memory import parse_shape
from tensormatch.tensor.name_rules import check_destination
from tensormatch.tensor.ops.dispatch import data_of, is_operand, names_of
from tensormatch.tensor.ops.portable import as_tuple
from tensormatch.tensor.tensor import Tensor

Size = int | Sequence[int] | Mapping[str, int]

_VALUES = {
    "empty": "uninitialized values",
    "zeros": "zeros",
    "ones": "ones",
    "full": "one repeated value",
    "rand": "uniform random values from 0 up to 1",
    "randn": "standard normal random values",
}
_MAKER_DOC = """Make a Tensor of {values}.

Args:
    *size: The shape: sizes by position, or one dict of sizes by name.
    names: A name or ``None`` for each dimension, or one string that is split at spaces.
    dtype: The element type, by default float32.
    backend: ``"numpy"``, ``"torch"`` or ``"jax"``.
    device: Where to put the values, in the framework's own spelling.
    requires_grad: Whether PyTorch records gradients for the Tensor.
    generator: For random values, the framework's own generator, or a JAX key.
    **sizes: Sizes by name, in place of ``size`` and ``names``.

>>> from tensormatch import named
>>> named.{name}(2, 3, names="N C").names, named.{name}(N=2, C=3).shape
(('N', 'C'), (2, 3))
"""
_LIKE_DOC = """Make a Tensor of {values}, modeled on another.

Args:
    input: The Tensor or array whose shape, names, dtype, framework and device are used.
    *args, **options: Those of `{name}` after the size. They override what ``input`` has.

>>> from tensormatch import named
>>> named.{name}_like(named.zeros(N=2, C=3){arguments}).names
('N', 'C')
"""


class Maker(Protocol):
    def __call__(
        self,
        *size: Size,
        names: NameSpec = None,
        dtype: Any = None,
        backend: str = "numpy",
        device: Any = None,
        requires_grad: bool = False,
        generator: Any = None,
        **sizes: int,
    ) -> Tensor: ...


def shape_and_names(size: Any, names: NameSpec, sizes: Mapping[str, Any]) -> tuple[Shape, Names]:
    """Parse a shape and its names, from sizes by position with ``names``, or sizes by name."""
    if len(size) == 1 and isinstance(size[0], Mapping) and not sizes:
        size, sizes = (), size[0]
    if list(sizes) == ["size"] and isinstance(sizes["size"], Sequence) and not size:
        size, sizes = sizes["size"], {}  # PyTorch's keyword.
    for name, value in sizes.items():
        if value is None or isinstance(value, bool) or names_of(value):
            raise Error(f"{name}= is neither an option here nor the size of a dimension")
    if sizes and (size or names is not None):
        raise Error(f"give sizes either by name, as for {list(sizes)}, or by position, not both")
    shape = parse_shape(tuple(sizes.values()) if sizes else as_tuple(size))
    return shape, parse_names(list(sizes) if sizes else names, len(shape))


def _maker(kind: str) -> Maker:
    def make(
        *size: Size,
        names: NameSpec = None,
        dtype: Any = None,
        backend: str = "numpy",
        device: Any = None,
        requires_grad: bool = False,
        generator: Any = None,
        **sizes: int,
    ) -> Tensor:
        shape, parsed = shape_and_names(size, names, sizes)
        element = dtype_of("float32" if dtype is None else dtype)
        if kind.startswith("rand") and element.kind != "float":
            raise Error(f"{kind} makes real floats, not {element}")
        array = framework_named(backend).create(kind, shape, element, device, generator)
        return assemble(Tensor, array, parsed).requires_grad_(requires_grad)

    make.__name__ = make.__qualname__ = kind
    make.__doc__ = _MAKER_DOC.format(name=kind, values=_VALUES[kind])
    return make


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(input: Any, *args: Any, **options: Any) -> Tensor:
        model = input if isinstance(input, Tensor) else Tensor(input)
        inherited = {"names": model.names, "dtype": model.dtype, "backend": model.backend}
        if options.get("backend", model.backend) == model.backend != "numpy":
            inherited["device"] = getattr(model._data, "device", None)  # A JAX tracer has none.
        given = {key: value for key, value in options.items() if value is not None}
        made = make(model.shape, *args, **inherited | given)
        return assemble(type(model), made._data, made.names)

    like.__name__ = like.__qualname__ = f"{make.__name__}_like"
    like.__doc__ = _LIKE_DOC.format(
        name=make.__name__,
        values=_VALUES[make.__name__],
        arguments=", 7.0" if make is full else "",
    )
    return like


def full(size: Any = None, fill_value: Any = None, **options: Any) -> Tensor:
    """Make a Tensor in which every value is ``fill_value``.

    Args:
        size: The shape. Leave it out to give the sizes by name.
        fill_value: A number. Its type decides the dtype, unless ``dtype`` is given.
        **options: Those of `zeros`, and the sizes by name.

    >>> from tensormatch import named
    >>> named.full((2,), 7.0).tolist(), named.full(7, N=2).tolist()
    ([7.0, 7.0], [7, 7])
    """
    if fill_value is None:
        size, fill_value = None, size
    if fill_value is None or isinstance(fill_value, tuple | list | Mapping):
        raise Error("full needs a fill_value")
    if options.get("dtype") is None:
        options["dtype"] = _default_dtype(fill_value, options.get("backend"))
    requires_grad = options.pop("requires_grad", False)
    made = empty(*([] if size is None else [size]), **options)
    if made.backend == "jax":
        return Tensor(made.array.at[...].set(data_of(fill_value)), made.names).requires_grad_(
            requires_grad
        )
    return made.fill_(fill_value).requires_grad_(requires_grad)


def tensor(
    data: Any,
    names: NameSpec = None,
    *,
    dtype: Any = None,
    backend: str | None = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Copy values into a new Tensor.

    Args:
        data: Numbers in nested lists, an array, or a Tensor, whose names are inherited.
        names: A name or ``None`` for each dimension, or one string that is split at spaces.
        dtype: The element type. By default an array keeps its own, and floats become float32.
        backend: ``"numpy"``, ``"torch"`` or ``"jax"``. By default, that of ``data``.
        device: Where to put the copy.
        requires_grad: Whether PyTorch records gradients for the copy.

    >>> from tensormatch import named
    >>> named.tensor([1.0, 2.0], "N")
    Tensor([1., 2.], shape=(2,), dtype=float32, names=('N',))
    """
    source = Tensor(data)
    if names is not None and (given := split_names(names)):
        parsed = parse_names(given, source.ndim)
        check_destination(source.names, parsed)
        source.names = parsed
    if dtype is None and not is_operand(data):
        dtype = _default_dtype(source.array, backend)
    if backend in (None, source.backend):
        made = source.detach().to(dtype=dtype, device=device, copy=True)
    else:
        values = np.array(
            source.numpy(force=True), None if dtype is None else dtype_of(dtype).to_numpy()
        )
        made = Tensor(framework_named(backend).from_numpy(values, device), source.names)
    return made.requires_grad_(requires_grad)


def _default_dtype(numbers: Any, backend: str | None) -> Any:
    """The type that Python's numbers get in PyTorch; in JAX, integers are 32 bits if they fit."""
    if isinstance(numbers, float):  # Without NumPy, so that `torch.compile` can follow.
        return "float32"
    numbers = np.asarray(numbers)
    if backend == "jax" and numbers.dtype == np.int64 and (numbers.astype("i4") == numbers).all():
        return "int32"
    return {"f": "float32", "c": "complex64"}.get(numbers.dtype.kind, numbers.dtype)


empty, zeros, ones = _maker("empty"), _maker("zeros"), _maker("ones")
rand, randn = _maker("rand"), _maker("randn")
empty_like, zeros_like, ones_like = _like(empty), _like(zeros), _like(ones)
rand_like, randn_like, full_like = _like(rand), _like(randn), _like(full)
