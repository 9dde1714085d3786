"""`Factory`: Tensors for tests, with exact control of their values and strides."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensormatch.core.boxes import Shape, row_major_strides
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.names import Names, NameSpec, positions
from tensormatch.tensor.creation import Size, shape_and_names
from tensormatch.tensor.frameworks import framework_named
from tensormatch.tensor.memory import span
from tensormatch.tensor.ops.dispatch import is_operand
from tensormatch.tensor.tensor import Tensor

DimOrder = str | Sequence[int] | Sequence[str] | None
"""The dimensions from outermost to innermost in storage, or ``"channels_last"``."""


class Factory:
    """Builds Tensors for tests, with exact control of their values and strides.

    Its methods share three parameters. ``shape`` is a size, a sequence of sizes, or a dict of sizes
    by name. ``names`` names the dimensions. ``dim_order`` lists them from outermost to innermost in
    storage, or is ``"channels_last"``. JAX's arrays have no strides, so there the strides decide
    only which value goes where.

    Args:
        dtype: The element type of every Tensor. A value that it cannot hold raises `Error`.
        backend: ``"numpy"``, ``"torch"`` or ``"jax"``.
        device: Where to put the values, in the framework's own spelling.
        seed: The seed of `random`, or ``None`` for different values in each run.

    >>> import tensormatch as tm
    >>> factory = tm.Factory("int32")
    >>> factory.arange({"N": 2, "C": 3}, dim_order="C N").strides
    (1, 2)
    """

    def __init__(
        self, dtype: Any, backend: str = "numpy", device: Any = None, seed: int | None = 0
    ) -> None:
        self.dtype = dtype_of(dtype)
        self.backend = backend
        self.device = device
        self._framework = framework_named(backend)
        self._generator = np.random.default_rng(seed)

    def __repr__(self) -> str:
        return f"Factory({self.dtype.name!r}, backend={self.backend!r}, device={self.device!r})"

    def make(
        self,
        shape: Size,
        data: Any,
        strides: Sequence[int] | None = None,
        names: NameSpec = None,
        *,
        dim_order: DimOrder = None,
    ) -> Tensor:
        """Build a Tensor from values in storage order.

        Args:
            shape, names, dim_order: See `Factory`.
            data: Every stored value, those in the gaps between strides included.
            strides: The strides in values, in place of ``dim_order``. By default, row-major.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.make((2, 3), [1, 2, 3, 4, 5, 6], strides=(1, 2)).tolist()
        [[1, 3, 5], [2, 4, 6]]
        """
        sizes, parsed = shape_and_names([shape], names, {})
        if strides is None:
            strides = _dense_strides(sizes, parsed, dim_order)
        elif dim_order is not None:
            raise Error("give strides or dim_order, not both")
        if len(strides) != len(sizes) or min(strides, default=0) < 0:
            raise Error(f"the shape {sizes} needs {len(sizes)} strides of 0 or more, not {strides}")
        flat = self._cast(data).reshape(-1)
        if flat.size != (needed := span(sizes, strides)):
            raise Error(
                f"the shape {sizes} with strides {tuple(strides)} stores {needed} values, "
                f"but the data has {flat.size}"
            )
        return self._tensor(_strided(flat, sizes, strides), parsed)

    def full(
        self, shape: Size, value: Any, names: NameSpec = None, *, dim_order: DimOrder = None
    ) -> Tensor:
        """Build a Tensor of one repeated value.

        Args:
            shape, names, dim_order: See `Factory`.
            value: The value.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.full(2, 7).tolist()
        [7, 7]
        """
        sizes, parsed = shape_and_names([shape], names, {})
        data = np.broadcast_to(self._cast(value), math.prod(sizes))
        return self.make(sizes, data, names=parsed, dim_order=dim_order)

    def zeros(self, shape: Size, names: NameSpec = None, *, dim_order: DimOrder = None) -> Tensor:
        """Build a Tensor of zeros.

        Args:
            shape, names, dim_order: See `Factory`.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.zeros(2).tolist()
        [0, 0]
        """
        return self.full(shape, 0, names, dim_order=dim_order)

    def ones(self, shape: Size, names: NameSpec = None, *, dim_order: DimOrder = None) -> Tensor:
        """Build a Tensor of ones.

        Args:
            shape, names, dim_order: See `Factory`.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.ones(2).tolist()
        [1, 1]
        """
        return self.full(shape, 1, names, dim_order=dim_order)

    def full_like(self, other: Any, value: Any, *, dim_order: DimOrder = None) -> Tensor:
        """Build a Tensor of one repeated value, with the shape and names of another.

        Args:
            other: A Tensor or an array. The dtype, backend and device are this factory's.
            value: The value.
            dim_order: See `Factory`.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.full_like(tm.named.empty(N=2), 7).tolist()
        [7, 7]
        """
        model = Tensor(other)
        return self.full(model.shape, value, model.names, dim_order=dim_order)

    def zeros_like(self, other: Any, *, dim_order: DimOrder = None) -> Tensor:
        """Build a Tensor of zeros, with the shape and names of another.

        Args:
            other: A Tensor or an array. The dtype, backend and device are this factory's.
            dim_order: See `Factory`.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.zeros_like(tm.named.empty(N=2)).tolist()
        [0, 0]
        """
        return self.full_like(other, 0, dim_order=dim_order)

    def ones_like(self, other: Any, *, dim_order: DimOrder = None) -> Tensor:
        """Build a Tensor of ones, with the shape and names of another.

        Args:
            other: A Tensor or an array. The dtype, backend and device are this factory's.
            dim_order: See `Factory`.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.ones_like(tm.named.empty(N=2)).tolist()
        [1, 1]
        """
        return self.full_like(other, 1, dim_order=dim_order)

    def arange(
        self,
        shape: Size,
        names: NameSpec = None,
        *,
        start: float = 0,
        step: float = 1,
        dim_order: DimOrder = None,
    ) -> Tensor:
        """Build a Tensor whose values count up in row-major order, whatever its strides.

        Args:
            shape, names, dim_order: See `Factory`.
            start: The first value.
            step: The difference from each value to the next.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> factory.arange((2, 2), start=1, step=2).tolist()
        [[1, 3], [5, 7]]
        """
        sizes, parsed = shape_and_names([shape], names, {})
        values = self._cast(start + step * np.arange(math.prod(sizes))).reshape(sizes)
        return self._stored(values, _dense_strides(sizes, parsed, dim_order), parsed)

    def random(
        self,
        shape: Size,
        names: NameSpec = None,
        *,
        low: float | None = None,
        high: float | None = None,
        special: bool = False,
        contiguous: bool = True,
        dim_order: DimOrder = None,
    ) -> Tensor:
        """Build a Tensor of uniform random values.

        The values depend only on the seed and on the calls so far, not on backend or strides.

        Args:
            shape, names, dim_order: See `Factory`.
            low: The lower bound: by default -1 for floats and -9 for integers, if the type allows.
            high: The upper bound, which is excluded: by default 1 for floats and 10 for integers.
            special: Whether to put NaN, the infinities, both zeros and the type's limits at random
                places, as many as the type has and the shape has room for.
            contiguous: If false, a gap follows each value in storage.

        >>> import tensormatch as tm
        >>> factory = tm.Factory("int32")
        >>> x = factory.random(4, low=0, high=5, contiguous=False)
        >>> x.strides, bool((x < 5).all())
        ((2,), True)
        """
        sizes, parsed = shape_and_names([shape], names, {})
        values = self._uniform(math.prod(sizes), low, high)
        if special:
            awkward = _special_values(self.dtype)[: values.size]
            values[self._generator.choice(values.size, len(awkward), replace=False)] = awkward
        strides = _dense_strides(sizes, parsed, dim_order)
        spread = [stride * (1 if contiguous else 2) for stride in strides]
        return self._stored(values.reshape(sizes), spread, parsed)

    def normal(self, shape: Size, names: NameSpec = None, *, dim_order: DimOrder = None) -> Tensor:
        """Build a Tensor of standard normal values, in a float type.

        Args:
            shape, names, dim_order: See `Factory`.

        >>> import tensormatch as tm
        >>> x = tm.Factory("float32").normal(10_000)
        >>> round(float(x.std()), 1)
        1.0
        """
        if self.dtype.kind != "float":
            raise Error(f"normal values need a float type, not {self.dtype}")
        sizes, parsed = shape_and_names([shape], names, {})
        wide = np.float64 if self.dtype.bits > 32 else np.float32
        values = self._generator.standard_normal(sizes, wide)
        values = values.astype(self.dtype.to_numpy(), copy=False)
        if dim_order is None:
            return self._tensor(values, parsed)
        return self._stored(values, _dense_strides(sizes, parsed, dim_order), parsed)

    def _uniform(self, count: int, low: float | None, high: float | None) -> np.ndarray:
        own, grid = self.dtype.to_numpy(), self.dtype.grid
        least, most = _limits(self.dtype)
        low = max(-9 if grid is None else -1, least) if low is None else low
        high = min(10 if grid is None else 1, most + 1) if high is None else high
        is_empty = grid is None and least <= low < high <= most + 1 and math.ceil(low) >= high
        if is_empty or not least <= low < high <= most + (grid is None):
            raise Error(f"{self.dtype} has no range from {low} to {high}")
        if grid is None:
            wide = np.uint64 if low >= 0 else np.int64
            return self._generator.integers(math.ceil(low), math.ceil(high), count, wide).astype(
                own
            )
        weights = self._generator.random((2 if self.dtype.kind == "complex" else 1, count))
        parts = grid.round(low * (1 - weights) + high * weights)
        outside = (parts < low) | (parts >= high)  # Rounding can cross either end.
        if outside.any():
            inside = [v for v in grid.round(np.linspace(low, high, 9)) if low <= v < high]
            if not inside:
                raise Error(f"{self.dtype} has no value from {low} to {high}")
            parts[outside] = inside[0]
        return (parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]).astype(own)

    def _cast(self, data: Any) -> np.ndarray:
        """Copy values into this factory's dtype. Floats may round; any other change raises."""
        given = Tensor(data).numpy(force=True)
        own = self.dtype.to_numpy()
        if self.dtype.grid is None and not is_operand(data) and given.dtype.kind in "fO":
            given = np.array(data, object)  # NumPy reads [1, 2**63] as floats.
        if given.dtype.kind in "SU" or (given.dtype.kind == "c" and self.dtype.kind != "complex"):
            raise Error(f"{self.dtype} cannot hold values of the type {given.dtype}")
        try:
            with np.errstate(all="ignore"):
                values = given.astype(own)
                if self.dtype.grid is None:
                    lost = values != given
                else:
                    lost = _overflows(given.astype(complex), values.astype(complex), self.dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise Error(f"{self.dtype} cannot hold these values: {error}") from error
        if lost.any():
            raise Error(f"{self.dtype} cannot hold the value {given[lost].flat[0]}")
        return values

    def _stored(self, values: np.ndarray, strides: Sequence[int], names: Names) -> Tensor:
        # The gaps hold the largest value, so that code which ignores strides shows it.
        flat = np.full(span(values.shape, strides), _limits(self.dtype)[1], values.dtype)
        array = _strided(flat, values.shape, strides)
        array[...] = values
        return self._tensor(array, names)

    def _tensor(self, array: np.ndarray, names: Names) -> Tensor:
        return Tensor(self._framework.from_numpy(array, self.device), names)


def _dense_strides(shape: Shape, names: Names, dim_order: DimOrder) -> tuple[int, ...]:
    if dim_order is None:
        return row_major_strides(shape)
    if dim_order == "channels_last":
        if len(shape) < 3:
            raise Error(f"channels_last needs a batch, channels and more, not the shape {shape}")
        channels = names.index("C") if "C" in names else 1
        dim_order = [*(at for at in range(len(shape)) if at != channels), channels]
    order = positions(names, dim_order)
    if len(order) != len(shape):
        raise Error(f"dim_order must list all {len(shape)} dimensions, not {dim_order!r}")
    strides = row_major_strides(tuple([shape[at] for at in order]))
    return tuple([strides[order.index(at)] for at in range(len(shape))])


def _strided(flat: np.ndarray, shape: Shape, strides: Sequence[int]) -> np.ndarray:
    steps = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat.view(np.uint8), strides=steps)


def _limits(dtype: DType) -> tuple[Any, Any]:
    if dtype.grid is not None:
        unsigned = dtype.name.endswith("fnu")
        return (dtype.grid.step if unsigned else -dtype.grid.max), dtype.grid.max
    if dtype.kind == "int":
        return -(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1
    return 0, 1 if dtype.kind == "bool" else 2**dtype.bits - 1


def _overflows(given: np.ndarray, values: np.ndarray, dtype: DType) -> np.ndarray:
    """Where a cast did more than round. A type without infinity saturates, or gives NaN."""
    assert dtype.grid is not None
    beyond = np.abs(given.real) / (1 + dtype.grid.rounding) > dtype.grid.max
    changed = (np.isnan(given) != np.isnan(values)) | (np.isinf(given) != np.isinf(values))
    return np.asarray(changed | (beyond & np.isfinite(values)))


def _special_values(dtype: DType) -> np.ndarray:
    """Those of NaN, the infinities, the zeros, the limits and the least step that the type has."""
    own = dtype.to_numpy()
    if dtype.grid is None:
        return np.array([*_limits(dtype), 0], own)
    wanted = np.array([math.nan, math.inf, -math.inf, -0.0, 0.0, *_limits(dtype), dtype.grid.step])
    with np.errstate(all="ignore"):
        values = wanted.astype(own)
        kept = values.astype(complex).real
    return values[(kept == wanted) | (np.isnan(kept) & np.isnan(wanted))]
