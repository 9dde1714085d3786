"""Joins the codes of a quantized ONNX tensor to its scales and zero points."""

from collections.abc import Mapping
from typing import NamedTuple

from tensormatch.core.boxes import whole
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.packing import Unpacked
from tensormatch.core.quantization import Quantization
from tensormatch.core.quantized import affine
from tensormatch.core.view import View
from tensormatch.formats.onnx.nodes import Graph, Reading

Views = Mapping[str, View]

_BIASES = {("QLinearConv", 8), ("QGemm", 6)}
"""These hold a bias in steps of the input's scale times the weight's."""
_WEIGHTS = {("QLinearMatMul", 3), ("QLinearConv", 3), ("QGemm", 3)}
_SYMMETRIC_CLIPPING = 0.5
"""Without zero points, a block's largest magnitude gets the lowest code, so the top one clips."""


class Joined(NamedTuple):
    """A quantized tensor, and the names of the constants that it takes in besides its codes."""

    view: View
    terms: list[str]


def join(name: str, views: Views, graph: Graph) -> Joined | None:
    """The dequantized tensor, if ``name`` holds the codes of one."""
    codes = views[name]
    if codes.dtype.kind not in ("int", "uint") and codes.dtype.bits > 8:
        return None
    for reading in graph.readers(name):
        if reading.slot == ("MatMulNBits", 1):
            return _matmul_blocks(reading, codes, views)
        if reading.slot == ("GatherBlockQuantized", 0):
            return _gather_blocks(reading, codes, views)
        if reading.slot in _BIASES:
            return _bias(reading, codes, views)
        if joined := _linear(name, reading, views):
            return joined
    return None


def _linear(name: str, reading: Reading, views: Views) -> Joined | None:
    op, block = reading.node.op_type, 0
    axis = 0 if "Conv" in op or (op == "QGemm" and reading.attribute("transB")) else -1
    if reading.slot == ("DequantizeLinear", 0):
        axis, block = reading.attribute("axis", 1), reading.attribute("block_size")
        scale, zero = reading.input(1), reading.input(2)
    elif reading.slot in _WEIGHTS:
        scale, zero = reading.input(4), reading.input(5)
    elif name.endswith("_quantized"):  # The scale is applied later, and only its name tells.
        scale, zero = (name.removesuffix("quantized") + term for term in ("scale", "zero_point"))
        zero = zero if zero in views else ""
    else:
        return None
    if scale not in views or (zero and zero not in views):
        return None
    codes, clipping = views[name], _SYMMETRIC_CLIPPING if block and not zero else 0.0
    view = affine.along_axis(
        codes.dtype.name, codes, views[scale], views.get(zero), axis, block, clipping=clipping
    )
    return Joined(view, [scale, zero]) if view else None


def _bias(reading: Reading, codes: View, views: Views) -> Joined | None:
    input_scale, weight_scale = views.get(reading.input(1)), views.get(reading.input(4))
    if input_scale is None or weight_scale is None or input_scale.size != 1:
        return None
    view = affine.along_axis(codes.dtype.name, codes, weight_scale, None, -1)
    if not isinstance(view, affine.Dequantized):
        return None
    factor = input_scale.reshape((1,) * len(codes.shape))
    return Joined(view.parts._replace(factor=factor).view(), [])


def _matmul_blocks(reading: Reading, packed: View, views: Views) -> Joined | None:
    """MatMulNBits keeps each output's codes in a row of whole blocks, packed into bytes."""
    inputs, outputs, block = map(reading.attribute, ("K", "N", "block_size"))
    bits, terms = reading.attribute("bits", 4), [reading.input(2), reading.input(3)]
    if reading.attribute("weight_prepacked"):  # Only a GPU's kernel knows the order of these bytes.
        return Joined(packed.replace(quantization=Quantization(f"prepacked uint{bits}")), [])
    is_reordered = bool(reading.input(4))
    if bits not in (2, 4, 8) or min(inputs, outputs, block) < 1 or is_reordered:
        return None

    def columns(view: View | None, length: int) -> View | None:
        if view is None or view.size % outputs:
            return None
        rows = _unpacked(view.reshape((outputs, view.size // outputs)), bits, length)
        return rows and rows.permute((1, 0))

    scale, zero = (columns(views.get(term), -(-inputs // block)) for term in terms)
    return _blocks(columns(packed, inputs), scale, zero, terms, 0, block)


def _gather_blocks(reading: Reading, packed: View, views: Views) -> Joined | None:
    """GatherBlockQuantized takes codes of four bits, or bytes that pack the last axis."""
    axis, block = reading.attribute("quantize_axis", 1), reading.attribute("block_size", 128)
    bits, terms = reading.attribute("bits", 4), [reading.input(2), reading.input(3)]
    scale, zero = map(views.get, terms)
    if scale is None or not scale.shape or not packed.shape or bits not in (2, 4, 8):
        return None
    if packed.dtype != "uint8":
        return _blocks(packed, scale, zero if terms[1] else affine.constant(0), terms, axis, block)
    codes = _unpacked(packed, bits, packed.shape[-1] * 8 // bits)
    zero = _unpacked(zero, bits, scale.shape[-1]) if zero and zero.shape else None
    return _blocks(codes, scale, zero, terms, axis, block)


def _unpacked(view: View, bits: int, length: int) -> View | None:
    """The first ``length`` values along the last axis. Bytes hold several narrower codes each."""
    if view.dtype == "uint8" and bits < 8:
        view = Unpacked(view, DTYPES[f"uint{bits}"])
    return (
        view.crop((*whole(view.shape[:-1]), slice(0, length))) if view.shape[-1] >= length else None
    )


def _blocks(
    codes: View | None,
    scale: View | None,
    zero: View | None,
    terms: list[str],
    axis: int,
    block: int,
) -> Joined | None:
    if codes is None or scale is None or (terms[1] and zero is None):
        return None
    zero = zero or affine.constant(2 ** (codes.dtype.bits - 1))
    clipping = 0.0 if terms[1] else _SYMMETRIC_CLIPPING
    view = affine.along_axis(codes.dtype.name, codes, scale, zero, axis, block, clipping=clipping)
    return Joined(view, terms) if view else None
