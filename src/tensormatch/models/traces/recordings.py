"""Turns a `Trace` into the `TensorMap` that users save, and any mapping of tensors into a trace."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.models.traces import samples
from tensormatch.models.traces.keys import INPUT, Key, encloses
from tensormatch.models.traces.trace import Call, Slot, Trace, Value, opened
from tensormatch.tensor.tensor_map import TensorMap

VERSION = "1"
"""Of the keys and the metadata. Changing what either means starts the next."""


def to_recording(trace: Trace, layer_inputs: bool) -> TensorMap:
    """Every module's outputs, with the first argument of each call or a sample of it."""
    views: dict[str, View] = {}
    sampled: dict[str, samples.Sample] = {}
    for call, returning in events(trace):
        if not call.module:
            continue
        key = Key(call.module, call.number)
        if returning:
            views |= {str(key._replace(part=p)): s.value.view for p, s in call.outputs.items()}
        elif (first := next(iter(call.inputs.values()), None)) is None:
            continue
        elif layer_inputs:
            views[str(key._replace(part=INPUT))] = first.value.view
        elif sample := samples.Sample.of(first.value.view):
            sampled[str(key._replace(part=INPUT))] = sample
    for part, slot in (trace.outputs or {}).items():
        views[str(Key("", 1, part))] = slot.value.view
    runtime = "onnx" if trace.inferred else "pytorch"
    metadata = {"recording": VERSION, "runtime": runtime, "opaque": json.dumps(trace.opaque)}
    if sampled:
        metadata["samples"] = samples.packed(sampled)
    return TensorMap(views, metadata=metadata)


def events(trace: Trace) -> Iterator[tuple[Call, bool]]:
    """Each call when it begins, and again with ``True`` when it returns, in running order."""
    waiting, begun = iter(trace.calls), set()
    for call in trace.finished:
        while call not in begun:
            begun.add(first := next(waiting))
            yield first, False
        yield call, True


def is_recording(tensors: Mapping[str, Any], role: str) -> bool:
    metadata = tensors.metadata if isinstance(tensors, TensorMap) else {}
    version = metadata.get("recording")
    if version not in (None, VERSION):
        name = metadata.get("path", role)
        raise Error(
            f"{name} is a recording in format {version}, and this tensormatch reads {VERSION}"
        )
    return version is not None


def from_recording(recording: TensorMap, role: str) -> Trace:
    metadata = recording.metadata
    trace = Trace(opaque=json.loads(metadata.get("opaque", "{}")))
    trace.inferred = metadata.get("runtime") == "onnx"
    trace.outputs = {}
    calls: dict[tuple[str, int], Call] = {}
    inputs: dict[Key, Value] = {}
    for text, view in recording.views().items():
        key, value = Key.parse(text), trace.add(view, text, copy=False)
        if key.part == INPUT:
            inputs[key] = value
        elif key.module:
            call = calls.setdefault(key[:2], Call(key.module, key.call))
            trace.returned(call, key.part, value)
        else:
            trace.outputs[key.part] = Slot(value)
    for text, sample in samples.unpacked(metadata.get("samples"), metadata.get("path", role)):
        inputs[Key.parse(text)] = Value(sample, -1, text)
    for key, value in inputs.items():
        if key[:2] in calls:
            calls[key[:2]].inputs["0"] = Slot(value)
    trace.finished = list(calls.values())
    trace.calls = in_starting_order(trace.finished)
    return trace


def in_starting_order(finished: list[Call]) -> list[Call]:
    """A call began before the calls of its submodules that returned just before it."""
    started: list[Call] = []
    for call in finished:
        place = len(started)
        while place and encloses(call.module, started[place - 1].module, strictly=True):
            place -= 1
        started.insert(place, call)
    return started


def from_mapping(tensors: Mapping[str, Any], role: str) -> Trace:
    """Each name counts as a module's path, in case it is one."""
    trace = Trace()
    for name, leaf in opened(tensors):
        if isinstance(leaf, View):
            trace.begin(name)
            trace.returned(trace.end(name), "", trace.add(leaf, name, copy=False))
        elif leaf.value is not None:
            trace.opaque[name] = type(leaf.value).__name__
    if not trace.values:
        raise Error(f"{role} is a mapping that holds no tensor")
    return trace
