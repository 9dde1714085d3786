"""Compiles the rules and a kernel with Numba, into LLVM's code for one C function.

Importing Numba is slow, so this module runs only when a kernel has to be built: see `recipe`.
"""

import platform
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.types import CPointer, NamedTuple, Tuple, boolean, float64, int64, void

from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.engine.cpu.jit import recipe
from tensormatch.engine.plan import LIMITS_IN_C, Limits, Traits
from tensormatch.engine.rules import REAL, WIDE
from tensormatch.engine.specialize import specialize
from tensormatch.engine.statistics import SUMS_IN_C

_FIELDS = {"d": float64, "q": int64, "?": boolean}
_LIMITS = NamedTuple([_FIELDS[code] for code in LIMITS_IN_C], Limits)
_SUMS = Tuple([_FIELDS[code] for code in SUMS_IN_C])
_BYTES = CPointer(types.uint8)
_FLOATS = CPointer(float64)
_JOB = Tuple([types.UniTuple(float64, 3), types.UniTuple(_FLOATS, 4)])
_PLACE = Tuple([_BYTES, int64, int64])
_SIGNATURES = {
    "same": int64(_BYTES, _BYTES, int64),
    "screen": int64(_BYTES, _BYTES, int64, CPointer(_LIMITS), _FLOATS),
    "measure": void(_BYTES, _BYTES, int64, CPointer(_LIMITS), _BYTES, CPointer(_SUMS)),
    "slice_sums": void(_BYTES, _BYTES, int64, int64, CPointer(_LIMITS), CPointer(_JOB), _FLOATS),
    "gather": void(_BYTES, _BYTES, int64, CPointer(int64)),
}
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def compiled(traits: Traits, method: str) -> tuple[str, str] | None:
    """The optimized code as text, and the function's name in it; ``None`` if Numba is off."""
    if numba.config.DISABLE_JIT:
        return None
    width = traits.actual.carrier.itemsize
    side, small_side = (min(most, _LINE // width) for most in (32, 16))
    names: dict[str, Any] = {
        "load_actual": loader(traits.actual, traits.kind),
        "load_expected": loader(traits.expected, traits.kind),
        "load_words": word_loader(traits.actual),
        "load_extra": loader(traits.extra_atol or DTYPES["float32"], REAL),
        "screen_type": np.float32 if traits.narrow else np.float64,
        "lane_type": np.float32 if traits.rough else np.float64,
        "transpose_tile": tile_transposer(width, side),
        "transpose_small": tile_transposer(width, small_side),
        "transpose_part": part_transposer(width, small_side),
        "SCREEN_MAX": float(np.finfo(np.float32 if traits.narrow else np.float64).max),
        "ROUGH": traits.rough,
        "EXTRA": traits.extra_atol is not None,
        "ACTUAL_BYTES": width,
        "EXPECTED_BYTES": traits.expected.carrier.itemsize,
        "SIDE": side,
        "SMALL_SIDE": small_side,
    }
    functions = [function for module in recipe.LOOPS for function in module.FUNCTIONS]
    scope = specialize(names | traits.constants() | PRIMITIVES, _inlined, functions)
    kernel = numba.cfunc(_SIGNATURES[method], forceinline=True, **_OPTIONS)(scope[method].py_func)
    return kernel.inspect_llvm(), kernel.native_name


def _inlined(function: FunctionType) -> Any:
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=True, **unwrapped, **_OPTIONS)


# What Numba lacks: loads of any type at any alignment, and reductions that vectorize.

_F32, _F64, _I32, _I64 = ir.FloatType(), ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_BYTE, _LINE = ir.IntType(8), 64


def _operation(result: Any, operands: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns: its signature, and code that calls ``emit(builder, *args)``."""
    return result(*operands), lambda _, builder, __, arguments: emit(builder, *arguments)


def _where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    # The result has the first choice's type, so that a constant never widens float32.
    kind = types.unliteral(yes)
    return _operation(kind, (types.boolean, kind, kind), ir.IRBuilder.select)


def _add(_: Any, x: Any, y: Any) -> Any:
    """A sum that LLVM may reorder; `fastmath` would also loosen the rules' own arithmetic."""
    return _operation(x, (x, x), lambda b, p, q: b.fadd(p, q, flags=["reassoc"]))


def _llvm(name: str, *flags: str) -> Callable[..., Any]:
    def emit(builder: Any, *operands: Any) -> Any:
        real = operands[0].type
        kind = ir.FunctionType(real, [real] * len(operands))
        function = builder.module.declare_intrinsic(name, [real], kind)
        return builder.call(function, operands, fastmath=flags)

    return emit


def _multiply_add(_: Any, x: Any, y: Any, z: Any) -> Any:
    return _operation(x, (x, x, x), _llvm("llvm.fmuladd", "reassoc"))


def _larger(_: Any, x: Any, y: Any) -> Any:
    """The maximum of two floats, neither of which is NaN."""
    return _operation(x, (x, x), _llvm("llvm.maxnum", "nnan", "nsz"))


def _sqrt(_: Any, x: Any) -> Any:
    return _operation(x, (x,), _llvm("llvm.sqrt"))


def _loaded(_: Any, pointer: Any) -> Any:
    """``pointer[0]``, which Numba cannot do for a struct that holds a bool."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.unpack_value(builder, pointer.dtype, arguments[0])

    return pointer.dtype(pointer), emit


def _to_bits(_: Any, x: Any) -> Any:
    return _operation(types.int64, (types.float64,), lambda b, p: b.bitcast(p, _I64))


def _from_bits(_: Any, x: Any) -> Any:
    return _operation(types.float64, (types.int64,), lambda b, p: b.bitcast(p, _F64))


def _as_bytes(_: Any, address: Any) -> Any:
    return _operation(_BYTES, (int64,), lambda b, p: b.inttoptr(p, _BYTE.as_pointer()))


def _on_stack(_: Any, kind: Any, count: Any) -> Any:
    """Room for ``count`` numbers, which must be a constant."""

    def emit(context: Any, builder: Any, _: Any, __: Any) -> Any:
        number = context.get_value_type(kind.instance_type)
        room = cgutils.alloca_once(builder, number, size=count.literal_value)
        room.align = _LINE
        return room

    return CPointer(kind.instance_type)(kind, count), emit


def _prefetch(_: Any, memory: Any, offset: Any, count: Any) -> Any:
    """Ask for ``count`` bytes to be brought into the cache. They need not exist."""

    def emit(builder: Any, memory: Any, offset: Any, count: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [memory.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        with cgutils.for_range_slice(builder, _I64(0), count, _I64(_LINE)) as (at, _):
            line = builder.gep(memory, [builder.add(offset, at)])
            builder.call(function, [line, _I32(0), _I32(2), _I32(1)])

    return _operation(void, (_BYTES, int64, int64), emit)


PRIMITIVES = {
    "as_bytes": intrinsic(_as_bytes),
    "on_stack": intrinsic(prefer_literal=True)(_on_stack),
    "prefetch": intrinsic(_prefetch),
    "where": intrinsic(_where),
    "add": intrinsic(_add),
    "multiply_add": intrinsic(_multiply_add),
    "larger": intrinsic(_larger),
    "loaded": intrinsic(_loaded),
    "to_bits": intrinsic(_to_bits),
    "from_bits": intrinsic(_from_bits),
    "sqrt": intrinsic(_sqrt),
}


def _pair_loader(dtype: DType, result: Any, convert: Callable[..., list[Any]]) -> Any:
    """An intrinsic ``load(memory, index)``, which gives ``convert`` a word for each part."""
    word = ir.IntType(dtype.part.carrier.itemsize * 8)
    parts = 2 if dtype.kind == "complex" else 1

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.bitcast(arguments[0], word.as_pointer())
        first = builder.mul(arguments[1], arguments[1].type(parts))
        places = [builder.add(first, first.type(part)) for part in range(parts)]
        words = [builder.load(builder.gep(start, [at], inbounds=True), align=1) for at in places]
        values = convert(context, builder, words)
        return cgutils.pack_array(builder, [*values, values[0].type(0)][:2])

    def load(_: Any, memory: Any, index: Any) -> Any:
        return types.UniTuple(result, 2)(memory, types.intp), emit

    return intrinsic(load)


def word_loader(dtype: DType) -> Any:
    """Loads a value's bits."""
    word = getattr(types, f"uint{dtype.part.carrier.itemsize * 8}")
    return _pair_loader(dtype, word, lambda _, __, words: words)


def loader(dtype: DType, kind: int) -> Any:
    """Loads a value as the two floats that the rules take."""
    part = dtype.part
    double = kind == WIDE or part.bits > (32 if part.grid else 16)
    real = _F64 if double else _F32

    def convert(context: Any, builder: Any, words: list[Any]) -> list[Any]:
        if kind != WIDE:
            return [_decode(context, builder, word, part, real) for word in words]
        word = words[0]
        if part.bits < 64:
            word = builder.fptosi(_decode(context, builder, word, part, _F64), _I64)
        upper = builder.trunc(builder.lshr(word, _I64(32)), _I32)
        unsigned = part.name == "uint64"
        high = (builder.uitofp if unsigned else builder.sitofp)(upper, _F64)
        return [builder.fmul(high, _F64(2.0**32)), builder.uitofp(builder.trunc(word, _I32), _F64)]

    return _pair_loader(dtype, types.float64 if double else types.float32, convert)


def _line_at(builder: Any, place: Any, line: int, vector: Any) -> Any:
    """The address of a line of a tile, whose ``place`` is its memory, its offset and its step."""
    memory, offset, step = cgutils.unpack_tuple(builder, place, 3)
    start = builder.gep(memory, [builder.add(offset, builder.mul(step, _I64(line)))])
    return builder.bitcast(start, vector.as_pointer())


def _transposed(builder: Any, lines: list[Any]) -> list[Any]:
    """Interleaving the two halves of a tile's lines, once for each bit of an index, does it."""
    side, half = len(lines), len(lines) // 2
    low = [at + other for at in range(half) for other in (0, side)]
    orders = [ir.VectorType(_I32, side)([at + start for at in low]) for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [builder.shuffle_vector(x, y, order) for x, y in pairs for order in orders]
    return lines


def tile_transposer(width: int, side: int) -> Any:
    """An intrinsic that transposes a square tile of words of ``width`` bytes to another place."""
    vector = ir.VectorType(ir.IntType(8 * width), side)

    def emit(builder: Any, goal: Any, origin: Any) -> None:
        lines = [builder.load(_line_at(builder, origin, i, vector), align=1) for i in range(side)]
        for i, line in enumerate(_transposed(builder, lines)):
            builder.store(line, _line_at(builder, goal, i, vector), align=1)

    def transpose(_: Any, goal: Any, origin: Any) -> Any:
        return _operation(void, (_PLACE, _PLACE), emit)

    return intrinsic(transpose)


def part_transposer(width: int, side: int) -> Any:
    """The same for the first rows and columns of a tile. It touches no other memory."""
    vector = ir.VectorType(ir.IntType(8 * width), side)

    def mask(builder: Any, line: int, lines: Any, count: Any) -> Any:
        count = builder.select(builder.icmp_signed("<", _I64(line), lines), count, _I64(0))
        ones = builder.trunc(builder.sub(builder.shl(_I64(1), count), _I64(1)), ir.IntType(side))
        return builder.bitcast(ones, ir.VectorType(ir.IntType(1), side))

    def masked(builder: Any, verb: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        name = f"llvm.masked.{verb}.v{side}i{8 * width}.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    def emit(builder: Any, goal: Any, origin: Any, rows: Any, columns: Any) -> None:
        lines = []
        for i in range(side):
            address, lanes = _line_at(builder, origin, i, vector), mask(builder, i, rows, columns)
            lines.append(masked(builder, "load", vector, address, _I32(1), lanes, vector(None)))
        for i, line in enumerate(_transposed(builder, lines)):
            address, lanes = _line_at(builder, goal, i, vector), mask(builder, i, columns, rows)
            masked(builder, "store", ir.VoidType(), line, address, _I32(1), lanes)

    def transpose(_: Any, goal: Any, origin: Any, rows: Any, columns: Any) -> Any:
        return _operation(void, (_PLACE, _PLACE, int64, int64), emit)

    return intrinsic(transpose)


def _decode(context: Any, builder: Any, word: Any, dtype: DType, real: Any) -> Any:
    if dtype.kind == "bool":
        return builder.uitofp(builder.icmp_unsigned("!=", word, word.type(0)), real)
    if dtype.native and dtype.kind != "float":
        return (builder.sitofp if dtype.kind == "int" else builder.uitofp)(word, real)
    if dtype.name == "bfloat16":
        value = builder.bitcast(builder.shl(builder.zext(word, _I32), _I32(16)), _F32)
    elif dtype.bits > 16 or (dtype.bits == 16 and _converts_halves(context)):
        value = builder.bitcast(word, {16: ir.HalfType(), 32: _F32, 64: _F64}[dtype.bits])
    else:
        codes = np.arange(2**word.type.width, dtype=f"u{dtype.carrier.itemsize}")
        table = dtype.decode(codes.view(dtype.carrier)).astype(np.float32)
        kind = types.Array(types.float32, 1, "C", readonly=True)
        array = context.make_array(kind)(
            context, builder, context.make_constant_array(builder, kind, table)
        )
        value = builder.load(builder.gep(array.data, [builder.zext(word, _I64)]))
    return value if value.type == real else builder.fpext(value, real)


def _converts_halves(context: Any) -> bool:
    """Without the instruction, LLVM calls a library function that Numba does not link."""
    on_arm = platform.machine().lower() in ("arm64", "aarch64")
    return on_arm or "+f16c" in context.codegen().magic_tuple()[2]
