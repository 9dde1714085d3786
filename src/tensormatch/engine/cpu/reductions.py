"""Reductions of NumPy's arrays, without the Python wrappers that are most of a small one's time."""

import numpy as np


def all_true(flags: np.ndarray) -> bool:
    return np.count_nonzero(flags) == flags.size


def largest(values: np.ndarray) -> float:
    """Of a flat array: NaN if it has any, and 0 if it is empty."""
    return float(values[values.argmax()]) if len(values) else 0.0


def sum_of_squares(values: np.ndarray, unit: float = 1.0) -> float:
    scaled = np.asarray(values if unit == 1 else values * unit, np.float64)
    # `dot` is the quicker call, but on a long array it would wake the threads of BLAS.
    return float(scaled.dot(scaled) if scaled.size < 8192 else np.einsum("i,i", scaled, scaled))


def same_bits(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if actual.dtype.kind in "SUTO":
        return actual == expected
    if actual.dtype.char == "g":  # An x86 longdouble has six bytes of padding.
        equal = (actual == expected) | ((actual != actual) & (expected != expected))
        return equal & (np.signbit(actual) == np.signbit(expected))
    if actual.dtype.char in "DG":
        return same_bits(actual.real, expected.real) & same_bits(actual.imag, expected.imag)
    words = f"u{actual.itemsize}" if actual.itemsize in (1, 2, 4, 8) else f"V{actual.itemsize}"
    return actual.view(words) == expected.view(words)


def same_bytes(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.dtype.char in "SUTOgG":
        return all_true(same_bits(actual, expected))
    if actual.nbytes <= 1 << 16:  # Two copies in the cache cost less than one array operation.
        return actual.tobytes() == expected.tobytes()
    if actual.nbytes % 8:
        return all_true(same_bits(actual, expected))
    return all_true(actual.view(np.uint64) == expected.view(np.uint64))
