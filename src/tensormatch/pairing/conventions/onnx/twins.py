"""Follows two ONNX graphs from their inputs, to pair the nodes that compute the same by any names.

Such nodes are twins. A node that would have a twin but for one edit, which no optimizer makes, is
a fault: its inputs are in another order, or some have another operator or an extra one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import TYPE_CHECKING, NamedTuple

from tensormatch.core.grouping import grouped

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import Operator

Operators = Mapping[str, "Operator"]
"""A graph's nodes by the names of their results, each after its inputs."""
IsShared = Callable[[str], bool]
"""Whether a name means one value in both graphs, though its node has no twin."""

COMMUTATIVE = {
    *("Add", "Mul", "Sum", "Mean", "Max", "Min", "Equal", "And", "Or", "Xor"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
ACTIVATIONS = {
    *("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Mish", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("Tanh", "Softplus", "Softmax", "LogSoftmax", "Erf", "Exp", "Log", "Sqrt", "Abs", "Neg"),
}
ABSORBING = {"Clip", "Relu", "QuantizeLinear", "ArgMax", "ArgMin"}
"""The operators before which an optimizer may drop an activation."""
_DISTINCT = {
    *ACTIVATIONS,
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sin", "Cos", "Floor", "Ceil", "Round"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "MaxPool", "AveragePool"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin"),
}
"""No two of these operators compute the same from the same inputs."""
_CONVERSIONS = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
_MOST_TRIED = 64
"""How many mixes of stand-ins for a node's inputs are tried."""
_LONE = " (no twin)"
"""Marks a value that the other graph lacks, since its name may mean another one there."""


class Edit(NamedTuple):
    """A node and its near twin, with the inputs in which they differ."""

    name: str
    twin: str
    inputs: Sequence[str]
    twin_inputs: Sequence[str]


def edits(actual: Operators, expected: Operators, is_shared: IsShared) -> list[Edit]:
    """The edits that lead to ``expected``. Only a walk of that finds what ``actual`` has lost."""
    actual, expected = _without_conversions(actual), _without_conversions(expected)
    backward = _Walk(expected, actual, is_shared).edits()
    lost = [Edit(each.twin, each.name, each.twin_inputs, each.inputs) for each in backward]
    both = [*lost, *_Walk(actual, expected, is_shared).edits()]
    return list({edit.twin: edit for edit in both}.values())


def _without_conversions(graph: Operators) -> Operators:
    """Each node reads past those that only change a type. They stay in the graph, unread."""
    sources: dict[str, str] = {}
    nodes = {}
    for name, node in graph.items():
        inputs = tuple(sources.get(each, each) for each in node.inputs)
        nodes[name] = node._replace(inputs=inputs)
        if node.kind in _CONVERSIONS and inputs:
            sources[name] = inputs[0].removesuffix("_quantized")
    return nodes


class _Walk:
    """Finds a twin in ``theirs`` for each node of ``ours`` in turn."""

    def __init__(self, ours: Operators, theirs: Operators, is_shared: IsShared) -> None:
        self._ours, self._theirs, self._is_shared = ours, theirs, is_shared
        self._exact = {formula(node, node.inputs): name for name, node in theirs.items()}
        self._loose = {formula(node, sorted(node.inputs)): name for name, node in theirs.items()}
        distinct = (name for name, node in theirs.items() if node.kind in _DISTINCT)
        self._by_inputs = grouped(distinct, lambda name: tuple(sorted(theirs[name].inputs)))
        quantizers = (node for node in theirs.values() if node.kind == "QuantizeLinear")
        self._quantized = {name for node in quantizers for name in node.inputs[:1]}
        self._twins: dict[str, str] = {}

    def edits(self) -> list[Edit]:
        found, made = [], set()
        for name, node in self._ours.items():
            inputs = self._inputs(node)
            if twin := self._exact.get(formula(node, inputs)):
                made.add(twin)
            elif twin := self._loose.get(formula(node, sorted(inputs))):
                found.append(Edit(name, twin, inputs, self._theirs[twin].inputs))
            elif node.kind not in _CONVERSIONS and (edit := self._with_stand_ins(name)):
                found.append(edit)
                twin = edit.twin
            self._twins[name] = twin or (name if self._is_shared(name) else name + _LONE)
        return [edit for edit in found if edit.twin not in made]

    def _inputs(self, node: "Operator") -> list[str]:
        return [self._twins.get(each, each) for each in node.inputs]

    def _with_stand_ins(self, name: str) -> Edit | None:
        """The twin that a node has once each of its lone inputs is replaced."""
        reader = self._ours[name]
        lone = {x + _LONE: self._ours[x] for x in reader.inputs if self._twins.get(x) == x + _LONE}
        choices = [list(self._stand_ins(node, reader)) for node in lone.values()]
        for chosen in islice(product(*choices), _MOST_TRIED if lone else 0):
            others, words = zip(*chosen, strict=True)
            replacing = dict(zip(lone, others, strict=True))
            inputs = [replacing.get(each, each) for each in self._inputs(reader)]
            if twin := self._exact.get(formula(reader, inputs)):
                own = [_in_words(node.kind, self._inputs(node)) for node in lone.values()]
                return Edit(name, twin, own, words)
        return None

    def _stand_ins(self, node: "Operator", reader: "Operator") -> Iterator[tuple[str, str]]:
        """Their values that another operator, or none, makes from the inputs of ``node``."""
        inputs = self._inputs(node)
        for name in self._by_inputs.get(tuple(sorted(inputs)), ()):
            rival = self._theirs[name]
            if node.kind in _DISTINCT and rival.kind != node.kind:
                yield name, _in_words(rival.kind, rival.inputs)
        # The range of a quantized value may do a ReLU's work.
        may_vanish = node.kind == "Relu" and not self._quantized.isdisjoint(inputs)
        if node.kind in ACTIVATIONS and reader.kind not in ABSORBING and not may_vanish:
            yield from ((name, name) for name in inputs[:1])


def _in_words(kind: str, inputs: Sequence[str]) -> str:
    return f"{kind}({', '.join(inputs)})"


def formula(node: "Operator", inputs: Sequence[str]) -> object:
    """What ``node`` computes from these inputs."""
    ordered = operands(node._replace(inputs=tuple(inputs)))
    return node.kind, ordered, repr(sorted(node.attributes.items())), node.position


def operands(node: "Operator") -> tuple[str, ...]:
    """A node's inputs, without their order if it makes no difference, or absent last ones."""
    inputs = list(node.inputs)
    while inputs and not inputs[-1]:
        inputs.pop()
    return tuple(sorted(inputs) if node.kind in COMMUTATIVE else inputs)
