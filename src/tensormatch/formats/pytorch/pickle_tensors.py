"""Finds the tensors and numbers among the objects of a pickle, by the walk that memory gets.

Whatever holds a number becomes a tensor, however deep in an unknown object it lies. Text, and the
extras that a state dict leaves out, become auxiliary. Nothing is only listed.
"""

from typing import Any

from tensormatch.backends.containers import Other, RequiredKind, Role, Seen, Walk, Walker
from tensormatch.backends.meaning import array_extras, torchao_extras
from tensormatch.backends.members import MODULE, OBJECT, Members, keyed_members, named
from tensormatch.backends.numbers import Listed, numbers_view
from tensormatch.backends.text import Printed
from tensormatch.core.errors import Error
from tensormatch.core.paths import last_key, parent_of
from tensormatch.core.quantized import torchao
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Source
from tensormatch.formats.pytorch.pickle_arrays import array_contents, scalar_of, subclass_state
from tensormatch.formats.pytorch.pickle_objects import (
    class_of,
    enum_text,
    is_tensor,
    key_text,
    members_of,
    set_items,
    simplified,
    tensor_extras,
    wrapper_of,
)
from tensormatch.formats.pytorch.tensors import Storage, tensor_view
from tensormatch.formats.pytorch.unpickler import Call

_NUMBERS = (bool, int, float, complex)
_SCALARS = (*_NUMBERS, str, bytes, type(None))


def add_objects(contents: Contents, source: Source, root: Any, pickle_bytes: int) -> None:
    """Add everything in ``root`` to ``contents``, by its path."""
    walker = PickleWalker(source, pickle_bytes)
    found = walker.walk(root, "")
    contents.holders |= found.holders
    contents.skipped |= walker.classes
    for path, leaf in found.leaves.items():
        if isinstance(leaf, View):
            contents.add(path, leaf)
        elif isinstance(leaf, Other):
            contents.add_auxiliary(path, RequiredKind(leaf.value.kind), leaf.value)
    for path, detail in _with_whole_lists(found.details, walker.texts).items():
        if path or detail != {}:
            contents.add_auxiliary(path, walker.classes.get(path) or _kind(detail), detail)


def _with_whole_lists(details: dict[str, Any], texts: dict[str, list[str]]) -> dict[str, Any]:
    """A list of text, such as a vocabulary, is listed as one entry."""
    whole = {}
    for path, detail in details.items():
        parent = parent_of(path)
        is_item = type(detail) is str and parent in texts and last_key(path).isdigit()
        whole[parent if is_item else path] = texts[parent] if is_item else detail
    return whole


def _kind(detail: Any) -> str:
    if isinstance(detail, list):
        return "str"
    if isinstance(detail, Listed | Printed):
        return "attribute"
    return "tensor in an attribute" if isinstance(detail, View) else type(detail).__name__


class PickleWalker(Walker):
    """A walk over one unpickled object, which gives up after as many entries as its size allows."""

    def __init__(self, source: Source, pickle_bytes: int) -> None:
        super().__init__()
        self.source = source
        # Shared references let a tiny pickle describe a huge number of paths.
        self.allowance = min(limits.ENTRIES, 50_000 + 4 * pickle_bytes)
        self.visits = 0.0
        self.classes: dict[str, str] = {}
        """The full name of each object's class, by its path."""
        self.texts: dict[str, list[str]] = {}
        """The lists that hold only strings, by path."""
        self.modules: dict[int, str] = {}
        """Where each module was first met, by id."""

    def walk(self, root: Any, path: str) -> Walk:
        """All of a file is walked as an attribute is, since its text never needs a partner."""
        with self.source.parsing("the pickle"):
            self.visit(root, path, 0, Role.ATTRIBUTE)
        return self.found

    def check_limits(self, path: str, depth: int, role: Role) -> None:
        limits.require_shallow(self.source, depth)
        self._spend(1 + len(path) / 256)

    def look_at(self, value: Any, path: str, role: Role) -> Seen:
        seen = self._look_at(simplified(value), path, role)
        if isinstance(seen.leaf, Other) and isinstance(seen.leaf.value, str | bytes):
            self._spend(len(seen.leaf.value) / 256)  # Each reference to a value spells it anew.
        return seen

    def _look_at(self, value: Any, path: str, role: Role) -> Seen:
        if isinstance(value, View | Storage):
            return Seen(value if isinstance(value, View) else value.view())
        if (items := set_items(value)) is not None:
            return self._look_at_set(items, role)
        if isinstance(value, Call):
            return self._look_at_array(value, path) or self._look_at_object(value, path, role)
        if (numbers := self._numbers(value)) is not None:
            return Seen(numbers)
        if isinstance(value, list | tuple):
            if all(type(item) is str for item in value):
                self.texts[path] = list(value)
            return Seen(None, Members(enumerate(value)))
        if isinstance(value, dict):
            return Seen(None, keyed_members(value.items()))
        return self.look_at_attribute(value, role)

    def key_of(self, key: Any, position: int) -> Any:
        return None if is_tensor(key) else key_text(key)

    def refusal(self, cause: str) -> Error:
        return self.source.error(cause)

    def _look_at_array(self, call: Call, path: str) -> Seen | None:
        if call.maker.startswith("torch."):
            view = tensor_view(self.source, path, call)
            return (
                self._look_at_torchao(call, path)
                if view is None
                else Seen(view, tensor_extras(call))
            )
        if not (fields := array_contents(self.source, path, call)):
            return None
        state = subclass_state(call)
        held = state and array_extras(named(state[0] if len(state) == 1 else state), OBJECT)
        return Seen(None, (held or Members())._replace(items=fields.items()))

    def _look_at_torchao(self, call: Call, path: str) -> Seen | None:
        """Its codes and scales become one view. What concerns the activations stays beside it."""
        kind, held = wrapper_of(call) or ("", {})
        if not kind.startswith("torchao."):
            return None
        attributes = {}
        for name, value in held.items():
            is_part = name in torchao.PARTS and isinstance(value, Call)
            attributes[name] = (
                tensor_view(self.source, path, value) if is_part else simplified(value)
            )
        try:
            view = torchao.wrapped_view(kind.rpartition(".")[2], attributes)
        except Error as error:
            raise self.source.error(f"the quantized weight {path!r}: {error}") from error
        return None if view is None else Seen(view, torchao_extras(held, is_tensor))

    def _look_at_object(self, call: Call, path: str, role: Role) -> Seen:
        if text := enum_text(call):
            return Seen(Other(text))
        if role is Role.EXTRA and id(call) in self.modules:  # An attribute only refers to it.
            return Seen(Other(_relative(self.modules[id(call)], path)))
        held = members_of(call)
        if held.form == MODULE:
            self.modules.setdefault(id(call), path)
        if held.lineage:
            self.classes[path] = class_of(call)
        return Seen(None, held)

    def _look_at_set(self, items: Any, role: Role) -> Seen:
        """A set of plain values is compared whole, and any other by its items in a fixed order."""
        self._spend(sum(1 + len(item) if type(item) is tuple else 1 for item in items) / 8)
        plain = [_unboxed(item) for item in items]
        parts = (part for item in plain for part in (item if type(item) is tuple else [item]))
        if all(isinstance(part, _SCALARS) for part in parts):
            return self.look_at_attribute(set(plain), role)
        return Seen(None, Members([("items", sorted(items, key=key_text))]))

    def _numbers(self, value: Any) -> View | None:
        """A number, or a rectangular list of them."""
        first, count, rank = value, 1, 0
        while isinstance(first, list | tuple) and first and rank <= limits.RANK:
            first, count, rank = first[0], count * len(first), rank + 1
        if rank > limits.RANK or not (isinstance(first, _NUMBERS) or first in ([], ())):
            return None
        self._spend(count / 8)  # Rows can be shared too.
        return numbers_view(value)

    def _spend(self, visits: float) -> None:
        self.visits += visits
        if self.visits > self.allowance:
            raise self.source.error(f"it has more than the limit of {self.allowance:,} entries")


def _unboxed(item: Any) -> Any:
    """Python's number for a NumPy scalar; else ``item``."""
    scalar = scalar_of(item) if isinstance(item, Call) else None
    return item if scalar is None else scalar.item()


def _relative(target: str, path: str) -> str:
    """Text for a reference from ``path`` to ``target`` that no common prefix changes."""
    steps, here = target.split(".") if target else [], path.split(".")
    while steps and here and steps[0] == here[0]:
        del steps[0], here[0]
    return "." * len(here) + ".".join(steps)
