"""The loop that Numba compiles for a baseline: `slice_sums`, which sums a block tile by tile.

A tile's sums gather on the stack, where no store can overlap a load, so the loop vectorizes. They
are in float32 if that holds the values. A tile with NaN, or with values whose powers would leave
that range, is summed again with care.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from tensormatch.engine import rules
from tensormatch.engine.cpu.jit.kernels import CAREFUL, HASTY, read
from tensormatch.engine.plan import Limits
from tensormatch.engine.slices.sums import CHANNELS

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.rules import (
        INF,
        counted_sizes,
        moduli,
        moments,
        settle,
        where,
    )

    lane_type = loaded = add = multiply_add = larger = on_stack = prefetch = rules.where
    ROUGH = ACTUAL_BYTES = EXPECTED_BYTES = rules.KIND

HEIGHT, WIDTH = 32, 512
"""A tile's largest size. The sums of its columns stay in the first level of the cache."""
BAND = 1 << 19
"""The bytes in a band of tiles, which waits in the second level once it has been prefetched."""
PITCH = WIDTH + 48
"""Between two channels. At a power of two, their loads would wait for each other's stores."""
ROW_SUMS = (CHANNELS + 1) * PITCH
SCRATCH = ROW_SUMS + CHANNELS * HEIGHT
"""A tile's scratch holds the sums and then the weights of its columns, and its rows' sums."""
LEAST_SIZE, LEAST_WEIGHT = 2.0**-24, 2.0**-40
"""With a peak and weights from these up, what underflows in float32 is below any floor."""


def add_term(total: Any, scratch: Any, at: int, factors: Any) -> Any:
    """Add a product to a column's sum in ``scratch``, and to a row's ``total``."""
    x, y = type(total)(factors[0]), type(total)(factors[1])
    scratch[at] = multiply_add(x, y, scratch[at])
    return multiply_add(x, y, total)


def sum_row(
    blocks: Any, first: int, width: int, weight: Any, limits: Limits, scratch: Any, careful: bool
) -> Any:
    """Add a row of a tile to its columns' sums. Returns its own sums, and its `Extremes`."""
    actual, expected, cutoffs = blocks
    real, unit = type(weight), limits.unit if careful else 1.0
    errors = squares = fourths = growths = counts = peak = largest = astray = nans = real(0)
    for j in range(width):
        a, a2, e, e2 = read(actual, expected, first + j, limits, real)
        error, size_a, size_e = moduli(a, a2, e, e2)
        if careful:
            a, a2, e, e2, agree, nan = settle(a, a2, e, e2, limits.equal_nan)
            error, size_a, size_e = counted_sizes(a, a2, e, e2, cutoffs)
            astray = add(astray, where(agree, real(0), real(1)))
            nans = add(nans, where(nan, real(1), real(0)))
        weights = weight * scratch[CHANNELS * PITCH + j]
        terms = moments(error, size_a, size_e, weights, unit)
        errors = add_term(errors, scratch, j, terms[0])
        squares = add_term(squares, scratch, PITCH + j, terms[1])
        fourths = add_term(fourths, scratch, 2 * PITCH + j, terms[2])
        growths = add_term(growths, scratch, 3 * PITCH + j, terms[3])
        counts = add_term(counts, scratch, 4 * PITCH + j, terms[4])
        peak, largest = larger(peak, size_e), larger(largest, error)
    return (errors, squares, fourths, growths, counts), (peak, largest, astray, nans)


def sum_tile(
    blocks: Any, tile: Any, columns: int, limits: Limits, lines: Any, scratch: Any, careful: bool
) -> Any:
    """Sum a tile into ``scratch``. Returns its `Extremes`, and whether its sums are finite."""
    top, height, left, width = tile
    row_weights, column_weights, _, _ = lines
    real = type(scratch[0])
    for j in range(width):
        scratch[CHANNELS * PITCH + j] = column_weights[left + j]
    for channel in range(CHANNELS):
        for j in range(width):
            scratch[channel * PITCH + j] = 0
    peak = largest = astray = nans = total = 0.0
    for i in range(height):
        first = (top + i) * columns + left
        # Memory is quickest in order, so the next band of tiles is asked for as one run.
        ahead = (top + height) * columns + left * height + i * width
        prefetch(blocks[0], ahead * ACTUAL_BYTES, width * ACTUAL_BYTES)
        prefetch(blocks[1], ahead * EXPECTED_BYTES, width * EXPECTED_BYTES)
        weight = real(row_weights[top + i])
        sums, extremes = sum_row(blocks, first, width, weight, limits, scratch, careful)
        for channel in range(CHANNELS):
            scratch[ROW_SUMS + channel * HEIGHT + i] = sums[channel]
            total += abs(sums[channel])
        peak, largest = max(peak, extremes[0]), max(largest, extremes[1])
        astray, nans = astray + extremes[2], nans + extremes[3]
    return (peak, largest, astray, nans), total < (2.0**120 if ROUGH else INF)


def add_tile(tile: Any, rows: int, columns: int, lines: Any, scratch: Any) -> None:
    top, height, left, width = tile
    _, _, row_sums, column_sums = lines
    for channel in range(CHANNELS):
        for i in range(height):
            row_sums[channel * rows + top + i] += scratch[ROW_SUMS + channel * HEIGHT + i]
        for j in range(width):
            column_sums[channel * columns + left + j] += scratch[channel * PITCH + j]


def least(weights: Any, count: int) -> float:
    lowest = -1.0
    for i in range(count):
        lowest = larger(lowest, -weights[i])
    return -lowest


def slice_sums(
    actual: Any, expected: Any, rows: int, columns: int, given: Any, job: Any, out: Any
) -> None:
    """Fill in the `Lines` that ``job`` holds beside its `Cutoffs`, and write the `Extremes`."""
    limits = loaded(given)
    cutoffs, lines = loaded(job)
    blocks = actual, expected, cutoffs
    narrow, wide = on_stack(lane_type, SCRATCH), on_stack(np.float64, SCRATCH)
    may_hurry = cutoffs[0] == INF and cutoffs[2] == INF and limits.unit == 1
    if ROUGH:
        may_hurry &= least(lines[0], rows) * least(lines[1], columns) > LEAST_WEIGHT
    peak = largest = astray = nans = 0.0
    height = min(max(BAND // (columns * (ACTUAL_BYTES + EXPECTED_BYTES)), HEIGHT // 4), HEIGHT)
    width = WIDTH if ROUGH else WIDTH // 2
    for top in range(0, rows, height):
        for left in range(0, columns, width):
            tile = top, min(height, rows - top), left, min(width, columns - left)
            done = may_hurry
            if may_hurry:
                found, done = sum_tile(blocks, tile, columns, limits, lines, narrow, HASTY)
                size = found[0] or found[1]
                done &= size == 0 or size > LEAST_SIZE or not ROUGH
            if done:
                add_tile(tile, rows, columns, lines, narrow)
            else:
                found, _ = sum_tile(blocks, tile, columns, limits, lines, wide, CAREFUL)
                add_tile(tile, rows, columns, lines, wide)
            peak, largest = max(peak, found[0]), max(largest, found[1])
            astray, nans = astray + found[2], nans + found[3]
    out[0], out[1], out[2], out[3] = peak, largest, astray, nans


FUNCTIONS: list[Any] = [add_term, sum_row, sum_tile, add_tile, least, slice_sums]
