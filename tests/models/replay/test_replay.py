"""Ports that share no names with their reference, and have several faults at once."""

import copy
import json
import tracemalloc

import numpy as np
import pytest
import torch
from models import decoder, nets
from torch import nn

import tensormatch as tm


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rewrite_passes_and_each_of_its_faults_is_named(dtype, folded):
    port, model, tokens = decoder.models(folded=folded)
    report = tm.compare_models(port.to(dtype), model, tokens)
    assert report.ok and report.faulty == []
    assert "fused or padded, channels reordered" in str(report) and "flattened" in str(report)
    port.layers[0].scale = 1.0
    port.layers[1].down.weight.data[3, 5] += 0.5
    port.layers[2].after.eps = 1e-4
    report = tm.compare_models(port, model, tokens)
    assert report.faulty == ["blocks.0.attn", "blocks.1.mlp.2", "blocks.2.norm2"]
    assert report.first_divergence == "blocks.0.attn" and len(report.reasons) == 3
    assert str(report).startswith("3 faulty modules: blocks.0.attn, blocks.1.mlp.2, blocks.2.norm2")
    assert json.loads(json.dumps(report.to_dict()))["faulty"] == report.faulty


def test_each_layer_has_only_its_own_error():
    port, model, tokens = decoder.models()
    port.layers[0].down.weight.data *= 2
    report = tm.compare_models(port, model, tokens)
    assert [layer.path for layer in report.layers if layer.rel_l2 > 1e-6] == ["blocks.0.mlp.2"]
    assert report.entries[0].path == "blocks.0.mlp.2"


def test_a_fault_in_every_layer_is_named_in_each():
    port, model, tokens = decoder.models()
    for layer in port.layers:
        layer.activation = decoder.tanh_gelu
    faulty = tm.compare_models(port, model, tokens).faulty
    assert faulty == [f"blocks.{layer}.mlp.1" for layer in range(3)]


def test_untrained_norms_pair_in_running_order():
    _, model, tokens = decoder.models()
    for block in model.blocks:
        nn.init.ones_(block.norm1.weight)
        nn.init.ones_(block.norm2.weight)
    port = decoder.Rewrite(model)
    port.layers[1].after.register_forward_hook(lambda _, __, x: x.flip(0))
    assert tm.compare_models(port, model, tokens).faulty == ["blocks.1.norm2"]


def test_a_module_that_gets_the_wrong_input_is_innocent():
    model, inputs = nets.encoder()
    port = copy.deepcopy(model)
    block = port.blocks[1]

    def forward(x, mask):
        x = x + block.attn(block.ln_1(x), mask)[0]
        block.ln_2(x)
        return x + block.mlp(x)

    block.forward = forward
    assert tm.compare_models(port, model, inputs).faulty == ["blocks.1"]


def test_channels_in_another_order_are_a_fault_only_if_the_next_layer_does_not_expect_it():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)), torch.randn(32, 16)
    port, order = copy.deepcopy(model), torch.randperm(32)
    port[0].weight.data, port[0].bias.data = port[0].weight[order], port[0].bias[order]
    assert tm.compare_models(port, model, x).faulty == ["0"]
    port[2].weight.data = port[2].weight[:, order]
    assert tm.compare_models(port, model, x).ok


def test_a_batch_norm_may_be_folded_under_the_same_names():
    model, x = nets.resnet()
    port = copy.deepcopy(model)
    for block in port[1]:
        block.conv1, block.bn1 = nn.utils.fuse_conv_bn_eval(block.conv1, block.bn1), nn.Identity()
    report = tm.compare_models(port, model, x)
    assert report.ok and "as they do for folded weights" in str(report)
    assert tm.compare_models(nets.scaled(port, "1.1.conv2"), model, x).faulty == ["1.1.conv2"]
    assert tm.compare_models(nets.scaled(port, "1.1.conv1"), model, x).faulty == ["1.1.conv1"]


def test_a_tuple_may_be_in_another_order():
    def model(split, join):
        return nets.chain(split, join)

    x = torch.randn(8, 8)
    reference = model(lambda x: (x.sin(), x.cos()), lambda pair: pair[0] - pair[1])
    port = model(lambda x: (x.cos(), x.sin()), lambda pair: pair[1] - pair[0])
    report = tm.compare_models(port, reference, x)
    assert report.ok and "returned in another order" in str(report)


def test_only_the_usual_layouts_of_an_output_are_accepted():
    x, model = torch.randn(2, 3, 4, 5), nets.chain(torch.sin)

    def passes(change, **options):
        return tm.compare_models(nets.chain(torch.sin, change), model, x, **options).ok

    assert passes(lambda y: y.flatten(0, 2)) and passes(lambda y: y.permute(0, 2, 3, 1))
    assert not passes(lambda y: y.transpose(0, 1))
    assert passes(lambda y: y.transpose(0, 1), actual_inputs=x)
    assert not passes(lambda y: y.flip(0)) and not passes(lambda y: y.mT.reshape(x.shape))


def test_an_argument_that_a_module_overwrites_still_changes():
    def model(factor):
        def forward(x):
            y = x * factor / factor
            outer.child(y)
            return y

        outer = nets.Function(forward)
        outer.child = nn.ReLU(inplace=True)
        return outer

    assert tm.compare_models(model(3), model(1), torch.randn(8, 8)).ok


def with_experts(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(m for _ in range(2) for m in (decoder.Experts(), nn.RMSNorm(32))))
    return copy.deepcopy(model).bfloat16(), model, torch.randn(8, 64, 32)


def test_rounding_may_flip_a_choice_of_expert():
    port, model, x = with_experts(0)
    report = tm.compare_models(port, model, x)
    assert report.ok and "the reference followed the port" in str(report)
    port[2].kept = [0, 2]
    assert tm.compare_models(port, model, x).faulty == ["2"]


@pytest.mark.parametrize("hidden", [False, True])
def test_rounding_may_flip_a_token_but_a_sampler_may_not(hidden):
    _, model, prompt = decoder.models()
    model.head.weight.data[1::2] = model.head.weight.data[::2] * 1.001  # Every choice is close.
    port = decoder.Rewrite(model).bfloat16()
    generate = (lambda text: port.generate(text)) if hidden else port.generate
    assert not torch.equal(port.generate(prompt), model.generate(prompt))
    assert tm.compare_models(generate, model.generate, prompt).ok
    port.rank = 2
    report = tm.compare_models(generate, model.generate, prompt)
    assert report.faulty == [""] and "chose at step 1" in report.reason


def test_the_step_of_a_fault_is_named():
    port, model, prompt = decoder.models()
    port.layers[1].out.register_forward_hook(lambda _, __, x: x * (1.1 if len(x) > 26 else 1))
    report = tm.compare_models(port.generate, model.generate, prompt)
    assert report.faulty == ["blocks.1.attn.o"] and "at step 3" in report.reason


def with_slope(factor):
    """Right going forward, with its gradient multiplied."""
    return lambda x: torch.lerp(nn.functional.gelu(x).detach(), nn.functional.gelu(x), factor)


def test_gradients():
    port, model, tokens = decoder.models()
    kept = model.head.weight.grad = torch.ones_like(model.head.weight)
    report = tm.compare_models(port, model, tokens, grad=True)
    assert report.ok and "blocks.0.attn.q:<weight gradient>weight" in [x.key for x in report.layers]
    assert model.head.weight.grad is kept and kept.eq(1).all() and port.logits.weight.grad is None

    port.layers[2].activation = with_slope(0.999)
    port.layers[0].out.weight.register_hook(lambda gradient: gradient / 2)
    assert tm.compare_models(port, model, tokens).ok
    report = tm.compare_models(port, model, tokens, grad=True)
    assert report.faulty == ["blocks.2.mlp.1", "blocks.0.attn.o"]


@pytest.mark.parametrize(
    ("dtype", "common", "factor"),
    [(torch.bfloat16, 2, 0.75), (torch.float16, 2, 0.95), (torch.float32, 20, 0.99)],
)
def test_flash_attention_may_lose_what_the_keys_have_in_common(dtype, common, factor):
    def eager(q, k, v):
        return (q @ k.mT / 8).softmax(-1, torch.float32).to(v.dtype) @ v

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 64, 64)
    inputs = q + common / 2 * torch.randn(64), k + common * torch.randn(64), v + 2 * torch.randn(64)
    flash = nets.Function(nn.functional.scaled_dot_product_attention)
    narrow = tuple(x.to(dtype) for x in inputs)
    wide = tuple(x.float() for x in narrow)
    options = {"actual_inputs": narrow, "grad": True, "recheck": None}
    assert tm.compare_models(flash, nets.Function(eager), wide, **options).ok
    wrong = nets.Function(lambda q, k, v: flash(torch.lerp(q.detach(), q, factor), k, v))
    assert not tm.compare_models(wrong, nets.Function(eager), wide, **options).ok


def test_gradients_of_inputs_and_of_frozen_weights():
    model, x = nets.resnet()
    port = copy.deepcopy(model)
    assert tm.compare_models(port, model, x, grad=True).ok
    port[1][0].conv2.weight.requires_grad_(False)
    assert tm.compare_models(port, model, x, grad=True).faulty == ["1.0.conv2"]
    activations = nets.chain(with_slope(0.9)), nets.chain(with_slope(1.0))
    assert tm.compare_models(*activations, x, grad=True).faulty == ["0"]
    with pytest.raises(tm.Error, match="grad=True needs two PyTorch modules"):
        tm.compare_models(lambda x: port(x), model, x, grad=True)


def test_values_can_spill_to_disk(tmp_path):
    model, x = nets.chain(*[lambda x: x + 1] * 24), torch.zeros(1 << 18)

    def peak(**options):
        tracemalloc.start()
        assert tm.compare_models(model, model, x, **options).ok
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used / x.nbytes

    assert 24 < peak() < 48 and peak(spill=tmp_path) < 6
    assert not list(tmp_path.iterdir())


def test_everything_is_put_back_after_an_exception():
    port, model, tokens = decoder.models()
    port.bfloat16()
    calls = []

    def failing(module, arguments):
        calls.append(np.random.rand() + torch.rand(()))
        if len(calls) == 2:
            raise KeyboardInterrupt

    model.head.register_forward_pre_hook(failing)
    generator, weight = torch.get_rng_state(), model.head.weight
    with pytest.raises(KeyboardInterrupt):
        tm.compare_models(port, model, tokens)
    assert calls[0] == calls[1] and torch.equal(torch.get_rng_state(), generator)
    assert model.head.weight is weight and len(model.head._forward_pre_hooks) == 1
    assert not any(module._forward_hooks for side in (port, model) for module in side.modules())


def test_a_terminal_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("tensormatch.core.progress.is_terminal", lambda stream: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert tm.compare_models(*decoder.models()).ok
    assert "replaying" in capsys.readouterr().err


def test_a_recording_may_have_chosen_other_experts():
    port, model, x = with_experts(0)
    recording = tm.record(model, x)
    assert tm.compare_models(port, recording, x).ok
    port[2].kept = [0, 2]
    assert not tm.compare_models(port, recording, x).ok


def test_a_dump_need_not_show_its_choices():
    port, model, x = with_experts(0)
    port[0].router.data *= 10
    model[0].router.data *= 10

    def dump():
        return {"y": port[:2](x.bfloat16()).detach().float().numpy()}

    assert tm.compare_models(dump(), model, x).ok
    port[0].kept = [0, 2]
    assert not tm.compare_models(dump(), model, x).ok


X = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(8) < torch.tensor([[8], [5], [3], [6]])


def zeroed(x):
    return x * MASK[..., None]


def test_padding_that_leaks_into_real_tokens_is_a_fault():
    port, model = (
        nets.chain(f, lambda x: x.flip(1).cumsum(1).flip(1)) for f in (torch.clone, zeroed)
    )
    assert not tm.compare_models(port, model, X, mask=MASK).ok


def test_padding_may_differ_where_tokens_are_regrouped():
    def model(first, function):
        mixture = nets.Function(lambda x: torch.cat([mixture.expert(part) for part in x.split(3)]))
        mixture.expert = nets.Function(function)
        return nn.Sequential(nets.Function(first), mixture)

    reference = model(zeroed, torch.cos)
    assert tm.compare_models(model(torch.clone, torch.cos), reference, X, mask=MASK).ok
    assert not tm.compare_models(model(torch.clone, torch.sin), reference, X, mask=MASK).ok


def test_the_gradient_of_a_weight_that_only_the_reference_fuses():
    model, port, tokens = decoder.models()
    assert tm.compare_models(port, model, tokens, grad=True).ok
    port.blocks[1].attn.k.weight.register_hook(lambda gradient: gradient / 2)
    assert tm.compare_models(port, model, tokens, grad=True).faulty == ["layers.1.qkv"]
