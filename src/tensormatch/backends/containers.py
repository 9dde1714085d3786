"""The one walk over containers: `walk` flattens any operand into its leaves, by path."""

import os
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from numbers import Number
from typing import Any, NamedTuple

from tensormatch.backends import contents_of, tensor_of
from tensormatch.backends.meaning import meaning_of
from tensormatch.backends.members import (
    Members,
    as_text,
    attributes_of,
    captured_by,
    children,
    hidden_state,
    is_array,
    is_closed,
    is_model,
    is_tensor_map,
    is_text_or_code,
    is_wrapper,
    members,
)
from tensormatch.backends.numbers import Numbers, numbers_view
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import View

MAX_DEPTH = 100
MAX_ATTRIBUTES = 1_000_000
"""Objects that all refer to each other have more paths than could ever be followed."""


class Unreadable(NamedTuple):
    """An array whose values cannot be read. That is an error only if it is to be compared."""

    error: Error


class Other(NamedTuple):
    """A leaf that is not a tensor, such as a string or an empty dict. ``==`` compares it."""

    value: Any


class RequiredKind(str):
    """The class of a file's object that holds no tensor but is no text, and so needs a partner."""


class Printed(str):
    """The text that stands for a value which is neither text nor code, such as a date."""

    kind: str
    """The name of that value's class."""


Leaf = View | Other | Unreadable
Leaves = dict[str, Leaf]


class Walk(NamedTuple):
    """Everything in one operand, by path. The operand itself has the path ``""``."""

    leaves: Leaves
    """What must have a partner on the other side."""
    details: dict[str, Any]
    """What is compared where both sides have it, since a dict or file has no place for it.

    These are the text in objects' attributes, static data, and what `meaning_of` an array finds.
    Each is text, ``None``, Python's numbers or a `View`.
    """
    files: dict[str, Any]
    """The `TensorMap`s."""
    wrappers: dict[str, Any]
    """The wrapper subclasses of PyTorch's tensor, whose inner tensors are among the leaves."""
    arrays: dict[str, type]
    """The class of each array, and of each mapping or sequence that can be given attributes."""
    objects: dict[str, type]
    """The class of each object that is no container, and is known only by its attributes."""


def walk(value: Any, root: str = "", *, bookkeeping: bool = True) -> Walk:
    """Open every container, pytree, wrapper and object under ``value`` that holds tensors.

    Paths are ``root`` and the keys, joined with dots. Without ``bookkeeping``, an object's
    attributes give only their arrays, and not their plain numbers or the models they refer to.
    A `Walk` stands for the operand that it was made from.
    """
    if isinstance(value, Walk):
        return Walk._make(map(dict, value))
    walker = _Walker(bookkeeping)
    walker.visit(value, root, 0, _Role.ITEM)
    return walker.found


def leaves(value: Any, root: str = "", *, bookkeeping: bool = True) -> Leaves:
    """The leaves that `walk` finds."""
    return walk(value, root, bookkeeping=bookkeeping).leaves


class _Role(Enum):
    """How a value was reached, in the order of `Members`' fields. It passes down to its members."""

    ITEM = auto()
    ATTRIBUTE = auto()
    STATIC = auto()


class _Walker:
    def __init__(self, bookkeeping: bool) -> None:
        self.found = Walk({}, {}, {}, {}, {}, {})
        self.bookkeeping = bookkeeping
        self.around: set[tuple[int, bool]] = set()
        """The objects that hold the current one, which it may refer back to."""
        self.attributes = 0

    def visit(self, value: Any, path: str, depth: int, role: _Role) -> None:
        if depth > MAX_DEPTH:
            raise Error(f"containers nest over {MAX_DEPTH} deep, or hold themselves: {path[:60]}")
        if role is not _Role.ITEM and self._leads_back(value, path, role):
            return
        array = _as_array(value)
        if array is None:
            self._open(value, path, depth, role)
            return
        if isinstance(array, View | Unreadable):
            self._add(path, array, role)
            self.found.arrays[path] = type(value)
        else:
            self.visit(array, path, depth + 1, role)
        if not isinstance(array, Unreadable) and (meaning := meaning_of(value)):
            static = [(f"@{name}", held) for name, held in meaning.items()]
            self._enter(value, Members(static=static), path, depth, role)

    def _leads_back(self, value: Any, path: str, role: _Role) -> bool:
        self.attributes += 1
        if self.attributes > MAX_ATTRIBUTES:
            raise Error(f"objects lead to over {MAX_ATTRIBUTES:,} attributes, as at {path[:60]}")
        return (id(value), role is _Role.STATIC) in self.around

    def _open(self, value: Any, path: str, depth: int, role: _Role) -> None:
        """Add the members of ``value`` or, if it has none, ``value`` itself."""
        found, held = self.found, _members(value, role)
        if is_tensor_map(value):
            found.files[path] = value
        elif is_wrapper(value):
            found.wrappers[path] = value
        elif held is not None and held.attributes and held.items == ():
            found.objects[path] = type(value)
        elif isinstance(value, Mapping | Sequence) and hasattr(value, "__dict__"):
            found.arrays[path] = type(value)
        before = len(found.leaves)
        if held is not None:
            self._enter(value, held, path, depth, role)
        if role is _Role.ITEM:
            if len(found.leaves) == before and not _has_details(value, held, depth):
                self._add(path, _other(value, depth) if held is None else _empty(value), role)
        elif is_model(value) or (held is None and _is_number(value, role)):
            self._add(path, Other(value), role)
        elif role is _Role.ATTRIBUTE and held is None and not is_text_or_code(value):
            self._add(path, Other(_printed(value)), role)
        elif held is None:
            found.details[path] = as_text(value) if is_text_or_code(value) else _printed(value)
            captured = captured_by(value).items()
            others = [pair for pair in captured if (id(pair[1]), False) not in self.around]
            self._enter(value, Members(static=others), path, depth, role)
        elif len(found.leaves) == before and role is _Role.ATTRIBUTE and held.static:
            self._add(path, Other(type(value).__name__), role)  # Its state alone needs no partner.
        elif len(found.leaves) == before:  # Or a member on one side only would go unnoticed.
            found.details[path] = str(sorted(str(key) for key, _ in held.items))

    def _enter(self, value: Any, held: Members, path: str, depth: int, role: _Role) -> None:
        mark = id(value), role is _Role.STATIC
        self.around.add(mark)
        for group, own_role in zip(held, _Role, strict=True):
            inner = own_role if own_role.value > role.value else role
            for position, (key, item) in enumerate(group):
                if type(key) not in (str, int) and is_array(key):  # As in an optimizer's state.
                    self.visit(key, f"{joined(path, position)}@key", depth + 1, _Role.STATIC)
                    key = position
                attached = own_role is _Role.STATIC and key.startswith("@")
                self.visit(item, path + key if attached else joined(path, key), depth + 1, inner)
        self.around.discard(mark)

    def _add(self, path: str, leaf: Leaf, role: _Role) -> None:
        if role is _Role.STATIC and isinstance(leaf, View):
            self.found.details[path] = leaf.listed if isinstance(leaf, Numbers) else leaf
        elif role is _Role.ITEM or self.bookkeeping or not isinstance(leaf, Numbers | Other):
            if path in self.found.leaves:
                raise Error(f"two values have the path {path!r}")
            self.found.leaves[path] = leaf


def _as_array(value: Any) -> Any:
    """The leaf for an array or numbers, the container that an array stands for, or ``None``."""
    if isinstance(value, Sequence) and _has_attributes(value):
        return None  # As one tensor of numbers, it would lose them.
    try:
        if (view := tensor_of(value)) is not None:
            return view
        contents = contents_of(value)
    except Error as error:
        return None if is_wrapper(value) else Unreadable(error)
    return None if contents is value else contents


def _printed(value: Any) -> Printed:
    text = Printed(as_text(value))
    text.kind = type(value).__name__
    return text


def _is_number(value: Any, role: _Role) -> bool:
    """Whether an attribute is a number that no tensor holds, such as a ``Decimal``."""
    return role is _Role.ATTRIBUTE and isinstance(value, Number) and not isinstance(value, Enum)


def _has_attributes(sequence: Any) -> bool:
    is_plain = not getattr(sequence, "__dict__", None) or is_array(sequence)
    held = None if is_plain else members(sequence)
    return held is not None and bool(held.attributes or held.static)


def _members(value: Any, role: _Role) -> Members | None:
    """An attribute is opened even if it holds no array, since it may hold numbers."""
    if type(value) in (dict, list, tuple) and role is _Role.ITEM:
        return Members(value.items() if type(value) is dict else enumerate(value))
    if role is not _Role.ITEM and not is_closed(value) and (state := hidden_state(value)):
        return Members(static=[("@state", state)])
    if role is not _Role.STATIC and (held := members(value)) is not None:
        return held
    if role is _Role.ITEM or is_closed(value):
        return None
    items = [*(children(value) or attributes_of(value).items())]
    return Members(items) if items else None


def _has_details(value: Any, held: Members | None, depth: int) -> bool:
    """Whether a container without leaves still has something that can be compared."""
    if is_tensor_map(value):
        return bool(value.auxiliary)
    return held is not None and bool(held.static) and depth > 0


def _empty(value: Any) -> Leaf:
    """The leaf for a container with nothing in it."""
    if is_tensor_map(value) and "path" in value.metadata:
        raise Error(f"{value.metadata['path']} holds no tensors, so there is nothing to compare")
    if isinstance(value, Sequence):
        return numbers_view([]) or Other(value)
    return Other(value if children(value) == [] else {})


def _other(value: Any, depth: int) -> Leaf:
    """The leaf for a value that is neither a tensor nor a container."""
    if depth == 0 and isinstance(value, os.PathLike):
        raise Error(
            f"{value} is a path; to compare the file's tensors, pass tensormatch.load(path)"
        )
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return Unreadable(Error(f"cannot read the values of a {type(value).__name__}; convert it"))
    return Other(value)
