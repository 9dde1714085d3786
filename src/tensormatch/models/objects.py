"""The tensors inside a model's output where it is no container, such as a key-value cache."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tensormatch.backends.containers import Leaf, Other, children, leaves
from tensormatch.core.paths import joined


def opened(output: Any) -> Iterator[tuple[str, Leaf]]:
    """The leaves, with text as its bytes, and each object as the tensors that it holds, if any."""
    for path, leaf in leaves(output).items():
        if not isinstance(leaf, Other):
            yield path, leaf
        elif isinstance(leaf.value, str | bytes):
            text = leaf.value.encode() if isinstance(leaf.value, str) else leaf.value
            yield from leaves(np.frombuffer(text, np.uint8), path).items()
        else:
            yield from [*_held(leaf.value, path, {})] or [(path, leaf)]


def _held(value: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Leaf]]:
    """Plain numbers are left out: they are bookkeeping, which each class does in its own way."""
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        yield from leaves(value, path).items()
        return
    seen[id(value)] = value
    for name, item in children(value) or _attributes(value):
        if name != "_parameters":  # It may refer to the model, whose weights are no result.
            yield from _held(item, joined(path, name), seen)


def _attributes(value: Any) -> Iterable[tuple[str, Any]]:
    state: Any = object.__getstate__(value)  # A pair, if the class has slots.
    tables = state if isinstance(state, tuple) else (state,)
    return [item for table in tables if table for item in table.items()]
