"""The `Loop` that calls compiled kernels, which it takes from the cache or else builds.

Linking cached machine code takes only llvmlite, which loads ten times faster than Numba does.
"""

import signal
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_char_p, c_double, c_int64, c_void_p, create_string_buffer
from itertools import chain
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tensormatch.engine.cpu import copies
from tensormatch.engine.cpu.jit import cache, recipe
from tensormatch.engine.cpu.numpy_loop import Method
from tensormatch.engine.cpu.reductions import same_bytes
from tensormatch.engine.plan import LIMITS_IN_C, Limits, Traits
from tensormatch.engine.slices.sums import Cutoffs, Extremes, Lines
from tensormatch.engine.statistics import SUMS_IN_C, Screening, Sums

_LIMITS, _SUMS = struct.Struct(LIMITS_IN_C), struct.Struct(SUMS_IN_C)
_CUTOFFS_AND_LINES = struct.Struct("dddPPPP")
_BLOCKS = c_void_p, c_void_p, c_int64
_PROTOTYPES = {
    "same": CFUNCTYPE(c_int64, *_BLOCKS),
    "screen": CFUNCTYPE(c_int64, *_BLOCKS, c_char_p, c_void_p),
    "measure": CFUNCTYPE(None, *_BLOCKS, c_char_p, c_void_p, c_char_p),
    "slice_sums": CFUNCTYPE(None, *_BLOCKS, c_int64, c_char_p, c_char_p, c_void_p),
    "gather": CFUNCTYPE(None, *_BLOCKS, c_char_p),
}
_linked: list[Any] = []
"""LLVM's engines. Each owns the memory of the kernel that it linked, so they are never freed."""


class CompiledLoop:
    """A `Loop` with one of its methods. ctypes releases the GIL for each call.

    The blocks must be contiguous, of one size, and of the types that it was compiled for.
    """

    block = 1 << 21

    def __init__(self, method: Method, address: int) -> None:
        self._kernels = {method: _PROTOTYPES[method](address)}

    def same(self, actual: np.ndarray, expected: np.ndarray) -> bool:
        words, odd = divmod(actual.nbytes, 8)
        if odd and not same_bytes(actual[-8:], expected[-8:]):
            return False
        return bool(self._kernels["same"](actual.ctypes.data, expected.ctypes.data, words))

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> Screening:
        blocks = actual.ctypes.data, expected.ctypes.data, actual.size
        sums = (c_double * 3)()
        passed = self._kernels["screen"](*blocks, _packed(limits), sums)
        return Screening(bool(passed), sums[0], sums[1], int(sums[2]))

    def measure(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums:
        blocks = actual.ctypes.data, expected.ctypes.data, actual.size
        sums = create_string_buffer(_SUMS.size)
        self._kernels["measure"](*blocks, _packed(limits), flags.ctypes.data, sums)
        return Sums._make(_SUMS.unpack(sums))

    def slice_sums(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, cutoffs: Cutoffs, of: Lines
    ) -> Extremes:
        blocks = actual.ctypes.data, expected.ctypes.data
        shape = len(of.row_weights), len(of.column_weights)
        job = _CUTOFFS_AND_LINES.pack(*cutoffs, *(array.ctypes.data for array in of))
        found = (c_double * 4)()
        self._kernels["slice_sums"](*blocks, *shape, _packed(limits), job, found)
        return Extremes(found[0], found[1], int(found[2]), int(found[3]))

    def gather(self, block: np.ndarray) -> np.ndarray:
        axes, flat = copies.transposition(block), copies.aligned(block.size, block.dtype)
        assert axes is not None
        table = struct.pack(f"{3 * len(axes)}q", *chain.from_iterable(axes))
        self._kernels["gather"](flat.ctypes.data, block.ctypes.data, len(axes), table)
        return flat


def _packed(limits: Limits) -> bytes:
    *numbers, extra_atol = limits
    return _LIMITS.pack(*numbers, 0 if extra_atol is None else extra_atol.ctypes.data)


def compiled_loop(traits: Traits, method: Method, compile: bool) -> CompiledLoop | None:
    """A loop for ``method`` from the cache or else, if ``compile``, from Numba; or ``None``."""
    with _interrupts_deferred():
        key = recipe.key_of(traits, method)
        code = cache.read(key)
        if code is None and compile:
            code = _build(traits, method, key)
        return None if code is None else CompiledLoop(method, _link(code))


def _build(traits: Traits, method: Method, key: str) -> bytes | None:
    """Compile a kernel to machine code, and cache it. ``None`` if Numba is turned off."""
    if (kernel := recipe.compiler().compiled(traits, method)) is None:
        return None
    text, function = kernel
    module = llvm.parse_assembly(text)
    module.get_function(function).name = recipe.SYMBOL
    code = _machine().emit_object(module)
    # Unoptimized code calls into Numba, which the next process would not have loaded.
    if all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration):
        cache.write(key, code)
    return code


def _link(code: bytes) -> int:
    """Load machine code into this process, and return its kernel's address."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _linked.append(engine)
    return engine.get_function_address(recipe.SYMBOL)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*recipe.processor(), **recipe.MACHINE_OPTIONS)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C until the block ends.

    LLVM runs Python in callbacks and finalizers, where a `KeyboardInterrupt` would be dropped.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
