"""`Claim`: a guess at a cause, in the form in which it can be tested.

Finders only make claims. `verification.verify` alone decides whether one is verified.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.explain.evidence import Check, Evidence
from tensormatch.explain.sample import Rounding
from tensormatch.report.findings import Cause

EVIDENCE_BITS = 20.0
"""The evidence that a verified cause needs: noise would fit as well once in ``2**bits`` tries."""
FEW_EVIDENCE_BITS = 6.0
"""The same for a guess without free numbers, such as a flip, which noise can hardly imitate."""
EVERY_MISMATCH = "that accounts for every mismatch"
"""The conclusion of a fault that loses information, and so cannot be undone."""


class Line(NamedTuple):
    """What a claim of a factor or an offset has fitted."""

    factor: bool
    offset: bool
    round: bool = False
    """Whether the number is a power of two, or a whole offset."""
    slices: np.ndarray | None = None
    """If there are several numbers: which one applies at each of the sample's points, or -1."""

    @classmethod
    def of(cls, factor: float, offset: float) -> "Line":
        """The line of one factor and one offset for all values."""
        is_round = offset.is_integer() and abs(math.frexp(factor)[0]) == 0.5
        return cls(factor != 1, offset != 0, is_round)


@dataclass
class Claim:
    """The claim that both sides are the same once a fault is taken into account.

    It gives the sample's values twice over: `actual` with the fault undone, or `expected` with
    the fault applied. The side that it leaves out is the sample's own.
    """

    evidence: Evidence
    cause: Cause
    checks: Iterable[Pair | Check]
    """What must match in the whole tensor. A bare pair is judged by `criterion`."""
    actual: np.ndarray | None = None
    expected: np.ndarray | None = None
    covers: np.ndarray | None = None
    """Which of the sample's points the claim speaks of, if not all."""
    extra_atol: np.ndarray | None = None
    """The quantization's bounds at the sample's points, if the claim changes them."""
    rounding: Rounding | None = None
    """The rounding that the fault, or undoing it, adds."""
    fitted: int = 0
    """How many numbers were chosen to suit the sample."""
    line: Line | None = None
    """What those numbers are."""
    needed: float = EVIDENCE_BITS
    """The bits of evidence that rule out chance. Zero if the finder has ruled it out itself."""
    conclusion: str | None = None
    """How the text ends once verified. By default it says how well undoing the fault matches."""
    caveat: str | None = None
    """Why this is only a hint, even if it holds."""
    worth_a_hint: bool = True
    """Whether to mention the claim if it only helps."""
    equivalents: Iterable[Cause] = ()
    """Other names for the same fault."""

    @property
    def criterion(self) -> Criterion:
        """The criterion that failed, with room for three of the claim's roundings."""
        if self.rounding is None:
            return self.evidence.criterion
        return self.evidence.loosened(3 * self.rounding.relative, self.rounding.absolute)


Finder = Callable[[Evidence], Iterator[Claim | Cause]]
"""Looks for one kind of cause. It yields claims, and as a `Cause` a hint that has no test."""


def guess(kind: str, text: str, fix: str | None = None, /, **parameters: object) -> Cause:
    """A cause that has not been tested."""
    return Cause(kind, False, text, parameters, None, fix)


def hint(cause: Cause, caveat: str) -> Cause:
    """``cause`` as a hint, with the reason why it is not verified."""
    return replace(cause, verified=False, text=f"{cause.text}; {caveat}")
