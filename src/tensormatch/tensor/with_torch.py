"""PyTorch's tensors inside a `Tensor`, and Tensors inside PyTorch's functions and modules."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils import _pytree
from torch.utils.hooks import BackwardHook

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.tensor import contraction, indexing, pytrees, rules, table
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.dispatch import Op, apply, data_of
from tensormatch.tensor.frameworks import BY_TYPE, Framework, Placement, is_device

_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_BY_DTYPE = {dtype: DTYPES[name] for name, dtype in _DTYPES.items()}


class _Torch(Framework):
    name = "torch"

    def operand(self, data: Any) -> Any:
        if not torch.is_grad_enabled() and data.requires_grad and _inside_custom_function():
            raise Error(
                "an autograd.Function cannot see through a Tensor, and would skip its backward: "
                "pass x.array to apply. To use names inside forward, wrap x.detach()"
            )
        return data

    def run(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = self.dtype(kwargs["dtype"])
        if op.name in ("to", "type", "view"):
            args = [self.dtype(arg) if _is_dtype_name(arg) else arg for arg in args]
        is_method = op.name in _METHODS and not op.places.get("input") and "out" not in kwargs
        if op.name == "polygamma_":
            return args[1].polygamma_(args[0])
        if is_method and args and isinstance(args[0], torch.Tensor):
            return getattr(args[0], op.name)(*args[1:], **kwargs)
        return _FUNCTIONS[op.name](*args, **kwargs)

    def dtype(self, spec: Any) -> Any:
        if isinstance(spec, torch.dtype):
            return spec
        name = dtype_of(spec).name
        if name not in _DTYPES:
            raise Error(f"PyTorch has no dtype {name}")
        return _DTYPES[name]

    def dtype_of(self, data: Any) -> DType:
        if data.dtype in _BY_DTYPE:
            return _BY_DTYPE[data.dtype]
        # Quantised and packed types are not element types, but still need a name and a width.
        return DType(str(data.dtype).removeprefix("torch."), "other", data.element_size() * 8)

    def strides(self, data: Any) -> tuple[int, ...] | None:
        return data.stride() if data.layout is torch.strided else None

    def placement(self, data: Any) -> Placement:
        return "device" if not data.is_cpu else "pinned" if data.is_pinned() else "host"

    def address(self, data: Any) -> int | None:
        return data.data_ptr() if data.layout is torch.strided and not data.is_meta else None

    def move(self, array: Any, device: Any) -> Any:
        return array if device is None else array.to(device)

    def to_numpy(self, array: Any) -> np.ndarray:
        dtype = self.dtype_of(array)
        if dtype.native:
            return array.numpy()
        return array.view(self.dtype(dtype.carrier)).numpy().view(dtype.to_numpy())

    def from_numpy(self, array: np.ndarray, device: Any = None) -> Any:
        dtype = dtype_of(array.dtype)
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        tensor = torch.from_numpy(array.view(dtype.carrier)).view(self.dtype(dtype))
        if device is None or tensor.is_contiguous():
            return self.move(tensor, device)
        # `to` closes gaps, so move the storage as it is.
        span = 1 + sum((n - 1) * step for n, step in zip(array.shape, tensor.stride(), strict=True))
        return tensor.as_strided((span,), (1,)).to(device).as_strided(array.shape, tensor.stride())

    def create(self, kind: str, shape: Shape, dtype: DType, device: Any, generator: Any) -> Any:
        options = {} if generator is None else {"generator": generator}
        return getattr(torch, kind)(shape, dtype=self.dtype(dtype), device=device, **options)

    def vmap(self, function: Callable[..., list[Any]], arrays: list[Any]) -> list[Any]:
        return torch.vmap(function)(*arrays)


def _inside_custom_function() -> bool:
    """Only there, and in inference mode, does PyTorch turn forward-mode gradients off."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_fwd_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


def _is_dtype_name(value: Any) -> bool:
    return isinstance(value, DType | np.dtype) or (
        isinstance(value, str) and not is_device(value) and not value.endswith("Tensor")
    )


FRAMEWORK = BY_TYPE[torch.Tensor] = BY_TYPE[torch.nn.Parameter] = _Torch()
BY_TYPE[torch.dtype] = BY_TYPE[torch.device] = BY_TYPE[torch.Size] = BY_TYPE[DType] = None

_ALL = table.OPS | table.IN_PLACE
_METHODS = {name for name in _ALL if hasattr(torch.Tensor, name)}
_FUNCTIONS = {
    name: getattr(torch if name in _METHODS or not hasattr(F, name) else F, name, None)
    for name in _ALL
}

_KEEPING = (
    "alpha_dropout avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool3d "
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d max_pool1d_with_indices "
    "max_pool2d_with_indices max_pool3d_with_indices batch_norm group_norm instance_norm "
    "layer_norm rms_norm local_response_norm normalize dropout1d dropout2d dropout3d celu elu "
    "selu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu6 "
    "softmin softplus softshrink softsign tanhshrink interpolate pad nan_to_num tril triu real "
    "imag logit empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
)
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss"


def _known_functions() -> dict[Any, Op]:
    """By identity, since a custom operator may share a name with one of PyTorch's."""
    ops = dict(_ALL)
    for rule, parameters, names in (
        (rules.keeps, "input", _KEEPING),
        (rules.unifies, "input", f"lerp logaddexp copysign xlogy rsub {_LOSSES}"),
        (contraction.convolves, "input weight", _CONVOLUTIONS),
        (contraction.embeds, "input weight", "embedding"),
        (indexing.indexes, "input", "__getitem__"),
        (indexing.assigns, "input", "__setitem__"),
    ):
        ops |= {name: Op(name, rule, parameters=parameters) for name in names.split()}
    for name in table.ARITHMETIC + table.COMPARISONS:
        ops[f"__{name}__"] = table.operator_op(name)[0]
    for name in table.ARITHMETIC:
        ops[f"__i{name}__"] = table.operator_op(name, in_place=True)[0]
    ops["swapaxes"] = Op("swapaxes", rules.transposes, parameters="input dim0=axis0 dim1=axis1")
    ops["polygamma_"] = Op("polygamma_", rules.keeps, in_place=True)
    known = {
        getattr(home, name): op
        for name, op in ops.items()
        for home in (torch, torch.Tensor, F)
        if callable(getattr(home, name, None))
    }
    del known[torch.embedding]  # Unlike the layer, it takes the weight first.
    return known


_KNOWN = _known_functions()


def call_function(cls: type, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return apply(_KNOWN.get(function, table.UNKNOWN), args, dict(kwargs), cls, function)


def register(cls: type) -> None:
    key = _pytree.GetAttrKey("array")
    _pytree.register_pytree_node(
        cls,
        lambda tensor: ([pytrees.leaf(tensor)], tensor.names),
        lambda leaves, names: pytrees.rebuild(cls, leaves, tuple(names)),
        flatten_with_keys_fn=lambda tensor: ([(key, pytrees.leaf(tensor))], tensor.names),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
    )
    if TensorBase in cls.__bases__:
        torch.serialization.add_safe_globals([cls])


def _seeing_through(setup: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A module attaches its backward hooks only to values that are a `torch.Tensor`."""

    @functools.wraps(setup)
    def attach(hook: Any, values: Any) -> Any:
        if isinstance(values, TensorBase):
            return attach(hook, (values,))[0]
        if not isinstance(values, tuple) or not any(isinstance(v, TensorBase) for v in values):
            return setup(hook, values)
        hooked = [
            assemble(type(old), new, old._names) if isinstance(old, TensorBase) else new
            for old, new in zip(values, setup(hook, tuple(map(data_of, values))), strict=True)
        ]
        return tuple(hooked) if type(values) is tuple else type(values)(*hooked)

    return attach


def _with_own_dtypes(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Layers pass ``input.dtype`` on, as in ``torch.zeros(n, dtype=input.dtype)``."""
    args, kwargs = _pytree.tree_map_only(DType, FRAMEWORK.dtype, (args, kwargs or {}))
    return function(*args, **kwargs)


BackwardHook.setup_input_hook = _seeing_through(BackwardHook.setup_input_hook)
BackwardHook.setup_output_hook = _seeing_through(BackwardHook.setup_output_hook)
DType.__torch_function__ = classmethod(_with_own_dtypes)  # type: ignore[attr-defined]
