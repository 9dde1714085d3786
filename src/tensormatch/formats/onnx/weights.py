"""Recovers which parameter of the exported model an ONNX constant stands for.

Exporters and optimizers drop a weight's name as they transpose or fuse it. What is left of it is in
the exporter's notes, in the name of the node that reads it, or in the name of the bias beside it.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensormatch.core.boxes import Box
from tensormatch.core.view import Array, InOrder, Points, View
from tensormatch.formats.onnx.nodes import Graph, Reading

_MATMULS = {
    *((op, 1) for op in ("MatMul", "MatMulInteger", "MatMulNBits", "MatMulIntegerToFloat")),
    *((op, 1) for op in ("DynamicQuantizeMatMul", "FusedMatMul", "Gemm", "FusedGemm")),
    *((op, 3) for op in ("QLinearMatMul", "QGemm")),
}
"""The inputs that are a weight as (inputs, outputs), unless the node has ``transB``."""
_CONVOLUTIONS = ("Conv", "FusedConv", "ConvTranspose")
_NORMS = ("LayerNormalization", "BatchNormalization")
_ROLES = {
    **dict.fromkeys(_MATMULS, "weight"),
    **{(op, 1): "weight" for op in (*_CONVOLUTIONS, "ConvInteger", *_NORMS, "RMSNormalization")},
    **{(op, 2): "bias" for op in (*_CONVOLUTIONS, "Gemm", "FusedGemm", *_NORMS)},
    **{(op, 0): "weight" for op in ("Gather", "GatherBlockQuantized")},
    ("QLinearConv", 3): "weight",
    ("QLinearConv", 8): "bias",
    ("QGemm", 6): "bias",
    ("MatMulNBits", 5): "bias",
    ("MatMulIntegerToFloat", 6): "bias",
    ("DynamicQuantizeMatMul", 4): "bias",
    ("BatchNormalization", 3): "running_mean",
    ("BatchNormalization", 4): "running_var",
}
_KERNELS = {("Conv", 1), ("FusedConv", 1), ("ConvInteger", 1), ("QLinearConv", 3)}
"""The inputs that are a convolution's weight, with its output channels first."""
_RESHAPED_BIAS = "_bias_reshape_output"
"""The end of the name under which a dynamically quantized convolution adds its bias."""
_QUANTIZING = re.compile(r".*(Quantize|Integer).*|Q[A-Z].*")
"""The operators that take scales and zero points."""
_TRACED_BY = ("pytorch", "onnx.quantize", "onnxruntime.transformers")
"""PyTorch's exporter, and the tools that put their own name in its place."""
_ADDENDS = {
    "Add": (0, 1),
    "QLinearAdd": (0, 3),
    "BiasGelu": (1,),
    "FastGelu": (1,),
    "SkipLayerNormalization": (4,),
    "SkipSimplifiedLayerNormalization": (3,),
}
"""The operators that add a bias to a product, and the inputs at which it may be."""
_ATTENTION = {
    **{(op, 1): "weight" for op in ("Attention", "QAttention")},
    **{(op, 2): "bias" for op in ("Attention", "QAttention")},
    ("MultiHeadAttention", 3): "bias",
}
"""The inputs that join the projections of queries, keys and values."""
_BETWEEN = ("Cast", "Mul", "Reshape", "DynamicQuantizeLinear")
"""What quantizers and optimizers put between one layer's nodes."""
_FUSION = re.compile(r"^fused |(/\w+Fusion/?(_token_\d+)?)+(?=$|_)")
"""What ONNX Runtime adds to a node's name."""
_BIAS = re.compile(r"(.+[._])bias(_quantized|_DequantizeLinear_Output)?")
_GEMM = r"Gemm(_\d+)?_MatMul"
_SERIAL = re.compile(r"(?:val|onnx::MatMul)_(\d{1,9})")
_STEPS = 3


class Use(NamedTuple):
    """A parameter of the original model that a constant stands for."""

    key: str
    """The parameter's key in the model that was exported."""
    transposed: bool = False
    """Whether the graph holds it as (inputs, outputs), the transpose of ``nn.Linear``."""
    borrowed: bool = False
    """Whether the constant is another parameter's. Exporters store equal ones once."""
    tentative: bool = False
    """Whether it holds only if the original has that key. Not every added vector is a bias."""
    presumed: bool = False
    """Whether no exporter traced it, so that only the shapes tell how the original holds it."""
    fused: bool = False
    """Whether it joins a query, key and value. `key` is then of the projection after them."""
    turn: tuple[int, ...] = ()
    """Orders the nodes that were traced in one module."""


class Constant(InOrder):
    """A constant with what the graph tells of it."""

    is_operand: bool = False
    """Whether it is part of the graph rather than a parameter, as a shape or a scale is."""
    is_of_quantizer: bool = False
    """Whether it is an operand that a quantizer added, such as the scale of an activation."""
    convolution: int | None = None
    """If it is a convolution's weight: a number that orders it among the others as they run."""
    product: int | None = None
    """The same, if it is a MatMul's weight and nothing tells whose."""

    def __init__(self, source: View, uses: list[Use]) -> None:
        super().__init__(source, source.shape)
        self.quantization, self.mapped = source.quantization, source.mapped
        self.uses = uses

    def block(self, box: Box) -> Array:
        return self.source.block(box)

    def take(self, points: Points) -> Any:
        return self.source.take(points)


class Origins:
    """Finds the `Use` of each constant in one graph."""

    def __init__(self, graph: Graph, model: Any, constants: Mapping[str, View]) -> None:
        self._graph, self._constants = graph, constants
        self._is_traced = model.producer_name in _TRACED_BY
        self._folded_from = {
            value.name: sources[0]
            for value in model.graph.value_info
            if len(sources := _noted(value, "pkg.onnxscript.optimizer.folded_from")) == 1
        }

    def described(self, name: str, key: str, view: View) -> View:
        """The constant that nodes read as ``name``, with its uses if it has any."""
        consumers = self._graph.consumers(name)
        uses = [use for each in consumers if (use := self._use(key, view, each, len(consumers)))]
        is_small = view.size == 1 or view.dtype.name in ("int64", "bool")
        is_unnamed = _is_anonymous(key) or key.endswith(("_scale", "_zero_point"))
        readers = self._graph.readers(name)
        # A tool may leave a traced constant behind, which no node reads any more.
        is_operand = is_small and is_unnamed and (bool(readers) or key.startswith("/"))
        is_of_quantizer = key.endswith("_bias_reshape_shape") or any(
            _QUANTIZING.fullmatch(reading.node.op_type) for reading in readers
        )
        convolution = next((each.place for each in consumers if each.slot in _KERNELS), None)
        # Exporters number the values that they make up in the order of the calls.
        serial = _SERIAL.fullmatch(key) if any(map(_is_transposed, consumers)) else None
        product = int(serial[1]) if serial and not uses else None
        if not (uses or is_operand) and convolution is None and product is None:
            return view
        constant = Constant(view, list(dict.fromkeys(uses)))
        return constant.replace(
            is_operand=is_operand,
            is_of_quantizer=is_operand and is_of_quantizer,
            convolution=convolution,
            product=product,
        )

    def _use(self, key: str, view: View, reading: Reading, consumers: int) -> Use | None:
        transposed = _is_transposed(reading)
        if reading.slot in _ATTENTION and reading.node.domain == "com.microsoft":
            return self._fused(key, reading)
        if reading.slot in _MATMULS and len(view.shape) != 2:
            return None
        if _is_anonymous(key):
            if (origin := self._origin(key, view, reading)) is None:
                return None
            is_added = reading.node.op_type in _ADDENDS
            return Use(origin, transposed, tentative=is_added, turn=_turn(reading.node))
        if key.endswith(".weight_bias"):  # PyTorch's dynamo exporter has folded a batch norm in.
            return Use(key.removesuffix("weight_bias") + "bias")
        if transposed and (key.endswith("_Transposed") or re.search(_GEMM, reading.node.name)):
            # ONNX Runtime's quantizer turns a Gemm into a MatMul. Only its later versions
            # rename the weight when they transpose it.
            return Use(key.removesuffix("_Transposed"), transposed=True)
        module, role = _module_of(reading.node), _ROLES.get(reading.slot)
        is_shared = consumers > 1 and key != f"{module}.{role}"
        if module and role and is_shared and not (transposed and "Gemm" not in reading.slot[0]):
            return Use(f"{module}.{role}", borrowed=True)
        if transposed and key.endswith(".weight") and not (module or self._is_traced):
            return Use(key, transposed=True, presumed=True)
        return None

    def _origin(self, key: str, view: View, reading: Reading) -> str | None:
        """The key of the parameter that an anonymous constant was made from."""
        op, position = reading.slot
        if reading.slot == ("Reshape", 0) and reading.output.endswith(_RESHAPED_BIAS):
            module = _module_in(reading.output)
            return module and f"{module}.bias"
        is_addend = position in _ADDENDS.get(op, ()) and len(view.shape) == 1 and view.size > 1
        if (role := "bias" if is_addend else _ROLES.get(reading.slot)) is None:
            return None
        if module := _module_of(reading.node):
            return f"{module}.{role}"
        if reading.slot not in _MATMULS:
            return None
        if not _is_anonymous(folded := self._folded_from.get(key, "")):
            return folded
        biases = (_BIAS.fullmatch(name) for name in self._biases(reading))
        return next((f"{bias[1]}weight" for bias in biases if bias), None)

    def _biases(self, product: Reading) -> Iterator[str]:
        """The names of the vectors that are added to a product, in its node or just after it."""
        for position, name in enumerate(product.node.input):
            if _ROLES.get((product.node.op_type, position)) == "bias":
                yield name
        if addition := self._next_layer(product):
            for position in _ADDENDS.get(addition.node.op_type, ()):
                yield addition.input(position)

    def _next_layer(self, reading: Reading) -> Reading | None:
        following = self._graph.after(reading)
        for _ in range(_STEPS):
            if following is not None and following.node.op_type in _BETWEEN:
                following = self._graph.after(following)
        return following

    def _fused(self, key: str, attention: Reading) -> Use | None:
        """A fused attention has no name of its own, but the projection of its result does."""
        projection = self._next_layer(attention)
        if projection is None or not _is_anonymous(key):
            return None
        for op, position in _MATMULS:
            weight = projection.input(position)
            if op == projection.node.op_type and weight in self._constants:
                reading = Reading(projection.node, position)
                origin = self._origin(weight, self._constants[weight], reading) or weight
                role = _ATTENTION[attention.slot]
                return Use(f"{origin.rpartition('.')[0]}.{role}", role == "weight", fused=True)
        return None


def _is_transposed(reading: Reading) -> bool:
    return reading.slot in _MATMULS and not reading.attribute("transB")


def _is_anonymous(key: str) -> bool:
    """The key of a module's parameter has a dot, and the names that tools make up do not."""
    return "." not in key or key.startswith(("/", "onnx::", "ConvBnFusion_"))


def _noted(holder: Any, key: str) -> list[str]:
    """A list of names that PyTorch's exporter has noted on a node or a value."""
    notes = (ast.literal_eval(entry.value) for entry in holder.metadata_props if entry.key == key)
    return list(map(str, next(notes, [])))


def _module_of(node: Any) -> str | None:
    """The path of the PyTorch module that a node was traced in."""
    if scopes := _noted(node, "pkg.torch.onnx.name_scopes"):
        return scopes[-2] if len(scopes) > 1 else None
    return _module_in(_FUSION.sub("", node.name))


def _module_in(name: str) -> str | None:
    """The module in a name such as ``/encoder/fc/MatMul``, which the tracing exporter gives."""
    if not name.startswith("/"):
        return None
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        if path and scope.startswith(f"{path[-1]}."):  # A Sequential's children repeat its name.
            path.pop()
        path.append(scope)
    return ".".join(path)


def _turn(node: Any) -> tuple[int, ...]:
    """Exporters number the nodes of one kind in the order of the calls."""
    own_name = _FUSION.sub("", node.name).rpartition("/")[2]
    return tuple(map(int, re.findall(r"(?<=_)\d{1,9}", own_name)))
