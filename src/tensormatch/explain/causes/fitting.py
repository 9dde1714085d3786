"""Fits a factor or an offset to sampled values, and finds the constant that it likely is."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensormatch.engine.cpu.reductions import all_true
from tensormatch.explain.evidence import Evidence
from tensormatch.explain.sample import Rounding
from tensormatch.explain.where.axes import Axis

AMBIGUOUS = "the values vary too little to tell a factor from an offset"


class Fit(NamedTuple):
    """A fitted number and its standard error, or an array of each."""

    value: Any
    uncertainty: Any


class Named(NamedTuple):
    """A constant, and what it may stand for."""

    value: float
    name: str


class Values(NamedTuple):
    """Both sides without NaN, and weights that favor small values, which rounding moves less.

    Fits run along the last axis.
    """

    actual: np.ndarray
    expected: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, actual: np.ndarray, expected: np.ndarray) -> "Values":
        known = np.isfinite(actual - expected)
        if not all_true(known):
            actual, expected = np.where(known, actual, 0), np.where(known, expected, 0)
        size = abs(expected)
        nonzero = np.maximum((size > 0).sum(-1, keepdims=True), 1)
        small = size.sum(-1, keepdims=True) / nonzero / 4 + 1e-150
        return cls(actual, expected, known / (1 + (size / small) ** 2))

    def factor(self, center: float = 0.0) -> Fit:
        """The slope of actual against expected, as seen from expected's ``center``."""
        return self._fit(self.expected - center, self.actual)

    def offset(self, factor: float = 1.0) -> Fit:
        """What actual adds to ``factor`` times expected."""
        return self._fit(1.0, self.actual - factor * self.expected)

    def preference(self, rounding: float) -> int:
        """1 if a factor fits clearly better than an offset, -1 for the reverse, and else 0."""
        blur = self._squares(max(rounding, 2.0**-48) * self.actual) / 8
        factor = self._squares(self.actual - self.factor().value * self.expected) + blur
        offset = self._squares(self.actual - self.offset().value - self.expected) + blur
        if not self.expected.any():
            return -1
        return int(1.5 * factor < offset) - int(1.5 * offset < factor)

    def _squares(self, errors: np.ndarray) -> float:
        return float(np.vdot(self.weights * errors, errors).real)

    def _fit(self, x: Any, y: np.ndarray) -> Fit:
        """The real ``c`` that best gives ``y = c * x``."""
        weighted = self.weights * np.conj(x)
        total = (weighted * x).real.sum(-1)
        best = (weighted * y).real.sum(-1) / total
        misses = (weighted * (y - best[..., None] * x)).real
        return Fit(best, np.sqrt((misses * misses).sum(-1)) / total)


def can_fit(evidence: Evidence) -> bool:
    """Whether float64 holds these values with digits to spare, and their squares too."""
    statistics = evidence.statistics
    top = max(statistics.peak, statistics.max_abs)
    most = 1e100 if evidence.expected.dtype.grid else 2.0**44
    return "bool" not in evidence.kinds and statistics.worst is not None and 1e-100 < top < most


def rounding_once_undone(evidence: Evidence, factor: float, offset: Fit | None = None) -> Rounding:
    """What is left of the faulty result's rounding after subtracting and dividing."""
    grid, relative = evidence.actual.dtype.grid, max(evidence.rounding, 2.0**-50)
    absolute = grid.step if grid else 0.0
    if offset is not None:
        mean = float(evidence.sample.magnitude.sum()) / evidence.sample.size
        absolute += abs(offset.value) * (2 * relative + min(evidence.elementwise.rtol, 0.02))
        absolute += min(4 * offset.uncertainty, relative * mean)
    return Rounding(relative, absolute / abs(factor))


def likely_offset(evidence: Evidence, fit: Fit) -> float:
    """The offset with the fewest digits that the fit allows."""
    value = float(fit.value)
    within = 3 * fit.uncertainty + abs(value) * 2.0**-24
    if abs(value - np.rint(value)) <= abs(value) * evidence.rounding / 4:
        return float(np.rint(value))  # Ties are common then, and do not average out.
    return _shortest(value, within)


def plus(offset: float, digits: int = 6) -> str:
    """``+ 2`` or ``- 2``."""
    return f"{'+' if offset > 0 else '-'} {abs(offset):.{digits}g}"


def _shortest(value: float, within: float) -> float:
    """The number with the fewest digits that lies ``within`` this distance of ``value``."""
    if abs(value) <= within:
        return 0.0
    spellings = (float(f"{value:.{digits}g}") for digits in range(1, 17))
    return next((x for x in spellings if abs(x - value) <= within), value)


def likely_factor(evidence: Evidence, fit: Fit) -> Named:
    """The likely exact value of a fitted factor, with a remark such as `` (1/sqrt(64))``."""
    factor = float(fit.value)
    # A narrow type has few values, so its rounding errors never quite average out.
    within = 3 * float(fit.uncertainty) + abs(factor) * max(2.0**-24, evidence.rounding / 12)
    fitting = []
    if 16 * within < abs(factor):  # A vague fit is near some constant by chance.
        fitting = _constants_near(evidence, factor, within) or _root_near(abs(factor), within)
    if not fitting:
        return Named(_shortest(factor, within) or factor, "")
    value = fitting[0].value
    names = [name for other, name in fitting if math.isclose(other, value, rel_tol=1e-12)]
    return Named(math.copysign(value, factor), f" ({'; also '.join(names[:2])})")


def _constants_near(evidence: Evidence, factor: float, within: float) -> list[Named]:
    """The usual constants that ``|factor|`` may be, the likeliest first."""
    size, known = abs(factor), []
    if power := round(math.log2(size)):
        known.append(Named(2.0**power, ("" if power == 1 else f"2^{power}, ") + "a power of two"))
    if factor < 0:
        known.append(Named(1.0, "the sign is flipped"))
    for axis in reversed(evidence.axes):
        known += _constants_of(axis, axis.size * within < 0.01)
    known += [Named(math.log(2), "ln 2"), Named(1 / math.log(2), "log2 e")]
    if fitting := [constant for constant in known if abs(constant.value - size) <= within]:
        return fitting
    # A kernel may hold the constant in its own narrow type.
    grid = evidence.actual.dtype.grid
    if grid is None or grid.rounding * size <= within:
        return []
    held = float(grid.round(np.array(size)))
    if abs(held - size) > within:
        return []
    return [Named(held, name) for value, name in known if abs(value - held) <= grid.rounding * held]


@lru_cache(maxsize=256)
def _constants_of(axis: Axis, precise: bool) -> list[Named]:
    """The factors that involve an axis's size. Only a ``precise`` fit can tell ``n / (n - 1)``."""
    n, of = axis.size, f"the size of {axis.title}"
    if n <= 2:
        return []
    known = [Named(n**-0.5, f"1/sqrt({n}), {of}"), Named(n**0.5, f"sqrt({n}), {of}")]
    known += [Named(1 / n, f"1/{n}, {of}"), Named(float(n), f"{n}, {of}")]
    if precise:
        known += [Named(n / (n - 1), f"{n}/{n - 1}"), Named((n - 1) / n, f"{n - 1}/{n}")]
    return known


def _root_near(size: float, within: float) -> list[Named]:
    """The square root of a usual head size, or its inverse, if ``size`` may be one."""
    exponent = 0.5 if size > 1 else -0.5
    n = round(size ** (1 / exponent))
    if n % 16 or n > 1024 or abs((root := n**exponent) - size) > within:
        return []
    if root == _shortest(root, 1e-9):
        return []  # The digits say more than the root would.
    return [Named(root, f"{'' if size > 1 else '1/'}sqrt({n})")]
