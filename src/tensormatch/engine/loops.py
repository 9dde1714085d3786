"""Chooses between the NumPy loop, which starts at once, and the faster compiled one.

Costs here are counted in the values that `torch.testing.assert_close` checks in the same time.
The NumPy loop serves until a process has asked for as much work as a kernel costs, so no call
waits for the compiler longer than that tool would have taken over the work so far.
"""

import math
import os
import sys
from collections import Counter
from typing import Literal, Protocol

import numpy as np

from tensormatch.core.dtypes import DTYPES
from tensormatch.engine.numpy_loop import numpy_loop
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.tally import Sums

Method = Literal["same", "screen", "tally"]

IMPORT_COST = 8_000_000
"""Importing LLVM and linking a first kernel from the cache."""
READ_COST = 200_000
"""Linking one more."""
COMPILE_COST = {"same": 80_000_000, "screen": 80_000_000, "tally": 200_000_000}
"""Building a kernel that is not in the cache: once on a machine for each pair of types."""

_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")
WORDS = Traits(DTYPES["uint64"], DTYPES["uint64"], bitwise=True, ulps=False)


class Loop(Protocol):
    block: int
    """The most values that it should be given at once."""

    def same(self, actual: np.ndarray, expected: np.ndarray) -> bool: ...

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float: ...

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums: ...


_asked: Counter[tuple[Traits, Method]] = Counter()
_ready: dict[tuple[Traits, Method], Loop] = {}
_uncached: set[tuple[Traits, Method]] = set()


def loop_for(traits: Traits, method: Method, size: int) -> Loop:
    """The loop whose ``method`` should scan ``size`` values."""
    if method == "same" and traits.compilable:  # One kernel compares the bytes of all types.
        traits = WORDS
    key = traits, method
    loop = _ready.get(key)
    if loop is not None:
        return loop
    asked = _asked[key] = _asked[key] + work(method, size)
    if asked < _price(traits, method):
        return numpy_loop(traits)
    from tensormatch.engine.compiled_loop import compiled_loop

    loop = compiled_loop(traits, method, compile=asked >= COMPILE_COST[method])
    if loop is None:
        _uncached.add(key)
        return numpy_loop(traits)
    return _ready.setdefault(key, loop)


def work(method: Method, size: int) -> int:
    """A tally is more work than a screen. Each has a fixed cost, which shows on small tensors."""
    return {"same": size // 8, "screen": size + 2_000, "tally": 2 * size + 10_000}[method]


def expect(traits: Traits, method: Method, amount: int) -> None:
    """This much `work` is about to come in pieces. If it pays for compiling, do that first."""
    if amount >= _price(traits, method):
        _asked[traits, method] += amount


def _price(traits: Traits, method: Method) -> float:
    if not traits.compilable or _DISABLED:
        return math.inf
    if (traits, method) in _uncached:
        return COMPILE_COST[method]
    return READ_COST if "llvmlite.binding" in sys.modules else IMPORT_COST
