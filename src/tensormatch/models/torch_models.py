"""Runs a PyTorch module under hooks, and leaves it as it was."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map

from tensormatch.backends import view_of
from tensormatch.core.errors import Error
from tensormatch.models.tape import Tape

_COMPILED = "_orig_mod"
"""Where `torch.compile` keeps the module that it wraps."""


def run(model: nn.Module, inputs: Any, tape: Tape) -> None:
    modules = {_uncompiled(path): module for path, module in model.named_modules()}
    for path, module in modules.items():
        _require_recordable(path or "the model", module)
    device = next((tensor.device for tensor in _state(model).values() if not tensor.is_meta), None)
    inputs = _each(inputs, partial(_own_copy, device=device))
    with _restored(model), ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Code that is compiled already would skip new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for path, module in modules.items():
            if path:
                stack.enter_context(module.register_forward_hook(partial(_left, tape, path)))
            if path and tape.layer_inputs:
                hook = partial(_entered, tape, path)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        drew = stack.enter_context(_forked_generators(device))
        if isinstance(inputs, dict):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        if drew() and any(module.training for module in modules.values()):
            raise Error(
                "the model drew random numbers in training mode, as dropout does, so no two runs "
                "would agree; call model.eval() first"
            )
        tape.leave("", output)


def _left(tape: Tape, path: str, module: nn.Module, args: Any, output: Any) -> None:
    tape.leave(path, output)


def _entered(tape: Tape, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    first: Any = next(chain(args, kwargs.values()), None)
    if type(first) is torch.Tensor and not first.is_meta and (view := view_of(first)):
        tape.enter(path, view)


def _uncompiled(path: str) -> str:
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


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Undo what a run changes: running statistics, counters and caches."""
    tables = [(table, dict(table)) for m in model.modules() for table in (vars(m), m._buffers)]
    plain = [b for b in model.buffers() if b.layout is torch.strided and not b.is_meta]
    buffers = [(buffer, buffer.detach().clone()) for buffer in plain]
    try:
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data = buffer.data.resize_as_(values).copy_(values)


@contextmanager
def _forked_generators(device: torch.device | None) -> Iterator[Callable[[], bool]]:
    """Gives a test of whether numbers were drawn. Two models in a row draw the same ones."""
    gpus = [device] if device is not None and device.type == "cuda" else []

    def states() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    before = states()
    with torch.random.fork_rng(gpus):
        yield lambda: not all(map(torch.equal, before, states()))


def _state(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def float_type(model: nn.Module) -> torch.dtype | None:
    """The float type that most of the weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if not nn.parameter.is_lazy(weight) and _computable(weight):
            sizes[weight.dtype] += weight.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _computable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def cast(inputs: Any, dtype: torch.dtype) -> Any:
    """``inputs`` with their float tensors in this type."""

    def change(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value = torch.as_tensor(value.copy())
        return value.to(dtype) if isinstance(value, torch.Tensor) and _computable(value) else value

    return _each(inputs, change)


def types_of(model: nn.Module) -> dict[str, torch.dtype]:
    return {_uncompiled(name): tensor.dtype for name, tensor in _state(model).items()}


def widened(model: nn.Module, partner: Callable[[str], torch.dtype | None]) -> nn.Module:
    """A float32 copy. Each weight is first rounded to the type that ``partner`` gives its name."""
    model = copy.deepcopy(model)
    for name, tensor in _state(model).items():
        if _computable(tensor):
            other = partner(_uncompiled(name))
            rounded = tensor.data.to(other) if other and other.is_floating_point else tensor.data
            tensor.data = rounded.float()
    return model
