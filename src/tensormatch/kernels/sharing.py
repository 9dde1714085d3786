"""Runs the kernel and the reference to see which constant weights both really compute from."""

import math
from dataclasses import replace
from functools import lru_cache

from tensormatch.check.assertions import same_bits
from tensormatch.kernels.cases import Case
from tensormatch.kernels.constants import Constant, Holdings, shared_constants
from tensormatch.kernels.trials import Harness

_MOST_TRIED = 16
"""The most constants that are tried one by one, to see whether a module reads them."""


def constants_to_vary(harness: Harness) -> tuple[Constant, ...]:
    """The constant weights to vary.

    A side that holds more values than the other may compute from a copy of a weight, folded or
    packed beforehand. Such a weight varies only if its values are seen to matter to that side.
    """
    specification = harness.specification
    typical = Case(specification.dtypes[0], specification.typical)
    ours, theirs = _holdings(harness, typical)
    spare = ours.beyond(theirs), theirs.beyond(ours)
    observed = lru_cache(2)(lambda *varied: harness.observe(replace(typical, constants=varied)))
    last_run = harness.runs + _MOST_TRIED

    def is_read(constant: Constant, side: int) -> bool:
        if spare[side] < math.prod(constant.shape):
            return True
        if harness.runs > last_run or not (before := observed()):
            return False
        after = observed(constant)
        return after is not None and not same_bits(before[side], after[side])

    return tuple(c for c in shared_constants(ours, theirs) if is_read(c, 0) and is_read(c, 1))


def _holdings(harness: Harness, typical: Case) -> tuple[Holdings, Holdings]:
    """What the kernel and the reference hold. A function holds what it reads while it runs."""
    specification, runner = harness.specification, harness.runner
    ours, theirs = map(runner.holdings, (specification.kernel, specification.reference))
    has_constants = any(value is not None for *_, value in (*ours.weights, *theirs.weights))
    is_needed = has_constants or specification.grad
    if is_needed and (borrowed := runner.borrowed(lambda: harness.observe(typical))):
        return (ours, borrowed) if ours.weights else (borrowed, theirs)
    return ours, theirs
