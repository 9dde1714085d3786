"""Finds the tensors and numbers among the objects of a pickle."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.numbers import numbers_view
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Held, Source
from tensormatch.formats.io.views import checked_shape
from tensormatch.formats.npy.storage import add_array
from tensormatch.formats.pytorch.tensors import Storage, tensor_view
from tensormatch.formats.pytorch.unpickler import Call, name_of

_NUMBERS = (bool, int, float, complex)
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_WITH_ATTRIBUTES = (
    "torch._tensor._rebuild_from_type",
    "torch._utils._rebuild_parameter_with_state",
)
_NUMPY = re.compile(r"numpy\._?core\.\w+\.(scalar|_reconstruct|_frombuffer)")
_PLAIN_DTYPE = re.compile(r"[biufcSUO]\d+")


def add_objects(contents: Contents, source: Source, root: Any, pickle_bytes: int) -> None:
    """Add the tensors and numbers in ``root`` by their paths, and list the rest as skipped."""
    # Shared references let a tiny pickle describe a huge number of paths.
    allowance = min(limits.ENTRIES, 50_000 + 4 * pickle_bytes)
    walk = _Walk(contents, source, allowance)
    with source.parsing("the pickle"):
        walk.visit("", root, 0, inside=False)
        walk.add_attributes()


class _Parts(NamedTuple):
    """What an object holds, by name."""

    members: Sequence[tuple[Any, Any]] = ()
    known: bool = False
    """Whether the members are all that there is to compare."""
    attributes: Sequence[tuple[Any, Any]] = ()
    """The other attributes of a module or dict. Tensors in them are auxiliary."""


class _Walk:
    """A walk over one unpickled object that gives up after ``allowance`` entries."""

    def __init__(self, contents: Contents, source: Source, allowance: int) -> None:
        self.contents, self.source = contents, source
        self.allowance = allowance
        self.visits = 0.0
        self.around: set[int] = set()
        """The ids of the containers around the current one, to detect cycles."""
        self.seen: dict[int, Any] = {}
        """Containers and tensors by id. Holding them keeps their ids from being used again."""
        self.attributes: list[tuple[str, Any]] = []
        self.new_only = False

    def visit(self, path: str, value: Any, depth: int, inside: bool) -> None:
        """Add ``value`` and its members. ``inside`` an object of unknown class, only tensors."""
        self._spend(1, depth)
        met = id(value) in self.seen
        if met and self.new_only:
            return
        if isinstance(value, Call) and self._add_tensor(path, value, depth, inside):
            self.seen[id(value)] = value
            if value.maker.startswith(_WITH_ATTRIBUTES):
                self.attributes.append((path, value.args[3]))
            return
        if not inside and (numbers := self._numbers(value, depth)) is not None:
            self.contents.add(path, numbers)
            return
        parts = _Parts() if id(value) in self.around or (met and inside) else _parts(value)
        if not inside and not (parts.known and (parts.members or not path)):
            self._list(path, value)
        if parts.members or parts.attributes:
            self.seen[id(value)] = value
            self.around.add(id(value))
            for below, member in _by_path(path, parts.members):
                self.visit(below, member, depth + 1, inside or not parts.known)
            self.around.remove(id(value))
            self.attributes += _by_path(path, parts.attributes)

    def add_attributes(self) -> None:
        """Add the tensors that only attributes lead to, as auxiliary: no state dict holds them."""
        contents, self.new_only = self.contents, True
        self.contents = Contents("", contents.label)
        for path, value in self.attributes:  # The list grows meanwhile.
            self.visit(path, value, 0, inside=True)
        for path, view in self.contents.views.items():
            contents.add_auxiliary(path, "tensor in an attribute", view)

    def _list(self, path: str, value: Any) -> None:
        kind = _type_name(value)
        if kind == "bytes":
            self.contents.add_auxiliary(path, kind, _bytes(value))
        elif isinstance(value, str | None):
            self.contents.add_auxiliary(path, kind, value)
        elif isinstance(value, Storage):
            self.contents.add_auxiliary(path, kind, value.view())
        else:
            self.contents.skipped[path] = kind

    def _spend(self, visits: float, depth: int) -> None:
        limits.require_shallow(self.source, depth)
        self.visits += visits
        if self.visits > self.allowance:
            raise self.source.error(f"it has more than the limit of {self.allowance:,} entries")

    def _numbers(self, value: Any, depth: int) -> View | None:
        """A number, or a rectangular list of them, just as it would be compared in memory."""
        if isinstance(value, Call) and value.maker in ("torch.Size", "builtins.complex"):
            value = value.args[0] if value.maker == "torch.Size" else complex(*value.args)
        first, count, rank = value, 1, 0
        while isinstance(first, list | tuple) and first and rank <= limits.RANK:
            first, count, rank = first[0], count * len(first), rank + 1
        if rank > limits.RANK or not (isinstance(first, _NUMBERS) or first in ([], ())):
            return None
        self._spend(count / 64, depth)  # Rows can be shared too.
        return numbers_view(value)

    def _add_tensor(self, path: str, call: Call, depth: int, inside: bool) -> bool:
        if call.maker.startswith("torch._utils._rebuild_device_tensor_from"):
            self.visit(path, call.args[0], depth + 1, inside)
        elif call.maker.startswith("torch.") and (view := tensor_view(self.source, path, call)):
            self.contents.add(path, view)
        elif made := _NUMPY.fullmatch(call.maker):
            return self._add_array(path, made[1], call, depth, inside)
        else:
            return False
        return True

    def _add_array(self, path: str, maker: str, call: Call, depth: int, inside: bool) -> bool:
        if maker == "scalar":
            (dtype, data), sizes, fortran = call.args, (), False
        elif maker == "_frombuffer":
            data, dtype, sizes, order = call.args[:4]
            if order not in ("C", "F"):
                return False
            fortran = order == "F"
        else:
            sizes, dtype, fortran, data = call.state[-4:]
        declared, shape = _numpy_dtype(dtype), checked_shape(self.source, path, sizes)
        if declared is None:
            return False
        if isinstance(data, list):  # An array of objects, in row-major order.
            self._spend(len(data), depth)
            items = np.fromiter(data, object, len(data)).reshape(shape if data else 0).tolist()
            self.visit(path, items, depth + 1, inside)
        elif isinstance(declared, np.dtype) and (declared.hasobject or not declared.itemsize):
            return False
        else:
            held = Held(_bytes(data), self.source.label)
            add_array(self.contents, path, held, 0, declared, shape, bool(fortran))
        return True


def _parts(value: Any) -> _Parts:
    if isinstance(value, dict):
        return _Parts(list(value.items()), known=True)
    if isinstance(value, list | tuple):
        return _Parts(list(enumerate(value)), known=True)
    if not isinstance(value, Call):
        return _Parts()
    if value.maker.startswith("torch._tensor._rebuild_from_type"):
        return _Parts(_parts(value.args[3]).members)
    entries, state = list(value.entries.items()), value.state
    attributes = list(state.items()) if isinstance(state, dict) else [("state", state)]
    if value.maker in _MAPPINGS:  # Counters, and Python 2, pass their entries as an argument.
        given = [arg for arg in value.args if isinstance(arg, dict | list)]
        return _Parts([*dict(*given).items(), *entries], True, attributes)
    if isinstance(state, dict) and all(part in state for part in _MODULE_PARTS):
        return _module_parts(state)
    if entries:  # A dict of some other class, which may repeat its entries as attributes.
        return _Parts(entries, True, attributes)
    return _Parts([*enumerate([*value.args, *value.items]), *attributes])


def _module_parts(state: dict[Any, Any]) -> _Parts:
    """A module's members are those of its state dict, without ``None`` and transient buffers."""
    transient = state.get("_non_persistent_buffers_set", ())
    transient = transient.args[0] if isinstance(transient, Call) else transient
    held = [pair for part in _MODULE_PARTS for pair in _parts(state[part]).members]
    members = [(name, each) for name, each in held if each is not None and name not in transient]
    attributes = [pair for pair in state.items() if pair[0] not in _MODULE_PARTS]
    return _Parts(members, True, attributes + [pair for pair in held if pair[0] in transient])


def _by_path(path: str, named: Sequence[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    return [(joined(path, _key_text(name, at)), each) for at, (name, each) in enumerate(named)]


def _key_text(name: Any, position: int) -> str:
    """A dict's key as part of a path."""
    if isinstance(name, Call) and name.maker.startswith("torch._"):
        return str(position)  # An optimizer's state has tensors as keys.
    if isinstance(name, Call):  # An enum's member, say. Its address would differ between files.
        return f"{name.maker}({', '.join(str(a) for a in name.args if isinstance(a, int | str))})"
    return name_of(name) or str(name)


def _type_name(value: Any) -> str:
    if not isinstance(value, Call):
        return "storage" if isinstance(value, Storage) else name_of(value) or type(value).__name__
    named = [name for arg in value.args[:2] if (name := name_of(arg))]
    if named and value.maker.startswith(("torch._tensor._rebuild", "copyreg.", "copy_reg.")):
        return named[-1] if value.maker.startswith("torch") else named[0]
    return {"_codecs.encode": "bytes"}.get(value.maker, value.maker.removeprefix("builtins."))


def _numpy_dtype(call: Call) -> np.dtype | DType | None:
    code = call.args[0]
    if name := name_of(code):
        return DTYPES.get(name.removeprefix("ml_dtypes."))
    if not _PLAIN_DTYPE.fullmatch(code):
        return None
    return np.dtype("O" if code[0] == "O" else code).newbyteorder(call.state[1])


def _bytes(data: Any) -> bytes:
    """The bytes in ``data``. Protocol 2 has no type for them, and stores a call to encode text."""
    if isinstance(data, Call):
        return data.args[0].encode("latin-1") if data.args else b""
    if not isinstance(data, str | bytes):
        raise TypeError("an array's data is not bytes")
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data
