"""Evenly spread samples of a tensor's indices, which are the same on every run."""

import math
from functools import lru_cache

import numpy as np

from tensormatch.core.boxes import Shape

_PRIMES = [n for n in range(2, 320) if all(n % d for d in range(2, math.isqrt(n) + 1))]
_STEPS = [(math.sqrt(5) - 1) / 2, *(math.sqrt(prime) for prime in _PRIMES if prime != 5)]
"""An irrational step for each axis, no two in a rational ratio. The first is the golden ratio."""


@lru_cache(maxsize=64)
def spread(shape: Shape, count: int) -> tuple[np.ndarray, ...]:
    """``count`` points spread evenly over ``shape``, as one read-only index array for each axis.

    The first few points are evenly spread too, and no axis is sampled with a period. Points may
    repeat. Stored samples depend on the points of a single axis, so those must never change.
    """
    turns = np.arange(1, count + 1)
    points = [(turns * _STEPS[axis] % 1 * size).astype(np.int64) for axis, size in enumerate(shape)]
    for indices in points:
        indices.flags.writeable = False
    return tuple(points)


def sample_points(shape: Shape, count: int) -> tuple[np.ndarray, ...]:
    """Every point of ``shape`` once if there are at most ``count``, and otherwise `spread`."""
    size = math.prod(shape)
    return np.unravel_index(np.arange(size), shape) if size <= count else spread(shape, count)
