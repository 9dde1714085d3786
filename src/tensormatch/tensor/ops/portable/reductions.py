"""Operations that remove dimensions, or work along one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.tensor.frameworks import is_array
from tensormatch.tensor.ops.portable import Array, Dim, Dims, Selection, along, as_float, widened


def taking_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let ``function`` work along dimension 0 of a scalar, as PyTorch does."""

    @functools.wraps(function)
    def run(xp: Any, input: Array, *args: Any, **kwargs: Any) -> Any:
        if input.ndim or any(map(is_array, args)):
            return function(xp, input, *args, **kwargs)
        result = function(xp, input.reshape(1), *args, **kwargs)
        if not isinstance(result, tuple):
            return result.reshape(())
        return getattr(result, "_make", tuple)([part.reshape(()) for part in result])

    return run


def reducer(name: str) -> Callable[..., Array]:
    """The reduction that ``xp`` calls ``name``."""

    def call(xp: Any, input: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return getattr(xp, name)(input, axis=dim, keepdims=keepdim)

    return call


@widened
def sum(
    xp: Any, input: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    return input.sum(dim, dtype, None, keepdim)


@widened
def mean(
    xp: Any, input: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    return input.mean(dim, dtype, keepdims=keepdim)


@widened
def prod(
    xp: Any, input: Array, dim: Dim | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    return input.prod(dim, dtype, keepdims=keepdim)


def spread(name: str, with_mean: bool = False) -> Callable[..., Any]:
    """``var`` or ``std``, which PyTorch corrects for bias by default."""
    measure: Callable[..., Array] = widened(
        lambda xp, input, **options: getattr(xp, name)(input, **options)
    )

    def call(
        xp: Any,
        input: Array,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Array:
        if isinstance(dim, bool):  # The form std(input, unbiased).
            return call(xp, input, None, dim)
        ddof = int(unbiased) if correction is None else correction
        result = measure(xp, input, axis=dim, ddof=ddof, keepdims=keepdim)
        return (result, mean(xp, input, dim, keepdim)) if with_mean else result

    if with_mean:
        call.__annotations__["return"] = "tuple[Array, Array]"
    return call


@widened
def logsumexp(xp: Any, input: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    peak = xp.max(as_float(input), dim, keepdims=True, initial=-math.inf)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    with np.errstate(divide="ignore"):
        total = xp.log(xp.sum(xp.exp(input - peak), dim, keepdims=True)) + peak
    return total if keepdim else xp.squeeze(total, dim)


@widened
def norm(
    xp: Any, input: Array, p: float | str = "fro", dim: Dims = None, keepdim: bool = False
) -> Array:
    if p == "nuc":
        return xp.linalg.norm(input, p, dim, keepdim)
    return xp.linalg.vector_norm(input, axis=dim, keepdims=keepdim, ord=2 if p == "fro" else p)


def _picked(xp: Any, input: Array, indices: Array, dim: Any, keepdim: bool) -> Selection[Array]:
    """The values at ``indices``, which have size 1 in ``dim``."""
    values = xp.take_along_axis(input, indices, dim)
    if keepdim:
        return Selection(values, indices)
    return Selection(xp.squeeze(values, dim), xp.squeeze(indices, dim))


def extreme(name: str) -> Callable[..., Any]:
    """``min`` or ``max``: of all values, along a dimension, or of two arrays."""

    def call(xp: Any, input: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return getattr(xp, name)(input, keepdims=keepdim)
        if not isinstance(dim, int):
            return getattr(xp, f"{name}imum")(input, dim)
        indices = getattr(xp, f"arg{name}")(input, dim, keepdims=True)
        return _picked(xp, input, indices, dim, keepdim)

    return call


def middle(skip_nan: bool) -> Callable[..., Any]:
    """The lower median. Sorting puts NaNs last."""

    def call(xp: Any, input: Array, dim: Dim | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            median = call(xp, input.reshape(-1), 0).values
            return median.reshape((1,) * input.ndim) if keepdim else median
        numbers = xp.sum(input == input, dim, keepdims=True)
        rank = xp.maximum(numbers - 1, 0) // 2
        if not skip_nan:
            rank = xp.where(numbers < input.shape[dim], numbers, rank)
        indices = xp.take_along_axis(argsort(xp, input, dim), rank, dim)
        return _picked(xp, input, indices, dim, keepdim)

    return call


def kthvalue(
    xp: Any, input: Array, k: int, dim: Dim = -1, keepdim: bool = False
) -> Selection[Array]:
    _check_count(k, 1, input.shape[dim])
    indices = xp.take(argsort(xp, input, dim), xp.asarray([k - 1]), dim)
    return _picked(xp, input, indices, dim, keepdim)


def mode(xp: Any, input: Array, dim: Dim = -1, keepdim: bool = False) -> Selection[Array]:
    """The smallest of the most frequent values, and its last index."""
    values, order = sort(xp, input, dim)
    at = along(xp, input, dim)
    starts = xp.where(values != xp.roll(values, 1, dim), at, 0)
    run = at - xp.maximum.accumulate(starts, axis=dim)
    indices = xp.take_along_axis(order, xp.argmax(run, dim, keepdims=True), dim)
    return _picked(xp, input, indices, dim, keepdim)


def argsort(
    xp: Any, input: Array, dim: Dim = -1, descending: bool = False, *, stable: bool = False
) -> Array:
    if not descending:
        return xp.argsort(input, dim, stable=True)
    # Negating would wrap unsigned integers and leave NaNs last. Two flips keep ties in order.
    return input.shape[dim] - 1 - xp.flip(argsort(xp, xp.flip(input, dim), dim), dim)


def sort(
    xp: Any, input: Array, dim: Dim = -1, descending: bool = False, *, stable: bool = False
) -> Selection[Array]:
    return _picked(xp, input, argsort(xp, input, dim, descending), dim, keepdim=True)


def topk(
    xp: Any, input: Array, k: int, dim: Dim = -1, largest: bool = True, sorted: bool = True
) -> Selection[Array]:
    _check_count(k, 0, input.shape[dim])
    indices = xp.take(argsort(xp, input, dim, largest), xp.arange(k), dim)
    return _picked(xp, input, indices, dim, keepdim=True)


def _check_count(k: int, least: int, size: int) -> None:
    if not least <= k <= size:
        raise Error(f"k={k} is out of range for a dimension of size {size}")


def _total_type(xp: Any, input: Array) -> Any:
    """JAX widens small integers for a sum, but would let a running sum wrap around."""
    return xp.result_type(int) if input.dtype.kind in "biu" and input.dtype.itemsize < 4 else None


@widened
def cumsum(xp: Any, input: Array, dim: Dim, *, dtype: Any = None) -> Array:
    return xp.cumsum(input, dim, _total_type(xp, input) if dtype is None else dtype)


@widened
def cumprod(xp: Any, input: Array, dim: Dim, *, dtype: Any = None) -> Array:
    return xp.cumprod(input, dim, _total_type(xp, input) if dtype is None else dtype)


@widened
def logcumsumexp(xp: Any, input: Array, dim: Dim) -> Array:
    return xp.logaddexp.accumulate(input, axis=dim)


def running(name: str) -> Callable[..., Selection[Array]]:
    """The ``minimum`` or ``maximum`` so far, and where it last occurred."""

    def call(xp: Any, input: Array, dim: Dim) -> Selection[Array]:
        values = getattr(xp, name).accumulate(input, axis=dim)
        hits = xp.where((input == values) | (input != input), along(xp, input, dim), 0)
        return Selection(values, xp.maximum.accumulate(hits, axis=dim))

    return call


def _shifted(xp: Any, input: Array, dim: Dim, dtype: Any) -> Array:
    input = as_float(input if dtype is None else input.astype(dtype))
    return input - xp.max(input, dim, keepdims=True) if input.size else input


@widened
def softmax(xp: Any, input: Array, dim: Dim, dtype: Any = None) -> Array:
    weights = xp.exp(_shifted(xp, input, dim, dtype))
    return weights / xp.sum(weights, dim, keepdims=True)


@widened
def log_softmax(xp: Any, input: Array, dim: Dim, dtype: Any = None) -> Array:
    shifted = _shifted(xp, input, dim, dtype)
    return shifted - logsumexp(xp, shifted, dim, keepdim=True)
