"""Runs an ONNX file, or the model of an ONNX Runtime session, with every value exposed."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.errors import Error
from tensormatch.formats.contents import library, refuse_pointer
from tensormatch.formats.io.source import File
from tensormatch.models.runtimes.onnx_scopes import calls_in, sources_of
from tensormatch.models.traces.recordings import in_starting_order
from tensormatch.models.traces.trace import COARSE, Call, Quantized, Slot, Trace, Value

_CPU = ["CPUExecutionProvider"]
_NARROW_TYPES = {2: 8, 3: 8, 17: 6, 19: 5, 21: 4, 22: 4}
"""The bits of each quantized type, or of an integer with as much noise, by its number in ONNX."""
_FINE_TYPES = {0, 1, 6, 7, 9, 11}
"""No type, float32, int32, int64, bool and float64."""


def run(model: Any, inputs: Any, trace: Trace) -> None:
    if isinstance(model, str | os.PathLike):
        file = refuse_pointer(File(os.fspath(model)))
        _run_exposed(_load(file), file.path, _CPU, inputs, trace)
        return
    import onnx  # A session does not need it, so it is imported only now.

    path = model._model_path and os.fspath(model._model_path)
    proto = _load(File(path)) if path else onnx.load_model_from_string(model._model_bytes)
    _run_exposed(proto, path or "the session", model.get_providers(), inputs, trace)
    # The session itself has fused what it could, and that is what its user runs.
    names = [value.name for value in model.get_outputs()]
    trace.unobserved = Trace(trace.store, quantized=trace.quantized)
    results = model.run(names, _feed(proto.graph, inputs))
    trace.unobserved.finish(dict(zip(names, results, strict=True)))


def _load(file: File) -> Any:
    onnx, _ = (library(file, name, "onnxruntime") for name in ("onnx", "onnxruntime"))
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load(file.path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise file.error("damaged, or not an ONNX model; open a recording with load") from error
    if not proto.graph.output:
        raise file.error("not an ONNX model with outputs; open a recording with load")
    return proto


def _run_exposed(proto: Any, path: str, providers: list[str], inputs: Any, trace: Trace) -> None:
    graph = proto.graph
    _sort(graph)
    feed, scopes = _feed(graph, inputs), calls_in(graph)
    final = [value.name for value in graph.output]
    origins = dict.fromkeys(feed, "an input")
    for node in graph.node:  # Weights, and what is made of them alone, are not kept.
        if any(name in origins for name in sources_of(node)):
            origins |= {name: f"node {node.name or name}" for name in node.output if name}
    for name in origins:
        if name not in feed and name not in final:
            graph.output.add(name=name)
    arrays = feed | _outputs(proto, path, providers, feed)
    values: dict[str, Value] = {}
    for name, origin in origins.items():
        if isinstance(arrays[name], np.ndarray) and (view := view_of(arrays[name])):
            values[name] = trace.add(view, origin)
        if name not in final:
            del arrays[name]
    trace.finish({name: arrays[name] for name in final})
    trace.quantized = _quantization(graph)
    _add_calls(scopes, values, trace)
    _add_flow(graph, values)
    trace.has_flow = True


def _sort(graph: Any) -> None:
    """Put each node after those that it reads. Converters to float16 append their casts instead."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    ranks: dict[int, int] = {}
    for start in range(len(graph.node)):
        path = [start]
        while path:
            read = (makers.get(name) for name in sources_of(graph.node[path[-1]]))
            due = next((p for p in read if not (p is None or p in ranks or p in path)), None)
            if due is None:
                ranks.setdefault(path.pop(), len(ranks))
            else:
                path.append(due)
    if list(ranks) != sorted(ranks):
        nodes = [copy.copy(graph.node[place]) for place in ranks]
        del graph.node[:]
        graph.node.extend(nodes)


def _add_flow(graph: Any, values: dict[str, Value]) -> None:
    coarse: frozenset[Any] = frozenset([COARSE])
    sources = {w.name: coarse for w in graph.initializer if w.data_type not in _FINE_TYPES}
    sources |= {name: frozenset([value]) for name, value in values.items()}
    for node in graph.node:
        read = sources_of(node)
        made = frozenset().union(*(sources.get(name, ()) for name in read))
        types = [values[name].view.dtype for name in (*read, *node.output) if name in values]
        is_narrow = any(dtype.bits <= 16 and dtype.kind != "bool" for dtype in types)
        is_fused = node.domain not in ("", "ai.onnx")  # What it reads may lack a bias, too.
        if is_narrow or is_fused or any(map(_may_round, node.attribute)):
            made |= coarse
        for name in filter(None, node.output):
            sources[name] = values[name].made_from(made) if name in values else made


def _may_round(attribute: Any) -> bool:
    """Whether it is a narrow constant or cast, or a subgraph, whose values do not show."""
    number = attribute.i if attribute.name == "to" else attribute.t.data_type
    return number not in _FINE_TYPES or attribute.HasField("g")


def _add_calls(scopes: list[Any], values: dict[str, Value], trace: Trace) -> None:
    """Only recordings and references need these: a port's values are looked up without names."""
    trace.inferred = True
    counts: dict[str, int] = {}
    for scope in scopes:
        if outputs := [values[name] for name in scope.outputs if name in values]:
            counts[scope.module] = counts.get(scope.module, 0) + 1
            trace.finished.append(call := Call(scope.module, counts[scope.module]))
            for place, value in enumerate(outputs):
                trace.returned(call, str(place) if len(outputs) > 1 else "", value)
            # Of several values that enter a module, nothing says which was its first argument.
            if len(scope.inputs) == 1 and scope.inputs[0] in values:
                call.inputs["0"] = Slot(values[scope.inputs[0]])
    trace.calls = in_starting_order(trace.finished)


def _outputs(proto: Any, path: str, providers: list[str], feed: dict[str, Any]) -> dict[str, Any]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    # The file is under test, not the optimizer, which could fuse little around so many outputs.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4  # Errors are raised as well as logged.
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.path.dirname(path)
    )
    names = [value.name for value in proto.graph.output]
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), settings, providers)
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:  # Its exceptions share no other base.
        raise Error(f"{path}: ONNX Runtime cannot run it: {error}") from error


def _quantization(graph: Any) -> Quantized | None:
    types = {weight.name: weight.data_type for weight in graph.initializer if len(weight.dims) > 1}
    bits = []
    for node in graph.node:
        stated = [attribute.i for attribute in node.attribute if attribute.name == "bits"]
        bits += stated or [_NARROW_TYPES.get(types.get(name, 0), 0) for name in node.input]
    operations = {node.op_type for node in graph.node}
    dynamic = any(name.startswith(("DynamicQuantize", "QAttention")) for name in operations)
    static = "QuantizeLinear" in operations
    if not (static or dynamic or any(bits)):
        return None
    return Quantized(min(filter(None, bits), default=8), static or dynamic, static)


def _feed(graph: Any, inputs: Any) -> dict[str, np.ndarray]:
    """Of a dict, the graph takes what it needs: exporters drop flags and unused inputs."""
    weights = {weight.name for weight in graph.initializer}
    wanted = {value.name: value for value in graph.input if value.name not in weights}
    if not isinstance(inputs, Mapping):
        listed = inputs if isinstance(inputs, tuple | list) else (inputs,)
        given = [value for value in listed if value is not None]
        if len(given) != len(wanted):
            raise Error(f"the ONNX model takes the inputs {list(wanted)}, but got {len(given)}")
        inputs = dict(zip(wanted, given, strict=True))
    if missing := [name for name in wanted if name not in inputs]:
        raise Error(f"the ONNX model needs the inputs {missing}; it was given {list(inputs)}")
    return {name: _array(inputs[name], declared) for name, declared in wanted.items()}


def _array(value: Any, declared: Any) -> np.ndarray:
    """In the type that the graph declares. Floats may be rounded, but no other value changed."""
    from onnx.helper import tensor_dtype_to_np_dtype

    view = view_of(value)
    array = np.asarray(value) if view is None else view.values()
    if not declared.type.HasField("tensor_type") or array.dtype.kind not in "biufc":
        raise Error(f"the input {declared.name!r} must be a tensor of numbers")
    with np.errstate(invalid="ignore"):
        typed = array.astype(tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type), "C")
    if typed.dtype.kind in "biu" and not np.array_equal(typed, array):
        raise Error(f"the input {declared.name!r} has values that do not fit its {typed.dtype}")
    return typed
