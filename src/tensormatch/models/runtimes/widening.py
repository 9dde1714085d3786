"""Runs a PyTorch module in float32 without copying it, and notes what may still have rounded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensormatch.core.paths import joined
from tensormatch.kernels.running.torch_widening import without_tf32
from tensormatch.models.runtimes.torch_models import computable, float_type, uncompiled

HALF = "keeps values in half precision"
_CUSTOM = "calls a custom kernel, which may round"
_WRITES = "overwrites its weights, which were rounded then"


class Event(NamedTuple):
    module: str
    """The innermost that was running."""
    weight: str | None = None
    """The name of one that it read."""
    doubt: str | None = None
    """What it did that float32 weights and inputs do not reach."""


class Widened(TorchFunctionMode):  # type: ignore[misc]
    """A module whose weights are rounded to the types that `other` has for them, then widened.

    Its paths and names are those after ``rename``.
    """

    other: "Widened"

    def __init__(self, model: nn.Module, rename: Callable[[str], str]) -> None:
        super().__init__()
        self.model, self.usual = model, float_type(model)
        named = ((uncompiled(path), module) for path, module in model.named_modules())
        self.modules = [(path and rename(path), module) for path, module in named]
        self.weights: dict[str, torch.Tensor] = {
            joined(path, key): tensor
            for path, module in self.modules
            for key, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }
        self.events: list[Event] = []
        self.ends: dict[str, int] = {}
        """For each module, how many events there had been when it last returned."""
        self._running: list[str] = []
        self._lent: WeakSet[torch.UntypedStorage] = WeakSet()
        """The memory of the widened parameters that still exist."""

    def wide(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        partner = self.other.weights.get(name)
        dtype = self.other.usual if partner is None else partner.dtype
        return (tensor.to(dtype) if dtype and dtype.is_floating_point else tensor).float()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Parameters are widened each time that they are read, so few exist at once."""
        with ExitStack() as stack:
            for path, module in self.modules:
                own = vars(module)
                stack.callback(own.update, {key: own[key] for key in ("_parameters", "_buffers")})
                buffers = {  # The model may write to these, so they have to last.
                    key: self.wide(joined(path, key), t) if _is_float(t) else t
                    for key, t in module._buffers.items()
                }
                own["_buffers"] = _Table(buffers, partial(self._read, path, False))
                own["_parameters"] = _Table(module._parameters, partial(self._read, path, True))
                enter = partial(self._enter, path)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.enter_context(without_tf32())
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._running and args and _writes(func) and _storage(args[0]) in self._lent:
            self.events.append(Event(self._running[-1], doubt=_WRITES))
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            result = func(*args, **kwargs or {})
        if self._running and any(map(_is_half, (result, *args))):
            self.events.append(Event(self._running[-1], doubt=HALF))
        elif self._running and _is_custom(func):
            self.events.append(Event(self._running[-1], doubt=_CUSTOM))
        return result

    def _enter(self, path: str, *_: Any) -> None:
        self._running.append(path)

    def _leave(self, *_: Any) -> None:
        self.ends[self._running.pop()] = len(self.events)

    def _read(self, path: str, widen: bool, key: str, tensor: Any) -> Any:
        running, self._running = self._running, []  # What follows is not the model's doing.
        try:
            if not _is_float(tensor):
                return tensor
            name = joined(path, key)
            if running and name in self.weights:
                self.events.append(Event(running[-1], weight=name))
            if widen and (storage := _storage(tensor := self.wide(name, tensor))) is not None:
                self._lent.add(storage)
            return tensor
        finally:
            self._running = running


class _Table(dict[str, Any]):
    """A module's parameters or buffers, each passed through ``read`` when it is looked up."""

    def __init__(self, table: dict[str, Any], read: Callable[[str, Any], Any]) -> None:
        super().__init__(table)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        return self._read(key, super().__getitem__(key))

    def items(self) -> Any:
        """`nn.Module.parameters` comes here, and with it the ``dtype`` of a Transformers model."""
        return ((key, self[key]) for key in self)


def _is_float(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and computable(tensor.dtype)


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _storage(value: Any) -> torch.UntypedStorage | None:
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.untyped_storage() if dense else None


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))


def _is_custom(func: Any) -> bool:
    """Triton's kernels, like all that take pointers, show only by asking for an address."""
    home = getattr(func, "__module__", None) or ""
    registered = home.startswith("torch._ops.") and home != "torch._ops.aten"
    return registered or func is torch.Tensor.data_ptr
