"""Pickles read as plain data: nothing that one names is ever imported or called."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, ClassVar

from tensormatch.formats import limits
from tensormatch.formats.io.source import Source
from tensormatch.formats.limits import require_shallow, require_small

_BYTES_BUILT = {
    256: "REDUCE NEWOBJ NEWOBJ_EX OBJ INST EMPTY_SET FROZENSET DICT BINPERSID",
    80: "EMPTY_LIST EMPTY_DICT MARK TUPLE1 TUPLE2 TUPLE3 MEMOIZE BINPUT LONG_BINPUT SETITEM",
    64: "SHORT_BINUNICODE SHORT_BINBYTES SHORT_BINSTRING BINUNICODE UNICODE STRING",
    32: "NONE NEWTRUE NEWFALSE EMPTY_TUPLE DUP BINGET BININT1 BININT2 BININT LONG1 INT FLOAT",
}
"""About what each opcode allocates. One or two bytes of a pickle can ask for any of these."""
_CLASS_BYTES = 2048
_POP: Any = pickle._Unpickler.dispatch[pickle.POP[0]]


class Call:
    """The record of an object that a pickle asked to have built, as ``maker(*args)``."""

    __slots__ = ("args", "entries", "items", "state")

    maker = ""
    """The qualified name. Each name in a pickle gets a subclass, to stand for that global."""

    args: tuple[Any, ...]
    state: Any
    items: list[Any]
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Call":
        call = super().__new__(cls)
        call.args, call.state, call.items, call.entries = args, None, [], kwargs
        return call

    def __call__(self, *args: Any) -> "Call":
        """A pickle can call an object that it has built, such as a bound method."""
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)


def name_of(value: Any) -> str | None:
    """The name, if ``value`` stands for a global such as a class or a dtype."""
    return value.maker if isinstance(value, type) and issubclass(value, Call) else None


def bytes_of(data: Any) -> bytes:
    """The bytes in ``data``. Protocol 2 has no type for them, and stores a call to encode text."""
    if isinstance(data, Call):
        first = data.args[0] if data.args else b""
        return first.encode("latin-1") if isinstance(first, str) else bytes_of(first)
    if not isinstance(data, str | bytes):
        raise TypeError("an array's data is not bytes")
    return data.encode(errors="surrogateescape") if isinstance(data, str) else data


def unpickle(
    source: Source,
    stream: IO[bytes],
    resolve: Callable[[Any], Any] | None = None,
    stand_ins: Mapping[str, Callable[..., Any]] | None = None,
) -> Any:
    """The next pickle in ``stream``.

    ``resolve`` gives the object for a persistent id. ``stand_ins`` are our own functions, to be
    called in place of those that the pickle names.
    """
    with source.parsing("the pickle"):
        unpickler = _Unpickler(source, stream, resolve)
        unpickler.globals.update(stand_ins or {})
        return unpickler.load()


class _Unpickler(pickle._Unpickler):
    """Python's pure unpickler, with limits. The C one would allocate whatever a file asks for."""

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(
        self, source: Source, stream: IO[bytes], resolve: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(_Bounded(source, stream), errors="surrogateescape", encoding="utf-8")
        self.source = source
        self.built = 0
        """About how many bytes the objects made so far take."""
        self.globals: dict[str, Callable[..., Any]] = {}
        if resolve is not None:
            self.persistent_load = resolve  # type: ignore[assignment]

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        maker = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if maker not in self.globals:
            self._charge(_CLASS_BYTES)
            self.globals[maker] = type("Call", (Call,), {"maker": maker, "__slots__": ()})
        return self.globals[maker]

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Call):
            raise pickle.UnpicklingError("it sets the state of something that has none")
        self.stack[-1].state = state

    def _pop(self) -> None:
        """A call on an object whose result is dropped sets its state, as cloudpickle's do."""
        match self.stack[-2:]:
            case [Call() as made, Call(args=(*_, target, state))] if target is made:
                made.state = state
        _POP(self)

    def _charge(self, size: int) -> None:
        self.built += size
        if self.built > limits.PICKLE_MEMORY:
            limit = f"{limits.PICKLE_MEMORY >> 20} MiB"
            raise self.source.error(f"its entries would take more than the limit of {limit}")

    def _check_keys(self, keys: Iterable[Any]) -> None:
        """Refuse deeply nested tuples as keys, since hashing one can overflow the C stack."""
        for key in keys:
            pending, count = [key] if type(key) is tuple else [], 0
            while pending:
                pending += [part for part in pending.pop() if type(part) is tuple]
                require_shallow(self.source, count := count + 1)


def _guard(opcode: bytes, keys: slice) -> None:
    """Make ``opcode`` first check the part of the stack that it is about to hash."""
    load = _Unpickler.dispatch[opcode[0]]

    def guarded(unpickler: _Unpickler) -> None:
        unpickler._check_keys(unpickler.stack[keys])
        load(unpickler)

    _Unpickler.dispatch[opcode[0]] = guarded


def _meter(opcode: bytes, size: int) -> None:
    """Make ``opcode`` first account for the ``size`` bytes that it is about to allocate."""
    load = _Unpickler.dispatch[opcode[0]]

    def metered(unpickler: _Unpickler) -> None:
        unpickler._charge(size)
        load(unpickler)

    _Unpickler.dispatch[opcode[0]] = metered


_Unpickler.dispatch[pickle.BYTEARRAY8[0]] = _Unpickler._bytearray
_Unpickler.dispatch[pickle.BUILD[0]] = _Unpickler._build
_Unpickler.dispatch[pickle.POP[0]] = _Unpickler._pop
_guard(pickle.SETITEM, slice(-2, -1))
_guard(pickle.SETITEMS, slice(0, None, 2))
_guard(pickle.DICT, slice(0, None, 2))
_guard(pickle.ADDITEMS, slice(None))
_guard(pickle.FROZENSET, slice(None))
for _size, _names in _BYTES_BUILT.items():
    for _name in _names.split():
        _meter(getattr(pickle, _name), _size)


class _Bounded:
    """A stream that checks each length before anything is allocated for it."""

    def __init__(self, source: Source, stream: IO[bytes]) -> None:
        self.source, self.stream = source, stream
        self.start = self.position = stream.tell()
        self.end = min(source.size, self.start + limits.HEADER_BYTES)

    def read(self, count: int) -> bytes:
        self.position += count
        if self.position > self.end:
            self.source.require(self.position, "the pickle")
            require_small(self.source, self.position - self.start, "the pickle")
        return self.stream.read(count)

    def readline(self) -> bytes:
        line = self.stream.readline(self.end - self.position)
        self.position += len(line)
        if not line.endswith(b"\n"):
            self.read(1)
        return line
