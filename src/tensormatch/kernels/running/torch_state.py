"""Notices what a run changes in a PyTorch module, and leaves the module as it was before."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tensormatch.check.assertions import same_bits
from tensormatch.core.paths import joined, uncompiled_path

_CONTAINERS = {dict, OrderedDict, defaultdict, set, list, deque}
BOOKKEEPING = "num_batches_tracked"
"""A buffer that only counts calls, which fused batch norms do not keep up."""


class SharedState:
    """The saved tensors that two sides both have. Those that either overwrites are outputs."""

    def __init__(self, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> None:
        self._names = [n for n in ours if n in theirs and ours[n].shape == theirs[n].shape]
        self._written: set[str] = set()
        self.has_buffers = not all(isinstance(theirs[name], nn.Parameter) for name in self._names)

    @contextmanager
    def watching(self, module: nn.Module | None) -> Iterator[dict[str, Tensor]]:
        """Yields a dict that gets a copy of each tensor that this run, or one before, changed."""
        tensors = saved_tensors(module)
        before = {name: tensors[name].detach().clone() for name in self._names}
        written: dict[str, Tensor] = {}
        yield written
        for name, tensor in saved_tensors(module).items():
            if name not in before or tensor.shape != before[name].shape:
                continue
            if name in self._written or not same_values(tensor, before[name]):
                self._written.add(name)
                written[name] = tensor.detach().clone()


def saved_tensors(root: nn.Module | None, repeats: bool = False) -> dict[str, Tensor]:
    """The plain parameters and persistent buffers, by their names without `torch.compile`."""
    found = {}
    for path, module in (
        root.named_modules(remove_duplicate=not repeats) if root is not None else ()
    ):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_saved = name != BOOKKEEPING and name not in module._non_persistent_buffers_set
            if is_saved and type(tensor) in (Tensor, nn.Parameter) and _is_dense(tensor):
                found[uncompiled_path(joined(path, name))] = tensor
    return found


@contextmanager
def restored(modules: Collection[nn.Module]) -> Iterator[None]:
    """Undo what a run changes: running statistics, counters, caches and hooks.

    Attributes and what they contain go back together. Transformers adds hooks on first use, and
    would add them again if only its flag were reset. Likewise nothing goes back if weights were
    overwritten: RWKV rescales its own once, and would do so again.
    """
    own = (t for each in modules for t in (*each._parameters.values(), *each._buffers.values()))
    if any(map(nn.parameter.is_lazy, own)):  # Its first run builds it, which cannot be undone.
        yield
        return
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
                if not same_values(tensor, values):
                    tensor.data = memory.copy_(values)


def same_values(tensor: Tensor, values: Tensor) -> bool:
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
    return [t for t in found if t is not None and _is_dense(t)]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
