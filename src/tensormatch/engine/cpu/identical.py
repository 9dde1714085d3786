"""A short cut for the commonest result in a checkpoint: two tensors with the very same bytes."""

import math
from collections.abc import Iterator

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.engine.cpu import threads
from tensormatch.engine.cpu.blocks import SMALL, cut, needs_copies
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation, Statistics

_BLOCK = 1 << 21
_PROBE = 256


def measure_if_identical(pair: Pair) -> Statistics | None:
    """The statistics of identical, finite floats, without sums of squares; else ``None``.

    It needs no arithmetic, and so no compiler: the largest magnitude has the largest bits.
    """
    actual, expected = pair.actual, pair.expected
    dtype = expected.dtype
    if actual.dtype is not dtype or dtype.kind != "float" or dtype.bits not in (16, 32, 64):
        return None
    if expected.size <= SMALL or needs_copies(pair):
        return None
    signed, sign = f"i{dtype.carrier.itemsize}", 1 << (dtype.bits - 1)

    def largest_bits(boxes: Iterator[Box]) -> float:
        top = 0
        for box in boxes:
            a, e = (side.read(box).ravel().view(signed) for side in (actual, expected))
            if a[:_PROBE].tobytes() != e[:_PROBE].tobytes() or not same_bytes(a, e):
                return math.inf
            top = max(top, int(e.max()), int(e.view(f"u{e.itemsize}").max()) - sign)
        return top

    top = max(threads.share(largest_bits, *cut(pair, _BLOCK)))
    if top == math.inf:
        return None
    peak = dtype.decode(np.array(top, signed).view(dtype.carrier)).item()
    if not peak < math.inf:
        return None
    origin = (0,) * len(pair.shape)
    first = expected.item(origin)
    return Statistics(
        pair.shape, expected.size, peak=peak, largest=ErrorLocation(0.0, origin, first, first)
    )
