"""The one walk over containers: `leaves` flattens any operand into its leaves, by path."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensormatch.backends import members_of, tensor_of
from tensormatch.backends.numbers import numbers_view
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View

MAX_DEPTH = 100
_BUILT_IN = dict, list, tuple


class Unreadable(NamedTuple):
    """An array whose values cannot be read. That is an error only if it is to be compared."""

    error: Error


class Other(NamedTuple):
    """A leaf that is not a tensor, such as a string or an empty dict. ``==`` compares it."""

    value: Any


Leaf = View | Other | Unreadable
Leaves = dict[str, Leaf]
Files = dict[str, Any]
"""The `TensorMap`s in an operand, by path. An operand that is itself one has the path ``""``."""


def leaves(value: Any, root: str = "", files: Files | None = None) -> Leaves:
    """Every leaf under ``value``, by its path: ``root`` and its keys, joined with dots.

    Each `TensorMap` on the way is also added to ``files``, if that is given.
    """
    found: Leaves = {}
    _collect(value, root, 0, found, {} if files is None else files)
    return found


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container, or ``None`` for anything else."""
    if type(value) in _BUILT_IN:
        return value.items() if type(value) is dict else enumerate(value)
    if is_tensor_map(value):
        return value.views().items()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [
            (field.name, getattr(value, field.name))
            for field in dataclasses.fields(value)
            if hasattr(value, field.name)
        ]
    return None


def is_tensor_map(value: Any) -> Any:
    """Whether ``value`` is a `TensorMap`, whose class lies in a higher package."""
    return hasattr(type(value), "views") and hasattr(value, "skipped")


def _collect(value: Any, path: str, depth: int, found: Leaves, files: Files) -> None:
    leaf: Leaf | None
    try:
        leaf = tensor_of(value)
    except Error as error:
        leaf = Unreadable(error)
    if leaf is None:
        members = value if type(value) in _BUILT_IN else members_of(value)
        if members is not value:
            return _collect(members, path, depth, found, files)
        if depth == MAX_DEPTH:
            raise Error(f"containers nest over {MAX_DEPTH} deep, or hold themselves: {path[:60]}")
        if is_tensor_map(value):
            files[path] = value
        before = len(found)
        for key, item in children(value) or ():
            _collect(item, joined(path, key), depth + 1, found, files)
        if len(found) > before:
            return None
        leaf = _other(value, depth)
    if path in found:
        raise Error(f"two values have the path {path!r}")
    found[path] = leaf
    return None


def _other(value: Any, depth: int) -> Leaf:
    """The leaf for a value that is neither a tensor nor a container with anything in it."""
    if depth == 0 and isinstance(value, os.PathLike):
        raise Error(
            f"{value} is a path; to compare the file's tensors, pass tensormatch.load(path)"
        )
    if is_tensor_map(value) and "path" in value.metadata:
        raise Error(f"{value.metadata['path']} holds no tensors, so there is nothing to compare")
    if isinstance(value, Mapping):
        return Other({})
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return numbers_view([]) or Other(value)
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return Unreadable(Error(f"cannot read the values of a {type(value).__name__}; convert it"))
    return Other(value)
