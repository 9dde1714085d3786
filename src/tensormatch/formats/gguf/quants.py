"""GGUF's quantized types: their values, and the error that each value is allowed."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from tensormatch.core.boxes import Box, Shape, row_major_strides
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantization import MAX_REL_L2, BlockFit, Quantization
from tensormatch.core.spans import read_strided
from tensormatch.core.view import Points, View
from tensormatch.formats.gguf.bounds import (
    CLIPPED_SCALE_ERROR,
    SCHEMES,
    WEIGHTED_LEEWAY,
    WEIGHTED_REL_L2,
    float4_rounding,
    is_top_code,
    step_of,
)
from tensormatch.formats.io.source import Source

_BATCH = 1 << 17
"""Values decoded at once: few enough that the decoder's temporaries stay in the cache."""
_KEPT = 1 << 19
_last = threading.local()
"""What each thread decoded last, if it is that small. A scan asks for the same values' errors."""
_TWO_ONES = 0x22
"""A byte of E2M1 codes that decode to their block's scale. A block ends with its codes."""


def quantized(source: Source, offset: int, shape: Shape, encoding: str, weighted: bool) -> View:
    """A lazy view of the decoded values. ``weighted`` says that an importance matrix was used."""
    scheme, values = SCHEMES[encoding], _Values(source, offset, shape, encoding)
    max_error = None
    if bound := scheme.weighted_bound if weighted else scheme.bound:
        max_error = _MaxError(source, offset, shape, encoding).replace(bound=bound)
    block_fit = BlockFit(values.length, scheme.underflow, WEIGHTED_LEEWAY if scheme.clips else 0.0)
    quantization = Quantization(
        encoding,
        max_error,
        max_rel_l2=WEIGHTED_REL_L2.get(encoding, MAX_REL_L2) if weighted else MAX_REL_L2,
        max_scale_error=CLIPPED_SCALE_ERROR
        if scheme.clips and not weighted
        else scheme.max_scale_error,
        block_fit=block_fit if scheme.hides_a_scale(weighted) else None,
    )
    return values.replace(quantization=quantization)


class _Decoded(NamedTuple):
    kind: gguf.GGMLQuantizationType
    packed: bytes
    values: np.ndarray


class _Values(View):
    def __init__(self, source: Source, offset: int, shape: Shape, encoding: str) -> None:
        super().__init__(DTYPES["float32"], shape)
        self.source, self.offset = source, offset
        self.kind = gguf.GGMLQuantizationType[encoding]
        self.length, self.width = gguf.GGML_QUANT_SIZES[self.kind]

    def block(self, box: Box) -> np.ndarray:
        return read_strided(self._span, row_major_strides(self.shape), box)

    def take(self, points: Points) -> np.ndarray:
        blocks, within = np.divmod(np.ravel_multi_index(points, self.shape), self.length)
        blocks, rows = np.unique(blocks, return_inverse=True)
        packed = self.source.gather(self.offset + blocks * self.width, self.width)
        return self._decode(packed)[rows, within]

    def _span(self, start: int, stop: int) -> np.ndarray:
        (first, skip), last = divmod(start, self.length), -(-stop // self.length)
        packed = self.source.read(self.offset + first * self.width, self.offset + last * self.width)
        return self._decode(packed.reshape(-1, self.width)).reshape(-1)[skip : skip + stop - start]

    def _decode(self, packed: np.ndarray) -> np.ndarray:
        decoded = self._in_batches(self._dequantized, packed)
        if decoded.size <= _KEPT:
            _last.decoded = _Decoded(self.kind, packed.tobytes(), decoded)
        return decoded

    def _in_batches(self, compute: Callable[..., np.ndarray], *blocks: np.ndarray) -> np.ndarray:
        result = np.empty((len(blocks[0]), self.length), np.float32)
        count = _BATCH // self.length
        with np.errstate(all="ignore"):
            for at in range(0, len(result), count):
                result[at : at + count] = compute(*(each[at : at + count] for each in blocks))
        return result

    def _dequantized(self, packed: np.ndarray) -> np.ndarray:
        return gguf.dequantize(packed.reshape(1, -1), self.kind).reshape(-1, self.length)


class _MaxError(_Values):
    """The largest error that each value is allowed."""

    bound: float

    def _decode(self, packed: np.ndarray) -> np.ndarray:
        last = vars(_last).pop("decoded", None)
        is_known = last and last.kind is self.kind and last.packed == packed.tobytes()
        decoded = last.values if is_known else self._in_batches(self._dequantized, packed)
        return self._in_batches(self._errors, packed, decoded)

    def _errors(self, packed: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        scheme, step = SCHEMES[self.kind.name], step_of(blocks, self.kind.name)[:, None]
        max_error = step * self.bound + scheme.underflow
        if scheme.clips and self.bound == scheme.bound:
            max_error = max_error - step / 2 * ~is_top_code(blocks, step, scheme)
        if scheme.float4:
            ones = packed.copy()
            ones[:, -self.length // 2 :] = _TWO_ONES
            rounding = float4_rounding(blocks, self._dequantized(ones), scheme.underflow)
            max_error = np.minimum(max_error, rounding)
        return np.where(np.isfinite(max_error), max_error, 0)
