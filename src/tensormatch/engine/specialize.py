"""Rebuilds the rules, and a loop that calls them, for one compiler and one set of traits."""

from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

from tensormatch.engine import rules

_RULES = [
    value
    for name, value in vars(rules).items()
    if isinstance(value, FunctionType) and name != "__annotate__"  # Python 3.14 adds that one.
]


def specialize(
    names: Mapping[str, Any],
    compile: Callable[[FunctionType], Any] = lambda function: function,
    functions: Iterable[Callable[..., Any]] = (),
    constant: Callable[[Any], Any] = lambda value: value,
) -> dict[str, Any]:
    """One namespace with a compiled copy of every rule and of each of ``functions``.

    The copies see each other, and ``names``, as their globals. Names in capitals are constants,
    and go through ``constant``.
    """
    originals: list[Any] = [*_RULES, *functions]
    scope: dict[str, Any] = {}
    for original in originals:
        scope |= original.__globals__
    scope |= names
    scope |= {name: constant(value) for name, value in scope.items() if name.isupper()}
    for original in originals:
        copy = FunctionType(original.__code__, scope)
        copy.__annotations__ = original.__annotations__
        scope[original.__name__] = compile(copy)
    return scope
