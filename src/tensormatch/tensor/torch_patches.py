"""The places where PyTorch has no protocol for a wrapper, and is extended instead.

None of them changes what happens to anything but a `Tensor` or a `DType`.
"""

import functools
import operator
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.hooks import BackwardHook

from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.dispatch import data_of
from tensormatch.tensor.frameworks import framework_named
from tensormatch.tensor.imports import after_import
from tensormatch.tensor.table import OPERATORS

SKIPPED_BACKWARD = (
    "an autograd.Function cannot see through a Tensor, and would skip its backward: "
    "pass x.array to apply. To use names inside forward, wrap x.detach()"
)


def inside_custom_function() -> bool:
    """Only there, and in inference mode, does PyTorch turn forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def install() -> None:
    BackwardHook.setup_input_hook = _seeing_through(BackwardHook.setup_input_hook)
    BackwardHook.setup_output_hook = _seeing_through(BackwardHook.setup_output_hook)
    DType.__torch_function__ = classmethod(_with_own_dtypes)  # type: ignore[attr-defined]
    after_import("torch._dynamo", _extend_compiler)


def silence_hook_warning(cls: type) -> None:
    """A module warns that such a result defeats its backward hooks, which is no longer so."""
    warnings.filterwarnings("ignore", f"For backward hooks to be called.*{re.escape(str(cls))}")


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
        return getattr(values, "_make", tuple)(hooked)

    return attach


def _with_own_dtypes(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Layers pass ``input.dtype`` on, as in ``torch.zeros(n, dtype=input.dtype)``."""
    args, kwargs = _pytree.tree_map_only(
        DType, framework_named("torch").dtype, (args, kwargs or {})
    )
    return function(*args, **kwargs)


def _extend_compiler() -> None:
    """These are the compiler's insides, so each is left alone if a release has moved it."""
    variables = sys.modules.get("torch._dynamo.variables")
    torch.compiler.assume_constant_result(inside_custom_function)
    for name, method, extend in (
        ("BuiltinVariable", "call_function", _following_operators),
        ("AutogradFunctionVariable", "call_apply", _refusing_tensors),
    ):
        owner = getattr(variables, name, None)
        if hasattr(owner, method):
            setattr(owner, method, extend(getattr(owner, method)))


def _following_operators(call_function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler cannot trace ``@`` or ``~`` on a wrapper. Worse, with a plain tensor on the
    right it swaps the operands, and computes ``x @ plain`` as ``plain @ x``.
    """
    methods = {getattr(operator, f"__{name}__"): f"__{name}__" for name in (*OPERATORS, "invert")}
    methods[operator.imatmul] = "__matmul__"

    def trace(builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        method = methods.get(builtin.fn)
        if method is not None and args and _is_tensor(args[0]):
            result = args[0].call_method(translator, method, list(args[1:]), kwargs)
            if getattr(result, "value", None) is not NotImplemented:
                return result
        return call_function(builtin, translator, args, kwargs)

    return trace


def _refusing_tensors(call_apply: Callable[..., Any]) -> Callable[..., Any]:
    """Seeing no input that needs a gradient, the compiler would differentiate ``forward``."""

    def trace(function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(map(_is_tensor, [*args, *kwargs.values()])):
            raise Error(SKIPPED_BACKWARD)
        return call_apply(function, translator, args, kwargs)

    return trace


def _is_tensor(variable: Any) -> bool:
    # Looking closer at a variable that the compiler has not needed yet would add a guard.
    kind = (
        getattr(variable, "value_type", object) if variable.is_realized() else variable.peek_type()
    )
    return isinstance(kind, type) and issubclass(kind, TensorBase)
