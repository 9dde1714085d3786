"""Recovers the calls of modules from an ONNX graph, where only nodes' names are left of them."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensormatch.models.traces.keys import lineage

_SCOPES = "pkg.torch.onnx.name_scopes"
"""The metadata in which the exporter that is built on `torch.export` lists a node's modules."""
_REPEAT = re.compile(r"(.+)_\d+")


@dataclass(eq=False)
class Call:
    """A run of nodes within one module. Values go by their names in the graph."""

    module: str
    spelling: str | None
    """How its own nodes spell the module, which changes from one call to the next."""
    last: int = 0
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    """What it computes that is used outside it."""


def calls_in(graph: Any) -> list[Call]:
    """The calls in the order that they finish, without the whole model's."""
    owners = {path for weight in graph.initializer for path in lineage(weight.name)}
    calls: list[Call] = []
    stack: list[Call] = []
    known: set[str] = set()
    makers: dict[str, list[Call]] = {}
    used: dict[Call, set[str]] = defaultdict(set)
    for index, node, sources, sizes in _computing_nodes(graph):
        scopes = _scopes(node, known, owners)
        known.update(module for module, _ in scopes)
        kept = _continued(stack, scopes)
        stack = stack[:kept] + [Call(*scope) for scope in scopes[kept:]]
        calls += stack[kept:]
        for name in sources:
            inside = makers.get(name, [])
            for call in stack:
                if call not in inside and name not in sizes and name not in call.inputs:
                    call.inputs.append(name)
            for call in inside:
                if call not in stack:
                    used[call].add(name)
        for call in stack:
            call.last = index
        makers |= dict.fromkeys(filter(None, node.output), stack)
    final = {value.name for value in graph.output}
    for name, inside in makers.items():
        for call in inside:
            if name in final or name in used[call]:
                call.outputs.append(name)
    return sorted(calls, key=lambda call: (call.last, -len(call.module)))


def _computing_nodes(graph: Any) -> Iterator[tuple[int, Any, list[str], set[str]]]:
    """The nodes that work on the inputs' values, whose names tell their modules.

    Each comes with its index, its sources that depend on the inputs, and the values so far that
    are only sizes.
    """
    variable = {value.name for value in graph.input} - {each.name for each in graph.initializer}
    sizes: set[str] = set()
    for index, node in enumerate(graph.node):
        sources = [name for name in sources_of(node) if name in variable]
        if not sources:  # Constants are moved and shared freely, so their names mislead.
            continue
        variable.update(node.output)
        weighted = any(name.endswith("weight") for name in node.input)  # As a table of positions.
        if node.op_type in ("Shape", "Size") or (sizes.issuperset(sources) and not weighted):
            sizes.update(node.output)  # Arithmetic on shapes is shared like constants.
        else:
            yield index, node, sources, sizes


def _continued(stack: list[Call], scopes: list[tuple[str, str | None]]) -> int:
    """How many of the open calls, from the outermost, a node with these ``scopes`` lies in."""
    kept = 0
    while kept < min(len(stack), len(scopes)) and _continues(stack[kept], *scopes[kept]):
        kept += 1
    return kept


def _continues(call: Call, module: str, spelling: str | None) -> bool:
    if call.module != module or (spelling and call.spelling and spelling != call.spelling):
        return False
    call.spelling = call.spelling or spelling
    return True


def sources_of(node: Any) -> Iterator[str]:
    """The values that a node reads, those that its branches and loop bodies read included."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from sources_of(inner)


def _scopes(node: Any, known: set[str], owners: set[str]) -> list[tuple[str, str | None]]:
    """The path and spelling of each module around a node, outermost first."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES:  # It starts with the whole model, and ends with the node itself.
            paths = [path.partition("@")[0] for path in ast.literal_eval(entry.value)[1:-1]]
            return [(path, None) for path in dict.fromkeys(paths) if path]
    scopes: list[tuple[str, str | None]] = []
    path = previous = ""
    for step in node.name.split("/")[1:-1] if node.name.startswith("/") else ():
        # An index comes with its list's name: /layer1/layer1.0/conv is layer1.0.conv.
        own = step.removeprefix(f"{previous}.") if previous else step
        path, previous = f"{path}.{own}" if path else own, step
        scopes.append((path, None))
    if scopes:  # In a second call, the innermost is relu_1. A module with weights may be ln_1.
        repeat = _REPEAT.fullmatch(path)
        module = repeat[1] if repeat and repeat[1] in known and path not in owners else path
        scopes[-1] = module, path
    return scopes
