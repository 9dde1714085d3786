"""`Runner`, the little that `check_kernel` needs of a backend, and what it passes to and fro."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensormatch.backends.members import holds_arrays, members
from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.paths import joined
from tensormatch.core.view import Array
from tensormatch.kernels.constants import Holdings
from tensormatch.kernels.memory.guarded import Filler, Placement
from tensormatch.tensor.frameworks import Framework, is_array
from tensormatch.tensor.tensor import Tensor

Arrays = dict[str, Array]
"""Arrays by path. An input's path is its label, followed by its keys if it is a container."""

_DEEPEST = 100


class Call(NamedTuple):
    """What a kernel or a reference is called with."""

    arrays: Arrays
    """The function's own copies, which it may overwrite."""
    arguments: Callable[[Arrays], list[Any]]
    """Puts such arrays in their places among the other inputs."""
    dtype: DType
    """The case's type, to which a module's weights are cast."""
    wide: DType | None
    """The type in which to compute instead, whatever casts the function has."""
    weights: dict[str, np.ndarray]
    """Values that replace those of a module's weights, by the names in its `Holdings`."""
    mutable: list[str]
    """The paths of the arrays that count as outputs."""
    mutated: Callable[[list[Any]], dict[str, Any]]
    """Finds those in the arguments after a call, which may have put others in a container."""
    differentiated: list[str] | None
    """The paths whose gradients are wanted, besides a module's; ``None`` for no backward pass."""
    unreturned: list[str]
    """The mutable paths whose new values the reference leaves beside those that it returns."""
    upstream: Callable[[dict[str, Shape]], Arrays]
    """The gradients to feed to outputs of these shapes, but for those that options leave out."""
    saved_error: float = 0.0
    """The relative error that `blurred` gives the tensors saved for the backward pass."""


class Outputs(NamedTuple):
    """What one call gave, each by path."""

    returned: dict[str, Any]
    mutated: Arrays
    gradients: Arrays
    weights: Arrays
    """A module's parameters, under the paths that their gradients have."""
    detached: bool = False
    """Whether gradients were wanted, and autograd could reach no output."""
    overwrote_upstream: bool = False
    """Whether the backward pass changed a gradient that it was given."""


class Runner(ABC):
    """A backend. It holds values as arrays of its framework, or of NumPy if that is quicker."""

    has_strides = True
    """Whether a kernel sees strides and addresses, so that its inputs' memory is worth varying."""

    def __init__(self, framework: Framework, device: Any) -> None:
        self.framework = framework
        self.device = device

    @property
    def has_buffers(self) -> bool:
        """Whether both sides have a module's buffer in common, which a run may overwrite."""
        return False

    @abstractmethod
    def call(self, function: Callable[..., Any], call: Call) -> Outputs:
        """Run a function, and its backward pass if that is wanted."""

    @abstractmethod
    def own_dtype(self, dtype: DType) -> Any:
        """The framework's object for a type."""

    def holdings(self, function: Callable[..., Any]) -> Holdings:
        """The weights of a function, if it is a module."""
        return Holdings([], 0)

    def borrowed(self, run: Callable[[], object]) -> Holdings | None:
        """What a function holds, by what it reads in ``run``, if the other side is a module.

        From then on, a kernel answers for the gradients and updates of what it computes from.
        """
        return None

    def taken(self, value: Any) -> Array | None:
        """An input's values as this runner holds them, or ``None`` if it is no array of its own."""
        if type(value) is not np.ndarray:
            return None
        dtype = dtype_of(value.dtype)
        return value if dtype.kind != "other" and dtype.bits >= 8 else None

    def dtype_of(self, array: Array) -> DType:
        return dtype_of(array.dtype)

    def from_host(self, values: np.ndarray, beside: Array | None = None) -> Array:
        """NumPy's values on the runner's device, or on that of the array ``beside``."""
        return values

    def moved(self, array: Array) -> Array:
        """An array of the runner's on its device."""
        return array

    def joined(self, first: Array, second: Array) -> Array:
        return np.concatenate([first, second])

    def cast(self, array: Array, dtype: DType) -> Array:
        """A copy in this type."""
        return np.array(array, dtype.to_numpy())

    def snapshot(self, output: Any) -> Any:
        """A copy of an output that no later run can overwrite."""
        return output.copy("K") if isinstance(output, np.ndarray) else output

    def placement(self, array: Array) -> Placement | None:
        """The strides of an array, if they are not row-major and a copy can have them."""
        strides = self.framework.strides(array) or ()
        return None if array.flags.c_contiguous or min(strides) < 0 else Placement(strides)

    def device_of(self, array: Array) -> Any:
        return None

    def write(self, destination: Array, values: Array) -> None:
        destination[...] = values

    def same_bits(self, one: Array, other: Array) -> bool:
        bits = f"u{one.itemsize}" if one.itemsize <= 8 else f"V{one.itemsize}"
        return one.dtype == other.dtype and np.array_equal(one.view(bits), other.view(bits))

    @contextmanager
    def watching(self, filler: Filler) -> Iterator[list[str]]:
        """Poison what a kernel allocates. Yields a list that gets a line for each stray write."""
        yield []

    def draws(self, dtype: DType, narrow_run: Callable[[], object]) -> bool:
        """Whether wide runs of cases in ``dtype`` have drawn random numbers that depend on a type.

        If so, ``narrow_run`` shows those types, once, and later wide runs draw the same numbers.
        """
        return False

    def wait(self) -> None:  # noqa: B027
        """Let queued work finish, so that its errors are raised here."""


def is_computable(dtype: DType) -> bool:
    """Whether a type is one that code computes in, rather than one that it quantizes to."""
    return dtype.kind == "float" and dtype.bits >= 16


def widened_type(dtype: DType, wide: DType | None) -> DType:
    """The type that an array of ``dtype`` gets in a run in ``wide``."""
    if wide is not None and dtype.name == "complex64" and wide.bits == 64:
        return DTYPES["complex128"]
    return wide if wide is not None and is_computable(dtype) and dtype.bits < wide.bits else dtype


def blurred(array: Array, error: float, xp: Any) -> Array:
    """An array with erratic relative errors, as if rounded. Equal values stay equal.

    The value 1 gets the largest error, since it is where a saturated softmax cancels exactly.
    """
    return array * (1 + error * xp.nan_to_num(xp.cos(1e7 * (array - 1))))


def weight_types(weights: Iterable[tuple[DType, int]], dtype: DType) -> dict[DType, DType]:
    """The cast that puts a module in ``dtype``, from the type and size of each of its weights.

    Only the most common type changes, so a float32 norm in a bfloat16 module stays as it is.
    """
    sizes: Counter[DType] = Counter()
    for own, size in weights:
        sizes[own] += size if is_computable(own) else 0
    usual = max(+sizes, key=sizes.__getitem__, default=None)
    return {} if usual is None else {usual: dtype}


def flattened(output: Any, path: str = "", depth: int = 0) -> dict[str, Any]:
    """The arrays and other values in what a function returned, by path. ``None`` is left out."""
    if isinstance(output, Tensor):
        output = output.array
    if output is None:
        return {}
    if depth == _DEEPEST:
        raise Error(f"an output nests over {_DEEPEST} deep, or holds itself")
    held = None if is_array(output) else members(output)
    if held is None:
        return {path: output}
    found: dict[str, Any] = {}
    arrays = [pair for pair in held.extras if "@" not in pair[0] and holds_arrays(pair[1])]
    for key, item in (*held.items, *held.attributes, *arrays):
        found |= flattened(item, joined(path, key), depth + 1)
    return found


def parameter_path(name: str, call: Call) -> str:
    """The path of a module's parameter among the gradients, apart from any input of that name."""
    return joined("module", name) if name in call.arrays else name
