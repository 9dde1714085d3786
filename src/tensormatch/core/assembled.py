"""`Assembled`: a view that is put together from pieces, such as shards or fused weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent, moved, whole, with_item, within
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.quantization import Quantization, loosest_fit
from tensormatch.core.view import ArrayView, Points, View


class Piece(NamedTuple):
    """A view, and the index at which its first value stands in a larger one of the same rank."""

    origin: tuple[int, ...]
    view: View

    @property
    def box(self) -> Box:
        return moved(whole(self.view.shape), self.origin)


class Assembled(View):
    """Pieces of one type that do not overlap. Any place that no piece covers holds zero.

    A block that lies within one piece costs no copy. The view pickles if its pieces do.
    """

    def __init__(self, dtype: DType, shape: Shape, pieces: Sequence[Piece]) -> None:
        super().__init__(dtype, shape)
        self.pieces = [piece for piece in pieces if piece.view.size]
        table = len(self.pieces), len(shape)
        self._starts = np.array([piece.origin for piece in self.pieces], np.int64).reshape(table)
        sizes = np.array([piece.view.shape for piece in self.pieces], np.int64).reshape(table)
        self._stops = self._starts + sizes
        views = [piece.view for piece in self.pieces]
        self.sequential = any(view.sequential for view in views)
        self.mapped = all(view.mapped and view.shape[1:] == shape[1:] for view in views)
        self.quantization = self._joint_quantization()

    def block(self, box: Box) -> np.ndarray:
        shares = list(self._shares(box))
        if len(shares) == 1 and shares[0][1] == box:
            return shares[0][0].view.read(within(box, shares[0][0].box))
        block = np.zeros(extent(box), self.dtype.carrier)
        for piece, share in shares:
            block[within(share, box)] = piece.view.read(within(share, piece.box))
        return block

    def take(self, points: Points) -> np.ndarray:
        taken = np.zeros(len(points[0]), self.dtype.carrier)
        indices = np.stack(points, axis=-1)
        for piece, start, stop in zip(self.pieces, self._starts, self._stops, strict=True):
            inside = ((start <= indices) & (indices < stop)).all(axis=-1)
            if inside.any():
                taken[inside] = piece.view.take(tuple((indices[inside] - start).T))
        return taken

    def _shares(self, box: Box) -> Iterator[tuple[Piece, Box]]:
        """Each piece that meets ``box``, with the box that they share."""
        starts = np.maximum(self._starts, [part.start for part in box])
        stops = np.minimum(self._stops, [part.stop for part in box])
        for index in np.flatnonzero((starts < stops).all(axis=-1)):
            share = map(slice, starts[index].tolist(), stops[index].tolist())
            yield self.pieces[index], tuple(share)

    def _joint_quantization(self) -> Quantization | None:
        """Each value keeps its own bound. A bound on the whole is the loosest of the pieces'."""
        found = [(origin, view.quantization) for origin, view in self.pieces if view.quantization]
        if not found:
            return None
        bounds = [Piece(origin, each.max_error) for origin, each in found if each.max_error]
        max_error = None
        if len(bounds) == len(found):
            max_error = Assembled(bounds[0].view.dtype, self.shape, bounds)
        return found[0][1]._replace(
            max_error=max_error,
            max_rel_l2=max(each.max_rel_l2 for _, each in found),
            max_scale_error=max(each.max_scale_error for _, each in found),
            block_fit=loosest_fit(each for _, each in found),
            flaws=tuple(flaw for _, each in found for flaw in each.flaws),
        )


def concatenate(views: Sequence[View], axis: int) -> View:
    """``views`` one after another along ``axis``. Raises `Error` if they do not fit together."""
    first, *others = views
    pieces, length = [], 0
    for view in views:
        if _without(view.shape, axis) != _without(first.shape, axis) or len(view.shape) <= axis:
            raise Error(f"shapes {first.shape} and {view.shape} cannot be joined on axis {axis}")
        if view.dtype != first.dtype:
            raise Error(f"a {first.dtype} tensor cannot be joined with a {view.dtype} one")
        if others and (view.present or view.sharded):
            raise Error("a masked array or a DTensor cannot be joined with other tensors")
        pieces.append(Piece(tuple(length * (at == axis) for at in range(len(view.shape))), view))
        length += view.shape[axis]
    shape = with_item(first.shape, axis, length)
    return Assembled(first.dtype, shape, pieces) if others else first


def filled(dtype: DType, shape: Shape, carrier: int = 0) -> View:
    """A view that holds one value everywhere, and pickles as that one value."""
    view: View = ArrayView(np.full((1,) * len(shape), carrier, dtype.carrier), dtype)
    return View.broadcast(view, shape)


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])
