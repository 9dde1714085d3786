"""`record`: runs a model, and keeps what each module returns."""

import os
from pathlib import Path
from typing import Any

from tensormatch import formats
from tensormatch.core.errors import Error
from tensormatch.models.runtimes import is_onnx, owner_of, runtime_of
from tensormatch.models.traces.recordings import to_recording
from tensormatch.models.traces.store import store_in
from tensormatch.models.traces.trace import Trace
from tensormatch.tensor.tensor_map import TensorMap


def record(
    model: Any,
    inputs: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    layer_inputs: bool = False,
) -> TensorMap:
    """Run a model once, and keep what every module returned, in the order that they finished.

    Args:
        model: A PyTorch module or a method of one, or an ONNX file or session.
        inputs: One argument, a tuple of arguments, or a mapping of keyword arguments.
        path: A file to write the outputs to as they are made, so that they do not fill memory.
        layer_inputs: Keep the whole of each call's first argument, and not only a sample. It
            tells a module's own fault from its caller's.

    Example:
        >>> import torch
        >>> import tensormatch as tm
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> list(tm.record(model, torch.ones(2, 4)))
        ['0', '1', '']
    """
    runtime = runtime_of(model)
    if owner_of(model) is None and not is_onnx(model):
        raise Error(
            f"a {type(model).__name__} has no modules to record; give it to compare_models itself"
        )
    # Beside the target, because the system's temporary folder may itself be in memory.
    with store_in(None if path is None else Path(path).parent) as store:
        trace = Trace(store)
        runtime.run(model, inputs, trace)
        recording = to_recording(trace, layer_inputs)
        if path is None:
            return recording
        formats.save(recording, path)
    return formats.load(path)
