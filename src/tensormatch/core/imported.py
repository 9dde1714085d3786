"""Recognizes another library's objects without importing it."""

import sys
from typing import Any


def is_instance(value: Any, module: str, name: str) -> bool:
    """Whether ``value`` is a ``module.name``. It cannot be, if ``module`` was never imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
