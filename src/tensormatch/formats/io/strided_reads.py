"""Reads boxes whose values lie far apart, as when a file is compared with its transpose."""

import math
import mmap
import threading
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
_held_bands = Recent(6)
"""Each side of a pair may read codes, scales and zero points."""

Band = tuple[Box, np.ndarray]


class StridedReader:
    """Reads boxes that cut across the storage order of one tensor.

    A strip of columns takes a pass over the whole tensor, and the next strip is usually wanted
    next. So a wider band is read, and kept.
    """

    _band: Band | None = None

    def __init__(self, shape: Shape, strides: Sequence[int], carrier: np.dtype) -> None:
        self.shape, self.strides, self.carrier = shape, strides, carrier
        self.order = storage_order(strides)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return StridedReader, (self.shape, self.strides, self.carrier)

    def release(self) -> None:
        self._band = None

    def read(self, read_span: ReadSpan, box: Box) -> np.ndarray:
        band = self._band
        if band is None or not holds(band[0], box):
            wide = self._widened(box)
            band = self._read_band(read_span, box) if wide == box else self._kept(read_span, wide)
        return band[1][within(box, band[0])]

    def _kept(self, read_span: ReadSpan, wide: Box) -> Band:
        """All threads reach the end of a band together. One reads the next, and the others wait."""
        with self._lock:
            band = self._band
            if band is None:
                _held_bands.admit(self)
            if band is None or not holds(band[0], wide):
                # `malloc` would keep a band's memory for each thread that ever read one.
                size = math.prod(extent(wide)) * self.carrier.itemsize
                memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
                band = self._band = self._read_band(read_span, wide, memory)
        return band

    def _read_band(self, read_span: ReadSpan, box: Box, memory: mmap.mmap | None = None) -> Band:
        # Laid out as in storage, so that filling it copies runs of neighbors.
        values = np.ndarray([extent(box)[axis] for axis in self.order], self.carrier, memory)
        band = box, values.transpose(np.argsort(self.order))
        self._fill(read_span, box, *band)
        return band

    def _widened(self, box: Box) -> Box:
        sizes = extent(box)
        outermost, *inner = [axis for axis in self.order if self.shape[axis] > 1]
        times = _BAND_BYTES // (math.prod(sizes) * self.carrier.itemsize)
        cut = [axis for axis in inner if sizes[axis] < self.shape[axis]]
        if sizes[outermost] < self.shape[outermost] or not cut or times < 2:
            return box
        axis, width = cut[0], sizes[cut[0]] * times
        start = box[axis].start // width * width  # Whichever thread comes first reads one band.
        stop = min(max(start + width, box[axis].stop), self.shape[axis])
        return with_range(box, axis, start, stop)

    def _fill(self, read_span: ReadSpan, box: Box, band: Box, values: np.ndarray) -> None:
        if reach(box, self.strides) * self.carrier.itemsize > _SPAN_BYTES:
            for half in halves(box, outermost_axis(box, self.strides)):
                self._fill(read_span, half, band, values)
        else:  # Of a mapped span, only the pages that the box touches are ever read.
            values[within(box, band)] = in_one_span(read_span, self.strides, box)
