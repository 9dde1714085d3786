"""The layouts of MLX: codes packed along each row of ``weight``, with ``scales`` and ``biases``."""

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.quantized import terms
from tensormatch.core.quantized.affine import Affine
from tensormatch.formats.quantized.weights import Settings, Weight, width

_FLOAT_MODES = {
    "mxfp4": (terms.E2M1, terms.E8M0),
    "mxfp8": (terms.E4M3, terms.E8M0),
    "nvfp4": (terms.E2M1, terms.E4M3),
}
"""The types of the codes and the scales."""
_LARGEST_PRODUCT = 6 * 448
"""Of an NVFP4 code and its scale. It stands for the ``global_scale``."""


def join(stored: Weight, settings: Settings) -> Affine | None:
    if (words := stored.get("weight")) is None or words.dtype.grid:
        return None
    own = settings.get(stored.stem.removesuffix("."))
    settings = own if isinstance(own, dict) else settings
    words, scale = stored.matrix("weight", "uint32"), stored.matrix("scales")
    mode, size = settings.get("mode", "affine"), settings.get("group_size")
    block = None if size is None else [size]
    if mode == "affine":
        codes = terms.unpacked(words, DTYPES[f"uint{width(settings, 'bits')}"])
        parts = terms.weight("mlx", codes, scale, block, bias=stored["biases"])
        assert parts.scale.dtype.grid is not None
        # It computes in float32, and then rounds each scale once, to the weight's own type.
        limits = parts.limits._replace(casts=(scale.dtype,), calibration="DWQ, GPTQ or AWQ")
        return parts._replace(rounding=parts.scale.dtype.grid.rounding + 2.0**-22, limits=limits)
    if mode not in _FLOAT_MODES:
        raise Error(f"MLX's mode {mode!r} cannot be read")
    code_type, scale_type = _FLOAT_MODES[mode]
    largest = stored.get("global_scale")
    return terms.weight(
        "mlx",
        terms.unpacked(words, code_type),
        terms.retyped(scale, scale_type),
        block,
        factor=largest and terms.times(largest, 1 / _LARGEST_PRODUCT),
    )
