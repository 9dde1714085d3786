"""FP8 and FP4 codes with scales, as Transformers, DeepSeek, gpt-oss and ModelOpt store them."""

from tensormatch.core.errors import Error
from tensormatch.core.packing import Fields
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine
from tensormatch.formats.quantized.weights import Settings, Weight


def scaled(stored: Weight, settings: Settings) -> Affine | None:
    """Codes under the weight's own key. Despite its name, ``_scale_inv`` multiplies them too."""
    codes = stored.get("")
    if codes is None or codes.dtype.bits > 8:
        return None
    scale = stored.get("_scale_inv") or stored["_scale"]
    block = settings.get("weight_block_size")
    if not codes.dtype.grid:  # Bytes in a checkpoint of floats hold two FP4 codes each.
        codes, block = terms.unpacked(stored.matrix("", "int8", "uint8"), terms.E2M1), None
    return terms.weight("", codes, scale, block, factor=stored.get("_scale_2"))


def modelopt(stored: Weight, settings: Settings) -> Affine | None:
    algorithm = str(settings.get("quant_algo"))
    if not algorithm.startswith(("FP8", "NVFP4")):
        raise Error(f"ModelOpt's {algorithm!r} cannot be read")
    return scaled(stored, settings)


def mxfp4_blocks(stored: Weight, settings: Settings) -> Affine | None:
    """gpt-oss stores experts as (expert, out, block, byte); the original is (expert, in, out)."""
    if stored.get("_blocks") is None:
        return None
    blocks, scales = stored.matrix("_blocks", "uint8"), stored.matrix("_scales")
    if blocks.shape[:-1] != scales.shape:
        raise Error(f"scales of shape {list(scales.shape)} do not fit {list(blocks.shape)}")
    *outer, count, size = blocks.shape
    packed = terms.transposed(blocks.reshape((*outer, count * size)))
    codes = Fields(packed, terms.E2M1, axis=-2, places=(0, 1))
    return terms.weight("", codes, terms.transposed(scales), (2 * size, 1))
