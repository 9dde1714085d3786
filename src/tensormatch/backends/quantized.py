"""PyTorch's own quantized tensors, such as those of the type ``qint8``."""

from typing import Any

import numpy as np
import torch

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantized.affine import along_axis
from tensormatch.core.view import ArrayView, View


def quantized_view(tensor: Any, codes: View) -> View:
    """The values that a quantized tensor's integer ``codes`` stand for."""
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        terms, axis = (tensor.q_scale(), tensor.q_zero_point()), 0
    else:
        terms = tensor.q_per_channel_scales().tolist(), tensor.q_per_channel_zero_points().tolist()
        axis = tensor.q_per_channel_axis()
    scale, zero = (ArrayView(np.array(term, np.float32), DTYPES["float32"]) for term in terms)
    view = along_axis(str(tensor.dtype).removeprefix("torch."), codes, scale, zero, axis)
    assert view is not None
    return view
