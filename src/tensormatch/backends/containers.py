"""The one walk over containers: `walk` flattens any operand into its leaves, by path."""

import os
from collections.abc import Sequence
from enum import IntEnum, auto
from itertools import islice
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends import contents_of, tensor_of, view_of
from tensormatch.backends.meaning import meaning_of
from tensormatch.backends.members import (
    MODULE_PARTS,
    Members,
    attributes_of,
    captured_by,
    children,
    container_members,
    extras_of,
    is_array,
    is_closed,
    is_model,
    is_tensor_map,
    is_wrapper,
    members,
    module_members,
    object_members,
)
from tensormatch.backends.numbers import Listed, Numbers, numbers_view
from tensormatch.backends.text import Printed, as_text, is_printed, is_text_or_code
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.paths import attached, joined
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
    """The type of a file's value that no tensor holds, such as a date, but that needs a partner."""


class Holder(NamedTuple):
    """A container, array or object that is more than a plain one. `Members` explains the fields."""

    form: str = ""
    lineage: tuple[str, ...] = ()
    has_extras: bool = False


Leaf = View | Other | Unreadable
Leaves = dict[str, Leaf]


class Walk(NamedTuple):
    """Everything in one operand, by path. The operand itself has the path ``""``."""

    leaves: Leaves
    """What must have a partner, whatever the other side is."""
    details: dict[str, Any]
    """The holders' extras, and the text in attributes, each as its plain value or its array's leaf.

    Whether one needs a partner depends on the other side, so `pairing.auxiliary` decides it.
    """
    holders: dict[str, Holder]
    files: dict[str, Any]
    """The `TensorMap`s."""

    def stored(self) -> Leaves:
        """What is saved or recorded: the leaves, and the arrays that are set on containers."""
        extras = {path: held for path, held in self.details.items() if is_stored(path, held)}
        return self.leaves | extras if extras else self.leaves

    def with_files(self) -> "Walk":
        """The same, with each file's auxiliary values and holders among its own."""
        found = Walk._make(map(dict, self))
        for root, file in self.files.items():
            found.holders.update({attached(root, key): held for key, held in file._holders.items()})
            for key, value in file.auxiliary.items():
                if isinstance(file.skipped.get(key), RequiredKind):
                    found.leaves[attached(root, key)] = Other(value)
                else:
                    found.details[attached(root, key)] = value
        return found


def walk(value: Any, root: str = "", *, bookkeeping: bool = True) -> Walk:
    """Open every container, pytree, wrapper and object under ``value`` that holds tensors.

    Paths are ``root`` and the keys, joined with dots. Without ``bookkeeping``, an object's
    attributes give only their arrays, and not their plain numbers or the models they refer to.
    A `Walk` stands for the operand that it was made from.
    """
    if isinstance(value, Walk):
        return Walk._make(map(dict, value))
    walker = Walker(bookkeeping)
    walker.visit(value, root, 0, Role.ITEM)
    return walker.found


def leaves(value: Any, root: str = "", *, bookkeeping: bool = True) -> Leaves:
    """What `walk` finds to be `Walk.stored`."""
    return walk(value, root, bookkeeping=bookkeeping).stored()


class Role(IntEnum):
    """How a value was reached, in the order of `Members`' fields. It passes down to its members."""

    ITEM = auto()
    ATTRIBUTE = auto()
    EXTRA = auto()


class Seen(NamedTuple):
    """What one value is: a leaf, something with members, or both, as an array with a scale is."""

    leaf: Leaf | None = None
    members: Members | None = None


class Walker:
    """Walks values in memory. A subclass that overrides `look_at` walks a pickle's objects."""

    def __init__(self, bookkeeping: bool = True) -> None:
        self.found = Walk({}, {}, {}, {})
        self.bookkeeping = bookkeeping
        self.around: set[int] = set()
        """The objects that hold the current one, which it may refer back to."""
        self.attributes = 0

    def visit(self, value: Any, path: str, depth: int, role: Role) -> None:
        self.check_limits(path, depth, role)
        if role is not Role.ITEM and id(value) in self.around:
            return
        leaf, held = self.look_at(value, path, role)
        found = self.found
        counts = len(found.leaves), len(found.details)
        if leaf is not None:
            self._add(path, leaf, role)
        if held is not None:
            self._enter(value, held, path, depth, role)
        if len(found.leaves) > counts[0]:
            if depth == 0 and isinstance(value, os.PathLike) and isinstance(leaf, Other):
                advice = "to compare the file's tensors, pass tensormatch.load(path)"
                raise Error(f"{value} is a path; {advice}")
        elif held is not None and role is Role.ITEM:
            if not (value.auxiliary if is_tensor_map(value) else depth and held.extras):
                self._add(path, _empty(value), role)
        elif held is not None and len(found.details) == counts[1]:
            self._add(path, Other(held.lineage[0] if held.lineage else {}), role)

    def check_limits(self, path: str, depth: int, role: Role) -> None:
        if depth > MAX_DEPTH:
            raise Error(f"containers nest over {MAX_DEPTH} deep, or hold themselves: {path[:60]}")
        self.attributes += role is not Role.ITEM
        if self.attributes > MAX_ATTRIBUTES:
            raise Error(f"objects lead to over {MAX_ATTRIBUTES:,} attributes, as at {path[:60]}")

    def look_at(self, value: Any, path: str, role: Role) -> Seen:
        array = _as_array(value)
        if isinstance(array, Unreadable):
            return Seen(array)
        if isinstance(array, View):
            return Seen(array, meaning_of(value))
        if array is not None:
            return Seen(None, (meaning_of(value) or Members())._replace(items=[("", array)]))
        if is_tensor_map(value):
            self.found.files[path] = value
        if role is not Role.ITEM:
            return self.look_at_attribute(value, role)
        if type(value) in (dict, list, tuple):
            return Seen(None, Members(value.items() if type(value) is dict else enumerate(value)))
        return Seen(_other(value)) if (held := members(value)) is None else Seen(None, held)

    def look_at_attribute(self, value: Any, role: Role) -> Seen:
        """An attribute is opened even if it holds no array, since it may hold numbers."""
        if (held := container_members(value)) is not None:
            return Seen(None, held)
        if is_text_or_code(value):
            text = value if isinstance(value, bytes) else as_text(value)
            return Seen(Other(text), captured_by(value) or extras_of(value))
        if isinstance(value, bytes) and self.bookkeeping:
            return Seen(view_of(np.frombuffer(value, np.uint8)))
        if is_model(value):
            is_opened = role is Role.EXTRA and self.bookkeeping
            return self._look_at_model(value) if is_opened else Seen(Other(value))
        if not (is_closed(value) or is_printed(value)):
            held = members(value) if role is Role.ATTRIBUTE else None
            held = held or object_members(value)
        return Seen(None, held) if held else Seen(Other(Printed.of(value)), extras_of(value))

    def key_of(self, key: Any, position: int) -> Any:
        """What a path has for a key that is no string or int, or ``None`` if it is an array."""
        return None if is_array(key) else str(key)

    def refusal(self, cause: str) -> Error:
        return Error(cause)

    def _look_at_model(self, model: Any) -> Seen:
        """A module is opened as its pickle would be, unless a parameter only refers back to it."""
        attributes = attributes_of(model)
        if not is_instance(model, "torch.nn", "Module"):
            return Seen(None, object_members(model))
        held = (each for part in MODULE_PARTS for each in attributes[part].values())
        if any(id(each) in self.around for each in held):
            return Seen()
        kind, transient = type(model).__name__, model._non_persistent_buffers_set
        return Seen(None, module_members(kind, attributes, methodcaller("items"), transient))

    def _enter(self, value: Any, held: Members, path: str, depth: int, role: Role) -> None:
        found = self.found
        if held.form or held.extras:
            found.holders[path] = Holder(held.form, held.lineage, bool(held.extras))
        self.around.add(id(value))
        counts = len(found.leaves), len(found.details)
        for position, (key, item) in enumerate(held.items):
            name = key if type(key) in (str, int) else self.key_of(key, position)
            below = joined(path, position if name is None else name)
            self.visit(item, below, depth + 1, role)
            if name is None:  # As in an optimizer's state.
                found.holders.setdefault(below, Holder(has_extras=True))
                self.visit(key, f"{below}@key", depth + 1, Role.EXTRA)
        if held.numbered and role is not Role.ITEM and len(found.leaves) == counts[0]:
            self._require_labels(len(found.details) - counts[1], role)
        for name, item in held.attributes:
            self.visit(item, joined(path, name), depth + 1, max(role, Role.ATTRIBUTE))
        for name, item in held.extras:
            self.visit(item, attached(path, name), depth + 1, Role.EXTRA)
        self.around.discard(id(value))

    def _require_labels(self, count: int, role: Role) -> None:
        """The last ``count`` details lie under numeric keys. If all are text, they keep those."""
        details = self.found.details
        added = list(islice(reversed(details), count))[::-1]
        if all(isinstance(details[path], str | dict | None) for path in added):
            for path in added:
                self._add(path, Other(Printed.of(details.pop(path))), role)

    def _add(self, path: str, leaf: Leaf, role: Role) -> None:
        table: dict[str, Any] = self.found.leaves
        held: Any = leaf
        if role is not Role.ITEM:
            is_text = isinstance(leaf, Other) and not may_hold_numbers(leaf.value)
            if role is Role.EXTRA or is_text:
                table, held = self.found.details, leaf.value if isinstance(leaf, Other) else leaf
            elif not self.bookkeeping and isinstance(leaf, Numbers | Other):
                return
        if path in table:
            raise self.refusal(f"two values have the path {path!r}")
        table[path] = held


def is_stored(path: str, detail: Any) -> bool:
    """Whether a detail is an array that is set on a container, and so has a key in any file."""
    return isinstance(detail, View) and not isinstance(detail, Listed) and "@" not in path


def may_hold_numbers(detail: Any) -> bool:
    """Whether a value without members is more than text, code or an empty container."""
    if isinstance(detail, View):
        is_text = detail.dtype.carrier.kind in "OSU" and not isinstance(detail, Listed)
        return detail.size > 0 and not is_text
    return isinstance(detail, Printed) or not isinstance(detail, str | bytes | list | dict | None)


def _as_array(value: Any) -> Any:
    """The leaf for an array or numbers, the container that an array stands for, or ``None``."""
    try:
        if (view := tensor_of(value)) is not None:
            return view
        contents = contents_of(value)
    except Error as error:
        return None if is_wrapper(value) else Unreadable(error)
    return None if contents is value else contents


def _empty(value: Any) -> Leaf:
    """The leaf for a container with nothing in it."""
    if is_tensor_map(value) and "path" in value.metadata:
        raise Error(f"{value.metadata['path']} holds no tensors, so there is nothing to compare")
    if isinstance(value, Sequence):
        return numbers_view([]) or Other(value)
    return Other(value if children(value) == [] else {})


def _other(value: Any) -> Leaf:
    """The leaf for a value that is neither a tensor nor a container."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return Unreadable(Error(f"cannot read the values of a {type(value).__name__}; convert it"))
    return Other(value)
