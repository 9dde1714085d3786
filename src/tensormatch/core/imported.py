"""Recognizes another library's objects without importing it."""

import sys
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """If the program has not imported ``module``, ``value`` cannot be of one of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
