"""Chooses between the NumPy loop, which starts at once, and the faster compiled one.

Costs here are counted in the values that `torch.testing.assert_close` checks in the same time.
The NumPy loop serves until a process has asked for as much work as a kernel costs, so no call
waits for the compiler longer than that tool would have taken over the work so far.
"""

import math
import sys
from collections import Counter
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np

from tensormatch.engine.numpy_loop import numpy_loop
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.tally import Sums

Method = Literal["screen", "tally"]

IMPORT_COST = 30_000_000
"""Importing Numba and reading a first kernel from its cache."""
READ_COST = 1_000_000
"""Reading one more."""
COMPILE_COST = {"screen": 80_000_000, "tally": 200_000_000}
"""Building a kernel that is not in the cache: once on a machine for each pair of types."""


class Loop(Protocol):
    block: int
    """The most values that it should be given at once."""

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float: ...

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums: ...


_asked: Counter[tuple[Traits, Method]] = Counter()
_ready: dict[tuple[Traits, Method], Loop] = {}
_uncached: set[tuple[Traits, Method]] = set()


def loop_for(traits: Traits, method: Method, size: int) -> Loop:
    """The loop whose ``method`` should scan ``size`` values."""
    key = traits, method
    loop = _ready.get(key)
    if loop is not None:
        return loop
    asked = _asked[key] = _asked[key] + work(method, size)
    if asked < _price(traits, method) or (compiled := _numba_loop(traits)) is None:
        return numpy_loop(traits)
    if not compiled.prepare(method, compile=asked >= COMPILE_COST[method]):
        _uncached.add(key)
        return numpy_loop(traits)
    return _ready.setdefault(key, compiled)


def work(method: Method, size: int) -> int:
    """A tally is more work than a screen, and its fixed cost shows on small tensors."""
    return size if method == "screen" else 2 * size + 10_000


def expect(traits: Traits, method: Method, amount: int) -> None:
    """This much `work` is about to come in pieces. If it pays for compiling, do that first."""
    if amount >= _price(traits, method):
        _asked[traits, method] += amount


def _price(traits: Traits, method: Method) -> float:
    if not traits.compilable:
        return math.inf
    if (traits, method) in _uncached:
        return COMPILE_COST[method]
    return READ_COST if "tensormatch.engine.numba_loop" in sys.modules else IMPORT_COST


@cache
def _numba_loop(traits: Traits) -> Any:
    import numba

    from tensormatch.engine.numba_loop import NumbaLoop

    return None if numba.config.DISABLE_JIT else NumbaLoop(traits)
