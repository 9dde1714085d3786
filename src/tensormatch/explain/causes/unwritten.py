"""Mismatches that all hold one value: zero, NaN or whatever the memory was filled with."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box, extent
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView
from tensormatch.core.words import share
from tensormatch.engine.cpu.reductions import all_true
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation
from tensormatch.explain.claims import Claim, guess
from tensormatch.explain.computed import Computed
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import median, smallest, spread_of
from tensormatch.explain.where.describe import tile_of
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

_BOXES = 16
"""The most boxes in a region that is checked box by box."""


def in_region(evidence: Evidence) -> Iterator[Claim | Cause]:
    """Actual holds one value throughout the region of the mismatches."""
    fill, region = _possible_fill(evidence), evidence.region
    mismatched = evidence.statistics.mismatched
    if fill is None or evidence.pair.mask is not None:
        return
    value, blank = fill.actual, _is_blank(evidence, fill)
    if mismatched == 1:
        if blank and len(evidence.shape) == 1 and fill.at[0] == evidence.size - 1 > 3:
            text = f"actual is {_named(value)} there: does a loop stop one short?"
            yield _claim(evidence, guess("unwritten", text, value=value), value, [])
        elif blank and value == 0:
            yield guess("unwritten", "actual is exactly zero there", value=value)
        return
    fewest = 2 if blank else {"bool": 16, "float": 3}.get(evidence.actual.dtype.kind, 4)
    boxes = region.boxes(_BOXES)
    if mismatched < fewest or 8 * mismatched < region.size or not boxes:
        return
    sample = evidence.sample
    inside = sample.bad if sample.whole else slice(sample.even)
    if not all_true(_is(sample.actual[inside], value)) or not _replaced_several(evidence, value):
        return
    there = "" if region.size == evidence.size else " there"
    question = _question(evidence)
    if not (there or blank) and _lies_beyond(value, sample.expected):
        question = "never written, or clamped?"
    cause = guess("unwritten", f"actual is all {_named(value)}{there}: {question}", value=value)
    claim = _claim(evidence, cause, value, _filled(evidence, fill, boxes))
    claim.worth_a_hint = False  # The next finder may yet find it at every mismatch.
    yield claim


def anywhere(evidence: Evidence) -> Iterator[Claim | Cause]:
    """Actual holds one value at every mismatch, whatever shape they make."""
    fill = _possible_fill(evidence)
    if fill is None or evidence.actual.dtype.kind == "bool" or not evidence.fits_float64:
        return
    value, blank, sample = fill.actual, _is_blank(evidence, fill), evidence.sample
    if evidence.statistics.mismatched < (4 if blank else 32):
        return
    filled = int(np.count_nonzero(sample.bad & _is(sample.actual, value)))
    wrong = int(np.count_nonzero(sample.bad))
    if 0 < filled == wrong and _replaced_several(evidence, value):
        others = Computed(evidence.actual, lambda x, _: ~_is(x, value), DTYPES["bool"])
        cause = _at_every_mismatch(evidence, value)
        claim = _claim(evidence, cause, value, evidence.none_among(others))
        claim.worth_a_hint = filled >= 8
        yield claim
    elif blank and filled >= 8 and wrong < 4 * filled < 4 * wrong:
        # Most values of a sparse tensor are zero, whatever the fault.
        others_too = np.count_nonzero(_is(sample.expected, value)) > sample.size / 8
        if not others_too:
            text = f"actual is {_named(value)} at about {share(filled, wrong)} of the mismatches"
            yield guess("unwritten", text, value=value)


def _at_every_mismatch(evidence: Evidence, value: Any) -> Cause:
    """The cause, with the likely reason if the places or the expected values suggest one."""
    text = f"actual is {_named(value)} at every mismatch"
    if evidence.pattern and evidence.pattern.triangular:
        text += ": a causal mask on one side only, or a triangle never written?"
    elif evidence.pattern and evidence.pattern.offset:
        text += f": {_question(evidence)}"
    elif value == 0 and (below := _threshold(evidence)):
        text = f"actual is zero where |expected| <= {number(below)}: underflow, or a threshold?"
        return guess("rounded", text, side="actual", below=below)
    return guess("unwritten", text, value=value)


def _claim(evidence: Evidence, cause: Cause, value: Any, checks: Iterable[Check]) -> Claim:
    sample, statistics = evidence.sample, evidence.statistics
    near = value == value and not statistics.nonfinite and 16 * statistics.max_abs <= abs(value)
    return Claim(
        evidence,
        cause,
        checks,
        expected=np.where(_is(sample.actual, value), sample.actual, sample.expected),
        needed=0,
        conclusion="",
        caveat="rounding to a narrow type could give the same"
        if near and evidence.rounding
        else None,
    )


def _filled(evidence: Evidence, fill: ErrorLocation, boxes: list[Box]) -> Iterator[Check]:
    """The checks that every box holds only the fill, unless that is known without a scan."""
    actual, statistics = evidence.actual, evidence.statistics
    if evidence.sample.complete and statistics.mismatched == evidence.region.size:
        return
    one = actual.crop(tuple([slice(i, i + 1) for i in fill.at]))
    if not actual.gpu:  # On a GPU, actual is compared with its own value, and stays there.
        one = ArrayView(one.read(), actual.dtype)
    for box in boxes:
        yield Check(Pair(actual.crop(box), one.broadcast(extent(box))), Criterion())


def _possible_fill(evidence: Evidence) -> ErrorLocation | None:
    """A mismatch whose value may be a fill, since it is too far off to be a rounding error."""
    statistics, grid = evidence.statistics, evidence.actual.dtype.grid
    worst = statistics.worst
    if statistics.nonfinite or worst is None:
        return statistics.nonfinite
    quantization = evidence.actual.quantization
    if quantization and quantization.max_error:  # Up to a step off, it is just the next code.
        return worst if worst.error > 2 * quantization.max_error.item(worst.at) else None
    if grid is None:
        return worst if worst.actual == 0 or worst.error > 1 else None
    noise = min(32 * evidence.rounding, 0.5) * abs(worst.actual) + grid.step / 2
    return worst if worst.error > noise else None


def _replaced_several(evidence: Evidence, value: Any) -> bool:
    """Whether ``value`` stands for different values, or is one that no arithmetic gives.

    One number in place of another was more likely computed than left over.
    """
    if value == 0 or not np.isfinite(value) or evidence.actual.dtype.kind == "bool":
        return True
    return spread_of(evidence.sample.expected[evidence.sample.bad], evidence.rounding) > 0


def _lies_beyond(value: Any, expected: np.ndarray) -> bool:
    """Whether a value that is not zero lies on one side of all the expected ones."""
    return bool(value) and abs(np.sign(expected.real - value).sum()) == len(expected)


def _threshold(evidence: Evidence) -> float | None:
    """The size of the largest value that became zero, if all smaller ones did and no larger one."""
    sample, below = evidence.sample, float(evidence.statistics.max_abs)
    kept = sample.magnitude[(sample.actual != 0) & (sample.magnitude > 0)]
    lost = sample.magnitude[sample.bad]
    if evidence.statistics.nonfinite or min(len(np.unique(kept)), len(np.unique(lost))) < 8:
        return None
    # Both sides were rounded, which blurs the threshold. It must not blur all the lost values.
    room = 1 + 4 * evidence.rounding
    return (
        below if median(lost) * room < smallest(kept) and below <= smallest(kept) * room else None
    )


def _is_blank(evidence: Evidence, fill: ErrorLocation) -> bool:
    """Whether the value is one that arithmetic on floats hardly ever gives by chance."""
    grid, value = evidence.actual.dtype.grid, fill.actual
    return grid is not None and (value != value or (value == 0 and grid.mantissa > 4))


def _is(values: Any, value: Any) -> Any:
    return values != values if value != value else values == value


def _named(value: Any) -> str:
    if isinstance(value, bool):
        return str(value)
    return "NaN" if value != value else number(value, 6) if value else "zero"


def _question(evidence: Evidence) -> str:
    """A question that names the usual reason for an unwritten region of this shape."""
    if evidence.pattern and evidence.pattern.offset:
        return "does an index overflow there, or were the last tiles never written?"
    extents = zip(evidence.axes, evidence.region.extents, strict=True)
    cut = [(axis, part) for axis, part in extents if part.count < part.size]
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
