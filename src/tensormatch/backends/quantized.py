"""PyTorch's quantized tensors, dequantized block by block."""

from typing import Any

import numpy as np
import torch

from tensormatch.core.boxes import Box
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.packing import Unpacked
from tensormatch.core.quantization import Quantization
from tensormatch.core.view import ArrayView, View

_CODES = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}
_PACKED_CODES = {"quint4x2": "uint4", "quint2x4": "uint2"}

HALF_STEP = 0.501
"""How far rounding to an integer code moves a value, in steps, with room for float32's error."""


class QuantizedView(View):
    def __init__(self, tensor: Any) -> None:
        super().__init__(DTYPES["float32"], tuple(tensor.shape))
        encoding = str(tensor.dtype).removeprefix("torch.")
        self.device = str(tensor.device)
        self.codes = _codes(tensor, encoding)
        along = [1] * tensor.ndim
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            terms = tensor.q_scale(), tensor.q_zero_point()
        else:
            zeros = tensor.q_per_channel_zero_points().tolist()
            terms = tensor.q_per_channel_scales().tolist(), zeros
            along[tensor.q_per_channel_axis()] = -1
        scale, zero = (np.array(term, np.float32) for term in terms)
        self.scale, self.zero, max_error = (
            np.broadcast_to(np.reshape(term, along), self.shape)
            for term in (scale, zero, scale * HALF_STEP)
        )
        self.quantization = Quantization(encoding, ArrayView(max_error, self.dtype))

    def block(self, box: Box) -> np.ndarray:
        centered = self.codes.values(box) - self.zero[box]
        return np.asarray(centered * self.scale[box], np.float32)


def _codes(tensor: Any, encoding: str) -> View:
    from tensormatch.backends.torch_tensors import tensor_view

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
