"""Runs a PyTorch module under hooks."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from tensormatch.backends import view_of
from tensormatch.core.errors import Error
from tensormatch.kernels.running.generators import forked_generators
from tensormatch.kernels.running.torch_state import restored
from tensormatch.models.recorder import Recorder

_COMPILED = "_orig_mod"
"""Where `torch.compile` keeps the module that it wraps."""


def run(model: nn.Module, inputs: Any, recorder: Recorder) -> None:
    named = dict(model.named_modules())
    modules = {uncompiled(path): module for path, module in named.items()}
    for path, module in modules.items():
        _require_recordable(path or "the model", module)
    tensors = chain(model.parameters(), model.buffers())
    device = next((tensor.device for tensor in tensors if not tensor.is_meta), None)
    inputs = _each(inputs, partial(_own_copy, device=device))
    with restored(named.values()), ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Code that is compiled already would skip new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for path, module in modules.items():
            if path:
                stack.enter_context(module.register_forward_hook(partial(_left, recorder, path)))
                hook = partial(_entered, recorder, path)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        drew = stack.enter_context(forked_generators(device))
        if isinstance(inputs, dict):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        if drew() and any(module.training for module in modules.values()):
            raise Error(
                "the model drew random numbers in training mode, as dropout does, so no two runs "
                "would agree; call model.eval() first"
            )
        recorder.leave("", output)


def _left(recorder: Recorder, path: str, module: nn.Module, args: Any, output: Any) -> None:
    recorder.leave(path, output)


def _entered(recorder: Recorder, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    first: Any = next(chain(args, kwargs.values()), None)
    if type(first) is torch.Tensor and not first.is_meta and (view := view_of(first)):
        recorder.enter(path, view)


def uncompiled(path: str) -> str:
    return ".".join(step for step in path.split(".") if step != _COMPILED)


def _require_recordable(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise Error(f"{name} is TorchScript, which runs no hooks; pass the original module")
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise Error(f"{name} has no weights yet; run the model once first")
    if module.training and isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
        raise Error(
            f"{name} is a Dropout in training mode, so no two runs would agree; "
            "call model.eval() first"
        )


def _each(inputs: Any, change: Callable[[Any], Any]) -> Any:
    return tree_map(change, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def _own_copy(value: Any, device: torch.device | None) -> Any:
    """An input that the model may overwrite, or append to as it does with a key-value cache."""
    if isinstance(value, np.ndarray):
        return torch.as_tensor(value.copy(), device=device)
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    return value if callable(value) else copy.deepcopy(value)


def float_type(model: nn.Module) -> torch.dtype | None:
    """The float type that most of the weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if not isinstance(weight, nn.UninitializedParameter):
            sizes[weight.dtype] += weight.numel()
    return max(filter(computable, sizes), key=sizes.__getitem__, default=None)


def computable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def cast(inputs: Any, dtype: torch.dtype) -> Any:
    """``inputs`` with their float tensors in this type."""

    def change(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value = torch.as_tensor(value.copy())
        floats = isinstance(value, torch.Tensor) and computable(value.dtype)
        return value.to(dtype) if floats else value

    return _each(inputs, change)
