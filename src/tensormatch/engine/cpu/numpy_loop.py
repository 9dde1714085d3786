"""The rules on NumPy's arrays: for small jobs, which need no compiler, and for rare types."""

from fractions import Fraction
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal, Protocol

import numpy as np

from tensormatch.core.dtypes import DType
from tensormatch.engine import rules
from tensormatch.engine.cpu import copies
from tensormatch.engine.cpu.reductions import (
    all_true,
    largest,
    same_bits,
    same_bytes,
    sum_of_squares,
)
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.slices.sums import NO_CUTOFFS, Cutoffs, Extremes, Lines
from tensormatch.engine.specialize import specialize
from tensormatch.engine.statistics import Screening, Sums

Method = Literal["same", "screen", "measure", "slice_sums", "gather"]

_FEW = 1 << 13
"""Up to this many values, temporary arrays are too small for page faults to matter."""


class Loop(Protocol):
    """Scans flat blocks of carriers on the host: a `NumpyLoop`, or a `CompiledLoop`."""

    block: int
    """The most values that it should be given at once."""

    def same(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        """Whether the bytes are equal."""

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> Screening:
        """Passes if all values clearly match. Otherwise only `measure` can give the verdict."""

    def measure(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums:
        """Measure and judge every value, and set ``flags``, which start false, at mismatches."""

    def slice_sums(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, cutoffs: Cutoffs, of: Lines
    ) -> Extremes:
        """Take the blocks as matrices, and fill in the sums of their rows and columns."""

    def gather(self, block: np.ndarray) -> np.ndarray:
        """A flat copy of a block that has a `copies.transposition`."""


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))


def _where(condition: Any, yes: Any, no: Any) -> Any:
    """`numpy.where`, but with no copy when, as usual, all values are on one side."""
    chosen = np.count_nonzero(condition)
    if chosen == condition.size and type(yes) is np.ndarray:
        return yes
    if chosen == 0 and type(no) is np.ndarray:
        return no
    return np.where(condition, yes, no)


def _abs_of_exact(number: Any) -> Any:
    """The absolute value: exact for an int, and otherwise in float64, as in every loop."""
    size = abs(number)
    if not isinstance(size, Fraction):
        return size
    return float(size) if size <= rules.MAX else rules.INF


def _abs_of_any(values: Any) -> Any:
    exact = isinstance(values, np.ndarray) and values.dtype == object
    return np.frompyfunc(_abs_of_exact, 1, 1)(values) if exact else abs(values)


_PRIMITIVES = {
    "where": _where,
    "sqrt": lambda x: np.sqrt(x.astype(float) if x.dtype == object else x),
    "to_bits": lambda x: np.asarray(x, np.float64).view(np.int64),
    "from_bits": lambda bits: np.asarray(bits).view(np.float64),
}


class NumpyLoop:
    """The `Loop` that needs no compiler, and takes every type."""

    block = 1 << 16

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.kind = traits.kind
        self.real = traits.kind == rules.REAL
        self.compilable = traits.compilable
        self.screen_type = np.dtype(np.float32 if traits.narrow else np.float64)
        exact = {} if self.compilable else {"abs": _abs_of_any, "OVERFLOWS": True}
        self.rules = SimpleNamespace(**specialize(traits.constants() | _PRIMITIVES | exact))

    def same(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        return same_bytes(actual, expected)

    @np.errstate(all="ignore")
    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> Screening:
        if not self.compilable:
            return Screening(False)
        rules, limits = self.rules, limits if limits.extra_atol is None else limits.widened()
        a, a2, e, e2 = self._numbers(actual, expected, limits, self.screen_type)
        sizes = abs(e) if self.real else rules.least_modulus(e, e2)
        over, atol = rules.overshoot(a - e, a2 - e2, sizes, limits.screen_rtol), limits.screen_atol
        if type(atol) is float and largest(over) <= atol:
            return Screening(True, largest(sizes), _rough_squares(sizes))
        clear = (over <= atol) | rules.equal(a, a2, e, e2)
        nans = 0
        if limits.equal_nan and self.real and not all_true(clear):
            clear |= (nan := rules.both_nan(a, e))
            nans = _count(nan)
        if not all_true(clear):
            return Screening(False)
        if not largest(sizes) < rules.INF:
            sizes = rules.finite(sizes)
        return Screening(True, largest(sizes), _rough_squares(sizes), nans)

    @np.errstate(all="ignore")
    def measure(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums:
        rules, limits = self.rules, limits if limits.extra_atol is None else limits.widened()
        numbers = self._numbers(actual, expected, limits, np.float64)
        error, size_a, size_e = rules.magnitudes(*numbers)
        peak, agree, nan = largest(size_e), None, None
        if not (self.compilable and largest(error) + peak < rules.MAX):
            _, _, e, e2 = numbers
            peak = self._peak(rules.modulus(e, e2))
            *numbers, agree, nan = rules.settle(*numbers, limits.equal_nan)
            error, size_a, size_e = rules.magnitudes(*numbers)
        largest_at = int(error.argmax())

        same = self.traits.bitwise and same_bits(actual, expected)
        close, excess = rules.judge(*numbers, same, limits.rtol, limits.atol, limits.max_ulp)
        np.logical_not(close if agree is None else close & agree, out=flags)
        mismatched = _count(flags)
        nonfinite = 0 if agree is None else flags.size - _count(agree)
        worst, worst_at, max_excess = -1.0, -1, 0.0
        if mismatched > nonfinite:
            missed = np.flatnonzero(flags & agree if nonfinite else flags)
            worst_at = int(missed[error[missed].argmax()])
            worst, max_excess = _as_float(error[worst_at]), max(largest(excess[missed]), 0.0)
        return Sums(
            mismatched=mismatched,
            nonfinite_mismatched=nonfinite,
            nan_matched=0 if nan is None else _count(nan & ~flags),
            uncast=rules.ROUNDED and _count(rules.uncast(*numbers)),
            error_squares=sum_of_squares(error, limits.unit),
            actual_squares=sum_of_squares(size_a, limits.unit),
            expected_squares=sum_of_squares(size_e, limits.unit),
            peak=peak,
            max_rel=largest(rules.relative(error, size_e)),
            max_excess=max_excess,
            largest=_as_float(error[largest_at]),
            largest_at=largest_at,
            worst=worst,
            worst_at=worst_at,
            nonfinite_at=int(np.argmin(agree)) if agree is not None and nonfinite else -1,
        )

    @np.errstate(all="ignore")
    def slice_sums(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, cutoffs: Cutoffs, of: Lines
    ) -> Extremes:
        rules, nonfinite, nans = self.rules, 0, 0
        numbers = self._numbers(actual, expected, limits, np.float64)
        sizes = rules.magnitudes(*numbers)
        plain = self.compilable and largest(sizes[0]) + largest(sizes[2]) < rules.MAX
        if not (plain and cutoffs == NO_CUTOFFS):
            *numbers, agree, nan = rules.settle(*numbers, limits.equal_nan)
            nonfinite, nans = agree.size - _count(agree), _count(nan)
            sizes = [np.asarray(size, float) for size in rules.counted_sizes(*numbers, cutoffs)]
        weights = np.multiply.outer(of.row_weights, of.column_weights)
        for channel, factors in enumerate(rules.moments(*sizes, weights.ravel(), limits.unit)):
            x, y = (factor.reshape(weights.shape) for factor in factors)
            np.einsum("rc,rc->r", x, y, out=of.rows[channel])
            np.einsum("rc,rc->c", x, y, out=of.columns[channel])
        return Extremes(largest(sizes[2]), largest(sizes[0]), nonfinite, nans)

    def gather(self, block: np.ndarray) -> np.ndarray:
        return copies.raveled(block)

    def _peak(self, sizes: np.ndarray) -> float:
        peak = largest(sizes) if self.compilable else rules.INF
        return peak if peak < rules.INF else _as_float(self.rules.finite(sizes).max())

    def _numbers(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, real: Any
    ) -> tuple[Any, Any, Any, Any]:
        """Both blocks as the rules take them."""
        if actual.size > _FEW:
            copies.keep_temporaries_mapped()
        if actual.dtype == real == expected.dtype and limits.gain == 1 and not limits.bias:
            return actual, 0.0, expected, 0.0
        a, e = self.traits.actual.decode(actual), self.traits.expected.decode(expected)
        if not self.compilable:
            a, e, real = _widened(a, e, self.traits.actual, self.traits.expected)
        if self.real and real is not object:
            a, a2, e, e2 = a.astype(real, copy=False), 0.0, e.astype(real, copy=False), 0.0
        elif self.kind == rules.WIDE and (floats := _unsplit(a, e)):
            (a, e), a2, e2 = floats, 0.0, 0.0
        else:
            (a, a2), (e, e2) = _parts(a, self.kind, real), _parts(e, self.kind, real)
        if limits.gain != 1 or limits.bias:
            return a * limits.gain + limits.bias, a2 * limits.gain, e, e2
        return a, a2, e, e2


numpy_loop = cache(NumpyLoop)


def _unsplit(actual: np.ndarray, expected: np.ndarray) -> tuple[Any, Any] | None:
    """Wide integers as single floats, if those hold all the values and their gaps exactly."""
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    return (a, e) if largest(abs(a)) + largest(abs(e)) < 2.0**53 else None


def _parts(values: np.ndarray, kind: int, real: Any) -> tuple[Any, Any]:
    if kind == rules.WIDE:
        wide = values if values.itemsize == 8 else values.astype(np.int64)
        return (wide >> 32) * 2.0**32, (wide & 0xFFFFFFFF).astype(np.float64)
    if real is not object:
        return values.real.astype(real), values.imag.astype(real)
    listed = values.tolist()
    first = np.array([_exactly(x.real) for x in listed], object)
    return first, np.array([_exactly(x.imag) for x in listed], object)


def _exactly(number: Any) -> Any:
    finite = not isinstance(number, int) and abs(number) < rules.INF
    return Fraction(*number.as_integer_ratio()) if finite else number


def _widened(a: np.ndarray, e: np.ndarray, *types: DType) -> tuple[np.ndarray, np.ndarray, Any]:
    """Values of a rare pair of types, and the cheapest type that holds them all exactly."""
    if any(side.kind == "other" and side.name != "object" for side in types):
        # Strings and dates are equal or not. A missing date behaves as NaN does.
        unequal = a != e
        return np.where(a != a, np.nan, unequal & (e == e)), np.where(e != e, np.nan, 0), np.float64
    for side in (a, e):
        if side.dtype == object or (
            side.dtype.kind in "iu" and largest(abs(side + 0.0)) >= 2.0**53
        ):
            return a, e, object
    return a, e, np.result_type(a.real.dtype, e.real.dtype, np.float64)


def _as_float(value: Any) -> float:
    """``value`` as a float. A longdouble beyond float64's range stays finite and nonzero."""
    return min(float(value), rules.MAX) or (5e-324 if value else 0.0)


def _rough_squares(sizes: np.ndarray) -> float:
    """The sum of squares in the sizes' own type. Only a short `dot` keeps BLAS's threads asleep."""
    return float(sizes.dot(sizes) if sizes.size < 8192 else np.einsum("i,i", sizes, sizes))
