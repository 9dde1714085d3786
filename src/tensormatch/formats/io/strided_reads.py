"""Reads boxes whose values lie far apart, as when a file is compared with its transpose."""

import math
from collections.abc import Sequence

import numpy as np

from tensormatch.core.boxes import (
    Box,
    Shape,
    extent,
    halves,
    holds,
    storage_order,
    with_range,
    within,
)
from tensormatch.core.spans import ReadSpan, in_one_span, outermost_axis, reach
from tensormatch.formats.io.source import Recent

_SPAN_BYTES = 1 << 22
_BAND_BYTES = 1 << 24
_held_bands = Recent(2)


class StridedReader:
    """Reads boxes that cut across the storage order of one tensor.

    A strip of columns takes a pass over the whole tensor, and the next strip is usually wanted
    next. So a wider band is read, and kept.
    """

    _band: tuple[Box, np.ndarray] | None = None

    def __init__(self, shape: Shape, strides: Sequence[int], carrier: np.dtype) -> None:
        self.shape, self.strides, self.carrier = shape, strides, carrier
        self.order = storage_order(strides)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_band": None}

    def release(self) -> None:
        self._band = None

    def read(self, read_span: ReadSpan, box: Box) -> np.ndarray:
        band = self._band
        if band is None or not holds(band[0], box):
            wide = self._widened(box)
            # Laid out as in storage, so that filling it copies runs of neighbors.
            values = np.empty([extent(wide)[axis] for axis in self.order], self.carrier)
            band = wide, values.transpose(np.argsort(self.order))
            self._fill(read_span, wide, *band)
            if wide != box:
                if self._band is None:
                    _held_bands.admit(self)
                self._band = band
        return band[1][within(box, band[0])]

    def _widened(self, box: Box) -> Box:
        sizes = extent(box)
        outermost, *inner = [axis for axis in self.order if self.shape[axis] > 1]
        times = _BAND_BYTES // (math.prod(sizes) * self.carrier.itemsize)
        cut = [axis for axis in inner if sizes[axis] < self.shape[axis]]
        if sizes[outermost] < self.shape[outermost] or not cut or times < 2:
            return box
        axis, start = cut[0], box[cut[0]].start
        return with_range(box, axis, start, min(start + sizes[axis] * times, self.shape[axis]))

    def _fill(self, read_span: ReadSpan, box: Box, band: Box, values: np.ndarray) -> None:
        if reach(box, self.strides) * self.carrier.itemsize > _SPAN_BYTES:
            for half in halves(box, outermost_axis(box, self.strides)):
                self._fill(read_span, half, band, values)
        else:  # Of a mapped span, only the pages that the box touches are ever read.
            values[within(box, band)] = in_one_span(read_span, self.strides, box)
