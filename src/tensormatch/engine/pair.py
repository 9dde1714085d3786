"""`Pair`: two views of one shape, which is what the engine scans."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, corner, moved
from tensormatch.core.view import Combined, View


class Pair(NamedTuple):
    actual: View
    expected: View
    mask: View | None = None
    """Booleans of the same shape: only values where it is true are compared."""
    extra_atol: View | None = None
    """Floats of the same shape, which add to the absolute tolerance value by value."""
    frame: tuple[Shape, tuple[int, ...]] | None = None
    """For a part of a larger pair: the whole's shape, and where in it the part starts."""

    @property
    def shape(self) -> Shape:
        return self.actual.shape

    def placed(self) -> tuple[Shape, tuple[int, ...]]:
        """The shape that indices in statistics refer to, and this pair's origin in it."""
        return self.frame or (self.shape, (0,) * len(self.shape))

    def rearranged(self, change: Callable[[View], View]) -> "Pair":
        """A new pair with the same change made to every view: ``lambda v: v.permute(order)``."""
        mask, extra_atol = (
            self.mask and change(self.mask),
            self.extra_atol and change(self.extra_atol),
        )
        return Pair(change(self.actual), change(self.expected), mask, extra_atol)

    def part(self, box: Box) -> "Pair":
        """The values in ``box``. Their statistics use the whole's indices, so they merge."""
        shape, origin = self.placed()
        frame = shape, corner(moved(box, origin))
        return self.rearranged(lambda view: view.crop(box))._replace(frame=frame)


def quantization_error(one: View, other: View) -> View | None:
    """How far correct quantization can move each value, or ``None`` if neither side has any."""
    own, others = (side.quantization and side.quantization.max_error for side in (one, other))
    return Combined.of(own, others, np.add)
