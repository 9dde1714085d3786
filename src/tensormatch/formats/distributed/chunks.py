"""Puts a tensor together from its chunks, which must cover it exactly once."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tensormatch.core.assembled import Assembled, Piece
from tensormatch.core.boxes import Box, Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import InOrder, View
from tensormatch.formats.io.source import Labeled


def assembled(
    source: Labeled, key: str, dtype: DType, shape: Shape, chunks: Sequence[Piece]
) -> View:
    """The tensor that ``chunks`` form, or an `Error` that says why they do not."""
    chunks = [chunk for chunk in chunks if chunk.view.size]
    for origin, view in chunks:
        if view.dtype != dtype:
            raise source.error(
                f"{key!r} is {dtype}, but its chunk at {list(origin)} is {view.dtype}"
            )
    layout = tuple((origin, view.shape) for origin, view in chunks)
    if flaw := _flaw(shape, layout):
        raise source.error(f"{key!r} of shape {list(shape)} {flaw}")
    if len(chunks) == 1:
        return chunks[0].view
    # A block of rows takes a read from each shard of columns, so there too large blocks are best.
    return Assembled(dtype, shape, chunks).replace(mapped=all(c.view.mapped for c in chunks))


@lru_cache(maxsize=64)  # Every layer is sharded alike.
def _flaw(shape: Shape, layout: tuple[tuple[Shape, Shape], ...]) -> str | None:
    for origin, sizes in layout:
        ends = [start + size for start, size in zip(origin, sizes, strict=False)]
        if not len(origin) == len(sizes) == len(shape) or any(map(int.__gt__, ends, shape)):
            return f"has no room for its chunk of shape {list(sizes)} at {list(origin)}"
    table = np.array(layout, np.int64).reshape(len(layout), 2, len(shape))
    starts, stops = table[:, 0], table.sum(axis=1)
    for at in range(1, len(layout)):
        meets = ((starts[:at] < stops[at]) & (starts[at] < stops[:at])).all(axis=1)
        if meets.any():
            first, second = starts[[meets.argmax(), at]].tolist()
            return f"has chunks that overlap, at {first} and {second}"
    missing = math.prod(shape) - sum(math.prod(sizes) for _, sizes in layout)
    return f"lacks {missing:,} values: a chunk is missing" if missing else None


class Replicated(InOrder):
    """A chunk that several ranks saved. Reading it is an error where their copies differ."""

    def __init__(self, copies: Sequence[View], message: str) -> None:
        super().__init__(copies[0], copies[0].shape)
        self.others, self.message = copies[1:], message

    def block(self, box: Box) -> np.ndarray:
        block = self.source.read(box)
        if any(other.read(box).tobytes() != block.tobytes() for other in self.others):
            raise Error(self.message)
        return block
