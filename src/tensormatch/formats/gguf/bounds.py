"""How far a correct quantizer may move a value, for each of GGUF's types."""

import math
from typing import NamedTuple

import numpy as np

_HALF_SUBNORMAL = 2.0**-25
"""The error of rounding a tiny scale to float16."""


class Scheme(NamedTuple):
    """The error that one quantized type allows, in quantization steps.

    A step is measured on a block's decoded values and not taken from its stored scale, so that a
    scale that is too large cannot widen the limit.
    """

    steps: float
    """How many steps lie between zero and the largest magnitude, or across an `offset` range."""
    underflow: float
    """The error that remains where the scale is too small for its type."""
    bound: float | None
    """The largest error of a correct quantization, in steps. See benchmarks/gguf_bounds.py.

    ``None`` where that is as large as the values themselves, so that zeros would pass for them.
    """
    weighted_bound: float | None
    """The same under an importance matrix, which gives up on the weights that matter least."""
    offset: bool = False
    clips: bool = False
    """Whether only the top code needs all of `bound`, and the others half a step less."""
    max_scale_error: float = 0.15
    """See `Quantization.max_scale_error`. A wrong scale moves most values by less than a step."""
    float4: bool = False
    """Whether the codes are E2M1 floats, whose steps grow with them."""

    def hides_a_scale(self, weighted: bool) -> bool:
        """Whether the bound is so loose that a block with a wrong scale could stay within it."""
        bound = self.weighted_bound if weighted else self.bound
        is_rounded_to_nearest = self.float4 or (self.clips and not weighted)
        return (bound or 0) > max(0.75, self.steps / 20) and not is_rounded_to_nearest


def _f16(multiplier: float) -> float:
    """The underflow of a type whose float16 scale is multiplied by at most this much."""
    return multiplier * _HALF_SUBNORMAL


SCHEMES = {
    "Q8_0": Scheme(127, _f16(128), 0.57, 0.57),
    "Q5_0": Scheme(16, _f16(16), 1.01, 8.1, clips=True),
    "Q5_1": Scheme(31, _f16(32), 0.52, 5.2, offset=True),
    "Q4_0": Scheme(8, _f16(8), 1.01, 6.6, clips=True),
    "Q4_1": Scheme(15, _f16(16), 0.51, 7.0, offset=True),
    "Q6_K": Scheme(32, _f16(128 * 32), 0.7, 8.0),
    "Q5_K": Scheme(31, _f16(63 * 32), 1.3, 5.0, offset=True),
    "Q4_K": Scheme(15, _f16(63 * 16), 1.1, 5.0, offset=True),
    "Q3_K": Scheme(4, _f16(32 * 4), 1.3, None),
    "Q2_K": Scheme(3, _f16(15 * 4), 1.0, None, offset=True),
    "IQ4_NL": Scheme(127 / 24, _f16(127), 0.9, 3.0),
    "IQ4_XS": Scheme(127 / 24, _f16(32 * 127), 0.9, 2.5),
    "IQ3_S": Scheme(7.5, _f16(31 * 15), 3.8, 6.0, max_scale_error=0.3),
    "IQ3_XXS": Scheme(6.2, _f16(8 * 62), 4.7, None),
    "IQ2_S": Scheme(2.4, _f16(4 * 43), 1.9, None, max_scale_error=0.3),
    "IQ2_XS": Scheme(2.4, _f16(4 * 43), None, None),
    "IQ2_XXS": Scheme(2.4, _f16(4 * 43), None, None),
    "IQ1_M": Scheme(1, _f16(17), None, None),
    "IQ1_S": Scheme(1, _f16(17), None, None),
    "TQ2_0": Scheme(1, _f16(1), 0.51, 0.51, max_scale_error=3),
    "TQ1_0": Scheme(1, _f16(1), 0.51, 0.51, max_scale_error=3),
    # Their scales are so coarse that a correct quantizer can scale a constant tensor by a lot.
    "MXFP4": Scheme(3, 2.0**-126, 1.01, 1.01, max_scale_error=math.inf, float4=True),
    "NVFP4": Scheme(3, 6 * 2.0**-10, 0.65, 0.65, max_scale_error=math.inf, float4=True),
}


WEIGHTED_REL_L2 = {
    "Q5_0": 0.14,
    "Q5_1": 0.12,
    "Q4_0": 0.26,
    "Q4_1": 0.24,
    "Q6_K": 0.08,
    "Q5_K": 0.1,
    "Q4_K": 0.2,
    "IQ4_NL": 0.22,
    "IQ4_XS": 0.22,
    "IQ3_S": 0.72,
}
"""The limit on the relative L2 error under an importance matrix: twice the worst measured.

`weighted_bound` alone would let a doubled tensor pass.
"""


CLIPPED_SCALE_ERROR = 1.0
"""`max_scale_error` for the types that clip, when no importance matrix is used.

The quantizer then does not search for the scale, and clips half of a ternary weight's values.
"""


WEIGHTED_LEEWAY = 0.5
"""`BlockFit.leeway` for the types that clip, under an importance matrix.

The quantizer may then fit a block's scale to its one most important value, however small that is.
"""


def step_of(blocks: np.ndarray, encoding: str) -> np.ndarray:
    """The coarsest step of each row of decoded ``blocks``."""
    scheme = SCHEMES[encoding]
    # With short blocks, NumPy reduces several times faster along the outer axis.
    columns = np.ascontiguousarray(blocks.T) if blocks.shape[1] < 256 else blocks.T
    low, high = columns.min(0), columns.max(0)
    largest = np.maximum(high, -low)
    if not scheme.offset:
        return largest / np.float32(scheme.steps)
    if encoding.endswith("_K"):  # Their offsets cannot be positive.
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    return (high - low) / np.float32(scheme.steps) + largest * np.float32(2.0**-10)


def is_top_code(blocks: np.ndarray, step: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Which values have the top code, and so may have been clipped by up to one step.

    The largest magnitude takes the lowest code, and no code is its exact negative.
    """
    return abs(abs(blocks) - (scheme.steps - 1) * step) < step / 2


def float4_rounding(blocks: np.ndarray, scales: np.ndarray, underflow: float) -> np.ndarray:
    """Half the gap above each value, or infinity where it may have been clipped.

    A block whose codes all stay below 2 has an oversized scale, which does not count.
    """
    codes = abs(blocks) / scales
    gaps = np.select([codes < 1.75, codes < 3.5, codes < 5], [0.5, 1, 2], np.inf)
    top = codes.max(axis=1, keepdims=True)
    counted = np.where(top < 1.75, np.minimum(scales * top / 6 + 4 * underflow, scales), scales)
    return np.where(scales > 0, 0.505 * gaps * counted, np.inf).astype(np.float32)
