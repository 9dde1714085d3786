"""Runs PyTorch code that has no modules to hook, and keeps the result of every operation."""

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tensormatch.backends import view_of
from tensormatch.core.imported import is_instance
from tensormatch.kernels.running.torch_widening import uncompiled
from tensormatch.models.runtimes.inputs import called
from tensormatch.models.runtimes.torch_calls import (
    float_type,
    is_dense,
    own_inputs,
    running,
    tensors_in,
)
from tensormatch.models.runtimes.torch_flow import Flow, chosen_by, dense_in, name_of
from tensormatch.models.runtimes.torch_quantized import quantization_of
from tensormatch.models.traces.trace import COARSE, Trace, Value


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
        capture.mark(tensor, capture.keep(tensor, "an input"))
    with running(root):
        with uncompiled(), capture:
            result = called(model, inputs)
        for tensor in tensors_in(result).values():  # It may be a view, which was not kept.
            if value := capture.keep(tensor, ""):
                value.made_from(capture.tag_of(tensor).sources)
        trace.finish(result)
    trace.has_flow = True


class _Capture(Flow):
    """Weights, and what is made of them alone, are not kept."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self._kept: list[tuple[torch.Tensor, Value]] = []
        """The results of the running operation."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        while self._kept:
            tensor, value = self._kept.pop()
            value.made_from(self.tag_of(tensor).sources)
            self.mark(tensor, value)
        return result

    def keep(self, tensor: torch.Tensor, origin: str) -> Any:
        view = view_of(tensor)
        return view and self.trace.add(view, origin)

    def compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[Any]) -> Any:
        result = func(*args, **kwargs)
        for tensor in dense_in([result] if _may_round(func, (args, kwargs, result)) else []):
            self.add(tensor, [COARSE])
        if sources - {COARSE}:
            for tensor in dense_in([result]):
                if value := self.keep(tensor, str(func)):
                    self._kept.append((tensor, value))
            if (indices := chosen_by(func, args, result)) is not None:
                self.trace.choices.append(self.keep(indices, str(func)))
        return result


def _may_round(func: Any, held: Any) -> bool:
    """Empty memory may be for a custom kernel, which fills it unseen."""
    if getattr(func, "namespace", None) not in ("aten", "prim") or "empty" in name_of(func):
        return True
    tensors = (t for t in tree_leaves(held) if isinstance(t, torch.Tensor))
    return any(not is_dense(t) or (t.itemsize <= 2 and t.dtype is not torch.bool) for t in tensors)
