"""Ports without modules to hook: compiled and exported models, JAX, and plain mappings."""

import copy

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from models import decoder
from torch import nn
from torch.nn import functional as F

import tensormatch as tm

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8)).eval()


def miscompiling(only_fused):
    def backend(graph, examples):
        for node in graph.graph.nodes:
            if node.target is F.gelu and (len(node.args[0].users) == 1 or not only_fused):
                node.kwargs = {"approximate": "tanh"}
        graph.recompile()
        return graph.forward

    return backend


def test_a_compiled_model_runs_compiled_with_and_without_hooks():
    model = perceptron()
    assert tm.compare_models(torch.compile(model, backend="eager", fullgraph=True), model, X).ok
    port = torch.compile(model, backend=miscompiling(only_fused=False))
    before = port(X)
    assert tm.compare_models(port, model, X).faulty == ["1"]
    assert torch.equal(port(X), before)
    port = torch.compile(model, backend=miscompiling(only_fused=True))
    for actual in port, lambda x: port(x):
        report = tm.compare_models(actual, model, X)
        assert report.faulty == [""] and "not as you run it" in report.reason
    assert not tm.compare_models(port, tm.record(model, X), X).ok


def test_an_exported_program():
    port, model, tokens = decoder.models()
    assert tm.compare_models(torch.export.export(port, (tokens,)), model, tokens).ok
    port.layers[1].scale, port.layers[2].activation = 1.0, decoder.tanh_gelu
    report = tm.compare_models(torch.export.export(port, (tokens,)).module(), model, tokens)
    assert report.faulty == ["blocks.1.attn", "blocks.2.mlp.1"]


def test_a_function_of_numpy_shows_only_its_result():
    model = nn.Sequential(nn.Linear(16, 8), nn.Tanh())
    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())

    def port(factor):
        return lambda x: np.tanh(np.asarray(x) @ weight.T * factor + bias)

    assert tm.compare_models(port(1), model, X, actual_inputs=X.numpy()).ok
    assert not tm.compare_models(port(1.001), model, X, actual_inputs=X.numpy()).ok


def to_jax(tensor):
    return jnp.asarray(tensor.detach().numpy())


def test_a_scan_is_entered_and_the_line_of_a_fault_is_given():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(3)))
    weights = [
        jnp.stack([to_jax(getattr(b[0], name)) for b in model]) for name in ("weight", "bias")
    ]

    def port(faulty):
        def layer(x, step):
            index, weight, bias = step
            x = x @ weight.T + bias
            branches = (lambda x: jax.nn.gelu(x, approximate=False)), (lambda x: jax.nn.gelu(x))
            return jax.lax.switch((index == faulty).astype(int), branches, x), None

        return jax.jit(lambda x: jax.lax.scan(layer, x, (jnp.arange(3), *weights))[0])

    assert tm.compare_models(port(-1), model, X).ok
    report = tm.compare_models(port(1), model, X)
    assert report.faulty == ["1.1"] and "test_runtimes.py:" in report.reason


def test_equinox():
    model = perceptron()
    first, last = (
        equinox.nn.Linear(*sizes, key=jax.random.key(0)) for sizes in ((16, 32), (32, 8))
    )
    port = equinox.nn.Sequential([first, equinox.nn.Lambda(jax.nn.gelu), last])
    arrays, rest = equinox.partition(port, equinox.is_array)
    arrays = jax.tree.unflatten(jax.tree.structure(arrays), map(to_jax, model.parameters()))
    assert tm.compare_models(jax.vmap(equinox.combine(arrays, rest)), model, X).faulty == ["1"]


def test_flax_with_channels_last():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 24, 8))
    x = torch.randn(4, 3, 8, 6)
    conv = nnx.Conv(3, 8, (3, 3), padding="VALID", rngs=nnx.Rngs(0))
    conv.kernel[...], conv.bias[...] = (
        to_jax(model[0].weight.permute(2, 3, 1, 0)),
        to_jax(model[0].bias),
    )

    def faulty(order):
        def head(y):
            return y.transpose(order).reshape(4, -1) @ to_jax(model[3].weight.T) + to_jax(
                model[3].bias
            )

        port = nnx.Sequential(conv, nnx.relu, head)
        return tm.compare_models(port, model, x, actual_inputs=to_jax(x.permute(0, 2, 3, 1)))

    assert faulty((0, 3, 1, 2)).ok and "channels last" in str(faulty((0, 3, 1, 2)))
    assert faulty((0, 1, 2, 3)).faulty == [""]


def dumped(port, tokens):
    """As a runtime in C might write them: float32, under its own names, and in no order."""
    recording = tm.record(port, tokens)
    kept = [key for key in recording if not key.endswith(("qkv", "up")) and key]
    return {
        f"t{place}": recording[key].array.astype("float32")
        for place, key in enumerate(sorted(kept))
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mapping_of_values(dtype):
    port, model, tokens = decoder.models()
    port.to(dtype)
    right = dumped(port, tokens)
    assert tm.compare_models(right, model, tokens).ok
    port.layers[0].scale = 1.0
    assert tm.compare_models(dumped(port, tokens), model, tokens).faulty == ["blocks.0.attn"]


def test_a_mapping_may_end_early_but_not_with_a_wrong_result():
    model = perceptron()
    hidden, result = model[:2](X).detach(), model(X).detach()
    assert tm.compare_models({"hidden": hidden}, model, X).ok
    for wrong in result.flip(1), torch.randn_like(result), result * 1.001:
        assert tm.compare_models({"hidden": hidden, "y": wrong}, model, X).faulty == ["2"]
    with pytest.raises(tm.Error, match="holds no tensor"):
        tm.compare_models({}, model, X)


def test_two_mappings():
    steps = {"first": X, "second": X.sin(), "third": X.sin().exp()}
    port = {"c": steps["third"].flatten(), "a": X, "b": X.sin()}
    assert tm.compare_models(port, steps, None).ok
    port |= {"b": X.sin() * 1.001, "c": (X.sin() * 1.001).exp()}
    assert tm.compare_models(port, steps, None).faulty == ["second"]
    assert not tm.compare_models({"a": X, "b": X.sin(), "c": X.cos().flip(0)}, steps, None).ok


def test_int8_weights_may_have_their_own_noise():
    class Int8Linear(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.scale, self.bias = linear.weight.detach().abs().max() / 127, linear.bias
            self.register_buffer("codes", (linear.weight / self.scale).round().to(torch.int8))

        def forward(self, x):
            return F.linear(x, self.codes * self.scale, self.bias)

    model = perceptron()
    port = copy.deepcopy(model)
    port[0], port[2] = Int8Linear(model[0]), Int8Linear(model[2])
    assert tm.compare_models(port, model, X).ok
    port[2].scale = port[2].scale * 1.1
    assert tm.compare_models(port, model, X).faulty == ["2"]


def test_inputs_may_be_jax_arrays_and_the_line_is_the_ports_own():
    model, norm = nn.Sequential(nn.LayerNorm(16)), nnx.LayerNorm(16, epsilon=1e-3, rngs=nnx.Rngs(0))
    report = tm.compare_models(lambda x: norm(x), model, to_jax(X))
    assert report.faulty == ["0"] and "test_runtimes.py:" in report.reason


def test_a_quantized_channel_has_the_noise_of_the_whole_whatever_its_size():
    def port(codes, step):
        return lambda x: x @ (jnp.asarray(codes.numpy()).astype("float32") * step).T

    for seed in range(4):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 512, bias=False))
        x = 1 + torch.randn(96, 64) / 20  # Tokens that have much in common.
        step = model[0].weight.abs().max().item() / 120
        codes = (model[0].weight / step).round().to(torch.int8)
        assert tm.compare_models(port(codes, step), model, x).ok
    codes[7] = -codes[7]
    assert tm.compare_models(port(codes, step), model, x).faulty == ["0"]


def test_the_gradients_of_a_compiled_model():
    def halving(graph, examples):
        return lambda *inputs: [y / 2 + y.detach() / 2 for y in graph(*inputs)]

    model = perceptron()
    port = copy.deepcopy(model)
    assert tm.compare_models(torch.compile(port, backend="eager"), model, X, grad=True).ok
    report = tm.compare_models(torch.compile(port, backend=halving), model, X, grad=True)
    assert report.faulty == [""] and "right uncompiled" in report.reason
    port[1].forward = lambda x: F.gelu(x) / 2 + F.gelu(x).detach() / 2
    report = tm.compare_models(torch.compile(port, backend="eager"), model, X, grad=True)
    assert report.faulty == ["1"]
