"""Compiles the rules with Numba: vectorised kernels for each pair of types, cached on disk."""

import zlib
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache

from tensormatch.engine import numba_intrinsics, numba_kernels, plan, rules
from tensormatch.engine.numba_intrinsics import PRIMITIVES, loader, word_loader
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.porting import port
from tensormatch.engine.tally import Sums

_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_LIMITS = types.Tuple([types.float64] * 6 + [types.int64, types.boolean, types.float64])
# Numba notices changes only to the file of the function that it caches.
_SOURCES = [Path(str(module.__file__)) for module in (rules, plan, numba_intrinsics)]
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class NumbaLoop:
    """`NumpyLoop`'s twin. Each method must be `prepare`d first."""

    block = 1 << 21

    def __init__(self, traits: Traits) -> None:
        self._variant = "_".join(map(str, (*traits, _VERSION)))
        self._kernels: dict[str, Callable[..., Any]] = {}
        names: dict[str, Any] = {
            "load_actual": loader(traits.actual, traits.kind),
            "load_expected": loader(traits.expected, traits.kind),
            "load_words": word_loader(traits.actual),
            "screen_type": np.float32 if traits.narrow else np.float64,
        }
        names |= traits.constants() | PRIMITIVES
        self._scope = port(names, self._inlined, numba_kernels.FUNCTIONS)

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float:
        kernel = self._kernels["screen"]
        return kernel(actual.view(np.uint8), expected.view(np.uint8), actual.size, limits[:])

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums:
        kernel = self._kernels["tally"]
        sums, largest, worst, nonfinite_at = kernel(
            actual.view(np.uint8), expected.view(np.uint8), flags, limits[:]
        )
        return Sums._make((*sums, *largest, *worst, nonfinite_at))

    def prepare(self, method: str, compile: bool = True) -> bool:
        """Read a method's kernel from the cache, or else ``compile`` it. Tells if it is ready."""
        function = self._scope[method].py_func
        signature = (
            _BYTES,
            _BYTES,
            types.intp if method == "screen" else types.boolean[::1],
            _LIMITS,
        )
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
        try:
            kernel = numba.njit(function, **options)
            kernel._cache = _Cache(function, required=not compile)
            kernel.compile(signature)
        except (RuntimeError, OSError, EOFError, UnpicklingError):  # Not cached, or no cache.
            if not compile:
                return False
            kernel = numba.njit(function, **options)
            kernel.compile(signature)
        kernel.disable_compile()
        self._kernels[method] = kernel
        return True

    def _inlined(self, function: FunctionType) -> Any:
        function.__qualname__ = f"{function.__name__}_{self._variant}"  # Names the cache's file.
        options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
        return numba.njit(function, error_model="numpy", _nrt=False, **options)


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, which can refuse to let a kernel be compiled.

    It also skips loading Numba's libraries, which our kernels never call. That halves the time
    from a new process to its first compiled scan.
    """

    def __init__(self, function: FunctionType, required: bool) -> None:
        super().__init__(function)
        self.required = required

    def load_overload(self, signature: Any, context: Any) -> Any:
        load: Any = getattr(self, "_load_overload", super().load_overload)
        found = load(signature, context)
        if found is None and self.required:
            raise FileNotFoundError(self.cache_path)
        return found
