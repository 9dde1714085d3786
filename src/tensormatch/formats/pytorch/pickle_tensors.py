"""Finds the tensors and numbers among the objects of a pickle.

Whatever holds a number becomes a tensor, however deep in an unknown object it lies. Text, and the
attributes that a state dict leaves out, become auxiliary. Nothing is only listed.
"""

from typing import Any

from tensormatch.backends.containers import RequiredKind
from tensormatch.backends.numbers import numbers_view
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.quantized import torchao
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Held, Source
from tensormatch.formats.pytorch.pickle_arrays import array_contents, subclass_state
from tensormatch.formats.pytorch.pickle_objects import (
    Named,
    Parts,
    enum_text,
    is_opaque,
    is_tensor,
    key_text,
    parts_of,
    simplified,
    tensor_attributes,
    wrapper_of,
)
from tensormatch.formats.pytorch.tensors import Storage, tensor_view
from tensormatch.formats.pytorch.unpickler import Call, name_of
from tensormatch.formats.unparsed import as_bytes, is_text

_NUMBERS = (bool, int, float, complex)


def add_objects(contents: Contents, source: Source, root: Any, pickle_bytes: int) -> None:
    """Add everything in ``root`` to ``contents``, by its path."""
    # Shared references let a tiny pickle describe a huge number of paths.
    allowance = min(limits.ENTRIES, 50_000 + 4 * pickle_bytes)
    walk = _Walk(contents, source, allowance)
    with source.parsing("the pickle"):
        walk.visit("", root, 0)
        walk.add_attributes()


class _Walk:
    """A walk over one unpickled object that gives up after ``allowance`` entries."""

    def __init__(self, contents: Contents, source: Source, allowance: int) -> None:
        self.contents, self.source = contents, source
        self.allowance = allowance
        self.visits = 0.0
        self.around: dict[int, str] = {}
        """The paths of the containers around the current one, by id, to detect cycles."""
        self.seen: dict[int, tuple[str, Call]] = {}
        """Where each object was first met, by id. Holding it keeps that id from being reused."""
        self.attributes: list[tuple[str, Any]] = []
        self.in_attributes = False

    def visit(self, path: str, value: Any, depth: int) -> None:
        """Add ``value`` and its members."""
        self._spend(1 + len(path) / 256, depth)
        value = simplified(value)
        if (view := self._tensor(path, value) or self._numbers(value, depth)) is not None:
            self._add(path, view)
        elif isinstance(value, Call) and (fields := array_contents(self.source, path, value)):
            self._visit_members(path, fields.items(), depth)
            if state := subclass_state(value):
                self.attributes.append((f"{path}@state", state))
        elif (earlier := self._earlier_path(value)) is not None:
            self.contents.add_auxiliary(path, "reference", _relative(earlier, path))
        elif self.in_attributes and (text := enum_text(value)):
            self.contents.add_auxiliary(path, "attribute", text)
            self._mark_object(path, value, parts_of(value) or Parts())
        elif not self.in_attributes and self._is_list_of_text(value, depth):
            self.contents.add_auxiliary(path, "str", value)  # As one, so that its length counts.
        elif (parts := self._parts(value, depth)) is None:
            self._add_text(path, value)
        elif not self.in_attributes and (labels := self._labels(value, parts, depth)):
            self.contents.add_auxiliary(path, "str", labels)  # As one, so that its keys count.
        else:
            self._open(path, value, parts, depth)

    def add_attributes(self) -> None:
        """Add what only attributes lead to, as auxiliary: no state dict holds it."""
        self.in_attributes = True
        for path, value in self.attributes:  # The list grows meanwhile.
            self.visit(path, value, 0)

    def _tensor(self, path: str, value: Any) -> View | None:
        if isinstance(value, View):
            return value
        if isinstance(value, Storage):
            return value.view()
        if isinstance(value, bytes) and not is_text(held := Held(value, self.source.label)):
            return as_bytes(held)
        if not (isinstance(value, Call) and value.maker.startswith("torch.")):
            return None
        view = tensor_view(self.source, path, value)
        if view is not None:
            self.attributes += _by_path(path, tensor_attributes(value))
        return view or self._torchao_tensor(path, value)

    def _torchao_tensor(self, path: str, call: Call) -> View | None:
        """Its codes and scales become one view. What concerns the activations stays beside it."""
        kind, held = wrapper_of(call) or ("", {})
        if not kind.startswith("torchao."):
            return None
        attributes = {}
        for name, value in held.items():
            is_part = name in torchao.PARTS and isinstance(value, Call)
            plain = name_of(value) or simplified(value)
            attributes[name] = tensor_view(self.source, path, value) if is_part else plain
        try:
            view = torchao.wrapped_view(kind.rpartition(".")[2], attributes)
        except Error as error:
            raise self.source.error(f"the quantized weight {path!r}: {error}") from error
        if view is not None:
            others = [name for name in held if name.startswith(torchao.OF_ACTIVATIONS)]
            self.attributes += [(f"{path}@{name}", held[name]) for name in others]
        return view

    def _numbers(self, value: Any, depth: int) -> View | None:
        """A number, or a rectangular list of them, just as it would be compared in memory."""
        first, count, rank = value, 1, 0
        while isinstance(first, list | tuple) and first and rank <= limits.RANK:
            first, count, rank = first[0], count * len(first), rank + 1
        if rank > limits.RANK or not (isinstance(first, _NUMBERS) or first in ([], ())):
            return None
        self._spend(count / 8, depth)  # Rows can be shared too.
        return numbers_view(value)

    def _is_list_of_text(self, value: Any, depth: int) -> bool:
        if not isinstance(value, list | tuple) or not value or depth > limits.RANK:
            return False
        self._spend(len(value) / 2, depth)
        return all(type(item) is str or self._is_list_of_text(item, depth + 1) for item in value)

    def _labels(self, value: Any, parts: Parts, depth: int) -> dict[str, Any] | None:
        """The entries of a dict that holds only text, under keys that are not all text."""
        if isinstance(value, list | tuple) or parts.kind or parts.attributes:
            return None
        if all(type(name) is str for name, _ in parts.members):
            return None
        labels = {}
        for position, (name, held) in enumerate(parts.members):
            is_label = isinstance(held, str | None) or self._is_list_of_text(held, depth + 1)
            if is_tensor(name) or not is_label:
                return None
            self._spend(1, depth)
            labels[key_text(name, position)] = held
        return labels

    def _earlier_path(self, value: Any) -> str | None:
        """Where ``value`` was met, if it holds itself or if an attribute only refers to it."""
        if self.in_attributes and id(value) in self.seen:
            return self.seen[id(value)][0]
        return self.around.get(id(value))

    def _parts(self, value: Any, depth: int) -> Parts | None:
        items = value.items if isinstance(value, Call) else value
        if isinstance(items, list | tuple | set | frozenset) and len(items) > self.allowance:
            self._spend(len(items), depth)
        return parts_of(value)

    def _open(self, path: str, value: Any, parts: Parts, depth: int) -> None:
        if isinstance(value, Call):
            self.seen.setdefault(id(value), (path, value))
        if self.in_attributes:  # As `backends.containers.walk` describes an attribute in memory.
            names = sorted(below for below, _ in _by_path("", parts.members))
            self.contents.add_auxiliary(path, "attribute", str(names) if names else "{}")
        elif parts.kind is not None:
            self.contents.add_auxiliary(path, parts.kind, parts.kind)
        elif path and not (parts.members or parts.attributes):
            self.contents.skipped[path] = "dict"
        self.around[id(value)] = path
        before = len(self.contents.views)
        self._visit_members(path, parts.members, depth)
        del self.around[id(value)]
        if len(self.contents.views) == before:
            self._mark_object(path, value, parts)
        self.attributes += _by_path(path, parts.attributes)

    def _mark_object(self, path: str, value: Any, parts: Parts) -> None:
        """Tell the text that stands for an object from real text, which may lack a partner."""
        if is_opaque(value, parts):
            kind = "object in an attribute" if self.in_attributes else RequiredKind(parts.kind)
            self.contents.skipped[path] = kind

    def _visit_members(self, path: str, members: Named, depth: int) -> None:
        for position, (name, member) in enumerate(members):
            below = joined(path, key_text(name, position))
            if is_tensor(name):
                self.attributes.append((f"{below}@key", name))
            self.visit(below, member, depth + 1)

    def _add(self, path: str, view: View) -> None:
        if self.in_attributes:
            kind = "attribute" if hasattr(view, "listed") else "tensor in an attribute"
            self.contents.add_auxiliary(path, kind, view)
        else:
            self.contents.add(path, view)

    def _add_text(self, path: str, value: Any) -> None:
        name = name_of(value)
        kind = "attribute" if self.in_attributes else name or type(value).__name__
        self.contents.add_auxiliary(path, kind, name or value)

    def _spend(self, visits: float, depth: int) -> None:
        limits.require_shallow(self.source, depth)
        self.visits += visits
        if self.visits > self.allowance:
            raise self.source.error(f"it has more than the limit of {self.allowance:,} entries")


def _by_path(path: str, named: Named) -> list[tuple[str, Any]]:
    keys = [key_text(name, position) for position, (name, _) in enumerate(named)]
    paths = [path + key if key.startswith("@") else joined(path, key) for key in keys]
    return [(below, each) for below, (_, each) in zip(paths, named, strict=True)]


def _relative(target: str, path: str) -> str:
    """Text for a reference from ``path`` to ``target`` that no common prefix changes."""
    steps, here = target.split(".") if target else [], path.split(".")
    while steps and here and steps[0] == here[0]:
        del steps[0], here[0]
    return "." * len(here) + ".".join(steps)
