"""Pickles read as plain data: nothing that one names is ever imported or called."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

from tensormatch.formats import limits
from tensormatch.formats.io.source import Source
from tensormatch.formats.limits import require_shallow, require_small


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


def unpickle(source: Source, stream: IO[bytes], resolve: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in ``stream``. ``resolve`` gives the object for a persistent id."""
    with source.parsing("the pickle"):
        return _Unpickler(source, stream, resolve).load()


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
        self.globals: dict[str, type[Call]] = {}
        if resolve is not None:
            self.persistent_load = resolve  # type: ignore[assignment]

    def find_class(self, module: str, name: str) -> type[Call]:
        maker = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if maker not in self.globals:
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


_Unpickler.dispatch[pickle.BYTEARRAY8[0]] = _Unpickler._bytearray
_Unpickler.dispatch[pickle.BUILD[0]] = _Unpickler._build
_guard(pickle.SETITEM, slice(-2, -1))
_guard(pickle.SETITEMS, slice(0, None, 2))
_guard(pickle.DICT, slice(0, None, 2))
_guard(pickle.ADDITEMS, slice(None))
_guard(pickle.FROZENSET, slice(None))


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
