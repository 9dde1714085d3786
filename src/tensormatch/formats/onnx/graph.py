"""Reads an ONNX graph's nodes to join quantized tensors and to recover the names of weights."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import onnx

from tensormatch.core.boxes import leading
from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.onnx.dequantizing import join
from tensormatch.formats.onnx.nodes import Graph
from tensormatch.formats.onnx.opsets import Opset
from tensormatch.formats.onnx.weights import Origins
from tensormatch.tensor.tensor_map import Operator

_QUANTIZED = re.compile(r"(_quantized|_Q\d|_DQ_Q\d)$")
_IN_VALUES = {"axis", "bits", "block_size", "quantize_axis"}
"""The attributes that only say how to decode a quantized constant, and so show in its values."""
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "Resize": 1, "Upsample": 1}
_KIND = onnx.AttributeProto
_PLAIN = (_KIND.INT, _KIND.INTS, _KIND.FLOAT, _KIND.STRING, _KIND.STRINGS)


def interpret(contents: Contents, model: Any, nodes: list[Any]) -> None:
    """Join each quantized tensor to its scales, and mark the weights that have lost their names.

    ``nodes`` are those of the model's graph, and of the graphs and functions in it.
    """
    views, graph = dict(contents.views), Graph(nodes)
    for node in nodes:
        # PyTorch stores equal parameters once, and gives the others' names to copies of it.
        if node.op_type == "Identity" and node.input and node.input[0] in views and node.output:
            views.setdefault(str(node.output[0]), views[node.input[0]])
    joins = {name: joined for name in views if (joined := join(name, views, graph))}
    absorbed = {term for joined in joins.values() for term in joined.terms}
    origins = Origins(graph, model, views)
    contents.views = {}
    for name, view in views.items():
        key = name
        if name in joins:
            view, stem = joins[name].view, _QUANTIZED.sub("", name)
            key = name if stem in views or stem in contents.views else stem
        elif name in absorbed:
            continue
        contents.add(key, origins.described(name, key, view))
    coded = {name for name, joined in joins.items() if joined.terms}
    contents.graphs[""] = _operators(nodes, Opset(model), coded, views)
    outputs = tuple(output.name for output in model.graph.output)
    contents.graphs[""]["graph.output"] = Operator("Outputs", outputs, {}, 0)


def inner_graphs(node: Any) -> Iterator[tuple[str, Any]]:
    """A node's branches or body, each with its attribute's name, in one order for every writer."""
    for attribute in sorted(node.attribute, key=lambda each: str(each.name)):
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield attribute.name, graph


def _operators(
    nodes: list[Any], opset: Opset, coded: set[str], views: dict[str, View]
) -> dict[str, Operator]:
    """What makes each value. ``coded`` names the constants that are read as decoded values."""
    operators: dict[str, Operator] = {}
    latest: dict[str, str] = {}  # Two branches may use one name, and the later gets a number.
    uses: Counter[str] = Counter()
    for node in nodes:
        if node.op_type == "Constant":
            continue
        is_decoder = "Quantize" in node.op_type or node.op_type == "MatMulNBits"
        decodes = is_decoder and not coded.isdisjoint(node.input)
        attributes = _attributes(node, opset, _IN_VALUES if decodes else set())
        inputs = [latest.get(name, name) for name in node.input]
        inputs += [result.name for _, graph in inner_graphs(node) for result in graph.output]
        for position, name in enumerate(map(str, node.output)):
            if name:  # An optional output has no name if it is not asked for.
                uses[name] += 1
                latest[name] = name if uses[name] == 1 else f"{name}#{uses[name]}"
                operators[latest[name]] = Operator(
                    node.op_type, (*inputs,), attributes, position, _is_idle(node, views)
                )
    return operators


def _is_idle(node: Any, views: dict[str, View]) -> bool:
    """Whether a node leaves its input as it is. A large constant is judged by a corner."""
    if node.op_type == "Transpose" or node.op_type.endswith("Pool"):
        lists = {each.name: list(each.ints) for each in node.attribute}
        if order := lists.get("perm"):
            return order == sorted(order)
        steps = {*lists.get("kernel_shape", ()), *lists.get("strides", ())}
        return steps == {1} and not any(lists.get("pads", ()))
    if node.op_type in _NEUTRAL:
        for view in (views[name] for name in node.input if name in views):
            with suppress(Error):
                first = view.values(leading(view.shape, 4))
                if first.size and (first == _NEUTRAL[node.op_type]).all():
                    return True
    return False


def _attributes(node: Any, opset: Opset, left_out: set[str]) -> dict[str, Any]:
    """A node's attributes, with the defaults of those that it omits."""
    stated = {each.name: _plain(each) for each in node.attribute}
    if node.domain == "ai.onnx.ml":  # The reader adds these arrays as tensors.
        left_out = left_out | {each.name for each in node.attribute if each.ints or each.floats}
    attributes = opset.restated(node, _defaults(node.op_type, node.domain), stated)
    return {name: value for name, value in attributes.items() if name not in left_out}


@lru_cache(maxsize=1024)
def _defaults(op: str, domain: str) -> dict[str, Any]:
    with suppress(onnx.defs.SchemaError):  # Only the standard's operators have a schema here.
        declared = onnx.defs.get_schema(op, domain).attributes.items()
        return {
            name: _plain(each.default_value) for name, each in declared if each.default_value.type
        }
    return {}


def _plain(attribute: Any) -> Any:
    """An attribute as a value of JSON. The reader adds floats and tensors as tensors."""
    if attribute.type not in _PLAIN:
        return "given"
    if attribute.type == _KIND.STRING:
        return attribute.s.decode(errors="backslashreplace")
    if attribute.type == _KIND.STRINGS:
        return [text.decode(errors="backslashreplace") for text in attribute.strings]
    return onnx.helper.get_attribute_value(attribute)
