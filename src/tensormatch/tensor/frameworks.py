"""The adapters for the frameworks whose arrays a `Tensor` can hold, and how to find an array's.

NumPy's is here. PyTorch's and JAX's are in ``interop/``, and add themselves to the tables below
when they load, which is never before their framework does.
"""

from collections.abc import Callable
from importlib import import_module
from types import EllipsisType, NoneType
from typing import Any, Literal, Protocol

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.view import View

Placement = Literal["host", "pinned", "device"]

TORCH_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_GENERALITY = {"bool": 0, "int": 1, "uint": 1, "float": 2, "complex": 3}
"""As in PyTorch, a result can be written to a type of its own kind or of a more general one."""
_DEVICES = ("cpu", "cuda", "gpu", "tpu", "meta", "mps", "xpu")


class Operation(Protocol):
    """What a framework needs to know about an operation to run it. See `Op`."""

    name: str
    in_place: bool
    places: dict[str, int]
    portable: Any


class Framework:
    """NumPy's adapter, and the base class of the other frameworks' adapters."""

    name = "numpy"
    xp: Any = np

    def extend(self) -> None:
        """Install the patches that Tensors need. Called whenever a Tensor takes an array."""

    def operand(self, data: Any) -> Any:
        """The array to compute with."""
        return data

    def writable(self, data: Any) -> Any:
        """The array to change in place."""
        return data

    def run(self, op: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Carry out an operation that is spelled as in PyTorch."""
        if not kwargs and not op.in_place:
            return op.portable(self.xp, *args)
        kwargs = {TORCH_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = self.dtype(kwargs["dtype"])
        out = args[op.places["input"]] if op.in_place else kwargs.pop("out", None)
        result = op.portable(self.xp, *args, **kwargs)
        return result if out is None else self.store(result, out, op.in_place)

    def store(self, result: Any, out: Any, in_place: bool = False) -> Any:
        """Write a result, or each of several, into ``out``."""
        pairs = zip(out, result, strict=True) if isinstance(out, tuple | list) else [(out, result)]
        for destination, values in pairs:
            if not in_place and 0 in destination.shape:  # As in PyTorch: out=empty(0).
                self.resize(destination, values.shape)
            # A fill gives one value for all, but `out=` would hide a mistake by broadcasting.
            if values.ndim > destination.ndim if in_place else values.shape != destination.shape:
                given, room = tuple(values.shape), tuple(destination.shape)
                raise Error(f"a result of shape {given} does not fit {room}")
            made, kept = self.dtype_of(values), self.dtype_of(destination)
            if _GENERALITY.get(made.kind, 0) > _GENERALITY.get(kept.kind, 3):
                raise Error(f"a result of {made} cannot be written to {kept}")
            self.copy(destination, values)
        return out

    def resize(self, empty: Any, shape: Shape) -> None:
        """Give an array without values a new shape in place, if it can take one."""
        if empty.flags.owndata:
            empty.resize(shape, refcheck=False)

    def copy(self, destination: Any, values: Any) -> None:
        """Write values into an array, and cast them to its type."""
        np.copyto(destination, values, "unsafe")

    def has_method(self, array: Any, name: str) -> bool:
        return callable(getattr(array, name))

    def dtype(self, spec: Any) -> Any:
        """This framework's own spelling of a dtype."""
        return dtype_of(spec).to_numpy()

    def dtype_of(self, data: Any) -> DType:
        return dtype_of(data.dtype)

    def strides(self, data: Any) -> tuple[int, ...] | None:
        return tuple([stride // (data.itemsize or 1) for stride in data.strides])

    def placement(self, data: Any) -> Placement:
        return "host"

    def address(self, data: Any) -> int | None:
        return data.__array_interface__["data"][0]

    def move(self, array: Any, device: Any) -> Any:
        if device is not None and str(device) != "cpu":
            raise Error(f"a NumPy array cannot be on {device!r}; use backend='torch' or 'jax'")
        return array

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Any:
        """The same values, with the same strides where the framework has any."""
        return self.move(array, device)

    def create(self, kind: str, shape: Shape, dtype: DType, device: Any, generator: Any) -> Any:
        """A new array. ``kind`` is ``empty``, ``zeros``, ``ones``, ``rand`` or ``randn``."""
        own = self.dtype(dtype)
        if kind == "randn":
            array = self.draw("standard_normal", (), shape, generator).astype(own)
        elif kind == "rand":
            array = self.draw("uniform", (), shape, generator).astype(own)
            array = self.xp.where(array < 1, array, 0).astype(own)  # Rounding can reach 1.
        else:
            array = getattr(self.xp, kind)(shape, own)
        return self.move(array, device)

    def draw(self, distribution: str, parameters: Any, shape: Shape, generator: Any) -> Any:
        """Random values from ``generator``, or else from the state that `np.random.seed` sets."""
        source = np.random if generator is None else generator
        return getattr(source, distribution)(*parameters, size=shape)

    def vmap(self, function: Callable[..., list[Any]], arrays: list[Any]) -> list[Any]:
        """``function`` over the first dimension of all ``arrays``."""
        if not len(arrays[0]):
            raise Error("NumPy cannot map over an empty dimension: the result's shape is unknown")
        rows = [function(*[array[at, ...] for array in arrays]) for at in range(len(arrays[0]))]
        return [np.stack(column) for column in zip(*rows, strict=True)]


class _Lazy(Framework):
    """The adapter for a `View` of a file or a blocked layout. It computes on a decoded copy."""

    def operand(self, data: View) -> np.ndarray:
        return np.array(data.read().view(data.dtype.to_numpy()))

    def writable(self, data: View) -> Any:
        raise Error("lazy or blocked data cannot be changed in place; clone() it first")

    def strides(self, data: View) -> tuple[int, ...] | None:
        return data.strides

    def placement(self, data: View) -> Placement:
        return "host" if data.device == "cpu" else "device"

    def address(self, data: View) -> int | None:
        return None if data.data is None else framework_of(data.data).address(data.data)


NUMPY, LAZY = Framework(), _Lazy()

BY_NAME = {"numpy": NUMPY}
BY_TYPE: dict[type, Framework | None] = {np.ndarray: NUMPY}
"""The adapter for each type seen. Common types start here, as an addition recompiles graphs."""
BY_TYPE |= dict.fromkeys(
    (bool, int, float, complex, str, slice, tuple, list, NoneType, EllipsisType)
)


def find_framework(value: Any) -> Framework | None:
    """The framework of an array, or ``None`` for anything else."""
    kind = type(value)
    if kind not in BY_TYPE:
        BY_TYPE[kind] = _recognize(value)
    return BY_TYPE[kind]


def framework_of(data: Any) -> Framework:
    """The adapter for what a Tensor holds. A pytree's placeholder is treated as NumPy's."""
    return BY_TYPE.get(type(data)) or find_framework(data) or NUMPY


def framework_named(name: str) -> Framework:
    """The adapter for ``"numpy"``, ``"torch"`` or ``"jax"``. This imports the framework."""
    if name in BY_NAME:
        return BY_NAME[name]
    if name not in ("torch", "jax"):
        raise Error(f"unknown backend {name!r}; the backends are numpy, torch and jax")
    try:
        import_module(name)
    except ImportError as error:
        raise Error(f"the backend {name!r} is not installed: pip install {name}") from error
    import_module(f"tensormatch.tensor.interop.with_{name}")
    return BY_NAME[name]


def is_array(value: Any) -> bool:
    return find_framework(value) is not None


def is_device(value: Any) -> bool:
    return hasattr(value, "platform") or str(value).partition(":")[0] in _DEVICES


def _recognize(value: Any) -> Framework | None:
    if isinstance(value, View):
        return LAZY
    if isinstance(value, (np.ndarray, np.generic)):  # `torch.compile` cannot trace `|` here.
        return NUMPY
    if is_instance(value, "torch", "Tensor"):
        return framework_named("torch")
    if is_instance(value, "jax", "Array"):
        return framework_named("jax")
    return None
