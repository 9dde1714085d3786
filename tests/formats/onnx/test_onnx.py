import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from formats.writers import check_view, normal, not_matching, refused, verdicts, write_onnx
from onnx.helper import make_graph, make_node, make_tensor, np_dtype_to_tensor_dtype
from onnx.numpy_helper import from_array
from onnxruntime import quantization

import tensormatch as tm

pytestmark = pytest.mark.filterwarnings("ignore")
EXTERNAL = {"save_as_external_data": True, "location": "data", "size_threshold": 0}


@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
@pytest.mark.parametrize("shape", [(3, 5), (51, 53)])
def test_every_way_to_store_a_tensor(storage, shape):
    types = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8", "?", "c8", "c16"]
    narrow = ("bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn", "int4", "uint4")
    types += [getattr(ml_dtypes, name) for name in narrow]
    arrays = {np.dtype(each).name: abs(normal(*shape)).astype(each) for each in types}
    arrays |= {name: -arrays[name] for name in ("int8", "int16", "int32", "int64")}
    typed = {
        name: make_tensor(name, np_dtype_to_tensor_dtype(values.dtype), shape, values.ravel())
        for name, values in arrays.items()
    }
    write_onnx(
        "model",
        typed if storage == "typed" else arrays,
        **EXTERNAL if storage == "external" else {},
    )
    for name, view in tm.load("model").views().items():
        assert view.dtype == name
        check_view(view, arrays.pop(name))
    assert not arrays


@pytest.mark.parametrize(
    "code", sorted(set(onnx.helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING})
)
def test_typed_fields_of_every_type_read_as_onnx_reads_them(code):
    values = np.array([0, 1, 1, 0, 1]).astype(onnx.helper.tensor_dtype_to_np_dtype(code))
    tensor = make_tensor("w", code, [5], values)
    write_onnx("a.onnx", {"w": tensor})
    tm.assert_equal(tm.load("a.onnx"), {"w": onnx.numpy_helper.to_array(tensor)}, bitwise=True)


def test_weights_stay_on_disk():
    write_onnx("a.onnx", {"w": normal(100, 100)})
    Path("input_0.pb").write_bytes(from_array(normal(100, 100), "x").SerializeToString())
    for path, key in (("a.onnx", "w"), ("input_0.pb", "")):
        view = tm.load(path).views()[key]
        check_view(view, normal(100, 100))
        assert len(pickle.dumps(view)) < 1000


def test_constants_and_subgraphs():
    def branch(seed):
        return make_graph([], "branch", [], [], [from_array(normal(400, seed=seed), "b")])

    nodes = [
        make_node("Constant", [], ["c"], value=from_array(normal(400))),
        make_node("Constant", [], ["ints"], value_ints=[1, 2]),
        make_node("Constant", [], ["text"], value_string="x"),
        make_node("If", ["x"], ["y"], "if", else_branch=branch(1), then_branch=branch(2)),
    ]
    write_onnx("a.onnx", {}, nodes)
    expected = {"c": normal(400), "ints": np.array([1, 2]), "b": normal(400, seed=1)}
    tm.assert_equal(tm.load("a.onnx"), expected | {"if.then_branch.b": normal(400, seed=2)})
    assert tm.load("a.onnx").skipped == {"text": "str"}


def test_bad_external_data():
    os.mkdir("inner")
    Path("outside").write_bytes(bytes(16))
    Path("inner/data").write_bytes(bytes(12))
    for location, offsets, cause in (
        ("../outside", [0], "outside the folder"),
        ("absent", [0], "is missing"),
        ("data", [8], "cut short"),
        ("data", [-4], "out of range"),
        ("data", [0, 4], "overlap"),
    ):
        tensors = {str(offset): from_array(normal(2), str(offset)) for offset in offsets}
        for offset, tensor in tensors.items():
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=location)
            tensor.external_data.add(key="offset", value=offset)
        write_onnx("inner/a.onnx", tensors)
        refused("inner/a.onnx", cause)


def test_a_model_cut_just_after_its_graph():
    write_onnx("a.onnx", {"w": normal(2)})
    Path("a.onnx").write_bytes(Path("a.onnx").read_bytes()[:-4])
    refused("a.onnx", "lacks its graph or operator sets")


class Conv1D(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs))
        self.bias = torch.nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight)


def exported(**layers):
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.add_module("block", torch.nn.Sequential())
    for name, make in layers.items():
        model.block.add_module(name, make())
    torch.onnx.export(model, (torch.ones(1, 2, 32),), "a.onnx", dynamo=False, input_names=["x"])
    return model.state_dict()


def linears():
    linear, norm = torch.nn.Linear, lambda: torch.nn.LayerNorm(32)
    inner = lambda: torch.nn.Sequential(linear(32, 32))  # noqa: E731
    return exported(norm=norm, inner=inner, twin=norm, c_fc=lambda: linear(32, 64))


def test_anonymous_weights_take_their_names_and_one_orientation():
    state = linears()
    assert not not_matching("a.onnx", state) | not_matching(state, "a.onnx")
    assert not not_matching("a.onnx", "a.onnx")
    square = "block.inner.0.weight"
    assert not_matching("a.onnx", state | {square: state[square].T}) == {square}


def test_the_scopes_that_the_dynamo_exporter_records():
    node = make_node("MatMul", ["x", "val_3"], ["y"], "node_MatMul_1")
    scopes = repr(["", "mlp", "mlp.fc", "linear"])
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    write_onnx("a.onnx", {"val_3": normal(3, 3)}, [node])
    assert verdicts("a.onnx", {"mlp.fc.weight": normal(3, 3).T}) == {"mlp.fc.weight": "match"}


def test_the_graphs_own_names_still_pair():
    linears()
    own = {
        each.name: onnx.numpy_helper.to_array(each)
        for each in onnx.load("a.onnx").graph.initializer
    }
    assert not not_matching("a.onnx", own, include=list(own))


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = [{"x": normal(1, 2, 32)}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("method", ["dynamic", "QDQ", "QOperator"])
def test_quantized_weights_are_judged_in_steps(method, per_channel):
    state = linears()
    options = {"per_channel": per_channel, "op_types_to_quantize": ["MatMul"]}
    if method == "dynamic":
        quantization.quantize_dynamic("a.onnx", "q.onnx", **options)
    else:
        form = quantization.QuantFormat[method]
        quantization.quantize_static("a.onnx", "q.onnx", OneBatch(), form, **options)
    options = {"check_dtype": False, "include": list(state)}
    assert set(verdicts("q.onnx", state, **options).values()) == {"match"}
    key = "block.c_fc.weight"
    state[key][3, 4] += 1.1 * state[key].abs().max() / 127
    assert not_matching("q.onnx", state, **options) == {key}


def test_gpt2_conv1d_keeps_its_orientation():
    state = exported(
        c_fc=lambda: Conv1D(32, 64),
        c_proj=lambda: Conv1D(64, 64),
        head=lambda: torch.nn.Linear(64, 64),
    )
    quantization.quantize_dynamic("a.onnx", "q.onnx")
    for path in ("a.onnx", "q.onnx"):
        options = {"check_dtype": False, "include": list(state)}
        assert not not_matching(path, state, **options)
        for key in ("block.c_proj.weight", "block.head.weight"):
            assert not_matching(path, state | {key: state[key].T}, **options) == {key}


@pytest.mark.parametrize("symmetric", [False, True])
def test_four_bit_blocks(symmetric):
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits

    weight = normal(40, 6)
    codes, scales = np.zeros((6, 3, 8), np.uint8), np.zeros((6, 3), np.float32)
    zeros = np.zeros((6, 2), np.uint8)
    quantize_matmul_4bits(codes, weight, scales, zeros, 16, 6, 40, symmetric)
    parts = {"onnx::MatMul_1_Q4": codes, "s": scales} | ({} if symmetric else {"z": zeros})
    node = make_node(
        "MatMulNBits", ["x", *parts], ["y"], "/fc/MatMul_Q4", K=40, N=6, bits=4, block_size=16
    )
    write_onnx("a.onnx", parts, [node])
    assert verdicts("a.onnx", {"fc.weight": weight.T}, check_dtype=False) == {"fc.weight": "match"}
    assert not_matching("a.onnx", {"fc.weight": weight.T * 1.3}, check_dtype=False)


def test_blocked_dequantization_agrees_with_onnx():
    from onnx.reference import ReferenceEvaluator

    parts = {"w": (normal(5, 6) * 2).astype(ml_dtypes.int4), "s": abs(normal(5, 3))}
    parts["z"] = normal(5, 3).astype(ml_dtypes.int4)
    node = make_node("DequantizeLinear", list(parts), ["y"], axis=1, block_size=2)
    write_onnx("a.onnx", parts, [node])
    (view,) = tm.load("a.onnx").views().values()
    assert view.type_name == "int4"
    check_view(view, ReferenceEvaluator(node).run(None, parts)[0])


def test_equal_parameters_that_the_exporter_stored_once():
    nodes = [make_node("LayerNormalization", ["x", "a.weight"], [name]) for name in "ab"]
    for node in nodes:
        scopes = repr(["", node.output[0], "layer_norm"])
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    write_onnx("a.onnx", {"a.weight": normal(3)}, nodes)
    state = {"a.weight": normal(3), "b.weight": normal(3)}
    assert not not_matching("a.onnx", state) | not_matching("a.onnx", "a.onnx")
    assert verdicts("a.onnx", state | {"b.weight": -normal(3)})["b.weight"] == "differs"


def test_a_sequence_is_not_taken_for_a_tensor():
    Path("a.pb").write_bytes(onnx.numpy_helper.from_list([normal(2)], "s").SerializeToString())
    refused("a.pb", "ONNX sequence")


def test_values_in_attributes_are_set_aside():
    nodes = [
        make_node("ConstantOfShape", ["x"], ["y"], value=from_array(normal(1))),
        make_node("LinearRegressor", ["y"], ["z"], coefficients=[1.0, 2.0], targets=1),
    ]
    write_onnx("a.onnx", {}, nodes)
    tm.assert_equal(tm.load("a.onnx").auxiliary, {"y@value": normal(1), "z@coefficients": [1, 2]})


def test_a_huge_scale_does_not_excuse_codes_of_zero():
    parts = {"w": np.zeros((4, 4), np.int8), "s": np.array(100, np.float32)}
    write_onnx("a.onnx", parts, [make_node("DequantizeLinear", list(parts), ["y"])])
    assert not_matching("a.onnx", {"w": normal(4, 4)}, check_dtype=False) == {"w"}
    assert not not_matching("a.onnx", {"w": np.zeros((4, 4))}, check_dtype=False)
