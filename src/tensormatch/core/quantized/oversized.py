"""Finds the groups whose scale is so large that they use only a few of their codes.

Each of their values is rounded correctly, so their own step would excuse whatever they lose.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box, corner, extent, moved, tiles, whole, within
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantized.groups import Groups
from tensormatch.core.quantized.levels import Levels
from tensormatch.core.sampling import sample_points
from tensormatch.core.view import ArrayView, Points, View

_OVERSIZED = 3
"""How many times what a typical group needs a scale must be, for its values to be looked at."""
_SMALLEST_GROUP, _SMALLEST_TENSOR = 16, 256
"""Fewer values may all be small by chance."""
_BY_SHARING = 1 / 32
"""The share of a shard's rows that may owe an oversized scale to an outlier in another shard."""
_WIPED = 1 / 15
"""No sharing excuses a peak of this share of the least level: one step of eight bits, or zero."""
_ROUNDS = (0, 32, 256)
"""A group's first values are probed up to each of these counts, before all of it is read."""
_SAMPLED, _PROBED, _AT_ONCE = 32, 64, 1 << 18


class Oversized(NamedTuple):
    """The groups of a tensor that waste most of their range."""

    groups: View
    """True for each such group, in the shape of the scales."""
    number: int
    typical_scale: np.float32
    """The scale that a typical group of the tensor needs."""


def oversized_groups(
    values: View, scales: View, groups: Groups, levels: Levels, smallest: float
) -> Oversized | None:
    """The groups of dequantized ``values`` whose scale is far larger than they need, if any.

    A scale of up to ``smallest`` is never too large, since its type has no smaller one.
    """
    ranges = _Ranges(values, scales, groups, levels)
    if math.prod(ranges.groups.block) < _SMALLEST_GROUP or values.size < _SMALLEST_TENSOR:
        return None
    typical = ranges.typical_scale()
    wasteful, wiped = np.zeros((2, *scales.shape), bool)
    for box in tiles(scales.shape, _AT_ONCE):
        scale = scales.read(box)
        suspects = scale > max(_OVERSIZED * float(typical), smallest)
        probed = _likeliest(scale, suspects)
        if ranges.any_wasteful(np.transpose(probed) + corner(box), scale[probed]):
            peaks = ranges.peaks(box)
            wasteful[box] = suspects & (peaks < ranges.least * scale)
            wiped[box] = suspects & (peaks <= _WIPED * ranges.least * scale)
    is_shared = ranges.may_be_shared and np.count_nonzero(wasteful) < _BY_SHARING * scales.size
    found = wiped if is_shared else wasteful
    count = int(np.count_nonzero(found))
    return Oversized(ArrayView(found, DTYPES["bool"]), count, typical) if count else None


def _likeliest(scale: np.ndarray, suspects: np.ndarray) -> Points:
    """The indices of the largest scales among the suspects, and of an even sample of them all."""
    flat = np.flatnonzero(suspects)
    if len(flat) > 2 * _PROBED:
        largest = np.argpartition(scale.take(flat), -_PROBED)[-_PROBED:]
        flat = np.concatenate([flat[largest], flat[:: len(flat) // _PROBED]])
    return np.unravel_index(flat, scale.shape)


class _Ranges:
    """Measures how much of its range each group uses."""

    def __init__(self, values: View, scales: View, groups: Groups, levels: Levels) -> None:
        self.values, self.scales, self.reach = values, scales, levels.reach
        axes = list(zip(values.shape, scales.shape, groups.block, strict=True))
        block = tuple(length if count == 1 else size for length, count, size in axes)
        self.groups = groups._replace(block=block)
        spans_an_axis = any(count == 1 < length for length, count, _ in axes)
        self.may_be_shared = spans_an_axis or groups.of_column is not None
        """Whether the groups may go on in other shards, or in tensors that were fused with this."""
        self.least = 0.99 * self._least_level(levels.finest_step)
        """The level that the largest value of a right group reaches."""

    def _least_level(self, step: float) -> float:
        """Half of a narrow type's range, as a power of two leaves it. Wider types lose little."""
        least = min(self.reach / 2, max(4 * step, self.reach / 8), 16 * step)
        if self.may_be_shared:
            least = min(least, self.reach / 4)
        # A tensor's only scale is often picked by hand.
        return least if self.scales.size > 1 else min(least, 8 * step)

    def typical_scale(self) -> np.float32:
        """The median scale of a sample, with each wasteful one lowered to what its group needs."""
        points = sample_points(self.scales.shape, _SAMPLED)
        scale = self.scales.take(points)
        peaks = self._probed(np.transpose(points), self.least * scale)
        needed = np.where(peaks < self.least * scale, peaks / self.reach, scale)
        needed = np.sort(needed[needed > 0])
        return np.float32(needed[len(needed) // 2] if len(needed) else 0)

    def any_wasteful(self, indices: np.ndarray, scale: np.ndarray) -> bool:
        enough = self.least * scale
        return bool((self._probed(indices, enough) < enough).any())

    def _probed(self, indices: np.ndarray, enough: np.ndarray) -> np.ndarray:
        """The peak of each of these groups, or any of its magnitudes that is ``enough``."""
        peaks = np.zeros(len(indices), np.float32)
        size = math.prod(self.groups.block)
        for start, stop in itertools.pairwise(min(size, end) for end in _ROUNDS):
            if start < stop and (short := peaks < enough).any():
                found = self._members(indices[short], np.arange(start, stop))
                peaks[short] = np.maximum(peaks[short], abs(found).max(axis=1))
        if size > _ROUNDS[-1]:
            for at in np.flatnonzero(peaks < enough):
                peaks[at] = self.peaks(moved(whole((1,) * indices.shape[1]), indices[at])).item()
        return peaks

    def _members(self, indices: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """A row for each group at ``indices``, with the values that have these numbers in it."""
        block, of_column = self.groups
        offsets = np.transpose(np.unravel_index(numbers, block))
        points = np.minimum(indices[:, None] * block + offsets, np.subtract(self.values.shape, 1))
        points = points.reshape(-1, len(block))
        if of_column is not None:
            points[:, -1] = np.argsort(of_column.read(), kind="stable")[points[:, -1]]
        return self.values.take(tuple(points.T)).reshape(len(indices), -1)

    def peaks(self, box: Box) -> np.ndarray:
        """The largest magnitude of each group in ``box``, from all of its values."""
        held = self.groups.members(box, self.values.shape)
        touched = self.groups.covering(held)
        peaks = np.zeros(extent(touched), np.float32)
        for tile in tiles(extent(held), _AT_ONCE):
            part = moved(tile, corner(held))
            found = self.groups.largest(abs(self.values.read(part)), part)
            so_far = peaks[within(self.groups.covering(part), touched)]
            np.maximum(so_far, found, out=so_far)
        return peaks[within(box, touched)]
