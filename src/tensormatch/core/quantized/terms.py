"""Brings codes and scales, as libraries store them, into the form that `Affine` takes."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensormatch.core.boxes import Shape, whole
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.packing import Unpacked
from tensormatch.core.quantization import Quantization
from tensormatch.core.quantized.affine import Affine
from tensormatch.core.quantized.groups import Groups
from tensormatch.core.view import View

E2M1, E4M3, E8M0 = (DTYPES[name] for name in ("float4_e2m1fn", "float8_e4m3fn", "float8_e8m0fnu"))
_FLOAT_NAMES = {"float4_e2m1fn": "fp4", "float6_e2m3fn": "fp6", "float8_e4m3fn": "fp8"}

MAX_SCALE_ERROR = 0.15
"""See `Quantization`. Rounding to nearest stays far within this, as it does for GGUF's types."""


def weight(
    library: str,
    codes: View,
    scale: View,
    block: Sequence[int] | None = None,
    *,
    zero: View | None = None,
    bias: View | None = None,
    factor: View | None = None,
    bits: int | None = None,
) -> Affine:
    """The parts of a weight, with the limits that its quantizer keeps if it rounds to nearest.

    Its type is named after the ``library``, the codes and the groups, as in ``gptq-int4-g128``.
    Terms may lack the last axes. ``block`` is described in `Groups.fitting`.
    """
    rank = len(codes.shape)
    if scale.dtype.name == "uint8":
        scale = retyped(scale, E8M0)
    if not scale.dtype.grid or scale.dtype.kind != "float":
        raise Error(f"its scales have the type {scale.dtype}")
    scale = _of_rank(scale, rank)
    zero, bias, factor = (term and _of_rank(term, rank) for term in (zero, bias, factor))
    groups = Groups.fitting(codes.shape, scale.shape, block)
    bits = bits or codes.dtype.bits
    kind = _float_name(codes.dtype, scale.dtype, groups) if codes.dtype.grid else f"int{bits}"
    name = "-".join(filter(None, [library, kind, _grouping(codes.shape, groups.block)]))
    # A power of two may be so far from the best scale that a correct tensor shrinks as a whole.
    fitted = scale.dtype is not E8M0
    return Affine(
        name,
        codes,
        groups,
        scale,
        zero,
        bias,
        factor,
        bits=bits,
        # Scales and zero points are often worked out in bfloat16, which shifts the whole range.
        clipping=0.0 if codes.dtype.grid else 0.5 + 2.0 ** (bits - 7),
        limits=Quantization(
            name,
            max_scale_error=MAX_SCALE_ERROR if fitted else math.inf,
            integer_bits=None if codes.dtype.grid else bits,
        ),
    )


def with_column_groups(parts: Affine, of_column: View | None) -> Affine:
    """``parts`` with the groups that quantizing in the order of the activations has left."""
    if of_column is None:
        return parts
    groups = parts.groups._replace(of_column=of_column)
    return parts._replace(name=f"{parts.name}-actorder", groups=groups)


def _of_rank(term: View, rank: int) -> View:
    shape = (1,) * rank if term.size == 1 else term.shape + (1,) * (rank - len(term.shape))
    return term if shape == term.shape else term.reshape(shape)


def _float_name(codes: DType, scale: DType, groups: Groups) -> str:
    name = _FLOAT_NAMES.get(codes.name, codes.name)
    if scale is E8M0:
        return f"mx{name}" if math.prod(groups.block) == 32 else f"{name}-ue8m0"
    return "nvfp4" if (codes, scale) == (E2M1, E4M3) else name


def _grouping(shape: Shape, block: Shape) -> str:
    if all(size >= length for size, length in zip(block[-2:], shape[-2:], strict=True)):
        return "tensor"
    if math.prod(block[:-1]) == 1:
        return "channel" if block[-1] >= shape[-1] else f"g{block[-1]}"
    return "x".join(map(str, block[-2:]))


def unpacked(words: View, dtype: DType, length: int | None = None) -> View:
    """The codes along the last axis of ``words``: all, or ``length`` if the last word has room."""
    codes = Unpacked(words, dtype)
    if length is None or length == codes.shape[-1]:
        return codes
    if not 0 <= (codes.shape[-1] - length) * dtype.bits < codes.word:
        held = f"{words.dtype}{list(words.shape)}"
        raise Error(f"{held} does not hold rows of {length:,} codes of {dtype.bits} bits")
    return codes.crop(whole((*codes.shape[:-1], length)))


def transposed(view: View) -> View:
    """``view`` with its last two axes exchanged."""
    rank = len(view.shape)
    return view.permute((*range(rank - 2), rank - 1, rank - 2))


def retyped(view: View, dtype: DType) -> View:
    """Bytes as a type that their file or framework lacks."""
    if view.dtype.carrier.itemsize != 1:
        raise Error(f"a tensor of {view.dtype} cannot hold {dtype}")
    return view.map(partial(np.ndarray.view, dtype=dtype.carrier), dtype)


def high_first(packed: View) -> View:
    """Bytes that hold their first code in the high four bits, as `unpacked` reads them."""
    return unpacked(packed, DTYPES["uint8"]).map(_nibbles_swapped, DTYPES["uint8"])


def _nibbles_swapped(packed: np.ndarray) -> np.ndarray:
    return packed << 4 | packed >> 4


def reciprocal(term: View) -> View:
    return term.map(partial(_divided, term.dtype), DTYPES["float32"])


def plus(term: View, added: float) -> View:
    return term.map(partial(_linear, term.dtype, 1.0, added), DTYPES["float32"])


def times(term: View, factor: float) -> View:
    return term.map(partial(_linear, term.dtype, factor, 0.0), DTYPES["float32"])


@np.errstate(all="ignore")
def _divided(dtype: DType, carried: np.ndarray) -> np.ndarray:
    return 1 / dtype.decode(carried).astype(np.float32)


@np.errstate(all="ignore")
def _linear(dtype: DType, factor: float, added: float, carried: np.ndarray) -> np.ndarray:
    return dtype.decode(carried).astype(np.float32) * np.float32(factor) + np.float32(added)


def codes_plus(codes: View, added: int) -> View:
    """Unsigned codes with a number added, wrapping around as they do in their packed fields."""
    return codes.map(partial(_wrapped, added, 1 << codes.dtype.bits), codes.dtype)


def _wrapped(added: int, count: int, codes: np.ndarray) -> np.ndarray:
    return codes + codes.dtype.type(added % count) & codes.dtype.type(count - 1)
