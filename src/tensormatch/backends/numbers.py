"""Python's numbers and rectangular lists of them, which have no dtype of their own."""

import marshal
from collections.abc import Sequence
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np

from tensormatch.backends.numpy_arrays import array_view
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View

_LISTS = {list, tuple}
_NUMBERS = {bool, int, float, complex}
_FLOAT64, _COMPLEX128 = DTYPES["float64"], DTYPES["complex128"]
_LONGEST_RANGE = 1 << 24


class Listed(ArrayView):
    """Values that were given as a Python number or list, which `listed` keeps."""

    listed: Any


class Numbers(Listed):
    """Python's numbers, held exactly: in a NumPy type where one can, and otherwise as objects."""

    def __init__(self, data: np.ndarray, listed: Any, nominal: DType, mixed: bool = False) -> None:
        super().__init__(data, dtype_of(data.dtype))
        self.listed = listed
        self.nominal = nominal
        """The type whose default tolerances apply."""
        self.mixed = mixed
        """Whether some of the values were given as ints, and others as floats."""

    @property
    def type_name(self) -> str:
        return self.nominal.kind.removeprefix("u")

    def ints(self) -> np.ndarray:
        """Which of the numbers were given as ints."""
        is_int = np.frompyfunc(lambda number: isinstance(number, int | np.integer), 1, 1)
        return np.asarray(is_int(np.array(self.listed, object)), bool)

    def rounded_to(self, other: DType) -> "Numbers":
        """The numbers with each float rounded to ``other``, unless that would make it infinite."""
        grid = other.grid
        if grid is None or self.nominal.grid is None or grid.mantissa >= 52:
            return self
        data = self.data
        if data.dtype != object:
            parts = np.ascontiguousarray(data).reshape(-1).view(np.float64)
            rounded = grid.round(parts)
            data = np.where(abs(rounded) <= grid.max, rounded, parts).view(data.dtype)
            data = data.reshape(self.shape)
            if self.mixed:
                data = np.where(self.ints(), self.data, data)
        return Numbers(data, self.listed, other).replace(names=self.names)

    def stored_as(self, dtype: DType) -> "Numbers | None":
        """The same numbers in the bits of ``dtype``, if it holds them all exactly."""
        if dtype.kind == "other" or dtype.kind != "complex" == self.nominal.kind:
            return None
        try:
            with np.errstate(all="ignore"):
                data = self.data.astype(dtype.to_numpy()).view(dtype.carrier)
        except (OverflowError, TypeError, ValueError):  # Objects are converted with checks.
            return None
        values = zip(dtype.decode(data).ravel().tolist(), self.data.ravel().tolist(), strict=True)
        if all(new == old or (new != new and old != old) for new, old in values):
            return self.replace(data=data, dtype=dtype)
        return None


def numbers_view(value: Any) -> View | None:
    """A view of a number or a rectangular list of them; ``None`` for anything else."""
    if type(value) in _LISTS:
        if value and getattr(value[0], "ndim", 0):  # Arrays: a container, and the usual one.
            return None
        if (floats := _floats(value)) is not None:
            return Numbers(floats, value, _FLOAT64)
    elif isinstance(value, range) and value[_LONGEST_RANGE:]:
        raise Error(f"{value} has more than the limit of {_LONGEST_RANGE:,} values; pass an array")
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes):
        value = value if hasattr(value, "_fields") else list(value)  # A range or a torch.Size.
    shape: list[int] = []
    items, kinds = [value], {type(value)}
    while kinds and kinds <= _LISTS:
        lengths = set(map(len, items))
        if len(lengths) > 1 or len(shape) == 64:
            return None
        shape.append(lengths.pop())
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
        if len(shape) > 1 and (floats := _floats(items)) is not None:
            return Numbers(floats.reshape(shape), value, _FLOAT64)
        kinds = set(map(type, items))
    return _view_of_items(value, items, kinds, shape)


def _view_of_items(value: Any, items: Any, kinds: set[type], shape: list[int]) -> View | None:
    """A view of ``value``, whose innermost ``items`` have these types and fill ``shape``."""
    if not kinds <= _NUMBERS:
        if len(kinds) == 1 and isinstance(items[0], np.generic):  # These do have a dtype.
            typed = array_view(np.array(items).reshape(shape))
            if isinstance(typed, ArrayView) and typed.dtype.kind != "other":
                return Listed(typed.data, typed.dtype).replace(listed=value)
        if not all(issubclass(kind, (*_NUMBERS, np.int64, np.bool_)) for kind in kinds):
            return None
        if shape and any(map(_has_attributes, items)):
            return None  # As one tensor, they would lose their attributes.
        items = [np.asarray(item).item() for item in items]
        kinds = set(map(type, items))
    whole = kinds <= {bool, int} and bool(kinds)
    nominal = DTYPES["bool" if kinds == {bool} else "int64"] if whole else _FLOAT64
    if complex in kinds:
        nominal = _COMPLEX128
    data = _exact_array(items, kinds, nominal)
    if data is None:
        return None
    return Numbers(data.reshape(shape), value, nominal, not whole and int in kinds)


def _has_attributes(number: Any) -> bool:
    return bool(getattr(number, "__dict__", None)) and not isinstance(number, Enum)


def _floats(items: Any) -> np.ndarray | None:
    """The items as an array, if all are floats. `marshal` checks and copies them in one pass."""
    if not items or type(items[0]) is not float or type(items[-1]) is not float:
        return None
    try:
        written = marshal.dumps(items, 2)
    except ValueError:
        return None
    # Version 2 writes a header of five bytes, then for each float a "g" and its eight bytes.
    if written[5::9] != b"g" * len(items):
        return None
    return np.ndarray(len(items), "<f8", written, 6, (9,)).astype(np.float64)


def _exact_array(items: Any, kinds: set[type], nominal: DType) -> np.ndarray | None:
    """The items as an array of ``nominal``, or of objects if that type would round them."""
    try:
        data = np.array(items, nominal.carrier)
        rounded = nominal.grid and int in kinds and (abs(data) >= 2.0**53).any()
        if kinds <= _NUMBERS and not rounded:
            return data
    except OverflowError:
        pass
    if any(isinstance(item, int) and abs(item) >> 1000 for item in items):
        return None  # No tolerance in float64 can apply, so such ints are compared with ``==``.
    return np.array(items, object)
