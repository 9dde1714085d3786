"""Leaves a PyTorch module, and the random generators, as they were before a run."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_CONTAINERS = {dict, OrderedDict, defaultdict, set, list, deque}


@contextmanager
def restored(modules: Collection[nn.Module]) -> Iterator[None]:
    """Undo what a run changes: running statistics, counters, caches and hooks.

    Attributes and what they contain go back together. Transformers adds hooks on first use, and
    would add them again if only its flag were reset.
    """
    containers: list[Any] = [vars(module) for module in modules]
    containers += [v for table in containers for v in table.values() if type(v) in _CONTAINERS]
    contents = [container.copy() if container else () for container in containers]
    tensors = [(t, t.detach().clone()) for module in modules for t in _changeable(module)]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            if content:
                (container.update if hasattr(container, "update") else container.extend)(content)
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                tensor.data = tensor.data.resize_as_(values).copy_(values)


def _changeable(module: nn.Module) -> list[torch.Tensor]:
    """Weights are too large to copy, but an embedding with ``max_norm`` rescales its own."""
    found = [*module._buffers.values()]
    if vars(module).get("max_norm") is not None:
        found += module._parameters.values()
    return [t for t in found if t is not None and t.layout is torch.strided and not t.is_meta]


@contextmanager
def forked_generators(device: torch.device | None) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether numbers were drawn. Two models in a row draw the same ones."""
    gpus = [device] if device is not None and device.type == "cuda" else []

    def states() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    before = states()
    with torch.random.fork_rng(gpus):
        yield lambda: not all(map(torch.equal, before, states()))
