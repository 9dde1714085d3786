"""ONNX models and tensors, parsed by the `onnx` package, with their values left on disk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from tensormatch.backends.numpy_arrays import array_view
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.paths import joined
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.companions import companion
from tensormatch.formats.io.source import File, Held, Source
from tensormatch.formats.io.views import Stored, Unreadable, checked_shape, dense, refuse_overlap
from tensormatch.formats.location import Location
from tensormatch.formats.onnx import wire
from tensormatch.formats.onnx.graph import inner_graphs, interpret

_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
_LITERALS = {
    "value_float": ("f", np.float32),
    "value_floats": ("floats", np.float32),
    "value_int": ("i", np.int64),
    "value_ints": ("ints", np.int64),
}


def read(location: Location) -> Contents:
    file = location.file
    kind = wire.message_kind(file)
    reader = _Reader(file)
    with file.parsing("the ONNX data"):
        message = onnx.TensorProto() if kind == "tensor" else onnx.ModelProto()
        message.ParseFromString(wire.skeleton(file, kind))
        # A sequence or an optional parses as a tensor, with its values in this field.
        if kind == "tensor" and message.HasField("segment"):
            raise file.error("an ONNX sequence, optional or segment of a tensor cannot be read")
        if kind == "tensor":
            reader.add_tensor("", message)
        elif not message.HasField("graph") or (message.ir_version > 2 and not message.opset_import):
            raise file.error("cut short or not an ONNX model: it lacks its graph or operator sets")
        else:
            reader.contents.metadata = {str(p.key): str(p.value) for p in message.metadata_props}
            nodes = list(reader.add_graph(message.graph, ""))
            for function in message.functions:
                nodes += reader.add_nodes(function.node, function.name)
            interpret(reader.contents, message, nodes)
    for name, ranges in reader.ranges.items():
        refuse_overlap(reader.external[name], [(*at, key) for at, key in ranges.items()])
    return reader.contents


def _text(strings: Any) -> str:
    return repr([string.decode(errors="backslashreplace") for string in strings])


class _Reader:
    """Collects the constants of one ONNX file."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.contents = Contents("onnx", file.label)
        self.external: dict[str, File] = {}
        self.ranges: dict[str, dict[tuple[int, int], str]] = {}
        """The byte ranges used in each external file. Tied weights share an identical one."""

    def add_graph(self, graph: Any, scope: str) -> Iterator[Any]:
        """Add the constants, and yield the nodes, of ``graph`` and the graphs inside it."""
        for tensor in graph.initializer:
            self.add_tensor(self._key(tensor.name, scope), tensor)
        for sparse in graph.sparse_initializer:
            self._add_sparse(self._key(sparse.values.name, scope), sparse)
        yield from self.add_nodes(graph.node, scope)

    def add_nodes(self, nodes: Any, scope: str) -> Iterator[Any]:
        for node in nodes:
            yield node
            if node.op_type == "Constant" and node.output and node.attribute:
                self._add_constant(self._key(node.output[0], scope), node.attribute[0])
            elif node.output:
                self._add_attributes(node)
        for index, node in enumerate(nodes):
            for name, graph in inner_graphs(node):
                yield from self.add_graph(graph, joined(scope, f"{node.name or index}.{name}"))

    def _key(self, name: Any, scope: str) -> str:
        """A constant's key: its name, with its subgraph's scope only if the name is taken."""
        if not isinstance(name, str):
            raise self.file.error("a tensor's name is not valid text")
        return joined(scope, name) if name in self.contents.views else name

    def _add_constant(self, key: str, attribute: Any) -> None:
        if attribute.name == "value":
            self.add_tensor(key, attribute.t)
        elif attribute.name == "sparse_value":
            self._add_sparse(key, attribute.sparse_tensor)
        elif attribute.name in _LITERALS:
            field, dtype = _LITERALS[attribute.name]
            view = array_view(np.array(getattr(attribute, field), dtype))
            assert view is not None
            self.contents.add(key, view)
        else:
            self.contents.add_auxiliary(key, "str", _text(attribute.strings or [attribute.s]))

    def _add_attributes(self, node: Any) -> None:
        """Add the attributes that are arrays. For a classical model, they are its weights."""
        is_classical = node.domain == "ai.onnx.ml"
        for attribute in node.attribute:
            key = f"{node.output[0]}@{attribute.name}"
            if attribute.floats:
                view = array_view(np.array(attribute.floats, np.float32))
            elif attribute.ints and is_classical:
                view = array_view(np.array(attribute.ints, np.int64))
            elif attribute.HasField("t") and attribute.t.data_type != onnx.TensorProto.STRING:
                view = self._view(key, attribute.t)
            else:
                continue
            assert view is not None
            if is_classical:
                self.contents.add(key, view)
            else:
                self.contents.add_auxiliary(key, "attribute", view)

    def _add_sparse(self, key: str, sparse: Any) -> None:
        shape = checked_shape(self.file, key, list(sparse.dims))
        cause = "is a sparse ONNX tensor, which cannot be read"
        dtype = self._dtype(key, sparse.values)
        self.contents.add(key, Unreadable(self.file, key, dtype, shape, cause))

    def _dtype(self, key: str, tensor: Any) -> DType:
        try:
            return DTYPES[onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name]
        except KeyError:
            raise self.file.error(f"{key!r} has the unknown type {tensor.data_type}") from None

    def add_tensor(self, key: str, tensor: Any) -> None:
        if tensor.data_type == onnx.TensorProto.STRING:
            self.contents.add_auxiliary(key, "tensor of strings", _text(tensor.string_data))
        else:
            self.contents.add(key, self._view(key, tensor))

    def _view(self, key: str, tensor: Any) -> View:
        dtype, shape = self._dtype(key, tensor), checked_shape(self.file, key, list(tensor.dims))
        entries = {entry.key: entry.value for entry in tensor.external_data}
        inline = [entry.value for entry in tensor.external_data if entry.key == wire.INLINE]
        typed = any(len(getattr(tensor, field)) for field in _TYPED_FIELDS)
        source: Source
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._external(key, dense(self.file, 0, dtype, shape), entries)
        if inline:
            if typed or len(inline) > 1:
                raise self.file.error(f"the values of {key!r} are given more than once")
            source, (offset, length) = self.file, map(int, inline[0].split())
        elif typed and not tensor.HasField("raw_data"):
            view = array_view(onnx.numpy_helper.to_array(tensor))
            assert view is not None
            return view
        else:
            source, offset, length = Held(tensor.raw_data, self.file.label), 0, len(tensor.raw_data)
        return self._fitted(key, dense(source, offset, dtype, shape), length)

    def _external(self, key: str, like: Stored, entries: dict[str, str]) -> View:
        name = entries.get("location", "")
        if name not in self.external:
            self.external[name] = companion(self.file, name, "the external data file")
            self.contents.companions.add(self.external[name].path)
        view = like.replace(source=self.external[name], offset=int(entries.get("offset", 0)))
        self.ranges.setdefault(name, {})[view.offset, view.end] = key
        return self._fitted(key, view, int(entries.get("length", view.end - view.offset)))

    def _fitted(self, key: str, view: Stored, length: int) -> View:
        if view.offset < 0:
            raise self.file.error(f"the offset of {key!r} is out of range")
        if view.end - view.offset != length:
            declared = f"{view.dtype}{list(view.shape)}"
            raise self.file.error(f"{key!r} has {length:,} bytes, which does not fit {declared}")
        return view.checked(key)
