"""The places where PyTorch has no protocol for a wrapper, and is extended instead.

They are made once the class `Tensor` exists. None of them changes what happens to anything but a
`Tensor` or a `DType`, and each steps aside if a release has moved or changed what it wraps.
"""

import functools
import operator
import re
import sys
import warnings
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch.utils import _pytree, hooks

from tensormatch.core.dtypes import DType
from tensormatch.core.errors import Error
from tensormatch.core.import_hook import after_import
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.frameworks import framework_named
from tensormatch.tensor.ops.dispatch import data_of
from tensormatch.tensor.ops.table import OPERATORS

SKIPPED_BACKWARD = (
    "an autograd.Function cannot see through a Tensor, and would skip its backward: "
    "pass x.array to apply. To use names inside forward, wrap x.detach()"
)

compiler_has_moved = False
"""Whether the compiler could not be extended. Tensors then refuse to be compiled."""


def inside_custom_function() -> bool:
    """Only there, and in inference mode, does PyTorch turn forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def install() -> None:
    DType.__torch_function__ = classmethod(_with_own_dtypes)  # type: ignore[attr-defined]
    after_import("torch._dynamo", _extend_compiler)
    for name in ("setup_input_hook", "setup_output_hook"):
        setattr(hooks.BackwardHook, name, _seeing_through(getattr(hooks.BackwardHook, name)))


def silence_hook_warning(cls: type) -> None:
    """A module warns that such a result defeats its backward hooks, which is no longer so."""
    warnings.filterwarnings("ignore", f"For backward hooks to be called.*{re.escape(str(cls))}")


def _seeing_through(setup: Callable[..., Any]) -> Callable[..., Any]:
    """A module attaches its backward hooks only to values that are a `torch.Tensor`."""

    @functools.wraps(setup)
    def attach(hook: Any, *args: Any, **kwargs: Any) -> Any:
        values = args[0] if args else None
        if isinstance(values, TensorBase):
            return attach(hook, (values,), *args[1:], **kwargs)[0]
        if not isinstance(values, tuple) or not any(isinstance(v, TensorBase) for v in values):
            return setup(hook, *args, **kwargs)
        arrays = setup(hook, tuple(map(data_of, values)), *args[1:], **kwargs)
        hooked = [
            assemble(type(old), new, old._names) if isinstance(old, TensorBase) else new
            for old, new in zip(values, arrays, strict=True)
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
    global compiler_has_moved
    compiler_has_moved = True  # Until all of this has worked.
    variables = sys.modules["torch._dynamo.variables"]
    builtin, custom = variables.BuiltinVariable, variables.AutogradFunctionVariable
    # The wrappers run for every program that compiles, so check all that they rely on first.
    fits = (
        all(len(signature(f).parameters) == 4 for f in (builtin.call_function, custom.call_apply))
        and hasattr(variables.VariableTracker, "is_realized")
        and hasattr(variables.LazyVariableTracker, "peek_type")
    )
    if fits:
        torch.compiler.assume_constant_result(inside_custom_function)
        builtin.call_function = _following_operators(builtin.call_function)
        custom.call_apply = _refusing_tensors(custom.call_apply)
        compiler_has_moved = False


def _following_operators(call_function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler cannot trace ``@`` or ``~`` on a wrapper. Worse, with a plain tensor on the
    right it swaps the operands, and computes ``x @ plain`` as ``plain @ x``.
    """
    methods = {getattr(operator, f"__{name}__"): f"__{name}__" for name in (*OPERATORS, "invert")}
    methods[operator.imatmul] = "__matmul__"

    def trace(builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        method = methods.get(getattr(builtin, "fn", None))
        if method is not None and args and _is_tensor(args[0]):
            result = args[0].call_method(tx, method, list(args[1:]), kwargs)
            if getattr(result, "value", None) is not NotImplemented:
                return result
        return call_function(builtin, tx, args, kwargs)

    return trace


def _refusing_tensors(call_apply: Callable[..., Any]) -> Callable[..., Any]:
    """Seeing no input that needs a gradient, the compiler would differentiate ``forward``."""

    def trace(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(map(_is_tensor, [*args, *kwargs.values()])):
            raise Error(SKIPPED_BACKWARD)
        return call_apply(function, tx, args, kwargs)

    return trace


def _is_tensor(variable: Any) -> bool:
    # Looking closer at a variable that the compiler has not needed yet would add a guard.
    kind = (
        getattr(variable, "value_type", object) if variable.is_realized() else variable.peek_type()
    )
    return isinstance(kind, type) and issubclass(kind, TensorBase)
