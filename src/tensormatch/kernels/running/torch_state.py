"""Leaves a PyTorch module as it was before a run."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tensormatch.check.assertions import same_bits

_CONTAINERS = {dict, OrderedDict, defaultdict, set, list, deque}


@contextmanager
def restored(modules: Collection[nn.Module]) -> Iterator[None]:
    """Undo what a run changes: running statistics, counters, caches and hooks.

    Attributes and what they contain go back together. Transformers adds hooks on first use, and
    would add them again if only its flag were reset. Likewise nothing goes back if weights were
    overwritten: RWKV rescales its own once, and would do so again.
    """
    containers: list[Any] = [vars(module) for module in modules]
    containers += [v for table in containers for v in table.values() if type(v) in _CONTAINERS]
    contents = [container.copy() if container else () for container in containers]
    small = {id(t): t for module in modules for t in _changeable(module)}
    tensors = [(t, t.data, t.detach().clone()) for t in small.values()]
    weights = [t for module in modules for t in module._parameters.values() if id(t) not in small]
    versions = [(t, t._version) for t in weights if t is not None and not t.is_inference()]
    try:
        yield
    finally:
        if all(weight._version == version for weight, version in versions):
            for container, content in zip(containers, contents, strict=True):
                if container or content:  # Most are tables of hooks, and stay empty.
                    _refill(container, content)
            for tensor, memory, values in tensors:
                if not _same(tensor, values):
                    tensor.data = memory.copy_(values)


def _same(tensor: Tensor, values: Tensor) -> bool:
    """NaN counts as equal: an expanded view of it could not be written back."""
    return torch.equal(tensor, values) or same_bits(tensor, values)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(content)


def _changeable(module: nn.Module) -> list[Tensor]:
    """Weights are too large to copy, but an embedding with ``max_norm`` rescales its own."""
    found = [*module._buffers.values(), *(v for v in vars(module).values() if type(v) is Tensor)]
    if vars(module).get("max_norm") is not None:
        found += module._parameters.values()
    dense = [t for t in found if t is not None and t.layout is torch.strided]
    return [t for t in dense if not (t.is_meta or t.is_nested)]
