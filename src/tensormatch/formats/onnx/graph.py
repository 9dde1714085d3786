"""Reads an ONNX graph's nodes to join quantized tensors and to recover the names of weights."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensormatch.core.boxes import Box
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.packing import Unpacked
from tensormatch.core.quantized import affine
from tensormatch.core.view import Array, InOrder, Points, View
from tensormatch.formats.contents import Contents

_ANONYMOUS = re.compile(r"onnx::.*|(val|_v|permute|t|transpose)(_\d+)?|\d+")
_QUANTIZED = re.compile(r"(_quantized|_Q\d|_DQ_Q\d)$")
_CONVERSIONS = ("DequantizeLinear", "QuantizeLinear", "Cast")
_MATMULS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "MatMulNBits", "FusedMatMul"), 1),
    "DynamicQuantizeMatMul": 1,
    "MatMulIntegerToFloat": 1,
    "QLinearMatMul": 3,
}
"""Operators that take a weight as (inputs, outputs), and the position of that weight."""
_NORMS = ("LayerNormalization", "BatchNormalization")
_OTHER_ROLES = {
    **{(op, 1): "weight" for op in ("Gemm", "Conv", "ConvInteger", "ConvTranspose")},
    **{(op, 2): "bias" for op in ("Gemm", "Conv", "ConvTranspose")},
    ("QLinearConv", 3): "weight",
    ("QGemm", 3): "weight",
    ("Gather", 0): "weight",
    **{(op, 1): "weight" for op in (*_NORMS, "RMSNormalization")},
    **{(op, 2): "bias" for op in _NORMS},
    ("BatchNormalization", 3): "running_mean",
    ("BatchNormalization", 4): "running_var",
}


class Use(NamedTuple):
    """A parameter of the original model that a constant stands for."""

    key: str
    """The parameter's key in the model that was exported."""
    transposed: bool
    """Whether the graph holds it as (inputs, outputs), the transpose of ``nn.Linear``."""
    borrowed: bool = False
    """Whether the constant is another parameter's. Exporters store equal ones once."""


class Weight(InOrder):
    """A constant that the exporter has renamed or transposed, with the parameters it stands for."""

    def __init__(self, source: View, uses: list[Use]) -> None:
        super().__init__(source, source.shape)
        self.quantization, self.mapped = source.quantization, source.mapped
        self.uses = uses

    def block(self, box: Box) -> Array:
        return self.source.block(box)

    def take(self, points: Points) -> Any:
        return self.source.take(points)


def interpret(contents: Contents, nodes: list[Any]) -> None:
    """Join each quantized tensor to its scales, and mark the weights that have lost their names."""
    views = dict(contents.views)
    readers: dict[str, list[tuple[Any, int]]] = defaultdict(list)
    for node in nodes:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
        # PyTorch stores equal parameters once, and gives the others' names to copies of it.
        if node.op_type == "Identity" and node.input and node.input[0] in views and node.output:
            views.setdefault(str(node.output[0]), views[node.input[0]])
    joins = {name: found for name in views if (found := _joined(name, views, readers))}
    absorbed = {term for _, terms in joins.values() for term in terms}
    contents.views = {}
    for name, view in views.items():
        key = name
        if name in joins:
            view, stem = joins[name][0], _QUANTIZED.sub("", name)
            key = name if stem in views or stem in contents.views else stem
        elif name in absorbed:
            continue
        uses = dict.fromkeys(_uses(key, view, _consumers(name, readers)))
        contents.add(key, Weight(view, list(uses)) if uses else view)


def _consumers(name: str, readers: dict[str, list[tuple[Any, int]]]) -> list[tuple[Any, int]]:
    """The nodes that use a constant, past any that only change its type."""
    found, pending, seen = [], [name], {name}
    while pending:
        for node, position in readers.get(pending.pop(), ()):
            if node.op_type not in _CONVERSIONS:
                found.append((node, position))
            elif position == 0:
                pending += set(node.output) - seen
                seen.update(node.output)
    return found


def _uses(key: str, view: View, consumers: list[tuple[Any, int]]) -> Iterator[Use]:
    for node, position in consumers:
        by_matmul = _MATMULS.get(node.op_type) == position and len(view.shape) == 2
        role = "weight" if by_matmul else _OTHER_ROLES.get((node.op_type, position))
        module = _module_of(node) if role else None
        if module and _ANONYMOUS.fullmatch(key):
            yield Use(f"{module}.{role}", by_matmul)
        elif by_matmul and re.search(r"Gemm(_\d+)?_MatMul", str(node.name)):
            # ONNX Runtime's quantizer turns a Gemm into a MatMul. Only its later versions
            # rename the weight when they transpose it.
            yield Use(key.removesuffix("_Transposed"), True)
        elif module and not by_matmul and len(consumers) > 1 and key != f"{module}.{role}":
            yield Use(f"{module}.{role}", False, borrowed=True)


def _module_of(node: Any) -> str | None:
    """The path of the PyTorch module that a node was traced in."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            scopes = ast.literal_eval(entry.value)
            return scopes[-2] if len(scopes) > 1 else None
    if not str(node.name).startswith("/"):
        return None
    path: list[str] = []
    for scope in node.name.split("/")[1:-1]:
        if path and scope.startswith(f"{path[-1]}."):  # A Sequential's children repeat its name.
            path.pop()
        path.append(scope)
    return ".".join(path)


def _attribute(node: Any, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def _joined(
    name: str, views: dict[str, View], readers: dict[str, list[tuple[Any, int]]]
) -> tuple[View, list[str]] | None:
    """The dequantized tensor and the names of its other parts, if ``name`` holds its codes."""
    codes = views[name]
    if codes.dtype.kind not in ("int", "uint") and codes.dtype.bits > 8:
        return None
    for node, position in readers.get(name, ()):
        op, axis, block = node.op_type, -1, 0
        if (op, position) == ("MatMulNBits", 1):
            return _joined_blocks(node, codes, views)
        if "Conv" in op or (op == "QGemm" and _attribute(node, "transB", 0)):
            axis = 0
        if (op, position) == ("DequantizeLinear", 0):
            axis, block = _attribute(node, "axis", 1), _attribute(node, "block_size", 0)
            terms = node.input[1:3]
        elif op in ("QLinearMatMul", "QLinearConv", "QGemm") and position == 3:
            terms = node.input[4:6]
        elif name.endswith("_quantized"):  # The scale is applied later, and only its name tells.
            terms = [name.removesuffix("quantized") + term for term in ("scale", "zero_point")]
            terms = terms if terms[1] in views else terms[:1]
        else:
            continue
        terms = [term for term in terms if term]
        if terms and all(term in views for term in terms):
            scale, zero = views[terms[0]], views[terms[1]] if terms[1:] else None
            if joined := affine.along_axis(codes.dtype.name, codes, scale, zero, axis, block):
                return joined, terms
    return None


def _joined_blocks(
    node: Any, packed: View, views: dict[str, View]
) -> tuple[View, list[str]] | None:
    """MatMulNBits keeps each output's codes in a row of whole blocks, packed into bytes."""
    inputs, outputs, block = (_attribute(node, name, 0) for name in ("K", "N", "block_size"))
    bits, terms = _attribute(node, "bits", 4), [term for term in node.input[2:4] if term]
    reordered = any(node.input[4:5])
    if bits not in (2, 4, 8) or min(inputs, outputs, block) < 1 or reordered:
        return None
    blocks = -(-inputs // block)

    def rows(view: View | None, length: int) -> View | None:
        if view is None or view.size % outputs:
            return None
        view = view.reshape((outputs, view.size // outputs))
        if view.dtype == "uint8" and bits < 8:
            view = Unpacked(view, DTYPES[f"uint{bits}"])
        return view.crop((slice(0, outputs), slice(0, length))) if view.shape[1] >= length else None

    codes, parts = rows(packed, inputs), [rows(views.get(term), blocks) for term in terms]
    if codes is None or not parts or None in parts:
        return None
    codes = codes.permute((1, 0))
    given = [*(part.permute((1, 0)) for part in parts if part), affine.constant(2 ** (bits - 1))]
    joined = affine.along_axis(f"uint{bits}", codes, given[0], given[1], 0, block)
    return (joined, terms) if joined else None
