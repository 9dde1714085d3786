"""Element types, described without importing any framework or ``ml_dtypes``.

Values travel in a *carrier*: NumPy's own dtype where it has one, and otherwise the unsigned
integer that holds one element's bits. Types narrower than a byte take a whole byte each.
"""

import math
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from tensormatch.core.errors import Error

Kind = Literal["bool", "int", "uint", "float", "complex", "other"]


class Grid(NamedTuple):
    """The values that a float type can hold."""

    mantissa: int
    """Stored fraction bits."""
    min_exponent: int
    """The smallest normal value is two to this power."""
    max: float

    @property
    def rounding(self) -> float:
        """The largest relative error of rounding a normal value to the nearest on the grid."""
        return 2.0 ** -(self.mantissa + 1)

    @property
    def step(self) -> float:
        """The distance between subnormal values, or float64's where that is finer."""
        return 2.0 ** max(self.min_exponent - self.mantissa, -1074)

    def round(self, values: np.ndarray) -> np.ndarray:
        """The nearest values on the grid, ties to even, as float64. Nothing overflows."""
        with np.errstate(all="ignore"):
            values = np.asarray(values, np.float64)
            scale = np.maximum(np.frexp(values)[1] - 1, self.min_exponent) - self.mantissa
            return np.ldexp(np.rint(np.ldexp(values, -scale)), scale)


class DType:
    """An element type. Each exists once, and equals its name and any framework's spelling."""

    __slots__ = ("bits", "carrier", "grid", "kind", "name", "native", "part")

    def __init__(
        self,
        name: str,
        kind: Kind,
        bits: int,
        grid: Grid | None = None,
        carrier: np.dtype | None = None,
        part: "DType | None" = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.grid = grid
        """Set for float types, and for complex types, where it describes each part."""
        self.native = carrier is not None
        """Whether the carrier holds the values themselves, and not just their bits."""
        self.carrier = np.dtype(f"u{-(-bits // 8)}") if carrier is None else carrier
        self.part = part or self
        """The type of a complex type's real and imaginary parts; any other type itself."""

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self.name == other.name
        try:
            return other is not None and self.name == dtype_of(other).name
        except Error:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.carrier if self.native else self.name,)

    @property
    def needs_table(self) -> bool:
        """Whether values are decoded by looking their bytes up in `byte_table`."""
        return not self.native and self.bits <= 8

    def nbytes(self, count: int) -> int:
        """The bytes that ``count`` packed values take."""
        return -(-count * self.bits // 8)

    def decode(self, carried: np.ndarray) -> np.ndarray:
        """The values in a type that NumPy computes with. Exact, and no copy for NumPy's types."""
        if self.native:
            return carried
        if self.kind == "complex":
            parts = np.ascontiguousarray(carried).reshape(-1).view(self.part.carrier)
            wide = self.part.decode(parts).astype(np.float32, copy=False)
            return wide.view(np.complex64).reshape(carried.shape)
        if self.bits == 16:
            return np.asarray(np.left_shift(carried, 16, dtype=np.uint32)).view(np.float32)
        return np.asarray(byte_table(self).take(carried))

    def encode(self, values: np.ndarray) -> np.ndarray:
        """The carriers of ``values`` rounded as by a framework's cast: `decode` undoes it."""
        with np.errstate(all="ignore"):
            if self.name == "bfloat16":  # The commonest case does without importing ml_dtypes.
                return _to_bfloat16(np.asarray(values, np.float32))
            if values.dtype.kind == "c" and self.kind != "complex":
                values = values.real
            return np.asarray(values).astype(self.to_numpy()).view(self.carrier)

    @property
    def dtype(self) -> np.dtype:
        """Lets NumPy and JAX take this type wherever they take their own."""
        return self.to_numpy()

    def to_numpy(self) -> np.dtype:
        """NumPy's dtype for this type. Imports ``ml_dtypes`` where NumPy has none."""
        if self.native:
            return self.carrier
        import ml_dtypes

        if not hasattr(ml_dtypes, self.name):
            raise Error(f"ml_dtypes {ml_dtypes.__version__} has no {self.name}")
        return np.dtype(getattr(ml_dtypes, self.name))


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)


def _native(name: str) -> DType:
    carrier = np.dtype(name)
    bits = carrier.itemsize * 8
    if carrier.kind not in "fc":
        kinds: dict[str, Kind] = {"b": "bool", "i": "int", "u": "uint"}
        return DType(name, kinds[carrier.kind], bits, carrier=carrier)
    info = np.finfo(carrier)
    grid = Grid(info.nmant, info.minexp, float(info.max))
    if carrier.kind == "f":
        return DType(name, "float", bits, grid, carrier)
    return DType(name, "complex", bits, grid, carrier, _BY_CARRIER[info.dtype])


DTYPES: dict[str, DType] = {}
_BY_CARRIER: dict[np.dtype, DType] = {}
for _name in (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "longdouble", "complex64", "complex128", "clongdouble"),
):
    if np.dtype(_name) not in _BY_CARRIER:  # On some platforms longdouble is float64.
        DTYPES[_name] = _BY_CARRIER[np.dtype(_name)] = _native(_name)
for _name, _bits, _grid in (
    ("bfloat16", 16, Grid(7, -126, 255 * 2.0**120)),
    ("float8_e3m4", 8, Grid(4, -2, 15.5)),
    ("float8_e4m3", 8, Grid(3, -6, 240)),
    ("float8_e4m3fn", 8, Grid(3, -6, 448)),
    ("float8_e4m3fnuz", 8, Grid(3, -7, 240)),
    ("float8_e4m3b11fnuz", 8, Grid(3, -10, 30)),
    ("float8_e5m2", 8, Grid(2, -14, 57344)),
    ("float8_e5m2fnuz", 8, Grid(2, -15, 57344)),
    ("float8_e5m3fnu", 8, Grid(3, -14, 114688)),
    ("float8_e8m0fnu", 8, Grid(0, -127, 2.0**127)),
    ("float6_e2m3fn", 6, Grid(3, 0, 7.5)),
    ("float6_e3m2fn", 6, Grid(2, -2, 28)),
    ("float4_e2m1fn", 4, Grid(1, 0, 6)),
):
    DTYPES[_name] = DType(_name, "float", _bits, _grid)
for _bits in range(1, 8):
    DTYPES[f"int{_bits}"] = DType(f"int{_bits}", "int", _bits)
    DTYPES[f"uint{_bits}"] = DType(f"uint{_bits}", "uint", _bits)
for _name, _part in (("complex32", DTYPES["float16"]), ("bcomplex32", DTYPES["bfloat16"])):
    DTYPES[_name] = DType(_name, "complex", 32, _part.grid, part=_part)

_SHORT = {f"{f}{bits}": f"float{bits}" for f in ("f", "fp") for bits in (16, 32, 64)}
_SHORT |= {"bf16": "bfloat16", "fp8": "float8_e4m3fn"}


def dtype_of(spec: Any) -> DType:
    """The type that ``spec`` stands for: a name, or a dtype of NumPy, PyTorch or JAX.

    Byte order is not part of a type. Strings, dates and objects get the kind ``other``.
    """
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, np.dtype):
        return _BY_CARRIER.get(spec) or _from_numpy(spec)
    if isinstance(spec, str) or type(spec).__module__ == "torch":
        name = str(spec).strip().lower().removeprefix("torch.")
        if name == "float":
            raise Error("the dtype 'float' is ambiguous: say float32 or float64")
        if found := DTYPES.get(_SHORT.get(name, name)):
            return found
    try:
        found = dtype_of(np.dtype(spec))
        if found.kind != "other":
            return found
    except (TypeError, ValueError, SyntaxError):
        pass
    raise Error(f"unknown dtype {spec!r}; the known ones are {', '.join(DTYPES)}")


def _from_numpy(dtype: np.dtype) -> DType:
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    found = _BY_CARRIER.get(dtype) or DTYPES.get(dtype.name)
    if found is not None:
        _BY_CARRIER[dtype] = found
        return found
    # A string's capacity is storage, as byte order is.
    name = {"U": "str", "T": "str", "S": "bytes"}.get(dtype.kind, dtype.name)
    return DType(name, "other", dtype.itemsize * 8, carrier=dtype)


@cache
def byte_table(dtype: DType) -> np.ndarray:
    """The value of each of the 256 bytes, for a type of 8 bits or fewer that NumPy lacks."""
    codes = np.arange(256) % 2**dtype.bits
    half = 2 ** (dtype.bits - 1)
    if dtype.grid is None:
        return (codes - 2 * (codes & half) * (dtype.kind == "int")).astype(np.int8)
    mantissa, min_exponent, largest = dtype.grid
    magnitude = codes if dtype.name.endswith("fnu") else codes % half
    exponent, fraction = np.divmod(magnitude, 2**mantissa)
    if mantissa == 0:  # Bare powers of two: no zero and no subnormals.
        values = np.ldexp(1.0, exponent + min_exponent)
    else:
        whole = fraction + (exponent > 0) * 2**mantissa
        values = np.ldexp(1.0 * whole, np.maximum(exponent, 1) - 1 + min_exponent - mantissa)
    beyond = values > largest
    values[beyond] = math.nan
    if "fn" not in dtype.name:
        values[beyond & (fraction == 0)] = math.inf
    if dtype.name.endswith("fnuz"):
        values[half] = math.nan
    return np.where(magnitude == codes, values, -values).astype(np.float32)
