"""`Groups`: which values of a quantized tensor share a scale."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tensormatch.core.boxes import Box, Shape, blocks_touched, extent
from tensormatch.core.errors import Error
from tensormatch.core.view import Points, View


class Groups(NamedTuple):
    """Blocks of equal size, of which the last along each axis may be cut short.

    Scales and zero points have one axis for each of the tensor's. Along it they hold one value for
    each block, or a single value for all.
    """

    block: Shape
    of_column: View | None = None
    """The group of each index of the last axis, where its groups are not runs of neighbors."""

    @classmethod
    def fitting(cls, shape: Shape, grid: Shape, block: Sequence[int] | None = None) -> Self:
        """The groups that give a tensor of ``shape`` the ``grid`` of scales.

        ``block`` is their size along the last axes, if that is known. Only it can describe blocks
        that do not divide the tensor.
        """
        stated = [None] * len(shape) if block is None else [1] * len(shape) + list(block)
        sizes = list(map(_block_size, shape, grid, stated[len(stated) - len(shape) :]))
        if len(grid) != len(shape) or 0 in sizes:
            blocks = f" in blocks of {list(block)}" if block else ""
            raise Error(f"scales of shape {list(grid)} do not fit {list(shape)}{blocks}")
        return cls(tuple(sizes))

    def covering(self, box: Box) -> Box:
        """The groups that the values in ``box`` belong to."""
        found = blocks_touched(box, self.block)
        if self.of_column is None:
            return found
        columns = self.of_column.read(box[-1:])
        return *found[:-1], slice(int(columns.min()), int(columns.max()) + 1)

    def spread(self, term: np.ndarray, box: Box) -> np.ndarray:
        """``term``, which has a value for each group `covering` the box, for each value in it."""
        for axis, (part, size) in enumerate(zip(box, self.block, strict=True)):
            if term.shape[axis] == 1:
                continue
            if self.of_column is not None and axis == len(box) - 1:
                columns = self.of_column.read(box[-1:])
                term = term.take(columns - columns.min(), axis)
            elif part.start % size or part.stop % size:
                groups = np.arange(part.start, part.stop) // size
                term = term.take(groups - part.start // size, axis)
            elif size > 1:
                term = term.repeat(size, axis)
        return term

    def members(self, groups: Box, shape: Shape) -> Box:
        """A box of a tensor of ``shape`` that holds all the values of these groups."""
        axes = zip(groups, self.block, shape, strict=True)
        box = [slice(part.start * size, min(part.stop * size, end)) for part, size, end in axes]
        return tuple(box) if self.of_column is None else (*box[:-1], slice(0, shape[-1]))

    def largest(self, sizes: np.ndarray, box: Box) -> np.ndarray:
        """The largest of ``sizes``, which fill the box, for each group `covering` it."""
        covering = self.covering(box)
        numbers = self.at(tuple(np.arange(part.start, part.stop) for part in box))
        if self.of_column is not None:
            sizes = sizes.take(np.argsort(numbers[-1]), axis=-1)
        present: list[np.ndarray] = []
        for axis in reversed(range(len(box))):
            found, starts = np.unique(np.sort(numbers[axis]), return_index=True)
            if len(found) < sizes.shape[axis]:
                sizes = np.maximum.reduceat(sizes, starts, axis)
            present.insert(0, found - covering[axis].start)
        largest = np.zeros(extent(covering), sizes.dtype)
        largest[np.ix_(*present)] = sizes
        return largest

    def at(self, points: Points) -> Points:
        """The group of each of ``points``."""
        found = [indices // size for indices, size in zip(points, self.block, strict=True)]
        if self.of_column is not None:
            found[-1] = self.of_column.take(points[-1:]).astype(np.int64)
        return tuple(found)


def _block_size(length: int, count: int, stated: int | None) -> int:
    """The size of ``count`` blocks that cover ``length`` values, or 0 if there is none."""
    if count == 1 or count == length:
        return max(length // max(count, 1), 1)
    if stated is not None:
        return stated if stated > 0 and -(-length // stated) == count else 0
    return length // count if count and length % count == 0 else 0
