"""`Affine`: quantized values of the form ``(level - zero) * scale * factor + bias``.

ONNX, PyTorch and the libraries behind Hugging Face's checkpoints differ only in how they store
these parts.
"""

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, Shape, extent
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.quantization import Quantization
from tensormatch.core.quantized.groups import Groups
from tensormatch.core.quantized.levels import Levels
from tensormatch.core.quantized.oversized import Oversized, oversized_groups
from tensormatch.core.quantized.reading import AtPoints, InBox
from tensormatch.core.view import ArrayView, InOrder, Points, View

_FLOAT32 = DTYPES["float32"]


class Affine(NamedTuple):
    """The parts of a quantized tensor. `scale` and the other terms are shaped as `groups` says."""

    name: str
    """The type as users know it."""
    codes: View
    groups: Groups
    scale: View
    zero: View | None = None
    bias: View | None = None
    factor: View | None = None
    """A second scale, which many groups share."""
    codebook: tuple[float, ...] | None = None
    bits: int | None = None
    clipping: float = 0.0
    """These three are described in `Levels`."""
    rounding: float | None = None
    """The relative error of the quantizer's arithmetic. By default, two roundings of a scale: it
    may divide in the scale's type, or round the scale to that afterward."""
    shape: Shape | None = None
    """The tensor's shape, if the codes hold it flattened."""
    any_scale: bool = False
    """Whether a scale may be far larger than its group needs."""
    limits: Quantization = Quantization("")
    """The limits on the tensor as a whole. `view` adds the name and the error of each value."""

    def view(self) -> "Dequantized":
        """A lazy view of the values."""
        sizes = zip(self.codes.shape, self.groups.block, self.scale.shape, strict=True)
        grid = [count if count > 1 else -(-length // block) for length, block, count in sizes]
        for term in filter(None, (self.zero, self.bias, self.factor)):
            fits = (size in (1, count) for size, count in zip(term.shape, grid, strict=False))
            if len(term.shape) != len(grid) or not all(fits):
                shapes = f"{list(term.shape)} and {list(self.scale.shape)}"
                raise Error(f"its zero points or offsets and its scales have the shapes {shapes}")
        return Dequantized(self)

    @property
    def levels(self) -> Levels:
        grid, clipping = self.scale.dtype.grid, self.clipping
        rounding = 2 * max(grid.rounding if grid else 0, 2.0**-24)
        if _is_coarse(self.scale.dtype) and (codes := self.codes.dtype.grid):
            # Such a scale is rounded before the codes are chosen, and what then overflows is
            # clipped: up to the next power of two, or half as much again for a subnormal scale.
            assert grid is not None
            beyond = 1.5 * codes.max if grid.mantissa else 2.0 ** math.ceil(math.log2(codes.max))
            rounding, clipping = 0.0, beyond - codes.max
        rounding = rounding if self.rounding is None else self.rounding
        return Levels(self.codes.dtype, self.codebook, self.bits, clipping, rounding)


def _is_coarse(scale: DType) -> bool:
    return scale.grid is not None and scale.bits <= 8


def constant(value: float, rank: int = 0) -> View:
    """A scale or zero point that is the same for all values of a tensor with ``rank`` axes."""
    return ArrayView(np.full((1,) * rank, value, np.float64), DTYPES["float64"])


def along_axis(
    name: str,
    codes: View,
    scale: View,
    zero: View | None,
    axis: int = 0,
    block: int = 0,
    *,
    clipping: float = 0.0,
) -> View | None:
    """Values that ONNX or PyTorch quantized as a whole, by slice or in blocks along one axis.

    See `Levels` for ``clipping``. Returns ``None`` if the scales or zero points do not fit.
    """
    shape, rank = codes.shape, len(codes.shape)
    blocks, grid = [1] * rank, [1] * rank
    if -rank <= axis < rank:
        blocks[axis] = max(block, 1)
        grid = list(shape) if block > 0 else grid
        grid[axis] = -(-shape[axis] // blocks[axis])
    terms: list[View | None] = []
    for term in (scale, zero):
        if term is None or term.size == 1:
            terms.append(term and term.reshape((1,) * rank))
        elif term.shape == tuple(grid) or (block <= 0 and term.size == math.prod(grid)):
            terms.append(term if term.shape == tuple(grid) else term.reshape(tuple(grid)))
        else:
            return None
    assert terms[0] is not None
    return Affine(name, codes, Groups(tuple(blocks)), terms[0], terms[1], clipping=clipping).view()


class Dequantized(InOrder):
    """The values that `parts` stand for, as float32."""

    def __init__(self, parts: Affine) -> None:
        values: View = _Values(parts)
        self._errors = _MaxError(parts)
        errors: View = self._errors
        if parts.shape is not None:
            values, errors = values.reshape(parts.shape), errors.reshape(parts.shape)
        super().__init__(values, values.shape)
        self.parts = parts
        self.quantization = parts.limits._replace(name=parts.name, max_error=errors)

    @property
    def oversized(self) -> Oversized | None:
        """The groups that are judged by a typical scale, because their own wastes their range."""
        return self._errors.oversized

    def block(self, box: Box) -> np.ndarray:
        return self.source.block(box)

    def take(self, points: Points) -> np.ndarray:
        return self.source.take(points)


class _Values(InOrder):
    """Terms are combined once for each group, so that each takes only one pass over the values."""

    def __init__(self, parts: Affine) -> None:
        super().__init__(parts.codes, parts.codes.shape)
        self.dtype, self.gpu = _FLOAT32, False
        self.parts, self.levels = parts, parts.levels

    @np.errstate(all="ignore")
    def block(self, box: Box) -> np.ndarray:
        if 0 in extent(box):
            return np.empty(extent(box), np.float32)
        return self._block(box)

    @np.errstate(all="ignore")
    def take(self, points: Points) -> np.ndarray:
        return self._compute(AtPoints(self.source, self.parts.groups, points))

    def _block(self, box: Box) -> np.ndarray:
        stored = InBox(self.source, self.parts.groups, box)
        values = self._compute(stored)
        stored.keep()
        return values

    def _compute(self, stored: InBox | AtPoints) -> np.ndarray:
        parts, values = self.parts, self.levels.values(stored.codes)
        if parts.zero is not None:
            values -= stored.spread(stored.term(parts.zero))
        scale = stored.term(parts.scale)
        values *= stored.spread(
            scale if parts.factor is None else scale * stored.term(parts.factor)
        )
        if parts.bias is not None:
            values += stored.spread(stored.term(parts.bias))
        return values


class _MaxError(_Values):
    """The largest error that correct rounding can leave in each value."""

    def _block(self, box: Box) -> np.ndarray:
        return self._compute(InBox.again(self.source, self.parts.groups, box))

    def _compute(self, stored: InBox | AtPoints) -> np.ndarray:
        parts, levels = self.parts, self.levels
        factor = np.float32(1) if parts.factor is None else abs(stored.term(parts.factor))
        step = _step(parts.scale.dtype, self.source.dtype, stored.term(parts.scale))
        if (oversized := self.oversized) is not None:
            step = np.where(stored.term(oversized.groups), oversized.typical_scale, step)
        step = step * factor
        middle, slack = 0, np.zeros((), np.float32)
        if parts.zero is not None:  # The distance to the zero point is at most that by the middle.
            middle = levels.middle
            slack = abs(stored.term(parts.zero) - middle) * levels.rounding * step
        if parts.scale.quantization and (moved := parts.scale.quantization.max_error):
            # The scales were quantized in turn, after the codes had been chosen.
            change = stored.term(moved) * factor
            step, slack = step + change, slack + change * levels.reach
        errors = levels.errors(stored.codes, middle)
        errors *= stored.spread(_finite(step))
        if slack.any():
            errors += stored.spread(_finite(slack))
        return errors

    @cached_property
    @np.errstate(all="ignore")
    def oversized(self) -> Oversized | None:
        parts, types = self.parts, (self.parts.scale.dtype, self.source.dtype)
        if parts.any_scale or self.source.dtype.bits > 16:  # A bias gets its layer's scale.
            return None
        grid, smallest = parts.scale.dtype.grid, 0.0
        if grid and not (_is_coarse(parts.scale.dtype) and parts.factor):  # That could go lower.
            smallest = _step(*types, np.array([0, 2.0**grid.min_exponent], "f4")).max()
        values = _Values(parts._replace(factor=None))
        scales = parts.scale.map(partial(_decoded_step, *types), _FLOAT32)
        return oversized_groups(values, scales, parts.groups, self.levels, smallest)


def _step(dtype: DType, codes: DType, scale: np.ndarray) -> np.ndarray:
    """The size of a scale, raised where it was too small for its ``dtype`` to hold it well."""
    scale = abs(scale)
    if dtype.grid is None:
        return scale
    if _is_coarse(dtype) and codes.grid:  # All that rounds to a scale of zero is lost.
        lost = dtype.grid.step * codes.grid.max / codes.grid.step
        return np.where(scale == 0, np.float32(lost), scale)
    return np.maximum(scale, np.float32(2.0**dtype.grid.min_exponent))


def _decoded_step(dtype: DType, codes: DType, carried: np.ndarray) -> np.ndarray:
    return _step(dtype, codes, dtype.decode(carried).astype(np.float32))


def _finite(term: np.ndarray) -> np.ndarray:
    return np.where(term < np.inf, term, np.float32(0))
