"""Runs PyTorch code that has no modules to hook, and keeps the result of every operation."""

from typing import Any

import torch
from torch import nn

from tensormatch.backends import view_of
from tensormatch.core.imported import is_instance
from tensormatch.kernels.running.torch_widening import uncompiled
from tensormatch.models.runtimes.inputs import called
from tensormatch.models.runtimes.torch_calls import (
    float_type,
    own_inputs,
    running,
    tensors_in,
)
from tensormatch.models.runtimes.torch_flow import Flow, chosen_by, dense_in
from tensormatch.models.runtimes.torch_quantized import quantization_of
from tensormatch.models.traces.trace import Trace


def run(model: Any, inputs: Any, trace: Trace) -> None:
    if is_instance(model, "torch.export", "ExportedProgram"):
        model = model.module()
    root = model if isinstance(model, nn.Module) else None
    dtype = None
    if root is not None:
        dtype, trace.quantized = float_type(root), quantization_of(root)
    # Under a dispatch mode, compiled code runs eagerly and TorchScript fuses nothing.
    trace.unobserved = Trace(trace.store, choices=trace.choices, quantized=trace.quantized)
    with running(root):
        trace.unobserved.finish(called(model, own_inputs(inputs, root, dtype)))
    inputs, capture = own_inputs(inputs, root, dtype), _Capture(trace)
    for tensor in tensors_in(inputs).values():
        capture.mark(tensor, "input")
        capture.keep(tensor, "an input")
    with running(root):
        with uncompiled(), capture:
            result = called(model, inputs)
        trace.finish(result)


class _Capture(Flow):
    """Weights, and what is made of them alone, are not kept."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def keep(self, tensor: torch.Tensor, origin: str) -> Any:
        view = view_of(tensor)
        return view and self.trace.add(view, origin)

    def compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[Any]) -> Any:
        result = func(*args, **kwargs)
        if sources:
            for tensor in dense_in([result]):
                self.keep(tensor, str(func))
            if (indices := chosen_by(func, args, result)) is not None:
                self.trace.choices.append(self.keep(indices, str(func)))
        return result
