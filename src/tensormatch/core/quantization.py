"""`Quantization`: how a tensor was quantized, and how much error that explains."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from tensormatch.core.dtypes import DType

if TYPE_CHECKING:
    from tensormatch.core.view import View

MAX_REL_L2 = 0.99
"""The loosest limit on the relative L2 error. Steps alone may be so wide that zeros would pass."""
RUN_TIME = "scale for run time"
"""The kind of a tensor that a quantizer adds for activations or caches."""

Flaw = str | Callable[[], str | None]
"""Why a loader would go wrong with a weight, or a function that reads some values to tell."""


class BlockFit(NamedTuple):
    """How to judge the scale that fits each block, and each row."""

    length: int
    """How many values along the last axis share a scale."""
    underflow: float
    """The error that remains in a block whose scale is too small for its type."""
    leeway: float = 0.0
    """How much further than its noise explains a quantizer may move the scale of a block."""


class Quantization(NamedTuple):
    """The storage type of quantized values, with the bounds that a correct quantizer keeps."""

    name: str
    """The type as users know it, such as ``Q4_K`` or ``qint8``."""
    max_error: "View | None" = None
    """How far each value may have moved, as floats of the tensor's shape. ``None`` if unknown."""
    max_rel_l2: float = MAX_REL_L2
    """The largest relative L2 error of the whole tensor."""
    max_scale_error: float = math.inf
    """The largest error of the best-fit scale, as a multiple of the relative error beside it."""
    block_fit: BlockFit | None = None
    """Set where `max_error` is loose enough to hide a wrong scale in a block or a row."""
    casts: tuple[DType, ...] = ()
    """The types that the values may have been cast to before they were quantized."""
    integer_bits: int | None = None
    """The width of the codes, if they are integers."""
    calibration: str | None = None
    """The method, such as GPTQ, that may have moved the values on purpose."""
    undecodable: str | None = None
    """Why the values cannot be decoded, if they cannot. Such a tensor differs from any other."""
    flaws: tuple[Flaw, ...] = ()

    def flaw(self) -> str | None:
        """The first of the `flaws`. Such a tensor matches only one with the same flaw."""
        found = (flaw if isinstance(flaw, str) else flaw() for flaw in self.flaws)
        return next(filter(None, found), None)

    def rearranged(self, change: Callable[["View"], "View"]) -> "Quantization":
        """The same bounds for values that ``change`` has rearranged."""
        return self._replace(max_error=self.max_error and change(self.max_error))


def loosest_fit(parts: Iterable[Quantization]) -> BlockFit | None:
    """A `BlockFit` that suits all of ``parts``, if any of them has one."""
    fits = [part.block_fit for part in parts if part.block_fit]
    return BlockFit._make(map(max, zip(*fits, strict=True))) if fits else None
