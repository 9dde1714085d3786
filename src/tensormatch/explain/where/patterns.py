"""Shapes of mismatches that no single axis shows: diagonals, edges, periods on long axes."""

import bisect
import math

import numpy as np

from tensormatch.core.boxes import extent, whole
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView
from tensormatch.engine import scan
from tensormatch.engine.cpu.reductions import largest
from tensormatch.engine.statistics import bin_bits
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import WHOLE, smallest
from tensormatch.explain.where.axes import ordinal, runs, slab
from tensormatch.explain.where.describe import Pattern
from tensormatch.explain.where.offsets import from_a_power_of_two
from tensormatch.explain.where.region import Extent, Region
from tensormatch.report.words import labeled

_DIAGONALS = {
    "on the diagonal": np.equal,
    "above the diagonal": np.greater,
    "below the diagonal": np.less,
    "on and above the diagonal": np.greater_equal,
    "on and below the diagonal": np.less_equal,
}
"""The words for each pattern, and how ``column - row`` compares with zero within it."""
_FEW = 4
_SEEN = 1 << 22
"""On a device, a larger tensor's diagonal is judged by the sample alone."""


def recognized(evidence: Evidence) -> Pattern | None:
    """The first pattern that the mismatches form, if any."""
    if evidence.statistics.mismatched == 1:
        return None
    recognizers = _diagonal, _few, from_a_power_of_two, _edges, _long_period
    return next(filter(None, (recognize(evidence) for recognize in recognizers)), None)


def sharpened(evidence: Evidence) -> Region:
    """The region, with exact indices on very long axes too, if the sample has every mismatch."""
    if evidence.region.size > WHOLE or not any(map(bin_bits, evidence.shape)):
        return evidence.region
    sample = evidence.sample
    hit = [np.unique(indices[sample.bad]) for indices in sample.points]
    return Region([Extent(*runs(at), size) for at, size in zip(hit, evidence.shape, strict=True)])


def _few(evidence: Evidence) -> Pattern | None:
    """The indices of a few mismatches that do not fill a box."""
    mismatched, size = evidence.statistics.mismatched, evidence.region.size
    if not 1 < mismatched <= _FEW or not mismatched < size <= WHOLE or len(evidence.shape) < 2:
        return None
    sample = evidence.sample
    places = sorted(set(zip(*(at[sample.bad].tolist() for at in sample.points), strict=True)))
    listed = ", ".join(labeled(at, evidence.names) for at in places)
    return Pattern(f"at {listed}", exhaustive=True)


def _diagonal(evidence: Evidence) -> Pattern | None:
    """Mismatches on one side of the diagonal of the last two axes."""
    if not _may_be_diagonal(evidence):
        return None
    shape, sample = evidence.shape, evidence.sample
    rows, columns = shape[-2:]
    distance = sample.points[-1] - sample.points[-2]
    wrong = distance[sample.bad]
    if not len(wrong):
        return None
    low, high = int(smallest(wrong)), int(largest(wrong))
    if low < 0 < high and np.count_nonzero(wrong) < len(wrong):
        return None
    for words, holds in _DIAGONALS.items():
        allowed = holds(np.arange(1 - rows, columns), 0)
        if not (allowed[low + rows - 1] and allowed[high + rows - 1]):
            continue
        share = np.count_nonzero(allowed[distance[: sample.even] + rows - 1]) / sample.even
        chance, filled = share ** min(len(wrong), 1000), share * sample.even == len(wrong)
        if chance > (0.05 if filled else 1e-4):  # Scattered mismatches might all fall there.
            return None
        proved = _none_outside(evidence, allowed)
        if proved is False:
            continue
        if len(shape) > 2 or any(evidence.names):
            words += f" of {evidence.axes[-2].title} and {evidence.axes[-1].title}"
        if not proved:
            words += ", in a sample"
        return Pattern(words, len(shape) - 2, allowed if proved else None, low < high)
    return None


def _may_be_diagonal(evidence: Evidence) -> bool:
    """Whether mismatches reach along most of a diagonal, and leave room for a clean triangle."""
    shape, statistics = evidence.shape, evidence.statistics
    if len(shape) < 2 or min(shape[-2:]) < 3 or statistics.mismatched < 3:
        return False
    rows, columns = shape[-2:]
    if 2 * min(evidence.region.shape[-2:]) < min(rows, columns) or rows + columns > 1 << 22:
        return False
    return rows != columns or 3 * statistics.mismatched <= 2 * statistics.count


def _none_outside(evidence: Evidence, allowed: np.ndarray) -> bool | None:
    if evidence.actual.device != "cpu" and evidence.size > _SEEN:
        return None
    # Each row of this mask is the one above, moved by a place: it takes no memory.
    outside = np.lib.stride_tricks.sliding_window_view(~allowed, evidence.shape[-1])[::-1]
    flags = ArrayView(np.broadcast_to(outside, evidence.shape), DTYPES["bool"])
    return evidence.passes(evidence.none_among(flags))


def _edges(evidence: Evidence) -> Pattern | None:
    """A clean box within the last two axes, as wrong padding or the last tiles of both leave."""
    shape, region, mismatched = evidence.shape, evidence.region, evidence.statistics.mismatched
    if len(shape) < 2 or region.shape[-2:] != shape[-2:] or min(shape[-2:]) < 5:
        return None
    rows, columns = shape[-2:]
    planes = region.size // (rows * columns)
    if not planes * (rows + columns) <= 4 * mismatched <= 3 * region.size or bin_bits(max(shape)):
        return None
    sample = evidence.sample
    row, column = (indices[sample.bad] for indices in sample.points[-2:])
    central = (4 * abs(2 * row - rows) <= rows) & (4 * abs(2 * column - columns) <= columns)
    if np.count_nonzero(central):
        return None
    inner = whole(shape)[:-2] + tuple(_clean_middle(evidence, axis) for axis in (-2, -1))
    edges = [
        [(start, stop) for start, stop in ((0, part.start), (part.stop, size)) if start < stop]
        for part, size in zip(inner[-2:], shape[-2:], strict=True)
    ]
    around = region.size - planes * math.prod(extent(inner[-2:]))
    if not all(edges) or not mismatched <= around <= 4 * mismatched:
        return None
    middle = evidence.pair.rearranged(lambda view: view.crop(inner))
    if not evidence.passes([Check(middle, evidence.elementwise)]):
        return None
    sides = " and ".join(axis.at(at) for axis, at in zip(evidence.axes[-2:], edges, strict=True))
    return Pattern(f"along the edges, {sides}", len(shape) - 2, exhaustive=True)


def _clean_middle(evidence: Evidence, axis: int) -> slice:
    """The clean indices around the center of one of the last two axes, midway along the other."""
    other, size = len(evidence.shape) - 3 - axis, evidence.shape[axis]
    middle = evidence.shape[other] // 2
    band = slab(evidence.shape, other, middle - middle // 8, middle + middle // 8 + 1)
    part = evidence.pair.rearranged(lambda view: view.crop(band))
    hits = scan.measure(part, evidence.elementwise).mismatch_indices
    wrong = [-1, *([] if hits is None else hits[axis].nonzero()[0].tolist()), size]
    after = bisect.bisect(wrong, size // 2)
    return slice(wrong[after - 1] + 1, wrong[after])


def _long_period(evidence: Evidence) -> Pattern | None:
    """A short period on a very long axis, where the statistics record only bins of indices."""
    for axis in evidence.axes:
        if bin_bits(axis.size) and evidence.statistics.mismatched < evidence.region.size:
            indices = np.unique(evidence.sample.points[axis.number][evidence.sample.bad])
            period = int(np.gcd.reduce(indices - indices[0])) if len(indices) >= 24 else 1
            if 1 < period <= 1 << bin_bits(axis.size):
                phase = int(indices[0]) % period
                words = f"every {ordinal(period)} {axis.one} from {phase}, in a sample"
                return Pattern(words, axis.number)
    return None
