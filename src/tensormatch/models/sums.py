"""A short cut to the norms of a layer's output.

A model has hundreds of small outputs, seldom enough to repay loading the compiled scan, which is
no quicker for them. Until that loads, `scan.weigh` takes longer: it works in float64, and judges
every value.
"""

import numpy as np

from tensormatch.engine.pair import Pair
from tensormatch.engine.statistics import ErrorLocation, Statistics

_LARGEST = 1 << 21
"""Up to this many values, the temporary arrays stay small."""
_LOW, _HIGH = 1e-12, 1e12
"""Between these, a square neither underflows nor overflows in float32."""


@np.errstate(all="ignore")
def plain_sums(pair: Pair, rows: np.ndarray | None) -> Statistics | None:
    """The sums and maxima over the true ``rows``, or ``None`` unless all are ordinary floats."""
    sides = pair.actual, pair.expected
    if not 0 < pair.expected.size <= _LARGEST or any(side.dtype.kind != "float" for side in sides):
        return None
    actual, expected = (side.values()[... if rows is None else rows] for side in sides)
    real = np.result_type(actual, expected, np.float32)
    error_squares, largest = _size(np.subtract(actual, expected, dtype=real), real)
    expected_squares, peak = _size(expected, real)
    if not (_LOW < peak < _HIGH and (_LOW < largest < _HIGH or largest == 0)):
        return None
    return Statistics(
        pair.shape,
        count=expected.size,
        error_squares=error_squares,
        actual_squares=_size(actual, real)[0] if largest else expected_squares,
        expected_squares=expected_squares,
        peak=peak,
        largest=ErrorLocation.unplaced(largest),
    )


def _size(values: np.ndarray, real: np.dtype) -> tuple[float, float]:
    """The sum of squares, and the largest magnitude, which is NaN if any value is."""
    sizes = np.abs(values, dtype=real).ravel("K")
    largest = float(sizes.max())
    return float(np.square(sizes, out=sizes).sum()), largest
