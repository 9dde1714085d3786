"""Finds tensors that were fused or split, where one side is quantized.

Such values equal nothing on the other side, so they cannot be looked up by fingerprint. Instead,
each likely source is tried in each likely place.
"""

from collections.abc import Iterator

from tensormatch.core.boxes import Shape, with_item
from tensormatch.pairing.inference.search.copies import Copies, Copy, Tensors
from tensormatch.pairing.inference.search.strides import Block, Digit, Step, merged
from tensormatch.pairing.maps.rules import Source

_SOURCES = 24
"""How many of the sources with a fitting shape are tried."""
_PLACES = 16
"""How many places are tried from each end of a source."""


def along_an_axis(tensors: Tensors, key: str, sources: list[Source]) -> Copies:
    """The copies of a tensor that is several ``sources`` in a row, or a slice of one."""
    shape = tensors.actual[key].shape
    for axis, length in enumerate(shape):
        fitting = [each for each in sources if _lines_up(tensors.view(each).shape, shape, axis)]
        copies, filled = Copies(), 0
        while filled < length:
            guesses = (
                Copy(source, block)
                for source in fitting[:_SOURCES]
                for block in _blocks(tensors.view(source).shape, shape, axis, filled)
            )
            copy = next((guess for guess in guesses if tensors.holds(key, [guess])), None)
            if copy is None:
                break
            copies.append(copy)
            fitting.remove(copy.source)
            filled += tensors.view(copy.source).shape[axis]
        else:
            return copies
    return []


def _lines_up(source: Shape, shape: Shape, axis: int) -> bool:
    """Whether the shapes differ along ``axis``, and along no other."""
    return source != shape == with_item(source, axis, shape[axis]) and len(source) > axis


def _blocks(source: Shape, shape: Shape, axis: int, filled: int) -> Iterator[Block]:
    """The ways in which a source could go on, once ``filled`` indices of the axis are explained."""
    length, zeros = min(source[axis], shape[axis]), (0,) * len(shape)
    if filled + length > shape[axis]:
        return
    sizes = enumerate(with_item(shape, axis, length))
    digits = merged(Digit(size, Step(at, 1), Step(at, 1)) for at, size in sizes if size > 1)
    # Keys and values are often narrower than the queries before them, so count from both ends.
    last = source[axis] - length
    starts = [*range(0, last + 1, length)[:_PLACES], *range(last, -1, -length)[:_PLACES]]
    for start in dict.fromkeys(starts):
        yield Block(with_item(zeros, axis, filled), with_item(zeros, axis, start), digits)
