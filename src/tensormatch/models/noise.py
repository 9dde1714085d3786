"""Tells a layer's fault from the rounding noise that it inherits.

Tolerances cannot: a correct model's error grows with depth until it misses them, while a subtle
fault may stay inside them. But noise grows by small steps, and a fault is a jump.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tensormatch.core.dtypes import DType
from tensormatch.models.measuring import Measure
from tensormatch.report.words import counted, number

JUMP = 6.0
"""In a text encoder, clean layers had up to 2.5 times the error before them, and faults 12."""
_FEW = 16
"""The relative error of fewer values than this is large whenever they happen to be near zero."""
_SPIKE = 4.0
"""No one value may be off by more than this many ceilings of the largest."""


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
    """Of the coarsest type so far: its noise stays when values are widened again."""

    def meet(self, types: tuple[DType, DType]) -> None:
        self.band = max(self.band, *(_BANDS.get(dtype.part.name, self.band) for dtype in types))

    @property
    def limit(self) -> float:
        """The largest error that the next layer may have. Only a tolerance lifts the ceiling."""
        ceiling = max(self.band.ceiling, self.level * JUMP * (self.level > self.band.ceiling))
        return min(max(JUMP * self.level, self.band.floor), ceiling)

    def admit(self, measure: Measure) -> None:
        if _telling(measure) and measure.rel_l2 < 1:
            self.level = max(self.level, measure.rel_l2)

    def objection(self, measure: Measure) -> str | None:
        """Why a layer diverges, if it does."""
        case, tally = measure
        if case.differences or tally is None:
            return "; ".join(case.differences.values())
        if tally.nonfinite_mismatched:
            return f"{counted(tally.nonfinite_mismatched, 'value')} NaN or wrongly infinite"
        if measure.explicit:
            return "it misses the given tolerance" if case.passes() is None else None
        if not tally.max_abs:
            return None
        if not all(dtype.grid for dtype in case.types):
            return "its integers differ"
        if not _telling(measure) and case.passes() is not None:
            return None
        error = f"its relative L2 error is {number(tally.rel_l2)}"
        if tally.rel_l2 > max(JUMP * self.level, self.band.floor):
            before = f"at most {number(self.level)}" if self.level else "none"
            return f"{error}, after {before} in the layers before it"
        if tally.rel_l2 > self.limit:
            return f"{error}: it has drifted past the {self.limit:g} that {self.band.name} explains"
        if tally.max_abs > _SPIKE * max(self.band.ceiling, self.limit) * tally.peak:
            return f"a value is off by {number(tally.max_abs)}; the largest is {number(tally.peak)}"
        return None


def _telling(measure: Measure) -> bool:
    """Whether the relative error says how precise the layer is."""
    tally = measure.tally
    floats = all(dtype.grid for dtype in measure.case.types)
    return floats and tally is not None and tally.count >= _FEW and tally.peak > 0
