"""What a kernel is built from, and the cache key that stands for it.

A key is made from the code and constants in this process, never from source files, which may have
changed since they were imported. Numba's version is left out: the machine code does not call it.
"""

import hashlib
import os
import pkgutil
import sys
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tensormatch.core.dtypes import DType, byte_table
from tensormatch.engine import rules, specialize
from tensormatch.engine.cpu.jit import gathering, kernels, measuring, slicing
from tensormatch.engine.plan import LIMITS_IN_C, Limits, Traits
from tensormatch.engine.statistics import SUMS_IN_C

SYMBOL = "tensormatch_kernel"
"""The name of the one function in a kernel's machine code."""
MACHINE_OPTIONS = {"opt": 3, "jit": True}
LOOPS = kernels, measuring, slicing, gathering
"""The modules whose functions are compiled."""
_COMPILER = f"{__package__}.compiler"
_NUMBA_SETTINGS = (
    *("NUMBA_OPT", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE", "NUMBA_BOUNDSCHECK"),
    *("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_DEBUGINFO"),
)


def key_of(traits: Traits, method: str) -> str:
    """A file name that changes with everything that shapes the kernel's machine code."""
    facts = (
        [_definitions(module) for module in (rules, specialize, *LOOPS)],
        _instructions(_compiler_code()),
        (traits.constants(), traits.narrow, traits.rough, str(traits.extra_atol)),
        (_decoding(traits.actual), _decoding(traits.expected)),
        (Limits._fields, LIMITS_IN_C, SUMS_IN_C, SYMBOL, MACHINE_OPTIONS),
        (sys.implementation.cache_tag, llvmlite.__version__, llvm.get_process_triple()),
        (processor(), [os.environ.get(name) for name in _NUMBA_SETTINGS]),
    )
    digest = hashlib.sha256(ascii(facts).encode()).hexdigest()
    return f"{method}-{traits.actual.name}-{traits.expected.name}-{digest[:32]}"


def processor() -> tuple[str, str]:
    """This CPU's name and features, as LLVM spells them."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def compiler() -> ModuleType:
    """The `compiler` module, made from the very code that the keys cover."""
    module = ModuleType(_COMPILER)
    exec(_compiler_code(), vars(module))
    return module


@cache
def _compiler_code() -> CodeType:
    """The `compiler` module's code, loaded once but not run, since that would import Numba."""
    # The folder's own finder is past any import hook, such as pytest's, that cannot supply code.
    finder: Any = pkgutil.get_importer(os.path.dirname(__file__))
    return finder.find_spec(_COMPILER).loader.get_code(_COMPILER)


def _definitions(module: ModuleType) -> dict[str, Any]:
    """A module's functions, numeric constants and named tuples."""
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if isinstance(value, FunctionType):
            found[name] = _instructions(value.__code__)
        elif isinstance(value, int | float | np.generic):
            found[name] = str(value)
        elif isinstance(value, type) and issubclass(value, tuple):
            found[name] = getattr(value, "_fields", ())
    return found


def _instructions(code: CodeType) -> tuple[Any, ...]:
    """What code does, without its file's path or line numbers, so that checkouts share keys."""
    constants = [_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _decoding(dtype: DType) -> tuple[Any, ...]:
    """All that the compiler asks of a type in order to load its values."""
    part = dtype.part
    table = byte_table(part).tobytes() if part.needs_table else None
    return dtype.kind, part.name, part.kind, part.bits, part.carrier.str, part.native, table
