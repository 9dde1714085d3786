"""The rules of `torch.testing.assert_close`. Both functions take its arguments."""

from collections import OrderedDict
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch.testing._comparison import default_tolerances

from tensormatch.backends import view_of
from tensormatch.core.dtypes import dtype_of
from tensormatch.pytest_plugin.margin import surely_passes

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_USUAL = _FLOATS | _INTEGERS | {torch.complex64, torch.complex128}
_FLAGS = {
    "allow_subclasses": True,
    "equal_nan": False,
    "check_device": True,
    "check_dtype": True,
    "check_layout": True,
    "check_stride": False,
}
_WORTH_A_KERNEL = 1 << 22
"""The fewest values on a GPU that repay compiling our kernel."""


def passes(
    actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, msg: Any = None, **flags: Any
) -> bool:
    """Whether the original is certain to return."""
    if _intercepted():
        return False
    if not (flags.keys() <= _FLAGS.keys() and all(type(flag) is bool for flag in flags.values())):
        return False
    if not (rtol is atol is None or {type(rtol), type(atol)} <= {int, float}):
        return False
    return _passes(actual, expected, rtol, atol, _FLAGS | flags)


def operands(
    actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, msg: Any = None, **flags: Any
) -> tuple[Any, Any, dict[str, Any]]:
    """Actual, expected and the options with which we make the same check."""
    if rtol is None and isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        rtol, atol = default_tolerances(actual, expected)
    flags = _FLAGS | flags
    shared = "equal_nan", "check_device", "check_dtype", "check_stride"
    return actual, expected, {"rtol": rtol, "atol": atol, **{name: flags[name] for name in shared}}


def _intercepted() -> bool:
    """Whether a compiler, transform or mode would see the original's operations."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch.jit.is_tracing()
    )


def _passes(actual: Any, expected: Any, rtol: Any, atol: Any, flags: dict[str, bool]) -> bool:
    kinds = {type(actual), type(expected)}
    if kinds <= _PLAIN:
        related = len(kinds) == 1 or flags["allow_subclasses"]
        return related and _tensors_pass(actual, expected, rtol, atol, flags)
    if kinds <= {dict, OrderedDict} and actual.keys() == expected.keys():
        keys = actual.keys()
    elif kinds <= {list, tuple} and len(actual) == len(expected):
        keys = range(len(actual))
    else:
        return False
    return all(_passes(actual[key], expected[key], rtol, atol, flags) for key in keys)


def _tensors_pass(actual: Any, expected: Any, rtol: Any, atol: Any, flags: dict[str, bool]) -> bool:
    if not (_ordinary(actual) and _ordinary(expected)):
        return False
    if actual.shape != expected.shape or actual.device != expected.device:
        return False
    if flags["check_stride"] and actual.stride() != expected.stride():
        return False
    dtypes = {actual.dtype, expected.dtype}
    if len(dtypes) > 1 and (flags["check_dtype"] or not dtypes <= _FLOATS):
        return False
    if rtol is None:
        rtol, atol = default_tolerances(actual, expected)
    a, e = view_of(actual), view_of(expected)
    assert a and e
    promoted = a.dtype if len(dtypes) == 1 else dtype_of(torch.promote_types(*dtypes))
    return surely_passes(a, e, rtol, atol, flags["equal_nan"], promoted)


def _ordinary(tensor: Any) -> bool:
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.dtype not in _USUAL:
        return False
    if tensor.is_conj() or tensor.is_neg() or any(getattr(tensor, "names", ())):
        return False
    return tensor.is_cpu or (tensor.is_cuda and tensor.numel() >= _WORTH_A_KERNEL and _has_triton())


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
