"""Finds the PyTorch module behind a user's callable, without importing PyTorch."""

from functools import partial
from typing import Any

from tensormatch.core.imported import is_instance


def module_behind(function: Any) -> Any:
    """The PyTorch module that a callable is, or whose method it is; otherwise ``None``."""
    while isinstance(function, partial):
        function = function.func
    if is_instance(function, "torch.nn", "Module"):
        return function
    owner = getattr(function, "__self__", None)
    return owner if is_instance(owner, "torch.nn", "Module") else None
