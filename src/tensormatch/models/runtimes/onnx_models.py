"""Runs an ONNX file with the outputs of its modules exposed."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensormatch.backends import view_of
from tensormatch.core.errors import Error
from tensormatch.formats.contents import library, refuse_pointer
from tensormatch.formats.io.source import File
from tensormatch.models.recorder import Recorder
from tensormatch.models.runtimes.onnx_scopes import calls_in


def run(path: str | os.PathLike[str], inputs: Any, recorder: Recorder) -> None:
    file = refuse_pointer(File(os.fspath(path)))
    onnx, runtime = (library(file, name, "onnxruntime") for name in ("onnx", "onnxruntime"))
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(file.path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise file.error("damaged, or not an ONNX model; open a recording with load") from error
    graph = model.graph
    if not graph.output:
        raise file.error("not an ONNX model with outputs; open a recording with load")
    feed = _feed(graph, inputs)
    calls = calls_in(graph)
    # Of several values that enter a module, nothing says which was its first argument.
    firsts = {call: call.inputs[0] for call in calls if len(call.inputs) == 1}
    final = [value.name for value in graph.output]
    inner = {*firsts.values(), *(name for call in calls for name in call.outputs)}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner - {*final, *feed}))

    values = feed | _outputs(runtime, model, feed, file)
    for call in calls:
        if call in firsts and (argument := view_of(values[firsts[call]])):
            recorder.enter(call.module, argument)
        outputs = [values[name] for name in call.outputs]
        if outputs:
            recorder.leave(call.module, outputs[0] if len(outputs) == 1 else tuple(outputs))
    recorder.leave("", {name: values[name] for name in final})


def _outputs(runtime: Any, model: Any, feed: dict[str, np.ndarray], file: File) -> dict[str, Any]:
    settings = runtime.SessionOptions()
    # The file is under test, not the optimizer, which could fuse little around so many outputs.
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4  # Errors are raised as well as logged.
    folder = os.path.dirname(file.path)
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", folder
    )
    names = [value.name for value in model.graph.output]
    try:
        providers = ["CPUExecutionProvider"]
        session = runtime.InferenceSession(model.SerializeToString(), settings, providers=providers)
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:  # Its exceptions share no other base.
        raise file.error(f"ONNX Runtime cannot run it: {error}") from error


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
