"""Chooses between the NumPy loop, which starts at once, and the faster compiled one.

Costs here are counted in the values that `torch.testing.assert_close` checks in the same time.
The NumPy loop serves until a process has asked for as much work as a kernel costs, so no call
waits for the compiler longer than that tool would have taken over the work so far.
"""

import math
import os
import sys
from functools import cache
from typing import Literal, Protocol

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.engine.cpu.numpy_loop import numpy_loop
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.statistics import Sums

Method = Literal["same", "screen", "tally"]

IMPORT_COST = 8_000_000
"""Importing LLVM and linking a first kernel from the cache."""
READ_COST = 200_000
"""Linking one more."""
NUMBA_COST = 55_000_000
"""Importing Numba and starting its compiler."""
COMPILE_COST = {"same": 15_000_000, "screen": 60_000_000, "tally": 175_000_000}
"""Building a kernel that is not in the cache: once on a machine for each pair of types."""

_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
WORDS = Traits(DTYPES["uint64"], DTYPES["uint64"], bitwise=True, ulps=False)
"""One kernel compares the bytes of all types."""


class Loop(Protocol):
    block: int
    """The most values that it should be given at once."""

    def same(self, actual: np.ndarray, expected: np.ndarray) -> bool: ...

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float: ...

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums: ...


class _Account:
    """The work that a process has asked of one kernel, and the loop that does it for now."""

    def __init__(self, traits: Traits, method: Method) -> None:
        self.traits, self.method = traits, method
        self.loop: Loop = numpy_loop(traits)
        self.asked = 0
        self.least = READ_COST if traits.compilable and not _DISABLED else math.inf
        """The least that the kernel can cost; infinite once there is nothing more to buy."""

    def price(self) -> float:
        if self.least == READ_COST:
            return READ_COST if "llvmlite.binding" in sys.modules else IMPORT_COST
        return max(self.least, self._compile_cost())

    def buy(self) -> None:
        from tensormatch.engine.cpu.jit.compiled_loop import compiled_loop

        compile, before = self.asked >= self._compile_cost(), self.loop
        self.least = math.inf  # Meanwhile, other threads keep to NumPy.
        try:
            self.loop = compiled_loop(self.traits, self.method, compile) or before
        finally:
            if self.loop is before:
                self.least = COMPILE_COST[self.method]

    def _compile_cost(self) -> int:
        return COMPILE_COST[self.method] + (0 if "numba" in sys.modules else NUMBA_COST)


@cache
def _account(traits: Traits, method: Method) -> _Account:
    shared = method == "same" and traits.compilable and traits != WORDS
    return _account(WORDS, method) if shared else _Account(traits, method)


def loop_for(traits: Traits, method: Method, size: int) -> Loop:
    """The loop whose ``method`` should scan ``size`` values."""
    account = _account(traits, method)
    account.asked += work(method, size)
    if account.asked >= account.least and account.asked >= account.price():
        account.buy()
    return account.loop


def work(method: Method, size: int) -> int:
    """A tally is more work than a screen, and its fixed cost shows more on small tensors."""
    if method == "same":
        return size // 8
    return size + 5_000 if method == "screen" else 2 * size + 10_000


def expect(traits: Traits, method: Method, amount: int) -> None:
    """This much `work` is about to come in pieces. If it pays for a kernel, get that first."""
    account = _account(traits, method)
    if amount >= account.price():
        account.asked += amount
