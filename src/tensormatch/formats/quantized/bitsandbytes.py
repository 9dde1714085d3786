"""The layouts of bitsandbytes. Its tensors describe themselves, so decoding needs no config."""

import json
import math

from tensormatch.core.dtypes import DTYPES, dtype_of
from tensormatch.core.errors import Error
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine, constant
from tensormatch.core.view import View
from tensormatch.formats import limits
from tensormatch.formats.quantized.weights import Settings, Weight

_FLOAT16 = DTYPES["float16"]
_STATE_BYTES = 4096


def four_bits(stored: Weight, settings: Settings) -> Affine:
    """NF4 and FP4: the flattened weight, as indices into a codebook that the file holds."""
    kind = "nf4" if stored.get(".quant_state.bitsandbytes__nf4") else "fp4"
    state = json.loads(bytes(stored.numbers(f".quant_state.bitsandbytes__{kind}", _STATE_BYTES)))
    shape, block = tuple(state["shape"]), state["blocksize"]
    if len(shape) > limits.RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise Error("its quant_state has no valid shape")
    packed = terms.high_first(stored[""].reshape((stored[""].size,)))
    codes = terms.unpacked(packed, DTYPES["uint4"], math.prod(shape))
    nested = stored.get(".nested_absmax") is not None
    scale = _nested_scales(stored, state) if nested else stored[".absmax"]
    parts = terms.weight("", codes, scale, [block])
    return parts._replace(
        name=f"bnb-{kind}-g{block}{'-nested' * nested}",
        codebook=_codebook(stored, ".quant_map", 16),
        clipping=0.0,
        shape=shape,
        limits=parts.limits._replace(casts=(dtype_of(state["dtype"]),)),
    )


def _nested_scales(stored: Weight, state: Settings) -> View:
    """With double quantization, the scales less their mean are themselves codes of 8 bits."""
    codes = terms.retyped(stored[".absmax"], DTYPES["uint8"])
    scale, mean = stored[".nested_absmax"], constant(state["nested_offset"])
    parts = terms.weight("", codes, scale, [state["nested_blocksize"]], bias=mean)
    return parts._replace(codebook=_codebook(stored, ".nested_quant_map", 256), clipping=0.0).view()


def _codebook(stored: Weight, suffix: str, length: int) -> tuple[float, ...]:
    levels = stored.numbers(suffix, length)
    if len(levels) < length or not all(map(math.isfinite, levels)):
        raise Error(f"{stored.stem + suffix!r} does not hold {length} finite levels")
    return tuple(levels)


def eight_bits(stored: Weight, settings: Settings) -> Affine:
    """LLM.int8: ``SCB`` is the largest magnitude of each row, and the code 127 stands for it."""
    if stored.get("weight_format") is not None and any(stored.numbers("weight_format", 1)):
        raise Error("its codes are tiled for an old GPU kernel, which cannot be read")
    codes = stored.matrix("weight", "int8")
    parts = terms.weight("bnb", codes, stored["SCB"], factor=constant(1 / 127))
    # It casts the weight to float16, and computes in that.
    return parts._replace(rounding=2.0**-10, limits=parts.limits._replace(casts=(_FLOAT16,)))
