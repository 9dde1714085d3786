"""Runs functions of NumPy's arrays."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.kernels.memory.guarded import Filler
from tensormatch.kernels.memory.numpy_allocations import poisoned_allocations
from tensormatch.kernels.runners.runner import Call, Outputs, Runner, flattened
from tensormatch.kernels.running.numpy_widening import WideArray
from tensormatch.kernels.specification import Specification
from tensormatch.tensor.frameworks import Framework


class NumpyRunner(Runner):
    def own_dtype(self, dtype: DType) -> Any:
        return dtype.to_numpy()

    def call(self, function: Callable[..., Any], call: Call) -> Outputs:
        arrays = call.arrays
        if call.wide is not None:
            arrays = {path: array.view(WideArray) for path, array in arrays.items()}
        arguments = call.arguments(arrays)
        returned = flattened(function(*arguments))
        return Outputs(_plain(returned), _plain(call.mutated(arguments)), {}, {})

    @contextmanager
    def watching(self, filler: Filler) -> Iterator[list[str]]:
        with poisoned_allocations(filler):
            yield []


def _plain(results: dict[str, Any]) -> dict[str, Any]:
    return {path: np.asarray(x) if isinstance(x, WideArray) else x for path, x in results.items()}


def create(framework: Framework, device: Any, specification: Specification) -> Runner:
    if specification.grad:
        raise Error("NumPy has no gradients; grad=True needs the backend 'torch' or 'jax'")
    framework.move(None, device)  # This refuses any device but the CPU.
    return NumpyRunner(framework, "cpu")
