"""Patches to PyTorch's internals, where it has no protocol for a wrapper such as `Tensor`.

They are installed when a Tensor first holds a `torch.Tensor`, and pass every other value through.
On a release whose compiler they do not fit, compiling a Tensor raises an error.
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
from torch.utils import hooks

from tensormatch.core.errors import Error
from tensormatch.core.import_hook import after_import
from tensormatch.tensor.base import TensorBase, assemble
from tensormatch.tensor.ops.dispatch import data_of
from tensormatch.tensor.ops.table import OPERATORS

SKIPPED_BACKWARD = (
    "an autograd.Function cannot see through a Tensor, and would skip its backward: "
    "pass x.array to apply. To use names inside forward, wrap x.detach()"
)

_COMPILER_VERSIONS = ((2, 11), (3, 0))
"""The first release whose compiler may be patched, and the first that may not."""

compiler_is_unsupported = False
"""Whether the compiler could not be patched. Tensors then refuse to be compiled."""

_installed = False
_classes: list[type] = []


def inside_custom_function() -> bool:
    """Whether the ``forward`` of an `autograd.Function` is running.

    Only there, and in inference mode, does PyTorch turn forward-mode gradients off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def install() -> None:
    """Install the patches, unless that is already done."""
    global _installed
    if _installed:
        return
    _installed = True
    after_import("torch._dynamo", _extend_compiler)
    hook = getattr(hooks, "BackwardHook", None)
    for name in ("setup_input_hook", "setup_output_hook"):
        if hasattr(hook, name):
            setattr(hook, name, _seeing_through(getattr(hook, name)))
    for cls in _classes:
        _silence_hook_warning(cls)


def add_class(cls: type) -> None:
    """Make the patches cover `Tensor` or a subclass of it, now or when they are installed."""
    if _installed:
        _silence_hook_warning(cls)
    else:
        _classes.append(cls)


def _silence_hook_warning(cls: type) -> None:
    """Hide a module's warning that this type of result skips its hooks, which now do run."""
    if hasattr(getattr(hooks, "BackwardHook", None), "setup_output_hook"):
        warnings.filterwarnings("ignore", f"For backward hooks to be called.*{re.escape(str(cls))}")


def _run_when_traced() -> None:
    """Have the compiler call these two functions while it traces, and leave them out of the graph.

    A program's first Tensor may be built inside a compiled function.
    """
    torch.compiler.assume_constant_result(install)
    torch.compiler.assume_constant_result(inside_custom_function)


after_import("torch._dynamo", _run_when_traced)


def _seeing_through(setup: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the setup of a module's backward hooks, which skips all but a `torch.Tensor`."""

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


def _extend_compiler() -> None:
    """Wrap the compiler's tracing of operators and of custom functions, if this release fits."""
    global compiler_is_unsupported
    compiler_is_unsupported = True  # Until all of this has worked.
    first, stop = _COMPILER_VERSIONS
    if not first <= torch.__version__ < stop:
        return
    variables = sys.modules["torch._dynamo.variables"]
    builtin, custom = variables.BuiltinVariable, variables.AutogradFunctionVariable
    # The wrappers run for every program that compiles, so check all that they rely on first.
    fits = (
        all(len(signature(f).parameters) == 4 for f in (builtin.call_function, custom.call_apply))
        and hasattr(variables.VariableTracker, "is_realized")
        and hasattr(variables.LazyVariableTracker, "peek_type")
    )
    if fits:
        builtin.call_function = _following_operators(builtin.call_function)
        custom.call_apply = _refusing_tensors(custom.call_apply)
        compiler_is_unsupported = False


def _following_operators(call_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the compiler's tracing of builtins, so that it calls a Tensor's own operators.

    It cannot trace ``@`` or ``~`` on a wrapper by itself. Worse, with a plain tensor on the right
    it swaps the operands, and computes ``x @ plain`` as ``plain @ x``.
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
    """Wrap the compiler's tracing of a custom `autograd.Function`, so that it refuses a Tensor.

    It would see no input that needs a gradient, and differentiate ``forward`` itself.
    """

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
