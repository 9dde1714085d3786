"""Wrong ports whose first output is right, or nearly, each beside right ports of the same form."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensormatch as tm

X = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(9))


class Model(nn.Module):
    """Has two layers, and any function of itself and its arguments as ``forward``."""

    def __init__(self, function, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(32, 32), nn.Linear(32, width)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def returning(make):
    return Model(lambda model, x: make(model.a(x)))


def plain(model, x):
    return model.b(model.a(x))


def with_cache(h):
    return h, (h.sin(), h.cos())


def for_each_image(h):
    return [{"boxes": h[0]}, {"boxes": h[1]}]


WRONG_OUTPUTS = {
    "short cache": (lambda h: (h, (h.sin(), h.cos()[:, 1:])), with_cache),
    "long cache": (lambda h: (h, (h.sin(), h.cos().repeat(1, 2, 1))), with_cache),
    "swapped cache": (lambda h: (h, (h.cos(), h.sin())), with_cache),
    "integer cache": (lambda h: (h, (h.sin(), h.long())), with_cache),
    "lost box": (lambda h: [{"boxes": h[0]}, {"boxes": h[1, 1:]}], for_each_image),
    "swapped images": (lambda h: for_each_image(h.flip(0)), for_each_image),
    "reversed boxes": (lambda h: for_each_image(h.flip(2)), for_each_image),
    "reshaped": (lambda h: h.reshape(12, 2, 32), lambda h: h),
    "right only second": (lambda h: (h * 2, h), lambda h: (h,)),
    "short beside a cache": (lambda h: (h, h[0, 1:]), lambda h: (h, h[0], with_cache(h))),
    "short where one is dropped": (lambda h: (h, h.sin()[:, 1:]), lambda h: (h, h.sin(), h[0])),
    "narrow where one is dropped": (lambda h: (h, h[0, :, 1:]), lambda h: (h, h[0], h.sum())),
    "short cache that has moved": (
        lambda h: (h, (h.sin(), h.cos()[:, 1:])),
        lambda h: (h, h.sum(), (h.sin(), h.cos())),
    ),
    "texts": (lambda h: (h, ["cat", "a"]), lambda h: (h, ["cat", "dog"])),
    "set": (lambda h: (h, {1, 2}), lambda h: (h, {1, 3})),
}


@pytest.mark.parametrize("name", WRONG_OUTPUTS)
def test_an_output_that_both_return_must_match(name):
    port, reference = map(returning, WRONG_OUTPUTS[name])
    for expected in reference, tm.record(reference, X):
        assert tm.compare_models(reference, expected, X).ok
        assert not tm.compare_models(port, expected, X).ok


def test_each_model_may_have_side_outputs_of_its_own():
    reference = returning(lambda h: (h, h.sin(), h.argmax(-1)))
    assert tm.compare_models(returning(lambda h: (h, h.sum())), reference, X).ok


def test_empty_outputs_do_not_pass_quietly():
    with pytest.warns(tm.WeakCheckWarning, match="the outputs are empty"):
        tm.compare_models(returning(lambda h: h[:0] * 2), returning(lambda h: h[:0]), X)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_statistics_are_compared(dtype):
    reference = nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(32))
    port = copy.deepcopy(reference).to(dtype)
    assert tm.compare_models(port, reference, X.to(dtype)).ok
    port[1].momentum = 0.9
    report = tm.compare_models(port, reference, X.to(dtype))
    assert report.faulty == ["1"] and "what it leaves in running_mean" in report.reason
    assert tm.compare_models(port, reference, X.to(dtype), exclude="1:running_*").ok


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_cache_that_is_written_in_place_is_compared(is_argument):
    def writing(make):
        def forward(model, x, given):
            (given if is_argument else model.cache)[:, :12] = make(x := model.a(x))
            return x

        model = Model(forward)
        model.register_buffer("cache", torch.zeros(2, 16, 32), persistent=False)
        return model

    reference, inputs = writing(torch.sin), (X, torch.zeros(2, 16, 32))
    assert tm.compare_models(writing(lambda h: h.sin().flip(2)), reference, inputs).ok
    for wrong in torch.cos, torch.zeros_like:
        assert tm.compare_models(writing(wrong), reference, inputs).faulty == [""]


def test_a_table_that_is_filled_on_demand_may_differ():
    def tabled(scale):
        def forward(model, x):
            model.table = torch.arange(32.0) * scale
            return model.a(x) + model.table / scale

        return Model(forward)

    assert tm.compare_models(tabled(2), tabled(1), X).ok


def test_a_fused_path_that_hooks_turn_off_is_checked():
    port = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    assert tm.compare_models(copy.deepcopy(port), port, X).ok
    port.activation = functional.silu  # The fused path still applies ReLU.
    reference = copy.deepcopy(port)
    reference.activation_relu_or_gelu = 0
    assert "not as you run it" in tm.compare_models(port, reference, X).reason


def detaching(model, x):
    return plain(model, x.detach())


@pytest.mark.parametrize(
    ("port", "reference"),
    [
        (detaching, plain),
        (plain, detaching),
        (lambda model, x: model.a(x) + model.b.bias, lambda m, x: m.a(x) + m.b.bias.detach()),
        (lambda model, x: plain(model, x) + torch.is_grad_enabled(), plain),
    ],
)
def test_faults_that_only_gradients_show(port, reference):
    assert tm.compare_models(Model(port), Model(reference), X).ok
    assert not tm.compare_models(Model(port), Model(reference), X, grad=True).ok


def test_a_mask_of_floats_needs_no_gradient():
    port = Model(lambda model, x, mask: model.a(x).where(mask.bool(), 0))
    reference = Model(lambda model, x, mask: model.a(x) * mask)
    assert tm.compare_models(port, reference, (X, (X > 0).float()), grad=True).ok


def test_a_weight_learns_in_both_models_or_in_neither():
    learning, frozen, buffered = Model(plain), Model(plain), Model(plain)
    frozen.a.bias.requires_grad_(False)
    buffered.a.register_buffer("bias", buffered.a._parameters.pop("bias").data)
    assert tm.compare_models(learning, frozen, X, grad=True).faulty == ["a"]
    assert tm.compare_models(buffered, learning, X, grad=True).faulty == ["a"]
    assert tm.compare_models(buffered, frozen, X, grad=True).ok
    assert tm.compare_models(learning, frozen.requires_grad_(False), X, grad=True).ok


def test_the_gradient_of_a_gain_that_is_stored_minus_one():
    def gained(value, use):
        model = Model(lambda model, x: model.a(x) * use(model.gain))
        model.gain = nn.Parameter(torch.full((32,), value))
        return model

    reference = gained(1.0, lambda gain: gain)
    assert tm.compare_models(gained(0.0, lambda gain: gain + 1), reference, X, grad=True).ok
    assert not tm.compare_models(gained(0.0, lambda gain: gain * 2 + 1), reference, X, grad=True).ok


class Quantized(nn.Module):
    def __init__(self, layer, bits):
        super().__init__()
        scale = layer.weight.detach().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        self.register_buffer("codes", (layer.weight / scale).round().to(torch.int8))
        self.register_buffer("scale", scale)
        self.bias = layer.bias

    def forward(self, x):
        return functional.linear(x, self.codes * self.scale, self.bias)


def quantized(model, bits=4):
    port = copy.deepcopy(model)
    port.a = Quantized(port.a, bits)
    return port


def test_a_layer_that_is_not_quantized_gets_no_noise_of_quantization():
    port = quantized(reference := Model(plain))
    assert tm.compare_models(port, reference, X).ok
    port.b.weight.data *= 1.01
    assert tm.compare_models(port, reference, X).faulty == ["b"]


@pytest.mark.parametrize(("bits", "factor"), [(4, 7 / 8), (4, 15 / 16), (8, 127 / 128)])
def test_a_factor_is_not_the_noise_of_quantization(bits, factor):
    port = copy.deepcopy(reference := Model(plain, width=64))
    port.b = Quantized(port.b, bits)
    assert tm.compare_models(port, reference, X).ok
    port.b.scale *= factor
    assert tm.compare_models(port, reference, X).faulty == ["b"]


def test_a_lost_bias_is_not_the_noise_of_quantization():
    reference = Model(plain, width=64)
    reference.b.bias.data /= 3
    port = copy.deepcopy(reference)
    port.b = Quantized(port.b, 4)
    port.b.bias = None
    assert "minus its bias" in tm.compare_models(port, reference, X).reason


def test_a_quantized_layer_hides_no_fault_in_its_input():
    def model(approximate):
        return Model(lambda m, x: m.a(functional.gelu(m.b(x), approximate=approximate)))

    assert tm.compare_models(quantized(model("none")), model("none"), X).ok
    assert tm.compare_models(quantized(model("tanh")), model("none"), X).faulty == [""]


def test_a_tied_weight_may_be_quantized_in_one_place():
    reference = Model(plain)
    reference.b.weight = reference.a.weight
    assert tm.compare_models(quantized(reference), reference, X).ok


def test_a_quantized_port_in_half_precision_is_rechecked():
    reference = Model(lambda model, x: model.b(model.act(model.a(x))))
    reference.act = nn.GELU()
    port = quantized(reference, 8).bfloat16()
    assert tm.compare_models(port, reference, X).ok
    port.act = nn.GELU(approximate="tanh")
    assert tm.compare_models(port, reference, X).faulty == ["act"]


@pytest.mark.parametrize("fill", [0.0, -1e4])
def test_neither_quantization_nor_a_masked_score_excuses_any_choice(fill):
    def routing(favor):
        def forward(model, x):
            scores = model.b(model.a(x)) + torch.tensor([favor, 0] * 3 + [0, fill]).to(x)
            return model.experts(scores.topk(2).indices).sum(-2)

        model = Model(forward, width=8)
        model.experts = nn.Embedding(8, 32)
        return model.bfloat16() if fill else model

    def compare(favor):
        port = routing(favor) if fill else quantized(routing(favor))
        return tm.compare_models(port, routing(0), X.to(port.b.bias), recheck=None)

    assert compare(0).ok and not compare(0.2).ok


def test_a_mapping_may_not_end_with_a_value_of_another_shape():
    reference = Model(plain, width=50)
    hidden, logits = reference.a(X).detach(), reference(X).detach()
    for expected in reference, {"a": hidden, "b": logits}:
        assert tm.compare_models({"a": hidden, "other": X[..., :7].exp()}, expected, X).ok
        assert not tm.compare_models({"a": hidden, "b": logits[..., 1:]}, expected, X).ok
        assert not tm.compare_models({"a": hidden, "last": logits[:, -1].cos()}, expected, X).ok


def test_a_mapping_may_end_with_the_logits_of_the_last_token():
    reference = Model(plain, width=50)
    hidden, logits = reference.a(X).detach(), reference(X).detach()
    saved, last = {"a": hidden, "b": logits}, logits[:, -1]
    for expected in reference, tm.record(reference, X), saved, saved | {"loss": logits.mean()}:
        dump = {"h": hidden, "last": last, "token": last.argmax(-1), "chances": last.softmax(-1)}
        assert tm.compare_models(dump, expected, X).ok
        for wrong in last * 1.01, logits[:, 0], last.cos().flatten(), logits[..., 1:]:
            assert not tm.compare_models({"h": hidden, "last": wrong}, expected, X).ok


def test_a_mapping_may_not_have_the_result_in_another_order():
    reference = Model(plain, width=50)
    hidden, swapped = reference.a(X).detach(), reference(X).detach().roll(25, -1)
    for end in {"y": swapped}, {"b": swapped}, {"y": functional.pad(swapped, (0, 14))}:
        assert not tm.compare_models({"h": hidden, **end}, reference, X).ok


def test_a_mapping_may_end_with_a_few_scores():
    reference = Model(lambda model, x: model.b(model.a(x).mean(1)), width=3)
    hidden, scores = reference.a(X).detach(), reference(X).detach()
    assert tm.compare_models({"h": hidden, "y": scores}, reference, X).ok
    assert not tm.compare_models({"h": hidden, "y": scores * 1.01}, reference, X).ok


def test_a_mapping_may_not_have_a_wrong_second_output():
    reference = Model(lambda model, x: (model.a(x), model.b(x)), width=20)
    first, second = (each.detach() for each in reference(X))
    assert tm.compare_models({"p": first, "q": second}, reference, X).ok
    assert not tm.compare_models({"p": first, "q": second.flip(0).cos()}, reference, X).ok


@pytest.mark.parametrize("both", [False, True])
def test_gradients_in_half_precision_are_rechecked(both):
    def with_slope_of(approximate):
        def forward(model, x):
            h = model.a(x)
            slope = functional.gelu(h, approximate=approximate)
            return model.b(functional.gelu(h).detach() + (slope - slope.detach()))

        return Model(forward).bfloat16()

    reference = Model(lambda model, x: model.b(functional.gelu(model.a(x))))
    reference.to(torch.bfloat16 if both else torch.float32)
    x, wrong = X.to(reference.a.bias), with_slope_of("tanh")
    wrong.a.bias.grad = gradient = torch.ones_like(wrong.a.bias)
    report = tm.compare_models(with_slope_of("none"), reference, x, grad=True)
    assert report.ok and "not rechecked" not in str(report)
    assert tm.compare_models(wrong, reference, x, grad=True, recheck=None).ok
    assert tm.compare_models(wrong, reference, x, grad=True).faulty == [""]
    assert wrong.a.bias.dtype is torch.bfloat16 and wrong.a.bias.grad is gradient


def with_four_bits(model):
    layers = (Quantized(each, 4) if isinstance(each, nn.Linear) else each for each in model)
    return nn.Sequential(*layers)


def deep():
    torch.manual_seed(0)
    blocks = ([nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.LayerNorm(32)] for _ in "abcd")
    return nn.Sequential(*(layer for block in blocks for layer in block))


def test_quantized_layers_hide_no_other_fault_from_a_recording():
    recording, port = tm.record(deep(), X), with_four_bits(deep())
    assert tm.compare_models(port, recording, X).ok
    port[9] = nn.GELU(approximate="tanh")
    assert tm.compare_models(port, recording, X).faulty == ["9"]


@pytest.mark.parametrize("factor", [7 / 8, 1.1])
def test_a_factor_is_not_the_noise_of_quantization_against_a_recording(factor):
    port = with_four_bits(deep())
    port[12].scale *= factor
    assert tm.compare_models(port, tm.record(deep(), X), X).faulty == ["12"]


def test_a_mapping_may_not_lack_the_step_after_the_last_module():
    reference = Model(lambda model, x: {"logits": plain(model, x) / 8}, width=50)
    hidden, unscaled = reference.a(X).detach(), plain(reference, X).detach()
    for expected in reference, tm.record(reference, X):
        assert tm.compare_models({"h": hidden, "y": unscaled / 8}, expected, X).ok
        assert tm.compare_models({"h": hidden, "b": unscaled}, expected, X).ok
        for wrong in {"h": hidden, "y": unscaled}, {"logits": hidden}:
            assert not tm.compare_models(wrong, expected, X).ok
            assert tm.compare_models(wrong, expected, X, exclude="logits").ok


def test_a_mapping_may_not_end_with_a_token_too_few():
    reference = Model(plain)
    dump = {"h": reference.a(X).detach(), "y": reference(X).detach()[:, 1:]}
    assert not tm.compare_models(dump, reference, X).ok


def test_a_large_channel_does_not_make_two_values_alike():
    def forward(model, x):
        x = x + model.a(model.norm(x)) / 10
        return x + model.b(model.norm(x)) / 10

    reference, x = Model(forward), X + 3000 * torch.eye(32)[5]
    reference.norm = nn.RMSNorm(32)
    port = copy.deepcopy(reference).bfloat16()
    dump = {f"v{place}": v for place, v in enumerate(tm.record(port, x.bfloat16()).values())}
    assert tm.compare_models(dump, reference, x).ok


def in_order(model):
    return {f"v{place}": value for place, value in enumerate(tm.record(model, X).values())}


@pytest.mark.parametrize("saved", [lambda model: tm.record(model, X), in_order])
def test_a_recorded_value_does_not_mend_the_step_after_a_quantized_layer(saved):
    def stack(function):
        return nn.Sequential(Model(function), Model(plain))

    def residual(model, x):
        return x + model.a(model.b(x))

    expected = saved(stack(residual))
    wrong = [
        lambda model, x: model.a(model.b(x)),
        lambda model, x: x + model.a(model.b(x)) * 0.9,
    ]
    for function in residual, *wrong:
        port = nn.Sequential(*(quantized(each, 8) for each in stack(function)))
        assert tm.compare_models(port, expected, X).ok == (function is residual)


def test_a_quantized_layer_is_not_judged_by_the_value_that_it_was_given():
    port, expected = with_four_bits(deep()), in_order(deep())
    assert tm.compare_models(port, expected, X).ok
    port[0].scale *= 1.1
    assert tm.compare_models(port, expected, X).faulty == ["v0"]


def test_a_port_may_not_lack_the_last_step_of_a_mapping():
    reference = Model(lambda model, x: plain(model, x).softmax(-1))
    assert tm.compare_models(reference, expected := in_order(reference), X).ok
    assert tm.compare_models(Model(plain), expected, X).faulty == ["v2"]
    assert tm.compare_models(Model(plain), expected, X, exclude="v2").ok


def test_a_wrong_quantized_layer_without_a_name_is_told_from_a_folded_one():
    def residual(model, x):
        return x + model.a(model.b(x)) / 4

    expected, folded, wrong = in_order(Model(residual)), Model(residual), Model(residual)
    factors = torch.linspace(0.5, 2, 32)
    folded.b.weight.data *= factors[:, None]
    folded.b.bias.data *= factors
    folded.a.weight.data /= factors
    wrong.a.weight.data[:8] = 0
    for model in folded, wrong:
        model.a, model.b = Quantized(model.a, 4), Quantized(model.b, 4)
    assert tm.compare_models(folded, expected, X).ok
    assert tm.compare_models(wrong, expected, X).faulty == ["v1"]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x) / 8


def residuals(activation=nn.SiLU, convert=lambda layer: layer):
    torch.manual_seed(0)
    pairs = [(nn.Linear(32, 64), nn.Linear(64, 32)) for _ in range(3)]
    return nn.Sequential(*(Residual(convert(a), activation(), convert(b)) for a, b in pairs))


@pytest.mark.parametrize(("place", "key"), [(0, "v4"), (2, "v6")])
def test_a_quantized_layer_that_resembles_nothing_is_found_by_its_place(place, key):
    port, expected = residuals(convert=lambda layer: Quantized(layer, 4)), in_order(residuals())
    assert tm.compare_models(port, expected, X).ok
    assert tm.compare_models(port, {k: v for k, v in expected.items() if k != key}, X).ok
    layer = port[1][place]
    layer.codes = layer.codes.unflatten(1, (-1, 2)).flip(2).flatten(1)
    assert tm.compare_models(port, expected, X).faulty == [key]


def test_inherited_noise_leaves_no_doubt_about_a_quantized_layer():
    def model(layers, cap):
        return nn.Sequential(Residual(*layers, *layers), nn.Hardtanh(-cap, cap))

    expected = in_order(model(deep(), 2))
    assert tm.compare_models(model(with_four_bits(deep()), 2), expected, X).ok
    assert not tm.compare_models(model(with_four_bits(deep()), 2.02), expected, X).ok


def test_a_residual_that_dilutes_an_error_does_not_clear_it():
    for expected in tm.record(residuals(), X), in_order(residuals()):
        for activation in nn.SiLU, nn.GELU:
            values = tm.record(residuals(activation).bfloat16(), X.bfloat16()).values()
            dump = {f"t{place}": value for place, value in enumerate(values)}
            faulty = tm.compare_models(dump, expected, X).faulty
            assert faulty in ([[]] if activation is nn.SiLU else [["0.1"], ["v1"]])


class Choosing(nn.Module):
    def forward(self, scores):
        return scores, scores[..., :2].topk(1).indices


def test_a_recorded_value_may_flip_a_choice_once_it_is_rounded():
    reference = nn.Sequential(Model(plain).a, Choosing())
    layer, x = reference[0], X.abs()
    layer.weight.data[:2] = layer.weight.data[0].abs() * torch.tensor([[1], [1.0005]])
    layer.bias.data[:2] = 0
    port = nn.Sequential(Quantized(copy.deepcopy(layer), 8), Choosing()).bfloat16()
    port[0].scale[1] *= 1.015
    expected = tm.record(reference, x)
    assert tm.compare_models(port, expected, x).ok
    port[0].scale[1] *= 0.5
    assert not tm.compare_models(port, expected, x).ok


class Faint(nn.Sequential):
    """Hardly depends on its layers, as attention that is nearly uniform does on its queries."""

    def forward(self, x):
        return x.roll(1, -1) + super().forward(x) / 1e3


def test_a_value_that_resembles_nothing_fails_where_other_layers_have_a_right_one():
    def model():
        return nn.Sequential(*(Faint(nn.Tanh(), block[0], block[2]) for block in residuals()))

    def dump(port):
        values = tm.record(port.bfloat16(), X.bfloat16()).values()
        return {f"t{place}": value for place, value in enumerate(values)}

    wrong = model()
    wrong[1][1].weight.data = wrong[1][1].weight.flip(1)
    for expected in model(), tm.record(model(), X):
        assert tm.compare_models(right := dump(model()), expected, X).ok
        assert tm.compare_models({k: v for k, v in right.items() if k != "t5"}, expected, X).ok
        assert tm.compare_models(dump(wrong), expected, X).faulty == ["1.1"]


def test_a_residual_does_not_clear_one_wrong_token_of_a_port_without_choices():
    def shrunk(module, args, output):
        return torch.cat([output[:, :-1], output[:, -1:] * 0.2], 1)

    port, expected = residuals().bfloat16(), in_order(residuals())
    assert tm.compare_models(port, expected, X).ok
    port[1][2].register_forward_hook(shrunk)
    assert tm.compare_models(port, expected, X).faulty == ["v6"]


def _two_layers():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).requires_grad_(False)
    x = torch.randn(4, 8)
    return model, x, {"0": model[0](x), "1": model(x)}


@pytest.mark.parametrize("name", ["", "logits", "output"])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_right_last_layer_does_not_excuse_a_wrong_result_in_a_mapping(name, recorded):
    model, x, dump = _two_layers()
    reference = tm.record(model, x) if recorded else model, x
    assert tm.compare_models(dump | {name: dump["1"].clone()}, *reference).ok
    assert not tm.compare_models(dump | {name: dump["1"] * 2}, *reference).ok
    assert not tm.compare_models({"0": dump["0"], name: torch.randn(4, 7)}, *reference).ok


@pytest.mark.parametrize("last", [nn.Softmax(-1), nn.LayerNorm(8), nn.Linear(8, 50)])
def test_a_mapping_may_end_early_only_under_a_name_that_is_not_the_results(last):
    model, x, dump = _two_layers()
    longer = nn.Sequential(*model, last)
    assert tm.compare_models({"1": dump["1"]}, longer, x).ok
    assert tm.compare_models({"logits": dump["1"], "end": longer(x).detach()}, longer, x).ok
    assert not tm.compare_models({"output": dump["1"]}, longer, x).ok


@pytest.mark.parametrize("fill", [0.0, float("nan")])
def test_a_layer_of_zeros_or_nan_is_not_taken_for_folded_weights(fill):
    model, x, dump = _two_layers()
    assert tm.compare_models(dump | {"0": torch.full((4, 8), fill)}, model, x).faulty == ["0"]


class Packed(nn.Module):
    def __init__(self, pack):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.pack = nn.Linear(16, 16), nn.Linear(16, 10), pack

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.pack(self.head(hidden), hidden)


@pytest.mark.parametrize(
    ("change", "ok"),
    [
        (lambda keys: keys.flip(0), False),
        (lambda keys: keys.flip(1), False),
        (lambda keys: keys.roll(1, 2), False),
        (lambda keys: keys.flip(3), False),
        (lambda keys: nn.functional.pad(keys.roll(1, 2), (0, 0, 0, 4)), False),
        (lambda keys: nn.functional.pad(keys, (0, 0, 0, 4)), True),
        (lambda keys: keys.transpose(1, 2), True),
        (lambda keys: keys.unflatten(3, (2, 8)).mT.flatten(3), True),
        (lambda keys: keys.unflatten(3, (8, 2)).mT.flatten(3), True),
        (lambda keys: keys.unflatten(3, (2, 2, 4)).mT.flatten(3), True),
        (lambda keys: keys[..., [0, 4, 1, 5, 2, 6, 3, 7, *range(8, 16)]], True),
    ],
)
def test_a_cache_keeps_its_rows_heads_and_tokens_in_order(change, ok):
    port = Packed(lambda logits, keys: (logits, [change(keys)]))
    reference = Packed(lambda logits, keys: (logits, [keys]))
    assert tm.compare_models(port, reference, torch.randn(8, 9, 12, 16)).ok == ok


def test_outputs_in_another_order_are_reported():
    port, reference = Packed(lambda *outputs: outputs[::-1]), Packed(lambda *outputs: outputs)
    report = tm.compare_models(port, reference, torch.randn(4, 12, 16))
    assert report.ok and "returned in another order" in str(report)
