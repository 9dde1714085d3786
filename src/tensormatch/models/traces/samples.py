"""A few values of each call's first argument, for recordings that do not keep it whole.

They lie in the metadata, and are enough to tell a module's own fault from its caller's.
"""

import base64
import json
import math
import zlib

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.sampling import spread
from tensormatch.core.view import ArrayView, Points, View

_COUNTS = 64, 32, 16
"""The values of each sample: the most with which all samples fit."""
_ROOM = 48 << 10
"""An npz file holds 64 KiB of metadata."""
_UNPACKED = 64 << 20


class Sample(View):
    """Stands for a tensor, of which it knows only the values at `points`."""

    def __init__(self, dtype: DType, shape: Shape, carriers: np.ndarray) -> None:
        super().__init__(dtype, shape)
        self.carriers = carriers

    @classmethod
    def of(cls, view: View) -> "Sample | None":
        if view.dtype.kind != "float" or not view.shape or not view.size:
            return None
        return cls(view.dtype, view.shape, view.take(_points(view.shape)))


def sampled(view: View, count: int) -> View:
    """The first ``count`` values of the sample of ``view``, which may itself be one."""
    carriers = view.carriers if isinstance(view, Sample) else view.take(_points(view.shape))
    return ArrayView(carriers[:count], view.dtype)


def _points(shape: Shape) -> Points:
    """Spread evenly however few are taken, and in step with no axis. Stored samples rely on it."""
    [places] = spread((math.prod(shape),), _COUNTS[0])
    return np.unravel_index(places, shape)


def packed(samples: dict[str, Sample]) -> str:
    """Many calls share one argument, which compression notices."""
    for count in _COUNTS:
        rows = {
            key: [s.dtype.name, s.shape, _little(s.carriers[:count]).tobytes().hex()]
            for key, s in samples.items()
        }
        text = base64.b64encode(zlib.compress(json.dumps(rows).encode())).decode()
        if len(text) <= _ROOM:
            return text
    return packed({})


def unpacked(text: str | None, name: str) -> list[tuple[str, Sample]]:
    if text is None:
        return []
    try:
        rows = json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _UNPACKED))
        return [(key, _sample(*row)) for key, row in rows.items()]
    except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise Error(f"{name} is a damaged recording: its samples cannot be read") from error


def _sample(name: str, shape: list[int], digits: str) -> Sample:
    dtype = DTYPES[name]
    stored = np.frombuffer(bytes.fromhex(digits), dtype.carrier.newbyteorder("<"))
    return Sample(dtype, tuple(shape), stored[: _COUNTS[0]].astype(dtype.carrier))


def _little(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("<"))
