"""What a container or object holds, one level deep. `containers.walk` follows these to the end."""

import dataclasses
import re
import sys
from collections import UserDict, UserList
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.text import CODE, VALUES, is_handle, is_printed, is_text_or_code
from tensormatch.core.imported import is_instance

Items = Iterable[tuple[Any, Any]]

OBJECT = "object"
"""The `Members.form` of any class of a user or library, which has a place for every attribute."""
FUNCTION = "function"
MODULES = MODULE, SCRIPT_MODULE = "module", "TorchScript"
"""The forms whose extras a state dict leaves out, even if they are arrays."""
MODULE_PARTS = ("_parameters", "_buffers", "_modules")
NETCDF_LAYOUT = ("_Netcdf4", "_nc3")
"""The start of the HDF5 attributes in which netCDF numbers its dimensions."""

_NUMBERS = (int, float, complex)
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_ARRAY_METHODS = ("__array__", "__dlpack__", "__tensormatch_view__")
_BOOKKEEPING = re.compile(
    r"_(hash|_orig_class__|is_param|is_buffer|non_persistent_buffers_set|specialize_on)"
    r"|_encodings|_n_sequences"
    r"|_\w*(forward|backward|state_dict|hf)_\w*hooks?\w*|_is_hf_\w+"
    r"|_(dynamo|fsdp|ddp)_\w+"
)
"""What Python, PyTorch and Transformers note on the objects that they use."""
_SELF_CONTAINED = re.compile(
    r"(jax|jaxlib|flax|numpy|pandas|scipy|h5py|zarr|tensorflow|keras|sympy|tensordict|omegaconf"
    r"|dask|ml_collections|sortedcontainers|shelve|os)(\..*)?"
)
"""Libraries whose arrays and containers use attributes only to keep or find their values."""


class Members(NamedTuple):
    """The contents of one container, object or array, each with its key."""

    items: Items = ()
    """What it exists to hold: entries, fields, a pytree's children or a wrapper's tensors."""
    attributes: Items = ()
    """What an object holds besides. The numbers in them count as items do."""
    extras: Items = ()
    """What its plain form would drop, such as a scale that is set on a dict or a tensor."""
    form: str = ""
    """Two holders of one form have a place for each other's extras. A plain one has none."""
    lineage: tuple[str, ...] = ()
    """The names of an object's class and its ancestors, if only they tell what it is."""
    numbered: bool = False
    """Whether the items' keys are data themselves, as those of ``{0: "cat"}`` are."""


def members(value: Any) -> Members | None:
    """What ``value`` holds, or ``None`` if it is a leaf that only ``==`` can compare."""
    if (held := container_members(value)) is not None or is_closed(value):
        return held
    return _pytree_members(value) or (object_members(value) if holds_arrays(value) else None)


def container_members(value: Any) -> Members | None:
    """The members of a mapping, sequence, dataclass or wrapper subclass; else ``None``."""
    if (items := children(value)) is None:
        return _wrapper_members(value) if is_wrapper(value) else None
    if any(is_instance(value, "xarray", kind) for kind in ("Dataset", "DataTree")):
        return _dataset_members(value)
    if is_tensor_map(value) or isinstance(value, ValuesView | ItemsView):
        return Members(items)
    if not isinstance(value, Mapping | Sequence):
        return _dataclass_members(value, dict(items))
    held = keyed_members(items) if isinstance(value, Mapping) else Members(list(items))
    if is_self_contained(value) and not isinstance(value, tuple):
        return stated_members(value)._replace(items=held.items, numbered=held.numbered)
    # SciPy's results keep their later fields, such as `df`, beside the tuple.
    attributes = public_attributes(value) if is_self_contained(value) else attributes_of(value)
    if not (attributes or hasattr(value, "__dict__")):
        return held
    if isinstance(value, UserDict | UserList):
        attributes.pop("data", None)
    elif not isinstance(value, dict | list | tuple):
        attributes = {name: each for name, each in attributes.items() if not _stores(each, held)}
    return with_extras(held, attributes, f"{type(value).__module__}.{type(value).__name__}")


def keyed_members(entries: Items) -> Members:
    listed = list(entries)
    return Members(listed, numbered=not all(isinstance(key, str) for key, _ in listed))


def with_extras(held: Members, attributes: dict[str, Any], kind: str) -> Members:
    """A container's members, with those attributes that do not just repeat its items.

    ``kind`` is the full name of its class.
    """
    items = dict(held.items)
    is_standard = kind.startswith("collections.")
    extras = [
        (f"@{name}" if name in items else name, each)
        for name, each in extras_in(attributes).items()
        if not (name in items and _is_same(each, items[name]))
        and not (is_standard and name == "_metadata")  # The versions of a state dict's modules.
    ]
    if kind == "collections.ChainMap":
        extras = []
    return held._replace(extras=extras, form=kind if is_standard else OBJECT)


def extras_in(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """The attributes that are neither a library's bookkeeping nor a private pointer."""
    return {
        name: held
        for name, held in attributes.items()
        if not (_BOOKKEEPING.fullmatch(str(name)) or (str(name)[:1] == "_" and _is_opaque(held)))
    }


def object_members(value: Any) -> Members | None:
    """An object's attributes or, if they do not show its state, what a pickle would keep."""
    attributes = attributes_of(value)
    lineage = tuple(base.__name__ for base in type(value).__mro__[:-1] or [object])
    is_generator = any(hasattr(value, name) for name in ("getstate", "get_state", "spawn"))
    has_own_way = any("__reduce__" in vars(base) for base in type(value).__mro__[:-1])
    if not attributes or (has_own_way and (is_generator or isinstance(value, BaseException))):
        with suppress(Exception):  # Another library's way to refuse pickling can be anything.
            return _reduced_members(value, lineage)
    return Members((), attributes.items(), (), OBJECT, lineage) if attributes else None


def _reduced_members(value: Any, lineage: tuple[str, ...]) -> Members | None:
    recipe: tuple[Any, ...] = (*value.__reduce_ex__(2), None)
    maker, arguments, state, *contents = recipe
    if maker.__name__ == "__newobj__":
        arguments = arguments[1:]
    elif maker is not type(value):
        lineage = (maker.__name__, *lineage)
    if any(contents):
        return None
    return Members(enumerate(arguments), named(state).items(), (), OBJECT, lineage)


def module_members(
    kind: str, attributes: dict[str, Any], entries: Callable[[Any], Items], transient: Any
) -> Members:
    """A PyTorch module's items are those of its state dict. ``entries`` opens one of its dicts."""
    held = [pair for part in MODULE_PARTS for pair in entries(attributes[part])]
    items = [(name, each) for name, each in held if each is not None and name not in transient]
    buffers = [pair for pair in held if pair[0] in transient]
    others = [pair for pair in extras_in(attributes).items() if pair[0] not in MODULE_PARTS]
    for name in _FORWARD_HOOKS:  # They change its output. Their keys only count a process's hooks.
        if hooks := [hook for _, hook in entries(attributes.get(name, {}))]:
            others.append((name, hooks))
    if kind == "Sequential":
        layers = enumerate(entries(attributes["_modules"]))
        others += [(f"{name}@position", position) for position, (name, _) in layers]
    return Members(items, (), [("@class", kind), *others, *buffers], MODULE)


def children(value: Any) -> Items | None:
    """The keys and items of a mapping, sequence or dataclass, or ``None`` for anything else."""
    if is_tensor_map(value):
        return value.arrays().items()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, ItemsView):
        return value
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
        state: Any = object.__getstate__(value)
    except TypeError:  # A class written in C, whose state cannot be seen.
        state = getattr(value, "__dict__", None)
    return {
        name: held
        for name, held in named(state).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
        and not is_instance(held, "torch", "device")
    }


def public_attributes(value: Any) -> dict[str, Any]:
    return {name: held for name, held in attributes_of(value).items() if not name.startswith("_")}


def named(state: Any) -> dict[Any, Any]:
    """What ``__getstate__`` gave, by name. For a class with slots it is a pair of dicts."""
    tables = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if not all(isinstance(table, dict | None) for table in tables):
        return {"state": state}
    pairs = [pair for table in tables for pair in (table or {}).items()]
    merged = dict(pairs)
    return merged if len(merged) == len(pairs) else {"state": state}


def extras_of(value: Any) -> Members | None:
    """What is set on a subclass of a value that is compared whole, such as a string or a date."""
    if not isinstance(value, (str, *VALUES)) or isinstance(value, Enum):
        return None
    extras = extras_in(getattr(value, "__dict__", {}))
    return (
        Members(extras=[(f"@{name}", each) for name, each in extras.items()], form=OBJECT)
        if extras
        else None
    )


def captured_by(function: Any) -> Members | None:
    """What two functions of one name can differ in: the data and the functions that they keep."""
    if isinstance(function, MethodType | BuiltinFunctionType):
        held = {"self": function.__self__}
    elif isinstance(function, FunctionType):
        held = {f"default.{at}": each for at, each in enumerate(function.__defaults__ or ())}
        held |= (function.__kwdefaults__ or {}) | vars(function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # The variable is not set yet.
                held[name] = cell.cell_contents
    else:
        return None
    kept = [(f"@{name}", each) for name, each in held.items() if _is_code(each) or _is_data(each)]
    return Members(extras=kept, form=FUNCTION)


def _is_code(value: Any) -> bool:
    """Whether ``value`` is a function or a tuple of them, as an Optax transformation is."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, FunctionType | MethodType) for item in items)


def _is_data(value: Any) -> bool:
    """Whether ``value`` is known by what it holds, unlike a session or a model that code uses."""
    has_equality = any("__eq__" in vars(base) for base in type(value).__mro__[:-1])
    return has_equality or holds_arrays(value)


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


def is_self_contained(value: Any) -> bool:
    """Whether the attributes of an array or container are its library's own machinery."""
    return _SELF_CONTAINED.fullmatch(type(value).__module__) is not None


def is_closed(value: Any) -> bool:
    """Whether the attributes of ``value`` say nothing of its values.

    A matcher such as ``pytest.approx`` sets ``__array_ufunc__`` to ``None``, to answer ``==``.
    """
    return (
        value is None
        or isinstance(value, (str, bytes, Iterator, Enum, *_NUMBERS, *CODE))
        or is_model(value)
        or is_handle(value)
        or getattr(type(value), "__array_ufunc__", True) is None
    )


def _is_opaque(value: Any) -> bool:
    """Whether nothing shows what ``value`` holds, as with an extension's pointer to its data."""
    if isinstance(value, Mapping | Sequence) or is_array(value) or is_printed(value):
        return False
    if isinstance(value, Iterator):
        return True
    return not is_text_or_code(value) and object_members(value) is None


def holds_arrays(value: Any) -> bool:
    """Whether items or attributes lead from ``value`` to an array."""
    pending, seen = [value], {}
    while pending:
        held = pending.pop()
        if is_array(held):
            return True
        if id(held) not in seen and not is_closed(held) and type(held) is not range:
            seen[id(held)] = held
            pending += [item for _, item in children(held) or ()]
            pending += attributes_of(held).values()
    return False


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _is_same(one: Any, other: Any) -> bool:
    """Whether two values are one. A pickle writes a number again each time that it meets it."""
    return one is other or (type(one) is type(other) and type(one) in _NUMBERS and one == other)


def _stores(attribute: Any, held: Members) -> bool:
    """Whether an attribute is just where a container keeps its items."""
    if not isinstance(attribute, Mapping | list | tuple):
        return False
    stored, items = dict(children(attribute) or ()), dict(held.items)
    return stored.keys() == items.keys() and all(stored[key] is items[key] for key in items)


def _dataset_members(dataset: Any) -> Members:
    """xarray's variables, which bring their own coordinates, and those that none of them has."""
    used = {name for variable in dataset.data_vars.values() for name in variable.coords}
    unused = [name for name in dataset.coords if name not in used]
    coords = [(f"@coords.{name}", dataset.coords[name].variable) for name in unused]
    stated = list(stated_members(dataset).extras)
    if not len(dataset):
        return Members(coords, (), stated)
    return Members(dataset.items(), (), coords + stated)


def stated_members(value: Any) -> Members:
    """The ``attrs`` of xarray, pandas, h5py or Zarr that bear on the values: numbers and units.

    Only the last two have a form, since the others' operations drop them.
    """
    library = type(value).__module__.partition(".")[0]
    attrs = getattr(value, "attrs", {}) if library in ("xarray", "pandas", "h5py", "zarr") else {}
    extras = [
        (f"@{name}", held)
        for name, held in attrs.items()
        if (name in ("unit", "units", "calendar") or not is_text_or_code(held))
        and name not in ("DIMENSION_LIST", "REFERENCE_LIST")  # HDF5's links to dimension scales.
        and not str(name).startswith(NETCDF_LAYOUT)
    ]
    return Members(extras=extras, form=library if library in ("h5py", "zarr") else "")


def _dataclass_members(value: Any, fields: dict[str, Any]) -> Members:
    """Functions in a pytree's static fields are made anew each time, so ``==`` cannot tell."""
    others = {name: held for name, held in attributes_of(value).items() if name not in fields}
    static = {
        field.name: fields.pop(field.name)
        for field in dataclasses.fields(value)
        if (field.metadata.get("static") or field.metadata.get("pytree_node") is False)
        and _is_code(fields.get(field.name))
    }
    lineage = () if fields or others or static else (type(value).__name__,)
    return Members(fields.items(), others.items(), static.items(), OBJECT, lineage)


def _wrapper_members(tensor: Any) -> Members:
    names, _ = tensor.__tensor_flatten__()  # The context is made from the other attributes.
    others = {name: held for name, held in attributes_of(tensor).items() if name not in names}
    own = {"@class": type(tensor).__name__, "@shape": (*tensor.shape,), "@dtype": tensor.dtype}
    inner = [(name, getattr(tensor, name)) for name in names]
    return Members(inner, (), (own | extras_in(others)).items(), "wrapper")


def _pytree_members(value: Any) -> Members | None:
    """The children and static data of a class that JAX or PyTorch has registered."""
    node = _jax_node(value) or _torch_node(value)
    if node is None:
        return None
    keyed, context = node
    static = attributes_of(value) if context is value else context
    items = [(_key_of(key), child) for key, child in keyed]
    return Members(items, (), [("@static", static)], "pytree")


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
