"""How every operation runs: find the names, unwrap, call the framework, wrap."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.names import Names, position, positions
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import NUMPY, Framework, find_framework, framework_of
from tensormatch.tensor.name_rules import check_destination
from tensormatch.tensor.ops.portable import Selection

Rule = Callable[["Call"], Names | None]
"""A name rule: it replaces the names in a call with positions, and returns the result's names."""

_NUMPY_KEYWORDS = {"dim": "axis", "dims": "axes", "keepdim": "keepdims"}
_ABSENT = 1 << 30


class Op:
    """An operation: its name rule, where its arguments are, and its code for NumPy and JAX.

    ``parameters`` are read from ``portable`` unless given, as words. ``dim=axis1`` says that the
    function's keyword for what rules call ``dim`` is ``axis1``.
    """

    __slots__ = ("defaults", "in_place", "keywords", "name", "places", "portable", "rule")

    def __init__(
        self,
        name: str,
        rule: Rule,
        portable: Any = None,
        parameters: str = "input",
        in_place: bool = False,
        **defaults: Any,
    ) -> None:
        self.name, self.rule, self.portable, self.in_place = name, rule, portable, in_place
        words = parameters.split()
        if portable is not None:  # `inspect` would take longer than the rest of the import.
            plain = portable
            while hasattr(plain, "__wrapped__"):
                plain = plain.__wrapped__
            words = list(plain.__code__.co_varnames[1 : plain.__code__.co_argcount])
            defaults = dict(zip(words[::-1], (plain.__defaults__ or ())[::-1], strict=False))
        self.defaults = defaults
        self.places = {word.partition("=")[0]: at for at, word in enumerate(words)}
        self.keywords = _NUMPY_KEYWORDS | dict(word.split("=") for word in words if "=" in word)


class Call:
    """One use of an operation. Rules read and replace its arguments by parameter name."""

    __slots__ = ("args", "cls", "foreign", "framework", "kwargs", "op")

    def __init__(self, op: Op, args: Any, kwargs: dict[str, Any], cls: Any, foreign: bool) -> None:
        self.op = op
        self.args = list(args)
        self.kwargs = kwargs
        self.cls = cls
        """The most derived class among the Tensors, which the result gets."""
        self.foreign = foreign
        """Whether the user called a framework's function, whose conventions then hold."""
        self.framework: Framework | None = None

    def get(self, parameter: str) -> Any:
        at = self.op.places.get(parameter, _ABSENT)
        if at < len(self.args):
            return self.args[at]
        if self.kwargs and (keyword := self._keyword(parameter)):
            return self.kwargs[keyword]
        return self.op.defaults.get(parameter)

    def set(self, parameter: str, value: Any) -> None:
        """Replace an argument, if it was given."""
        at = self.op.places.get(parameter, _ABSENT)
        if at < len(self.args):
            self.args[at] = value
        elif keyword := self._keyword(parameter):
            self.kwargs[keyword] = value

    def rewrite(self, *args: Any) -> None:
        """Replace every argument but ``out``."""
        self.args = list(args)
        self.kwargs = {"out": self.kwargs["out"]} if "out" in self.kwargs else {}

    def _keyword(self, parameter: str) -> str | None:
        if parameter in self.kwargs:
            return parameter
        other = self.op.keywords.get(parameter)
        return other if other in self.kwargs else None

    def names(self, parameter: str = "input") -> Names:
        return names_of(self.get(parameter))

    def operands(self) -> list[Any]:
        """The arrays and Tensors that the operation reads."""
        given = [*self.args, *[value for key, value in self.kwargs.items() if key != "out"]]
        return [value for value in given if is_operand(value)]

    def dim(self, names: Names, parameter: str = "dim") -> int:
        """Find the position of the dimension in ``parameter``, and put it in place of a name."""
        at = position(names, self.get(parameter))
        self.set(parameter, at)
        return at

    def dims(self, names: Names, parameter: str = "dim") -> tuple[int, ...] | None:
        """Like `dim`, for one or more dimensions. Returns ``None`` if none was given."""
        given = self.get(parameter)
        if given is None:
            return None
        if type(given) is str and given in names:
            at = names.index(given)
            self.set(parameter, at)
            return (at,)
        found = positions(names, given)
        several = len(found) != 1 or isinstance(given, tuple | list)
        self.set(parameter, found if several else found[0])
        return found

    def unwrap(self, value: Any) -> Any:
        """Replace each Tensor in an argument with its array, and note its class and framework."""
        kind = type(value)
        if kind is int or value is None:
            return value
        if isinstance(value, TensorBase):
            if kind is not self.cls and issubclass(kind, self.cls):
                self.cls = kind
            framework = framework_of(value._data)
            value = value._data
        elif kind is tuple or kind is list:
            return kind([self.unwrap(item) for item in value])
        else:
            framework = find_framework(value) or NUMPY
            if framework is NUMPY:  # The others take NumPy's scalars and indices as they are.
                return value
        if self.framework is not framework:
            self.framework = _shared(self.framework or framework, framework)
        return framework.operand(value)


def apply(
    op: Op, args: Any, kwargs: dict[str, Any], cls: Any, function: Callable[..., Any] | None = None
) -> Any:
    """Run ``op``, or a framework's ``function`` under its rule. Results are of class ``cls``."""
    call = Call(op, args, kwargs, cls, function is not None)
    names = op.rule(call)
    in_place = op.in_place or ("inplace" in op.places and call.get("inplace"))
    out = call.get("input" if in_place else "out")
    destinations = () if out is None else out if isinstance(out, tuple | list) else (out,)
    for destination in destinations:
        writable(destination)
        if names is not None:
            check_destination(names_of(destination), names)
    arrays = [call.unwrap(value) for value in call.args]
    options = call.kwargs and {key: call.unwrap(value) for key, value in call.kwargs.items()}
    if function is None:
        result = (call.framework or NUMPY).run(op, arrays, options)
    else:
        result = function(*arrays, **options)
    if out is None or result is NotImplemented:
        return wrap(result, names, call.cls)
    for destination in destinations:
        if isinstance(destination, TensorBase):
            destination._names = _fitting(names or destination._names, destination._data)
    return destinations[0] if len(destinations) == 1 else out


def wrap(result: Any, names: Names | None, cls: Any) -> Any:
    """``result`` with a Tensor around each of its arrays."""
    if type(result) is np.ndarray or find_framework(result) is not None:
        if isinstance(result, np.generic):
            result = np.asarray(result)
        return assemble(cls, result, _fitting(names, result))
    if not isinstance(result, tuple | list) or not any(map(_may_hold_arrays, result)):
        return result
    items = [wrap(item, names, cls) for item in result]
    if type(result) is tuple or type(result) is list:
        return type(result)(items)
    if type(result).__module__ == "torch.return_types":
        return Selection(*items) if hasattr(result, "indices") else type(result)(items)
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)


def names_of(value: Any) -> Names:
    """The names of a Tensor. A plain array's are all ``None``, and a number has none."""
    if isinstance(value, TensorBase):
        return value._names
    if isinstance(value, tuple | list):
        return (None, *(names_of(value[0]) if value else ()))
    return (None,) * getattr(value, "ndim", 0)


def data_of(value: Any) -> Any:
    return value._data if isinstance(value, TensorBase) else value


def is_operand(value: Any) -> bool:
    return isinstance(value, TensorBase) or find_framework(value) is not None


def writable(value: Any) -> Any:
    data = data_of(value)
    return framework_of(data).writable(data)


def _may_hold_arrays(item: Any) -> bool:
    return isinstance(item, tuple | list) or find_framework(item) is not None


def _fitting(names: Names | None, array: Any) -> Names:
    """``names`` if they fit the array's rank, and else none: a rule may not know every overload."""
    return names if names is not None and len(names) == array.ndim else (None,) * array.ndim


def _shared(a: Framework, b: Framework) -> Framework:
    if a.name != b.name and "torch" in (a.name, b.name):
        raise Error(f"cannot combine a {a.name} tensor with a {b.name} one; convert one of them")
    return b if b.name == "jax" else a
