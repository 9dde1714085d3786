"""What a container or object holds, one level deep. `containers.walk` follows these to the end."""

import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.imported import is_instance

Items = Iterable[tuple[Any, Any]]

_NUMBERS = (int, float, complex)
_KNOWN_BY_NAME = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, Enum)
_STANDARD = (dict, list, tuple, deque, UserDict, UserList)
"""Containers whose subclasses keep their items in a known place, and so in no other attribute."""
_ARRAY_METHODS = ("__array__", "__dlpack__", "__tensormatch_view__")


class Members(NamedTuple):
    """The contents of one container or object, each with its key."""

    items: Items = ()
    """What it exists to hold: entries, fields, a pytree's children or a wrapper's tensors."""
    attributes: Items = ()
    """Its other attributes. The arrays and numbers in them count as items do."""
    static: Items = ()
    """What describes the items and is never saved with them, such as a pytree's static data."""


def members(value: Any) -> Members | None:
    """What ``value`` holds, or ``None`` if it is a leaf that only ``==`` can compare."""
    if (items := children(value)) is not None:
        is_xarray = any(is_instance(value, "xarray", kind) for kind in ("Dataset", "DataTree"))
        return _dataset_members(value) if is_xarray else _container_members(value, items)
    if is_wrapper(value):
        return _wrapper_members(value)
    if is_closed(value):
        return None
    if (node := _pytree_members(value)) is not None:
        return node
    return Members((), attributes_of(value).items()) if holds_arrays(value) else None


def children(value: Any) -> Items | None:
    """The keys and items of a mapping, sequence or dataclass, or ``None`` for anything else."""
    if is_tensor_map(value):
        return value.arrays().items()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, Sequence | ValuesView) and not isinstance(value, str | bytes):
        return enumerate(value)
    if _is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes and slots, without those that only cache a property or a device."""
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    try:
        state: Any = object.__getstate__(value)  # A pair, if the class has slots.
    except TypeError:  # A class written in C, whose state cannot be seen.
        state = getattr(value, "__dict__", None)
    tables = state if isinstance(state, tuple) else (state,)
    return {
        name: held
        for table in tables
        for name, held in (table or {}).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
        and not is_instance(held, "torch", "device")
    }


def hidden_state(value: Any) -> list[Any] | None:
    """What a pickle would keep of a random generator or an exception, which no attribute shows."""
    is_generator = any(hasattr(value, name) for name in ("getstate", "get_state", "spawn"))
    has_own_way = any("__reduce__" in vars(base) for base in type(value).__mro__[:-1])
    if not (has_own_way and (is_generator or isinstance(value, BaseException))):
        return None
    try:
        return list(value.__reduce_ex__(2)[1:3])
    except (NotImplementedError, TypeError):  # `SystemRandom` has no state, say.
        return None


def captured_by(function: Any) -> dict[str, Any]:
    """What two functions of one name can differ in: the numbers, arrays and functions they keep."""
    if isinstance(function, MethodType | BuiltinFunctionType):
        owner = function.__self__
        return {"@self": owner} if _is_dataclass(owner) or holds_arrays(owner) else {}
    if not isinstance(function, FunctionType):
        return {}
    held = {f"default.{at}": default for at, default in enumerate(function.__defaults__ or ())}
    held |= function.__kwdefaults__ or {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            held[name] = cell.cell_contents
    return {f"@{name}": each for name, each in held.items() if _is_code(each) or is_numeric(each)}


def _is_code(value: Any) -> bool:
    """Whether ``value`` is a function or a tuple of them, as an Optax transformation is."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, FunctionType | MethodType) for item in items)


def is_text_or_code(value: Any) -> bool:
    """Whether ``value`` is ``None``, text, a path, a function, a type, or a set of those."""
    if isinstance(value, set | frozenset | tuple):
        return all(map(is_text_or_code, value))
    return not isinstance(value, Enum) and (
        isinstance(value, (type(None), str, PurePath, np.dtype, np.ufunc, *_KNOWN_BY_NAME))
        or is_instance(value, "torch", "dtype")
        or is_instance(value, "logging", "Logger")
    )


def number_attributes(value: Any) -> dict[str, Any]:
    """The public attributes of a subclass of one of Python's numbers, such as its unit."""
    if type(value) in _NUMBERS or not isinstance(value, _NUMBERS) or isinstance(value, Enum):
        return {}
    return {name: held for name, held in attributes_of(value).items() if not name.startswith("_")}


def is_tensor_map(value: Any) -> Any:
    """Whether ``value`` is a `TensorMap`, whose class lies in a higher package."""
    return hasattr(type(value), "views") and hasattr(value, "skipped")


def is_wrapper(value: Any) -> bool:
    """Whether ``value`` is a subclass of PyTorch's tensor that keeps its values in others."""
    return (
        hasattr(type(value), "__tensor_flatten__")
        and is_instance(value, "torch", "Tensor")
        and not value.is_nested
    )


def is_array(value: Any) -> bool:
    """Whether ``value`` presents itself as an array. This reads nothing."""
    has_method = any(hasattr(type(value), name) for name in _ARRAY_METHODS)
    return has_method and not isinstance(value, np.generic)


def is_model(value: Any) -> bool:
    """Whether ``value`` is a module or optimizer, whose attributes are not what users mean."""
    return hasattr(type(value), "state_dict")


def is_closed(value: Any) -> bool:
    """Whether the attributes of ``value`` say nothing of its values.

    A matcher such as ``pytest.approx`` sets ``__array_ufunc__`` to ``None``, to answer ``==``.
    """
    return (
        value is None
        or isinstance(value, (str, bytes, Iterator, *_NUMBERS, *_KNOWN_BY_NAME))
        or is_model(value)
        or is_instance(value, "logging", "Logger")
        or getattr(type(value), "__array_ufunc__", True) is None
    )


def holds_arrays(value: Any) -> bool:
    """Whether items or attributes lead from ``value`` to an array."""
    return any(True for _ in _arrays_in(value))


def is_numeric(value: Any) -> bool:
    """Whether ``value`` is a number, a list of them, or something that holds arrays."""
    items = value if type(value) in (list, tuple) and value else [value]
    return all(isinstance(item, (*_NUMBERS, np.number)) for item in items) or holds_arrays(value)


def _arrays_in(value: Any) -> Iterator[Any]:
    pending, seen = [value], {}
    while pending:
        held = pending.pop()
        if is_array(held):
            yield held
        elif id(held) not in seen and not is_closed(held) and type(held) is not range:
            seen[id(held)] = held
            pending += [item for _, item in children(held) or ()]
            pending += attributes_of(held).values()


def as_text(value: Any) -> str | None:
    """Text that is equal for equal values of a kind that has no members. ``None`` stays."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, Enum):
        return f"{type(value).__name__}({value.value})"
    if isinstance(value, set | frozenset):
        return str(sorted(repr(item.tolist() if is_array(item) else item) for item in value))
    if isinstance(value, _KNOWN_BY_NAME) and hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return repr(value)


def lineage(kind: type) -> list[str]:
    """The names of a class and of those it inherits from, which is all that a snapshot keeps."""
    return [base.__name__ for base in kind.__mro__[:-1]]


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _container_members(container: Any, items: Items) -> Members:
    """The items of a container, and what else is set on it.

    Arrays there need a partner, as items do. Public settings, such as a scale, are static.
    """
    if is_tensor_map(container) or not (attributes := attributes_of(container)):
        return Members(items)
    held = dict(items)
    if not isinstance(container, Mapping | Sequence):
        return _dataclass_members(container, held, attributes)
    if isinstance(container, UserDict | UserList):
        attributes.pop("data", None)
    in_items = {id(array) for array in _arrays_in(list(held.values()))}
    is_standard = isinstance(container, _STANDARD)
    arrays, settings = {}, {}
    for name, value in attributes.items():
        # Another class may keep an open file here, or the data that it makes its items from.
        if not (is_standard or type(value) in (*_NUMBERS, list, tuple) or is_array(value)):
            continue
        inside = {id(array) for array in _arrays_in(value)}
        is_beside = bool(inside - in_items)
        is_shown = isinstance(getattr(type(container), name.lstrip("_"), None), property)
        if is_shown and type(value) in _NUMBERS:
            name = name.lstrip("_")
        if is_beside and (is_standard or is_array(value)):
            arrays[name] = value
        elif not (name.startswith("_") or name in held) and (
            is_beside or (not inside and (is_standard or is_numeric(value)))
        ):
            settings[name] = value
    return Members(held.items(), arrays.items(), settings.items())


def _dataset_members(dataset: Any) -> Members:
    """xarray's variables, which bring their own coordinates, and those that none of them has."""
    used = {name for variable in dataset.data_vars.values() for name in variable.coords}
    unused = [name for name in dataset.coords if name not in used]
    coords = [(f"@coords.{name}", dataset.coords[name].variable) for name in unused]
    return Members(dataset.items(), (), coords) if len(dataset) else Members(coords)


def _dataclass_members(value: Any, fields: dict[str, Any], attributes: dict[str, Any]) -> Members:
    """Functions in a pytree's static fields are made anew each time, so ``==`` cannot tell."""
    static = {
        field.name: fields.pop(field.name)
        for field in dataclasses.fields(value)
        if (field.metadata.get("static") or field.metadata.get("pytree_node") is False)
        and _is_code(fields.get(field.name))
    }
    known = {*fields, *static}
    others = {name: held for name, held in attributes.items() if name not in known}
    return Members(fields.items(), others.items(), static.items())


def _wrapper_members(tensor: Any) -> Members:
    names, _ = tensor.__tensor_flatten__()  # The context is made from the other attributes.
    others = {name: held for name, held in attributes_of(tensor).items() if name not in names}
    own = {"@class": type(tensor).__name__, "@shape": (*tensor.shape,), "@dtype": tensor.dtype}
    return Members([(name, getattr(tensor, name)) for name in names], (), (own | others).items())


def _pytree_members(value: Any) -> Members | None:
    """The children and static data of a class that JAX or PyTorch has registered."""
    node = _jax_node(value) or _torch_node(value)
    if node is None:
        return None
    keyed, context = node
    return Members([(_key_of(key), child) for key, child in keyed], (), [("@static", context)])


def _jax_node(value: Any) -> tuple[Items, Any] | None:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([value]):
        return None
    return trees.flatten_one_level_with_keys(value)


def _torch_node(value: Any) -> tuple[Items, Any] | None:
    node = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(type(value))
    if node is None:
        return None
    if node.flatten_with_keys_fn is not None:
        return node.flatten_with_keys_fn(value)
    items, context = node.flatten_fn(value)
    return enumerate(items), context


def _key_of(entry: Any) -> Any:
    """The name or index in one step of a pytree's key path."""
    return next((getattr(entry, at) for at in ("name", "key", "idx") if hasattr(entry, at)), entry)
