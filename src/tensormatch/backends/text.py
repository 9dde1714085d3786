"""Values that have no members: text and code, and those that are compared as they print."""

import re
from datetime import date, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from io import IOBase
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tensormatch.core.imported import is_instance

CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
VALUES = (Number, date, time, timedelta, set, frozenset, slice, Enum)
"""What no tensor holds, but `as_text` spells in full."""
_HANDLES = re.compile(
    r"_thread\..*|threading\..*|weakref\.\w*(Reference|Proxy)Type|mmap\.mmap|zipfile\.ZipFile"
    r"|logging\.\w*Logger|torch\.[\w.]*(ProcessGroup\w*|DeviceMesh|Stream|Event|RemovableHandle)"
    r"|flax\.ids\.FlaxId"
)
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_UNROUNDED = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[])


class Printed(str):
    """The text that stands for a value which may hold numbers, such as a date. It equals it."""

    kind: str
    """The name of that value's class."""

    def __new__(cls, text: str, kind: str = "str") -> "Printed":
        printed = super().__new__(cls, text)
        printed.kind = kind
        return printed

    @classmethod
    def of(cls, value: Any) -> "Printed":
        return cls(str(as_text(value)), type(value).__name__)

    def __eq__(self, other: object) -> bool:
        kind = other.kind if isinstance(other, Printed) else type(other).__name__
        return (kind == "str") == (self.kind == "str") and str(self) == str(as_text(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def is_text_or_code(value: Any) -> bool:
    """Whether ``value`` is ``None``, text, a path, a function, a type, or a set of those.

    A handle, such as an open file or a lock, counts as code.
    """
    if isinstance(value, set | frozenset | tuple):
        return all(map(is_text_or_code, value))
    if isinstance(value, bytes):
        return not _NOT_TEXT.search(value.decode(errors="replace"))
    return not isinstance(value, Enum | Printed) and (
        isinstance(value, (type(None), str, PurePath, np.dtype, np.ufunc, *CODE))
        or is_instance(value, "torch", "dtype")
        or is_handle(value)
    )


def is_handle(value: Any) -> bool:
    """Whether ``value`` is only a way to reach something outside the program's data."""
    if isinstance(value, IOBase):
        return not hasattr(value, "getvalue")
    return _HANDLES.fullmatch(f"{type(value).__module__}.{type(value).__name__}") is not None


def as_text(value: Any) -> str | None:
    """Text that is equal for equal values of a kind that has no members. ``None`` stays."""
    if isinstance(value, Enum):
        return f"{type(value).__name__}({value.value})"
    if value is None or isinstance(value, str | PurePath):
        return None if value is None else str(value)
    if _is_wrapped_constant(value):
        return f"{type(value).__name__}({value.args[0]})"
    if isinstance(value, set | frozenset):
        items = (item.tolist() if hasattr(item, "tolist") else item for item in value)
        return "{" + ", ".join(sorted(map(repr, items))) + "}"
    if isinstance(value, Decimal):
        return repr(value.normalize(_UNROUNDED))
    if isinstance(value, CODE) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if is_handle(value):
        return type(value).__name__
    return hex(value) if type(value) is int else repr(value)  # Python prints no huge decimals.


def is_printed(value: Any) -> bool:
    """Whether ``value`` is compared whole, by its text, since that shows all it holds."""
    is_storage = is_instance(value, "torch", "UntypedStorage")
    return isinstance(value, VALUES) or is_storage or _is_wrapped_constant(value)


def _is_wrapped_constant(value: Any) -> bool:
    """Whether ``value`` is an exception that a pickle could not tell from an enum's member."""
    is_bare = isinstance(value, BaseException) and not vars(value)
    return is_bare and len(value.args) == 1 and isinstance(value.args[0], int | str)
