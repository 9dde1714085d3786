"""Pairs the nodes of two ONNX graphs by the names of their results.

Optimizers rename, fuse and bypass nodes, and exporters number them in the order of their calls. So
only a difference that none of these explains is reported. `twins` follows renamed nodes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from tensormatch.pairing.conventions.onnx.twins import (
    ABSORBING,
    ACTIVATIONS,
    COMMUTATIVE,
    Edit,
    Operators,
    edits,
    formula,
    operands,
)
from tensormatch.pairing.conventions.setting import Setting

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import Operator

_MOVING = {
    *("Identity", "Dropout", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Pad"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Slice", "Concat"),
}
"""The operators that an optimizer may bypass, when they do nothing or undo each other."""
_WHOLE = {"Relu", "LeakyRelu", "Sigmoid", "Softmax", "Tanh"}
"""The activations that an optimizer removes only by fusing them into another operator."""
_PLAIN = {*_WHOLE, *_MOVING, "Add", "Sub", "Mul", "Div", "Erf", "Gemm", "MatMul"}
"""The operators that cannot have one of those fused into them."""
_WORKING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Reciprocal", "Clip", "MatMul", "Gemm", "Conv"),
    *("ConvTranspose", "LayerNormalization", "RMSNormalization", "InstanceNormalization"),
    *("GroupNormalization", "LpNormalization", "LRN", "Resize", "Upsample", "GridSample"),
    *("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "CumSum", "Trilu"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
    *("Transpose", "DepthToSpace", "SpaceToDepth", "Floor", "Ceil", "Round", "Sin", "Cos", "Not"),
}
"""The operators whose work, unless they are idle, an optimizer must give to some other node."""
_ABSORBED = {"Clip": {"Clip"}} | {
    reader: {"Clip", "Add", "Sub", "Mul", "Div"}
    for reader in ("QuantizeLinear", "ArgMax", "ArgMin")
}
"""Which of those an optimizer may drop before each operator."""
_SERIAL = re.compile(r".*/Constant(_\d+)?_output_0|(val|onnx::\w+)_\d+")
"""The names that exporters count out, and that two exports can give to different constants."""


def paired_nodes(actual: Operators, expected: Operators) -> Iterator[tuple[str, Setting, Setting]]:
    """The settings of the nodes that compute a value of one name, each with its path."""
    wiring = _Wiring(actual, expected)
    if wiring.actual.lacks_activation(wiring.expected) or wiring.expected.lacks_activation(
        wiring.actual
    ):
        used = (sorted(graph.kinds & _WHOLE) for graph in (wiring.actual, wiring.expected))
        own, wanted = (Setting("activations", "activations", kinds) for kinds in used)
        yield "graph@activations", own, wanted
    for edit in wiring.edits():
        own, wanted = (Setting("inputs", "inputs", at) for at in (edit.inputs, edit.twin_inputs))
        yield f"{edit.twin}@inputs", own, wanted
    for output, operator in expected.items():
        partner = actual.get(output)
        if partner is None:
            continue
        stated: dict[str, tuple[object, object]] = {}
        if partner.kind != operator.kind:  # A fused operator takes other inputs.
            if sorted(partner.inputs) == sorted(operator.inputs):
                stated["op_type"] = partner.kind, operator.kind
        elif partner.position != operator.position:
            if partner.inputs == operator.inputs and output in wiring.suspects:
                stated["output"] = partner.position, operator.position
        elif operator.position == 0:
            for name in operator.attributes | partner.attributes:
                stated[name] = partner.attributes.get(name), operator.attributes.get(name)
            if output in wiring.suspects and wiring.differs(partner, operator):
                stated["inputs"] = partner.inputs, operator.inputs
        for name, (one, other) in stated.items():
            yield f"{output}@{name}", Setting(name, name, one), Setting(name, name, other)


class _Graph:
    """What one graph's nodes tell of its values."""

    def __init__(self, operators: Operators, formulas: dict[object, int]) -> None:
        """``formulas`` numbers the distinct computations of the graphs that share it."""
        self.operators = operators = _in_order(operators)
        self.calls = {(node.kind, operands(node)) for node in operators.values()}
        read = {name for node in operators.values() for name in node.inputs}
        self.kinds = {node.kind for node in operators.values()}
        self.names = read | operators.keys()
        self.origins: dict[str, str] = {}
        """For a value that was only moved, the one that it was moved from."""
        self.shapes: set[str] = set()
        """The values that come from a shape. An optimizer may take any equal one instead."""
        numbers: dict[str, int] = {}
        for name, node in operators.items():
            first = node.inputs[0] if node.inputs else ""
            if node.kind in _MOVING:
                self.origins[name] = self.origin(first)
            if node.kind in ("Shape", "Size") or first in self.shapes:
                self.shapes.add(name)
            inputs = [str(numbers.get(each, repr(each))) for each in node.inputs]
            numbers[name] = formulas.setdefault(formula(node, inputs), len(formulas))
        self.results = {name: number for name, number in numbers.items() if name not in read}

    def behind(self, other: "_Graph") -> set[str]:
        """The results that ``other`` does not compute in this way, and all that they come from."""
        found = {name for name, number in self.results.items() if other.results.get(name) != number}
        pending = list(found)
        while pending:
            node = self.operators.get(pending.pop())
            new = set(node.inputs if node else ()) - found
            found |= new
            pending += new
        return found

    def lacks_activation(self, other: "_Graph") -> bool:
        """Whether ``other`` has a kind of activation that is nowhere here, by any name or fused."""
        outputs = other.operators["graph.output"].inputs
        pending, used = list(outputs or other.results), set()
        while pending:
            if (name := pending.pop()) in other.operators and name not in used:
                used.add(name)
                pending += other.operators[name].inputs
        lost = {other.kind_of(name) for name in used} & (_WHOLE - self.kinds)
        may_hide = (self.kinds - other.kinds - _PLAIN) | (self.kinds & ABSORBING - _WHOLE)
        is_fused = any("activation" in node.attributes for node in self.operators.values())
        return bool(lost and not may_hide and not is_fused)

    def drops(self, name: str, result: str, other: "_Graph") -> bool:
        """Whether ``other`` makes ``result`` from ``name``, and nothing here does that work."""
        node = other.operators.get(result)
        if not node or node.kind not in _WORKING or node.is_idle or name not in node.inputs:
            return False
        if result in self.names or self.operators.get(name) != other.operators.get(name):
            return False
        gone = (other.kind_of(each) for each in other.operators if each not in self.operators)
        if node.kind == "Transpose" and [*gone].count("Transpose") > 1:  # Two may undo each other.
            return False
        # An operand that is gone too may have been folded to zeros.
        has_inputs = all(self.kind_of(each) == other.kind_of(each) for each in node.inputs)
        has_no_new_node = (self.kind_of(each) == other.kind_of(each) for each in self.operators)
        return has_inputs and self.names <= other.names and all(has_no_new_node)

    def origin(self, name: str) -> str:
        return self.origins.get(name, name)

    def kind_of(self, name: str) -> str | None:
        return self.operators[name].kind if name in self.operators else None

    def activates(self, result: str, name: str) -> bool:
        """Whether ``result`` is an activation function of the value called ``name``."""
        return self.kind_of(result) in ACTIVATIONS and self.operators[result].inputs == (name,)


class _Wiring:
    """Judges whether a node takes other inputs in one graph than in the other."""

    def __init__(self, actual: Operators, expected: Operators) -> None:
        formulas: dict[object, int] = {}
        self.actual, self.expected = _Graph(actual, formulas), _Graph(expected, formulas)
        self.suspects = self.actual.behind(self.expected) & self.expected.behind(self.actual)
        """The values that lead to a result which differs. Any others are at most renamed."""
        self.has_same_nodes = actual.keys() == expected.keys() and all(
            node.kind == expected[name].kind for name, node in actual.items()
        )
        """If so, no optimizer has been at work."""

    def edits(self) -> list[Edit]:
        """The nodes that one edit sets apart from a node of any name."""
        if self.actual.results == self.expected.results:
            return []
        return edits(self.actual.operators, self.expected.operators, self._is_shared)

    def differs(self, one: "Operator", other: "Operator") -> bool:
        if operands(one) == operands(other):
            return False
        if len(one.inputs) != len(other.inputs):
            return self.has_same_nodes
        own = one.inputs
        if one.kind in COMMUTATIVE and len(own) == 2 and set(own) & set(other.inputs):
            is_aligned = own[0] == other.inputs[0] or own[1] == other.inputs[1]
            own = own if is_aligned else own[::-1]
        changes = [pair for pair in zip(own, other.inputs, strict=True) if pair[0] != pair[1]]
        if self.has_same_nodes:
            return any(self._is_rewired(*change) for change in changes)
        is_computed = any(name in self.actual.operators for name, _ in changes)
        if one.kind in ("Shape", "Size") or (is_computed and self._is_renumbered(one, other)):
            return False
        taken, wanted = ({change[side] for change in changes} for side in (0, 1))
        if any(name in self.actual.operators for name in taken & wanted):
            return True  # A value has moved to another input, whatever became of the rest.
        return all(self._is_unexplained(*change, one.kind) for change in changes)

    def _is_renumbered(self, one: "Operator", other: "Operator") -> bool:
        """Whether either graph makes the other's call too, under another name."""
        sides = (one, self.expected), (other, self.actual)
        return any((node.kind, operands(node)) in graph.calls for node, graph in sides)

    def _is_rewired(self, name: str, other: str) -> bool:
        """Whether the names are of two values, rather than two names for one constant or input."""
        return name in self.expected.names or other in self.actual.names

    def _is_unexplained(self, name: str, other: str, reader: str) -> bool:
        """Whether no optimizer would give a node of the kind ``reader`` one value for the other."""
        if self.actual.drops(name, other, self.expected):
            return self.expected.kind_of(other) not in _ABSORBED.get(reader, ())
        if self.expected.drops(other, name, self.actual):
            return self.actual.kind_of(name) not in _ABSORBED.get(reader, ())
        if name in self.actual.shapes or other in self.expected.shapes:
            return False
        if self._is_shared(name) and self._is_shared(other):
            graphs = self.actual, self.expected
            return all(graph.origin(name) != graph.origin(other) for graph in graphs)
        is_dropped = self._is_shared(name) and self.expected.activates(other, name)
        is_added = self._is_shared(other) and self.actual.activates(name, other)
        if is_dropped or is_added:
            return reader not in ABSORBING
        return self._skips(name, other, self.expected) or self._skips(other, name, self.actual)

    def _skips(self, name: str, result: str, graph: _Graph) -> bool:
        """Whether ``result`` adds to ``name`` a value that both graphs have, as a residual does."""
        if graph.kind_of(result) != "Add" or name not in graph.operators[result].inputs:
            return False
        terms = graph.operators[result].inputs
        is_same_call = self.actual.operators.get(name) == self.expected.operators.get(name)
        return is_same_call and all(self._is_shared(term) and graph.kind_of(term) for term in terms)

    def _is_shared(self, name: str) -> bool:
        """Whether both graphs have a value of this name, and make it with one operator."""
        if name not in self.actual.names or name not in self.expected.names:
            return False
        kind = self.actual.kind_of(name)
        return kind == self.expected.kind_of(name) and bool(kind or not _SERIAL.fullmatch(name))


def _in_order(operators: Operators) -> Operators:
    """The nodes, each after its inputs. Tools append casts, and a branch follows its ``If``."""
    with suppress(CycleError):
        order = TopologicalSorter({name: node.inputs for name, node in operators.items()})
        return {name: operators[name] for name in order.static_order() if name in operators}
    return operators
