"""What each object of a pickle holds, told from the call that would rebuild it.

The answers are those that `backends.members` gives for the object itself.
"""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

from tensormatch.backends.meaning import array_extras, key_extras
from tensormatch.backends.members import (
    MODULE_PARTS,
    OBJECT,
    SCRIPT_MODULE,
    Members,
    extras_in,
    keyed_members,
    module_members,
    named,
    with_extras,
)
from tensormatch.backends.text import Printed
from tensormatch.core.paths import last_key
from tensormatch.formats.pytorch.pickle_arrays import numpy_dtype, scalar_of
from tensormatch.formats.pytorch.tensors import Storage
from tensormatch.formats.pytorch.unpickler import Call, bytes_of, name_of

_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_SETS = ("builtins.set", "builtins.frozenset")
_SAME_AS_ARGUMENT = re.compile(
    r"torch\.Size|torch\.jit\._pickle\.(build_\w*list|restore_type_tag)"
    r"|torch\._utils\._rebuild_device_tensor_from\w+"
)
_VALUES: dict[str, Callable[..., Any]] = {
    "builtins.complex": complex,
    "builtins.slice": slice,
    "datetime.date": date,
    "datetime.datetime": datetime,
    "datetime.time": time,
    "datetime.timedelta": timedelta,
    "datetime.timezone": timezone,
    "decimal.Decimal": Decimal,
    "fractions.Fraction": lambda *terms: Fraction(*map(int, str(terms[0]).split("/")), *terms[1:]),
    "logging.getLogger": lambda name=None: "Logger",
    "torch.device": lambda *parts: ":".join(map(str, parts)),
}
"""Our own ways to build the values that are compared whole, from arguments that are plain too."""
_PLAIN = (int, float, str, bytes, type(None), timedelta, timezone)
_LONGEST_RANGE = 1 << 20


def simplified(value: Any, depth: int = 0) -> Any:
    """The number, date, text, bytes or list that a call stands for; else ``value``."""
    if not isinstance(value, Call):
        return name_of(value) or value
    maker, args = value.maker, value.args
    if _SAME_AS_ARGUMENT.fullmatch(maker):
        return args[0]
    if maker in ("_codecs.encode", "builtins.bytes", "builtins.bytearray"):
        return bytes_of(value)
    if maker in _VALUES and depth < 3 and len(args) <= 3:
        plain = [simplified(arg, depth + 1) for arg in args]
        if all(isinstance(arg, _PLAIN) for arg in plain):
            return _built(value, plain)
    if maker.startswith("pathlib.") and all(isinstance(arg, str) for arg in args):
        return str(PurePosixPath(*args))
    if maker == "numpy.dtype":
        return repr(numpy_dtype(value))
    if maker == "collections.deque":
        return [*args[0], *value.items] if args and args[0] else value.items
    if maker in ("builtins.range", "builtins.xrange") and not range(*args)[_LONGEST_RANGE:]:
        return list(range(*args))
    return value


def _built(call: Call, args: list[Any]) -> Any:
    try:
        return _VALUES[call.maker](*args)
    except (ArithmeticError, TypeError, ValueError):  # Python 2 wrote a date's bytes as text.
        return call


def enum_text(call: Call) -> Printed | None:
    """The text that an enum's member has in memory, for a call that may stand for one."""
    is_bare = call.state is None and not (call.items or call.entries)
    if not (is_bare and len(call.args) == 1 and isinstance(call.args[0], int | str)):
        return None
    return Printed(f"{last_key(call.maker)}({call.args[0]})", call.maker)


def set_items(value: Any) -> Any:
    """The items of a set, or ``None`` for anything else."""
    if isinstance(value, Call) and value.maker in _SETS:
        return value.args[0] if value.args else ()
    return value if isinstance(value, set | frozenset) else None


def members_of(call: Call) -> Members:
    """The members of a container or object that is no array."""
    if call.maker.startswith("torch._utils._rebuild_parameter"):  # Around a wrapper subclass.
        return (tensor_extras(call) or Members())._replace(items=[("", call.args[0])])
    if call.maker.startswith("torch._tensor._rebuild_from_type"):
        return _wrapper_members(call)
    if call.maker.endswith(".PRNGKeyArray") and call.maker.startswith("jax"):
        *_, name, _tag = call.state["_impl"].args
        return key_extras(name)._replace(items=[("", call.state["_base_array"])])
    # What a partial returns has it as an argument. Protocol 2 passes keywords to a class that way.
    if call.maker == "functools.partial" and not isinstance(call.args[0], type(call)):
        parts = zip(("func", "args", "keywords"), call.state, strict=False)
        return Members((), list(parts), (), OBJECT, ("partial",))
    kind, args = class_of(call), _arguments(call)
    state = {name: held for name, held in named(call.state).items() if not _is_device(held)}
    if kind in _MAPPINGS:  # Counters, and Python 2, pass their entries as an argument.
        given = [arg for arg in args if isinstance(arg, dict | list)]
        return with_extras(keyed_members((dict(*given) | call.entries).items()), state, kind)
    if all(part in state for part in MODULE_PARTS):
        return _module_members(kind, state)
    if kind.startswith("__torch__.") and isinstance(call.state, dict):
        return _script_module_members(kind, state)
    if call.entries or call.items:  # A subclass of dict or list, whose arguments may repeat those.
        repeated = {id(None), *map(id, call.entries.values())}
        passed = {f"@{at}": arg for at, arg in enumerate(args) if id(arg) not in repeated}
        listed = [("", call.items)] if call.items else []
        return with_extras(keyed_members([*call.entries.items(), *listed]), passed | state, kind)
    # A class goes by its bare name, since its module moves between versions of a library.
    return Members(enumerate(args), state.items(), (), OBJECT, (last_key(kind),))


def class_of(call: Call) -> str:
    return (_is_copied(call) and name_of(call.args[0])) or call.maker.removeprefix("builtins.")


def tensor_extras(call: Call) -> Members | None:
    """The attributes that were set on a tensor or parameter.

    A pickle keeps them, so even a plain one has a form. A state dict drops a parameter's.
    """
    has_class = "_rebuild_from_type" in call.maker
    attributes = named(call.args[3]) if has_class or call.maker.endswith("_with_state") else {}
    is_subclass = has_class and name_of(call.args[1]) != "torch.Tensor"
    plain = "pickled parameter" if "_rebuild_parameter" in call.maker else "pickled tensor"
    return array_extras(attributes, OBJECT if is_subclass else plain)


def wrapper_of(call: Call) -> tuple[str, dict[Any, Any]] | None:
    """The class and the attributes, with its ``shape``, of a subclass that wraps other tensors."""
    if not call.maker.startswith("torch._tensor._rebuild_from_type"):
        return None
    maker, kind, args, state = call.args
    if name_of(maker) != "torch._utils._rebuild_wrapper_subclass":
        return None
    return name_of(kind) or "", named(state) | {"shape": args[2]}


def is_tensor(value: Any) -> bool:
    makers = ("torch._utils._rebuild", "torch._tensor._rebuild")
    return isinstance(value, Call) and value.maker.startswith(makers)


def key_text(name: Any) -> str:
    """A dict's key as part of a path."""
    scalar = scalar_of(name) if isinstance(name, Call) else None
    return str(scalar) if scalar is not None else name if type(name) is str else _spelled(name)


def _spelled(key: Any, room: int = 1 << 12) -> str:
    """Text that tells two keys apart, as `repr` would. An object's address would not be stable."""
    if isinstance(key, Call) and (scalar := scalar_of(key)) is not None:
        return repr(scalar)
    if not isinstance(key, Call | tuple | list | frozenset | dict):
        return name_of(key) or ("storage" if isinstance(key, Storage) else repr(key))
    items: Any = key.items() if isinstance(key, dict) else key
    if isinstance(key, Call):
        items = (*key.args, *filter(None, (key.state, key.items, key.entries)))
    if len(items) > room:  # Shared references could make the text of a tiny key endless.
        return "..."
    texts = [_spelled(item, room // (len(items) + 1)) for item in items]
    listed = ", ".join(sorted(texts) if isinstance(key, list | frozenset | dict) else texts)
    if isinstance(key, Call):
        return f"{key.maker}({listed})"
    return f"({listed},)" if len(texts) == 1 else f"({listed})"


def _is_copied(call: Call) -> bool:
    return call.maker.startswith(("copyreg.", "copy_reg.")) and bool(call.args)


def _arguments(call: Call) -> list[Any]:
    """What the class is given. Old protocols pass it, and its base, to a function instead."""
    if not _is_copied(call):
        return list(call.args)
    rest = call.args[2:] if call.maker.endswith("_reconstructor") else call.args[1:]
    return [arg for arg in rest if arg is not None]


def _is_device(value: Any) -> bool:
    return isinstance(value, Call) and value.maker == "torch.device"


def _wrapper_members(call: Call) -> Members:
    """A subclass that keeps its values in other tensors."""
    maker, kind, args, state = call.args
    own: dict[str, Any] = {"@class": last_key(name_of(kind) or "")}
    held = {name: each for name, each in extras_in(named(state)).items() if not _is_device(each)}
    if name_of(maker) != "torch._utils._rebuild_wrapper_subclass":
        return Members(enumerate(args), held.items(), own.items(), "wrapper")
    own |= {"@dtype": args[1], "@shape": args[2]}
    inner = {name: each for name, each in held.items() if is_tensor(each)} or held
    others = {name: each for name, each in held.items() if name not in inner}
    return Members(inner.items(), (), (own | others).items(), "wrapper")


def _module_members(kind: str, state: dict[Any, Any]) -> Members:
    transient = set_items(state.get("_non_persistent_buffers_set")) or ()
    return module_members(last_key(kind), state, _entries, transient)


def _script_module_members(kind: str, state: dict[Any, Any]) -> Members:
    """TorchScript keeps parameters, submodules and plain attributes all in one dict."""
    items: list[tuple[Any, Any]] = []
    extras = [("@class", last_key(kind))]
    for name, held in extras_in(state).items():
        is_module = isinstance(held, Call) and held.maker.startswith("__torch__.")
        has_tensors = is_tensor(held) or any(is_tensor(each) for _, each in _entries(held))
        (items if is_module or has_tensors else extras).append((name, held))
    return Members(items, (), extras, SCRIPT_MODULE)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    container = simplified(container)
    if isinstance(container, Call):
        return list(members_of(container).items)
    if isinstance(container, list | tuple):
        return list(enumerate(container))
    return list(container.items()) if isinstance(container, dict) else []
