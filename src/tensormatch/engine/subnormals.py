"""Keeps subnormal numbers from being read as zero while values are compared.

`torch.set_flush_denormal`, and loading a library that was built with ``-ffast-math``, set a mode
of the calling thread in which they are. Threads inherit it.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LEAST_NORMAL = sys.float_info.min


def are_flushed() -> bool:
    """Whether this thread's arithmetic takes subnormal numbers for zero."""
    return not _LEAST_NORMAL / 2


def kept(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run ``function`` with subnormals, and then put the thread's mode back."""

    @wraps(function)
    def with_subnormals(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if _LEAST_NORMAL / 2:
            return function(*arguments, **keywords)
        with _unflushed():
            return function(*arguments, **keywords)

    return with_subnormals


@contextmanager
def _unflushed() -> Iterator[None]:
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)
        try:
            yield
        finally:
            torch.set_flush_denormal(True)
    elif sys.platform == "linux":
        libm, saved = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libm.fegetenv(saved)
        libm.fesetenv(ctypes.c_void_p(-1))  # FE_DFL_ENV
        try:
            yield
        finally:
            libm.fesetenv(saved)
    else:
        yield
