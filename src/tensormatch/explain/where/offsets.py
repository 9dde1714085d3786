"""Mismatches that start at a power-of-two offset in row-major order, and run to the end."""

import numpy as np

from tensormatch.core.dtypes import DType
from tensormatch.core.spans import boxes_of_span
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import smallest
from tensormatch.explain.where.describe import Pattern
from tensormatch.report.words import labeled

_INDEX_TYPES = {
    1 << 15: "a signed 16-bit",
    1 << 16: "a 16-bit",
    1 << 31: "a signed 32-bit",
    1 << 32: "a 32-bit",
}
"""The integer types that overflow at each offset."""
_LEAST = 1 << 7
_UNLIKELY = 32
"""A start counts only if chance would put it so near to a power of two once in this many times."""


def spelled(offset: int) -> str:
    """A power of two, as in ``2^16 = 65,536``."""
    return f"2^{offset.bit_length() - 1} = {offset:,}"


def index_type(offset: int, dtype: DType) -> str:
    """What overflows at this offset, in words such as ``a 16-bit index``."""
    if offset in _INDEX_TYPES:
        return f"{_INDEX_TYPES[offset]} index"
    if dtype.nbytes(offset) in _INDEX_TYPES:
        return f"{_INDEX_TYPES[dtype.nbytes(offset)]} offset in bytes"
    return f"an index of {offset.bit_length() - 1} bits"


def from_a_power_of_two(evidence: Evidence) -> Pattern | None:
    """The pattern of mismatches that start at such an offset, or in the first row beyond it."""
    if evidence.statistics.mismatched < 8 or evidence.size <= _LEAST:
        return None
    sample = evidence.sample
    if not np.count_nonzero(sample.bad):
        return None
    earliest = int(smallest(sample.offsets[sample.bad]))
    if earliest < _LEAST:
        return None
    offset = 1 << earliest.bit_length() - 1
    row = next(size for size in reversed(evidence.shape) if size > 1)
    usual = offset in _INDEX_TYPES or evidence.actual.dtype.nbytes(offset) in _INDEX_TYPES
    # Rows and tiles often start at a power of two, so there it must be an index type's limit.
    between_rows = offset % row == 0 or row == evidence.size
    if (usual or not between_rows) and _starts_at(evidence, offset):
        words = f"from offset {spelled(offset)} on, in row-major order"
        if between_rows:
            return Pattern(words, len(evidence.shape), offset=offset, exhaustive=True)
        index = [int(i) for i in np.unravel_index(offset, evidence.shape)]
        words = f"from {labeled(index, evidence.names)} on, which is offset {spelled(offset)}"
        return Pattern(f"{words} in row-major order", offset=offset, exhaustive=True)
    next_row = -(-offset // row) * row
    if not usual or not _UNLIKELY * row <= offset < next_row <= earliest:
        return None
    words = f"from the first row beyond offset {spelled(offset)} on"
    found = _starts_at(evidence, next_row)
    return Pattern(words, offset=offset, exhaustive=True) if found else None


def _starts_at(evidence: Evidence, start: int) -> bool:
    """Whether the mismatches begin at ``start``, and are about as dense there as to the end."""
    outermost = evidence.region.outermost
    slice_size = evidence.size // outermost.size
    clean, end = outermost.start * slice_size, outermost.stop * slice_size
    # Some values match by chance, as zeros do, so the first mismatch may come this much later.
    gap = -(-4 * (evidence.size - start) // evidence.statistics.mismatched)
    if clean >= start + gap or _UNLIKELY * gap > start or end + 2 * gap < evidence.size:
        return False
    soon = min(start + gap, evidence.size)
    if evidence.passes(_span(evidence, start, soon)) is not False:
        return False
    return bool(evidence.passes(_span(evidence, min(clean, start), start)))


def _span(evidence: Evidence, start: int, stop: int) -> list[Check]:
    """The checks that the values between two offsets match."""
    boxes = boxes_of_span(evidence.shape, start, stop)
    return [Check(evidence.pair.part(box), evidence.elementwise) for box in boxes]
