"""The kinds of model that can be run. To add one, write a module that fits `Runtime`."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.models.recorder import Recorder


class Runtime(Protocol):
    """Runs one kind of model, and tells a recorder what each of its modules takes and returns."""

    def run(self, model: Any, inputs: Any, recorder: Recorder) -> None: ...


class Kind(NamedTuple):
    name: str
    """As the metadata of a recording has it."""
    accepts: Callable[[Any], bool]
    module: str
    """The `Runtime`. It is imported on first use, because it imports its framework."""
    infers_modules: bool
    """Whether the outputs of modules are inferred from a graph, and so have no true names."""

    @property
    def runtime(self) -> Runtime:
        return import_module(f"{__name__}.{self.module}")


def is_module(model: Any) -> bool:
    return is_instance(model, "torch.nn", "Module")


KINDS = (
    Kind("pytorch", is_module, "torch_models", infers_modules=False),
    Kind("onnx", lambda x: isinstance(x, str | os.PathLike), "onnx_models", infers_modules=True),
)


def kind_of(model: Any) -> Kind:
    for kind in KINDS:
        if kind.accepts(model):
            return kind
    raise Error(
        f"a model is a PyTorch module or the path of an ONNX file, not a {type(model).__name__}"
    )
