"""PyTorch's quantized tensors, dequantized block by block."""

from typing import Any

import numpy as np
import torch

from tensormatch.core.boxes import Box
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantization import Quantization
from tensormatch.core.view import ArrayView, View

HALF_STEP = 0.501
"""How far rounding to an integer code moves a value, in steps, with room for float32's error."""


class QuantizedView(View):
    """The values that a quantized tensor's integer ``codes`` stand for."""

    def __init__(self, tensor: Any, codes: View) -> None:
        super().__init__(DTYPES["float32"], tuple(tensor.shape))
        encoding = str(tensor.dtype).removeprefix("torch.")
        self.device = str(tensor.device)
        self.codes = codes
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
