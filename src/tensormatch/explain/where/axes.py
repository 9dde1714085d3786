"""Sets of indices along one axis, and the words for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, whole, with_range
from tensormatch.core.names import Names
from tensormatch.core.words import abridged

Range = tuple[int, int]


class Axis(NamedTuple):
    """One axis of a tensor, with the words for its indices."""

    number: int
    size: int
    name: str | None
    one: str
    """What one index is called: ``head``, ``row``."""
    many: str

    @property
    def title(self) -> str:
        return self.name or f"axis {self.number}"

    def at(self, ranges: Sequence[Range], most: int = 8) -> str:
        """``row 3`` or ``rows 0:4, 9``."""
        single = len(ranges) == 1 and ranges[0][1] - ranges[0][0] == 1
        return f"{self.one if single else self.many} {spelled(ranges, most)}"


def axes_of(shape: Shape, names: Names) -> list[Axis]:
    if len(shape) <= 2:
        nouns = [("row", "rows"), ("column", "columns")] if shape[1:] else [("index", "indices")]
    else:
        nouns = [(f"axis-{i} index", f"axis-{i} indices") for i in range(len(shape))]
    return [
        Axis(i, size, name, *((name, name) if name else nouns[i]))
        for i, (size, name) in enumerate(zip(shape, names, strict=True))
    ]


def slab(shape: Shape, axis: int, start: int, stop: int) -> Box:
    """The slices of ``axis`` from ``start`` to ``stop``."""
    return with_range(whole(shape), axis, start, stop)


def spelled(ranges: Sequence[Range], most: int = 8) -> str:
    """Ranges as text, such as ``0:4, 9``, cut off after ``most``."""
    parts = (start if stop - start == 1 else f"{start}:{stop}" for start, stop in ranges)
    return abridged(parts, most)


def runs(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of the runs of consecutive numbers in ``indices``."""
    if indices[-1] - indices[0] == len(indices) - 1 and (len(indices) < 3 or _rising(indices)):
        return indices[:1], indices[-1:] + 1
    breaks = (indices[1:] - indices[:-1] != 1).nonzero()[0]
    return np.append(indices[0], indices[breaks + 1]), np.append(indices[breaks], indices[-1]) + 1


def _rising(indices: np.ndarray) -> bool:
    return bool((indices[1:] > indices[:-1]).all())


def ranges_of(indices: np.ndarray, most: int | None = None) -> list[Range]:
    starts, stops = runs(indices)
    return list(zip(starts[:most].tolist(), stops[:most].tolist(), strict=True))


def ordinal(number: int) -> str:
    teen = number % 100 in (11, 12, 13)
    return f"{number}{'th' if teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def divisors(number: int, most: int = 1024) -> list[int]:
    """The divisors of ``number`` from 2 to ``most``."""
    candidates = np.arange(2, min(number, most) + 1)
    return candidates[number % candidates == 0].tolist()
