"""Views that rearrange another view's values lazily. Build them through `View`'s methods."""

from collections.abc import Callable

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, halves, moved, row_major_strides, with_range
from tensormatch.core.dtypes import DType
from tensormatch.core.names import Names
from tensormatch.core.spans import boxes_of_span, read_strided
from tensormatch.core.view import Array, Points, View


class Derived(View):
    """A view whose blocks are made from another's, and stay on its device."""

    def __init__(self, source: View, shape: Shape, names: Names | None = None) -> None:
        super().__init__(source.dtype, shape, names)
        self.source = source
        self.device = source.device
        self.gpu = source.gpu
        self.sequential = source.sequential
        # The bounds of each value follow only through `View.rearranged`.
        self.quantization = source.quantization and source.quantization._replace(max_error=None)

    def download(self, block: Array) -> np.ndarray:
        return block if isinstance(block, np.ndarray) else self.source.download(block)


class InOrder(Derived):
    """A derived view that keeps its source's axes, and so is best read in the same order."""

    @property
    def strides(self) -> tuple[int, ...] | None:
        return self.source.strides


class Permuted(Derived):
    def __init__(self, source: View, order: tuple[int, ...]) -> None:
        shape = tuple(source.shape[axis] for axis in order)
        super().__init__(source, shape, tuple(source.names[axis] for axis in order))
        self.order = order
        self.inverse = [order.index(axis) for axis in range(len(order))]

    @property
    def strides(self) -> tuple[int, ...]:
        strides = self.source.strides or row_major_strides(self.source.shape)
        return tuple(strides[axis] for axis in self.order)

    def block(self, box: Box) -> Array:
        block = self.source.block(tuple([box[axis] for axis in self.inverse]))
        return (block.permute if self.gpu else block.transpose)(self.order)

    def take(self, points: Points) -> np.ndarray:
        return self.source.take(tuple(points[axis] for axis in self.inverse))


class Cropped(InOrder):
    def __init__(self, source: View, box: Box) -> None:
        super().__init__(source, extent(box), source.names)
        self.origin = [part.start for part in box]
        self.mapped = source.mapped and self.shape[1:] == source.shape[1:]

    def block(self, box: Box) -> Array:
        return self.source.block(moved(box, self.origin))

    def take(self, points: Points) -> np.ndarray:
        return self.source.take(tuple(i + by for i, by in zip(points, self.origin, strict=True)))


class Selected(Derived):
    def __init__(self, source: View, axis: int, indices: np.ndarray) -> None:
        shape = (*source.shape[:axis], len(indices), *source.shape[axis + 1 :])
        super().__init__(source, shape, source.names)
        self.axis = axis
        self.indices = indices

    def block(self, box: Box) -> Array:
        axis, wanted = self.axis, self.indices[box[self.axis]]
        low, high = (int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else (0, 0)
        if self.source.data is None and high - low > 4 * len(wanted):
            return self._in_halves(box)  # Reading the whole span would not be bounded.
        span = self.source.block(with_range(box, axis, low, high))
        return span.take(wanted - low, axis) if _is_dense(span) else _pick(span, axis, wanted - low)

    def _in_halves(self, box: Box) -> np.ndarray:
        return np.concatenate([self.read(half) for half in halves(box, self.axis)], self.axis)

    def take(self, points: Points) -> np.ndarray:
        axis = self.axis
        return self.source.take((*points[:axis], self.indices[points[axis]], *points[axis + 1 :]))


def _is_dense(array: Array) -> bool:
    """Whether `numpy.take` suits ``array``: it is the fastest, but copies any other whole."""
    return isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned


def _pick(array: Array, axis: int, indices: np.ndarray) -> Array:
    return array[(slice(None),) * axis + (indices,)]


class Reshaped(Derived):
    def __init__(self, source: View, shape: Shape) -> None:
        super().__init__(source, shape)
        self.gpu = False

    def block(self, box: Box) -> np.ndarray:
        return read_strided(self._span, row_major_strides(self.shape), box)

    def _span(self, start: int, stop: int) -> np.ndarray:
        boxes = boxes_of_span(self.source.shape, start, stop)
        pieces = [self.source.read(box).reshape(-1) for box in boxes]
        return np.concatenate(pieces or [np.empty(0, self.dtype.carrier)])

    def take(self, points: Points) -> np.ndarray:
        if not self.source.shape:
            return super().take(points)
        flat = np.ravel_multi_index(points, self.shape)
        return self.source.take(np.unravel_index(flat, self.source.shape))


class Mapped(InOrder):
    def __init__(
        self, source: View, function: Callable[[np.ndarray], np.ndarray], dtype: DType
    ) -> None:
        super().__init__(source, source.shape, source.names)
        self.function = function
        self.dtype = dtype
        self.gpu = False
        self.quantization = None

    def block(self, box: Box) -> np.ndarray:
        return np.asarray(self.function(self.source.read(box)))

    def take(self, points: Points) -> np.ndarray:
        return self.function(self.source.take(points))


class Combined(View):
    """Two views of one shape and type, joined value by value on the host."""

    def __init__(self, one: View, other: View, join: np.ufunc) -> None:
        super().__init__(one.dtype, one.shape)
        self.sides = one, other
        self.join = join

    @classmethod
    def of(cls, one: View | None, other: View | None, join: np.ufunc) -> View | None:
        """Both joined, or whichever there is."""
        return cls(one, other, join) if one and other else one or other

    def block(self, box: Box) -> np.ndarray:
        return np.asarray(self.join(*(side.read(box) for side in self.sides)))

    def take(self, points: Points) -> np.ndarray:
        return self.join(*(side.take(points) for side in self.sides))
