"""Pooling over the last one, two or three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.tensor.ops.portable import Array, Sizes, is_float, widened


def max_pool(rank: int) -> Callable[..., Any]:
    def call(
        xp: Any,
        input: Array,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if input.ndim - rank not in (1, 2):
            raise Error(f"max_pool{rank}d takes {rank + 1} or {rank + 2} dims, not {input.ndim}")
        options = kernel_size, stride or kernel_size, padding, dilation, ceil_mode
        spatial = input.shape[-rank:]
        each = zip(spatial, *[np.broadcast_to(option, rank) for option in options], strict=True)
        windows = _flat_windows([_windows(*axis) for axis in each], spatial)
        values = input.reshape(*input.shape[:-rank], math.prod(spatial))[..., windows]
        if not return_indices:
            return values.max(-1)
        best = values.argmax(-1)[..., None]
        indices = xp.take_along_axis(xp.broadcast_to(windows, values.shape), best, -1)
        return values.max(-1), indices[..., 0]

    return call


def _windows(size: int, kernel: int, stride: int, pad: int, gap: int, ceil: bool) -> np.ndarray:
    """The indices in each window along one axis. Padding repeats a value of its window."""
    room = size + 2 * pad - gap * (kernel - 1) - 1
    count = (room + (stride - 1) * ceil) // stride + 1
    count -= ceil and (count - 1) * stride >= size + pad  # No window starts in the padding.
    if count < 1 or 2 * pad > kernel:
        raise Error(f"a window of {kernel} with padding {pad} does not fit the size {size}")
    at = np.arange(count)[:, None] * stride + np.arange(kernel) * gap - pad
    inside = (at >= 0) & (at < size)
    if not inside.any(1).all():
        raise Error(f"with dilation {gap}, a window holds nothing but padding")
    return np.where(inside, at, np.take_along_axis(at, inside.argmax(1)[:, None], 1))


def _flat_windows(axes: list[np.ndarray], spatial: tuple[int, ...]) -> np.ndarray:
    """Row-major indices into ``spatial``: an axis for each of the output's, then the window."""
    flat = np.zeros(1, int)
    for at, size in zip(axes, spatial, strict=True):
        flat = flat[..., None, :, None] * size + at[:, None, :]
        flat = flat.reshape(*flat.shape[:-2], -1)
    return flat


@widened
def adaptive_avg_pool2d(xp: Any, input: Array, output_size: Any) -> Array:
    if input.ndim not in (3, 4) or not is_float(input):
        raise Error(f"adaptive_avg_pool2d takes 3 or 4 dims of floats, not {input.ndim}")
    counts = (output_size,) * 2 if isinstance(output_size, int) else output_size
    for count in reversed(counts):
        size = input.shape[-1]
        count = size if count is None else count
        bins = [input[..., i * size // count : -(-(i + 1) * size // count)] for i in range(count)]
        input = xp.stack([part.mean(-1) for part in bins], -2)  # This also swaps the two axes.
    return input
