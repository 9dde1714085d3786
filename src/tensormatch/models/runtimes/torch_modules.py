"""Runs a PyTorch module, or a method of one, under hooks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tensormatch.backends import view_of
from tensormatch.kernels.running.torch_widening import uncompiled
from tensormatch.models.runtimes import owner_of
from tensormatch.models.runtimes.inputs import called
from tensormatch.models.runtimes.torch_calls import (
    each_tensor,
    float_type,
    hooked,
    is_compiled,
    own_inputs,
    running,
    tensors_in,
)
from tensormatch.models.runtimes.torch_flow import Flow, chosen_by
from tensormatch.models.runtimes.torch_quantized import quantization_of
from tensormatch.models.runtimes.torch_state import State
from tensormatch.models.traces.trace import Call, Kept, Slot, Trace, Value

_RECOMPILES = 1 << 16
"""Each hook is a constant to Dynamo, so a block that is compiled once for all layers is no more."""


def run(model: Any, inputs: Any, trace: Trace) -> None:
    root = owner_of(model)
    trace.quantized = quantization_of(root)
    compiled = has_compiled_parts(model)
    # Only coarse arithmetic flips choices, and watching for them makes compiled code run eagerly.
    coarse = trace.quantized is not None or float_type(root) in (torch.float16, torch.bfloat16)
    recorder = Recorder(trace, Choices(trace) if coarse and not compiled else None)
    # This layer leaves its fused path as soon as it has a hook.
    shuns_hooks = any(isinstance(each, nn.TransformerEncoderLayer) for each in root.modules())
    if compiled or coarse or shuns_hooks:
        trace.unobserved = Trace(trace.store, choices=trace.choices, quantized=trace.quantized)
        with running(root):
            trace.unobserved.finish(called(model, own_inputs(inputs, root)))
    with running(root), _recompiled(model):
        state = State(root, inputs := own_inputs(inputs, root))
        trace.finish(recorder.watch(model, inputs))
        _keep_state(state, trace)


def _keep_state(state: State, trace: Trace) -> None:
    """What has changed is about to be put back, so only that needs a copy."""
    for key, tensor in state.tensors().items():
        if (view := view_of(tensor.detach())) is not None:
            changed = state.has_changed(key, tensor)
            trace.state[key] = Kept(Value(trace.store.keep(view) if changed else view, -1), changed)


def has_compiled_parts(model: Any) -> bool:
    return any(map(is_compiled, owner_of(model).modules()))


@contextmanager
def _recompiled(model: Any) -> Iterator[None]:
    """Code that was compiled before would skip new hooks, and ours must not outlive the run."""
    if not has_compiled_parts(model):
        yield
        return
    limits = dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], _RECOMPILES)
    torch.compiler.reset()
    try:
        with torch._dynamo.config.patch(limits):
            yield
    finally:
        torch.compiler.reset()


class Choices(Flow):
    """Keeps the indices that a model chooses by scores."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def compute(self, func: Any, args: Any, kwargs: Any, sources: frozenset[Any]) -> Any:
        result = func(*args, **kwargs)
        indices = chosen_by(func, args, result)
        if indices is not None and (view := view_of(indices)):
            self.trace.choices.append(self.trace.add(view, str(func)))
        return result


class Recorder:
    """Adds every call's arguments and results to a trace, and with ``grad`` their gradients."""

    def __init__(self, trace: Trace, flow: Flow | None, grad: bool = False) -> None:
        self.trace, self.flow, self.grad = trace, flow, grad
        self._pending: list[tuple[str, bool, dict[str, Tensor]]] = []
        """What hooks saw inside compiled code, which cannot reach the trace from there."""

    def watch(self, model: Any, inputs: Any) -> Any:
        root: nn.Module = owner_of(model)
        with ExitStack() as stack:
            stack.enter_context(hooked(root, partial(self._hook, False), partial(self._hook, True)))
            if self.flow is not None:
                stack.enter_context(uncompiled())
                stack.enter_context(self.flow)
            result = called(model, inputs)
        self._catch_up()
        return result

    def _hook(self, returning: bool, path: str, held: Any) -> Any:
        if torch.compiler.is_compiling():
            copies = {part: tensor.detach().clone() for part, tensor in tensors_in(held).items()}
            self._pending.append((path, returning, copies))
            return held
        with _disable_current_modes() if self.flow else nullcontext():
            self._catch_up()
            return self.record(path, returning, held)

    def _catch_up(self) -> None:
        for event in self._pending:
            self.record(*event)
        self._pending.clear()

    def record(self, path: str, returning: bool, held: Any) -> Any:
        call = self.trace.end(path) if returning else self.trace.begin(path)
        return each_tensor(held, partial(self._slot, call, returning))

    def _slot(self, call: Call, returning: bool, part: str, tensor: Tensor) -> Tensor:
        value = self._kept(tensor, call.module)
        if returning:
            slot = self.trace.returned(call, part, value)
        else:
            slot = call.inputs[part] = Slot(value)
        if not (self.grad and tensor.requires_grad):
            return tensor
        tensor = tensor.clone()  # The original's gradient also has what its other users add.
        tensor.register_hook(partial(self._gradient, slot))
        return tensor

    def _kept(self, tensor: Tensor, origin: str) -> Value:
        view = view_of(tensor)
        assert view is not None
        value = self.trace.add(view, origin)
        if self.flow is not None:
            value.sources |= self.flow.tag_of(tensor).sources - {value}
            self.flow.mark(tensor, value)
        return value

    def _gradient(self, slot: Slot, gradient: Tensor | None) -> None:
        if gradient is not None and (view := view_of(gradient)):
            slot.gradient = Value(self.trace.store.keep(view), -1, slot.value.origin)
