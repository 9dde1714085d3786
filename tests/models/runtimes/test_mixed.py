"""Ports that compute in float32 but for one part, whose noise may excuse no other."""

import jax
import jax.numpy as jnp
import onnx
import pytest
import torch
from models import nets
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import tensormatch as tm

X = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(1))


def mlp(approximate="none"):
    torch.manual_seed(0)
    layers = nn.Linear(32, 32), nn.GELU(approximate), nn.Linear(32, 32), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(32, 32)).eval()


def in_torch(model, place, folder):
    return lambda x: model[place:](model[:place](x).bfloat16().float())


def in_jax(model, place, folder, weights=jnp.float32):
    def port(x):
        for at, layer in enumerate(model):
            x = x.astype(jnp.bfloat16).astype(jnp.float32) if at == place else x
            if isinstance(layer, nn.Linear):
                weight, bias = (each.detach().numpy() for each in layer.parameters())
                x = x @ jnp.asarray(weight.T, weights) + bias
            else:
                x = jax.nn.gelu(x, layer.approximate == "tanh") if at == 1 else jnp.tanh(x)
        return x

    return port


def in_onnx(model, place, folder):
    model.insert(place, nets.Function(lambda x: x.half().float()))
    return exported(model, folder)


def exported(model, folder):
    nets.export(model, {"input": X}, path := folder / "port.onnx")
    return path


@pytest.mark.parametrize("port", [in_torch, in_jax, in_onnx])
@pytest.mark.parametrize("place", [1, 4])
def test_one_cast_gives_other_layers_no_room(port, place, tmp_path):
    assert tm.compare_models(port(mlp(), place, tmp_path), mlp(), X).ok
    wrong = mlp()
    wrong[2 if place == 4 else 4].weight.data *= 1.001
    assert tm.compare_models(port(wrong, place, tmp_path), mlp(), X).faulty in (["2"], ["4"])


@pytest.mark.parametrize("port", [in_torch, in_jax, in_onnx])
def test_a_late_cast_gives_no_room_against_a_recording(port, tmp_path):
    recording = tm.record(mlp(), X)
    assert tm.compare_models(port(mlp(), 4, tmp_path), recording, X).ok
    assert tm.compare_models(port(mlp("tanh"), 4, tmp_path), recording, X).faulty == ["1"]


def test_weights_in_half_precision_keep_their_room():
    assert tm.compare_models(in_jax(mlp(), 4, None, jnp.bfloat16), mlp(), X).ok


def quantize(path):
    quantize_dynamic(path, path)


def halve(path):
    """This converter leaves the nodes out of order."""
    model = convert_float_to_float16(onnx.load(path), keep_io_types=True, op_block_list=["Tanh"])
    onnx.save(model, path)


@pytest.mark.parametrize("convert", [quantize, halve])
def test_the_float32_part_of_a_converted_file_gets_no_room(convert, tmp_path):
    convert(path := exported(mlp(), tmp_path))
    report = tm.compare_models(path, mlp(), X)
    assert report.ok and {layer.path for layer in report.layers} >= set("01234")
    if convert is quantize:
        convert(path := exported(mlp("tanh"), tmp_path))
        assert tm.compare_models(path, mlp(), X).faulty == ["1"]


def dumped(model, places=range(5)):
    return {f"v{place}": model[: place + 1](X).detach() for place in places}


@pytest.mark.parametrize("place", ["v3", "v4"])
def test_one_half_value_in_a_mapping_gives_the_others_no_room(place):
    for expected in mlp(), tm.record(mlp(), X), dumped(mlp()):
        for approximate in "none", "tanh":
            dump = dumped(mlp(approximate))
            dump[place] = dump[place].bfloat16()
            assert tm.compare_models(dump, expected, X).ok == (approximate == "none")


def test_float32_values_after_a_half_one_get_no_room_in_a_replay():
    wrong = mlp()
    wrong[4].weight.data *= 1.001
    for model, faulty in (mlp(), []), (wrong, ["4"]):
        dump = dumped(model)
        assert tm.compare_models(dump | {"v0": dump["v0"].half()}, mlp(), X).faulty == faulty


class Summing(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_float32_sum_may_hide_products_in_half_precision():
    model = nn.Sequential(Summing(*mlp()), Summing(*mlp("tanh")), nn.Linear(32, 32))
    with torch.autocast("cpu", torch.bfloat16):
        dump = dumped(model, range(3))
    assert dump["v1"].dtype is torch.float32
    for expected in model, tm.record(model, X):
        assert tm.compare_models(dump, expected, X).ok


def test_one_value_shows_autocast_in_a_mapping_that_was_saved_as_float32():
    model = nn.Sequential(Summing(*mlp()), Summing(*mlp("tanh")), nn.Linear(32, 32))
    with torch.autocast("cpu", torch.float16):
        dump = {key: value.float() for key, value in dumped(model, range(3)).items()}
    for expected in model, tm.record(model, X):
        assert tm.compare_models(dump, expected, X).ok
        assert not tm.compare_models(dump | {"v2": dump["v2"].half() * 1.02}, expected, X).ok


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_a_mapping_may_have_the_scores_of_experts_without_the_choice(kind, autocast):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 200, "head_dim": 16, "num_local_experts": 8, "use_cache": False}
    tokens = torch.randint(3, 200, (2, 24), generator=torch.Generator().manual_seed(21))

    def model(count=2):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, num_experts_per_tok=count, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    for count in 2, 1:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            recording = tm.record(model(count) if autocast else model(count).bfloat16(), tokens)
        keys = [key for key in recording if not key.endswith((":1", ":2"))]
        dump = {f"v{place}": recording[key] for place, key in enumerate(keys)}
        assert tm.compare_models(dump, model(), tokens).ok == (count == 2)
