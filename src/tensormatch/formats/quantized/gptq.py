"""GPTQ's and AWQ's ``qweight``, ``qzeros`` and ``scales``, which are stored as (in, out)."""

from collections.abc import Callable
from functools import partial

from tensormatch.core.boxes import whole
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.packing import AWQ_PLACES, Fields
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine, constant
from tensormatch.core.view import View
from tensormatch.formats.quantized.weights import (
    Settings,
    Weight,
    first_fitting,
    own_settings,
    width,
)

_WORDS = ("int32", "int16", "int8")
_ROUNDING = 2.0**-7
"""Packers get the rounded weight in the model's type, often bfloat16, and round it again."""

Layout = Callable[[Weight, Settings], Affine]


def gptq(stored: Weight, settings: Settings) -> Affine:
    format = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if format not in ("gptq", "gptq_v2"):
        raise Error(f"GPTQ's format {format!r} cannot be read")
    return _in_any_setting(stored, settings, partial(_gptq, lowered=format == "gptq"))


def awq(stored: Weight, settings: Settings) -> Affine:
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version not in ("gemm", "gemv"):
        raise Error(f"AWQ's version {version!r} cannot be read")
    return _in_any_setting(stored, settings, _awq_gemm if version == "gemm" else _awq_gemv)


def auto_round(stored: Weight, settings: Settings) -> Affine:
    """AutoRound's own format is one of the other two, as its ``packing_format`` says."""
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto_gptq")
    if "awq" in packing:
        return _in_any_setting(stored, settings, _awq_gemm)
    lowered = "gptq" in packing and "gptqmodel" not in packing
    return _in_any_setting(stored, settings, partial(_gptq, lowered=lowered))


def _in_any_setting(stored: Weight, settings: Settings, layout: Layout) -> Affine:
    return first_fitting(own_settings(settings), partial(layout, stored))


def _gptq(stored: Weight, settings: Settings, lowered: bool) -> Affine:
    """Codes are packed along the inputs. Zero points are ``lowered`` by one before version 2."""
    dtype = DTYPES[f"uint{width(settings, 'bits', (2, 3, 4, 8))}"]
    scale, indices = stored.matrix("scales"), stored.get("g_idx")
    words = terms.transposed(stored.matrix("qweight", *_WORDS))
    codes = terms.unpacked(words, dtype, indices.size if indices else None)
    zero = terms.unpacked(stored.matrix("qzeros", *_WORDS), dtype, scale.shape[-1])
    zero = terms.codes_plus(zero, 1) if lowered else zero
    library = "gptq" if settings.get("sym", True) else "gptq-asym"
    block = _block(settings, codes.shape[-1])
    parts = terms.weight(
        library, codes, terms.transposed(scale), block, zero=terms.transposed(zero)
    )
    parts = terms.with_column_groups(parts, stored.group_indices("g_idx", parts))
    return parts._replace(
        rounding=_ROUNDING,
        limits=parts.limits._replace(calibration="GPTQ"),
    )


def _awq_gemm(stored: Weight, settings: Settings) -> Affine:
    """Codes and zero points are packed along the outputs, in an interleaved order."""
    dtype = DTYPES[f"uint{width(settings, 'bits', (4,))}"]

    def unpacked(suffix: str) -> View:
        return Fields(terms.transposed(stored.matrix(suffix, "int32")), dtype, -2, AWQ_PLACES)

    symmetric = not settings.get("zero_point", True) and stored.get("qzeros") is None
    zero = constant(8) if symmetric else unpacked("qzeros")
    return _awq(unpacked("qweight"), terms.transposed(stored.matrix("scales")), zero, settings)


def _awq_gemv(stored: Weight, settings: Settings) -> Affine:
    """Everything is (out, in) and in plain order, and the groups are padded."""
    dtype = DTYPES[f"uint{width(settings, 'bits', (4,))}"]
    codes, zero = (terms.unpacked(stored.matrix(n, "int32"), dtype) for n in ("qweight", "qzeros"))
    count = -(-codes.shape[-1] // _block(settings, codes.shape[-1])[0])
    scale, zero = (
        term.crop(whole((*term.shape[:-1], min(count, term.shape[-1]))))
        for term in (stored.matrix("scales"), zero)
    )
    return _awq(codes, scale, zero, settings)


def _awq(codes: View, scale: View, zero: View, settings: Settings) -> Affine:
    parts = terms.weight("awq", codes, scale, _block(settings, codes.shape[-1]), zero=zero)
    return parts._replace(rounding=_ROUNDING, limits=parts.limits._replace(calibration="AWQ"))


def _block(settings: Settings, inputs: int) -> list[int]:
    size = settings.get("group_size") or -1
    return [size if size > 0 else inputs]
