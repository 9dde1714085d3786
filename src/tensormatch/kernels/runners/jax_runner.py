"""Runs JAX's functions, and modules that are pytrees, such as those of Equinox and Flax NNX.

Values are held as NumPy's arrays, because JAX would compile each small step for each new shape.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import Array
from tensormatch.kernels.constants import Holdings
from tensormatch.kernels.runners.runner import (
    Arrays,
    Call,
    Outputs,
    Runner,
    blurred,
    flattened,
    is_computable,
    parameter_path,
    weight_types,
    widened_type,
)
from tensormatch.kernels.running.jax_widening import widened, without_tf32
from tensormatch.kernels.specification import Specification
from tensormatch.tensor.frameworks import Framework, is_array

Results = tuple[dict[str, Any], Arrays]
"""What a function returned, and the gradients."""
Step = Callable[[Arrays], Results]
"""A function with its backward pass, of the inputs and the weights by path."""


class JaxRunner(Runner):
    has_strides = False

    def __init__(self, framework: Framework, device: Any) -> None:
        super().__init__(framework, device)
        self._compiled: dict[DType, tuple[Any, Step]] = {}
        """For each wide type, the latest shapes and the reference that was compiled for them."""

    def own_dtype(self, dtype: DType) -> Any:
        return jnp.dtype(dtype.to_numpy())

    def holdings(self, function: Callable[..., Any]) -> Holdings:
        weights = [
            ((name,), w.shape, float(w.flat[0]) if w.size and (w == w.flat[0]).all() else None)
            for name, w in _floats(function).values()
        ]
        return Holdings(weights, sum(x.size for x in jax.tree.leaves(function) if is_array(x)))

    def taken(self, value: Any) -> Array | None:
        is_numeric = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
        return super().taken(np.asarray(value) if is_numeric else value)

    def call(self, function: Callable[..., Any], call: Call) -> Outputs:
        weights, rebuilt = _weights(function, call)
        step = _step(rebuilt, call, list(weights))
        arrays = call.arrays | weights
        is_chosen = jax.config.jax_default_matmul_precision is not None
        with jax.default_device(self.device), nullcontext() if is_chosen else without_tf32():
            if call.wide is None:
                results = step({path: jnp.array(array) for path, array in arrays.items()})
            else:
                results = self._call_wide(step, arrays, call)
        returned, gradients = jax.block_until_ready(results)
        return Outputs(returned, {}, gradients, weights)

    def _call_wide(self, step: Step, arrays: Arrays, call: Call) -> Results:
        assert call.wide is not None
        # Other inputs, such as a scale, are constants of the trace, and depend only on the sizes.
        layout = {path: (array.shape, array.dtype) for path, array in arrays.items()}
        key = call.dtype, layout, call.arguments, call.saved_error
        if self._compiled.get(call.wide, (None,))[0] != key:
            self._compiled[call.wide] = key, _widened_step(step, arrays, call)
        with jax.enable_x64(call.wide.bits == 64 or jax.config.jax_enable_x64):
            results = self._compiled[call.wide][1]({p: jnp.array(a) for p, a in arrays.items()})
            return jax.device_get(results)  # Outside, JAX could not index a float64 array.


def create(framework: Framework, device: Any, specification: Specification) -> Runner:
    if specification.mutates:
        raise Error("JAX's arrays cannot be overwritten, so mutates must be empty")
    for dtype in specification.dtypes:
        probe = framework.from_numpy(np.zeros(1, dtype.to_numpy()), device)
    return JaxRunner(framework, next(iter(probe.devices())))


def _floats(function: Any) -> dict[int, tuple[str, np.ndarray]]:
    """A pytree's float arrays with their names, by their positions among its leaves."""
    return {
        at: (_name(keys), np.asarray(leaf))
        for at, (keys, leaf) in enumerate(jax.tree_util.tree_leaves_with_path(function))
        if isinstance(leaf, jax.Array | np.ndarray)
        and isinstance(leaf.dtype, np.dtype)
        and is_computable(dtype_of(leaf.dtype))
    }


def _weights(function: Any, call: Call) -> tuple[Arrays, Callable[[Arrays], Any]]:
    """A pytree's float arrays in the call's type, and a way to put others in their places."""
    own, structure = jax.tree.flatten(function)
    floats = _floats(function)
    casts = weight_types([(dtype_of(w.dtype), w.size) for _, w in floats.values()], call.dtype)
    weights, places = {}, {}
    for at, (name, weight) in floats.items():
        dtype = casts.get(dtype_of(weight.dtype), dtype_of(weight.dtype))
        places[at] = path = parameter_path(name, call)
        weights[path] = (
            call.weights.get(name, weight).astype(dtype).astype(widened_type(dtype, call.wide))
        )

    def rebuilt(arrays: Arrays) -> Any:
        leaves = [arrays[places[at]] if at in places else x for at, x in enumerate(own)]
        return jax.tree_util.tree_unflatten(structure, leaves)

    return weights, rebuilt


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".").removesuffix(".value")


def _step(rebuilt: Callable[[Arrays], Any], call: Call, weights: list[str]) -> Step:
    def forward(arrays: Arrays) -> dict[str, Any]:
        return flattened(rebuilt(arrays)(*call.arguments(arrays)))

    def with_backward(arrays: Arrays) -> Results:
        def split(leaves: Arrays) -> tuple[Arrays, dict[str, Any]]:
            returned = forward(arrays | leaves)
            return {p: value for p, value in returned.items() if _is_float(value)}, returned

        leaves = {path: arrays[path] for path in (*(call.differentiated or ()), *weights)}
        floats, pull_back, returned = jax.vjp(split, leaves, has_aux=True)
        if call.saved_error:
            pull_back = jax.tree.map(partial(_blurred, call.saved_error), pull_back)
        given = call.upstream({path: output.shape for path, output in floats.items()})
        seeds = {
            path: jnp.asarray(given[path], output.dtype)
            if path in given
            else jnp.zeros_like(output)
            for path, output in floats.items()
        }
        return returned, pull_back(seeds)[0]

    return with_backward if call.differentiated is not None else lambda a: (forward(a), {})


def _widened_step(step: Step, arrays: Arrays, call: Call) -> Step:
    """``step`` compiled in the wide type, or unchanged if it needs the values to run."""
    assert call.wide is not None
    wide = call.wide

    def trace(narrow: DType) -> Any:
        types = {path: _traced_type(array, wide, narrow) for path, array in arrays.items()}
        try:
            return jax.make_jaxpr(step, return_shape=True)(types)
        except Exception:  # Any real fault of the function is raised when it runs unchanged.
            return None

    # In float32, constants such as 1/sqrt(D) keep their digits. A loop may need the case's type,
    # and so do random numbers that are drawn in it.
    found = trace(max(call.dtype, DTYPES["float32"], key=lambda dtype: dtype.bits))
    if found is None or (call.dtype.bits < 32 and _draws(found)):
        own = trace(call.dtype)
        found = own if found is None or (own and _draws(own) != _draws(found)) else found
    if found is None:
        return step
    flat, structure = jax.jit(widened(found[0], wide)), jax.tree.structure(found[1])
    return lambda arrays: jax.tree.unflatten(structure, flat(*jax.tree.leaves(arrays)))


def _draws(trace: Any) -> list[int]:
    """The width in bits of each draw of random numbers."""

    def widths(jaxpr: Any) -> Iterator[int]:
        yield from (e.params["bit_width"] for e in jaxpr.eqns if e.primitive.name == "random_bits")
        for inner in core.subjaxprs(jaxpr):
            yield from widths(inner)

    return list(widths(trace[0].jaxpr))


def _traced_type(array: Array, wide: DType, narrow: DType) -> Any:
    dtype = narrow.to_numpy() if dtype_of(array.dtype) is wide else array.dtype
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(dtype))


def _blurred(error: float, saved: Any) -> Any:
    return blurred(saved, error, jnp) if _is_float(saved) else saved


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)
