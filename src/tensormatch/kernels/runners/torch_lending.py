"""Gives a PyTorch module other weights for one call: cast, widened or varied."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.paths import uncompiled_path
from tensormatch.kernels.runners.runner import (
    Arrays,
    Call,
    parameter_path,
    weight_types,
    widened_type,
)
from tensormatch.kernels.runners.torch_holdings import is_plain, named_weights
from tensormatch.kernels.running.torch_state import restored


def lend_copies(stack: ExitStack, module: nn.Module, call: Call, device: torch.device) -> None:
    """Let a module run on copies of its weights, in the call's type, until ``stack`` closes."""
    stack.enter_context(restored(list(module.modules())))
    casts, varied, copies = casts_of(module, call), _varied(module, call), {}
    for weight in _weights(module):
        own = dtype_of(weight.dtype)
        dtype = casts.get(own, own)
        copy = varied.get(weight, weight).detach().to(device, getattr(torch, dtype.name), copy=True)
        copies[weight] = _stand_in(weight, copy, call)
    _replace(stack, module, copies)


def lend_in_place(stack: ExitStack, module: nn.Module, call: Call) -> None:
    """Give the weights themselves the call's values, since a function may hold them."""
    stack.enter_context(restored(list(module.modules())))
    for weight, values in _varied(module, call).items():
        stack.callback(setattr, weight, "data", weight.data)
        weight.data = values
    if call.wide is not None and call.differentiated is not None:  # A gradient has its leaf's type.
        weights = parameters_of(module, call).values()
        _replace(stack, module, {w: _stand_in(w, w.detach(), call) for w in weights})


def parameters_of(module: nn.Module, call: Call) -> Arrays:
    """By their paths, without the prefix under which `torch.compile` keeps a module."""
    return {
        parameter_path(uncompiled_path(name), call): weight
        for name, weight in module.named_parameters()
        if is_plain(weight)
    }


def casts_of(module: nn.Module, call: Call) -> dict[DType, DType]:
    return weight_types([(dtype_of(w.dtype), w.numel()) for w in _weights(module)], call.dtype)


def _weights(module: nn.Module) -> list[Tensor]:
    return [w for w in (*module.parameters(), *module.buffers()) if is_plain(w)]


def _varied(module: nn.Module, call: Call) -> dict[Tensor, Tensor]:
    """Copies with the call's values, by the weights that they stand for."""
    return {
        weight: torch.empty_like(weight.detach()).copy_(torch.from_numpy(call.weights[name]))
        for weight, (name, *_) in (named_weights(module).items() if call.weights else ())
        if name in call.weights
    }


def _stand_in(weight: Tensor, values: Tensor, call: Call) -> Tensor:
    """The values in the call's wide type, and as a parameter if the weight is one."""
    values = values.to(getattr(torch, widened_type(dtype_of(values.dtype), call.wide).name))
    if isinstance(weight, nn.Parameter):
        values = nn.Parameter(values, weight.requires_grad and call.differentiated is not None)
        vars(values).update(vars(weight))
    return values


def _replace(stack: ExitStack, module: nn.Module, copies: dict[Tensor, Tensor]) -> None:
    for table in (t for each in module.modules() for t in (each._parameters, each._buffers)):
        for key, weight in list(table.items()):
            if weight in copies:
                stack.callback(table.__setitem__, key, weight)
                table[key] = copies[weight]
