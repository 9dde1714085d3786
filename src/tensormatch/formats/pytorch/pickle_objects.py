"""What each object of a pickle holds, told from the call that would rebuild it."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from tensormatch.core.paths import last_key
from tensormatch.formats.pytorch.pickle_arrays import scalar_of
from tensormatch.formats.pytorch.unpickler import Call, bytes_of, name_of

_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_SETS = ("builtins.set", "builtins.frozenset")
_SAME_AS_ARGUMENT = re.compile(
    r"torch\.Size|torch\.jit\._pickle\.(build_\w*list|restore_type_tag)"
    r"|torch\._utils\._rebuild_device_tensor_from\w+"
)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MODULE_MACHINERY = re.compile(
    r"_\w*(forward|backward|state_dict|hf)_\w*hooks?\w*|_non_persistent_buffers_set"
)
_TEXT_OR_CODE = re.compile(r"set|pathlib\..*|torch\.device|functools\.partial|logging\.getLogger")
_LONGEST_RANGE = 1 << 20

Named = Collection[tuple[Any, Any]]


class Parts(NamedTuple):
    """What an object holds, by name."""

    members: Named = ()
    """What must be compared."""
    attributes: Named = ()
    """What a module, tensor or dict has besides. A state dict leaves these out."""
    kind: str | None = None
    """The class of an object that is no plain container, module or tensor."""


def simplified(value: Any) -> Any:
    """The number, bytes or list that a call stands for; else ``value``."""
    if not isinstance(value, Call):
        return value
    maker, args = value.maker, value.args
    if _SAME_AS_ARGUMENT.fullmatch(maker):
        return args[0]
    if maker in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
        return bytes_of(value)
    if maker == "builtins.complex":
        return complex(*args)
    if maker == "collections.deque":
        return [*args[0], *value.items] if args and args[0] else value.items
    if maker in ("builtins.range", "builtins.xrange") and not range(*args)[_LONGEST_RANGE:]:
        return list(range(*args))
    if maker.endswith(".PRNGKeyArray") and maker.startswith("jax"):
        return value.state["_base_array"]
    return value


def parts_of(value: Any) -> Parts | None:
    """The parts of a container or object that is no tensor, or ``None`` for text and names."""
    if isinstance(value, dict):
        return Parts(value.items())
    if isinstance(value, list | tuple):
        return Parts(list(enumerate(value)))
    if isinstance(value, set | frozenset):
        return _set_parts(value)
    if not isinstance(value, Call):
        return None
    if value.maker in _SETS:
        return _set_parts(value.args[0] if value.args else ())
    if value.maker.startswith("torch._utils._rebuild_parameter"):  # Around a wrapper subclass.
        return Parts([("", value.args[0])], tensor_attributes(value))
    if value.maker.startswith("torch._tensor._rebuild_from_type"):
        return _wrapper_parts(value)
    state, entries = _attributes(value.state), [*value.entries.items()]
    if value.maker in _MAPPINGS:  # Counters, and Python 2, pass their entries as an argument.
        given = [arg for arg in value.args if isinstance(arg, dict | list)]
        state.pop("_metadata", None)  # The versions of a state dict's modules.
        return Parts([*dict(*given).items(), *entries], state.items())
    if all(part in state for part in _MODULE_PARTS):
        return _module_parts(value, state)
    if value.maker.startswith("__torch__.") and isinstance(value.state, dict):
        return _script_module_parts(value, state)
    if value.maker == "decimal.Decimal":  # Its argument is text, which one side may lack.
        state["value"] = float(value.args[0].replace("sNaN", "NaN"))
    if entries:  # A dict of some other class, which may repeat its entries in arguments or state.
        repeated = {id(None), *map(id, value.entries.values())}
        passed = [(f"@{at}", arg) for at, arg in enumerate(value.args) if id(arg) not in repeated]
        others = [pair for pair in state.items() if pair[0] not in value.entries]
        return Parts(entries, [*passed, *others])
    return Parts([*enumerate([*value.args, *value.items]), *state.items()], (), _class_of(value))


def is_opaque(value: Any, parts: Parts) -> bool:
    """Whether an object is more than its named attributes, as an enum or an exception is."""
    if parts.kind is None or _TEXT_OR_CODE.fullmatch(parts.kind):
        return False
    return not value.state or any(not name_of(arg) and arg is not None for arg in value.args)


def tensor_attributes(call: Call) -> Named:
    """The attributes that were set on a tensor or parameter."""
    has_state = call.maker.endswith("_with_state") or "_rebuild_from_type" in call.maker
    attributes = _attributes(call.args[3]) if has_state else {}
    if "_rebuild_from_type" in call.maker and name_of(call.args[1]) != "torch.Tensor":
        return [(f"@{name}", held) for name, held in attributes.items()]  # As they are in memory.
    return attributes.items()


def key_text(name: Any, position: int) -> str:
    """A dict's key as part of a path."""
    if is_tensor(name):
        return str(position)  # An optimizer's state has tensors as keys.
    scalar = scalar_of(name) if isinstance(name, Call) else None
    return str(scalar) if scalar is not None else name if type(name) is str else _spelled(name)


def _spelled(key: Any, room: int = 1 << 12) -> str:
    """Text that tells two keys apart, as `repr` would. An object's address would not be stable."""
    if isinstance(key, Call) and (scalar := scalar_of(key)) is not None:
        return repr(scalar)
    if not isinstance(key, Call | tuple | list | frozenset):
        return name_of(key) or repr(key)
    items = key.args if isinstance(key, Call) else key
    if len(items) > room:  # Shared references could make the text of a tiny key endless.
        return "..."
    texts = [_spelled(item, room // (len(items) + 1)) for item in items]
    listed = ", ".join(sorted(texts) if isinstance(key, list | frozenset) else texts)
    if isinstance(key, Call):
        return f"{key.maker}({listed})"
    return f"({listed},)" if len(texts) == 1 else f"({listed})"


def enum_text(value: Any) -> str | None:
    """The text that an enum's member has in memory, for a call that may stand for one."""
    if not isinstance(value, Call) or value.state is not None or value.items or value.entries:
        return None
    is_member = len(value.args) == 1 and isinstance(value.args[0], int | str)
    return f"{_bare(value.maker)}({value.args[0]})" if is_member else None


def _attributes(state: Any) -> dict[Any, Any]:
    """An object's state by name. That of a class with slots is a pair of dicts."""
    tables = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if not all(isinstance(table, dict | None) for table in tables):
        return {"state": state}
    return {name: held for table in tables for name, held in (table or {}).items()}


def _set_parts(items: Collection[Any]) -> Parts:
    """A set's order differs between processes, so its items are sorted."""
    are_numbers = all(isinstance(item, int | float) for item in items)
    ordered = sorted(items) if are_numbers else sorted(items, key=lambda item: key_text(item, 0))
    return Parts([("items", ordered)], (), "set")


def _wrapper_parts(call: Call) -> Parts:
    """A subclass that keeps its values in other tensors, split as it is in memory."""
    maker, kind, args, state = call.args
    own: dict[str, Any] = {"@class": _bare(name_of(kind) or "")}
    if name_of(maker) != "torch._utils._rebuild_wrapper_subclass":
        return Parts([*enumerate(args), *_attributes(state).items()], own.items())
    own |= {"@dtype": args[1], "@shape": args[2]}
    held = _attributes(state).items()
    tensors = [pair for pair in held if is_tensor(pair[1])]
    others = [pair for pair in held if not is_tensor(pair[1])]
    return Parts(tensors, [*own.items(), *others]) if tensors else Parts(others, own.items())


def wrapper_of(call: Call) -> tuple[str, dict[Any, Any]] | None:
    """The class and the attributes, with its ``shape``, of a subclass that wraps other tensors."""
    if not call.maker.startswith("torch._tensor._rebuild_from_type"):
        return None
    maker, kind, args, state = call.args
    if name_of(maker) != "torch._utils._rebuild_wrapper_subclass":
        return None
    return name_of(kind) or "", _attributes(state) | {"shape": args[2]}


def _module_parts(call: Call, state: dict[Any, Any]) -> Parts:
    """A module's members are those of its state dict, without ``None`` and transient buffers."""
    transient = state.get("_non_persistent_buffers_set", ())
    transient = transient.args[0] if isinstance(transient, Call) else transient
    held = [pair for part in _MODULE_PARTS for pair in (parts_of(state[part]) or Parts()).members]
    members = [(name, each) for name, each in held if each is not None and name not in transient]
    others = [pair for pair in _without_machinery(state) if pair[0] not in _MODULE_PARTS]
    buffers = [pair for pair in held if pair[0] in transient]
    return Parts(members, [("@class", _bare(_class_of(call))), *others, *buffers])


def _script_module_parts(call: Call, state: dict[Any, Any]) -> Parts:
    """TorchScript keeps parameters, submodules and plain attributes all in one dict."""
    members: list[tuple[Any, Any]] = []
    others = [("@class", _bare(call.maker))]
    for name, held in _without_machinery(state):
        is_module = isinstance(held, Call) and held.maker.startswith("__torch__.")
        (members if is_module or _holds_tensors(held) else others).append((name, held))
    return Parts(members, others)


def _holds_tensors(value: Any) -> bool:
    parts = None if is_tensor(value) else parts_of(simplified(value))
    return is_tensor(value) or any(is_tensor(held) for _, held in (parts or Parts()).members)


def _without_machinery(state: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return [
        (name, held)
        for name, held in state.items()
        if not _MODULE_MACHINERY.fullmatch(str(name))
        and not (isinstance(held, Call) and held.maker == "torch.device")
    ]


def is_tensor(value: Any) -> bool:
    makers = ("torch._utils._rebuild", "torch._tensor._rebuild")
    return isinstance(value, Call) and value.maker.startswith(makers)


def _class_of(call: Call) -> str:
    is_copied = call.maker.startswith(("copyreg.", "copy_reg.")) and call.args
    return (is_copied and name_of(call.args[0])) or call.maker.removeprefix("builtins.")


def _bare(name: str) -> str:
    """A class's name without its module, which moves between versions of a library."""
    return last_key(name)
