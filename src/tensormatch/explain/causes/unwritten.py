"""Mismatches that all hold one value: zero, NaN or whatever the memory was filled with."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, extent
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView
from tensormatch.engine.cpu.reductions import all_true
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation
from tensormatch.explain.computed import Computed
from tensormatch.explain.evidence import Evidence, concluded, guess
from tensormatch.explain.sample import finite
from tensormatch.explain.where.describe import tile_of
from tensormatch.report.findings import Cause
from tensormatch.report.words import number, share


def in_region(evidence: Evidence) -> Iterator[Cause | None]:
    """Actual holds one value throughout the region of the mismatches."""
    location, region, mismatched = (
        _possible_fill(evidence),
        evidence.region,
        evidence.statistics.mismatched,
    )
    if location is None or 8 * mismatched < region.size or evidence.pair.mask is not None:
        return
    value, blank = location.actual, _blank(evidence, location)
    if mismatched == 1:
        if blank and len(evidence.shape) == 1 and location.at[0] == evidence.size - 1 > 3:
            text = f"actual is {_named(value)} there: does a loop stop one short?"
            yield concluded(guess("unwritten", text, value=value), True)
        elif blank and value == 0:
            yield guess("unwritten", "actual is exactly zero there", value=value)
        return
    fewest = 2 if blank else {"bool": 16, "float": 3}.get(evidence.actual.dtype.kind, 4)
    boxes = region.boxes(16)
    if mismatched < fewest or not boxes:
        return
    sample = evidence.sample
    inside = sample.bad if sample.whole else slice(sample.even)
    if not all_true(_is(sample.actual[inside], value)):
        return
    everywhere = region.size == evidence.size
    if everywhere and value == value and value and all_true(sample.expected == location.expected):
        return  # One constant in place of another was more likely computed than left over.
    if not (sample.complete and mismatched == region.size) and not _all_filled(
        evidence, location, boxes
    ):
        return
    text = f"actual is all {_named(value)}{'' if everywhere else ' there'}: {_question(evidence)}"
    yield concluded(guess("unwritten", text, value=value), True)


def _all_filled(evidence: Evidence, location: ErrorLocation, boxes: list[Box]) -> bool:
    actual = evidence.actual
    one = actual.crop(tuple([slice(i, i + 1) for i in location.at]))
    if not actual.gpu:  # On a GPU, actual is compared with its own value, and stays there.
        one = ArrayView(one.read(), actual.dtype)
    pairs = (Pair(actual.crop(box), one.broadcast(extent(box))) for box in boxes)
    return bool(evidence.passes((pair, Criterion()) for pair in pairs))


def anywhere(evidence: Evidence) -> Iterator[Cause | None]:
    """Actual holds one value at every mismatch, whatever shape they make."""
    location = _possible_fill(evidence)
    if location is None or evidence.actual.dtype.kind == "bool" or not evidence.fits_float64:
        return
    value, blank, sample = location.actual, _blank(evidence, location), evidence.sample
    if evidence.statistics.mismatched < (4 if blank else 32):
        return
    filled = sample.bad & _is(sample.actual, value)
    count, wrong = int(np.count_nonzero(filled)), int(np.count_nonzero(sample.bad))
    if 0 < count == wrong:
        text = f"actual is {_named(value)} at every mismatch"
        if evidence.triangular:
            text += ": a causal mask on one side only, or a triangle never written?"
        cause = guess("unwritten", text, value=value)
        others = Computed(evidence.actual, lambda x, _: ~_is(x, value), DTYPES["bool"])
        passed = evidence.none_among(others)
        if passed or count >= 8:
            yield concluded(cause, passed)
    elif blank and count >= 8:
        # A kernel with a tolerance too tight for it hides its real fault among many small misses.
        rest = finite(sample.error[sample.bad & ~filled])
        if 4 * count > wrong or sample.error[filled].mean() > 8 * rest.mean():
            text = f"actual is {_named(value)} at about {share(count, wrong)} of the mismatches"
            large = filled & (8 * sample.error >= sample.error[filled].mean())
            yield guess("unwritten", text + _bounds(evidence, large), value=value)


def _bounds(evidence: Evidence, flags: np.ndarray) -> str:
    """Words for the ranges of the axes that confine the flagged points of the sample."""
    phrases = []
    for axis, indices in zip(evidence.axes, evidence.sample.points, strict=True):
        start, stop = int(indices[flags].min()), int(indices[flags].max()) + 1
        if 2 * (stop - start) <= axis.size:
            phrases.append(axis.at([(start, stop)]))
    if not phrases:
        return ""
    return f", {'in' if evidence.sample.complete else 'around'} {', '.join(phrases)}"


def _possible_fill(evidence: Evidence) -> ErrorLocation | None:
    """A mismatch whose value may be a fill, since it is too far off to be a rounding error."""
    statistics = evidence.statistics
    location = statistics.nonfinite or statistics.worst
    if location is None or statistics.nonfinite or location.actual == 0:
        return location
    noise = 32 * evidence.rounding * abs(location.actual) if evidence.actual.dtype.grid else 1
    return location if location.error > noise else None


def _blank(evidence: Evidence, location: ErrorLocation) -> bool:
    """Whether the value is one that arithmetic on floats hardly ever gives by chance."""
    grid = evidence.actual.dtype.grid
    return grid is not None and (
        location.actual != location.actual or (location.actual == 0 and grid.mantissa > 4)
    )


def _is(values: Any, value: Any) -> Any:
    return values != values if value != value else values == value


def _named(value: Any) -> str:
    if isinstance(value, bool):
        return str(value)
    return "NaN" if value != value else number(value, 6) if value else "zero"


def _question(evidence: Evidence) -> str:
    """A question that names the usual reason for an unwritten region of this shape."""
    cut = [
        (a, e)
        for a, e in zip(evidence.axes, evidence.region.extents, strict=True)
        if e.count < e.size
    ]
    if not cut:
        return "was it ever written?"
    for axis, part in cut:
        tile = tile_of(part.start)
        if len(part.starts) == 1 and part.stop == part.size and part.count < tile:
            least = max(8, 1 << part.count.bit_length())
            sizes = f"{least}" if least == tile else f"{least} to {tile}"
            return f"a last partial tile (of {sizes}) along {axis.title} never written?"
    sides = [part for _, part in cut if part.count > 1]
    if sides and all(tile_of(part.start | part.stop) and len(part.starts) == 1 for part in sides):
        return f"a block of {' x '.join(str(part.count) for part in sides)} skipped?"
    axis, part = cut[0]
    if len(cut) == 1 and part.start == 1 < part.count == part.size - 1:
        return f"is only the first {axis.one} written?"
    if len(cut) == 1 and part.start == part.size - 1:
        return f"does a loop over {axis.title} stop one short?"
    return "never written?"
