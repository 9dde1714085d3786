"""A view whose values are computed from another view's, on the device that holds them."""

from collections.abc import Callable

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import Array, InOrder, View


def working_type(dtype: DType) -> DType:
    """The narrowest type that both NumPy and PyTorch compute such values in quickly."""
    if dtype.kind == "complex":
        return DTYPES["complex128"]
    return DTYPES["float32" if dtype.bits <= (32 if dtype.grid else 16) else "float64"]


class Computed(InOrder):
    """A view of ``function(values, box)`` for each block of ``source``.

    The values come in `working_type`, as a NumPy array or, on a GPU, as a PyTorch tensor. The
    function may use only operations that both have.
    """

    def __init__(
        self, source: View, function: Callable[[Array, Box], Array], dtype: DType | None = None
    ) -> None:
        super().__init__(source, source.shape, source.names)
        self.function = function
        self.working = working_type(source.dtype)
        self.dtype = dtype or self.working
        self.quantization = None

    def block(self, box: Box) -> Array:
        if self.gpu and not isinstance(block := self.source.block(box), np.ndarray):
            import torch

            if block.is_floating_point() or self.source.dtype.native:
                return self.function(block.to(getattr(torch, self.working.name)), box)
        with np.errstate(all="ignore"):  # Blocks are read in other threads too.
            values = self.source.values(box).astype(self.working.carrier, copy=False)
            return self.function(values, box)

    def download(self, block: Array) -> np.ndarray:
        return block if isinstance(block, np.ndarray) else block.cpu().numpy()


def like(values: Array, numbers: np.ndarray) -> Array:
    """``numbers`` as an array of the same type, and on the same device, as ``values``."""
    if isinstance(values, np.ndarray):
        return numbers.astype(values.dtype)
    return values.new_tensor(numbers)
