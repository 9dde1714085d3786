"""Runs any other callable: through its jaxpr, or else watching PyTorch's operations."""

import sys
from typing import Any

from tensormatch.kernels.running.generators import forked_generators
from tensormatch.models.runtimes.inputs import called
from tensormatch.models.traces.trace import Trace


def run(function: Any, inputs: Any, trace: Trace) -> None:
    if "jax" in sys.modules:  # A framework that the program has not imported is not in use.
        from tensormatch.kernels.running.jax_widening import without_tf32
        from tensormatch.models.runtimes import jax_functions

        with without_tf32():
            if jax_functions.run_if_jax(function, inputs, trace):
                return
    if "torch" in sys.modules:
        from tensormatch.models.runtimes import torch_graphs

        torch_graphs.run(function, inputs, trace)
        return
    with forked_generators():
        trace.finish(called(function, inputs))
