"""Chooses between the NumPy loop, which starts at once, and the faster compiled one.

Each kernel counts the values that the process has asked it to scan. The NumPy loop scans them
until the count justifies loading the kernel from the cache or, later, compiling it.
"""

import os
import threading
from functools import cache

from tensormatch.core.dtypes import DTYPES
from tensormatch.engine.cpu.numpy_loop import Loop, Method, numpy_loop
from tensormatch.engine.plan import Traits

# By each count, `torch.testing.assert_close` would have taken about as long as the step does.
LOAD_AFTER = {
    "same": 64_000_000,
    "screen": 8_000_000,
    "measure": 4_000_000,
    "slice_sums": 2_000_000,
    "gather": 8_000_000,
}
COMPILE_AFTER = {
    "same": 500_000_000,
    "screen": 115_000_000,
    "measure": 115_000_000,
    "slice_sums": 115_000_000,
    "gather": 200_000_000,
}
_PER_CALL = 5_000
"""The fixed cost of a call of the NumPy loop, in values."""

WORDS = Traits(DTYPES["uint64"], DTYPES["uint64"], bitwise=True, ulps=False)
"""The traits of the one ``same`` kernel, which compares the bytes of all types."""
_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


class _Kernel:
    """One method for one pair of types: its count of values, and the loop that runs it for now."""

    def __init__(self, traits: Traits, method: Method) -> None:
        self.traits, self.method = traits, method
        self.loop: Loop = numpy_loop(traits)
        self.values = 0
        self.looked_in_cache = False
        self.final = _DISABLED or not traits.compilable
        self.lock = threading.Lock()

    def upgrade(self, values: int) -> None:
        """Load or compile the kernel, if scanning this many values justifies it."""
        compile = values >= COMPILE_AFTER[self.method]
        load = values >= LOAD_AFTER[self.method] and not self.looked_in_cache
        # Other threads do not wait for the compiler: they keep to NumPy meanwhile.
        if self.final or not (compile or load) or not self.lock.acquire(blocking=False):
            return
        try:
            from tensormatch.engine.cpu.jit.compiled_loop import compiled_loop  # It imports LLVM.

            loop = compiled_loop(self.traits, self.method, compile)
            self.loop = loop or self.loop
            self.looked_in_cache, self.final = True, compile or loop is not None
        finally:
            self.lock.release()


@cache
def _kernel(traits: Traits, method: Method) -> _Kernel:
    if method == "same" and traits.compilable and traits != WORDS:
        return _kernel(WORDS, method)
    return _Kernel(traits, method)


def loop_for(traits: Traits, method: Method, size: int) -> Loop:
    """The loop whose ``method`` should scan ``size`` values."""
    kernel = _kernel(traits, method)
    kernel.values += size + _PER_CALL
    kernel.upgrade(kernel.values)
    return kernel.loop


def expect(traits: Traits, method: Method, size: int) -> None:
    """Announce ``size`` values that will come in many calls, so that a kernel can serve all."""
    kernel = _kernel(traits, method)
    kernel.upgrade(kernel.values + size)
