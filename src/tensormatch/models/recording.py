"""`record`: runs a model of either kind, and keeps what each module returns."""

import os
import tempfile
from pathlib import Path
from typing import Any

from tensormatch import formats
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.models.recorder import FileTape, Recorder
from tensormatch.tensor.tensor_map import TensorMap


def record(
    model: Any,
    inputs: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    layer_inputs: bool = False,
) -> TensorMap:
    """Every module's outputs, in the order that the modules finished.

    ``model`` is a PyTorch module or an ONNX file, and ``inputs`` a tensor, a tuple or a dict.
    With a ``path``, the outputs go to that file and not to memory. A sample of each call's first
    argument tells a module's own fault from its caller's; ``layer_inputs`` keeps the whole of it.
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
        formats.save(_run(model, inputs, FileTape(layer_inputs, scratch)), path)
    return formats.load(path)


def is_module(model: Any) -> bool:
    return is_instance(model, "torch.nn", "Module")


def _run(model: Any, inputs: Any, tape: Recorder) -> TensorMap:
    if is_module(model):
        from tensormatch.models.runtimes import torch_models

        torch_models.run(model, inputs, tape)
        return tape.recording("pytorch")
    if isinstance(model, str | os.PathLike):
        from tensormatch.models.runtimes import onnx_models

        onnx_models.run(os.fspath(model), inputs, tape)
        return tape.recording("onnx")
    raise Error(
        f"a model is a PyTorch module or the path of an ONNX file, not a {type(model).__name__}"
    )
