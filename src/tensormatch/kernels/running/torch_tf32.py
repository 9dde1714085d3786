"""Keeps PyTorch's float32 products in float32.

TF32 has the digits of float16, and cuDNN uses it by default. A CPU may use bfloat16 in that way.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def is_tf32_chosen() -> bool:
    """Whether the program allows TF32 in matrix products, which PyTorch by itself does not."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@contextmanager
def without_tf32() -> Iterator[None]:
    """PyTorch has an older and a newer set of switches. Reading one raises unless they agree.

    As after ``torch.backends.cudnn.flags``, cuDNN's own then no longer follow the global one.
    """
    backends = torch.backends
    owners = backends.cudnn, backends.cuda, backends.mkldnn
    kernels = [getattr(owner, name, None) for owner in owners for name in ("conv", "rnn", "matmul")]
    known = (kernel for kernel in kernels if hasattr(kernel, "fp32_precision"))
    scopes: list[Any] = [backends, backends.cudnn, *known]
    # Importing PyTorch's test helpers forbids setting these switches outside such a block.
    with backends.__allow_nonbracketed_mutation(), ExitStack() as stack:
        stack.callback(_set, [(scope, scope.fp32_precision) for scope in scopes])
        with suppress(RuntimeError):
            if backends.cudnn.allow_tf32:
                stack.callback(setattr, backends.cudnn, "allow_tf32", True)
                backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        _set([(scope, "ieee") for scope in scopes])
        yield


def _set(precisions: list[tuple[Any, str]]) -> None:
    """Parents go first: a setting that follows its parent stops following once it is written."""
    for scope, precision in precisions:
        if scope.fp32_precision != precision:
            scope.fp32_precision = precision
