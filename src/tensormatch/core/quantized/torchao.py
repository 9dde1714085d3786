"""torchao's subclasses of ``torch.Tensor``, whether they are in memory, pickled or flattened.

Each keeps its codes and scales in attributes. Those that are tiled for one kernel are not read.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tensormatch.core.boxes import Shape, whole
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine
from tensormatch.core.view import View

Attributes = Mapping[str, Any]
"""A tensor's attributes, with a `View` for each inner tensor, and its own ``shape`` if known."""

PARTS = {
    *("qdata", "scale", "zero_point", "per_tensor_scale"),
    *("quantized_data", "quantized_scalers", "quantization_factor", "scaler_mean", "nf4"),
}
"""The inner tensors that make up the values."""
OF_ACTIVATIONS = "act"
"""The start of the names of the attributes that say how a layer's inputs are quantized."""
_LIBRARY = "torchao"
_BFLOAT16_TWICE = 2.0**-7
_MX_CODES = {"fp6_e2m3": "float6_e2m3fn", "fp6_e3m2": "float6_e3m2fn"}


def wrapped_view(kind: str, attributes: Attributes) -> View | None:
    """The values of a tensor of the class called ``kind``, or ``None`` if that is not known."""
    if kind not in _CLASSES:
        return None
    try:
        parts = _CLASSES[kind](attributes)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"the attributes of this {kind} are not torchao's ({error!r})") from error
    if attributes.get("act_pre_scale") is not None:
        parts = parts._replace(limits=parts.limits._replace(calibration="AWQ or SmoothQuant"))
    return parts.view()


def _plain(attributes: Attributes) -> Affine:
    """One code to a byte, though integers may use fewer of its bits."""
    codes, zero = attributes["qdata"], attributes.get("zero_point")
    target = DTYPES.get(_name(attributes.get("target_dtype")), codes.dtype)
    bits = 7 if attributes.get("reduce_range") else target.bits
    block = attributes.get("block_size")
    scale, zero = _gridded(attributes["scale"], codes, block), zero and _gridded(zero, codes, block)
    return terms.weight(_LIBRARY, codes, scale, block, zero=zero, bits=bits)


def _gridded(term: View, codes: View, block: list[int] | None) -> View:
    """Some versions flatten their scales."""
    if not block or len(block) != len(codes.shape) or min(block) < 1:
        return term
    grid = tuple(-(-length // size) for length, size in zip(codes.shape, block, strict=True))
    return term.reshape(grid) if term.shape != grid and term.size == math.prod(grid) else term


def _int4(attributes: Attributes) -> Affine:
    """Its terms are stored by columns, and its ``zero_point`` is an offset to add."""
    codes = terms.unpacked(attributes["qdata"], DTYPES["int4"])
    scale, bias = (terms.transposed(attributes[name]) for name in ("scale", "zero_point"))
    return terms.weight(_LIBRARY, codes, scale, attributes["block_size"], bias=bias)


def _microscaled(attributes: Attributes) -> Affine:
    """MX and NVFP4, in blocks along the axis that is stored last."""
    stored, scale = attributes["qdata"], attributes["scale"]
    strides = list(stored.strides or ())
    if len(strides) > 1 and strides[-2] < strides[-1] and min(stored.shape[-2:]) > 1:
        upright = {"qdata": terms.transposed(stored), "scale": terms.transposed(scale)}
        parts = _microscaled({**attributes, **upright})
        return parts._replace(
            codes=terms.transposed(parts.codes),
            scale=terms.transposed(parts.scale),
            groups=parts.groups._replace(
                block=(*parts.groups.block[:-2], *parts.groups.block[:-3:-1])
            ),
        )
    element, size = _name(attributes.get("elem_dtype")), attributes["block_size"]
    if element in _MX_CODES:
        codes = terms.retyped(stored, DTYPES[_MX_CODES[element]])
    else:
        codes = stored if stored.dtype.grid else terms.unpacked(stored, terms.E2M1)
    grid = (*codes.shape[:-1], codes.shape[-1] // size)
    if attributes.get("is_swizzled_scales"):
        scale = _unswizzled(scale, grid)
    scale = _gridded(scale, codes, [1] * (len(grid) - 1) + [size])
    return terms.weight(_LIBRARY, codes, scale, [size], factor=attributes.get("per_tensor_scale"))


def _unswizzled(scale: View, grid: Shape) -> View:
    """Scales out of cuBLAS's tiles of 128 rows by 4 columns, each stored as 32 by 4 by 4."""
    rows, columns = math.prod(grid[:-1]), grid[-1]
    down, across = -(-rows // 128), -(-columns // 4)
    if scale.size != down * across * 512:
        raise Error(f"swizzled scales of shape {list(scale.shape)} do not fit {list(grid)}")
    tiles = scale.reshape((down, across, 32, 4, 4)).permute((0, 3, 2, 1, 4))
    return tiles.reshape((down * 128, across * 4)).crop(whole((rows, columns))).reshape(grid)


def _nf4(attributes: Attributes) -> Affine:
    """The flattened weight, whose scales less their mean are quantized to int8."""
    scales = terms.weight(
        _LIBRARY,
        attributes["quantized_scalers"],
        terms.reciprocal(attributes["quantization_factor"]),
        [attributes["scaler_block_size"]],
        bias=attributes["scaler_mean"],
    )._replace(rounding=_BFLOAT16_TWICE)
    codes = terms.unpacked(terms.high_first(attributes["quantized_data"]), DTYPES["uint4"])
    shape, codebook = tuple(attributes["shape"]), attributes["nf4"]
    if math.prod(shape) != codes.size or codebook.shape != (16,):
        raise Error(f"the codes of this NF4Tensor do not fit its shape, {list(shape)}")
    return terms.weight(_LIBRARY, codes, scales.view(), [attributes["block_size"]])._replace(
        name=f"{_LIBRARY}-nf4-g{attributes['block_size']}",
        codebook=tuple(codebook.values().tolist()),
        clipping=0.0,
        rounding=_BFLOAT16_TWICE,
        shape=shape,
    )


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


_CLASSES: dict[str, Callable[[Attributes], Affine]] = {
    "Float8Tensor": _plain,
    "Int8Tensor": _plain,
    "IntxUnpackedToInt8Tensor": _plain,
    "Int4Tensor": _int4,
    "MXTensor": _microscaled,
    "NVFP4Tensor": _microscaled,
    "NF4Tensor": _nf4,
}
