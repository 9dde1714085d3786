"""The backward pass, for either model: random gradients of the outputs go in, and nothing stays."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.models.runtimes.torch_calls import each_tensor, tensors_in


def differentiable(inputs: Any) -> Any:
    """Float inputs get gradients too. They are no leaves, so that a model may overwrite them."""
    return each_tensor(
        inputs, lambda _, t: t.requires_grad_().clone() if t.is_floating_point() else t
    )


def is_continuous(view: View) -> bool:
    """Whether an input needs a gradient in both models or neither, as a mask of floats does not."""
    if view.dtype.kind != "float":
        return False
    values = view.values()
    return bool((values != values.round()).any())


def backward(
    result: Any,
    seeds: Mapping[str, Tensor],
    parameters: Sequence[Tensor],
    mode: AbstractContextManager[Any],
) -> dict[Tensor, Tensor]:
    """The gradient of each parameter that gets one. Its own ``grad`` is left as it was."""
    tensors = tensors_in(result)
    parts = [part for part in seeds if part in tensors and tensors[part].requires_grad]
    if not parts:
        raise Error("no output of the model has a gradient, so grad=True cannot compare any")
    outputs = [tensors[part] for part in parts]
    given = [seeds[part].to(tensors[part], copy=True) for part in parts]
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        with mode:  # `autograd.grad` would touch nothing, but reentrant checkpoints refuse it.
            torch.autograd.backward(outputs, given)
        return {p: p.grad.to_dense() for p in parameters if p.grad is not None}
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient
