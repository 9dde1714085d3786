"""What the Triton kernels are built from: the rules' primitives, and loads of any type."""

from typing import Any

import triton.language as tl

from tensormatch.engine.plan import Traits
from tensormatch.engine.rules import BITWISE, KIND, WIDE

# `constants` gives each compiled copy its own.
ACTUAL_TYPE = EXPECTED_TYPE = ACTUAL_PARTS = EXPECTED_PARTS = KIND


def constants(traits: Traits) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for side, dtype in (("ACTUAL", traits.actual), ("EXPECTED", traits.expected)):
        found[f"{side}_TYPE"] = "table" if dtype.needs_table else dtype.part.name
        found[f"{side}_PARTS"] = 2 if dtype.kind == "complex" else 1
    return found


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


def place(tile: Any, tiling: Any, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """A tile's rows, its columns, and which of its values lie inside the tensor."""
    rows, columns, across, _ = tiling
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


FUNCTIONS: list[Any] = [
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
