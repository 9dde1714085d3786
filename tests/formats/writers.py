"""Small files from each format's own writer, and checks that every reader's views must meet."""

import json
import pickle
import re
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest

import tensormatch as tm


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def refused(path, cause, **hints):
    """Loading ``path`` gives one line that names a file and the cause."""
    with pytest.raises(tm.Error, match=cause) as caught:
        for view in tm.load(path, **hints).views().values():
            view.read()
    assert re.fullmatch(r"[^\n:]+: [^\n]+", str(caught.value))
    return str(caught.value)


def check_view(view, expected):
    """Whole, in random boxes, at random points, and after a trip to another process."""
    expected = np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("=")).view(view.dtype.carrier)
    assert view.shape == expected.shape
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(view)).read(), expected, strict=True)
    rng = np.random.default_rng(0)
    for _ in range(8):
        box = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in view.shape)
        np.testing.assert_array_equal(view.read(box), expected[box])
    for count in (0, 5, 300) if view.shape and view.size else ():
        points = tuple(rng.integers(0, size, count) for size in view.shape)
        np.testing.assert_array_equal(view.take(points), expected[points], strict=True)


def verdicts(actual, expected, **options):
    sides = [tm.load(side) if isinstance(side, str) else side for side in (actual, expected)]
    return {e["path"]: e["status"] for e in tm.compare(*sides, **options).to_dict()["entries"]}


def not_matching(actual, expected, **options):
    return {k for k, status in verdicts(actual, expected, **options).items() if status != "match"}


def write_header(path, header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_gguf(path, tensors, architecture="demo", kind=None, fields=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_token_list(["a", "bc", "def"])
    for name, value in (fields or {}).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(name, value)
    for name, values in tensors.items():
        code = gguf.GGMLQuantizationType[kind] if kind and values.ndim > 1 else None
        packed = values if code is None or values.dtype == np.uint8 else gguf.quantize(values, code)
        writer.add_tensor(name, packed, raw_dtype=code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(path, constants, nodes=(), **options):
    tensors = [
        value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(value, name)
        for name, value in constants.items()
    ]
    graph = onnx.helper.make_graph(nodes, "graph", [], [], tensors)
    model = onnx.helper.make_model(graph, producer_name="tests")
    onnx.save(model, path, format="protobuf", **options)
