"""The errors that a claim leaves in the sample, and whether it explains the values.

No test here looks at the tolerance. A loose one admits many wrong guesses, so each error is judged
against the size of its own value, and against the error that the claim says it explains.
"""

import math
from functools import cached_property

import numpy as np

from tensormatch.engine.cpu.reductions import all_true, largest, sum_of_squares
from tensormatch.explain.claims import Claim
from tensormatch.explain.sample import Neighbors, Rounding, abs_error, finite, median, spread_of
from tensormatch.explain.slopes import Slope

_SHRINKS = 4
"""A cause leaves relative errors at least this many times smaller than those that it explains."""
_NEGLIGIBLE, _NEGLIGIBLE_IF_FITTED = 1 / 16, 1 / 128
"""Below this share of the explained errors, what is left may have a pattern: it is only noise."""
_CLIPPED = 1.5
"""In the search for a pattern, errors count up to this many roundings, so that no few decide."""
_CORRELATED = 0.15
"""The least correlation between neighbors' errors that is a pattern."""
_SHARED, _SHARED_IF_ALIKE = 0.1, 0.3
"""Their least mean product, in roundings. Values that are alike are also rounded alike."""
_TO_SEE_A_PATTERN = 64
"""Among fewer values than this, the lack of a pattern proves nothing."""
_AMPLE = 64
"""This many times the needed evidence is enough, however often the values repeat."""
_CANCELLATION = 32 * 2.0**-24
"""A float32 sum that cancels is off by up to this share of the tensor's mean magnitude."""


class Residuals:
    """The errors at the sample's points, `before` and `after` a claim's fault is accounted for."""

    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.sample = sample = claim.evidence.sample
        self.actual = sample.actual if claim.actual is None else claim.actual
        self.expected = sample.expected if claim.expected is None else claim.expected
        self.magnitude = sample.magnitude if claim.expected is None else finite(abs(self.expected))
        self.before, self.after = sample.error, abs_error(self.actual, self.expected)
        self.bad = sample.bad
        if claim.covers is not None:
            self.before = np.where(claim.covers, self.before, 0)
            self.after = np.where(claim.covers, self.after, 0)
            self.bad = self.bad & claim.covers
        self.exact = not np.count_nonzero(self.after)

        # Norms are in units of the largest error, so that no square overflows.
        self._unit = largest(finite(self.before)) or largest(sample.magnitude) or 1.0

    @cached_property
    def shrinkage(self) -> float:
        """How many times smaller the L2 error gets. NaN counts as a large error."""
        unit: np.ndarray | float = self._unit
        if self.claim.evidence.criterion.allowance is not None:
            # Each slice has its own level of noise, and that of a large one must not hide the rest.
            unit = np.maximum(self.sample.limit, 5e-324)
            unit = unit * (largest(finite(self.before / unit)) or 1.0)
        before, after = (_norm(np.minimum(x / unit, 4)) for x in (self.before, self.after))
        return before / after if after else math.inf if before else 0.0

    @cached_property
    def rel_l2(self) -> float:
        """The relative L2 error that is left."""
        expected = _norm(self.sample.magnitude / self._unit)
        return _norm(finite(self.after) / self._unit) / (expected or 1.0)

    def bits(self) -> float:
        """How many bits of the errors the claim accounts for, less those that it was fitted to."""
        grids = [dtype.grid for dtype in self.sample.types if dtype.grid]
        floor = self.sample.magnitude * max(grids).rounding + max(grids).step if grids else 0.25
        ratio = np.maximum(self.before, floor) / np.maximum(self.after, floor)
        known = ratio == ratio
        bits = np.minimum(np.maximum(np.log2(ratio[known]), -4), 24)
        if not self.claim.fitted and bits.sum() < _AMPLE * self.claim.needed:
            bits = np.minimum(bits, _surprise(self.expected)[known])
        kept = max(len(bits) - self.claim.fitted, 0)
        if 0 < kept < len(bits):
            bits.partition(kept)
        return float(bits[:kept].sum())

    def explain_mismatches(self) -> bool:
        """Whether the mismatches' errors become much smaller, each relative to its own value."""
        return self.exact or _SHRINKS * self._left(self.bad) <= self._explained

    def explain_the_rest(self) -> bool:
        """Whether the values that matched are left with much smaller relative errors too.

        They are not if a fault changed every value, and the tolerance hid that for small ones.
        """
        if self.exact:
            return True
        rest = ~self.bad & ((self.magnitude > 0) | (self.after > 0))
        if _SHRINKS * self._left(rest) > self._explained:
            return False
        off = rest & (self.after > 2 * self._rounding)
        return self._left(off) <= _NEGLIGIBLE * self._explained or not self._have_a_pattern(off)

    def beat_a_constant(self) -> bool:
        """Whether the claim predicts how the values vary, and not just their common level."""
        known = np.isfinite(self.expected)
        if self.claim.covers is not None:
            known &= self.claim.covers
        values = self.expected[known] / self._unit
        spread = abs(values - median(values.real)).sum()
        left = np.maximum(finite(self.after) - self._lost, 0)[known] / self._unit
        return bool(2 * left.sum() < spread)

    def map_one_size(self) -> bool:
        """Whether the nonzero values all have one size, as in a mask, and all were changed.

        Any function that takes that size to the right one then fits.
        """
        return self._have_one_size and all_true(self.before[self.sample.magnitude > 0] > 0)

    @cached_property
    def _have_one_size(self) -> bool:
        sizes = self.sample.magnitude
        return not spread_of(sizes[sizes > 0], 2 * self.claim.evidence.rounding)

    @cached_property
    def slope(self) -> Slope:
        """How the errors that the claim's line leaves rise or fall with the value."""
        line, own = self.claim.line, self.claim.evidence.one_rounding
        assert line is not None
        values, errors = self.expected, self.actual - self.expected
        among = np.isfinite(errors)
        if line.slices is not None:
            among &= line.slices >= 0
        if not line.offset and not self._have_one_size:
            # Many a curve keeps zeros and signs as a factor does, so only the sizes tell.
            among &= self.magnitude > 0
            values, errors = self.magnitude, errors * np.conj(values / self.magnitude)
        blur = own.relative * self.magnitude + own.absolute + self._lost + self._quantization
        values, errors, blur = (x[among].real / self._unit for x in (values, errors, blur))
        return Slope.of(values, errors, blur, None if line.slices is None else line.slices[among])

    def are_noise(self) -> bool:
        """Whether the errors that are left are negligible, or independent of value and place.

        They are not when a guess only approximates the fault: a factor for a curve, or a factor
        for each column where each block has its own.
        """
        if self.exact:
            return True
        sample, claim = self.sample, self.claim
        # Only the values that the claim changes count. Others may have faults of their own.
        changed = (self.actual != sample.actual) | (self.expected != sample.expected)
        changed &= self.before > self._rounding
        one_size = self.map_one_size()
        is_rigid = claim.needed and not (claim.fitted or one_size)
        share = _NEGLIGIBLE if is_rigid else _NEGLIGIBLE_IF_FITTED
        if claim.line:  # The level of values that lie close together says little about a fault.
            share *= self.slope.width**2
        negligible = share * self._relative(self.before, changed)
        # Fitted numbers can hide a second fault within the rounding of a coarse type.
        beyond_rounding = self._left(changed)
        if (self._relative(self.after, changed) if claim.fitted else beyond_rounding) <= negligible:
            return True
        if one_size or np.count_nonzero(changed) < _TO_SEE_A_PATTERN:
            return bool(is_rigid or beyond_rounding <= negligible)
        if beyond_rounding > negligible and self._follow_the_value(changed):
            return False
        return not self._have_a_pattern(changed)

    def _follow_the_value(self, among: np.ndarray) -> bool:
        """Whether equal values are left with like errors, beyond what their rounding explains."""
        if not self.sample.types[0].grid:
            return False  # Integers were rounded by up to a half.
        expected = finite(self.sample.expected[among]).real
        errors = finite(self.actual - self.expected).real
        errors = (errors - errors.clip(-2 * self._rounding, 2 * self._rounding))[among] / self._unit
        order = expected.argsort()
        equal = expected[order[:-1]] == expected[order[1:]]
        first, second = errors[order[:-1][equal]], errors[order[1:][equal]]
        return _correlated(first, second, sum_of_squares(errors) / 2)

    def _have_a_pattern(self, among: np.ndarray) -> bool:
        """Whether neighbors, in value or in place, are left with like errors."""
        expected = finite(self.sample.expected).real
        errors = finite(self.actual - self.expected).real / np.maximum(self._rounding, 5e-324)
        errors = errors.clip(-_CLIPPED, _CLIPPED)
        outward = errors * np.sign(expected)
        places = among.nonzero()[0]
        by_value = places[np.unique(expected[places], return_index=True)[1]]
        by_offset = places[self.sample.offsets[places].argsort()]  # For mostly zero tensors.
        in_turn = [Neighbors(order[:-1], order[1:]) for order in (by_value, by_offset)]
        for first, second in [*in_turn, *self.sample.neighbors()]:
            telling = among[first] & among[second] & (expected[first] != expected[second])
            first, second = first[telling], second[telling]
            unlike = 4 * abs(expected[first] - expected[second]) > abs(expected[first])
            shared = np.where(unlike, _SHARED, _SHARED_IF_ALIKE).sum()
            # An offset moves neighbors in the same direction, and a factor moves both outward.
            for signed in (errors, outward):
                if _correlated(signed[first], signed[second], shared):
                    return True
        return False

    @cached_property
    def _rounding(self) -> np.ndarray:
        """The error that one rounding, or a correct quantization, leaves at each point."""
        sample, added = self.sample, self.claim.rounding or Rounding()
        own = self.claim.evidence.one_rounding
        mean = float((sample.magnitude / sample.size).sum())
        absolute = own.absolute + added.absolute + min(32 * own.relative, _CANCELLATION) * mean
        relative = max(own.relative, added.relative)
        return relative * self.magnitude + absolute + self._quantization

    @cached_property
    def _lost(self) -> np.ndarray:
        """The digits that were lost under a large offset, which do not count against it."""
        lost = finite(self.before) * self.claim.evidence.rounding
        return np.minimum(lost, (self.claim.rounding or Rounding()).absolute)

    @property
    def _quantization(self) -> np.ndarray | float:
        return self.extra_atol if self.claim.evidence.quantized else 0.0

    @cached_property
    def extra_atol(self) -> np.ndarray | float:
        """What each value may be off by beyond the criterion, as after a correct quantization."""
        bounds, claim = self.sample.extra_atol, self.claim
        if claim.extra_atol is not None:
            return claim.extra_atol
        if bounds is None:
            return 0.0
        changed = claim.evidence.actual if claim.expected is None else claim.evidence.expected
        if not changed.quantization:
            return bounds
        # The quantized side was moved or scaled, and took the error of its old place along.
        gain = largest(abs(finite(self.actual))) / (largest(abs(finite(self.sample.actual))) or 1)
        return bounds + 2 * largest(bounds) * max(gain, 1)

    @cached_property
    def _explained(self) -> float:
        """The mean relative error of the mismatches."""
        return self._relative(self.before, self.bad)

    def _left(self, among: np.ndarray) -> float:
        """The mean relative error that is left beyond the rounding of both sides."""
        return self._relative(np.maximum(self.after - 2 * self._rounding, 0), among)

    def _relative(self, errors: np.ndarray, among: np.ndarray) -> float:
        """The mean of some errors, each as a share of its value's size, and at most 1."""
        sizes = np.maximum(self.sample.magnitude[among], max(self.sample.typical, 5e-324))
        return float(np.minimum(errors[among] / sizes, 1).sum()) / max(len(sizes), 1)


def _surprise(values: np.ndarray) -> np.ndarray:
    """The bits of evidence in finding each value in its place: few, if many others equal it.

    One bit more stands for the values that matched before, and still do.
    """
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(1 + np.log2(len(values) / (counts - 1)))[which]


def _norm(values: np.ndarray) -> float:
    return math.sqrt(sum_of_squares(values))


def _correlated(first: np.ndarray, second: np.ndarray, least: float) -> bool:
    """Whether the products sum to over ``least``, to a fair correlation, and beyond chance."""
    products = first * second
    fair, by_chance = _CORRELATED * _norm(first) * _norm(second), 4 * _norm(products)
    return float(products.sum()) > max(least, fair, by_chance)
