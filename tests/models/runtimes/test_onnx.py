from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from models import nets
from onnx import helper
from onnxruntime.quantization import quantize_dynamic, quantize_static
from torch import nn

import tensormatch as tm


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, inputs = nets.encoder()
    path = tmp_path_factory.mktemp("onnx") / "encoder.onnx"
    axes = {name: {0: "batch", 1: "seq"} for name in inputs}
    nets.export(model, inputs, path, output_names=["hidden", "pooled"], dynamic_axes=axes)
    return path, model, inputs


def test_every_module_is_found_in_the_graph(exported):
    path, model, inputs = exported
    report = tm.compare_models(path, model, inputs, mask=inputs["mask"])
    paths = {path for path, _ in model.named_modules() if not path.endswith("blocks")}
    assert report.ok and {layer.path for layer in report.layers} == paths


def test_a_fault_in_any_layer_is_named(exported):
    path, model, inputs = exported
    recording = tm.record(path, inputs, layer_inputs=True)
    for layer in nets.weighted(model)[::3]:
        faulty = nets.scaled(model, layer)
        assert tm.compare_models(faulty, recording, inputs).first_divergence == layer
        assert tm.compare_models(recording, faulty, inputs).first_divergence == layer


def test_a_fault_between_two_children_is_the_parents(exported):
    path, _, inputs = exported
    model = nets.encoder()[0]
    model.blocks[2].attn.scale *= 1.02
    assert tm.compare_models(path, model, inputs).first_divergence == "blocks.2.attn"


def test_folded_batch_norms_and_repeated_calls(tmp_path):
    model, x = nets.resnet()
    path = nets.export(model, x, tmp_path / "resnet.onnx")
    assert {"1.0.relu", "1.0.relu#2"} < set(tm.record(path, x))
    for report in tm.compare_models(path, model, x), tm.compare_models(model, path, x):
        assert report.ok and len(report.layers) >= 12
    assert (
        tm.compare_models(path, nets.scaled(model, "1.1.conv2"), x).first_divergence == "1.1.conv2"
    )


def test_the_names_of_nodes_do_not_matter(tmp_path):
    model, x = nets.resnet()
    proto = onnx.load(nets.export(model, x, tmp_path / "resnet.onnx"))
    for node in proto.graph.node:
        node.name = node.name.replace("/conv", "/bn")
    onnx.save(proto, tmp_path / "resnet.onnx")
    report = tm.compare_models(tmp_path / "resnet.onnx", nets.scaled(model, "1.1.conv2"), x)
    assert report.faulty == ["1.1.conv2"]


def test_a_block_that_runs_several_times(tmp_path):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model, x = nets.Function(lambda x: block(block(block(x)))), torch.randn(4, 8)
    model.block = block
    report = tm.compare_models(nets.export(model, x, tmp_path / "loop.onnx"), model, x)
    assert report.ok and {"block.0", "block.0#3", "block#3"} < {x.key for x in report.layers}


def test_an_export_that_lacks_the_first_output_fails(exported, tmp_path):
    path, model, inputs = exported
    proto, part = onnx.load(path), tmp_path / "part.onnx"
    del proto.graph.output[0]
    onnx.save(proto, part)
    report = tm.compare_models(part, model, inputs)
    assert not report.ok and "only one model has the output hidden" in str(report)
    assert tm.compare_models(part, model, inputs, exclude="hidden").ok


def test_a_session_is_checked_as_it_runs(exported):
    path, model, inputs = exported
    for source in path, path.read_bytes():
        session = onnxruntime.InferenceSession(source)
        assert tm.compare_models(session, model, inputs).ok
    assert tm.compare_models(session, nets.scaled(model, "blocks.1.ln_2"), inputs).faulty == [
        "blocks.1.ln_2"
    ]
    run = session.run
    session.run = lambda *arguments: [output * 1.01 for output in run(*arguments)]
    assert "not as you run it" in tm.compare_models(session, model, inputs).reason


def test_a_quantized_graph_may_have_its_own_noise_and_no_more(exported, tmp_path):
    path, model, inputs = exported
    quantize_dynamic(path, tmp_path / "int8.onnx")
    report = tm.compare_models(tmp_path / "int8.onnx", model, inputs)
    assert report.ok and report.noise > 1e-3 and "8-bit" in str(report)
    faulty = nets.scaled(model, "blocks.1.mlp.2", 1.2)
    assert tm.compare_models(tmp_path / "int8.onnx", faulty, inputs).faulty == ["blocks.1.mlp.2"]


def test_an_export_may_lack_the_side_outputs_of_transformers(exported):
    path, _, inputs = exported
    model = nets.encoder()[0]
    model.register_forward_hook(lambda _, __, out: out | {"hidden_states": (-out["hidden"],)})
    report = tm.compare_models(path, model, inputs)
    assert report.ok and "only in expected: the output hidden_states.0" in str(report)


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
def test_an_export_may_lack_a_cache(exported, name):
    path, _, inputs = exported
    model = nets.encoder()[0]
    model.register_forward_hook(lambda _, __, out: out | {name: nets.Slots(-out["hidden"])})
    report = tm.compare_models(path, model, inputs)
    assert report.ok and f"only in expected: the output {name}._state" in str(report)


def test_external_weights_and_streaming(exported, tmp_path):
    path, _, inputs = exported
    onnx.save(onnx.load(path), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    streamed = tm.record(tmp_path / "m.onnx", tuple(inputs.values()), tmp_path / "run.safetensors")
    tm.assert_equal(streamed, tm.record(path, inputs))


def test_scopes_in_metadata(tmp_path):
    """As the exporter that is built on torch.export writes them."""
    nodes = [helper.make_node("Tanh", ["x"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    for node, scopes in zip(nodes, (["", "0", "0.0", "tanh"], ["", "1", "relu"]), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [20]) for name in "xy")
    graph, opsets = helper.make_graph(nodes, "g", [x], [y]), [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "m.onnx")
    assert list(tm.record(tmp_path / "m.onnx", np.ones(20))) == ["0.0", "0", "1", ":y"]


def test_bad_input(exported, tmp_path):
    path, model, inputs = exported
    (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:1000])
    for file, given, message in [
        (path, {"ids": inputs["ids"]}, r"needs the inputs \['mask'\]"),
        (path, inputs["ids"], "takes the inputs"),
        (path, {**inputs, "mask": inputs["mask"] / 2}, "do not fit its int64"),
        (path, {**inputs, "ids": inputs["ids"][0]}, "ONNX Runtime cannot run it"),
        (tmp_path / "cut.onnx", inputs, "damaged"),
    ]:
        with pytest.raises(tm.Error, match=message):
            tm.record(file, given)
    with pytest.raises(tm.Error, match="recheck needs two PyTorch modules"):
        tm.compare_models(path, model, inputs, recheck="float32")


def pooled_resnet():
    torch.manual_seed(0)
    blocks = [nets.Residual() for _ in range(3)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), *blocks, nn.AvgPool2d(3))
    return model.eval(), torch.randn(2, 3, 16, 16)


def fused(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    return options.optimized_model_filepath


def without_pooling_or_skip(fault):
    model, _ = pooled_resnet()
    if fault == "1":
        model[1] = nn.AvgPool2d(2)
    else:
        own = model[3]
        model[3] = nn.Sequential(own.conv1, own.bn1, nn.ReLU(), own.conv2, own.bn2, nn.ReLU())
    return model.eval()


@pytest.mark.parametrize("fault", ["1", "3"])
def test_a_gross_fault_among_fused_activations_blames_no_other_layer(tmp_path, fault):
    model, x = pooled_resnet()
    path = fused(nets.export(without_pooling_or_skip(fault), x, tmp_path / "port.onnx"))
    (blamed,) = tm.compare_models(path, model, x).faulty
    assert blamed.partition(".")[0] == fault  # One node holds a convolution and all that follows.


def test_static_quantization(tmp_path):
    model, x = pooled_resnet()

    def quantized(port):
        path = nets.export(port, x, tmp_path / "port.onnx")
        batches = iter([{onnx.load(path).graph.input[0].name: x.numpy()}])
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        quantize_static(path, tmp_path / "int8.onnx", reader, op_types_to_quantize=["Conv"])
        return tmp_path / "int8.onnx"

    assert tm.compare_models(quantized(model), model, x).ok
    assert tm.compare_models(quantized(without_pooling_or_skip("1")), model, x).faulty == ["1"]
