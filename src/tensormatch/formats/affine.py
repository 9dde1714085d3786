"""Quantized values of the form ``(code - zero) * scale``, as ONNX and PyTorch store them."""

import numpy as np

from tensormatch.core.boxes import Box, extent
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantization import Quantization
from tensormatch.core.view import ArrayView, InOrder, Points, View


def constant(value: float) -> View:
    """A scale or zero point that is the same for all values."""
    return ArrayView(np.array(value, np.float64), DTYPES["float64"])


def spread(term: View, like: View, axis: int = 0, block: int = 0) -> View | None:
    """A scale or zero point, shaped to broadcast against ``like``; ``None`` if it does not fit."""
    rank = len(like.shape)
    if term.size == 1:
        return term.reshape((1,) * rank)
    if not -rank <= axis < rank:
        return None
    axis, length = axis % rank, like.shape[axis]
    if block > 0:
        fitting = (*like.shape[:axis], -(-length // block), *like.shape[axis + 1 :])
        return term.select(axis, np.arange(length) // block) if term.shape == fitting else None
    if term.size != length:
        return None
    return term.reshape(tuple(length if each == axis else 1 for each in range(rank)))


def dequantized(codes: View, scale: View, zero: View, encoding: str) -> View:
    """A lazy view of the decoded values. ``scale`` and ``zero`` come from `spread`."""
    view = _Values(codes, scale, zero)
    view.quantization = Quantization(encoding, _MaxError(codes, scale, zero))
    return view


class _Values(InOrder):
    def __init__(self, codes: View, scale: View, zero: View) -> None:
        super().__init__(codes, codes.shape)
        self.dtype = DTYPES["float32"]
        self.scale, self.zero = scale, zero

    def block(self, box: Box) -> np.ndarray:
        if 0 in extent(box):
            return np.empty(extent(box), np.float32)
        terms = []
        for term in (self.source, self.scale, self.zero):
            parts = zip(box, term.shape, strict=True)
            terms.append(term.values(tuple([p if size > 1 else slice(0, 1) for p, size in parts])))
        return self._from(terms)

    def take(self, points: Points) -> np.ndarray:
        terms = []
        for term in (self.source, self.scale, self.zero):
            at = tuple([i * (size > 1) for i, size in zip(points, term.shape, strict=True)])
            terms.append(term.dtype.decode(term.take(at)))
        return self._from(terms)

    def _from(self, terms: list[np.ndarray]) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self.compute(*(term.astype(np.float32) for term in terms)))

    def compute(self, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return (codes - zero) * scale


class _MaxError(_Values):
    """The largest error that correct rounding can leave in each value."""

    def compute(self, codes: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
        dtype, distance = self.source.dtype, abs(codes - zero)
        steps: np.ndarray | np.float32 = np.float32(0.501)
        if dtype.grid is not None:
            steps = np.maximum(distance * dtype.grid.rounding, dtype.grid.step / 2) * 1.002
        elif dtype.bits <= 4:
            # These map the largest magnitude to the lowest code, so the top code may be clipped.
            top = 2 ** (dtype.bits - (dtype.kind == "int")) - 1
            steps = steps + np.float32(0.5) * (codes == top)
        # The quantizer divided in the scale's type, or rounded the scale to it afterward.
        rounding = max(self.scale.dtype.grid.rounding if self.scale.dtype.grid else 0, 2.0**-24)
        max_error = (steps + distance * np.float32(2 * rounding)) * abs(scale)
        return np.where(np.isfinite(max_error), max_error, np.float32(0))
