"""`Copy`, a strided part of a source inside one of actual's tensors, and the tensors to search."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensormatch.core.assembled import filled
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.fingerprints import common_type, is_readable, value_fingerprints
from tensormatch.engine.pair import Pair
from tensormatch.pairing.inference.search.strides import Block, Digit, Step, merged
from tensormatch.pairing.maps import steps
from tensormatch.pairing.maps.building import Views
from tensormatch.pairing.maps.rules import Source
from tensormatch.pairing.names import parse_names

_SAMPLE, _NOISY_SAMPLE = 48, 256
_CORRELATED = 0.7
"""Codes of two bits reach about 0.9, and unrelated weights 0.2 in such a sample."""
_READ_WHOLE = 1 << 13
_ORDERS = 6
"""The most orders of axes that are tried for a whole tensor."""


class Copy(NamedTuple):
    """A block of one of actual's tensors that holds a block of a source."""

    source: Source
    """Its key is a real one and no template. The block lies in what its steps give."""
    block: Block


Copies = list[Copy]
Solved = dict[str, Copies]
"""The copies that make up each of actual's tensors, by its key."""


class Tensors:
    """Both sides' tensors, with their parsed keys, and cheap tests on their values."""

    def __init__(self, actual: Views, expected: Views) -> None:
        self.actual = {key: view for key, view in actual.items() if _is_searchable(view)}
        self.expected = {key: view for key, view in expected.items() if _is_searchable(view)}
        self.actual_names, self.expected_names = parse_names(actual), parse_names(expected)
        self.depths = {view.shape[0] for view in expected.values() if len(view.shape) > 2}
        """The lengths that a stack of layers or experts in expected may have."""
        self._prepared: dict[Source, View] = {}
        self._constants: dict[View, complex | None] = {}

    def view(self, source: Source) -> View:
        """A source after its steps. It is the same object each time, so it can key a cache."""
        if source not in self._prepared:
            view = steps.prepared(self.expected[source.key], source)
            self._prepared[source] = steps.computed(view, source)
        return self._prepared[source]

    def with_source(self, copy: Copy, key: str) -> Copy | None:
        """``copy`` from another source, if there is one of the same shape and type."""
        old, new = self.expected[copy.source.key], self.expected.get(key)
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            return None
        return copy._replace(source=copy.source._replace(key=key))

    def holds(self, key: str, copies: Copies, share: float = 1.0) -> bool:
        """Whether, in each copy, this ``share`` of a sample is as the copy says."""
        return bool(copies) and all(self._agreement(key, copy) >= share for copy in copies)

    def _agreement(self, key: str, copy: Copy) -> float:
        actual, source, block = self.actual[key], self.view(copy.source), copy.block
        if actual.quantization or source.quantization:
            return float(_correlates(actual, source, block))
        dtype = common_type(actual.dtype, source.dtype)
        if max(actual.size, source.size) <= _READ_WHOLE:
            held = block.in_actual(fingerprints(actual, dtype))
            return float(np.mean(held == block.in_source(fingerprints(source, dtype))))
        lengths = tuple(digit.length for digit in block.digits)
        places, source_places = block.indices(sample_points(lengths, _SAMPLE) if lengths else ())
        held = fingerprints(actual, dtype, places)
        return float(np.mean(held == fingerprints(source, dtype, source_places)))

    def varies(self, source: str) -> bool:
        """Whether one of expected's tensors is no constant, and so shows what was done to it."""
        return self.constant(self.expected[source]) is None

    def constant(self, view: View) -> complex | None:
        """The one value that ``view`` holds everywhere, if it holds only one."""
        if view not in self._constants:
            self._constants[view] = _constant(view)
        return self._constants[view]


def _is_searchable(view: View) -> bool:
    return is_readable(view) and not (view.quantization and view.quantization.undecodable)


@np.errstate(all="ignore")
def _correlates(actual: View, source: View, block: Block) -> bool:
    """Whether a block holds the same values but for quantization, however coarse or calibrated."""
    lengths = tuple(digit.length for digit in block.digits)
    if not lengths:
        return False
    places = block.indices(sample_points(lengths, _NOISY_SAMPLE))
    held, wanted = (
        view.dtype.decode(view.take(tuple(at))).real.astype(np.float64)
        for view, at in zip((actual, source), places, strict=True)
    )
    return bool(np.corrcoef(held, wanted)[0, 1] > _CORRELATED)


def fingerprints(view: View, dtype: DType, places: Sequence[np.ndarray] = ()) -> np.ndarray:
    """The fingerprint of each value in ``view``, or of those at ``places``, cast to ``dtype``."""
    carried = view.take(tuple(places)) if places else view.read().ravel()
    found = value_fingerprints(carried, view.dtype, dtype)
    return found if places else found.reshape(view.shape)


def _constant(view: View) -> complex | None:
    is_small = view.size <= _READ_WHOLE
    sample = view.read().ravel() if is_small else view.take(sample_points(view.shape, _SAMPLE))
    if not (sample == sample[0]).all():
        return None
    everywhere = Pair(view, filled(view.dtype, view.shape, sample[0]))
    if is_small or scan.passes(everywhere, Criterion()):
        return view.dtype.decode(sample[:1]).item()
    return None


def whole_copies(source: Source, source_shape: Shape, shape: Shape) -> Iterator[Copy]:
    """The ways to get ``shape`` by putting a source's axes in some order, its own order first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    source_axes = [axis for axis, size in enumerate(source_shape) if size > 1]
    if sorted(shape[axis] for axis in axes) != sorted(source_shape[axis] for axis in source_axes):
        return
    orders = (
        order
        for order in itertools.islice(itertools.permutations(source_axes), 720)
        if [source_shape[axis] for axis in order] == [shape[axis] for axis in axes]
    )
    for order in itertools.islice(orders, _ORDERS):
        pairs = zip(axes, order, strict=True)
        digits = merged(Digit(shape[to], Step(to, 1), Step(axis, 1)) for to, axis in pairs)
        yield Copy(source, Block((0,) * len(shape), (0,) * len(source_shape), digits))
