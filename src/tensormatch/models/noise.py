"""Tells a layer's fault from the rounding noise that it inherits.

Tolerances cannot: a correct model's error grows with depth until it misses them, while a subtle
fault may stay inside them. But noise grows by small steps, and a fault is a jump.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tensormatch.core.plurals import counted
from tensormatch.models.measuring import Measure
from tensormatch.report.words import number

JUMP = 4.0
"""In real models, clean layers had up to 2.5 times the error before them; a wrong epsilon had 5."""
_FEW = 16
"""The relative error of fewer values than this is large whenever they happen to be near zero."""
_SPIKE = 20.0
"""The worst error, as a share of the largest value, was up to 9 times the noise in a ResNet."""
_HEADROOM = 3.0
"""Inner layers may pass the ceiling by this factor, if the final outputs come back under it."""


class Band(NamedTuple):
    """Relative L2 errors that one float type's rounding can cause."""

    floor: float
    """In a single layer, even one with exact inputs."""
    ceiling: float
    """In a whole model, however slowly they build up."""
    name: str


# The narrow types add up in float32, so they stay closer to one rounding than float32 does.
_BANDS = {
    band.name: band
    for band in (
        Band(1.6e-2, 1e-1, "bfloat16"),
        Band(2e-3, 2e-2, "float16"),
        Band(2e-6, 1e-4, "float32"),
        Band(1e-7, 1e-6, "float64"),  # Its models often keep constants in float32.
    )
}


@dataclass
class Noise:
    """What the layers so far have shown."""

    level: float = 0.0
    band: Band = _BANDS["float64"]
    """For the latest layer: the coarser of its own and `inherited`."""
    inherited: Band = _BANDS["float64"]
    """Of the coarsest type that has had any error, which stays when values are widened again."""
    headroom: float = 1.0

    @classmethod
    def before(cls, measures: list[Measure], finals: list[Measure]) -> "Noise":
        """At the start of a run with these outputs."""
        last = cls()
        for measure in measures:
            last.meet(measure)
        settles = finals and all(final.rel_l2 <= last.band.ceiling for final in finals)
        return cls(headroom=_HEADROOM if settles else 1.0)

    def meet(self, measure: Measure) -> None:
        """Move on to the next layer."""
        own = [_BANDS.get(dtype.part.name, self.band) for dtype in measure.case.types]
        self.band = max(self.inherited, *own)
        if measure.rel_l2:
            self.inherited = self.band

    @property
    def ceiling(self) -> float:
        """The most that errors may drift to, unless a given tolerance has admitted more."""
        ceiling = self.band.ceiling * self.headroom
        return ceiling if self.level <= ceiling else math.inf

    @property
    def limit(self) -> float:
        """The largest error that the next layer may have."""
        return min(max(JUMP * self.level, self.band.floor), self.ceiling)

    def admit(self, measure: Measure) -> None:
        """Take in a layer that did not diverge."""
        typical = measure.rel_l2 <= self.limit or (measure.explicit and measure.rel_l2 < math.inf)
        if typical and measure.floats:
            self.level = max(self.level, measure.rel_l2)

    def objection(self, measure: Measure) -> str | None:
        """Why a layer diverges, if it does."""
        case, tally = measure.case, measure.tally
        if case.differences or tally is None:
            return "; ".join(case.differences.values())
        if tally.nonfinite_mismatched:
            return f"{counted(tally.nonfinite_mismatched, 'value')} NaN or wrongly infinite"
        if measure.explicit:
            return (
                None if case.evaluate(statistics=False).passed else "it misses the given tolerance"
            )
        if not tally.max_abs:
            return None
        if not measure.floats:
            return "its integers differ"
        if (tally.count < _FEW or not tally.peak) and case.evaluate(statistics=False).passed:
            return None
        error = f"its relative L2 error is {number(measure.rel_l2)}"
        jump = JUMP**2 if tally.count < _FEW else JUMP
        if measure.rel_l2 > max(jump * self.level, self.band.floor):
            before = f"at most {number(self.level)}" if self.level else "none"
            return f"{error}, after {before} in the layers before it"
        if measure.rel_l2 > self.ceiling:
            return f"{error}: it has drifted past {self.band.name}'s limit of {self.ceiling:g}"
        if tally.max_abs > max(self.band.ceiling, _SPIKE * self.level) * tally.peak:
            return f"a value is off by {number(tally.max_abs)}; the largest is {number(tally.peak)}"
        return None
