"""The verdict worked out one value at a time with `fractions`, sharing no code with the engine."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def exact_values(array):
    """Python numbers, decoded by NumPy and ml_dtypes."""
    if array.dtype.kind in "biuc":
        return array.ravel().tolist()
    with np.errstate(invalid="ignore"):
        return array.astype(int if "int" in array.dtype.name else float).ravel().tolist()


def as_float64(number):
    """Rounded to 53 bits, but with no upper limit."""
    scale = 2**64 if abs(number) > 2**1000 else 1
    return Fraction(float(number / scale)) * scale


def judge(actual, expected, rtol, atol, equal_nan):
    """Whether one value matches, and its error; ``None`` where NaN or infinity disagree."""
    gaps, sizes = [], []
    for a, e in ((actual.real, expected.real), (actual.imag, expected.imag)):
        if math.isfinite(a) and math.isfinite(e):
            gaps.append(abs(Fraction(a) - Fraction(e)))
            sizes.append(abs(Fraction(e)))
        elif not (a == e or (equal_nan and math.isnan(a) and math.isnan(e))):
            return False, None
    if isinstance(actual, complex) or isinstance(expected, complex):
        gap, size = modulus(gaps), modulus(sizes)
    else:
        gap, size = (gaps[0], sizes[0]) if len(gaps) == 2 else (0, 0)
    if not (isinstance(actual, int) and isinstance(expected, int)):
        gap = as_float64(gap)
    limit = as_float64(Fraction(atol) + as_float64(Fraction(rtol) * as_float64(size)))
    return gap <= limit, gap


def modulus(parts):
    return Fraction(math.isqrt(int(sum(part**2 for part in parts) * 4**1200)), 2**1200)


def tally(actual, expected, rtol, atol, equal_nan=True):
    """Flags at the mismatches, how many are of NaN or infinity, and each finite error."""
    pairs = zip(exact_values(actual), exact_values(expected), strict=True)
    verdicts = [judge(a, e, rtol, atol, equal_nan) for a, e in pairs]
    flags = np.array([not ok for ok, _ in verdicts]).reshape(actual.shape)
    return flags, sum(gap is None for _, gap in verdicts), [gap or 0 for _, gap in verdicts]


def awkward(rng, name, shape):
    """Values from random bits, small numbers and the type's extremes."""
    dtype, count = numpy_type(name), math.prod(shape)
    if name == "bool":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        return awkward(rng, np.finfo(dtype).dtype.name, (*shape, 2)).view(dtype)[..., 0]
    info = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(dtype)
    bits = rng.integers(0, 2 ** min(info.bits, 8), count * dtype.itemsize, np.uint8).view(dtype)
    special = [info.min, info.max, 0, 1]
    if "int" not in name:
        special += [np.nan, np.inf, -np.inf, -0.0, info.smallest_subnormal, info.tiny]
    with np.errstate(all="ignore"):
        special = np.concatenate([np.array([value]).astype(dtype) for value in special])
        ordinary = (rng.random(count) * 7).astype(dtype)
    choices = np.stack([bits, special[rng.integers(len(special), size=count)], ordinary])
    return choices[rng.integers(3, size=count), np.arange(count)].reshape(shape)


def nudged(rng, values, name):
    """Mostly ``values`` as another type, a few steps off, with some unrelated ones."""
    dtype = numpy_type(name)
    with np.errstate(all="ignore"):
        plain = values if values.dtype.kind in "biuc" else values.astype(float)
        near = np.array((plain if dtype.kind == "c" else plain.real).astype(dtype), order="C")
    if name != "bool":
        low_bytes = near.reshape(-1).view(np.uint8)[:: dtype.itemsize]
        low_bytes ^= rng.choice(np.array([0, 0, 1, 3], np.uint8), len(low_bytes))
    return np.where(rng.random(values.shape) < 0.15, awkward(rng, name, values.shape), near)
