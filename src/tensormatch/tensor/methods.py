"""The methods and functions that the table describes."""

import operator
from collections.abc import Callable
from typing import Any

from tensormatch.tensor import rules, table
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.dispatch import Op, apply, is_operand, wrap, writable
from tensormatch.tensor.frameworks import LAZY, framework_of

Method = Callable[..., Any]

_KEEPING = Op("", rules.keeps)
_KEEPING_METHODS = ("astype", "copy", "block_until_ready", "pin_memory", "tril", "triu")
_NUMPY_IN_PLACE = ("fill", "partition", "put", "resize")


def install(cls: type) -> None:
    """Give ``cls`` a method for each operation and operator."""
    methods = {
        name: _method(op) for name, op in (table.OPS | table.IN_PLACE).items() if has_method(op)
    }
    methods |= {f"{name}_": _reshaping(table.OPS[name]) for name in table.RESHAPING_IN_PLACE}
    methods |= {f"__{name}__": _unary(name) for name in table.UNARY_OPERATORS}
    methods |= {f"__{name}__": _binary(name) for name in table.ARITHMETIC + table.COMPARISONS}
    methods |= {f"__r{name}__": _binary(name, reflected=True) for name in table.ARITHMETIC}
    methods |= {
        f"__i{name}__": _binary(name, in_place=True)
        for name in table.ARITHMETIC
        if name != "matmul"
    }
    for name, method in methods.items():
        setattr(cls, name, _titled(method, name, cls.__module__, f"{cls.__name__}.{name}"))


def function(name: str, cls: type, module: str) -> Method:
    """The operation as a function, which also takes plain arrays."""
    op = table.OPS[name]

    def call(*args: Any, **kwargs: Any) -> Any:
        return apply(op, args, kwargs, cls)

    return _titled(call, name, module, name)


def forwarding(name: str, cls: type, module: str) -> Method:
    """One of the methods that `Tensor` defines itself, as a function."""

    def call(input: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(input if isinstance(input, cls) else cls(input), name)(*args, **kwargs)

    _titled(call, name, module, name).__doc__ = getattr(cls, name).__doc__
    return call


def has_method(op: Op) -> bool:
    return "input" in op.places


def _titled(method: Method, name: str, module: str, qualified: str) -> Method:
    method.__name__, method.__module__, method.__qualname__ = name, module, qualified
    method.__doc__ = f"PyTorch's ``{name}`` with dimension names, on any framework."
    return method


def _method(op: Op) -> Method:
    def first(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return apply(op, (self, *args), kwargs, type(self))

    def second(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``x.where(condition, y)`` is ``where(condition, x, y)``."""
        leading = args[0] if args else kwargs.pop(next(iter(op.places)))
        return apply(op, (leading, self, *args[1:]), kwargs, type(self))

    return second if op.places["input"] else first


def _reshaping(op: Op) -> Method:
    # Other Tensors may hold the same array, and reshaping that would leave their names stale.
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        writable(self)
        result = apply(op, (self, *args), kwargs, type(self))
        self._data, self._names = result._data, result._names
        return self

    return method


def _unary(name: str) -> Method:
    function = getattr(operator, name)

    def method(self: Any) -> Any:
        return wrap(function(self.array), self._names, type(self))

    return method


def _binary(name: str, reflected: bool = False, in_place: bool = False) -> Method:
    op, function = table.operator_op(name, in_place)

    def general(self: Any, other: Any) -> Any:
        # Anything else, such as a matcher, gets its own turn.
        if not (is_operand(other) or isinstance(other, int | float | complex | list | tuple)):
            return NotImplemented
        return apply(op, (other, self) if reflected else (self, other), {}, type(self), function)

    def quick(self: Any, other: Any) -> Any:
        """With a number or a twin, nothing needs unifying."""
        cls, data, names, kind = type(self), self._data, self._names, type(other)
        operand = framework_of(data).operand
        if names and kind is cls and other._names == names and type(other._data) is type(data):
            return assemble(cls, function(operand(data), operand(other._data)), names)
        if names and (kind is float or kind is int):
            return assemble(cls, function(operand(data), other), names)
        return general(self, other)

    return general if reflected or in_place or name == "matmul" else quick


def passed_through(tensor: TensorBase, name: str) -> Any:
    """An attribute of the array that has no rule."""
    data, cls = tensor._data, type(tensor)
    # Asking a lazy tensor for an attribute that it lacks must not read its file.
    if not hasattr(np.ndarray if framework_of(data) is LAZY else data, name):
        raise AttributeError(f"{cls.__name__!r} of {tensor.backend} has no attribute {name!r}")
    attribute = getattr(tensor.array, name)
    if not callable(attribute):
        return wrap(attribute, None, cls)

    def method(*args: Any, **kwargs: Any) -> Any:
        in_place = name.endswith("_") or name in _NUMPY_IN_PLACE
        if in_place:
            writable(tensor)
        before = in_place and (tensor.shape, tensor.strides)
        op = _KEEPING if name in _KEEPING_METHODS else table.UNKNOWN
        result = apply(op, (tensor, *args), kwargs, cls, lambda _, *a, **k: attribute(*a, **k))
        if in_place and before != (tensor.shape, tensor.strides):
            tensor._names = (None,) * data.ndim
        return tensor if in_place and isinstance(result, TensorBase) else result

    return method
