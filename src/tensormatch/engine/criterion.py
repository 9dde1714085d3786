"""What counts as a match for one pair of tensors, with every default already resolved."""

from typing import NamedTuple

from tensormatch.engine.tally import Tally


class Criterion(NamedTuple):
    """A value matches when it meets every limit here. The default is exact equality."""

    rtol: float = 0.0
    atol: float = 0.0
    equal_nan: bool = True
    bitwise: bool = False
    max_ulp: int | None = None

    # Limits on the tensor as a whole.
    max_rel_l2: float | None = None
    outliers: float = 0.0
    outlier_atol: float = 0.0

    # The scan sees ``actual * gain + bias``: how a suspected factor or offset is undone.
    # The host masks values by zeroing both sides, so a bias must not be used with a mask.
    gain: float = 1.0
    bias: float = 0.0

    def accepts(self, tally: Tally) -> bool:
        if self.max_rel_l2 is not None and tally.rel_l2 > self.max_rel_l2:
            return False
        if tally.nonfinite_mismatched or tally.worst is None:
            return not tally.mismatched
        few = tally.mismatched / tally.count <= self.outliers
        return few and tally.worst.error <= self.outlier_atol
