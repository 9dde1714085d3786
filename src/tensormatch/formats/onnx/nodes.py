"""`Graph`: an ONNX model's nodes, as what reads each constant."""

from collections import defaultdict
from typing import Any, NamedTuple

_CONVERSIONS = ("DequantizeLinear", "QuantizeLinear", "Cast")


class Reading(NamedTuple):
    """A node, and the position of one of its inputs."""

    node: Any
    position: int
    place: int = 0
    """The node's number in the graph, which lists a node after those whose results it reads."""

    @property
    def slot(self) -> tuple[str, int]:
        return self.node.op_type, self.position

    @property
    def output(self) -> str:
        """The name of the node's first result."""
        return str(self.node.output[0]) if self.node.output else ""

    def input(self, position: int) -> str:
        """The name of another input of the node, or ``""`` if it has none there."""
        return str(self.node.input[position]) if position < len(self.node.input) else ""

    def attribute(self, name: str, default: int = 0) -> int:
        return next((each.i for each in self.node.attribute if each.name == name), default)


class Graph:
    """The nodes of a graph, and of the graphs and functions in it."""

    def __init__(self, nodes: list[Any]) -> None:
        self._readers: dict[str, list[Reading]] = defaultdict(list)
        for place, node in enumerate(nodes):
            for position, name in enumerate(node.input):
                self._readers[name].append(Reading(node, position, place))

    def readers(self, name: str) -> list[Reading]:
        return self._readers.get(name, []) if name else []

    def consumers(self, name: str) -> list[Reading]:
        """The nodes that use a value, past any that only change its type."""
        found, pending, seen = [], [name], {name}
        while pending:
            for reading in self.readers(pending.pop()):
                if reading.node.op_type not in _CONVERSIONS:
                    found.append(reading)
                elif reading.position == 0:
                    pending += set(reading.node.output) - seen
                    seen.update(reading.node.output)
        return found

    def after(self, reading: Reading) -> Reading | None:
        """The node that alone uses a node's result, apart from those that only take its shape."""
        users = self.consumers(reading.output)
        users = [user for user in users if user.node.op_type != "Shape"]
        return users[0] if len(users) == 1 else None
