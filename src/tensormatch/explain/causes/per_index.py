"""A factor or an offset for each index of one axis, as a wrong scale or bias vector leaves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.core.view import Array
from tensormatch.engine.cpu.reductions import all_true, largest
from tensormatch.engine.pair import Pair
from tensormatch.explain.causes import fitting
from tensormatch.explain.causes.fitting import Fit, Values
from tensormatch.explain.claims import EVIDENCE_BITS, Claim, Line, guess
from tensormatch.explain.computed import Computed, like, working_type
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import Rounding, finite, smallest
from tensormatch.explain.where.axes import Axis, ranges_of, slab
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

_INDICES = 1 << 18
"""The most indices of an axis that each get a number of their own."""
_READ = 1 << 16
"""The most values that are read at once to fit those numbers."""
_SCREENED = 1024
"""The most values of one slice on which a fit is tried first."""


class _Numbers(NamedTuple):
    """The factors or offsets of some indices of an axis."""

    axis: Axis
    are_factors: bool
    indices: np.ndarray
    values: np.ndarray
    uncertainty: float
    blur: float
    """A difference between the numbers that rounding explains, and that their effect dwarfs."""

    def slots(self, indices: np.ndarray) -> np.ndarray:
        """The position of each index's number, or -1 for one that was not fitted."""
        slots = np.minimum(self.indices.searchsorted(indices), len(self.indices) - 1)
        return np.where(self.indices[slots] == indices, slots, -1)

    def at(self, indices: np.ndarray) -> np.ndarray:
        """The number of each index. One that was not fitted gets a number that changes nothing."""
        slots = self.slots(indices)
        return np.where(slots >= 0, self.values[slots], float(self.are_factors))

    def along(self, box: Box) -> np.ndarray:
        """The numbers of a box, in a shape that broadcasts against it."""
        k = self.axis.number
        numbers = self.at(np.arange(box[k].start, box[k].stop))
        return numbers.reshape((-1,) + (1,) * (len(box) - 1 - k))

    def undo(self, values: Array, box: Box) -> Array:
        if self.are_factors:
            return values * like(values, 1 / _invertible(self.along(box)))
        return values - like(values, self.along(box))

    def erase(self, values: Array, box: Box) -> Array:
        """Expected values, with zeros where the factor is zero and so cannot be undone."""
        return values * like(values, self.along(box) != 0)

    @property
    def alike(self) -> bool:
        """Whether the numbers may all be the same one."""
        low, high = smallest(self.values), largest(self.values)
        return high - low <= 6 * self.uncertainty + self.blur and low * high > 0

    @property
    def erases(self) -> bool:
        return self.are_factors and not all_true(self.values != 0)


def _invertible(factors: np.ndarray) -> np.ndarray:
    return np.where(factors == 0, 1.0, factors)


def per_index(evidence: Evidence) -> Iterator[Claim]:
    """Each index of one axis has its own factor or offset."""
    worst, region = evidence.statistics.worst, evidence.region
    if len(evidence.shape) < 2 or worst is None or evidence.statistics.mismatched < 4:
        return
    if not fitting.can_fit(evidence):
        return
    for axis, count in zip(evidence.axes, region.shape, strict=True):
        # Such a fault spreads over the other axes, and shows in the slice through the worst value.
        across = evidence.size // axis.size
        if axis.size == 1 or across < 4 or count > _INDICES or 4 * region.size < across * count:
            continue
        for are_factors, ambiguous in _suspects(evidence, axis, worst.at[axis.number]):
            for indices in _index_sets(evidence, axis):
                numbers = _fitted(evidence, axis, indices, are_factors)
                # One number for the whole axis has been tried, as one for the whole tensor.
                if numbers and not (numbers.alike and len(indices) == axis.size):
                    yield _claim(evidence, numbers, fitting.AMBIGUOUS if ambiguous else None)


def _index_sets(evidence: Evidence, axis: Axis) -> Iterator[np.ndarray]:
    """The indices with mismatches, and then all: a loose tolerance hides the smaller numbers."""
    extent = evidence.region.extents[axis.number]
    yield extent.indices()
    if extent.count < axis.size <= min(8 * extent.count, _INDICES):
        yield np.arange(axis.size)


def _suspects(evidence: Evidence, axis: Axis, index: int) -> Iterator[tuple[bool, bool]]:
    """Whether factors or offsets suit one slice, and whether the other kind suits it as well."""
    sample = evidence.sample
    within = (sample.points[axis.number] == index).nonzero()[0][:_SCREENED]
    actual, expected = sample.actual[within], sample.expected[within]
    if not all_true(known := np.isfinite(actual - expected)):
        actual, expected = actual[known], expected[known]
    errors = actual - expected
    most = 0.8 * np.vdot(errors, errors).real
    factor_helps = np.vdot(expected, errors).real ** 2 > most * np.vdot(expected, expected).real
    offset_helps = errors.real.sum() ** 2 > most * len(errors)
    if not (factor_helps or offset_helps):
        return
    preference = Values.of(actual, expected).preference(evidence.rounding)
    if factor_helps and preference >= 0:
        yield True, not preference
    # Offsets would fit any slices that are nearly constant, as an arange's are, unless both sides
    # had to vary alike within a slice.
    noise = 4 * evidence.rounding * largest(abs(actual))
    if offset_helps and preference <= 0 and errors.var() <= expected.var() / 2 + noise * noise:
        yield False, not preference


def _fitted(
    evidence: Evidence, axis: Axis, indices: np.ndarray, are_factors: bool
) -> _Numbers | None:
    """The best number for each index. ``None`` if a factor is lost in noise, or many are zero."""
    # An offset is harder to fit: few values are small enough to show its last digits.
    width = min(512, max(16 if are_factors else 24, (1 << 14) // len(indices)))
    fits, step = [], _READ // width
    for start in range(0, len(indices), step):
        rows = Values.of(*evidence.rows_at(axis, indices[start : start + step], width))
        fits.append(rows.factor() if are_factors else rows.offset())
    values, uncertainties = np.concatenate(fits, 1)
    known = np.isfinite(values)  # A slice of zeros has no factor.
    if not np.count_nonzero(known):
        return None
    indices, values, uncertainties = indices[known], values[known], finite(uncertainties[known])
    clear = all_true(abs(values) >= 3 * uncertainties)
    if are_factors and (not clear or 8 * np.count_nonzero(values == 0) > len(values)):
        return None
    size, effect = largest(abs(values)), largest(abs(values - are_factors))
    blur = max(min(4 * evidence.rounding * size, effect / 16), 2.0**-22 * size)
    return _Numbers(axis, are_factors, indices, values, largest(uncertainties), blur)


def _claim(evidence: Evidence, numbers: _Numbers, caveat: str | None) -> Claim:
    sample = evidence.sample
    indices = sample.points[numbers.axis.number]
    sampled = numbers.at(indices)
    # One number for all the slices has to suit the differences between them too.
    slices = np.minimum(numbers.slots(indices), 0 if numbers.alike else len(numbers.indices))
    if numbers.are_factors:
        undone = sample.actual / _invertible(sampled)
        rounding = fitting.rounding_once_undone(
            evidence, smallest(abs(_invertible(numbers.values)))
        )
    else:
        undone = sample.actual - sampled
        offset = Fit(largest(abs(numbers.values)), numbers.uncertainty)
        rounding = fitting.rounding_once_undone(evidence, 1.0, offset)
    working = working_type(evidence.actual.dtype).grid
    assert working is not None
    # Only the numbers of the slices that the sample reaches can have been fitted to it.
    fitted = math.ceil(len(numbers.indices) * min(1, 2 * sample.size / evidence.region.size))
    return Claim(
        evidence,
        _described(evidence, numbers),
        [_undone_pair(evidence, numbers)],
        actual=undone,
        expected=sample.expected * (sampled != 0) if numbers.erases else None,
        rounding=Rounding(rounding.relative + working.rounding, rounding.absolute),
        fitted=fitted,
        line=Line(numbers.are_factors, not numbers.are_factors, slices=slices),
        needed=EVIDENCE_BITS + 2 * fitted,
        caveat=caveat,
    )


def _undone_pair(evidence: Evidence, numbers: _Numbers) -> Pair:
    pair = evidence.pair._replace(actual=Computed(evidence.actual, numbers.undo))
    if numbers.erases:
        pair = pair._replace(expected=Computed(evidence.expected, numbers.erase))
    if numbers.are_factors and pair.extra_atol is not None and evidence.actual.quantization:
        bounds = Computed(pair.extra_atol, lambda x, box: abs(numbers.undo(x, box)))
        pair = pair._replace(extra_atol=bounds)
    if evidence.criterion.needs_statistics:
        return pair
    # The other indices hold no mismatch, and nothing is undone there.
    first, last = numbers.indices[[0, -1]].tolist()
    box = slab(evidence.shape, numbers.axis.number, first, last + 1)
    return pair.rearranged(lambda view: view.crop(box))


def _described(evidence: Evidence, numbers: _Numbers) -> Cause:
    axis, values = numbers.axis, numbers.values
    if numbers.alike:
        return _described_as_one(evidence, numbers)
    kind, noun = ("scaled", "factor") if numbers.are_factors else ("offset", "offset")
    first = zip(numbers.indices[:3].tolist(), values[:3].tolist(), strict=True)
    reach = float(largest(abs(values - 1))) if numbers.are_factors else 1.0
    digits = max(3, 2 - math.floor(math.log10(reach or 1)))  # Enough to tell factors from 1.
    listed = ", ".join(f"{number(value, digits)} at {index}" for index, value in first)
    if len(values) > 3:
        low, high = number(smallest(values), digits), number(largest(values), digits)
        listed += f", ...; from {low} to {high}"
    missed = "a scale or a normalization" if numbers.are_factors else "a bias"
    text = f"each {axis.one} has its own {noun} ({listed}), as when {missed} is wrong or missing"
    shown = {"indices": numbers.indices[:64].tolist(), f"{noun}s": values[:64].tolist()}
    return guess(kind, text, None, axis=axis.number, **shown)


def _described_as_one(evidence: Evidence, numbers: _Numbers) -> Cause:
    """The cause when all the indices have the same number."""
    axis, values, ranges = numbers.axis, numbers.values, ranges_of(numbers.indices, 16)
    spread = max(numbers.uncertainty, float(values.std()))
    fit = Fit(float(values.mean()), spread / math.sqrt(min(len(values), 16)))
    start = f"in {axis.at(ranges, 4)}, actual is"
    if numbers.are_factors:
        factor, remark = fitting.likely_factor(evidence, fit)
        text = f"{start} {factor:.6g} x expected{remark}"
        return guess("scaled", text, None, axis=axis.number, ranges=ranges, factor=factor)
    offset = fitting.likely_offset(evidence, fit)
    text = f"{start} expected {fitting.plus(offset)}"
    return guess("offset", text, None, axis=axis.number, ranges=ranges, offset=offset)
