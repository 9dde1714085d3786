"""Chooses between the NumPy loop, which starts at once, and the faster compiled one.

Loading Numba and a kernel takes about as long as `torch.testing.assert_close` needs for
`LOAD_COST` values. So the NumPy loop serves until a process has asked for that much work, and
no call waits for the compiler longer than that tool would have taken for the work so far.
"""

import sys
from collections import Counter
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np

from tensormatch.engine.numpy_loop import numpy_loop
from tensormatch.engine.plan import Limits, Traits
from tensormatch.engine.tally import Sums

Method = Literal["screen", "tally"]

LOAD_COST = 100_000_000
KERNEL_COST = 30_000_000
"""The same for one more kernel, once Numba is loaded."""


class Loop(Protocol):
    block: int
    """The most values that it should be given at once."""

    def screen(self, actual: np.ndarray, expected: np.ndarray, limits: Limits) -> float: ...

    def tally(
        self, actual: np.ndarray, expected: np.ndarray, limits: Limits, flags: np.ndarray
    ) -> Sums: ...


_asked: Counter[tuple[Traits, Method]] = Counter()
_ready: dict[tuple[Traits, Method], Loop] = {}


def loop_for(traits: Traits, method: Method, size: int) -> Loop:
    """The loop whose ``method`` should scan ``size`` values."""
    key = traits, method
    loop = _ready.get(key)
    if loop is not None:
        return loop
    asked = _asked[key] = _asked[key] + work(method, size)
    if asked < _price():
        return numpy_loop(traits)
    loop = _ready[key] = _compiled(traits, method)
    return loop


def work(method: Method, size: int) -> int:
    """A tally is more work than a screen, and its fixed cost shows on small tensors."""
    return size if method == "screen" else 3 * size // 2 + 10_000


def expect(traits: Traits, method: Method, amount: int) -> None:
    """This much `work` is about to come in pieces. If it pays for compiling, do that first."""
    if amount >= _price():
        _asked[traits, method] += amount


def _price() -> int:
    return KERNEL_COST if "tensormatch.engine.numba_loop" in sys.modules else LOAD_COST


def _compiled(traits: Traits, method: Method) -> Loop:
    if not traits.compilable:
        return numpy_loop(traits)
    import numba

    if numba.config.DISABLE_JIT:
        return numpy_loop(traits)
    loop = _numba_loop(traits)
    loop.prepare(method)
    return loop


@cache
def _numba_loop(traits: Traits) -> Any:
    from tensormatch.engine.numba_loop import NumbaLoop

    return NumbaLoop(traits)
