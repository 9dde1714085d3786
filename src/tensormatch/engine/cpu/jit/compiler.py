"""Compiles the rules and a kernel with Numba, into LLVM's code for one C function."""

from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.types import CPointer, NamedTuple, Tuple, boolean, float64, int64, void, voidptr

from tensormatch.engine.cpu.jit import kernels
from tensormatch.engine.cpu.jit.intrinsics import PRIMITIVES, loader, word_loader
from tensormatch.engine.plan import LIMITS_IN_C, Limits, Traits
from tensormatch.engine.specialize import port
from tensormatch.engine.statistics import SUMS_IN_C

_FIELDS = {"d": float64, "q": int64, "?": boolean}
_LIMITS = NamedTuple([_FIELDS[code] for code in LIMITS_IN_C], Limits)
_SUMS = Tuple([_FIELDS[code] for code in SUMS_IN_C])
_SIGNATURES = {
    "same": int64(voidptr, voidptr, int64),
    "screen": float64(voidptr, voidptr, int64, CPointer(_LIMITS)),
    "tally": void(voidptr, voidptr, int64, CPointer(_LIMITS), voidptr, CPointer(_SUMS)),
}
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def compiled(traits: Traits, method: str) -> tuple[str, str] | None:
    """The optimized code as text, and the function's name in it; ``None`` if Numba is off."""
    if numba.config.DISABLE_JIT:
        return None
    names: dict[str, Any] = {
        "load_actual": loader(traits.actual, traits.kind),
        "load_expected": loader(traits.expected, traits.kind),
        "load_words": word_loader(traits.actual),
        "screen_type": np.float32 if traits.narrow else np.float64,
    }
    scope = port(names | traits.constants() | PRIMITIVES, _inlined, kernels.FUNCTIONS)
    kernel = numba.cfunc(_SIGNATURES[method], forceinline=True, **_OPTIONS)(scope[method].py_func)
    return kernel.inspect_llvm(), kernel.native_name


def _inlined(function: FunctionType) -> Any:
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, forceinline=True, **unwrapped, **_OPTIONS)
