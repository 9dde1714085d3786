"""Lists what a PyTorch module holds: its weights, and whatever may be a copy of one."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensormatch.core.dtypes import DTYPES, dtype_of
from tensormatch.kernels.constants import Holdings
from tensormatch.kernels.runners.runner import is_computable
from tensormatch.kernels.running.torch_state import saved_tensors


def holdings_of(module: nn.Module) -> Holdings:
    weights = [
        (names, tuple(weight.shape), _only_value(weight.detach()))
        for weight, names in named_weights(module).items()
        if is_plain(weight) and is_computable(dtype_of(weight.dtype))
    ]
    size = sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
    arrays, numbers = [], set()
    for name, attribute in (pair for each in module.modules() for pair in vars(each).items()):
        for value in _numeric(attribute, depth=3) if name != "_parameters" else ():
            if isinstance(value, float):
                numbers.add(name)
            else:
                arrays.append(math.prod(value.shape))
    return Holdings(weights, size, tuple(arrays), frozenset(numbers))


def is_plain(value: Any) -> bool:
    """Whether a value is a dense tensor that can be copied and cast."""
    if type(value) not in (Tensor, nn.Parameter) or value.layout is not torch.strided:
        return False
    dtype = DTYPES.get(str(value.dtype).removeprefix("torch."))
    return dtype is not None and dtype.bits >= 8 and not (value.is_meta or value.is_nested)


def named_weights(module: nn.Module) -> dict[Tensor, tuple[str, ...]]:
    """The parameters and running statistics, with all their names. Other buffers may be masks."""
    found: dict[Tensor, tuple[str, ...]] = {}
    for name, tensor in saved_tensors(module, repeats=True).items():
        if isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var")):
            found[tensor] = (*found.get(tensor, ()), name)
    return found


def _numeric(value: Any, depth: int) -> Iterator[Tensor | np.ndarray | float]:
    if isinstance(value, partial):
        value = [*value.args, *value.keywords.values()]
    if isinstance(value, Tensor | np.ndarray | float) and not nn.parameter.is_lazy(value):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numeric(item, depth - 1)


def _only_value(tensor: Tensor) -> float | None:
    return float(least) if tensor.numel() and (least := tensor.min()) == tensor.max() else None
