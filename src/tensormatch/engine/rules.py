"""What it means for two values to match. Every loop runs these very functions.

They use only operators and the primitives below, so `specialize` can rebuild them for NumPy's
arrays, Numba's scalars and Triton's blocks. Branches test only the traits, which are constants
of each rebuilt copy.

A number comes as two floats. A real number ignores the second, a complex number is its real and
imaginary parts, and a 64-bit integer is its upper and lower 32 bits, so that each part, and each
difference of parts, is exact.
"""

from typing import Any

Lanes = Any
"""Many values at once: an array, a vectorized scalar or a block."""

REAL, WIDE, COMPLEX = range(3)
NEITHER, ACTUAL, EXPECTED = range(3)

INF = float("inf")
MAX = 1.7976931348623157e308
EPSILON = 2.0**-51
BIG, SMALL = 2.0**500, 2.0**-500
GROW, SHRINK = 2.0**600, 2.0**-600

# `specialize` gives each copy its own traits (see `plan.Traits`) and its loop's primitives.
_SPECIALIZED: Any = None
KIND = OVERFLOWS = BITWISE = ULPS = ROUNDED = BINADE = SPARE_BITS = TINY = ROUNDER = _SPECIALIZED
where = sqrt = to_bits = from_bits = _SPECIALIZED


def modulus(x: Lanes, x2: Lanes) -> Lanes:
    if KIND == REAL:
        size = abs(x)
    elif KIND == WIDE:
        size = abs(x + x2)
    elif OVERFLOWS:  # Each library's hypot rounds in its own way, so scale by hand.
        span = abs(x) + abs(x2)
        scale = where(span > BIG, SHRINK, where(span < SMALL, GROW, 1.0))
        back = where(span > BIG, GROW, where(span < SMALL, SHRINK, 1.0))
        size = sqrt((x * scale) * (x * scale) + (x2 * scale) * (x2 * scale)) * back
    else:
        size = sqrt(x * x + x2 * x2)
    return size


def least_modulus(x: Lanes, x2: Lanes) -> Lanes:
    """A lower bound on the modulus. For a complex number it is the larger part, with no root."""
    if KIND == COMPLEX:
        real, imaginary = abs(x), abs(x2)
        size = where(imaginary > real, imaginary, real)
    else:
        size = modulus(x, x2)
    return size


def finite(size: Lanes) -> Lanes:
    return where(size < INF, size, 0.0)


def overshoot(gap: Lanes, gap2: Lanes, size: Lanes, rtol: Lanes) -> Lanes:
    """An upper bound on ``error - rtol * size``, where ``size`` is from `least_modulus`.

    Under tolerances with a safety margin it may run in float32, and still never hides a mismatch.
    NaN, infinity and overflow give NaN or infinity, which leaves the value to `judge`.
    """
    most = abs(gap) + abs(gap2) if KIND == COMPLEX else modulus(gap, gap2)
    return most - rtol * size


def equal(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes) -> Lanes:
    """Equality, for the matches that `overshoot` misses: infinities, and zero tolerances."""
    return a == e if KIND == REAL else (a == e) & (a2 == e2)


def clearly_close(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes, rtol: Lanes, atol: Lanes) -> Lanes:
    within = overshoot(a - e, a2 - e2, least_modulus(e, e2), rtol) <= atol
    return equal(a, a2, e, e2) | within


def both_nan(a: Lanes, e: Lanes) -> Lanes:
    return (a != a) & (e != e)


def settle_part(a: Lanes, e: Lanes, equal_nan: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    plain = (abs(a) < INF) & (abs(e) < INF)
    nan = both_nan(a, e)
    return where(plain, a, 0.0), where(plain, e, 0.0), plain | (a == e) | (nan & equal_nan), nan


def settle(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes, equal_nan: Lanes) -> tuple[Lanes, ...]:
    """Deal with NaN and infinity, part by part. The rules below take what this leaves.

    Returns the numbers with zeros where either side is not finite, whether the two sides agree
    there, and whether they are both NaN.
    """
    a, e, agree, nan = settle_part(a, e, equal_nan)
    if KIND == COMPLEX:
        a2, e2, agree2, nan2 = settle_part(a2, e2, equal_nan)
        agree = agree & agree2
        nan = nan | nan2
    return a, a2, e, e2, agree, nan


def moduli(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The error, and the moduli of actual and expected. They may overflow."""
    return modulus(a - e, a2 - e2), modulus(a, a2), modulus(e, e2)


def magnitudes(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """`moduli`, with the largest finite number where they overflow."""
    error, size_a, size_e = moduli(a, a2, e, e2)
    return saturated(error), saturated(size_a), saturated(size_e)


def saturated(size: Lanes) -> Lanes:
    return where(size == INF, MAX, size) if OVERFLOWS else size


def relative(error: Lanes, size: Lanes) -> Lanes:
    """The relative error, or zero where the expected value is zero."""
    return saturated(error / where(size > 0, size, INF))


def relative_excess(error: Lanes, size: Lanes, record: Lanes) -> Lanes:
    """Above zero where the relative error beats ``record``. It spares a division."""
    return where(size > 0, error - (record + record * EPSILON) * size, 0.0)


def in_units(size: Lanes, unit: Lanes) -> Lanes:
    """``size`` scaled so that its square cannot overflow. Only float64 needs that."""
    return size * unit if OVERFLOWS else size


def counted_sizes(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes, cutoffs: Any) -> tuple[Lanes, ...]:
    """`magnitudes`, with zeros for the values that `Cutoffs` leaves out."""
    ceiling, rounding, outlier = cutoffs
    error, size_a, size_e = magnitudes(a, a2, e, e2)
    kept = ((size_e < ceiling) | (error > rounding * size_e)) & (error <= outlier)
    return where(kept, error, 0.0), where(kept, size_a, 0.0), where(kept, size_e, 0.0)


def moments(error: Lanes, size_a: Lanes, size_e: Lanes, weight: Lanes, unit: Lanes) -> Any:
    """What a value adds to the sums of its slices, each as two factors that a loop may fuse.

    Those are its squared error, the square and the fourth power of its size, its size times how
    much that has grown, and one to the count. Zeros on both sides, as under a mask, add nothing.
    """
    gap, size = in_units(error, unit), in_units(size_e, unit)
    weighted = weight * size
    square, growth = weighted * size, in_units(size_a, unit) - size
    one = where(error + size_e > 0, 1.0, 0.0)
    return (weight * gap, gap), (weighted, size), (square, square), (weighted, growth), (one, one)


def judge(
    a: Lanes, a2: Lanes, e: Lanes, e2: Lanes, same: Lanes, rtol: Lanes, atol: Lanes, max_ulp: Lanes
) -> tuple[Lanes, Lanes]:
    """The verdict, ``|a - e| <= atol + rtol * |e|`` in float64, and the error's excess over it.

    ``same`` tells whether the stored bits are equal, and is all that a bitwise test asks.
    """
    error = modulus(a - e, a2 - e2)
    size = modulus(e, e2)
    limit = atol + rtol * size
    if BITWISE:
        close = same
    elif KIND == WIDE:  # Past 2**53 the error is rounded, so what was lost breaks a tie.
        gap = (a - e) + (a2 - e2)
        lost = (a2 - e2) - (gap - (a - e))
        close = (error < limit) | ((error == limit) & (lost * gap <= 0))
    elif OVERFLOWS:  # A quarter of everything is exact, and cannot overflow.
        quarter = modulus(a * 0.25 - e * 0.25, a2 * 0.25 - e2 * 0.25)
        fits = quarter <= atol * 0.25 + rtol * modulus(e * 0.25, e2 * 0.25)
        close = where((error < INF) & (size < INF), error <= limit, fits)
    else:
        close = error <= limit
    if ULPS:
        close = close & within_ulps(a, e, max_ulp)
        if KIND == COMPLEX:
            close = close & within_ulps(a2, e2, max_ulp)
    return close, saturated(error) - finite(limit) if OVERFLOWS else error - limit


def rounded(x: Lanes) -> Lanes:
    """``x`` rounded to the coarser side's type, by adding a number whose last bit is one step."""
    binade = from_bits(to_bits(x) & 0x7FF0000000000000)
    shifter = where(binade > TINY, where(binade < BIG, binade, BIG), TINY) * ROUNDER
    return (x + shifter) - shifter


def uncast(a: Lanes, a2: Lanes, e: Lanes, e2: Lanes) -> Lanes:
    """Whether the coarser side is anything but the other, correctly rounded."""
    if ROUNDED == ACTUAL:
        error = least_modulus(a - rounded(e), a2 - rounded(e2) if KIND == COMPLEX else a2)
    else:
        error = least_modulus(rounded(a) - e, rounded(a2) - e2 if KIND == COMPLEX else a2)
    return error > 0


def steps_from_zero(x: Lanes) -> Lanes:
    """How many values of the coarser side's type lie above zero, up to ``|x|``."""
    size = abs(x) if SPARE_BITS == 0 else abs(rounded(x))
    subnormal = size < TINY
    # Subnormals have the step of the lowest binade: count them there, and take that binade off.
    lifted = where(subnormal, size + TINY, size)
    steps = (to_bits(lifted) - to_bits(lifted * 0 + TINY)) >> SPARE_BITS
    return where(subnormal, steps, steps + BINADE)


def within_ulps(a: Lanes, e: Lanes, max_ulp: Lanes) -> Lanes:
    x = steps_from_zero(a)
    y = steps_from_zero(e)
    return where((a < 0) == (e < 0), abs(x - y) <= max_ulp, x <= max_ulp - y)
