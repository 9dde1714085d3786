"""Random values for the constant weights that two modules share, such as a new norm's.

A kernel that ignores a bias of zeros, or reads the wrong one of equal weights, would seem right.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES

_FAINT = 0.1
"""A smaller factor, as a layer scale starts with, hides what it multiplies."""
_GENTLE = 1 / 4
"""Biases shrink by this where gradients are checked. Larger ones drown what a new layer computes,
which makes the gradients of a right attention ill-conditioned in a half type."""

Aliases = tuple[str, ...]
"""Every name of one weight."""


class Holdings(NamedTuple):
    """What one module holds."""

    weights: Sequence[tuple[Aliases, Shape, float | None]]
    """Its float weights in order, each with its only value if it is constant."""
    size: int
    """How many values its parameters have in all."""
    others: tuple[int, ...] = ()
    """The sizes of its buffers and other attributes."""

    def beyond(self, other: "Holdings") -> int:
        """How many of its values the other module has no room for."""
        lone = Counter(self.others) - Counter(other.others)
        return max(self.size - other.size, 0) + sum(lone.elements())


class Constant(NamedTuple):
    """Weights of one shape and value, which all get the same random values."""

    ours: Aliases
    """Their names in the kernel."""
    theirs: Aliases
    shape: Shape
    value: float

    def drawn(self, seed: int, grad: bool) -> np.ndarray:
        """Values that keep the constant's sign, and that any type of a weight holds alike."""
        noise = np.random.default_rng(seed).uniform(-0.5, 0.5, self.shape)
        if self.value:
            values = (1 + noise) * (
                self.value if abs(self.value) >= _FAINT else np.sign(self.value)
            )
        else:
            values = (noise + np.copysign(0.25, noise)) / math.sqrt(math.prod(self.shape[1:]))
            values *= _GENTLE if grad else 1
        return np.asarray(values).astype(DTYPES["bfloat16"].to_numpy()).astype(np.float32)


def shared_constants(kernel: Holdings, reference: Holdings) -> Iterator[Constant]:
    """Pair equal constants by their names, or else all alike, since their order may differ."""
    ours, theirs = _groups(kernel), _groups(reference)
    counts = [{key: len(group) for key, group in each.items()} for each in (ours, theirs)]
    for key, one in ours.items():
        other = theirs.get(key, {})
        corresponds = counts[0] == counts[1] or list(one.values()) == list(other.values())
        if corresponds and one.keys() != other.keys():
            yield Constant(sum(one, ()), sum(other, ()), *key)
        else:
            yield from (Constant(names, names, *key) for names in one if names in other)


def _groups(holdings: Holdings) -> dict[tuple[Shape, float], dict[Aliases, int]]:
    """The names and positions of the constant weights, by their shape and value."""
    groups: dict[tuple[Shape, float], dict[Aliases, int]] = defaultdict(dict)
    for position, (names, shape, value) in enumerate(holdings.weights):
        if value is not None and math.isfinite(value) and (math.prod(shape) > 1 or value in (0, 1)):
            groups[shape, value][names] = position
    return groups
