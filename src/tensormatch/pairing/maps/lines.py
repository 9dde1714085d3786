"""Finds rows, columns and other lines that two tensors share, by their fingerprints.

Fusing, splitting, stacking and transposing cut a tensor along some axes, but nearly always keep
the lines along one axis whole. A line's fingerprint ignores order, so it also outlives a
permutation within the line.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.view import View
from tensormatch.engine.fingerprints import common_type, line_fingerprints

SHORTEST = 8
"""Shorter lines are too often alike by chance."""
_MOST = 1 << 21
"""The most lines along one axis whose fingerprints are kept."""


def line_axes(shape: Shape) -> list[int]:
    """The axes along which a tensor's lines are worth looking for."""
    size = math.prod(shape)
    return [axis for axis, n in enumerate(shape) if n >= SHORTEST and size // n <= _MOST]


class Match(NamedTuple):
    """The fingerprints of two tensors' lines of one length, some of which are the same."""

    axis: int
    source_axis: int
    dtype: DType
    actual: np.ndarray
    expected: np.ndarray


class Lines:
    """The fingerprints of tensors' lines, each computed when it is first wanted."""

    def __init__(self) -> None:
        self._known: dict[View, dict[DType, dict[int, np.ndarray]]] = {}
        self._sorted: dict[tuple[View, DType, int], np.ndarray] = {}
        self.hashed = 0
        """How many values have been read."""

    def has(self, view: View) -> bool:
        return view in self._known

    def of(self, view: View, dtype: DType) -> dict[int, np.ndarray]:
        """The fingerprints of ``view`` cast to ``dtype``, by the axis that the lines run along."""
        by_type = self._known.setdefault(view, {})
        if dtype not in by_type:
            axes = line_axes(view.shape)
            found = line_fingerprints(view, [[axis] for axis in axes], dtype)
            by_type[dtype] = dict(zip(axes, found, strict=True))
            self.hashed += view.size
        return by_type[dtype]

    def shared(self, actual: View, source: View, own: "Lines") -> Iterator[Match]:
        """Each way in which ``actual`` has lines of ``source`` that are not all zeros.

        Actual's fingerprints are kept in ``own``, so that they can be dropped sooner.
        """
        dtype = common_type(actual.dtype, source.dtype)
        for axis in line_axes(actual.shape):
            for source_axis in line_axes(source.shape):
                if actual.shape[axis] != source.shape[source_axis]:
                    continue
                expected = self.of(source, dtype)[source_axis]
                if own._holds_any(actual, dtype, axis, expected[expected != 0]):
                    yield Match(axis, source_axis, dtype, own.of(actual, dtype)[axis], expected)

    def _holds_any(self, view: View, dtype: DType, axis: int, wanted: np.ndarray) -> bool:
        if (view, dtype, axis) not in self._sorted:
            self._sorted[view, dtype, axis] = np.sort(self.of(view, dtype)[axis], axis=None)
        lines = self._sorted[view, dtype, axis]
        return bool((lines.take(np.searchsorted(lines, wanted), mode="clip") == wanted).any())
