"""Guards and poisons the tensors that a PyTorch kernel allocates."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tensormatch.core.dtypes import DTYPES
from tensormatch.kernels.memory.guarded import Filler, Guarded, Placement, filler_word
from tensormatch.kernels.running.torch_widening import EagerMode
from tensormatch.report.words import labeled

_aten = torch.ops.aten
_EMPTY = {
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_permuted.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
    _aten.new_empty_strided.default,
}
_FILLED = {
    _aten.clone.default,
    _aten.full.default,
    _aten.full_like.default,
    _aten.new_full.default,
    _aten.new_zeros.default,
    _aten.zeros.default,
    _aten.zeros_like.default,
}
_QUARANTINE = 32 << 20
"""Tensors that the kernel has let go are inspected and freed after this many bytes of new ones."""
_INTEGER_GUARD = 0xA1


class GuardedAllocations(EagerMode):
    """While it is entered, new tensors have guards, and those of ``empty`` start as poison.

    It reaches into backward passes and custom operators. Compiled code still runs compiled.
    """

    def __init__(self, filler: Filler) -> None:
        super().__init__()
        self._filler = filler
        self._watched: list[tuple[str, Guarded]] = []
        self._overruns: list[str] = []
        self._unswept = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def overruns(self) -> list[str]:
        """A sentence for each tensor whose guards were written."""
        self._inspect(self._watched)
        self._watched = []
        return list(dict.fromkeys(self._overruns))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "aten") != "aten" and (keys := _device_keys(func, args)):
            with self:  # A mode is off while it handles an operator, and this one has a body.
                return func.redispatch(keys, *args, **kwargs)
        if func is _aten.resize_.default and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())  # A guarded tensor cannot grow.
        result = func(*args, **kwargs)
        if (func in _EMPTY or func in _FILLED) and _can_be_guarded(result):
            return self._guarded(result, is_empty=func in _EMPTY)
        return result

    def _guarded(self, tensor: torch.Tensor, is_empty: bool) -> torch.Tensor:
        dtype, shape = DTYPES[str(tensor.dtype).removeprefix("torch.")], tuple(tensor.shape)
        guarded = Guarded(dtype, shape, Placement(tensor.stride()), "torch", tensor.device)
        # The numbers of inputs count up from 0.
        guarded.surround(filler_word(dtype, "nan", -1) if dtype.grid else _INTEGER_GUARD)
        lent = guarded.lend()
        if is_empty:
            guarded.poison(self._filler)
        else:
            lent.copy_(tensor)
        self._sweep(guarded.footprint)
        self._watched.append((f"{dtype}{labeled(shape, ())}", guarded))
        return lent

    def _sweep(self, added: int) -> None:
        self._unswept += added
        if self._unswept > _QUARANTINE:
            released = [each for each in self._watched if not each[1].memory.lent]
            self._watched = [each for each in self._watched if each not in released]
            self._inspect(released)
            self._unswept = 0

    def _inspect(self, watched: list[tuple[str, Guarded]]) -> None:
        for label, guarded in watched:
            if where := guarded.stray_writes():
                self._overruns.append(f"the kernel writes {where} of a {label} that it allocates")


def _can_be_guarded(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    has_memory = tensor.numel() and (tensor.is_cuda or (tensor.is_cpu and not tensor.is_pinned()))
    return bool(has_memory) and dtype is not None and dtype.bits >= 8


def _device_keys(func: Any, args: Any) -> Any:
    """The dispatch key of the device on which a custom operator runs, if that is clear."""
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if not hasattr(func, "redispatch") or isinstance(func, torch._ops.HigherOrderOperator):
        return None
    if not tensors or not all(type(t) in (torch.Tensor, torch.nn.Parameter) for t in tensors):
        return None
    if not all(t.layout is torch.strided and not (t.is_quantized or t.is_nested) for t in tensors):
        return None
    devices = {tensor.device.type for tensor in tensors}
    if not devices <= {"cpu", "cuda"}:
        return None
    return torch.DispatchKeySet(getattr(torch.DispatchKey, max(devices).upper()))
