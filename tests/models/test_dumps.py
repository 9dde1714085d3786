"""Mappings of tensors that were saved from a port."""

import copy
import re

import pytest
import torch
import transformers
from torch import nn

import tensormatch as tm


class Classifier(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.body, self.head, self.last = nn.Linear(8, 8), nn.Linear(8, 20), last

    def forward(self, x):
        return self.last(self.head(self.body(x)))


@pytest.mark.parametrize("last", [nn.Softmax(-1), lambda logits: logits.softmax(-1)])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_dump_that_ends_before_a_softmax_is_told_which_name_to_use(last, recorded):
    torch.manual_seed(0)
    model, x = Classifier(last).requires_grad_(False), torch.randn(4, 8)
    expected = tm.record(model, x) if recorded else model
    logits = model.head(hidden := model.body(x))
    report = tm.compare_models({"h": hidden, "logits": logits}, expected, x)
    assert "'logits' is the output of head" in report.reason
    assert report.reason.endswith("to end there on purpose, name it 'head'")
    assert tm.compare_models({"h": hidden, "head": logits}, expected, x).ok
    report = tm.compare_models({"h": hidden, "logits": torch.randn(4, 20)}, expected, x)
    assert not report.ok and "name it" not in str(report)


EVERYTHING, BLOCKS, NORMS = ".", r"layers\.\d$|logits", "norm$|logits"


def language_model(family, seed, **settings):
    """A float32 model, its copy in bfloat16, and tokens."""
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
        **settings,
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    port = copy.deepcopy(model)
    for parameter in port.parameters():
        parameter.data = parameter.data.bfloat16()
    return port, model, torch.randint(256, (2, 24))


def mixtral(seed):
    return language_model("Mixtral", seed, num_local_experts=4)


def dumped(port, tokens, pattern=EVERYTHING):
    values = (value for key, value in tm.record(port, tokens).items() if re.search(pattern, key))
    return {f"t{place}": value for place, value in enumerate(values)}


def choices(model, tokens, layer):
    return tm.record(model, tokens)[f"model.layers.{layer}.mlp.gate:2"].data


def flips(port, model, tokens, layer):
    """Whether some token has other experts, and whether some has them in another order."""
    own, right = (choices(each, tokens, layer) for each in (port, model))
    return not torch.equal(own.sort().values, right.sort().values), not torch.equal(own, right)


def mixtral_with(layer, wanted):
    """The first whose choices in one layer are as wanted, and in earlier ones are right."""
    found = (mixtral(seed) for seed in range(40))
    kinds = [(False, False)] * layer + [wanted]
    return next(m for m in found if all(flips(*m, at) == kind for at, kind in enumerate(kinds)))


@pytest.mark.parametrize("layer", [0, 1])
def test_a_flipped_expert_is_an_error_and_no_modules_fault(layer):
    port, model, tokens = mixtral_with(layer, (True, True))
    recording = tm.record(model, tokens)
    message = f"past model.layers.{layer}.mlp.gate:2: .* nearly tie"
    for pattern in EVERYTHING, BLOCKS, NORMS:
        dump = dumped(port, tokens, pattern)
        with pytest.raises(tm.Error, match=message):
            tm.compare_models(dump, recording, tokens)
    assert tm.compare_models(dump, model, tokens).ok


@pytest.mark.parametrize("reordered", [False, True])
def test_near_ties_excuse_no_fault_in_other_tokens(reordered):
    port, model, tokens = mixtral_with(0, (False, reordered))
    recording, experts = tm.record(model, tokens), port.model.layers[1].mlp.experts
    experts.down_proj.data = experts.down_proj.data[[1, 0, 2, 3]]
    for pattern in EVERYTHING, BLOCKS:
        [faulty] = tm.compare_models(dumped(port, tokens, pattern), recording, tokens).faulty
        assert faulty.startswith("model.layers.1")


def test_a_later_value_with_as_large_an_error_does_not_clear_a_wrong_one():
    port, model, tokens = mixtral_with(0, (False, False))
    port.model.layers[1].self_attn.scaling *= 1.3
    report = tm.compare_models(dumped(port, tokens), tm.record(model, tokens), tokens)
    assert report.faulty == ["model.layers.1.self_attn.o_proj"]


@pytest.mark.parametrize(("module", "pattern"), [("", BLOCKS), (".input_layernorm", NORMS)])
def test_half_precision_explains_no_factor_of_one_percent(module, pattern):
    port, model, tokens = language_model("Llama", 0)
    recording, path = tm.record(model, tokens), f"model.layers.1{module}"
    assert tm.compare_models(dumped(port, tokens, pattern), recording, tokens).ok
    port.get_submodule(path).register_forward_hook(lambda module, args, output: output * 1.01)
    report = tm.compare_models(dumped(port, tokens, pattern), recording, tokens)
    assert report.faulty == [path] and "1.01 times" in report.reason


def test_a_cache_does_not_clear_a_wrong_layer():
    port, model, tokens = language_model("Llama", 0)
    port.model.layers[2].mlp.down_proj.weight.data *= 1.5
    report = tm.compare_models(dumped(port, tokens), tm.record(model, tokens), tokens)
    assert report.faulty == ["model.layers.2.mlp.down_proj"]
    assert "nothing like" not in report.reason


def test_a_part_of_a_layer_does_not_stand_for_a_later_one_that_it_resembles():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 5, 1))
    x = torch.randn(2, 3, 4, 4) + 2
    dump = {"features": model[0](x).detach(), "y": model(x).detach()}
    assert tm.compare_models(dump, tm.record(model, x), x).ok
    assert tm.compare_models({"features": dump["features"]}, tm.record(model, x), x).ok


@pytest.mark.parametrize("recorded", [False, True])
def test_a_wrong_part_of_a_narrow_fused_value_is_found(recorded):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 50))
    x = torch.randn(4, 10, 8)
    expected = tm.record(model, x) if recorded else model
    first, second, third = (model[: depth + 1](x).detach() for depth in range(3))
    for factor, faulty in (1, []), (1.5, ["2"]):
        dump = {"fused": torch.cat([first, second, third * factor], -1)}
        assert tm.compare_models(dump, expected, x).faulty == faulty


def saved(port, tokens, pattern):
    """By the keys of a recording, without the cache."""
    recording = tm.record(port, tokens)
    return {k: v for k, v in recording.items() if re.search(pattern, k) and "cache" not in k}


def renamed(dump):
    return {f"t{place}": value for place, value in enumerate(dump.values())}


@pytest.fixture(params=["module", "recording"])
def llama(request):
    """A port in bfloat16, what it is compared with, and tokens."""
    port, model, tokens = language_model("Llama", 0)
    return port, model if request.param == "module" else tm.record(model, tokens), tokens


ONE_IN_FULL, EVERY_SECOND, MLPS = r"layers\.(1\.|\d$)", r"layers\.[02]", r"layers\.\d(\.mlp)?$"


@pytest.mark.parametrize("pattern", [ONE_IN_FULL, EVERY_SECOND])
def test_a_value_that_two_modules_return_may_be_saved_twice(llama, pattern):
    port, expected, tokens = llama
    dump = renamed(saved(port, tokens, pattern))
    assert tm.compare_models(dump, expected, tokens).ok
    for wrong in torch.zeros(2, 24, 128), torch.randn(2, 24, 128):
        assert not tm.compare_models(dump | {"t6": wrong.bfloat16()}, expected, tokens).ok


def test_each_layers_output_may_be_saved_again_as_an_input_in_any_order(llama):
    port, expected, tokens = llama
    outputs = renamed(saved(port, tokens, r"layers\.\d$"))
    inputs = {"in1": outputs["t0"], "in2": outputs["t1"]}
    assert tm.compare_models(inputs | outputs, expected, tokens).ok


@pytest.mark.parametrize("repeated", ["model.layers.1", "model.layers.2.mlp"])
def test_a_copy_does_not_stand_for_a_step_that_was_left_out(llama, repeated):
    port, expected, tokens = llama
    dump = saved(port, tokens, MLPS)
    dump["model.layers.2"] = dump[repeated]
    report = tm.compare_models(renamed(dump), expected, tokens)
    assert re.search(r"t5 only repeats t[34], .* save that value once", report.reason)


def test_a_value_that_no_module_returns_is_named_with_the_remedy(llama):
    port, expected, tokens = llama
    dump = renamed(saved(port, tokens, MLPS)) | {"noise": torch.randn(2, 24, 128).bfloat16()}
    report = tm.compare_models(dump, expected, tokens)
    assert re.search("nothing in expected matches noise; .* leave it out", report.reason)


def test_the_result_may_be_saved_under_its_modules_name_too(llama):
    port, expected, tokens = llama
    logits = saved(port, tokens, "lm_head")["lm_head"]
    assert tm.compare_models({"lm_head": logits, "logits": logits}, expected, tokens).ok
    assert not tm.compare_models({"lm_head": logits, "logits": logits * 2}, expected, tokens).ok


def test_a_dump_may_end_before_a_step_that_changes_little():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 3)).eval()
    x = torch.randn(2, 3, 8, 8)
    convolved = model[0](x).detach()
    assert tm.compare_models({"conv": convolved}, model, x).ok
    for wrong in convolved, convolved * 1.0001:
        assert not tm.compare_models({"conv": convolved, "norm": wrong}, model, x).ok
    assert tm.compare_models({"1": convolved}, model, x).faulty == ["1"]


def test_a_right_copy_does_not_stand_for_a_wrong_value_under_its_key(llama):
    port, expected, tokens = llama
    dump = saved(port, tokens, r"o_proj|self_attn:0|logits")
    assert tm.compare_models(dump, expected, tokens).ok
    dump["model.layers.1.self_attn:0"] = torch.randn(2, 24, 128).bfloat16()
    assert tm.compare_models(dump, expected, tokens).faulty == ["model.layers.1.self_attn"]


@pytest.mark.parametrize(
    "key",
    [
        ":cache.layers.2.keys",
        "cache.layers.0.values",
        "model.layers.1.self_attn:0",
        "model.layers.1.mlp:<input>",
    ],
)
def test_a_value_under_a_key_with_a_part_is_judged(llama, key):
    port, expected, tokens = llama
    recording = tm.record(port, tokens, layer_inputs=True)
    right = recording[key if ":" in key else f":{key}"]
    dump = saved(port, tokens, BLOCKS)
    assert tm.compare_models(dump | {key: right}, expected, tokens).ok
    report = tm.compare_models(dump | {key: torch.randn(right.shape).bfloat16()}, expected, tokens)
    assert not report.ok and report.entries[0].path.endswith(key)


def test_a_static_cache_may_be_longer_than_the_references(llama):
    port, expected, tokens = llama
    key = ":cache.layers.1.keys"
    keys = port(tokens).past_key_values.layers[1].keys.detach()
    dump = saved(port, tokens, BLOCKS)
    assert tm.compare_models(dump | {key: nn.functional.pad(keys, (0, 0, 0, 8))}, expected, tokens)
    assert not tm.compare_models(dump | {key: keys[:, :, 1:]}, expected, tokens)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_value_under_the_key_of_a_second_call_is_judged(recorded):
    torch.manual_seed(0)
    act, x = nn.Tanh(), torch.randn(4, 10, 8)
    model = nn.Sequential(nn.Linear(8, 8), act, nn.Linear(8, 8), act, nn.Linear(8, 30))
    recording = tm.record(model, x)
    expected, dump = recording if recorded else model, dict(recording)
    assert tm.compare_models(dump, expected, x).ok
    assert tm.compare_models(dump | {"1#2": torch.randn(4, 10, 8)}, expected, x).faulty == ["1"]


def test_a_copy_in_another_layer_does_not_explain_one_under_a_wrong_key(llama):
    port, expected, tokens = llama
    first, second, _ = saved(port, tokens, r"layers\.\d$").values()
    dump = {"a": first, "b": first, "c": second}
    assert tm.compare_models(dump | {"d": second}, expected, tokens).ok
    assert not tm.compare_models(dump | {"model.layers.2.self_attn:0": second}, expected, tokens).ok


@pytest.mark.parametrize("path", ["model.layers.1", "model.layers.1.mlp.up_proj"])
@pytest.mark.parametrize("spoiled", [slice(None), slice(5, 6)])
def test_right_values_after_it_do_not_excuse_a_wrong_one_under_its_name(path, spoiled):
    port, model, tokens = language_model("Llama", 0)
    dump = saved(port, tokens, rf"{path}$|down_proj|{BLOCKS}")
    wrong = torch.tensor(dump[path].array.astype("float32")).bfloat16()
    wrong[:, spoiled] = torch.randn_like(wrong[:, spoiled]) * wrong.std()
    assert tm.compare_models(dump | {path: wrong}, model, tokens).faulty == [path]


@pytest.mark.parametrize("path", ["model.layers.1.mlp", "model.layers.1.mlp.down_proj"])
def test_a_scale_is_not_folded_if_the_same_tensor_is_right_under_another_name(path):
    port, model, tokens = language_model("Llama", 0)
    dump = saved(port, tokens, rf"mlp$|down_proj|{BLOCKS}")
    assert tm.compare_models(dump | {path: dump[path] * 1.3}, model, tokens).faulty == [path]


def test_a_named_value_may_have_folded_factors_and_reordered_channels():
    port, model, tokens = language_model("Llama", 0)
    mlp, factors, order = port.model.layers[1].mlp, torch.randn(256).exp(), torch.randperm(256)
    mlp.gate_proj.weight.data = mlp.gate_proj.weight.data[order]
    mlp.up_proj.weight.data = (mlp.up_proj.weight.data[order] * factors[:, None]).bfloat16()
    mlp.down_proj.weight.data = (mlp.down_proj.weight.data[:, order] / factors).bfloat16()
    report = tm.compare_models(saved(port, tokens, rf"up_proj|{BLOCKS}"), model, tokens)
    assert report.ok and "as they do for folded weights" in str(report)


def test_named_convolutions_may_have_their_batch_norms_folded_in():
    torch.manual_seed(0)
    stages = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(6))
    model, x = nn.Sequential(*(each for stage in stages for each in stage)), torch.randn(2, 8, 6, 6)
    for norm in model[1::3]:
        norm.weight.data, norm.bias.data = torch.rand(8) + 2, torch.randn(8)
    model.eval().requires_grad_(False)
    dump = {str(at): model[: at + 2](x) for at in range(0, 18, 3)}
    assert tm.compare_models(dump | {"output": model(x)}, model, x).ok
