"""Exports of one model, as ONNX Runtime's own optimizers and quantizers leave them."""

from functools import partial
from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from formats.writers import normal, write_onnx
from onnx.helper import make_node
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from pairing.conventions.models import diff, failures
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.arange(12).reshape(2, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 32)
        self.own = nn.MultiheadAttention(32, 4, batch_first=True)
        self.cross = nn.MultiheadAttention(32, 4, batch_first=True)
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
        self.conv = nn.Conv1d(32, 8, 3)
        self.head = nn.Linear(8, 8)

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        y = self.own(x, x, x)[0]
        y = self.mlp(self.cross(y, x, x)[0])
        return self.head(self.conv(y.transpose(1, 2)).relu().mean(2)).relu()


class Bert(transformers.BertModel):
    def forward(self, tokens, mask):
        return super().forward(input_ids=tokens, attention_mask=mask, return_dict=False)[:2]


def export(model, inputs, path, **options):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    names = ["tokens", "mask"][: len(inputs)]
    torch.onnx.export(model.eval(), inputs, path, input_names=names, verbose=False, **options)
    return str(path), model.state_dict()


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return export(Net(), (TOKENS,), tmp_path_factory.mktemp("onnx") / "a.onnx", dynamo=False)


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = [{"tokens": TOKENS.numpy()}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


def optimized(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.intra_op_num_threads = target, 1
    onnxruntime.InferenceSession(source, options)


def in_blocks(**options):
    def quantize(source, target):
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


def with_operators(source, target):
    form, activations = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, OneBatch(), form, activation_type=activations)


def dynamic_and_optimized(source, target):
    quantization.quantize_dynamic(source, "dynamic.onnx", op_types_to_quantize=["MatMul"])
    optimized("dynamic.onnx", target)


TOOLS = {
    "optimized": optimized,
    "QOperator": with_operators,
    "dynamic, optimized": dynamic_and_optimized,
    "4 bits": in_blocks(op_types_to_quantize=("MatMul", "Gather")),
    "4 bits, symmetric": in_blocks(is_symmetric=True, op_types_to_quantize=("MatMul", "Gather")),
    "8 bits, symmetric": in_blocks(bits=8, is_symmetric=True),
}


def check_every_weight(path, state):
    """The file passes, and would not if any one tensor of the original were in another order."""
    report = diff(path, state)
    assert report.ok, report
    wrong = failures(path, {key: value.flip(0) for key, value in state.items()})
    assert {key for key in state if not any(path.startswith(key) for path in wrong)} == set()


@pytest.mark.parametrize("tool", TOOLS)
def test_every_weight_is_found_after(tool, traced):
    path, state = traced
    TOOLS[tool](path, "b.onnx")
    check_every_weight("b.onnx", state)
    square = "mlp.0.weight"
    assert failures("b.onnx", state | {square: state[square].T}) == {square}


def test_weights_that_have_lost_the_dynamo_exporters_scopes():
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
    path, state = export(model, (torch.ones(2, 3, 32),), "a.onnx", dynamo=True, external_data=False)
    for tool in ("optimized", "4 bits"):
        TOOLS[tool](path, "b.onnx")
        check_every_weight("b.onnx", state)


def test_fused_attention():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 20}
    config = transformers.BertConfig(num_hidden_layers=1, attn_implementation="eager", **sizes)
    inputs = TOKENS, torch.ones_like(TOKENS)
    path, state = export(Bert(config), inputs, "a.onnx", dynamo=False, opset_version=17)
    fused = optimize_model(path, "bert", 4, 32, opt_level=0)
    assert fused.get_fused_operator_statistics()["Attention"] == 1
    fused.save_model_to_file("b.onnx")
    check_every_weight("b.onnx", state)
    query, key = (f"encoder.layer.0.attention.self.{name}.weight" for name in ("query", "key"))
    assert failures("b.onnx", state | {query: state[key], key: state[query]}) == {query, key}
    assert diff("b.onnx", path, include="encoder").ok


def test_a_vector_with_no_parameter_is_unexpected():
    nodes = [make_node("Mul", ["x", "table"], ["y"]), make_node("Mul", ["y", "gain"], ["z"])]
    write_onnx("a.onnx", {"w": normal(2), "table": normal(2), "gain": normal(1)}, nodes)
    report = diff("a.onnx", {"w": normal(2)})
    assert [entry.path for entry in report.entries if not entry.ok] == ["table"]
    assert list(report.not_compared) == ["gain"]
    original = {"w": normal(2), "table": normal(2), "m.gain": -normal(1)}
    assert failures("a.onnx", original, rename_keys={"^gain": "m.gain"}) == {"m.gain"}


@pytest.mark.parametrize(
    ("op", "domain", "actual", "expected", "paths"),
    [
        ("Gemm", "", {"transB": 1}, {}, {"y@transB"}),
        ("Gemm", "", {"alpha": 1.0}, {}, set()),
        ("Conv", "", {}, {"strides": [2]}, {"y@strides"}),
        ("Resize", "", {"mode": "linear"}, {}, {"y@mode"}),
        ("LayerNormalization", "", {"epsilon": 1e-6}, {"epsilon": 1e-5}, {"y@epsilon"}),
        (
            "LabelEncoder",
            "ai.onnx.ml",
            {"keys_int64s": [1]},
            {"keys_int64s": [2]},
            {"y@keys_int64s"},
        ),
        ("LinearRegressor", "ai.onnx.ml", {}, {"intercepts": [1.0]}, {"y@intercepts"}),
    ],
)
def test_attributes_are_compared(op, domain, actual, expected, paths):
    for name, attributes in (("a.onnx", actual), ("e.onnx", expected)):
        node = make_node(op, ["x", "w"], ["y"], domain=domain, **attributes)
        write_onnx(name, {"w": normal(2, 2)}, [node])
    assert failures("a.onnx", "e.onnx") == paths


def run_at(opset, op, attributes, shape, is_shape_stated):
    """Save a model of one node, and return what ONNX Runtime makes of it."""
    inputs = {"x": normal(*shape).astype("f4")}
    if op == "RoiAlign":
        inputs |= {"boxes": np.array([[0, 0, 2, 2]], "f4"), "images": np.array([0])}
    values = [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            array.shape if is_shape_stated else None,
        )
        for name, array in inputs.items()
    ]
    nodes = [make_node(op, list(inputs), ["y"], **attributes), make_node("Mul", "yw", ["z"])]
    result = onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None)
    weight = onnx.numpy_helper.from_array(np.array([2], "f4"), "w")
    graph = onnx.helper.make_graph(nodes, "graph", values, [result], [weight])
    imports = [onnx.helper.make_opsetid("", opset)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=imports, ir_version=8), f"{opset}.onnx")
    return onnxruntime.InferenceSession(f"{opset}.onnx").run(None, inputs)[0]


@pytest.mark.parametrize(
    ("op", "early", "late", "shape", "ok"),
    [
        ("Softmax", {}, {}, (2, 3, 4), False),
        ("Softmax", {}, {}, (2, 3), True),
        ("LogSoftmax", {"axis": 1}, {"axis": 1}, (2, 3, 4), False),
        ("Hardmax", {"axis": -2}, {"axis": -2}, (2, 3, 4), False),
        ("Softmax", {"axis": 1}, {"axis": 1}, (2, 3, 1, 1), True),
        ("Softmax", {"axis": 2}, {}, (2, 3, 4), True),
        ("Softmax", {"axis": -1}, {"axis": 1}, (2, 3, 4), False),
        ("RoiAlign", {}, {}, (1, 2, 4, 4), False),
        (
            "RoiAlign",
            {},
            {"coordinate_transformation_mode": "output_half_pixel"},
            (1, 2, 4, 4),
            True,
        ),
        ("Tanh", {}, {}, (2, 3, 4), True),
    ],
)
def test_an_operator_may_mean_something_else_in_another_opset(op, early, late, shape, ok):
    results = run_at(11, op, early, shape, False), run_at(16, op, late, shape, True)
    assert np.allclose(*results) == diff("11.onnx", "16.onnx").ok == ok
    assert diff("16.onnx", "11.onnx").ok == ok
    run_at(12, op, early, shape, True)
    assert diff("11.onnx", "12.onnx").ok


@pytest.mark.parametrize(("axis", "paths"), [(-1, set()), (1, {"y@axis"})])
def test_a_softmax_of_unknown_rank_agrees_across_opsets_only_on_the_last_axis(axis, paths):
    for opset in (11, 13):
        run_at(opset, "Softmax", {"axis": axis}, (2, 3, 4), False)
    assert failures("11.onnx", "13.onnx") == paths


def test_another_operator_on_the_same_inputs_differs():
    for name, op in (("a.onnx", "Add"), ("e.onnx", "Sub")):
        write_onnx(name, {"w": normal(2, 2)}, [make_node(op, ["x", "w"], ["y"])])
    assert failures("a.onnx", "e.onnx") == {"y@op_type"}


def rewired(actual, expected):
    """What differs between two graphs, in which each node is written ``outputs=Op inputs``."""
    for name, graph in (("a.onnx", actual), ("e.onnx", expected)):
        nodes = []
        for line in graph.split("; "):
            outputs, call = line.split("=")
            op, *inputs = call.split()
            nodes.append(make_node(op, inputs, outputs.split()))
        write_onnx(name, {"u": normal(2, 2), "w": normal(2, 2, seed=1)}, nodes)
    assert failures("a.onnx", "e.onnx") == failures("e.onnx", "a.onnx")
    return failures("a.onnx", "e.onnx")


@pytest.mark.parametrize("rest", ["", "; i=Identity x"])
@pytest.mark.parametrize(
    ("actual", "expected", "paths"),
    [
        ("y=Sub x w", "y=Sub w x", {"y@inputs"}),
        ("h=MatMul x u; y=MatMul h w", "h=MatMul x w; y=MatMul h u", {"h@inputs", "y@inputs"}),
        ("h=Cos x; g=Sin h; y=Add g h", "h=Cos x; g=Sin h; y=Add x g", {"y@inputs"}),
        ("h=Cos x; y=MatMul h w", "h=Cos x; r=Elu h; y=MatMul r w", {"y@inputs"}),
        ("y=MatMul x w", "h=MatMul x w; y=Sigmoid h", {"graph@activations"}),
        ("a=Tanh x; y=MatMul a w", "b=Relu x; y=MatMul b w", {"graph@activations", "y@inputs"}),
        ("a=Sub x w; y=Cos a", "b=Add w x; y=Cos b", {"y@inputs"}),
        ("y=Mul x w", "a=Elu x; b=Abs w; y=Mul a b", {"y@inputs"}),
        ("a=HardSwish x; y=Cos a", "s=HardSigmoid x; b=Mul x s; y=Cos b", set()),
        ("h=Cos x; g=Sin h; y=Neg g", "h=Cos x; g=Sin h; s=Add g h; y=Neg s", {"y@inputs"}),
        ("y=QuickGelu x", "s=Sigmoid x; y=Mul x s", set()),
        ("y=Clip x", "r=Relu x; y=Clip r", set()),
        ("a b=Split x; y=Sub a b", "b a=Split x; y=Sub a b", {"a@output", "b@output", "y@inputs"}),
        ("a=Mul x u; b=Mul x w", "a=Mul x w; b=Mul x u", {"a@inputs", "b@inputs"}),
        ("b=Sin c; c=Cast h; h=Sub x w", "b=Sin c; c=Cast h; h=Sub w x", {"h@inputs"}),
        ("y=Add x w", "y=Add w x", set()),
        ("y=Sub input w", "y=Sub x w", set()),
        ("r=FusedConv x w; y=Cos r", "h=Conv x w; r=Relu h; y=Cos r", set()),
        ("a=Cos x; y=Sub a a", "a=Cos x; b=Cos x; y=Sub a b", set()),
        ("c=Cast x; y=Sub x c", "c=Cast x; d=Cast c; y=Sub d c", set()),
        ("a=Mul x u; b=Mul x w; y=Sub a b", "a=Mul x w; b=Mul x u; y=Sub b a", set()),
    ],
)
def test_wiring_is_compared_unless_an_optimizer_explains_it(actual, expected, paths, rest):
    assert rewired(actual + rest, expected) == paths


@pytest.mark.parametrize(("op", "neutral"), [("Add", 0), ("Div", 1), ("MatMul", None)])
@pytest.mark.parametrize("value", [0, 1])
def test_only_an_idle_node_may_be_dropped(op, neutral, value):
    weights, first = {"w": np.full((2, 2), value, "f4")}, make_node("Cos", ["x"], ["h"])
    whole = [first, make_node(op, ["h", "w"], ["g"]), make_node("Sin", ["g"], ["y"])]
    write_onnx("e.onnx", weights, whole)
    write_onnx("a.onnx", weights, [first, make_node("Sin", ["h"], ["y"])])
    assert diff("a.onnx", "e.onnx").ok == diff("e.onnx", "a.onnx").ok == (value == neutral)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "is_idle"),
    [
        ("Transpose", [], {"perm": [1, 0]}, False),
        ("Transpose", [], {"perm": [0, 1]}, True),
        ("MaxPool", [], {"kernel_shape": [3]}, False),
        ("MaxPool", [], {"kernel_shape": [1], "strides": [2]}, False),
        ("MaxPool", [], {"kernel_shape": [1]}, True),
        ("Resize", ["none", "twos"], {}, False),
        ("Resize", ["none", "ones"], {}, True),
        ("ReduceMean", [], {}, False),
        ("Div", ["twos"], {}, False),
    ],
)
@pytest.mark.parametrize(("source", "reader"), [("Cos", "Sin"), ("Shape", "Sin"), ("Cos", "Clip")])
def test_a_bypassed_node_without_weights(op, operands, attributes, is_idle, source, reader):
    constants = {"none": np.ones(0, "f4"), "ones": np.ones(2, "f4"), "twos": np.full(2, 2, "f4")}
    first, node = (
        make_node(source, ["x"], ["h"]),
        make_node(op, ["h", *operands], ["g"], **attributes),
    )
    write_onnx("e.onnx", constants, [first, node, make_node(reader, ["g"], ["y"])])
    write_onnx("a.onnx", constants, [first, make_node(reader, ["h"], ["y"])])
    assert diff("a.onnx", "e.onnx").ok == diff("e.onnx", "a.onnx").ok == is_idle


def test_transposes_that_undo_each_other_may_be_dropped():
    steps = [("Transpose", "x", "t"), ("Cos", "t", "h"), ("Transpose", "h", "g"), ("Sin", "g", "y")]
    for path, own in ("e.onnx", steps), ("a.onnx", [("Cos", "x", "h"), ("Sin", "h", "y")]):
        write_onnx(path, {"w": np.ones(2, "f4")}, [make_node(op, [a], [b]) for op, a, b in own])
    assert diff("a.onnx", "e.onnx").ok


@pytest.mark.parametrize("op", ["Sub", "Div", "MatMul", "Mul"])
def test_a_renamed_node_keeps_the_order_of_its_inputs(op):
    original = [make_node("Cos", ["x"], ["h"]), make_node(op, ["h", "w"], ["y"])]
    write_onnx("e.onnx", {"w": normal(2, 2)}, original)
    start = [make_node("Cast", ["x"], ["c"]), make_node("Cos", ["c"], ["g"])]
    for inputs in (["g", "w"], ["w", "g"]):
        write_onnx("a.onnx", {"w": normal(2, 2)}, [*start, make_node(op, inputs, ["z"])])
        assert diff("a.onnx", "e.onnx").ok == (inputs[0] == "g" or op == "Mul")


class Block(nn.Module):
    def __init__(self, act=nn.functional.gelu, join=torch.add, last=torch.clone):
        super().__init__()
        self.up, self.down, self.steps = nn.Linear(8, 8), nn.Linear(8, 8), (act, join, last)

    def forward(self, x):
        act, join, last = self.steps
        return last(self.down(join(x, act(self.up(x)))))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("fault", [{"act": torch.relu}, {"join": torch.sub}, {"last": torch.neg}])
def test_exports_of_two_functions_differ_though_their_nodes_are_renamed(fault, dynamo):
    for path, model in ("a.onnx", Block(**fault)), ("e.onnx", Block()):
        export(model, (torch.ones(2, 8),), path, dynamo=dynamo, output_names=["y"])
    assert not diff("a.onnx", "e.onnx").ok and not diff("e.onnx", "a.onnx").ok


@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
@pytest.mark.parametrize("width", [4, 6])
def test_a_graph_that_was_built_by_hand_must_transpose_a_linear_weight(op, width):
    state = {"a.weight": normal(4, 4), "b.weight": normal(width, 4, seed=1)}
    nodes = [make_node(op, ["x", "a.weight"], ["h"]), make_node(op, ["h", "b.weight"], ["y"])]
    stored = {key: weight.T.copy() for key, weight in state.items()}
    write_onnx("right.onnx", stored, nodes)
    write_onnx("wrong.onnx", stored | {"a.weight": state["a.weight"]}, nodes)
    assert diff("right.onnx", state).ok and failures("wrong.onnx", state) == {"a.weight"}
    assert failures("wrong.onnx", "right.onnx") == {"a.weight"}
    assert diff("right.onnx", stored).ok == (width != 4)  # Only then do the shapes tell.


def test_a_weight_that_a_model_multiplies_by_as_it_is():
    class Plain(nn.Linear):
        def forward(self, x):
            return x @ self.weight

    model = nn.Sequential(Plain(4, 4, bias=False))
    assert diff(*export(model, (torch.ones(2, 4),), "a.onnx", dynamo=False)).ok


def test_the_scales_of_activations_need_a_partner_only_in_a_quantized_graph(traced):
    with_operators(traced[0], "b.onnx")
    assert diff("b.onnx", traced[0]).ok
    model = onnx.load("b.onnx")
    scale = next(x for x in model.graph.initializer if x.name.endswith("output_0_scale"))
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(7), scale.name))
    onnx.save(model, "c.onnx")
    assert scale.name in failures("c.onnx", "b.onnx")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(0), scale.name))
    onnx.save(model, "c.onnx")
    assert failures("c.onnx", traced[0]) == failures("c.onnx", traced[1]) == {scale.name}


@pytest.mark.parametrize(
    ("own", "right"), [(nn.Tanh, nn.Tanh), (nn.ReLU, nn.ReLU), (nn.Identity, nn.Tanh)]
)
def test_nodes_are_followed_through_a_static_quantization(own, right):
    for path, kind in ("a.onnx", own), ("e.onnx", right):
        layers = nn.Embedding(20, 8), nn.Flatten(), nn.Linear(48, 8), kind(), nn.Linear(8, 8)
        export(nn.Sequential(*layers, nn.Tanh()), (TOKENS,), path, dynamo=False, output_names=["y"])
    quantization.quantize_static("a.onnx", "b.onnx", OneBatch())
    assert diff("b.onnx", "e.onnx").ok == (own is right)


def test_a_product_that_reads_another_weight_differs(traced):
    model = onnx.load(traced[0])
    shapes = {weight.name: tuple(weight.dims) for weight in model.graph.initializer}
    products = [n for n in model.graph.node if n.op_type == "MatMul" and n.input[1] in shapes]
    pairs = [
        (a, b) for a, b in combinations(products, 2) if shapes[a.input[1]] == shapes[b.input[1]]
    ]
    assert len(pairs) > 2
    for one, other in pairs:
        own, one.input[1] = one.input[1], other.input[1]
        onnx.save(model, "b.onnx")
        assert not diff("b.onnx", traced[0]).ok
        one.input[1] = own


def test_a_learned_scale_is_no_quantizers():
    write_onnx("a.onnx", {"w": normal(2)}, [make_node("Mul", "xw", "y")])
    nodes = [make_node("Mul", "xw", "h"), make_node("Mul", ["h", "logit_scale"], "y")]
    write_onnx("e.onnx", {"w": normal(2), "logit_scale": normal(1)}, nodes)
    assert "logit_scale" in failures("a.onnx", "e.onnx")


def write_branches(path, then, otherwise, order=1):
    """An ``If`` whose branches are each one call, written ``output Op inputs``."""
    branches = {}
    for name, call in (("then_branch", then), ("else_branch", otherwise)):
        output, op, *inputs = call.split()
        nodes, results = [make_node(op, inputs, [output])], [onnx.ValueInfoProto(name=output)]
        branches[name] = onnx.helper.make_graph(nodes, name, [], results)
    node = make_node("If", ["c"], ["y"], **branches)
    node.attribute.sort(key=lambda each: each.name, reverse=order < 0)
    write_onnx(path, {"w": normal(2, 2)}, [node])


@pytest.mark.parametrize("second", ["t", "e"])
def test_the_branches_of_an_if(second):
    write_branches("e.onnx", "t Sub x w", f"{second} Div x w")
    write_branches("same.onnx", "t Sub x w", f"{second} Div x w", order=-1)
    write_branches("swapped.onnx", f"{second} Div x w", "t Sub x w")
    write_branches("then.onnx", "t Sub w x", f"{second} Div x w")
    write_branches("else.onnx", "t Sub x w", f"{second} Div w x")
    assert diff("same.onnx", "e.onnx").ok
    assert not any(diff(f"{name}.onnx", "e.onnx").ok for name in ("swapped", "then", "else"))


def test_the_order_of_a_graphs_outputs_counts():
    rewired("a=Cos x; b=Sin x", "a=Cos x; b=Sin x")
    for path, order in (("a.onnx", "ab"), ("e.onnx", "ba")):
        model = onnx.load(path)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in order)
        onnx.save(model, path)
    assert failures("a.onnx", "e.onnx") == {"graph.output@inputs"}


def test_strings_are_compared_if_both_graphs_have_them():
    for name, labels in (("a.onnx", ["cat", "dog"]), ("e.onnx", ["dog", "cat"])):
        write_onnx(name, {"w": normal(2), "labels": np.array(labels, object)})
    assert failures("a.onnx", "e.onnx") == {"labels"} and diff("a.onnx", {"w": normal(2)}).ok


def test_prepacked_weights_are_not_decoded_as_plain_ones():
    parts = {"fc.weight_Q4": np.full((2, 1, 8), 0x99, np.uint8), "s": np.ones(2, np.float32)}
    for name, more in (("plain.onnx", {}), ("packed.onnx", {"weight_prepacked": 1})):
        node = make_node("MatMulNBits", ["x", *parts], ["y"], K=16, N=2, block_size=16, **more)
        write_onnx(name, parts, [node])
    original = {"fc.weight": np.ones((16, 2), np.float32)}
    assert diff("plain.onnx", original).ok and diff("packed.onnx", "packed.onnx").ok
    assert not diff("packed.onnx", original).ok
    assert "y@weight_prepacked" in failures("packed.onnx", "plain.onnx")


def test_an_embedding_in_packed_bytes_decodes_as_onnx_runtime_does():
    generator = np.random.default_rng(0)
    codes, zeros = (generator.integers(0, 256, (5, n), np.uint8) for n in (24, 2))
    parts = {"codes": codes, "rows": np.arange(5), "scales": normal(5, 3), "zeros": zeros}
    node = make_node(
        "GatherBlockQuantized", list(parts), ["y"], domain="com.microsoft", block_size=16
    )
    write_onnx("a.onnx", parts, [node])
    model = onnx.load("a.onnx")
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    model.ir_version, model.opset_import[0].version = 10, 21
    model.opset_import.add(domain="com.microsoft", version=1)
    (decoded,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    assert diff("a.onnx", {"codes": decoded}, rtol=1e-6).ok


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1))
        self.wide, self.bn1 = nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64)
        self.deep, self.bn2 = nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64)
        for norm in (self.stem[1], self.bn1, self.bn2):
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.1, 2)

    def forward(self, x):
        x = self.stem(x)
        return x + self.bn2(self.deep(self.bn1(self.wide(x)).relu()))


@pytest.mark.parametrize(
    ("options", "tool"),
    [
        ({"dynamo": False}, None),
        ({"dynamo": False}, quantization.quantize_dynamic),
        ({"dynamo": False, "do_constant_folding": False}, optimized),
        ({"dynamo": True, "external_data": False}, None),
    ],
)
def test_batch_norms_that_were_folded(options, tool):
    torch.manual_seed(0)
    path, state = export(Residual(), (torch.ones(1, 3, 2, 2),), "a.onnx", **options)
    if tool:
        tool(path, path := "b.onnx")
    assert diff(path, state).ok and diff(state, path).ok
    for part in ("weight", "bias", "running_mean", "running_var"):
        first, second = f"bn1.{part}", f"bn2.{part}"
        swapped = state | {first: state[second], second: state[first]}
        assert {"wide.bias", "deep.bias"} <= failures(path, swapped)
    assert failures(path, state | {"stem.1.bias": state["stem.1.bias"] + 1e-5}) == {"stem.0.bias"}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = {"self_attn": "q k v o", "mlp": "gate up down"}
        self.layers = nn.ModuleList(
            nn.ModuleDict({block: self.block(names) for block, names in blocks.items()})
            for _ in range(2)
        )
        self.lm_head = nn.Linear(16, 20, bias=False)

    @staticmethod
    def block(names):
        return nn.ModuleDict({f"{n}_proj": nn.Linear(16, 16, bias=False) for n in names.split()})

    def forward(self, x):
        for layer in self.layers:
            attention, mlp = layer.self_attn, layer.mlp
            query, key, value = attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)
            x = x + attention.o_proj((query @ key.mT).softmax(-1) @ value)
            x = x + mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x))
        return self.lm_head(x)


def test_weights_that_have_lost_every_name():
    inputs = (torch.ones(2, 3, 16),)
    path, state = export(Decoder(), inputs, "a.onnx", dynamo=True, external_data=False)
    optimized(path, "b.onnx")
    assert "in the order of a decoder's calls" in str(diff("b.onnx", state))
    check_every_weight("b.onnx", dict(sorted(state.items())))
    assert diff("b.onnx", path, include="*.weight").ok
    query, key = (f"layers.1.self_attn.{name}_proj.weight" for name in "qk")
    assert failures("b.onnx", state | {query: state[key], key: state[query]}) == {query, key}
    assert not diff("b.onnx", {name: state[name] for name in state if name != key}).ok


def test_a_stale_note_on_a_shape_excuses_no_axis_of_a_softmax():
    note = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    for axis in (0, 1):
        nodes = [make_node("Mul", "xw", "y"), make_node("Softmax", "y", "z", axis=axis)]
        weight = onnx.numpy_helper.from_array(np.array([2], "f4"), "w")
        ends = [note("x", shape=["b", "t", 4])], [note("z", shape=None)]
        graph = onnx.helper.make_graph(nodes, "graph", *ends, [weight])
        graph.value_info.append(note("y", shape=[1, 1, 4]))
        onnx.save(onnx.helper.make_model(graph), f"{axis}.onnx")
    assert failures("0.onnx", "1.onnx") == {"z@axis"}
