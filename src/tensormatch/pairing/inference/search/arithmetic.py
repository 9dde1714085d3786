"""Guesses the constant by which a converter scaled or shifted a tensor."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType
from tensormatch.core.view import View
from tensormatch.engine.fingerprints import common_type, value_fingerprints
from tensormatch.pairing.maps.lines import SHORTEST
from tensormatch.pairing.maps.rules import Source
from tensormatch.pairing.maps.steps import compute

_LONGEST = 1 << 11


@np.errstate(all="ignore")
def guess_arithmetic(actual: View, view: View, source: Source) -> Source | None:
    """``source`` with arithmetic that turns the start of one of its lines exactly into actual's."""
    if actual.dtype.kind != "float" or view.dtype.kind != "float":
        return None
    for held, given in itertools.product(_first_lines(actual), _first_lines(view)):
        length = min(len(held), len(given))
        held, given = held[:length], given[:length]
        values = [
            dtype.decode(line).astype(float)
            for dtype, line in ((actual.dtype, held), (view.dtype, given))
        ]
        for guess in _guesses(source, values[0], values[1], view):
            for variant in _roundings(guess, actual.dtype, view.dtype):
                if _gives(variant, given, view.dtype, held, actual.dtype):
                    return variant if guess != source else None
    return None


def _first_lines(view: View) -> Iterator[np.ndarray]:
    """The first two lines along each axis: the very first may be the zeros of a padding token."""
    for axis, size in enumerate(view.shape):
        for at in range(1 + (view.size > size)) if size >= SHORTEST else ():
            box = [slice(min(at, other - 1), min(at + 1, other)) for other in view.shape]
            box[axis] = slice(0, min(size, _LONGEST))
            yield view.read(tuple(box)).ravel()


def _guesses(source: Source, held: np.ndarray, given: np.ndarray, view: View) -> Iterator[Source]:
    """Arithmetic that comes near to turning ``given`` into ``held``, the simplest first."""
    yield source
    if not given.std() or not np.isfinite([held, given]).all():
        return
    yield from (source._replace(add=one) for one in (1, -1))  # Rounding may leave little else.
    if not held.std() or abs(np.corrcoef(held, given)[0, 1]) < 0.7:
        return
    shift = float(np.mean(held - given))
    yield from (source._replace(add=_rounded(shift, digits)) for digits in range(1, 5))
    factor = float(held @ given / (given @ given))
    if not 1e-12 < abs(factor) < 1e12:
        return
    for simple in _simple_numbers(factor, view.shape):
        yield source._replace(multiply=simple)
    for simple in _simple_numbers(1 / factor, view.shape):
        yield source._replace(divide=simple)
        yield source._replace(multiply=1 / simple)
    stored = float(view.dtype.decode(view.dtype.encode(np.array([factor])))[0])
    for near in (stored, *(_rounded(factor, digits) for digits in range(4, 10))):
        yield source._replace(multiply=near or 1)
    slope, offset = np.polyfit(given, held, 1)
    for digits in (1, 2, 3):
        yield source._replace(multiply=_rounded(slope, digits), add=_rounded(offset, digits))


def _simple_numbers(near: float, shape: Shape) -> Iterator[float]:
    """Numbers close to ``near`` that a converter might use: short decimals, and square roots."""
    decimals = [_rounded(near, digits) for digits in (1, 2, 3)]
    roots = [math.sqrt(square) for square in (*shape, round(near * near))]
    return (number for number in (*decimals, *roots) if abs(number / near - 1) < 0.01)


def _rounded(number: float, digits: int) -> float:
    rounded = float(f"{number:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


def _roundings(guess: Source, actual: DType, stored: DType) -> Iterator[Source]:
    for dtype in (None,) if actual is stored else (None, actual.name):
        yield guess._replace(dtype=dtype)
        yield guess._replace(dtype=dtype, compute="float64")


def _gives(
    source: Source, given: np.ndarray, stored: DType, held: np.ndarray, actual: DType
) -> bool:
    result = actual if source.dtype else stored
    dtype = common_type(actual, result)
    computed = value_fingerprints(compute(source, stored, given), result, dtype)
    return np.array_equal(computed, value_fingerprints(held, actual, dtype))
