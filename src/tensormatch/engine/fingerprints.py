"""Finds tensors by their values, whatever their keys.

`fingerprint` and `line_fingerprints` hash values without regard to their order, so they survive any
transpose or permutation, and they read every value. `FingerprintIndex` looks for a tensor with the
same values in the same order, and reads only a sample of most. Neither decides a verdict.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from tensormatch.core.boxes import Box, Shape, tiles
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View
from tensormatch.engine import scan
from tensormatch.engine.cpu import threads
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

_BLOCK = 1 << 16
"""The values that are hashed at a time. Their 64-bit words should stay in the core's cache."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_SAMPLE = 32
_READ_WHOLE = 1 << 13
"""Up to this many values, one read is faster than a gather, or than setting up a scan."""
_TRIES = 3
"""The most scans for one tensor. Without a limit, many similar ones would take quadratic time."""

IsCast = Callable[[View, View], bool]
"""Tells whether two tensors of different types hold the same values but for rounding."""


def common_type(one: DType, other: DType) -> DType:
    """The type in which a tensor and its cast have equal fingerprints: the narrower, or ``one``."""
    if one.kind != "float" or other.kind != "float":
        return one
    return other if other.bits < one.bits else one


def fingerprint(view: View, dtype: DType | None = None) -> int:
    """A 64-bit hash of the values in any order and shape, once they are cast to ``dtype``.

    It is a sum modulo ``2**64``, to which a zero adds nothing. So a fused tensor has the sum of its
    parts' fingerprints, and padding changes none.
    """
    (lines,) = line_fingerprints(view, [range(len(view.shape))], dtype)
    return int(lines.item())


def line_fingerprints(
    view: View, along: Sequence[Sequence[int]], dtype: DType | None = None
) -> list[np.ndarray]:
    """The `fingerprint` of every line, such as each row and each column, in one pass.

    Each item of ``along`` lists the axes that a line runs along. Its result has the view's shape,
    with a size of 1 on those axes.
    """

    def hash_blocks(boxes: Iterator[Box]) -> list[np.ndarray]:
        sums = [np.zeros(_collapsed(view.shape, axes), np.uint64) for axes in along]
        for box in boxes:
            words = value_fingerprints(view.read(box), view.dtype, dtype or view.dtype)
            for axes, total in zip(along, sums, strict=True):
                place = [slice(0, 1) if axis in axes else part for axis, part in enumerate(box)]
                total[(*place, ...)] += words.sum(tuple(axes), keepdims=True)
        return sums

    alone = view.sequential or view.device != "cpu" or view.size < 16 * _BLOCK
    shares = threads.share(hash_blocks, tiles(view.shape, _BLOCK), 1 if alone else threads.cores())
    return [np.asarray(np.sum(sums, axis=0)) for sums in zip(*shares, strict=True)]


def value_fingerprints(carried: np.ndarray, stored: DType, dtype: DType) -> np.ndarray:
    """The `fingerprint` of each single value in ``carried``, which has the type ``stored``."""
    if stored is not dtype:
        carried = dtype.encode(stored.decode(carried))
    if carried.itemsize > 8:  # Wider types may have bytes of padding.
        carried = carried.astype(np.complex64 if dtype.kind == "complex" else np.float64)
    words = carried.view(f"u{carried.itemsize}").astype(np.uint64)
    if carried.itemsize == 8:
        words ^= words >> np.uint64(32)
    words *= _ODD
    words ^= words >> np.uint64(29)  # A product alone would leave the sum linear in the values.
    return words


def _collapsed(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class FingerprintIndex:
    """Tensors indexed by shape, type and a sample of values, which is read on demand."""

    def __init__(self, candidates: Mapping[str, object], is_cast: IsCast) -> None:
        self._is_cast = is_cast
        self._groups: dict[Shape, dict[DType, dict[str, View]]] = {}
        self._indexes: dict[tuple[Shape, DType, DType], dict[bytes, list[str]]] = {}
        for path, leaf in candidates.items():
            if isinstance(leaf, View) and is_readable(leaf):
                self._groups.setdefault(leaf.shape, {}).setdefault(leaf.dtype, {})[path] = leaf

    def find(self, view: object, rivals: "FingerprintIndex | None" = None) -> str | None:
        """The path of the candidate that has the same values as ``view``, or ``None``.

        If ``view`` is one of several ``rivals``, each candidate is given to only one of them.
        Biases of zeros and gains of ones are alike by chance, so a constant tensor is matched
        only if it is the one of its kind among both the candidates and the rivals.
        """
        if not isinstance(view, View) or not is_readable(view) or view.shape not in self._groups:
            return None
        sample = _sample(view)
        constant = sample[1:].tobytes() == sample[:-1].tobytes()
        if constant and (rivals is None or len(rivals._alike(view, sample, view.dtype)) > 1):
            return None
        for dtype, group in self._groups[view.shape].items():
            alike = self._alike(view, sample, dtype)
            if constant and len(alike) > 1:
                continue
            for place in reversed(range(len(alike))[-_TRIES:]):
                if _same(view, group[alike[place]], self._is_cast):
                    return alike.pop(place) if rivals else alike[place]
        return None

    def _alike(self, view: View, sample: np.ndarray, dtype: DType) -> list[str]:
        """The candidates of one type that have ``view``'s sample, from last to first."""
        key = view.shape, view.dtype, dtype
        if key not in self._indexes:
            index = self._indexes[key] = {}
            for path, candidate in reversed(self._groups[view.shape][dtype].items()):
                sampled = _sample_key(_sample(candidate), view.dtype, dtype)
                index.setdefault(sampled, []).append(path)
        return self._indexes[key].get(_sample_key(sample, view.dtype, dtype), [])


class NearestIndex:
    """Finds the tensors whose samples lie nearest to another's, so noise does not hide them."""

    def __init__(self, candidates: Mapping[str, object]) -> None:
        self._candidates = candidates
        self._samples: dict[Shape, tuple[list[tuple[str, View]], np.ndarray]] = {}

    def nearest(self, view: View, other_than: str) -> Iterator[tuple[str, View]]:
        """A few candidates of the same shape that may hold the values of ``view``, best first."""
        if len(self._candidates) < 2 or not is_readable(view):
            return
        found, samples = self._of_shape(view.shape)
        if not found or len(sample := _as_numbers(_sample(view))) != samples.shape[1]:
            return
        distances = abs(samples - sample).sum(1)
        near = np.flatnonzero(distances <= abs(sample - sample.mean()).sum() / 2)
        ranked = (found[place] for place in near[distances[near].argsort(kind="stable")])
        yield from islice(((path, leaf) for path, leaf in ranked if path != other_than), _TRIES)

    def _of_shape(self, shape: Shape) -> tuple[list[tuple[str, View]], np.ndarray]:
        if shape not in self._samples:
            found, samples = [], []
            for path, leaf in self._candidates.items():
                if not isinstance(leaf, View) or leaf.shape != shape or not is_readable(leaf):
                    continue
                if len(sample := _sample(leaf)):
                    found.append((path, leaf))
                    samples.append(_as_numbers(sample))
            self._samples[shape] = found, np.array(samples)
        return self._samples[shape]


def _as_numbers(sample: np.ndarray) -> np.ndarray:
    return np.nan_to_num(sample.real.astype(np.float64), posinf=0, neginf=0)


def is_readable(view: View) -> bool:
    """Whether ``view`` has numbers that can be fingerprinted."""
    return view.size > 0 and view.dtype.kind != "other" and not (view.sharded or view.present)


def _sample(view: View) -> np.ndarray:
    """A few evenly spread values. Unreadable tensors give none: a suggestion must never raise."""
    try:
        if view.size <= _READ_WHOLE:
            carried = view.read().ravel()[sample_points((view.size,), _SAMPLE)]
        else:
            carried = view.take(sample_points(view.shape, _SAMPLE))
    except Error:
        return np.empty(0)
    return view.dtype.decode(carried)


def _sample_key(sample: np.ndarray, one: DType, other: DType) -> bytes:
    """The sample as bytes that are equal for a tensor of either type and its cast to the other."""
    if one is other:
        return sample.tobytes()
    if one.grid and other.grid:
        return min(one.grid, other.grid).round(sample.real).tobytes()
    return sample.real.astype(np.float64).tobytes()


def _same(one: View, other: View, is_cast: IsCast) -> bool:
    try:
        if one.dtype is not other.dtype:
            return is_cast(one, other)
        if one.size <= _READ_WHOLE:
            return same_bytes(one.read().ravel(), other.read().ravel())
        return scan.passes(Pair(one, other), Criterion(bitwise=True))
    except Error:
        return False
