"""A view of values worked out from another's, on the device where those live."""

from collections.abc import Callable

import numpy as np

from tensormatch.core.boxes import Box
from tensormatch.core.derived import InOrder
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.view import Array, View


def working_type(dtype: DType) -> DType:
    """The narrowest type that both NumPy and PyTorch compute such values in quickly."""
    if dtype.kind == "complex":
        return DTYPES["complex128"]
    return DTYPES["float32" if dtype.bits <= (32 if dtype.grid else 16) else "float64"]


class Computed(InOrder):
    """``function(values, box)`` of each block, which comes in `working_type`.

    The function gets NumPy's arrays or, on a GPU, PyTorch's, so it keeps to what both can do.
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


def beside(values: Array, numbers: np.ndarray) -> Array:
    """``numbers`` in the type of ``values``, and on their device."""
    if isinstance(values, np.ndarray):
        return numbers.astype(values.dtype)
    return values.new_tensor(numbers)
