"""What every run of PyTorch code needs: its own inputs, hooks, and everything put back after."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from tensormatch.backends import view_of
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.paths import joined, uncompiled_path
from tensormatch.core.view import View
from tensormatch.kernels.running.generators import forked_generators
from tensormatch.kernels.running.torch_state import restored
from tensormatch.kernels.running.torch_tf32 import without_tf32

Change = Callable[[str, Tensor], Tensor]
Hook = Callable[[str, Any], Any]
"""Takes a module's path and its arguments or its result, and returns them or their replacement."""


def modules_of(root: nn.Module) -> dict[str, nn.Module]:
    """The modules by their paths, as if none were compiled."""
    return {uncompiled_path(path): module for path, module in root.named_modules()}


def is_compiled(module: nn.Module) -> bool:
    return (
        is_instance(module, "torch._dynamo", "OptimizedModule")
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


@contextmanager
def running(root: nn.Module | None, grad: bool = False) -> Iterator[None]:
    """Leaves the module and the generators as they were, and refuses a run that is random.

    TF32 is off, since its noise would pass for a fault of each layer that has it on one side only.
    """
    modules = dict(root.named_modules()) if root is not None else {}
    for path, module in modules.items():
        _require_repeatable(path or "the model", module)
    with (
        restored(modules.values()),
        forked_generators(device_of(root)) as drew,
        torch.set_grad_enabled(grad),
        without_tf32(),
    ):
        yield
        trained = [m for m in modules.values() if not is_instance(m, "torch.fx", "GraphModule")]
        if drew() and any(module.training for module in trained):
            raise Error(
                "the model drew random numbers in training mode, as dropout does, so no two runs "
                "would agree; call model.eval() first"
            )


def _require_repeatable(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise Error(f"{name} has no weights yet; run the model once first")
    if module.training and isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
        raise Error(
            f"{name} is a Dropout in training mode, so no two runs would agree; "
            "call model.eval() first"
        )


@contextmanager
def hooked(root: nn.Module, entering: Hook, leaving: Hook) -> Iterator[None]:
    """``entering`` gets one dict of all the arguments, the positional ones under their numbers."""
    with ExitStack() as stack:
        for path, module in modules_of(root).items():
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript runs no hooks.
                before = partial(_before, entering, path)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(_after, leaving, path)))
        yield


def _before(hook: Hook, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    given = {**dict(enumerate(args)), **kwargs}
    changed = hook(path, given)
    if changed is given:
        return None
    return tuple(changed[place] for place in range(len(args))), {k: changed[k] for k in kwargs}


def _after(hook: Hook, path: str, module: nn.Module, args: Any, output: Any) -> Any:
    return hook(path, output)


def each_tensor(value: Any, change: Change, path: str = "") -> Any:
    """``value`` with its dense tensors changed. A container is copied only if one of them is new.

    Other objects, such as caches, are left alone, since the model relies on their identity.
    """
    if isinstance(value, Tensor):
        return change(path, value) if is_dense(value) else value
    if isinstance(value, tuple | list):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, MutableMapping):
        items = list(value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return value
    changed = {key: each_tensor(item, change, joined(path, key)) for key, item in items}
    if all(changed[key] is item for key, item in items):
        return value
    return _rebuilt(value, changed)


def _rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    if hasattr(container, "_fields"):
        return type(container)(**items)
    if isinstance(container, tuple | list):
        return type(container)(items.values())
    rebuilt = copy.copy(container)
    for key, item in items.items():
        if isinstance(container, MutableMapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def tensors_in(value: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    each_tensor(value, found.setdefault)
    return found


def is_dense(tensor: Tensor) -> bool:
    """Whether it simply holds its values, in memory of its own."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def to_tensor(view: View) -> Tensor:
    """The values on the host. The result may share the view's memory, and must not be written."""
    values = view.read()
    if not values.flags.writeable or min(values.strides, default=0) < 0:
        values = values.copy()
    return torch.from_numpy(values).view(getattr(torch, view.dtype.name))


def device_of(root: nn.Module | None) -> torch.device | None:
    tensors = chain(root.parameters(), root.buffers()) if root is not None else ()
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def own_inputs(inputs: Any, root: nn.Module | None, dtype: torch.dtype | None = None) -> Any:
    """Copies on the module's device, which it may overwrite, or append to as it does to a cache.

    Floats are cast to ``dtype``, if that is given.
    """
    device = device_of(root)

    def own(value: Any) -> Any:
        is_foreign = isinstance(value, np.ndarray) or is_instance(value, "jax", "Array")
        if is_foreign and root is not None and (view := view_of(value)):
            value = to_tensor(view)
        if isinstance(value, Tensor):
            cast = dtype if is_computable(value.dtype) else None
            return value.detach().to(device, cast, copy=True)
        return value if callable(value) else copy.deepcopy(value)

    return tree_map(own, dict(inputs) if isinstance(inputs, Mapping) else inputs)


def float_type(root: nn.Module) -> torch.dtype | None:
    """The float type that most of the weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for weight in root.parameters():
        if not isinstance(weight, nn.UninitializedParameter):
            sizes[weight.dtype] += weight.numel()
    return max(filter(is_computable, sizes), key=sizes.__getitem__, default=None)


def is_computable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1
