"""`encode`: rounds values to a type, as a framework's cast does."""

import numpy as np

from tensormatch.core.dtypes import DTYPES, DType


def encode(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The carriers of ``values`` cast to ``dtype``: the inverse of `DType.decode`."""
    with np.errstate(all="ignore"):
        if dtype is DTYPES["bfloat16"]:  # The commonest case does without importing ml_dtypes.
            return _to_bfloat16(np.asarray(values, np.float32))
        if values.dtype.kind == "c" and dtype.kind != "complex":
            values = values.real
        return np.asarray(values).astype(dtype.to_numpy()).view(dtype.carrier)


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)
