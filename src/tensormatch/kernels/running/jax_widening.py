"""Runs JAX code in a wider float type, by tracing it and widening every type in its jaxpr."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_FLOATS = np.dtype(jnp.float16), np.dtype(jnp.bfloat16), np.dtype(jnp.float32)
_CALLING = {
    "jit",
    "pjit",
    "closed_call",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
}
"""Primitives that only call a jaxpr."""
_OPAQUE = {"bitcast_convert_type", "ffi_call", "pallas_call", "pure_callback", "io_callback"}
"""Primitives that work only in the types for which they were traced."""


def widened(traced: core.ClosedJaxpr, dtype: Any) -> Callable[..., list[Any]]:
    """A function of flat arrays that computes ``traced`` with ``dtype`` for each narrower float.

    Float8 is left alone. For float64, call it under ``jax.enable_x64``.
    """
    return partial(_evaluate, traced.jaxpr, traced.consts, np.dtype(dtype))


def without_tf32() -> AbstractContextManager[Any]:
    """On a GPU, JAX multiplies float32 in TF32 by default. A TPU keeps its own default."""
    is_tpu = jax.default_backend() == "tpu"
    return nullcontext() if is_tpu else jax.default_matmul_precision("highest")


def called_jaxpr(equation: core.JaxprEqn) -> Any:
    """The jaxpr that an equation does nothing but call, as ``jit`` does; otherwise ``None``."""
    if equation.primitive.name not in _CALLING:
        return None
    return equation.params.get("call_jaxpr") or equation.params["jaxpr"]


def _evaluate(jaxpr: core.Jaxpr, constants: Any, wide: np.dtype, *arguments: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, core.Literal) else values[variable]
        dtype = getattr(variable.aval, "dtype", None)
        return jnp.asarray(value, _wider(dtype, wide)) if isinstance(dtype, np.dtype) else value

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)), wide)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: core.JaxprEqn, operands: list[Any], wide: np.dtype) -> list[Any]:
    primitive, parameters = equation.primitive, equation.params
    if (called := called_jaxpr(equation)) is not None:
        return _evaluate(*_opened(called), wide, *operands)
    if primitive.name in _OPAQUE:
        types = [variable.aval.dtype for variable in equation.invars]
        operands = [value.astype(dtype) for value, dtype in zip(operands, types, strict=True)]
    else:
        parameters = {name: _parameter(value, wide) for name, value in parameters.items()}
    results = primitive.bind(*operands, **parameters)
    return list(results) if primitive.multiple_results else [results]


def _parameter(value: Any, wide: np.dtype) -> Any:
    """A primitive's parameter, widened if it is a type or the body of a loop or a branch."""
    if isinstance(value, np.dtype):
        return _wider(value, wide)
    if type(value) is tuple:
        return tuple(_parameter(each, wide) for each in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value
    jaxpr, constants = _opened(value)
    operands = [
        jax.ShapeDtypeStruct(variable.aval.shape, _wider(variable.aval.dtype, wide))
        for variable in jaxpr.invars
    ]
    body = jax.make_jaxpr(partial(_evaluate, jaxpr, constants, wide))(*operands)
    return body if isinstance(value, core.ClosedJaxpr) else body.jaxpr


def _opened(jaxpr: Any) -> tuple[core.Jaxpr, Any]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def _wider(dtype: Any, wide: np.dtype) -> Any:
    if not isinstance(dtype, np.dtype):
        return dtype
    if dtype == np.complex64 and wide == np.float64:
        return np.dtype(np.complex128)
    return wide if dtype in _FLOATS else dtype
