"""Finds the tensor that holds the same values as another: by a sample, then by a scan."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from tensormatch.check.evaluation import TensorComparison
from tensormatch.check.options import Options
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.view import Points, View
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

_SAMPLE = 32
_READ_WHOLE = 1 << 13
"""Up to this many values, one read is faster than a gather, or than setting up a scan."""
_TRIES = 3
"""Scans for one tensor. Without a limit, many near twins would take quadratic time."""
_BUT_FOR_ROUNDING = Options(check_dtype=False, flatten=True)


class Twins:
    """Candidates, indexed by shape, type and sample. Only shapes that are asked for get read."""

    def __init__(self, candidates: Mapping[str, object]) -> None:
        self._groups: dict[Shape, dict[DType, dict[str, View]]] = {}
        self._indexes: dict[tuple[Shape, DType, DType], dict[bytes, list[str]]] = {}
        for path, leaf in candidates.items():
            if isinstance(leaf, View) and _readable(leaf):
                self._groups.setdefault(leaf.shape, {}).setdefault(leaf.dtype, {})[path] = leaf

    def find(self, view: object, rivals: "Twins | None" = None) -> str | None:
        """The path of ``view``'s twin. If ``view`` is one of ``rivals``, no other of them gets it.

        Biases of zeros and gains of ones are all alike by chance, so a constant counts only as
        the one of its kind among both the candidates and the rivals.
        """
        if not isinstance(view, View) or not _readable(view) or view.shape not in self._groups:
            return None
        sample = _sample(view)
        constant = sample[1:].tobytes() == sample[:-1].tobytes()
        if constant and (rivals is None or len(rivals._alike(view, sample, view.dtype)) > 1):
            return None
        for dtype, group in self._groups[view.shape].items():
            alike = self._alike(view, sample, dtype)
            if constant and len(alike) > 1:
                continue
            for place in range(len(alike))[: -_TRIES - 1 : -1]:
                if _same(view, group[alike[place]]):
                    return alike.pop(place) if rivals else alike[place]
        return None

    def _alike(self, view: View, sample: np.ndarray, dtype: DType) -> list[str]:
        """The candidates of one type that have ``view``'s fingerprint, from last to first."""
        key = view.shape, view.dtype, dtype
        if key not in self._indexes:
            index = self._indexes[key] = {}
            for path, candidate in reversed(self._groups[view.shape][dtype].items()):
                fingerprint = _fingerprint(_sample(candidate), view.dtype, dtype)
                index.setdefault(fingerprint, []).append(path)
        return self._indexes[key].get(_fingerprint(sample, view.dtype, dtype), [])


def _readable(view: View) -> bool:
    return view.size > 0 and view.dtype.kind != "other" and not (view.sharded or view.present)


def _sample(view: View) -> np.ndarray:
    """Empty for a tensor that cannot be read: looking for evidence must not change the verdict."""
    try:
        if view.size <= _READ_WHOLE:
            carried = view.read().ravel()[_places(view.size)]
        else:
            carried = view.take(_points(view.shape))
    except Error:
        return np.empty(0)
    return view.dtype.decode(carried)


@lru_cache(maxsize=256)
def _places(size: int) -> np.ndarray:
    """Steps of the golden ratio spread evenly, and never fall into step with a row's length."""
    if size <= _SAMPLE:
        return np.arange(size)
    return np.sort((np.arange(1, _SAMPLE + 1) * 0.6180339887498949 % 1 * size).astype(np.int64))


def _points(shape: Shape) -> Points:
    return np.unravel_index(_places(math.prod(shape)), shape)


def _fingerprint(sample: np.ndarray, one: DType, other: DType) -> bytes:
    """Equal for a tensor of either type and its cast to the other."""
    if one is other:
        return sample.tobytes()
    if one.grid and other.grid:
        return min(one.grid, other.grid).round(sample.real).tobytes()
    return sample.real.astype(np.float64).tobytes()


def _same(one: View, other: View) -> bool:
    try:
        if one.dtype is not other.dtype:
            return TensorComparison(one, other, _BUT_FOR_ROUNDING).passes() is not None
        if one.size <= _READ_WHOLE:
            return same_bytes(one.read().ravel(), other.read().ravel())
        return scan.passes(Pair(one, other), Criterion(bitwise=True))
    except Error:
        return False
