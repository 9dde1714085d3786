"""Turns the ``mask`` option, and masked arrays, into one boolean view of the tensors' shape."""

from functools import partial

import numpy as np

from tensormatch.check.attributes import merged
from tensormatch.core.boxes import Shape, inverse, tiles
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.names import Names
from tensormatch.core.view import ArrayView, Combined, View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.sparse import count_true

_BOOL = DTYPES["bool"]


def applied(pair: Pair, mask: View | None, decode: bool) -> tuple[Pair, Pair | None]:
    """``pair`` with its mask, and for masked arrays the pair of their masks, which must be equal.

    ``decode`` allows a side to be converted to another type, which a bitwise test does not.
    """
    actual, expected = pair.actual, pair.expected
    if mask is not None:
        mask = fitted(mask, pair.shape, merged(actual.names, expected.names))
    presence = None
    if actual.present or expected.present:
        presence = Pair(_presence(actual), _presence(expected), mask)
        mask = both(mask, both(actual.present, expected.present))
        if mask and actual.size and scan.passes(presence, Criterion()):
            _require_some(mask, "every value is masked")
    if decode and actual.dtype is not expected.dtype:
        actual, expected = _with_zero(actual), _with_zero(expected)
    return Pair(actual, expected, mask), presence


def _with_zero(view: View) -> View:
    """``view`` in a type that has a zero, since the CPU's scans mask values by zeroing them."""
    lacks_zero = view.dtype.name == "float8_e8m0fnu"
    return view.map(view.dtype.decode, DTYPES["float32"]) if lacks_zero else view


def fitted(mask: View, shape: Shape, names: Names) -> View:
    """``mask`` broadcast to ``shape``: by name if it has names, and else from the last axis."""
    if mask.sharded:
        raise Error("a mask cannot be a DTensor; pass its full_tensor()")
    given = mask.shape
    if mask.dtype is not _BOOL:
        mask = _as_flags(mask)
    places = list(range(len(shape) - len(given), len(shape)))
    if any(mask.names):
        if not all(name and name in names for name in mask.names):
            raise Error(f"the mask's names {mask.names} are not all among the tensor's, {names}")
        places = [names.index(name) for name in mask.names]
    sizes = dict(zip(places, given, strict=True))
    if len(given) > len(shape) or any(size not in (1, shape[at]) for at, size in sizes.items()):
        raise Error(f"a mask of shape {given} does not broadcast to the shape {shape}")
    if 0 not in shape:
        _require_some(mask, "the mask is false everywhere")
    ordered = mask.permute(inverse(places))
    return ordered.reshape(tuple(sizes.get(at, 1) for at in range(len(shape)))).broadcast(shape)


def _as_flags(mask: View) -> View:
    """A mask of zeros and ones as booleans. A large one is converted block by block."""
    lazy = mask.map(partial(_flags, mask.dtype), _BOOL)
    return lazy if mask.size > 1 << 22 or lazy.sparse else ArrayView(lazy.read(), _BOOL, mask.names)


def _flags(dtype: DType, carried: np.ndarray) -> np.ndarray:
    values = dtype.decode(carried)
    ones = values == 1
    if not (ones | (values == 0)).all():  # Such as an additive mask, where 0 means "keep".
        raise Error("a mask holds booleans, or only zeros and ones")
    return ones


def both(one: View | None, other: View | None) -> View | None:
    """The mask that is true where both are. ``None`` stands for true everywhere."""
    return Combined.of(one, other, np.logical_and)


def _require_some(mask: View, otherwise: str) -> None:
    blocks = (mask.block(box) for box in tiles(mask.shape, 1 << 22))
    if not (count_true(mask) if mask.sparse else any(block.any() for block in blocks)):
        raise Error(f"{otherwise}, so there is nothing to compare")


def _presence(view: View) -> View:
    """True where a masked array has a value, and everywhere for any other."""
    return view.present or ArrayView(np.broadcast_to(True, view.shape), _BOOL)
