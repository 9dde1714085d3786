"""The three forms of ``inputs``: one argument, a tuple of arguments, or a mapping of keywords."""

from collections.abc import Callable, Mapping
from typing import Any


def called(function: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return function(**inputs)
    return function(*inputs) if isinstance(inputs, tuple) else function(inputs)
