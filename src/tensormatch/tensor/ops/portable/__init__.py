"""PyTorch's operations, written once for NumPy and JAX.

Each function takes the array namespace ``xp``, then PyTorch's parameters. They know nothing of
names: a `Dim` is an integer by the time it arrives. Their signatures also tell the name rules
where each argument is, and are the source of the type stubs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

Array = Any
Operand = Any
"""An array or a number."""
Dim = int | str
Dims = Dim | Sequence[int] | Sequence[str] | None
Sizes = int | Sequence[int]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Selection(NamedTuple, Generic[T]):
    """Chosen values, and where along the dimension each was."""

    values: T
    indices: T


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or "float" in array.dtype.name


def as_float(array: Array) -> Array:
    """Integers as floats, before a negation or a difference can wrap them around."""
    return array * 1.0 if array.dtype.kind in "biu" else array


def widened(function: F) -> F:
    """Accumulate narrow floats in float32, as PyTorch does. NumPy's bfloat16 sum stops at 256."""

    @functools.wraps(function)
    def run(xp: Any, input: Array, *args: Any, **kwargs: Any) -> Any:
        if input.dtype.itemsize >= 4 or not is_float(input) or kwargs.get("dtype") is not None:
            return function(xp, input, *args, **kwargs)
        return function(xp, input.astype(np.float32), *args, **kwargs).astype(input.dtype)

    return run  # type: ignore[return-value]


def maybe_in_place(input: Array, result: Array, inplace: bool) -> Array:
    """``result``, written into ``input`` if ``inplace``. Dispatch has refused that for JAX."""
    if not inplace:
        return result
    np.copyto(input, result)
    return input


def along(xp: Any, input: Array, dim: Any) -> Array:
    """The indices of one dimension, shaped to broadcast against ``input``."""
    return xp.arange(input.shape[dim]).reshape(-1, *[1] * (input.ndim - 1 - dim % input.ndim))


def as_tuple(sizes: Sequence[Any]) -> tuple[Any, ...]:
    """The sizes of a call that takes either ``f(2, 3)`` or ``f((2, 3))``."""
    return tuple(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)
