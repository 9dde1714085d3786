"""The layouts of compressed-tensors, which llm-compressor writes and vLLM reads."""

from functools import partial

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine, constant
from tensormatch.core.view import View
from tensormatch.formats.quantized.weights import (
    Settings,
    Weight,
    config_groups,
    first_fitting,
    width,
)

PACKS = {
    **{f"{kind}-quantized": False for kind in ("int", "float", "naive", "mxfp8")},
    **{f"{kind}pack-quantized": True for kind in ("", "nvfp4-", "mxfp4-", "mxfp6-")},
}
"""Whether each format packs its codes."""
_FORMATS = {*PACKS, "dense", "mixed-precision"}
_PACKED_FLOATS = {4: terms.E2M1, 6: DTYPES["float6_e2m3fn"]}


def unknown_format(settings: Settings) -> str | None:
    """A format in the config that is not read: a sparse one, say, or one for a single kernel."""
    parts = settings, settings.get("sparsity_config") or {}, *config_groups(settings)
    formats = [part.get("format") or "dense" for part in parts]
    return next((format for format in formats if format not in _FORMATS), None)


def join(stored: Weight, settings: Settings) -> Affine | None:
    codes = stored.get("_packed") or stored.get("")
    if codes is None or (codes.dtype.grid and codes.dtype.bits > 8):  # Saved without compression.
        return None
    options = [group["weights"] for group in config_groups(settings) if group.get("weights")]
    return first_fitting(options, partial(_joined, stored))


def _joined(stored: Weight, settings: Settings) -> Affine:
    bits = width(settings, "num_bits")
    codes, scale = _codes(stored, bits, settings.get("type", "int")), stored["_scale"]
    size = settings.get("group_size") or 0
    block = settings.get("block_structure") or ([size] if size > 0 else [codes.shape[-1]])
    asymmetric = not settings.get("symmetric", True)
    divisor = stored.get("_global_scale")
    parts = terms.weight(
        "ct-asym" if asymmetric else "ct",
        codes,
        scale,
        block,
        zero=_zero(stored, codes, scale, asymmetric),
        factor=divisor and terms.reciprocal(divisor),
        bits=bits,
    )
    parts = terms.with_column_groups(parts, stored.group_indices("_g_idx", parts))
    return parts._replace(limits=parts.limits._replace(calibration="GPTQ or AWQ"))


def _codes(stored: Weight, bits: int, kind: str) -> View:
    if stored.get("_packed") is None:
        codes = stored.matrix("")
        if codes.dtype.kind != kind or codes.dtype.bits != 8:
            raise Error(f"its codes are {codes.dtype}, but the config says {kind}{bits}")
        return codes
    if kind == "float" and bits in _PACKED_FLOATS:
        return terms.unpacked(stored.matrix("_packed", "uint8"), _PACKED_FLOATS[bits])
    if kind != "int":
        raise Error(f"packed codes of {kind}{bits} cannot be read")
    words, shape = stored.matrix("_packed", "int32"), stored.numbers("_shape", 8)
    if shape[:-1] != list(words.shape[:-1]):
        raise Error(f"its codes of shape {list(words.shape)} do not fit its shape, {shape}")
    return terms.unpacked(words, DTYPES[f"uint{bits}"], shape[-1])


def _zero(stored: Weight, codes: View, scale: View, asymmetric: bool) -> View | None:
    """Packed codes and zero points have half their range added, which makes them unsigned."""
    zero = stored["_zero_point"] if asymmetric else stored.get("_zero_point")
    if codes.dtype.kind != "uint":
        return zero
    half = 1 << codes.dtype.bits - 1
    if zero is None:
        return constant(half)
    if zero.dtype.name != "int32":
        return terms.plus(zero, half)
    rows = terms.transposed(stored.matrix("_zero_point"))
    return terms.transposed(terms.unpacked(rows, codes.dtype, scale.shape[-2]))
