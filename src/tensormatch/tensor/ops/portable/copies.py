"""Copies, casts, and the values that the fills write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.tensor.frameworks import framework_of, is_array, is_device
from tensormatch.tensor.ops.portable import Array, Operand, is_float, maybe_in_place


def clone(xp: Any, input: Array) -> Array:
    return xp.copy(input)


def contiguous(xp: Any, input: Array) -> Array:
    return np.asarray(input, order="C") if xp is np else input


def detach(xp: Any, input: Array) -> Array:
    if xp is np:
        return input
    import jax

    return jax.lax.stop_gradient(input)


def to(
    xp: Any, input: Array, *targets: Any, dtype: Any = None, device: Any = None, copy: bool = False
) -> Array:
    framework = framework_of(input)
    for target in targets:
        if is_array(target):
            dtype = target.dtype
        elif is_device(target):
            device = target
        else:
            dtype = target
    result = input.astype(input.dtype if dtype is None else framework.dtype(dtype), copy=copy)
    return result if device is None else framework.move(result, device)


def type(xp: Any, input: Array, dtype: Any = None) -> Any:
    return input.dtype.name if dtype is None else to(xp, input, dtype=dtype)


def type_as(xp: Any, input: Array, other: Array) -> Array:
    return to(xp, input, other)


def converter(target: str) -> Callable[..., Array]:
    """A shortcut for ``to(target)``, such as ``half`` or ``cpu``."""

    def call(xp: Any, input: Array) -> Array:
        return to(xp, input, target)

    return call


def fill(xp: Any, input: Array, value: Operand) -> Array:
    return xp.asarray(value, input.dtype)


def zero(xp: Any, input: Array) -> Array:
    return fill(xp, input, 0)


def copy(xp: Any, input: Array, src: Array, non_blocking: bool = False) -> Array:
    return xp.asarray(src).astype(input.dtype, copy=False)


def _drawn(input: Array, generator: Any, distribution: str, *parameters: Any) -> Array:
    return framework_of(input).draw(distribution, parameters, input.shape, generator)


def uniform(
    xp: Any, input: Array, low: float = 0, to: float = 1, *, generator: Any = None
) -> Array:
    values = _drawn(input, generator, "uniform", low, to).astype(input.dtype)
    return xp.where(values == to, low, values).astype(input.dtype)  # Rounding can reach `to`.


def normal(
    xp: Any, input: Array, mean: float = 0, std: float = 1, *, generator: Any = None
) -> Array:
    return _drawn(input, generator, "normal", mean, std)


def log_normal(
    xp: Any, input: Array, mean: float = 1, std: float = 2, *, generator: Any = None
) -> Array:
    return _drawn(input, generator, "lognormal", mean, std)


def cauchy(
    xp: Any, input: Array, median: float = 0, sigma: float = 1, *, generator: Any = None
) -> Array:
    return median + sigma * _drawn(input, generator, "standard_cauchy")


def exponential(xp: Any, input: Array, lambd: float = 1, *, generator: Any = None) -> Array:
    return _drawn(input, generator, "exponential", 1 / lambd)


def geometric(xp: Any, input: Array, p: float, *, generator: Any = None) -> Array:
    return _drawn(input, generator, "geometric", p).astype(input.dtype)


def random(
    xp: Any, input: Array, low: int | None = None, to: int | None = None, *, generator: Any = None
) -> Array:
    if to is None:
        low, to = 0, low
    if to is None:  # Every integer that the type holds exactly.
        grid = framework_of(input).dtype_of(input).grid
        bits = input.dtype.itemsize * 8 - (input.dtype.kind == "i")
        to = 2 ** (grid.mantissa + 1) + 1 if grid else 2 if input.dtype == bool else 2**bits
    wide = np.uint64 if input.dtype.kind == "u" else np.int64
    draw = np.random.randint if generator is None else generator.integers
    return draw(low or 0, to, input.shape, wide).astype(input.dtype)


def bernoulli(xp: Any, input: Array, p: Operand = None, *, generator: Any = None) -> Array:
    chances = input if p is None else p
    return (_drawn(input, generator, "uniform") < chances).astype(input.dtype)


def bernoulli_fill(xp: Any, input: Array, p: Operand = 0.5, *, generator: Any = None) -> Array:
    return bernoulli(xp, input, p, generator=generator)


def dropout(
    xp: Any,
    input: Array,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: Any = None,
) -> Array:
    if not 0 <= p <= 1 or not is_float(input):
        raise Error(f"dropout needs floats and a probability, not {input.dtype} and {p}")
    if not training:
        return input
    kept = bernoulli(xp, input, 1 - p, generator=generator)
    return maybe_in_place(input, (input * kept / (1 - p or 1)).astype(input.dtype), inplace)
