"""PyTorch's tensors inside a `Tensor`, and Tensors inside PyTorch's functions and modules."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils import _pytree

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.tensor.base import TensorBase
from tensormatch.tensor.frameworks import (
    BY_NAME,
    BY_TYPE,
    TORCH_KEYWORDS,
    Framework,
    Operation,
    Placement,
    is_device,
)
from tensormatch.tensor.interop import pytrees, torch_patches
from tensormatch.tensor.interop.torch_patches import SKIPPED_BACKWARD, inside_custom_function
from tensormatch.tensor.memory import span
from tensormatch.tensor.ops import contraction, indexing, rules, table
from tensormatch.tensor.ops.dispatch import Op, apply

_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_BY_DTYPE = {dtype: DTYPES[name] for name, dtype in _DTYPES.items()}


class _Torch(Framework):
    name = "torch"

    def extend(self) -> None:
        torch_patches.install()

    def operand(self, data: Any) -> Any:
        if not torch.is_grad_enabled() and data.requires_grad and inside_custom_function():
            raise Error(SKIPPED_BACKWARD)
        if torch_patches.compiler_is_unsupported and torch.compiler.is_compiling():
            raise Error(f"PyTorch {torch.__version__} cannot compile a Tensor safely; pass x.array")
        return data

    def run(self, op: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = self.dtype(kwargs["dtype"])
        if op.name in ("to", "type", "view"):
            args = [self.dtype(arg) if _is_dtype_name(arg) else arg for arg in args]
        at = op.places.get("input", len(args))
        if at == len(args) and "input" in kwargs:
            args.append(kwargs.pop("input"))
        out = kwargs.pop("out", None)
        if out is not None:
            # Given another dtype, each of PyTorch's functions casts or refuses in its own way.
            if _has_dtype_of(out, args[at : at + 1]):
                with suppress(TypeError):  # This form has no out=. A mistake raises again below.
                    return _FUNCTIONS[op.name](*args, **kwargs, out=out)
            return self.store(self.run(op, args, kwargs), out)
        if op.name in _REFUSING_NONE:
            kwargs = {TORCH_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            if dim is None:
                return _over_all_dims(op.name, *args, **kwargs)
            if op.name == "prod" and isinstance(dim, list | tuple):
                return _prod_over_dims(*args, **kwargs)
        if op.name == "dropout" and (generator := kwargs.pop("generator", None)) is not None:
            return _seeded_dropout(generator, *args, **kwargs)
        if at < len(args) and op.name in _RUN_AS_METHODS and isinstance(args[at], torch.Tensor):
            return getattr(args.pop(at), op.name)(*args, **kwargs)
        return _FUNCTIONS[op.name](*args, **kwargs)

    def resize(self, empty: Any, shape: Shape) -> None:
        empty.resize_(shape)

    def copy(self, destination: Any, values: Any) -> None:
        destination.copy_(values)

    def has_method(self, array: Any, name: str) -> bool:
        return name in _METHODS  # `torch.compile` cannot trace `callable`.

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
        # Quantized and packed types are not element types, but still need a name and a width.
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
        storage = tensor.as_strided((span(array.shape, tensor.stride()),), (1,))
        return storage.to(device).as_strided(array.shape, tensor.stride())

    def create(self, kind: str, shape: Shape, dtype: DType, device: Any, generator: Any) -> Any:
        options = {} if generator is None else {"generator": generator}
        return getattr(torch, kind)(shape, dtype=self.dtype(dtype), device=device, **options)

    def vmap(self, function: Callable[..., list[Any]], arrays: list[Any]) -> list[Any]:
        return torch.vmap(function)(*arrays)


def _over_all_dims(
    name: str, input: Any, dim: None = None, keepdim: bool = False, **options: Any
) -> Any:
    """Run a reduction with ``dim=None``, for which PyTorch has no overload or no ``keepdim``."""
    if name == "logsumexp":
        options["dim"] = tuple(range(input.ndim)) or 0
    result = getattr(input, name)(**options)
    return result.reshape((1,) * input.ndim) if keepdim else result


def _prod_over_dims(input: Any, dim: Any, keepdim: bool = False, **options: Any) -> Any:
    """PyTorch's ``prod`` takes only one dimension."""
    dims = tuple(dim) or tuple(range(input.ndim))
    for each in dims:
        input = input.prod(each, True, **options)
    return input if keepdim else input.squeeze(dims)


def _seeded_dropout(
    generator: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    """PyTorch's ``dropout`` draws only from the global generator."""
    if not training:
        return input
    factors = torch.empty_like(input).bernoulli_(1 - p, generator=generator) / (1 - p or 1)
    return input.mul_(factors) if inplace else input * factors


def _has_dtype_of(out: Any, inputs: list[Any]) -> bool:
    """Whether ``out`` is several tensors, or one with the type of the input."""
    return isinstance(out, tuple | list) or all(
        getattr(given, "dtype", out.dtype) == out.dtype for given in inputs
    )


def _is_dtype_name(value: Any) -> bool:
    return isinstance(value, DType | np.dtype) or (
        isinstance(value, str) and not is_device(value) and not value.endswith("Tensor")
    )


def _with_torch_dtypes(
    _: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Let PyTorch take a `DType`, as layers pass one on: ``torch.zeros(n, dtype=input.dtype)``."""
    args, kwargs = _pytree.tree_map_only(DType, BY_NAME["torch"].dtype, (args, kwargs or {}))
    return function(*args, **kwargs)


DType.__torch_function__ = classmethod(_with_torch_dtypes)  # type: ignore[attr-defined]
BY_NAME["torch"] = BY_TYPE[torch.Tensor] = BY_TYPE[torch.nn.Parameter] = _Torch()
BY_TYPE[torch.dtype] = BY_TYPE[torch.device] = BY_TYPE[torch.Size] = BY_TYPE[DType] = None

_METHODS = {name for name in dir(torch.Tensor) if callable(getattr(torch.Tensor, name, None))}
_RUN_AS_METHODS = _METHODS - {"relu"}  # Only its function takes inplace=.
_REFUSING_NONE = {
    "sum",
    "mean",
    "prod",
    "logsumexp",
    "median",
    "nanmedian",
    "min",
    "max",
    "squeeze",
}
_FUNCTIONS: dict[str, Any] = {
    name: getattr(torch if name in _RUN_AS_METHODS or not hasattr(F, name) else F, name, None)
    for name in table.ALL
}

_KEEPING = (
    "alpha_dropout avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool3d "
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d max_pool1d_with_indices "
    "max_pool2d_with_indices max_pool3d_with_indices batch_norm group_norm instance_norm "
    "layer_norm rms_norm local_response_norm normalize dropout1d dropout2d dropout3d celu elu "
    "selu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu6 "
    "softmin softplus softshrink softsign tanhshrink interpolate pad nan_to_num tril triu real "
    "imag logit expit empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
)
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss"


def _known_functions() -> dict[Any, Op]:
    """PyTorch's functions that have a name rule, by identity: a custom one may share a name."""
    ops = dict(table.ALL)
    for rule, parameters, names in (
        (rules.keeps, "input", _KEEPING),
        (rules.unifies, "input", f"lerp logaddexp copysign xlogy rsub {_LOSSES}"),
        (contraction.convolves, "input weight", _CONVOLUTIONS),
        (contraction.embeds, "input weight", "embedding"),
        (indexing.indexes, "input", "__getitem__"),
        (indexing.assigns, "input", "__setitem__"),
    ):
        ops |= {name: Op(name, rule, parameters=parameters) for name in names.split()}
    ops |= {f"__{name}__": op for name, op in table.OPERATORS.items()}
    ops["swapaxes"] = Op("swapaxes", rules.transposes, parameters="input dim0=axis0 dim1=axis1")
    ops["polygamma_"] = Op("polygamma_", rules.keeps, in_place=True)
    known = {
        getattr(home, name): op
        for name, op in ops.items()
        for home in (torch, torch.Tensor, F, torch.special)
        if callable(getattr(home, name, None))
    }
    known.pop(torch.embedding, None)  # Unlike the layer, it takes the weight first.
    return known


_KNOWN = _known_functions()


def call_function(cls: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is torch.equal or function is torch.Tensor.equal:
        return cls(args[0]).equal(*args[1:], **kwargs)
    # These two are wrappers, and `torch.compile` fails on a dict that it finds them in.
    wrapped = {"pow": "pow", "__floordiv__": "floor_divide"}.get(getattr(function, "__name__", ""))
    op = table.OPS[wrapped] if wrapped else _KNOWN.get(function, table.UNKNOWN)
    return apply(op, args, dict(kwargs), cls, function)


def register(cls: type) -> None:
    key = _pytree.GetAttrKey("array")
    _pytree.register_pytree_node(
        cls,
        lambda tensor: ([pytrees.leaf(tensor)], pytrees.context(tensor)),
        lambda leaves, names: pytrees.rebuild(cls, leaves, names),
        flatten_with_keys_fn=lambda tensor: (
            [(key, pytrees.leaf(tensor))],
            pytrees.context(tensor),
        ),
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
    )
    torch_patches.add_class(cls)
    if TensorBase in cls.__bases__:
        torch.serialization.add_safe_globals([cls])
