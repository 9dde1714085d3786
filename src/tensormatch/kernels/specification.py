"""What a user asks of `check_kernel`, checked and parsed into a `Specification`."""

import ast
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from tensormatch.check.options import Options
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error

Sizes = Mapping[str, int]

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_SETTINGS = "dtype", "device"
"""What an input's callable may ask for besides sizes."""
_AS_GIVEN = "to pass a string or a function as it is, return it from a lambda"


class Axis:
    """The length of one axis of an input, as arithmetic on sizes: ``S``, ``H*G`` or ``E+1``."""

    def __init__(self, text: str) -> None:
        self.names: list[str] = []
        try:
            self._length = self._compiled(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise Error(
                f"cannot read the axis {text!r}: "
                "an axis is made of names, whole numbers, +, -, * and //"
            ) from None

    def length(self, sizes: Sizes) -> int:
        """The length at these sizes. It is negative if there is none."""
        try:
            return self._length(sizes)
        except ZeroDivisionError:
            return -1

    def _compiled(self, node: ast.expr) -> Callable[[Sizes], int]:
        match node:
            case ast.Name(name):
                self.names.append(name)
                return lambda sizes: sizes[name]
            case ast.Constant(int(number)) if not isinstance(number, bool):
                return lambda sizes: number
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                first, second = self._compiled(left), self._compiled(right)
                return lambda sizes: _OPERATORS[type(sign)](first(sizes), second(sizes))
        raise ValueError(node)


@dataclass(frozen=True)
class Drawn:
    """An input of random floats, given by its axes."""

    axes: tuple[Axis, ...]

    @property
    def names(self) -> list[str]:
        return [name for axis in self.axes for name in axis.names]

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(axis.length(sizes) for axis in self.axes)


@dataclass(frozen=True)
class Built:
    """An input that the user's callable builds."""

    build: Callable[..., Any]
    names: tuple[str, ...]
    """Its parameters that are sizes, ``dtype`` or ``device``."""


@dataclass(frozen=True)
class Given:
    """An input that is the same in every case."""

    value: Any
    names: tuple[str, ...] = ()


Input = Drawn | Built | Given


@dataclass(frozen=True)
class Specification:
    """The arguments of `check_kernel`."""

    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: dict[str, Input]
    typical: dict[str, int]
    listed: dict[str, list[int]]
    """The only sizes allowed, for the axes that have such a list."""
    dtypes: list[DType]
    grad: bool
    mutates: list[str]
    seed: int
    options: Options

    @property
    def drawn(self) -> dict[str, Drawn]:
        return {label: each for label, each in self.inputs.items() if isinstance(each, Drawn)}


def specify(
    kernel: Any,
    reference: Any,
    inputs: Any,
    sizes: Any,
    *,
    dtype: Any,
    grad: Any,
    mutates: Any,
    seed: Any,
    options: Options,
) -> Specification:
    """Check the arguments of `check_kernel`. Raises an `Error` that names a bad one."""
    for role, function in {"kernel": kernel, "reference": reference}.items():
        if not callable(function):
            raise Error(f"the {role} must be a function or a module, not a {_kind(function)}")
    if not isinstance(grad, bool):
        raise Error(f"grad must be True or False, not {grad!r}")
    if not _is_whole(seed, least=0):
        raise Error(f"the seed must be a whole number of 0 or more, not {seed!r}")
    if options.baseline is not None:
        raise Error("check_kernel takes no baseline: the reference is run in each dtype for that")
    if options.map is not None:
        raise Error("check_kernel takes no map: let the reference return what the kernel should")
    if options.wants_copies:  # As it does in `compare`, close=False asks for equal values.
        options = options._replace(rtol=0.0, atol=0.0)
    typical, listed = _read_sizes({} if sizes is None else sizes)
    parsed = _read_inputs(inputs, typical)
    return Specification(
        kernel=kernel,
        reference=reference,
        inputs=parsed,
        typical=typical,
        listed=listed,
        dtypes=_read_dtypes(dtype),
        grad=grad,
        mutates=_read_mutates(mutates, parsed),
        seed=int(seed),
        options=options,
    )


def _read_sizes(sizes: Any) -> tuple[dict[str, int], dict[str, list[int]]]:
    if not isinstance(sizes, Mapping):
        raise Error(f"sizes must be a dict such as {{'N': 100}}, not a {_kind(sizes)}")
    typical, listed = {}, {}
    for name, size in sizes.items():
        if not isinstance(name, str) or not name.isidentifier() or name in _SETTINGS:
            raise Error(f"{name!r} cannot be the name of a size")
        is_list = isinstance(size, list | tuple | range)
        allowed = list(size) if is_list else [size]
        if not (allowed and _is_whole(allowed[0], 1) and all(_is_whole(n, 0) for n in allowed)):
            raise Error(
                f"the size {name} must be a positive whole number, or a list of whole numbers "
                f"that starts with one, not {size!r}"
            )
        typical[name] = int(allowed[0])
        if is_list:
            listed[name] = list(dict.fromkeys(map(int, allowed)))
    return typical, listed


def _read_inputs(inputs: Any, typical: Sizes) -> dict[str, Input]:
    if not isinstance(inputs, Mapping) or not all(isinstance(label, str) for label in inputs):
        raise Error(f"inputs must be a dict by label, such as {{'x': 'M N'}}, not {_kind(inputs)}")
    if not inputs:
        raise Error("inputs is empty, so there is nothing to run the kernel on")
    parsed: dict[str, Input] = {}
    for label, value in inputs.items():
        try:
            if isinstance(value, str):
                parsed[label] = _drawn(value, typical)
            else:
                parsed[label] = _built(value, typical) if callable(value) else Given(value)
        except Error as error:
            raise Error(f"the input {label!r}: {error}") from None
    used = {name for each in parsed.values() for name in each.names}
    if unused := [name for name in typical if name not in used]:
        raise Error(f"no input uses the size {unused[0]}")
    return parsed


def _drawn(text: str, typical: Sizes) -> Drawn:
    joined = re.sub(r" ?([-+*/]) ?", r"\1", " ".join(text.replace(",", " ").split()))
    drawn = Drawn(tuple(map(Axis, joined.split())))
    if unknown := [name for name in drawn.names if name not in typical]:
        raise Error(f"sizes has no {unknown[0]}; {_AS_GIVEN}")
    if min(drawn.shape(typical), default=1) < 1:
        raise Error(f"{text!r} has no values at the typical sizes")
    return drawn


def _built(build: Callable[..., Any], typical: Sizes) -> Built:
    try:
        parameters = inspect.signature(build).parameters
    except (TypeError, ValueError):
        raise Error(f"the parameters of {build!r} cannot be read; {_AS_GIVEN}") from None
    names = []
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in typical or name in _SETTINGS:
            names.append(name)
        elif parameter.default is parameter.empty:
            known = ", ".join([*typical, *_SETTINGS])
            raise Error(f"its parameter {name} is none of {known}; {_AS_GIVEN}")
    return Built(build, tuple(names))


def _read_dtypes(dtype: Any) -> list[DType]:
    listed = dtype if isinstance(dtype, list | tuple) else [dtype]
    if not listed or dtype is None:
        raise Error(f"dtype must be a float type or a list of them, not {dtype!r}")
    dtypes = list(dict.fromkeys(map(dtype_of, listed)))
    for each in dtypes:
        if each.kind != "float" or not 8 <= each.bits <= 64:
            raise Error(f"dtype must be a float type, not {each}; a callable builds other inputs")
    return dtypes


def _read_mutates(mutates: Any, inputs: Mapping[str, Input]) -> list[str]:
    is_many = isinstance(mutates, Iterable) and not isinstance(mutates, str)
    labels = list(mutates) if is_many else [mutates]
    for label in labels:
        if not isinstance(label, str) or label not in inputs:
            raise Error(f"mutates names {label!r}, but the inputs are {', '.join(inputs)}")
    return [label for label in inputs if label in labels]


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _kind(value: Any) -> str:
    return type(value).__name__
