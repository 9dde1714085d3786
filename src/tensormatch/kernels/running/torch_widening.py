"""Runs PyTorch code in a wider float type, whatever casts and narrow weights it has."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tensormatch.kernels.running.torch_tf32 import without_tf32

_FLOATS = torch.float16, torch.bfloat16, torch.float32
_aten = torch.ops.aten
_DRAWING = {
    getattr(_aten, name)
    for name in (
        "rand",
        "rand_like",
        "randn",
        "randn_like",
        "uniform_",
        "normal",
        "normal_",
        "exponential_",
        "bernoulli",
        "multinomial",
    )
}
"""The operations whose random numbers depend on the type, even from the same seed."""


@dataclass
class Draws:
    """The random numbers of some code, which a wide run has to draw in the same types."""

    types: list[torch.dtype] = field(default_factory=list)
    """The type of each draw, in order, as `NotingDraws` saw them."""
    seen: bool = False
    """Whether a wide run has drawn any."""


@contextmanager
def widened(
    dtype: torch.dtype, half: torch.dtype = torch.bfloat16, draws: Draws | None = None
) -> Iterator[None]:
    """Compute in ``dtype``, float32 or float64, wherever the code would use a narrower float.

    Casts and new tensors get ``dtype``, and narrow operands are widened one operation at a time,
    so a module needs no copy. Float8 is left alone, because a cast to it is a quantization and
    not a rounding. Autocast and TF32 are off, and compiled functions run eagerly.

    Args:
        dtype: The wide type. To get a tensor's gradient in it, widen that tensor beforehand.
        half: The type that is meant where the code reads a float's bits as a 16-bit integer.
        draws: The types in which to draw random numbers, which are then widened.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(uncompiled())
        stack.enter_context(without_tf32())
        stack.enter_context(_Widening(dtype, half, draws or Draws()))
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code eagerly. What Dynamo meets under a dispatch mode stays uncompiled."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class EagerMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that does not import Dynamo, which takes seconds, to hide from it."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class NotingDraws(EagerMode):
    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._types = draws.types

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _is_draw(func):
            self._types.append((result if result.is_floating_point() else args[0]).dtype)
        return result


class _Widening(EagerMode):
    def __init__(self, dtype: torch.dtype, half: torch.dtype, draws: Draws) -> None:
        super().__init__()
        self._draws, self._turns = draws, count()
        self._dtype = dtype
        self._wider = {narrow: dtype for narrow in _FLOATS if narrow.itemsize < dtype.itemsize}
        if dtype is torch.float64:
            self._wider[torch.complex64] = torch.complex128
        self._by_width = {2: half, 4: torch.float32}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_draw(func):
            self._draws.seen = True
            if self._draws.types:
                return self._drawn(func, args, kwargs)
        if func is _aten.view.dtype:
            return self._bits(*args)
        if getattr(func, "is_view", False) or torch.Tag.inplace_view in getattr(func, "tags", ()):
            return func(*args, **kwargs)  # A view must stay one of the same memory.
        if func in (_aten._softmax.default, _aten._log_softmax.default):
            args = *args[:2], False  # The last asks for float32 from a half type.

        copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return self._wider.get(value, value)
            if not isinstance(value, torch.Tensor) or value.dtype not in self._wider:
                return value
            if id(value) not in copies:
                copies[id(value)] = value, value.to(self._wider[value.dtype])
            return copies[id(value)][1]

        wide_args, wide_kwargs = tree_map(widen, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        if not copies:
            return result
        written = [copies[id(t)] for t in _written(func, args, kwargs) if id(t) in copies]
        originals = {id(wide): narrow.copy_(wide) for narrow, wide in written}
        return tree_map(lambda value: originals.get(id(value), value), result)

    def _drawn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own = self._draws.types[next(self._turns) % len(self._draws.types)]

        def narrow(value: Any) -> Any:
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(own) if is_float else value

        if any(parameter.name == "dtype" for parameter in func._schema.arguments):
            kwargs = kwargs | {"dtype": own}
        narrow_args, narrow_kwargs = tree_map(narrow, (args, kwargs))
        result = func(*narrow_args, **narrow_kwargs)
        for written in _written(func, args, kwargs):
            return written.copy_(result)
        return result.to(self._wider.get(result.dtype, result.dtype))

    def _bits(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Code that reads a float's bits expects those of the type that it asked for."""
        if tensor.dtype is self._dtype:
            tensor = tensor.to(self._by_width.get(dtype.itemsize, tensor.dtype))
        return tensor.view(dtype)


def _is_draw(func: Any) -> bool:
    return getattr(func, "overloadpacket", None) in _DRAWING


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """The arguments that an operation overwrites."""
    parameters = func._schema.arguments if hasattr(func, "_schema") else ()
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    for parameter in parameters:
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            value = given.get(parameter.name)
            yield from value if isinstance(value, list | tuple) else [value]
