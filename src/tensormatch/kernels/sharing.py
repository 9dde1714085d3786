"""Runs the kernel and the reference to see which constant weights both really compute from."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tensormatch.check.assertions import same_bits
from tensormatch.core.errors import Error
from tensormatch.kernels.constants import Constant, Holdings, paired
from tensormatch.kernels.outputs import Results, results_of
from tensormatch.kernels.running.callables import module_behind
from tensormatch.kernels.trials import Harness

_MOST_TRIED = 16
"""The most constants that are tried one by one, to see whether a module reads them."""


class Constants(NamedTuple):
    """The reference's constant weights."""

    shared: tuple[Constant, ...]
    """Those that can vary on both sides."""
    unshared: tuple[Constant, ...]
    """The others, unless the kernel holds no arrays at all, and so plainly has no weights."""


def constants_of(harness: Harness) -> Constants:
    """Tell which constant weights can vary.

    A side that holds more values than the other may compute from a copy of a weight, folded or
    packed beforehand. Such a weight varies only if its values are seen to matter to that side.
    """
    typical = harness.typical
    ours, theirs = _holdings(harness)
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

    every = list(paired(ours, theirs))
    shared = tuple(c for c in every if c.ours and is_read(c, 0) and is_read(c, 1))
    has_arrays = ours.size or ours.others
    return Constants(shared, tuple(c for c in every if has_arrays and c not in shared))


def blind_spot(harness: Harness, unshared: tuple[Constant, ...]) -> str | None:
    """A warning, if the reference computes from a constant that could not vary in the kernel.

    Nothing tells a kernel that forgets it from one that keeps it out of sight, or in another form.
    """
    typical = harness.typical

    def results(*varied: Constant) -> Results:
        exact = harness.reference.exact(replace(typical, constants=varied), harness.inputs(typical))
        return results_of(exact._replace(gradients={}), in_place=False)

    with suppress(Error):  # A reference may insist on the values that it has.
        before = results() if unshared else None
        for each in unshared[:_MOST_TRIED]:
            if not same_bits(before, results(each)):
                return (
                    f"the reference's {each.theirs[0]} is all {each.value:g} and could not be "
                    "varied in the kernel, so a fault behind it would pass; give it random values"
                )
    return None


def _holdings(harness: Harness) -> tuple[Holdings, Holdings]:
    """What the kernel and the reference hold. A function holds what it reads while it runs."""
    specification, runner = harness.specification, harness.runner
    ours, theirs = map(runner.holdings, (specification.kernel, specification.reference))
    if borrowed := runner.borrowed(lambda: harness.observe(harness.typical)):
        return (
            (borrowed, theirs) if module_behind(specification.kernel) is None else (ours, borrowed)
        )
    return ours, theirs
