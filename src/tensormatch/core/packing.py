"""Values narrower than a byte, packed with the first in the lowest bits."""

import numpy as np

from tensormatch.core.boxes import Box, extent
from tensormatch.core.dtypes import DType
from tensormatch.core.view import Derived, View


def unpack_bits(packed: np.ndarray, bits: int) -> np.ndarray:
    """One byte for each value packed along the last axis."""
    if 8 % bits == 0:
        values = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(values, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(values))
    count = packed.shape[-1] * 8 // bits
    digits = np.unpackbits(packed, axis=-1, count=count * bits, bitorder="little")
    groups = digits.reshape(*packed.shape[:-1], count, bits)
    return np.packbits(groups, axis=-1, bitorder="little")[..., 0]


def pack_bits(values: np.ndarray, bits: int) -> np.ndarray:
    """All values in row-major order, packed as `unpack_bits` reads them, padded with zeros."""
    digits = np.unpackbits(values.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    return np.packbits(digits, bitorder="little")


class Unpacked(Derived):
    """The values packed into a view of bytes along its last axis, 2, 4 or 8 to a byte."""

    def __init__(self, source: View, dtype: DType) -> None:
        if not source.shape:
            source = source.reshape((1,))
        self.per_byte = 8 // dtype.bits
        shape = (*source.shape[:-1], source.shape[-1] * self.per_byte)
        super().__init__(source, shape, source.names)
        self.dtype = dtype
        self.gpu = False

    def block(self, box: Box) -> np.ndarray:
        first, skip = divmod(box[-1].start, self.per_byte)
        packed = self.source.read((*box[:-1], slice(first, -(-box[-1].stop // self.per_byte))))
        return unpack_bits(packed, self.dtype.bits)[..., skip : skip + extent(box)[-1]]
