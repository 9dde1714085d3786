"""The rules compiled by Triton: two kernels that walk tiles of any strided tensors.

A tensor is seen as rows by columns: the columns are its last axis, and the rows are all the
others. Each program takes a run of tiles and writes one row of results, so nothing has to be
zeroed first, no atomics are needed, and sums are added in a fixed order.
"""

from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl

from tensormatch.core.dtypes import DType
from tensormatch.engine.plan import Traits
from tensormatch.engine.porting import port
from tensormatch.engine.rules import KIND, MAX, OVERFLOWS, ROUNDED, WIDE

if TYPE_CHECKING:  # `port` supplies these to each compiled copy of the functions below.
    from tensormatch.engine.rules import (
        BITWISE,
        clearly_close,
        finite,
        in_units,
        judge,
        least_modulus,
        measure,
        modulus,
        relative,
        settle,
        uncast,
    )

    ACTUAL_TYPE = EXPECTED_TYPE = ACTUAL_PARTS = EXPECTED_PARTS = SCREEN_TYPE = KIND

NOWHERE = 2**62
EPSILON = 2.0**-51
RESULTS = 28
"""What `tally_kernel` writes for each program: `Sums`, a count, and three spots' values."""


# The rules' primitives. They look `tl` up when called, because the interpreter patches it.
def abs(x: Any) -> Any:
    return tl.abs(x)


def sqrt(x: Any) -> Any:
    return tl.sqrt(x)


def where(condition: Any, yes: Any, no: Any) -> Any:
    return tl.where(condition, yes, no)


def to_bits(x: Any) -> Any:
    return x.to(tl.int64, bitcast=True)


def from_bits(x: Any) -> Any:
    return x.to(tl.float64, bitcast=True)


def place(tile: Any, grid: Any, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """A tile's rows, its columns, and which of its values lie inside the tensor."""
    rows, columns, across, _ = grid
    row = (tile // across) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tile % across) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < columns)


def offsets(row: Any, column: Any, shape: Any, strides: Any) -> Any:
    start = row * 0
    for axis in tl.static_range(len(shape) - 2, 0, -1):
        start += (row % shape[axis]) * strides[axis]
        row = row // shape[axis]
    return start + row * strides[0] + column * strides[len(shape) - 1]


def decode(word: Any, table: Any, TYPE: tl.constexpr) -> Any:
    """Tensors arrive as integers of their width, since Triton lacks some types."""
    if TYPE == "table":
        value = tl.load(table + word.to(tl.int32))
    elif TYPE == "bool":
        value = (word != 0).to(tl.int32)
    elif TYPE == "bfloat16":
        value = (word.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif TYPE == "float16":
        value = word.to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "float32":
        value = word.to(tl.float32, bitcast=True)
    elif TYPE == "float64":
        value = word.to(tl.float64, bitcast=True)
    else:
        value = word
    return value


def load(
    side: Any, at: Any, live: Any, TYPE: tl.constexpr, PARTS: tl.constexpr, REAL: tl.constexpr
) -> Any:
    """One side's two floats, and its two words."""
    pointer, table, _ = side
    word = tl.load(pointer + at, live, 0)
    word2 = word
    value = decode(word, table, TYPE)
    if TYPE == "table":
        value = tl.where(live, value, 0.0)  # The code for zero is not always 0.
    x = value.to(REAL)
    x2 = tl.zeros_like(x)
    if PARTS == 2:
        word2 = tl.load(pointer + at + 1, live, 0)
        x2 = decode(word2, table, TYPE).to(REAL)
    if KIND == WIDE:
        if TYPE != "uint64":
            value = value.to(tl.int64)
        x = (value >> 32).to(REAL) * 4294967296.0
        x2 = (value & 0xFFFFFFFF).to(REAL)
    return x, x2, word, word2


def read(tensors: Any, row: Any, column: Any, live: Any, undo: Any, REAL: tl.constexpr) -> Any:
    """Both sides' numbers, whether their bits agree, and which of them count."""
    shape, actual, expected, mask = tensors
    if len(mask) > 0:
        live = live & (tl.load(mask[0] + offsets(row, column, shape, mask[2]), live, 0) != 0)
    at = offsets(row, column, shape, actual[2])
    a, a2, x, x2 = load(actual, at, live, ACTUAL_TYPE, ACTUAL_PARTS, REAL)
    at = offsets(row, column, shape, expected[2])
    e, e2, y, y2 = load(expected, at, live, EXPECTED_TYPE, EXPECTED_PARTS, REAL)
    same = live
    if BITWISE:
        same = (x == y.to(x.dtype)) & (x2 == y2.to(x.dtype))
    if len(undo) > 0:
        a = tl.where(live, a * undo[0].to(REAL) + undo[1].to(REAL), 0.0)
        a2 = a2 * undo[0].to(REAL)
    return a, a2, e, e2, same, live


def exact(value: Any) -> Any:
    """Keeps an argument in float64 under the interpreter too, which hands over Python floats."""
    return tl.full((), value, tl.float64)


def screen_kernel(
    out: Any,
    tensors: Any,
    grid: Any,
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
    """Writes the peak (see `scan.decide`) of this program's tiles, or -1 for a mismatch."""
    first = tl.program_id(0).to(INDEX) * run
    stop = tl.minimum(first + run, grid[3])
    undo = (exact(gain), exact(bias)) if UNDO else ()
    near = exact(screen_rtol).to(SCREEN_TYPE), exact(screen_atol).to(SCREEN_TYPE)
    clear = tl.full((ROWS, COLUMNS), 1, tl.int1)
    peaks = tl.zeros((ROWS, COLUMNS), SCREEN_TYPE)
    tile = first
    while tile < stop:
        row, column, live = place(tile, grid, ROWS, COLUMNS)
        a, a2, e, e2, same, live = read(tensors, row, column, live, undo, SCREEN_TYPE)
        if BITWISE:
            clear &= same & (a == a) & (a2 == a2)
        else:
            clear &= clearly_close(a, a2, e, e2, near[0], near[1])
        peaks = tl.maximum(peaks, finite(least_modulus(e, e2)))
        tile += 1
    peak = tl.max(peaks).to(tl.float64)

    # Values near their limit, NaN and mismatches are left to the exact rule.
    tile = tl.where(some(~clear), first, stop)
    while (tile < stop) & (peak >= 0):
        row, column, live = place(tile, grid, ROWS, COLUMNS)
        x, x2, y, y2, same, live = read(tensors, row, column, live, undo, tl.float64)
        x, x2, y, y2, agree, _nan = settle(x, x2, y, y2, EQUAL_NAN)
        close, _excess = judge(x, x2, y, y2, same, exact(rtol), exact(atol), max_ulp)
        peak = tl.where(some(~(agree & close)), -1.0, peak)
        tile += 1
    tl.store(out + tl.program_id(0), peak)


def some(flags: Any) -> Any:
    return tl.max(flags.to(tl.int32)) > 0


def add_square(total: Any, value: Any) -> Any:
    """Adds up along each row's groups of four, which spares registers and crosses no threads."""
    squares = tl.reshape(value * value, (value.shape[0], value.shape[1] // 4, 4))
    return total + tl.sum(squares, 2)


def challenge(best: Any, best_at: Any, rivals: Any, errors: Any, flat: Any) -> Any:
    """The larger error and its first place, where ``rivals`` is true."""
    errors = tl.where(rivals, errors, -1.0)
    top = tl.max(errors)
    if (top >= best) & (top >= 0):
        at = tl.min(tl.where(errors == top, flat, NOWHERE))
        best_at = tl.where(top > best, at, tl.minimum(at, best_at))
        best = top
    return best, best_at


def mark(hits: Any, axes: Any, shape: Any, row: Any, column: Any, bad: Any) -> None:
    """Set each axis's hits. ``axes`` holds their start in ``hits``, origin and bin bits."""
    starts, origins, bits = axes
    last: tl.constexpr = len(shape) - 1
    flags = bad.to(tl.int32)
    bins = (column.to(tl.int64) + origins[last]) >> bits[last]
    tl.store(hits + starts[last] + bins, 1, tl.max(flags, 0, keep_dims=True) > 0)
    hit = tl.max(flags, 1, keep_dims=True) > 0
    for axis in tl.static_range(last - 1, -1, -1):
        index = (row % shape[axis]).to(tl.int64)
        tl.store(hits + starts[axis] + ((index + origins[axis]) >> bits[axis]), 1, hit)
        row = row // shape[axis]


def tally_kernel(
    out: Any,
    hits: Any,
    axes: Any,
    unit: tl.float64,
    tensors: Any,
    grid: Any,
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
    stop = tl.minimum(tile + run, grid[3])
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
        row, column, inside = place(tile, grid, ROWS, COLUMNS)
        a, a2, e, e2, same, live = read(tensors, row, column, inside, undo, tl.float64)
        error, size_a, size_e = measure(a, a2, e, e2)
        close, excess = judge(a, a2, e, e2, same, exact(rtol), exact(atol), max_ulp)
        bad = ~close

        # Reductions and divisions are dear, and few tiles hold a record, NaN or infinity.
        calm = (error < largest) | ((error == largest) & (row >= largest_row))
        calm &= (size_e <= peak) & (excess <= max_excess)
        calm &= (error <= (max_rel + max_rel * EPSILON) * size_e) | (size_e == 0)
        calm &= close | (error < worst) | ((error == worst) & (row >= worst_row))
        if OVERFLOWS:
            calm &= error + size_e < MAX
        if some(~calm):
            flat = row.to(tl.int64) * grid[1] + column
            peak = tl.maximum(peak, tl.max(finite(modulus(e, e2))))
            a, a2, e, e2, agree, nan = settle(a, a2, e, e2, EQUAL_NAN)
            error, size_a, size_e = measure(a, a2, e, e2)
            close, excess = judge(a, a2, e, e2, same, exact(rtol), exact(atol), max_ulp)
            bad = ~(agree & close)
            nonfinite += tl.sum((~agree).to(tl.int32))
            nans += tl.sum((nan & ~bad).to(tl.int32))
            max_rel = tl.maximum(max_rel, tl.max(relative(error, size_e)))
            max_excess = tl.maximum(max_excess, tl.max(tl.where(agree, excess, 0.0)))
            largest, largest_at = challenge(largest, largest_at, inside, error, flat)
            worst, worst_at = challenge(worst, worst_at, bad & agree, error, flat)
            unsettled, nonfinite_at = challenge(unsettled, nonfinite_at, ~agree, zero, flat)
            largest_row = (largest_at // grid[1]).to(INDEX)
            worst_row = (worst_at // grid[1]).to(INDEX)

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
            mark(hits, axes, tensors[0], row, column, bad)
        tile += 1

    out += tl.program_id(0) * RESULTS
    write(out, (mismatched, nonfinite, nans, uncasts))
    write(out + 4, (tl.sum(errors), tl.sum(actuals), tl.sum(expecteds), peak, max_rel, max_excess))
    write(out + 10, (largest, largest_at, worst, worst_at, nonfinite_at, count))
    write_values(out + 16, tensors, grid[1], largest_at)
    write_values(out + 20, tensors, grid[1], worst_at)
    write_values(out + 24, tensors, grid[1], nonfinite_at)


def write(out: Any, values: Any) -> None:
    for slot in tl.static_range(len(values)):
        tl.store(out + slot, values[slot].to(tl.float64))


def write_values(out: Any, tensors: Any, columns: Any, at: Any) -> None:
    """The values at a spot go along, which spares the host another round trip."""
    a, a2, e, e2, _, _ = read(tensors, at // columns, at % columns, at >= 0, (), tl.float64)
    write(out, (a, a2, e, e2))


class Kernels(NamedTuple):
    screen: Any
    tally: Any
    variant: str
    """Tells apart the copies in Triton's cache, which all have the same source."""


@cache
def kernels(traits: Traits) -> Kernels:
    names = {
        **dict.fromkeys(["Any", "Lanes"], tl.tensor),  # Triton evaluates annotations.
        "ACTUAL_TYPE": _decoder(traits.actual.part),
        "EXPECTED_TYPE": _decoder(traits.expected.part),
        "ACTUAL_PARTS": 2 if traits.actual.kind == "complex" else 1,
        "EXPECTED_PARTS": 2 if traits.expected.kind == "complex" else 1,
        "SCREEN_TYPE": tl.float32 if traits.narrow else tl.float64,
    }
    loops: list[Any] = [
        screen_kernel,
        tally_kernel,
        some,
        add_square,
        challenge,
        mark,
        write,
        write_values,
    ]
    decoding: list[Any] = [
        abs,
        sqrt,
        where,
        to_bits,
        from_bits,
        place,
        offsets,
        decode,
        load,
        read,
        exact,
    ]
    scope = port(traits.constants() | names, triton.jit, loops + decoding, tl.constexpr)
    return Kernels(scope["screen_kernel"], scope["tally_kernel"], str(traits))


def needs_table(dtype: DType) -> bool:
    return not dtype.native and dtype.bits <= 8


def _decoder(dtype: DType) -> str:
    return "table" if needs_table(dtype) else dtype.name
