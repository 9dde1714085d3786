"""The kinds of model that can be run. To add one, write a module that fits `Runtime`."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Protocol

from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.kernels.running.callables import module_behind
from tensormatch.models.traces import recordings
from tensormatch.models.traces.store import Store
from tensormatch.models.traces.trace import Trace


class Runtime(Protocol):
    """Runs one kind of model, and adds the values that it computes to a trace."""

    def run(self, model: Any, inputs: Any, trace: Trace) -> None: ...


def owner_of(model: Any) -> Any:
    """The PyTorch module that ``model`` is, or whose method it is, if hooks can watch it."""
    owner = module_behind(model)
    return None if _is_graph(owner) else owner


def _is_graph(model: Any) -> bool:
    return (
        is_instance(model, "torch.export", "ExportedProgram")
        or is_instance(model, "torch.export", "UnflattenedModule")
        or is_instance(model, "torch.fx", "GraphModule")
        or is_instance(model, "torch.jit", "ScriptModule")
    )


def is_onnx(model: Any) -> bool:
    is_session = is_instance(model, "onnxruntime", "InferenceSession")
    return is_session or isinstance(model, str | os.PathLike)


KINDS: dict[str, Callable[[Any], bool]] = {
    "onnx_models": is_onnx,
    "torch_graphs": _is_graph,
    "torch_modules": lambda model: owner_of(model) is not None,
    "functions": callable,
}
"""Each runtime's module, which is imported on first use, with a test of whether it applies."""


def runtime_of(model: Any) -> Runtime:
    for name, accepts in KINDS.items():
        if accepts(model):
            return import_module(f"{__name__}.{name}")
    raise Error(
        "a model is a module, a function, an exported program, an ONNX file or session, "
        f"or a mapping of tensors, not a {type(model).__name__}"
    )


def trace_of(model: Any, inputs: Any, store: Store, role: str) -> Trace:
    """Run ``model``, unless it is a mapping of what it computed."""
    if isinstance(model, Mapping) and not callable(model):
        if recordings.is_recording(model, role):
            return recordings.from_recording(model, role)  # type: ignore[arg-type]
        return recordings.from_mapping(model, role)
    trace = Trace(store)
    runtime_of(model).run(model, inputs, trace)
    require_output(trace.outputs, trace.opaque, role)
    return trace


def require_output(outputs: Any, opaque: Mapping[str, str], role: str) -> None:
    if not outputs:
        found = "".join(f", only a {kind}" for kind in list(opaque.values())[:1])
        raise Error(f"the {role} model's output holds no tensor{found}")
