"""Finds the tensor that holds the same values as another: a sample proposes, a scan confirms."""

from collections.abc import Callable, Mapping

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import View
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair

_SAMPLE = 32
_READ_WHOLE = 1 << 13
"""Up to this many values, one read is faster than a gather, or than setting up a scan."""
_TRIES = 3
"""The most scans for one tensor. Without a limit, many similar ones would take quadratic time."""

IsCast = Callable[[View, View], bool]
"""Tells whether two tensors of different types hold the same values but for rounding."""


class FingerprintIndex:
    """Tensors indexed by shape, type and a sample of values, which is read on demand."""

    def __init__(self, candidates: Mapping[str, object], is_cast: IsCast) -> None:
        self._is_cast = is_cast
        self._groups: dict[Shape, dict[DType, dict[str, View]]] = {}
        self._indexes: dict[tuple[Shape, DType, DType], dict[bytes, list[str]]] = {}
        for path, leaf in candidates.items():
            if isinstance(leaf, View) and _readable(leaf):
                self._groups.setdefault(leaf.shape, {}).setdefault(leaf.dtype, {})[path] = leaf

    def find(self, view: object, rivals: "FingerprintIndex | None" = None) -> str | None:
        """The path of the candidate that has the same values as ``view``, or ``None``.

        If ``view`` is one of several ``rivals``, each candidate is given to only one of them.
        Biases of zeros and gains of ones are alike by chance, so a constant tensor is matched
        only if it is the one of its kind among both the candidates and the rivals.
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
            for place in reversed(range(len(alike))[-_TRIES:]):
                if _same(view, group[alike[place]], self._is_cast):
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
    """A few evenly spread values. Unreadable tensors give none: a suggestion must never raise."""
    try:
        if view.size <= _READ_WHOLE:
            carried = view.read().ravel()[sample_points((view.size,), _SAMPLE)]
        else:
            carried = view.take(sample_points(view.shape, _SAMPLE))
    except Error:
        return np.empty(0)
    return view.dtype.decode(carried)


def _fingerprint(sample: np.ndarray, one: DType, other: DType) -> bytes:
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
