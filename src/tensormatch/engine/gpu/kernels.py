"""The rules compiled by Triton: three kernels that walk tiles of any strided tensors.

A tensor is seen as rows by columns: the columns are its last axis, and the rows are all the
others. Each program takes a run of tiles and writes one row of results, so nothing has to be
zeroed first, no atomics are needed, and sums are added in a fixed order. The sums of slices are
the exception: tiles add to them atomically, in float64, whose last digits decide nothing.
"""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl

from tensormatch.engine.gpu import loads
from tensormatch.engine.plan import Traits
from tensormatch.engine.rules import MAX, OVERFLOWS, ROUNDED
from tensormatch.engine.specialize import specialize

if TYPE_CHECKING:  # `specialize` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.gpu.loads import exact, place, read
    from tensormatch.engine.rules import (
        BITWISE,
        clearly_close,
        counted_sizes,
        finite,
        in_units,
        judge,
        least_modulus,
        magnitudes,
        modulus,
        moments,
        relative,
        relative_excess,
        settle,
        uncast,
    )

    SCREEN_TYPE = tl.float32

NOWHERE = 2**62
RESULTS = 28
"""What `measure_kernel` writes for each program: `Sums`, a count, and three errors' values."""


def screen_kernel(
    out: Any,
    tensors: Any,
    tiling: Any,
    run: Any,
    screen_rtol: tl.float64,
    screen_atol: tl.float64,
    gain: tl.float64,
    bias: tl.float64,
    rtol: tl.float64,
    atol: tl.float64,
    max_ulp: tl.int64,
    EQUAL_NAN: tl.constexpr,
    UNDO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Writes the three sums of `Screening` for this program's tiles. A peak of -1 is a mismatch."""
    first = tl.program_id(0).to(INDEX) * run
    stop = tl.minimum(first + run, tiling[3])
    undo = (exact(gain), exact(bias)) if UNDO else ()
    near = exact(screen_rtol).to(SCREEN_TYPE), exact(screen_atol).to(SCREEN_TYPE)
    clear = tl.full((ROWS, COLUMNS), 1, tl.int1)
    peaks = tl.zeros((ROWS, COLUMNS), SCREEN_TYPE)
    tile = first
    while tile < stop:
        row, column, live = place(tile, tiling, ROWS, COLUMNS)
        a, a2, e, e2, same, live = read(tensors, row, column, live, undo, SCREEN_TYPE)
        if BITWISE:
            clear &= same & (a == a) & (a2 == a2)
        else:
            clear &= clearly_close(a, a2, e, e2, near[0], near[1])
        peaks = tl.maximum(peaks, finite(least_modulus(e, e2)))
        tile += 1
    peak = tl.max(peaks).to(tl.float64)
    squares = tl.sum(peaks * peaks)  # Of one value in each lane, which costs the loop nothing.
    nans = tl.full((), 0, tl.int64)

    # Values near their limit, NaN and mismatches are left to the exact rule.
    tile = tl.where(some(~clear), first, stop)
    while (tile < stop) & (peak >= 0):
        row, column, live = place(tile, tiling, ROWS, COLUMNS)
        x, x2, y, y2, same, live = read(tensors, row, column, live, undo, tl.float64)
        x, x2, y, y2, agree, nan = settle(x, x2, y, y2, EQUAL_NAN)
        nans += tl.sum(nan.to(tl.int32))
        close, _excess = judge(x, x2, y, y2, same, exact(rtol), exact(atol), max_ulp)
        peak = tl.where(some(~(agree & close)), -1.0, peak)
        tile += 1
    write(out + tl.program_id(0) * 3, (peak, squares, nans))


def some(flags: Any) -> Any:
    return tl.max(flags.to(tl.int32)) > 0


def add_square(total: Any, value: Any) -> Any:
    """Adds up along each row's groups of four, which spares registers and crosses no threads."""
    squares = tl.reshape(value * value, (value.shape[0], value.shape[1] // 4, 4))
    return total + tl.sum(squares, 2)


def worse_of(best: Any, best_at: Any, rivals: Any, errors: Any, flat: Any) -> Any:
    """The larger error and its first place, where ``rivals`` is true."""
    errors = tl.where(rivals, errors, -1.0)
    top = tl.max(errors)
    if (top >= best) & (top >= 0):
        at = tl.min(tl.where(errors == top, flat, NOWHERE))
        best_at = tl.where(top > best, at, tl.minimum(at, best_at))
        best = top
    return best, best_at


def mark(bins: Any, axes: Any, shape: Any, row: Any, column: Any, bad: Any) -> None:
    """Mark the mismatches' indices. ``axes`` has each axis's start in ``bins``, origin and bits."""
    starts, origins, bits = axes
    last: tl.constexpr = len(shape) - 1
    flags = bad.to(tl.int32)
    column_bins = (column.to(tl.int64) + origins[last]) >> bits[last]
    tl.store(bins + starts[last] + column_bins, 1, tl.max(flags, 0, keep_dims=True) > 0)
    hit = tl.max(flags, 1, keep_dims=True) > 0
    for axis in tl.static_range(last - 1, -1, -1):
        index = (row % shape[axis]).to(tl.int64)
        tl.store(bins + starts[axis] + ((index + origins[axis]) >> bits[axis]), 1, hit)
        row = row // shape[axis]


def measure_kernel(
    out: Any,
    bins: Any,
    axes: Any,
    unit: tl.float64,
    tensors: Any,
    tiling: Any,
    run: Any,
    screen_rtol: tl.float64,
    screen_atol: tl.float64,
    gain: tl.float64,
    bias: tl.float64,
    rtol: tl.float64,
    atol: tl.float64,
    max_ulp: tl.int64,
    EQUAL_NAN: tl.constexpr,
    UNDO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(INDEX) * run
    stop = tl.minimum(tile + run, tiling[3])
    undo = (exact(gain), exact(bias)) if UNDO else ()
    none = tl.full((), 0, tl.int64)
    count, mismatched, nonfinite, nans, uncasts = none, none, none, none, none
    largest_at, worst_at, nonfinite_at = none - 1, none - 1, none - 1
    largest_row, worst_row = tile * 0, tile * 0
    zero = exact(0.0)
    peak, max_rel, max_excess = zero, zero, zero
    largest, worst, unsettled = zero - 1, zero - 1, zero - 1
    errors = tl.zeros((ROWS, COLUMNS // 4), tl.float64)
    actuals, expecteds = errors, errors
    while tile < stop:
        row, column, inside = place(tile, tiling, ROWS, COLUMNS)
        a, a2, e, e2, same, live = read(tensors, row, column, inside, undo, tl.float64)
        error, size_a, size_e = magnitudes(a, a2, e, e2)
        close, excess = judge(a, a2, e, e2, same, exact(rtol), exact(atol), max_ulp)
        bad = ~close

        # Reductions and divisions are costly, and few tiles hold a record, NaN or infinity.
        calm = (error < largest) | ((error == largest) & (row >= largest_row))
        calm &= (size_e <= peak) & (excess <= max_excess)
        calm &= relative_excess(error, size_e, max_rel) <= 0
        calm &= close | (error < worst) | ((error == worst) & (row >= worst_row))
        if OVERFLOWS:
            calm &= error + size_e < MAX
        if some(~calm):
            flat = row.to(tl.int64) * tiling[1] + column
            peak = tl.maximum(peak, tl.max(finite(modulus(e, e2))))
            a, a2, e, e2, agree, nan = settle(a, a2, e, e2, EQUAL_NAN)
            error, size_a, size_e = magnitudes(a, a2, e, e2)
            close, excess = judge(a, a2, e, e2, same, exact(rtol), exact(atol), max_ulp)
            bad = ~(agree & close)
            nonfinite += tl.sum((~agree).to(tl.int32))
            nans += tl.sum((nan & ~bad).to(tl.int32))
            max_rel = tl.maximum(max_rel, tl.max(relative(error, size_e)))
            max_excess = tl.maximum(max_excess, tl.max(tl.where(bad & agree, excess, 0.0)))
            largest, largest_at = worse_of(largest, largest_at, inside, error, flat)
            worst, worst_at = worse_of(worst, worst_at, bad & agree, error, flat)
            unsettled, nonfinite_at = worse_of(unsettled, nonfinite_at, ~agree, zero, flat)
            largest_row = (largest_at // tiling[1]).to(INDEX)
            worst_row = (worst_at // tiling[1]).to(INDEX)

        errors = add_square(errors, in_units(error, exact(unit)))
        actuals = add_square(actuals, in_units(size_a, exact(unit)))
        expecteds = add_square(expecteds, in_units(size_e, exact(unit)))
        if len(tensors[3]) > 0:
            count += tl.sum(live.to(tl.int32))
        if ROUNDED:
            uncasts += tl.sum(uncast(a, a2, e, e2).to(tl.int32))
        misses = tl.sum(bad.to(tl.int32))
        mismatched += misses
        if misses > 0:
            mark(bins, axes, tensors[0], row, column, bad)
        tile += 1

    out += tl.program_id(0) * RESULTS
    write(out, (mismatched, nonfinite, nans, uncasts))
    write(out + 4, (tl.sum(errors), tl.sum(actuals), tl.sum(expecteds), peak, max_rel, max_excess))
    write(out + 10, (largest, largest_at, worst, worst_at, nonfinite_at, count))
    write_values(out + 16, tensors, tiling[1], largest_at)
    write_values(out + 20, tensors, tiling[1], worst_at)
    write_values(out + 24, tensors, tiling[1], nonfinite_at)


def slice_sums_kernel(
    out: Any,
    lines: Any,
    ceiling: tl.float64,
    rounding: tl.float64,
    outlier: tl.float64,
    unit: tl.float64,
    tensors: Any,
    tiling: Any,
    run: Any,
    screen_rtol: tl.float64,
    screen_atol: tl.float64,
    gain: tl.float64,
    bias: tl.float64,
    rtol: tl.float64,
    atol: tl.float64,
    max_ulp: tl.int64,
    EQUAL_NAN: tl.constexpr,
    UNDO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Adds this program's tiles to the sums in ``lines``, and writes their `Extremes`."""
    row_weights, column_weights, row_sums, column_sums = lines
    rows, columns = tiling[0], tiling[1]
    tile = tl.program_id(0).to(INDEX) * run
    stop = tl.minimum(tile + run, tiling[3])
    undo = (exact(gain), exact(bias)) if UNDO else ()
    cutoffs = exact(ceiling), exact(rounding), exact(outlier)
    peak, largest = exact(0.0), exact(0.0)
    nonfinite, nans = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    while tile < stop:
        row, column, inside = place(tile, tiling, ROWS, COLUMNS)
        a, a2, e, e2, _same, _live = read(tensors, row, column, inside, undo, tl.float64)
        a, a2, e, e2, agree, nan = settle(a, a2, e, e2, EQUAL_NAN)
        error, size_a, size_e = counted_sizes(a, a2, e, e2, cutoffs)
        weight = tl.load(row_weights + row, row < rows, 0.0)
        weight = weight * tl.load(column_weights + column, column < columns, 0.0)
        terms = moments(error, size_a, size_e, weight, exact(unit))
        for channel in tl.static_range(len(terms)):
            term = (terms[channel][0] * terms[channel][1]).to(tl.float64)
            by_row, by_column = tl.sum(term, 1, keep_dims=True), tl.sum(term, 0, keep_dims=True)
            tl.atomic_add(row_sums + channel * rows + row, by_row, row < rows, "relaxed")
            tl.atomic_add(
                column_sums + channel * columns + column, by_column, column < columns, "relaxed"
            )
        peak, largest = tl.maximum(peak, tl.max(size_e)), tl.maximum(largest, tl.max(error))
        nonfinite += tl.sum((~agree).to(tl.int32))
        nans += tl.sum(nan.to(tl.int32))
        tile += 1
    write(out + tl.program_id(0) * 4, (peak, largest, nonfinite, nans))


def write(out: Any, values: Any) -> None:
    for slot in tl.static_range(len(values)):
        tl.store(out + slot, values[slot].to(tl.float64))


def write_values(out: Any, tensors: Any, columns: Any, at: Any) -> None:
    """Write the two values at an error's index, which spares the host another round trip."""
    a, a2, e, e2, _, _ = read(tensors, at // columns, at % columns, at >= 0, (), tl.float64)
    write(out, (a, a2, e, e2))


class Kernels(NamedTuple):
    screen: Any
    measure: Any
    slice_sums: Any
    variant: str
    """Tells apart the copies in Triton's cache, which all have the same source."""


@cache
def kernels(traits: Traits) -> Kernels:
    names = traits.constants() | loads.constants(traits)
    names |= dict.fromkeys(["Any", "Lanes"], tl.tensor)  # Triton evaluates annotations.
    names["SCREEN_TYPE"] = tl.float32 if traits.narrow else tl.float64
    own: list[Any] = [
        screen_kernel,
        measure_kernel,
        slice_sums_kernel,
        some,
        add_square,
        worse_of,
        mark,
        write,
        write_values,
    ]
    scope = specialize(names, triton.jit, own + loads.FUNCTIONS, tl.constexpr)
    screen, measure, slice_sums = (scope[f"{name}_kernel"] for name in Kernels._fields[:3])
    return Kernels(screen, measure, slice_sums, str(traits))
