"""Operations on each value by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.tensor.ops.portable import Array, Operand, as_float, is_float, maybe_in_place


def unary(name: str) -> Callable[..., Array]:
    """The function of one array that ``xp`` calls ``name``."""

    def call(xp: Any, input: Array) -> Array:
        return getattr(xp, name)(input)

    return call


def binary(name: str) -> Callable[..., Array]:
    def call(xp: Any, input: Array, other: Operand) -> Array:
        return getattr(xp, name)(input, other)

    return call


def special(name: str) -> Callable[..., Array]:
    def call(xp: Any, input: Array) -> Array:
        return _special(xp, name, input)

    return call


def _special(xp: Any, name: str, *args: Any) -> Array:
    try:
        module = import_module("scipy.special" if xp is np else "jax.scipy.special")
    except ImportError as error:
        raise Error(f"{name} of a NumPy array needs SciPy: pip install scipy") from error
    result = getattr(module, name)(*args)
    return result.astype(args[-1].dtype) if is_float(args[-1]) else result


def polygamma(xp: Any, n: int, input: Array) -> Array:
    return _special(xp, "polygamma", n, input)


def round(xp: Any, input: Array, *, decimals: int = 0) -> Array:
    return xp.round(input, decimals)


def frac(xp: Any, input: Array) -> Array:
    return input - xp.trunc(input)


def sign(xp: Any, input: Array) -> Array:
    return xp.sign(xp.where(input == input, input, 0))  # PyTorch gives NaN the sign 0.


def reciprocal(xp: Any, input: Array) -> Array:
    return 1 / input


def rsqrt(xp: Any, input: Array) -> Array:
    return 1 / xp.sqrt(input)


def sigmoid(xp: Any, input: Array) -> Array:
    return xp.exp(-xp.logaddexp(0, -as_float(input)))  # 1 / (1 + exp(-x)) overflows on the way.


def relu(xp: Any, input: Array, inplace: bool = False) -> Array:
    return threshold(xp, input, 0, 0, inplace)


def threshold(
    xp: Any, input: Array, threshold: float, value: float, inplace: bool = False
) -> Array:
    return maybe_in_place(input, xp.where(input <= threshold, value, input), inplace)


def silu(xp: Any, input: Array, inplace: bool = False) -> Array:
    return maybe_in_place(input, input * sigmoid(xp, input), inplace)


def gelu(xp: Any, input: Array, *, approximate: str = "none") -> Array:
    if approximate not in ("none", "tanh"):
        raise Error(f"approximate is 'none' or 'tanh', not {approximate!r}")
    input = as_float(input)
    if approximate == "tanh":
        return input / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    return input / 2 * _special(xp, "erfc", -input / math.sqrt(2))


def clamp(xp: Any, input: Array, min: Operand = None, max: Operand = None) -> Array:
    if min is None and max is None:
        raise Error("clamp needs min, max or both")
    return xp.clip(input, min, max)


def clamp_min(xp: Any, input: Array, min: Operand) -> Array:
    return xp.maximum(input, min)


def clamp_max(xp: Any, input: Array, max: Operand) -> Array:
    return xp.minimum(input, max)


def add(xp: Any, input: Array, other: Operand, *, alpha: complex = 1) -> Array:
    return xp.add(input, other if alpha == 1 else alpha * other)


def sub(xp: Any, input: Array, other: Operand, *, alpha: complex = 1) -> Array:
    return xp.subtract(input, other if alpha == 1 else alpha * other)


def div(xp: Any, input: Array, other: Operand, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return xp.true_divide(input, other)
    if rounding_mode == "floor":
        return xp.floor_divide(input, other)
    if rounding_mode != "trunc":
        raise Error(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
    if xp.result_type(input, other).kind in "iu":  # Large integers do not survive a float.
        return (input - xp.fmod(input, other)) // other
    return xp.trunc(input / other)


def pow(xp: Any, input: Array, exponent: Operand) -> Array:
    return xp.power(input, exponent)


def addcmul(xp: Any, input: Array, tensor1: Array, tensor2: Array, *, value: complex = 1) -> Array:
    return input + value * tensor1 * tensor2


def addcdiv(xp: Any, input: Array, tensor1: Array, tensor2: Array, *, value: complex = 1) -> Array:
    return input + value * tensor1 / tensor2


def where(xp: Any, condition: Array, input: Operand, other: Operand) -> Array:
    return xp.where(condition, input, other)


def masked_fill(xp: Any, input: Array, mask: Array, value: Operand) -> Array:
    return xp.where(_boolean(mask), xp.asarray(value, input.dtype), input)


def masked_select(xp: Any, input: Array, mask: Array) -> Array:
    input, mask = xp.broadcast_arrays(input, _boolean(mask))
    return input[mask]


def _boolean(mask: Array) -> Array:
    if mask.dtype != bool:
        raise Error(f"a mask must be of dtype bool, not {mask.dtype}")
    return mask


def isclose(
    xp: Any,
    input: Array,
    other: Array,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Array:
    return xp.isclose(input, other, rtol, atol, equal_nan)


def allclose(
    xp: Any,
    input: Array,
    other: Array,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    return bool(xp.allclose(input, other, rtol, atol, equal_nan))
