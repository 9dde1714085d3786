"""Generates the methods of `Tensor` and the functions of `named` from the table."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensormatch.core.names import unify
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import LAZY, framework_of
from tensormatch.tensor.ops import docstrings, rules, table
from tensormatch.tensor.ops.dispatch import Op, apply, is_operand, wrap, writable

Method = Callable[..., Any]

_KEEPING = Op("", rules.keeps)
_KEEPING_METHODS = ("astype", "copy", "block_until_ready", "pin_memory", "tril", "triu")
_NUMPY_IN_PLACE = ("fill", "partition", "put", "resize")


def install(cls: type) -> None:
    """Give ``cls`` a method for each operation and operator.

    The methods hold an operation's name and not the `Op`, which `torch.compile` can follow from
    a module but not from a closure.
    """

    def add(name: str, method: Method, doc: str) -> None:
        setattr(cls, name, _labeled(method, cls.__module__, f"{cls.__name__}.{name}", doc))

    for name, op in table.ALL.items():
        if has_method(op):
            add(name, _method(name), docstrings.of_operation(op, as_method=True))
    for name in table.RESHAPING_IN_PLACE:
        add(
            f"{name}_", _reshaping(name), f"Make this Tensor the result of `{name}`, and return it."
        )
    for name in table.UNARY_OPERATORS:
        add(
            f"__{name}__",
            _unary(name),
            f"Apply the array's ``{name}`` operator, and keep the names.",
        )
    for name, op in table.OPERATORS.items():
        add(f"__{name}__", _binary(name), docstrings.of_operator(op))
        if name in table.ARITHMETIC:
            add(f"__r{name}__", _binary(name, reflected=True), docstrings.of_operator(op))


def function(name: str, cls: type, module: str) -> Method:
    """Build an operation's function in `named`, which also takes plain arrays."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return apply(table.ALL[name], args, kwargs, cls)

    return _labeled(call, module, name, docstrings.of_operation(table.ALL[name], as_method=False))


def forwarding(name: str, cls: type, module: str) -> Method:
    """Build the function in `named` for a method that `Tensor` defines by hand."""

    def call(input: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(input if isinstance(input, cls) else cls(input), name)(*args, **kwargs)

    return _labeled(call, module, name, getattr(cls, name).__doc__)


def has_method(op: Op) -> bool:
    return "input" in op.places


def _labeled(method: Method, module: str, qualified_name: str, doc: str | None) -> Method:
    method.__name__, method.__qualname__ = qualified_name.rpartition(".")[2], qualified_name
    method.__module__, method.__doc__ = module, doc
    return method


def _method(name: str) -> Method:
    def first(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return apply(table.ALL[name], (self, *args), kwargs, type(self))

    def second(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``x.where(condition, y)`` is ``where(condition, x, y)``."""
        leading = args[0] if args else kwargs.pop(next(iter(table.ALL[name].places)))
        return apply(table.ALL[name], (leading, self, *args[1:]), kwargs, type(self))

    def reducing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Skip dispatch for a reduction over one name, such as ``x.sum("C")``."""
        names = self._names
        if kwargs or len(args) != 1 or type(args[0]) is not str or args[0] not in names:
            return first(self, *args, **kwargs)
        at, framework = names.index(args[0]), framework_of(self._data)
        result = framework.run(table.ALL[name], [framework.operand(self._data), at], {})
        return wrap(result, names[:at] + names[at + 1 :], type(self))

    op = table.ALL[name]
    if op.rule is rules.reduces and op.places["dim"] == 1:
        return reducing
    return second if op.places["input"] else first


def _reshaping(name: str) -> Method:
    # Other Tensors may hold the same array, and reshaping that would leave their names stale.
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        writable(self)
        result = apply(table.ALL[name], (self, *args), kwargs, type(self))
        self._data, self._names = result._data, result._names
        return self

    return method


def _unary(name: str) -> Method:
    function = getattr(operator, name)

    def method(self: Any) -> Any:
        return wrap(function(self.array), self._names, type(self))

    return method


def _binary(name: str, reflected: bool = False) -> Method:
    function = getattr(operator, f"__{name}__")

    def general(self: Any, other: Any) -> Any:
        # Anything else, such as a matcher, gets its own turn.
        if not (is_operand(other) or isinstance(other, int | float | complex | list | tuple)):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return apply(table.OPERATORS[name], operands, {}, type(self), function)

    def quick(self: Any, other: Any) -> Any:
        """Skip dispatch for a number, or for a Tensor of the same class and array type."""
        cls, data, names, kind = type(self), self._data, self._names, type(other)
        operand = framework_of(data).operand
        if names and kind is cls and type(other._data) is type(data):
            names = unify(names, other._names)
            return assemble(cls, function(operand(data), operand(other._data)), names)
        if names and (kind is float or kind is int):
            return assemble(cls, function(operand(data), other), names)
        return general(self, other)

    return general if reflected or table.OPERATORS[name].in_place or name == "matmul" else quick


def passed_through(tensor: TensorBase, name: str) -> Any:
    """Look up an attribute that `Tensor` lacks on its array, and wrap the arrays that it gives."""
    data, cls = tensor._data, type(tensor)
    # Asking a lazy tensor for an attribute that it lacks must not read its file.
    if not hasattr(np.ndarray if framework_of(data) is LAZY else data, name):
        raise AttributeError(f"{cls.__name__!r} of {tensor.backend} has no attribute {name!r}")
    array = tensor.array
    if not framework_of(array).has_method(array, name):
        return wrap(getattr(array, name), None, cls)

    def method(*args: Any, **kwargs: Any) -> Any:
        in_place = name.endswith("_") or name in _NUMPY_IN_PLACE
        if in_place:
            writable(tensor)
        before = in_place and (tensor.shape, tensor.strides)
        op = _KEEPING if name in _KEEPING_METHODS else table.UNKNOWN
        attribute = getattr(array, name)
        result = apply(op, (tensor, *args), kwargs, cls, lambda _, *a, **k: attribute(*a, **k))
        if in_place and before != (tensor.shape, tensor.strides):
            tensor._names = (None,) * data.ndim
        return tensor if in_place and isinstance(result, TensorBase) else result

    return method
