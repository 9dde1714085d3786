"""Shows the options in the signature and the help of each function that takes them."""

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, TypeVar

from tensormatch.check.options import DEFAULTS, OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])


def takes_options(
    defaults: Mapping[str, Any] | None = None, without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """A decorator for a function whose last parameter is ``**options``.

    It lists each option in the function's signature, which `help` and completion read, and adds
    their descriptions and examples to its docstring. It does not wrap the function.

    Args:
        defaults: The function's own defaults, where they differ from those of `Options`.
        without: The options that the function refuses.
    """
    names = tuple(name for name in OPTIONS if name not in without)
    values = DEFAULTS._replace(**(defaults or {}))
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [inspect.Parameter(name, keyword, default=getattr(values, name)) for name in names]

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        vars(function)["__signature__"] = signature.replace(parameters=own + options)
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{_help(names)}"
        return function

    return decorate


def _help(names: tuple[str, ...]) -> str:
    lines = ["Options:", *map(_description, names), ""]
    lines += ["An example of each option:", "", ">>> import numpy as np, tensormatch as tm"]
    lines += [f">>> {line}" for name in names for line in OPTIONS[name].example.splitlines()]
    return "\n".join(lines)


@cache
def _description(name: str) -> str:
    text = f"{name}: {OPTIONS[name].doc}"
    return textwrap.fill(text, 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
