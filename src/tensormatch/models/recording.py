"""`record`: runs a model of either kind, and keeps what each module returns."""

import os
import tempfile
from pathlib import Path
from typing import Any

from tensormatch import formats
from tensormatch.core.errors import Error
from tensormatch.models.recorder import FileRecorder, Recorder
from tensormatch.models.runtimes import kind_of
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
        model: A PyTorch module, or the path of an ONNX file.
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
    if path is None:
        return _run(model, inputs, Recorder(layer_inputs))
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Beside the target, because the system's temporary folder may itself be in memory.
        folder = tempfile.TemporaryDirectory(prefix=".tensormatch-", dir=target.parent)
    except OSError as error:
        raise Error(f"cannot save {path}: {error.strerror}") from error
    with folder, open(Path(folder.name, "outputs"), "xb") as scratch:
        formats.save(_run(model, inputs, FileRecorder(layer_inputs, scratch)), path)
    return formats.load(path)


def _run(model: Any, inputs: Any, recorder: Recorder) -> TensorMap:
    kind = kind_of(model)
    kind.runtime.run(model, inputs, recorder)
    return recorder.recording(kind.name)
