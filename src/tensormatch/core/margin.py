"""`Margin`: how near an error came to what rounding explains."""

from typing import Literal, NamedTuple

Test = Literal["slice", "whole", "value", "bias", "nonfinite"]


class Margin(NamedTuple):
    """The deciding test of a tensor that is judged against a baseline."""

    ratio: float
    """The error as a multiple of its limit. Up to 1 passes."""
    test: Test
    """What was measured: the L2 error of a slice or of the whole, the largest error of a value,
    the mean signed error, or the places of NaN and infinity."""
    axis: int | None = None
    start: int | None = None
    stop: int | None = None
    """For a slice: its axis, and its half-open range of indices there."""
    noise: float = 0.0
    """The baseline's own relative L2 error."""

    @property
    def passed(self) -> bool:
        return self.ratio <= 1
