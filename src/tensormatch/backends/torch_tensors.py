"""PyTorch's tensors, on any device."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from tensormatch.backends.quantized import quantized_view
from tensormatch.backends.sparse import SparseView, format_name
from tensormatch.core.boxes import Box, Shape
from tensormatch.core.dtypes import DTYPES, DType, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.imported import is_instance
from tensormatch.core.names import Names
from tensormatch.core.packing import Unpacked
from tensormatch.core.quantized import torchao
from tensormatch.core.view import ArrayView, Points, View

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_WORDS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
_CODES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
_PACKED_CODES = {"quint4x2": "uint4", "quint2x4": "uint2"}


def tensor_view(tensor: torch.Tensor) -> View | None:
    """A view of a tensor, or ``None`` for a nested tensor, which is a list of tensors."""
    if tensor.is_nested:
        return None
    if type(tensor) not in _PLAIN:
        return _subclass_view(tensor)
    if tensor.is_meta:
        raise Error("a tensor on the meta device has no values")
    if tensor.layout is not torch.strided:
        return _unstrided_view(tensor)
    dtype = _plain_dtype(tensor.dtype)
    if dtype is None:
        return _coded_view(tensor)
    if tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()):
        return ArrayView(_carriers(tensor, dtype), dtype)
    return TorchView(tensor, dtype)


@cache
def _plain_dtype(dtype: torch.dtype) -> DType | None:
    """The type, unless its values are quantized or narrower than their storage."""
    found = DTYPES.get(str(dtype).removeprefix("torch."))
    return found if found is not None and found.bits >= 8 else None


class _Exported:
    """A DLPack capsule, as NumPy wants to be given one."""

    __slots__ = ("capsule",)

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def _carriers(tensor: torch.Tensor, dtype: DType) -> np.ndarray:
    """A host tensor's memory, by DLPack: `Tensor.numpy` would make it unresizable for good."""
    if not dtype.native:
        tensor = tensor.view(_WORDS[dtype.carrier.itemsize])
    try:
        return np.from_dlpack(_Exported(to_dlpack(tensor)))
    except (BufferError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise Error(f"this tensor's values cannot be read (inside vmap?): {cause}") from error


class TorchView(View):
    """A tensor that NumPy cannot view: on a device, or conjugated or negated lazily."""

    def __init__(self, tensor: torch.Tensor, dtype: DType, names: Names | None = None) -> None:
        super().__init__(dtype, tuple(tensor.shape), names)
        self.tensor = tensor.detach() if tensor.requires_grad else tensor
        self.gpu = tensor.is_cuda
        self.device = f"cuda:{tensor.get_device()}" if self.gpu else str(tensor.device)
        if self.gpu and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()):
            self.data = self.tensor

    @property
    def strides(self) -> tuple[int, ...]:
        return self.tensor.stride()

    def block(self, box: Box) -> Any:
        block = self.tensor[box]
        if self.data is None:
            block = block.clone() if block._is_zerotensor() else block.resolve_conj().resolve_neg()
        return block if self.gpu else self.download(block)

    def download(self, block: Any) -> np.ndarray:
        return block if isinstance(block, np.ndarray) else _carriers(block.cpu(), self.dtype)

    def take(self, points: Points) -> np.ndarray:
        if self.data is None:
            return super().take(points)
        # Indexing is not implemented for every type, so gather signed words of the same width.
        width = self.dtype.bits
        words = self.data if width > 64 else self.data.view(getattr(torch, f"int{width}"))
        indices = torch.from_numpy(np.stack(points)).to(self.data.device)
        return words[indices.unbind()].cpu().numpy().view(self.dtype.carrier)

    def permute(self, order: Sequence[int]) -> View:
        names = tuple(self.names[axis] for axis in order)
        return TorchView(self.tensor.permute(tuple(order)), self.dtype, names)

    def crop(self, box: Box) -> View:
        return TorchView(self.tensor[box], self.dtype, self.names)

    def reshape(self, shape: Shape) -> View:
        if self.tensor.is_contiguous():
            return TorchView(self.tensor.view(shape), self.dtype)
        return super().reshape(shape)

    def broadcast(self, shape: Shape) -> View:
        return TorchView(self.tensor.expand(shape), self.dtype, self.names)


class ShardedView(View):
    """A `DTensor`, whose shards lie in several processes."""

    sharded = True

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach()
        local = tensor_view(self.tensor.to_local())
        if local is None or local.shape != tuple(self.tensor.to_local().shape):
            raise Error(f"a DTensor of {tensor.dtype} cannot be compared")
        super().__init__(local.dtype, tuple(tensor.shape))
        self.device = local.device
        self.local = local
        """This rank's own values, which may be only its share of a sum."""
        self._reduced: list[Any] = []

    def placed(self, placements: Sequence[Any]) -> Any:
        """The tensor with other placements. A partial one is reduced only once, from a copy.

        Reducing an embedding's output overwrites its values, and uses up its placement's mask.
        """
        tensor = self.tensor
        if any(placement.is_partial() for placement in tensor.placements):
            if not self._reduced:
                own = [_with_own_state(placement) for placement in tensor.placements]
                sizes = {"shape": tensor.shape, "stride": tensor.stride()}
                local = tensor.to_local().clone()
                twin = type(tensor).from_local(local, tensor.device_mesh, own, **sizes)
                self._reduced.append(twin.redistribute(placements=placements))
            (tensor,) = self._reduced
        return tensor.redistribute(placements=placements)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.tensor.stride()

    def block(self, box: Box) -> NoReturn:
        raise Error("a DTensor can only be compared; to read it, call its full_tensor()")


def _with_own_state(placement: Any) -> Any:
    """A copy of a placement that keeps a mask, or else the placement itself."""
    if not hasattr(placement, "mask_buffer"):
        return placement
    state = copy.copy(placement.mask_buffer), placement.offset_shape, placement.offset_dim
    return type(placement)(placement.reduce_op, *state)


def _subclass_view(tensor: Any) -> View | None:
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        return ShardedView(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise Error("an uninitialized parameter has no values")
    if hasattr(tensor, "trigger_wait"):  # The pending result of a collective.
        return tensor_view(tensor.trigger_wait())
    if type(tensor).__module__.startswith("torchao.") and (view := _torchao_view(tensor)):
        return view
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(
            f"a {type(tensor).__name__} does not keep its values in plain storage; convert it to "
            "a torch.Tensor, or give its class a __tensormatch_view__ method"
        )
    return tensor_view(torch.Tensor.as_subclass(tensor, torch.Tensor))


def _torchao_view(tensor: Any) -> View | None:
    attributes = {
        name: tensor_view(held) if name in torchao.PARTS and held is not None else held
        for name, held in vars(tensor).items()
    }
    return torchao.wrapped_view(type(tensor).__name__, attributes | {"shape": tensor.shape})


def _unstrided_view(tensor: torch.Tensor) -> View | None:
    tensor = tensor.detach()
    if tensor.is_mkldnn:
        return tensor_view(tensor.to_dense())
    entries = tensor.to_sparse_coo().coalesce()  # Adds up repeated entries, in a copy.
    values = tensor_view(entries.values())
    assert values is not None
    indices = entries.indices().cpu().numpy()
    blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = tensor.values().shape[tensor.ndim - tensor.dense_dim() - 1 :] if blocked else ()
    stored_as = format_name(str(tensor.layout), block)
    view = SparseView(tuple(indices), values.read(), values.dtype, tuple(tensor.shape), stored_as)
    view.device = values.device
    view.origin = tensor_view(tensor._values() if tensor.is_sparse else tensor.values())
    return view


def _coded_view(tensor: torch.Tensor) -> View:
    if tensor.is_quantized:
        return quantized_view(tensor, _codes(tensor))
    stored = tensor_view(tensor.detach().view(torch.uint8))
    assert stored is not None
    if tensor.dtype is torch.float4_e2m1fn_x2:
        return Unpacked(stored, DTYPES["float4_e2m1fn"])
    dtype = dtype_of(tensor.dtype)

    def one_to_a_byte(block: np.ndarray) -> np.ndarray:
        low = block & (2**dtype.bits - 1)
        if ((block != low) & (block.view(np.int8) != dtype.decode(block))).any():
            raise Error(f"a byte of this {tensor.dtype} tensor holds more than one {dtype} value")
        return low

    return stored.map(one_to_a_byte, dtype)


def _codes(tensor: Any) -> View:
    """The integer codes of a quantized tensor."""
    encoding = str(tensor.dtype).removeprefix("torch.")
    if encoding in _PACKED_CODES:  # Packed across rows, so they come as one flat array.
        packed = tensor_view(tensor.int_repr())
        assert packed is not None
        flat = Unpacked(packed, DTYPES[_PACKED_CODES[encoding]])
        return flat.crop((slice(0, tensor.numel()),)).reshape(tuple(tensor.shape))
    codes = torch.empty(0, dtype=getattr(torch, _CODES[encoding]), device=tensor.device)
    codes.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    view = tensor_view(codes)
    assert view is not None
    return view
