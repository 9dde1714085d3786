"""Calls the compiled kernels: `NumpyLoop`'s twin. ctypes lets go of the GIL for each call."""

import struct
from ctypes import CFUNCTYPE, c_char, c_char_p, c_double, c_int64, py_object
from typing import Any

import numpy as np

from tensormatch.engine.cpu.jit.cache import address_of
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.engine.plan import LIMITS_IN_C, Limits, Traits
from tensormatch.engine.statistics import SUMS_IN_C, Sums

_LIMITS, _SUMS = struct.Struct(LIMITS_IN_C), struct.Struct(SUMS_IN_C)
_RESULT = c_char * _SUMS.size
_BLOCKS = py_object, py_object, c_int64
_PROTOTYPES = {
    "same": CFUNCTYPE(c_int64, *_BLOCKS),
    "screen": CFUNCTYPE(c_double, *_BLOCKS, c_char_p),
    "tally": CFUNCTYPE(None, *_BLOCKS, c_char_p, py_object, c_char_p),
}


def compiled_loop(traits: Traits, method: str, compile: bool) -> "CompiledLoop | None":
    """A loop that has this one method; ``None`` if it is not cached, nor to be compiled."""
    address = address_of(traits, method, compile)
    return CompiledLoop({method: _PROTOTYPES[method](address)}) if address else None


class CompiledLoop:
    """The blocks must be contiguous, of one size, and of the types that it was compiled for."""

    block = 1 << 21

    def __init__(self, kernels: dict[str, Any]) -> None:
        self._kernels = kernels

    def same(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        words, odd = divmod(actual.nbytes, 8)
        if odd and not same_bytes(actual[-8:], expected[-8:]):
            return False
        return bool(self._kernels["same"](actual, expected, words))

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float:
        return self._kernels["screen"](actual, expected, actual.size, _LIMITS.pack(*limits))

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums:
        sums = _RESULT()
        self._kernels["tally"](actual, expected, actual.size, _LIMITS.pack(*limits), flags, sums)
        return Sums._make(_SUMS.unpack(sums))
