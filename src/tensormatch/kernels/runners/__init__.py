"""One `Runner` for each backend: how to make its arrays, and how to call a function on them."""

from importlib import import_module
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.kernels.runners.runner import Runner
from tensormatch.kernels.specification import Specification
from tensormatch.tensor.frameworks import framework_named


def runner_for(backend: Any, device: Any, specification: Specification) -> Runner:
    """The runner for ``"torch"``, ``"numpy"`` or ``"jax"``. This imports the framework."""
    if not isinstance(backend, str):
        raise Error(f"the backend must be 'torch', 'numpy' or 'jax', not {backend!r}")
    framework = framework_named(backend)
    module = import_module(f"{__name__}.{backend}_runner")
    return module.create(framework, device, specification)
