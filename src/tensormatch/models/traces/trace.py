"""`Trace`: the values of one run. Every runtime fills one, and every comparison reads one."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.containers import Leaf, Other, Unreadable, leaves
from tensormatch.backends.text import as_text
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.models.traces.keys import Key
from tensormatch.models.traces.store import Store

_SAMPLED = 64
COARSE = "coarser rounding than float32's may reach it"
"""The remark on a graph's value that is made from half precision or from quantized codes."""


@dataclass(eq=False)
class Value:
    """A tensor that a run computed. Modules that hand one on share it."""

    view: View
    position: int
    """In the order of running."""
    origin: str = ""
    """Where the user can find it: a module, a key, a node of a graph, or a line of source."""
    sources: frozenset[Any] = frozenset()
    """If the flow of data was followed: the values that it was made from, and remarks."""
    slot: "Slot | None" = None
    """Where a module first returned it."""

    def made_from(self, sources: Iterable[Any]) -> frozenset[Any]:
        """Note more sources. Returns those of what is computed from this value."""
        self.sources |= frozenset(sources) - {self}
        return frozenset([self])


@dataclass(eq=False)
class Slot:
    """One argument or result of a call, and the gradient that passed back through it."""

    value: Value
    gradient: Value | None = None


@dataclass(eq=False)
class Call:
    """One call of a module, with its tensors by their paths in its arguments and its result."""

    module: str
    number: int
    inputs: dict[str, Slot] = field(default_factory=dict)
    outputs: dict[str, Slot] = field(default_factory=dict)


class Kept(NamedTuple):
    """What a buffer, an attribute or an argument holds after a run."""

    value: Value
    changed: bool


class Quantized(NamedTuple):
    """How a port is quantized, which decides the noise that it may have."""

    bits: int
    """Of its weights."""
    inputs: bool = False
    """Whether what enters a matrix product or convolution has 8 bits."""
    everything: bool = False
    """Whether the values between operations have 8 bits too."""


@dataclass(eq=False)
class Trace:
    """A graph's trace has only `values`. That of a model with modules also has `calls`."""

    store: Store = field(default_factory=Store)
    values: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    """In the order that they began."""
    finished: list[Call] = field(default_factory=list)
    """The same calls, in the order that they returned."""
    outputs: dict[str, Slot] | None = None
    """The model's result. A plain mapping does not say which of its values that is."""
    opaque: dict[str, str] = field(default_factory=dict)
    """The types of the objects in the result that hold no tensors, by key."""
    state: dict[Key, Kept] = field(default_factory=dict)
    """Only a PyTorch module shows it."""
    unobserved: "Trace | None" = None
    """A second run without hooks, for a runtime in which watching may change what runs."""
    choices: list[Value] = field(default_factory=list)
    """The indices that top-k, argmax and sorting gave."""
    quantized: Quantized | None = None
    inferred: bool = False
    """Whether `calls` were inferred from a graph, so that their names may mislead."""
    has_flow: bool = False
    """Whether it is a graph's, whose values all know their sources."""
    _counts: Counter[str] = field(default_factory=Counter)
    _running: list[Call] = field(default_factory=list)
    _known: dict[Hashable, Value] = field(default_factory=dict)

    @property
    def has_modules(self) -> bool:
        """Whether it shows what passed between modules, and nothing else."""
        return bool(self.calls) and self.outputs is not None and not self.inferred

    def add(self, view: View, origin: str = "", *, copy: bool = True) -> Value:
        """Keep a value, unless an equal one is kept already.

        Only the values can tell: a custom kernel changes a tensor without raising its version.
        """
        if not copy:
            self.values.append(Value(view, len(self.values), origin))
            return self.values[-1]
        values = view.read()
        sample = values.flat[:: values.size // _SAMPLED | 1].tobytes()
        likeness = view.dtype, view.shape, sample
        known = self._known.get(likeness)
        if known is None or not same_bytes(values.ravel(), known.view.read().ravel()):
            known = self._known[likeness] = self.add(self.store.keep(view), origin, copy=False)
        return known

    def begin(self, module: str) -> Call:
        self._counts[module] += 1
        call = Call(module, self._counts[module])
        self.calls.append(call)
        self._running.append(call)
        return call

    def end(self, module: str) -> Call:
        """The innermost call of ``module``. Any call inside it that is left has raised."""
        while (call := self._running.pop()).module != module:
            pass
        self.finished.append(call)
        return call

    def returned(self, call: Call, part: str, value: Value) -> Slot:
        slot = call.outputs[part] = Slot(value)
        value.slot = value.slot or slot
        return slot

    def finish(self, result: Any) -> None:
        """Keep what the whole model returned."""
        self.outputs = {}
        for part, leaf in opened(result):
            if isinstance(leaf, View):
                self.outputs[part] = Slot(self.add(leaf))
            elif leaf.value is not None:
                self.opaque[f":{part}" if part else ""] = type(leaf.value).__name__


def opened(result: Any) -> Iterator[tuple[str, View | Other]]:
    """The leaves of a model's result, with text as its bytes, and sets and the like as text."""
    for part, leaf in leaves(result, bookkeeping=False).items():
        yield part, _readable(part, leaf)


def _readable(part: str, leaf: Leaf) -> View | Other:
    if isinstance(leaf, Unreadable):
        raise Error(f"cannot read the output {part}".rstrip() + f": {leaf.error}")
    if isinstance(leaf, Other) and isinstance(leaf.value, set | frozenset | Enum | Number):
        leaf = Other(as_text(leaf.value))
    if isinstance(leaf, Other) and isinstance(leaf.value, str | bytes):
        text = leaf.value.encode() if isinstance(leaf.value, str) else leaf.value
        return _readable(part, leaves(np.frombuffer(text, np.uint8))[""])
    return leaf
