"""Two classic faults of a vectorized kernel, caught by `tm.Allocator`.

The kernel doubles a matrix eight columns at a time, through raw pointers. When the width is not a
multiple of eight, rounding the number of steps up gives the right values and corrupts whatever
follows the output. Rounding it down leaves a tail as it was, which in a reused buffer is often the
right answer from the run before.
"""

import numba
import numpy as np
from numba import types

import tensormatch as tm

LANES = 8
floats = types.CPointer(types.float32)


@numba.cfunc(types.void(floats, floats, types.intp, types.intp, types.intp))
def double(out, x, rows, width, columns):
    for row in range(rows):
        for at in range(row * width, row * width + columns):
            out[at] = 2 * x[at]


def test_double(columns_for):
    values = np.random.default_rng(0).random((4, 37), np.float32)
    rows, width = values.shape
    with tm.Allocator() as allocator:
        x = allocator.like(values)
        out = allocator.empty(values.shape, "float32", names="row col")
        pointers = [t.array.ctypes.data_as(double.ctypes.argtypes[0]) for t in (out, x)]
        double.ctypes(*pointers, rows, width, columns_for(width))
    tm.assert_equal(out, 2 * values)


if __name__ == "__main__":
    for title, columns_for in {
        "Steps rounded up": lambda width: -(-width // LANES) * LANES,
        "Steps rounded down": lambda width: width // LANES * LANES,
        "With a scalar tail": lambda width: width,
    }.items():
        try:
            test_double(columns_for)
            print(f"{title}: ok\n")
        except AssertionError as error:
            print(f"{title}: {error}\n")
