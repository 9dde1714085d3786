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
    """The sizes of its buffers and other arrays."""
    numbers: frozenset[str] = frozenset()
    """The names of its attributes that hold Python's floats."""

    def beyond(self, other: "Holdings") -> int:
        """How many of its values the other module has no room for."""
        lone = Counter(self.others) - Counter(other.others)
        return (
            max(self.size - other.size, 0)
            + sum(lone.elements())
            + len(self.numbers - other.numbers)
        )

    @property
    def layout(self) -> tuple[list[int], list[int]]:
        """The sizes of its weights and of its other arrays, in no order of its own."""
        return sorted(math.prod(shape) for _, shape, _ in self.weights), sorted(self.others)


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
        if _is_learned(self.shape, self.value):  # A slope or a decay has to stay below 1.
            values = (0.7 + 0.4 * noise) * self.value
        elif self.value:
            values = (1 + noise) * (
                self.value if abs(self.value) >= _FAINT else np.sign(self.value)
            )
        else:
            values = (noise + np.copysign(0.25, noise)) / math.sqrt(math.prod(self.shape[1:]))
            values *= _GENTLE if grad else 1
        return np.asarray(values).astype(DTYPES["bfloat16"].to_numpy()).astype(np.float32)


def paired(kernel: Holdings, reference: Holdings) -> Iterator[Constant]:
    """The reference's constants, each with its names in the kernel, if that has it too.

    Equal ones pair by their names, or else all alike, since their order may differ. A learned
    scalar counts only between modules of one layout: a quantized weight depends on its scale.
    """
    ours, theirs = _groups(kernel), _groups(reference)
    counts = [
        {key: len(group) for key, group in each.items() if not _is_learned(*key)}
        for each in (ours, theirs)
    ]
    for key, other in theirs.items():
        one, is_learned = ours.get(key, {}), _is_learned(*key)
        if is_learned and not (one and kernel.layout == reference.layout):
            continue
        corresponds = counts[0] == counts[1] or list(one.values()) == list(other.values())
        if corresponds and len(one) == len(other) and one.keys() != other.keys():
            yield Constant(sum(one, ()), sum(other, ()), *key)
        else:
            yield from (Constant(names if names in one else (), names, *key) for names in other)


def _groups(holdings: Holdings) -> dict[tuple[Shape, float], dict[Aliases, int]]:
    """The names and positions of the constant weights, by their shape and value."""
    groups: dict[tuple[Shape, float], dict[Aliases, int]] = defaultdict(dict)
    for position, (names, shape, value) in enumerate(holdings.weights):
        if value is not None and math.isfinite(value):
            groups[shape, value][names] = position
    return groups


def _is_learned(shape: Shape, value: float) -> bool:
    """Whether a weight may be constant only because it has one value."""
    return math.prod(shape) == 1 and value not in (0, 1)
