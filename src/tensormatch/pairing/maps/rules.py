"""The rules of a map, as plain data. `building` applies them, and `toml_files` stores them."""

from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np


class Take(NamedTuple):
    """The slices from ``start`` to ``stop`` of an axis, or of each run of ``every`` slices."""

    axis: int
    start: int
    stop: int
    every: int | None = None

    def indices(self, length: int) -> np.ndarray:
        """The slices that are taken from an axis of this length."""
        runs = np.arange(0, length, self.every or max(length, 1))
        return (runs[:, None] + np.arange(self.start, self.stop)).ravel()


def consecutive(axis: int, lengths: Iterable[int], *, repeating: bool = False) -> list[Take]:
    """Runs of these lengths, one after another along an axis. They may repeat until it ends."""
    edges = [0, *accumulate(lengths)]
    return [Take(axis, *run, edges[-1] if repeating else None) for run in pairwise(edges)]


class Source(NamedTuple):
    """One of expected's tensors, with the steps that it goes through, in the order listed here."""

    key: str
    """A `keys.Template`. Use `keys.literal` for a key that may hold braces."""
    take: Take | None = None
    flip: tuple[int, ...] = ()
    """The axes to reverse."""
    pad: tuple[int, ...] = ()
    """How many zeros to append to each axis."""
    reshape: tuple[int, ...] | None = None
    """A new shape for the values in row-major order, where no pattern can give it."""
    rearrange: str | None = None
    """A pattern of einops, which may also repeat.

    A placeholder that only the source's key has is an axis on the right, along which tensors are
    stacked. One that only actual's key has is an axis on the left, along which they are split.
    A placeholder that the pattern does not name counts copies.
    """
    multiply: float = 1
    divide: float = 1
    add: float = 0
    function: Callable[[np.ndarray], np.ndarray] | None = None
    """An elementwise step for a format's convention. No file holds one. It should pickle."""
    compute: str = "float32"
    """The type in which the four steps above are done, unless the source is float64."""
    dtype: str | None = None
    """The type to which the result is rounded. By default it is the source's."""


class Zeros(NamedTuple):
    """Slices of zeros among the sources that a rule concatenates."""

    length: int


class Rule(NamedTuple):
    """How the tensors whose keys fit ``actual`` are built."""

    actual: str
    sources: tuple[Source | Zeros, ...]
    sizes: Mapping[str, int] = MappingProxyType({})
    """The lengths of the patterns' axes, and how many values a placeholder takes, by name."""
    concat: int = 0
    """The axis along which several sources are joined."""
    groups: int = 1
    """To interleave the sources: each is cut into this many parts, and they take turns."""
    suspect: str | None = None
    """Why inference doubts the rule. A map with such a rule is refused until someone clears it."""

    @property
    def tensors(self) -> list[Source]:
        """The sources that are not zeros."""
        return [source for source in self.sources if isinstance(source, Source)]


class Map(NamedTuple):
    """Rules, and the keys that are left out on purpose."""

    rules: tuple[Rule, ...]
    drop: tuple[str, ...] = ()
    label: str = "the map"
    """What an error calls it, such as its file's name."""
