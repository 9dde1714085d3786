"""A factor or an offset: one for the whole tensor, or one for each index of an axis."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.core.view import Array
from tensormatch.engine.cpu.reductions import all_true, largest
from tensormatch.engine.criterion import Criterion
from tensormatch.explain.computed import Computed, like, working_type
from tensormatch.explain.evidence import Evidence, guess
from tensormatch.explain.sample import abs_error, finite
from tensormatch.explain.where.axes import Axis, ranges_of, slab
from tensormatch.report.findings import Cause
from tensormatch.report.words import number

_INDICES = 1 << 18
"""The most indices of an axis that each get a number of their own."""
_READ = 1 << 16
"""The most values that are read at once to fit those numbers."""
_SCREENED = 1024
"""The most values on which a fit is tried first."""


def _can_fit(evidence: Evidence) -> bool:
    """Whether float64 holds these values with digits to spare, and their squares too."""
    statistics, kinds = (
        evidence.statistics,
        (evidence.actual.dtype.kind, evidence.expected.dtype.kind),
    )
    top = max(statistics.peak, statistics.max_abs)
    most = 1e100 if evidence.expected.dtype.grid else 2.0**44
    return "bool" not in kinds and statistics.worst is not None and 1e-100 < top < most


def _weighted(a: np.ndarray, e: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sides without NaN, and weights that favor small values, which rounding moves less."""
    flags = np.isfinite(a - e)
    if not all_true(flags):
        a, e = np.where(flags, a, 0), np.where(flags, e, 0)
    size = abs(e)
    typical = size.sum(-1, keepdims=True) / size.shape[-1] / 4 + 1e-150
    return a, e, flags / (1 + (size / typical) ** 2)


def _fit(x: Any, y: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
    """The real ``c`` that best gives ``y = c * x`` along the last axis, and its standard error."""
    weighted = weights * np.conj(x)
    total = (weighted * x).real.sum(-1)
    best = (weighted * y).real.sum(-1) / total
    misses = (weighted * (y - best[..., None] * x)).real
    return best, np.sqrt((misses * misses).sum(-1)) / total


def scaled(evidence: Evidence) -> Iterator[Cause | None]:
    """Actual is expected times one factor."""
    # The scan's sums already say how much of the error the best factor would remove.
    statistics = evidence.statistics
    along = (statistics.actual_squares - statistics.expected_squares - statistics.error_squares) / 2
    if (
        not _can_fit(evidence)
        or not along * along > 0.5 * statistics.error_squares * statistics.expected_squares
    ):
        return
    sample = evidence.sample
    a, e, weights = _weighted(sample.actual, sample.expected)
    best, uncertainty = map(float, _fit(e, a, weights))
    if not 1e-30 < abs(best) < 1e30 or 3 * uncertainty > abs(best):
        return
    factor, name = _named_factor(evidence, best, uncertainty)
    text = f"actual is {factor:.6g} x expected{name}"
    fix = "-actual" if factor == -1 else f"actual / {factor:.9g}"
    yield _test_linear(evidence, guess("scaled", text, fix, factor=factor), factor, 0.0, 0.0)


def offset(evidence: Evidence) -> Iterator[Cause | None]:
    """Actual is expected plus one constant."""
    if not _can_fit(evidence):
        return
    sample = evidence.sample
    errors = finite(sample.actual - sample.expected).real
    if not errors.sum() ** 2 > 0.5 * len(errors) * (errors * errors).sum():
        return
    a, e, weights = _weighted(sample.actual, sample.expected)
    best, uncertainty = map(float, _fit(1.0, a - e, weights))
    if not math.isfinite(best + uncertainty):
        return
    added = _shortest(best, 3 * uncertainty + abs(best) * 2.0**-24)
    sign, other = ("+", "-") if added > 0 else ("-", "+")
    text, fix = f"actual is expected {sign} {abs(added):.6g}", f"actual {other} {abs(added):.9g}"
    yield _test_linear(evidence, guess("offset", text, fix, offset=added), 1.0, added, uncertainty)


def scaled_and_offset(evidence: Evidence) -> Iterator[Cause | None]:
    """Actual is expected times one factor, plus one constant."""
    if not _can_fit(evidence) or evidence.sample.size < 8:
        return
    a, e = evidence.sample.actual[:_SCREENED], evidence.sample.expected[:_SCREENED]
    # Differences from the first value cancel the offset, which leaves a plain factor.
    errors = finite(a - e)
    x, y = finite(e) - finite(e[0]), errors - errors[0]
    if not np.vdot(x, y).real ** 2 > 0.5 * np.vdot(x, x).real * np.vdot(y, y).real:
        return
    a, e, weights = _weighted(a, e)
    center = (weights * e).real.sum() / weights.sum()
    slope, uncertainty = map(float, _fit(e - center, a, weights))
    if not 10 * uncertainty < min(abs(slope), abs(slope - 1)):
        return
    factor = _named_factor(evidence, slope, uncertainty)[0]
    best, uncertainty = map(float, _fit(1.0, a - factor * e, weights))
    if added := _shortest(best, 3 * uncertainty + abs(best) * 2.0**-24):
        text = f"actual is {factor:.6g} x expected {'+' if added > 0 else '-'} {abs(added):.6g}"
        fix = f"(actual {'-' if added > 0 else '+'} {abs(added):.9g}) / {factor:.9g}"
        cause = guess("scaled", text, fix, factor=factor, offset=added)
        yield _test_linear(evidence, cause, factor, added, uncertainty)


def _test_linear(
    evidence: Evidence, cause: Cause, factor: float, added: float, uncertainty: float
) -> Cause | None:
    sample = evidence.sample
    criterion = _with_room(evidence, abs(factor), abs(added), uncertainty)
    if added and evidence.pair.mask is not None:  # A scan would add the bias to masked values too.
        pair = evidence.pair._replace(
            actual=Computed(evidence.actual, lambda x, _: (x - added) / factor)
        )
    else:
        pair, criterion = evidence.pair, criterion._replace(gain=1 / factor, bias=-added / factor)
    if pair.extra_atol is not None and evidence.actual.quantization:
        pair = pair._replace(extra_atol=Computed(pair.extra_atol, lambda x, _: x / abs(factor)))
    left = abs_error((sample.actual - added) / factor, sample.expected)
    return evidence.test(cause, left, [pair], criterion, fitted=(factor != 1) + (added != 0))


def _with_room(evidence: Evidence, factor: float, added: float, uncertainty: float) -> Criterion:
    """The criterion, with room for rounding the faulty result and for an uncertain offset."""
    sample, grid = evidence.sample, evidence.actual.dtype.grid
    rounding = max(evidence.rounding, 2.0**-50)
    typical = float(sample.magnitude.sum()) / sample.size
    lost = added * (2 * rounding + min(evidence.elementwise.rtol, 0.02)) + min(
        4 * uncertainty, rounding * typical
    )
    return evidence.loosened(3 * rounding, (lost + (grid.step if grid else 0)) / factor)


def _shortest(value: float, within: float) -> float:
    """The number with the fewest digits that lies ``within`` this distance of ``value``."""
    if abs(value) <= within:
        return 0.0
    spellings = (float(f"{value:.{digits}g}") for digits in range(1, 17))
    return next((x for x in spellings if abs(x - value) <= within), value)


def _named_factor(evidence: Evidence, factor: float, uncertainty: float) -> tuple[float, str]:
    """The likely exact value of a fitted factor, and a remark such as ``(1/sqrt(64))``."""
    size, sign = abs(factor), math.copysign(1, factor)
    # A narrow type has few values, so its rounding errors never quite average out.
    within = 3 * uncertainty + size * max(2.0**-24, evidence.rounding / 12)
    known = _constants(tuple(evidence.axes), tuple([n * within < 0.01 for n in evidence.shape]))
    if sign < 0:
        known = [(1.0, "the sign is flipped"), *known]
    if power := round(math.log2(size)):
        known = [
            (2.0**power, "a power of two" if power == 1 else f"2^{power}, a power of two"),
            *known,
        ]
    fitting = [(value, name) for value, name in known if abs(value - size) <= within]
    # A kernel may hold the constant in its own narrow type.
    if not fitting and (grid := evidence.actual.dtype.grid) and grid.rounding * size > within:
        held = float(grid.round(np.array(size)))
        if abs(held - size) <= within:
            fitting = [(held, name) for x, name in known if abs(x - held) <= grid.rounding * held]
    if not fitting and size > 1e-3 and (n := round(size ** (2 if size > 1 else -2))) % 16 == 0:
        root = n ** (0.5 if size > 1 else -0.5)
        if abs(root - size) <= within and n <= 1024 and root != _shortest(root, 1e-9):
            fitting = [(root, f"{'' if size > 1 else '1/'}sqrt({n})")]
    if not fitting:
        return _shortest(factor, within) or factor, ""
    value = fitting[0][0]
    names = [name for other, name in fitting if math.isclose(other, value, rel_tol=1e-12)]
    return sign * value, f" ({'; also '.join(names[:2])})"


@lru_cache(maxsize=64)
def _constants(axes: tuple[Axis, ...], precise: tuple[bool, ...]) -> list[tuple[float, str]]:
    """Factors that kernels get wrong. Only a ``precise`` fit tells ``n / (n - 1)`` from others."""
    known = []
    for axis, exactly in zip(axes[::-1], precise[::-1], strict=True):
        n, of = axis.size, f"the size of {axis.title}"
        if n > 2:
            known += [(n**-0.5, f"1/sqrt({n}), {of}"), (n**0.5, f"sqrt({n}), {of}")]
            known += [(1 / n, f"1/{n}, {of}"), (1.0 * n, f"{n}, {of}")]
        if n > 2 and exactly:
            known += [(n / (n - 1), f"{n}/{n - 1}"), ((n - 1) / n, f"{n - 1}/{n}")]
    return [*known, (math.log(2), "ln 2"), (1 / math.log(2), "log2 e")]


def per_index(evidence: Evidence) -> Iterator[Cause | None]:
    """Each index of one axis has its own factor or offset."""
    location, region, rank = evidence.statistics.worst, evidence.region, len(evidence.shape)
    if rank < 2 or location is None or not _can_fit(evidence) or evidence.statistics.mismatched < 4:
        return
    # Such a fault spreads over the other axes, and shows in the slices through the worst value.
    for axis, count in zip(evidence.axes, region.shape, strict=True):
        across = evidence.size // axis.size
        if axis.size == 1 or across < 4 or count > _INDICES or 4 * region.size < across * count:
            continue
        sample = evidence.sample
        within = (sample.points[axis.number] == location.at[axis.number]).nonzero()[0][:_SCREENED]
        a, e = sample.actual[within], sample.expected[within]
        if not all_true(known := np.isfinite(a - e)):
            a, e = a[known], e[known]
        errors = a - e
        most = 0.8 * np.vdot(errors, errors).real
        if np.vdot(e, errors).real ** 2 > most * np.vdot(e, e).real:
            yield _test_per_index(evidence, axis, "scaled")
        if errors.real.sum() ** 2 > most * len(errors) and _varies_alike(evidence, a, e):
            yield _test_per_index(evidence, axis, "offset")


def _varies_alike(evidence: Evidence, a: np.ndarray, e: np.ndarray) -> bool:
    """Whether both sides vary alike within a slice.

    Without this test, offsets would fit any slices that are nearly constant, as an arange's are.
    """
    noise = 4 * evidence.rounding * largest(abs(a))
    return bool((a - e).var() <= e.var() / 2 + noise * noise)


def _test_per_index(evidence: Evidence, axis: Axis, kind: str) -> Cause | None:
    sample, extent, scaling = (
        evidence.sample,
        evidence.region.extents[axis.number],
        kind == "scaled",
    )
    indices = extent.indices()
    # An offset is harder to fit: few values are small enough to show its last digits.
    width = min(512, max(8 if scaling else 24, (1 << 14) // len(indices)))
    found = []
    for start in range(0, len(indices), step := _READ // width):
        a, e, weights = _weighted(*evidence.rows_at(axis, indices[start : start + step], width))
        found.append(_fit(e, a, weights) if scaling else _fit(1.0, a - e, weights))
    fits, uncertainties = np.concatenate(found, 1)
    fits = np.where(np.isfinite(fits), fits, float(scaling))
    if scaling and not all_true(abs(fits) > 3 * finite(uncertainties)):
        return None
    uncertainty = largest(finite(uncertainties))
    cause = _describe_per_index(evidence, axis, kind, indices, fits, uncertainty)

    def numbers(at: np.ndarray) -> np.ndarray:
        slot = np.minimum(indices.searchsorted(at), len(indices) - 1)
        return np.where(indices[slot] == at, fits[slot], float(scaling))

    def undo(values: Array, box: Box) -> Array:
        part = numbers(np.arange(box[axis.number].start, box[axis.number].stop))
        part = part.reshape((-1,) + (1,) * (len(box) - 1 - axis.number))
        return values * like(values, 1 / part) if scaling else values - like(values, part)

    sampled = numbers(sample.points[axis.number])
    left = abs_error(
        sample.actual / sampled if scaling else sample.actual - sampled, sample.expected
    )
    if scaling:
        criterion = _with_room(evidence, -largest(-abs(fits)), 0.0, 0.0)
    else:
        criterion = _with_room(evidence, 1.0, largest(abs(fits)), uncertainty)
    working = working_type(evidence.actual.dtype).grid
    assert working is not None
    criterion = criterion._replace(rtol=criterion.rtol + 3 * working.rounding)
    # The other indices hold no mismatch, and nothing is undone there.
    start, stop = (0, axis.size) if criterion.needs_statistics else (extent.start, extent.stop)
    box = slab(evidence.shape, axis.number, start, stop)
    undone = evidence.pair._replace(actual=Computed(evidence.actual, undo))
    if scaling and undone.extra_atol is not None and evidence.actual.quantization:
        undone = undone._replace(
            extra_atol=Computed(undone.extra_atol, lambda x, box: abs(undo(x, box)))
        )
    fitted = math.ceil(len(indices) * min(1, 2 * sample.size / evidence.region.size))
    part = undone.rearranged(lambda view: view.crop(box))
    return evidence.test(cause, left, [part], criterion, fitted, needed=20 + 2 * fitted)


def _describe_per_index(
    evidence: Evidence,
    axis: Axis,
    kind: str,
    indices: np.ndarray,
    fits: np.ndarray,
    uncertainty: float,
) -> Cause:
    scaling, noun = kind == "scaled", "factor" if kind == "scaled" else "offset"
    low, high = -largest(-fits), largest(fits)
    if high - low <= 6 * uncertainty + abs(high) * 2.0**-22 and low * high > 0:
        middle, ranges = float(fits.mean()), ranges_of(indices, 16)
        uncertainty = max(uncertainty, float(fits.std())) / math.sqrt(min(len(fits), 16))
        if scaling:
            value, name = _named_factor(evidence, middle, uncertainty)
            what = f"{value:.6g} x expected{name}"
        else:
            value = _shortest(middle, 3 * uncertainty + abs(middle) * 2.0**-24)
            what = f"expected {'+' if value > 0 else '-'} {abs(value):.6g}"
        text = f"in {axis.at(ranges, 4)}, actual is {what}"
        return guess(kind, text, None, axis=axis.number, ranges=ranges, **{noun: value})
    listed = ", ".join(
        f"{number(x)} at {i}" for i, x in zip(indices[:3], fits[:3].tolist(), strict=True)
    )
    rest = f", ...; from {number(low)} to {number(high)}" if len(fits) > 3 else ""
    missed = "a scale or a normalization" if scaling else "a bias"
    text = (
        f"each {axis.one} has its own {noun} ({listed}{rest}), as when {missed} is wrong or missing"
    )
    shown = {"indices": indices[:64].tolist(), f"{noun}s": fits[:64].tolist()}
    return guess(kind, text, None, axis=axis.number, **shown)
