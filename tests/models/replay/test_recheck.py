"""What half precision hides, and the correct ports that must survive a look beneath it."""

import copy
import ctypes
import threading
import weakref

import pytest
import torch
from models import decoder, nets
from torch import nn

import tensormatch as tm

X = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU()).eval()


def with_activation(function, dtype=torch.bfloat16):
    port = mlp().to(dtype)
    port[1] = nets.Function(function)
    return port


def unchecked(report, why):
    text = str(report)
    assert report.ok and f"within noise (relative L2 error up to {report.noise:.3g})" in text
    assert ("not rechecked in float32" in text or "gives no verdict" in text) and why in text


@pytest.mark.parametrize(
    ("dtype", "both"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
)
@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("blocks.1.ln_2", "eps", 1e-4),
        ("blocks.2.mlp.1", "approximate", "tanh"),
        ("blocks.1.attn", "scale", 0.177),
    ],
)
def test_subtle_faults_are_found_by_default(path, name, value, dtype, both):
    model, inputs = nets.encoder()
    port = copy.deepcopy(model).to(dtype)
    setattr(port.get_submodule(path), name, value)
    model = model.to(dtype) if both else model
    unchecked(tm.compare_models(port, model, inputs, recheck=None), "recheck=None")
    for recheck in ({}, {"recheck": "float32"}):
        report = tm.compare_models(port, model, inputs, **recheck)
        assert report.first_divergence == path and "shows only in float32" in str(report)


def test_a_slightly_wrong_weight_is_found():
    model, inputs = nets.encoder()
    for path in nets.weighted(model)[::4]:
        port = nets.scaled(model, path, 1.01).bfloat16()
        assert tm.compare_models(port, model, inputs).first_divergence == path


def test_a_fault_that_exists_only_in_half_precision_is_not_overruled():
    def rotated(x):
        return x * (torch.arange(300, 332).to(x.dtype).float() / 3).cos().to(x.dtype)

    def exactly(x):
        return x * (torch.arange(300, 332).float() / 3).cos().to(x.dtype)

    model = with_activation(exactly, torch.float32)
    assert tm.compare_models(with_activation(exactly), model, X).ok
    for recheck in "auto", "float32":
        assert tm.compare_models(with_activation(rotated), model, X, recheck=recheck).faulty == [
            "1"
        ]


def test_a_buffer_that_only_the_reference_has_stops_no_recheck():
    rates = torch.rand(32)
    port, model = mlp().bfloat16(), mlp()
    port[1] = nets.Function(lambda x: (x * rates).to(x.dtype))
    model[1] = nets.Function(lambda x: (x * model[1].rates).to(x.dtype))
    model[1].register_buffer("rates", rates)
    assert "rechecked in float32, where" in str(tm.compare_models(port, model, X))
    port[3].approximate = "tanh"
    assert tm.compare_models(port, model, X).faulty == ["3"]


def test_a_cast_to_half_precision_hides_no_fault():
    def through_half(approximate):
        return with_activation(
            lambda x: nn.functional.gelu(x.bfloat16(), approximate=approximate).to(x.dtype)
        )

    assert tm.compare_models(through_half("none"), mlp(), X).ok
    assert tm.compare_models(through_half("tanh"), mlp(), X).faulty == ["1"]


def test_an_overflow_is_not_excused():
    model = nn.Sequential(nn.Linear(32, 8), nets.Function(lambda x: x * 1e6))
    port = copy.deepcopy(model).half()
    assert tm.compare_models(port, model, X).first_divergence == "1"
    report = tm.compare_models(port, model, X, recheck="float32")
    assert report.faulty == ["1"] and "overflowed float16" in str(report)


def test_a_model_need_not_be_copyable_and_is_left_as_it_was():
    port = with_activation(nn.GELU("tanh"))
    port.lock = threading.Lock()
    port.register_buffer("calls", torch.zeros((), dtype=torch.bfloat16))
    port[0].forward = lambda x: nn.functional.linear(x, port[0].weight, port[0].bias + port.calls)
    port[2].register_forward_pre_hook(lambda *_: setattr(port, "calls", port.calls + 1))
    before, weight = copy.deepcopy(port.state_dict()), port[0].weight
    assert tm.compare_models(port, mlp(), X).first_divergence == "1"
    tm.assert_equal(port.state_dict(), before)
    assert port[0].weight is weight and not port._forward_hooks and not port._forward_pre_hooks
    assert torch.backends.cudnn.allow_tf32


def test_few_float32_weights_exist_at_a_time():
    alive, counts = weakref.WeakSet(), []

    class Spy(nn.Linear):
        def forward(self, x):
            weight = self.weight
            if weight.dtype == torch.float32:
                alive.add(weight)
                counts.append(len(alive))
            return x @ weight

    model = nn.Sequential(*(Spy(32, 32) for _ in range(8)))
    tm.compare_models(copy.deepcopy(model).bfloat16(), model.double(), X)
    assert set(counts) == {1}


def test_both_sides_may_share_modules_and_outlive_an_interrupt():
    def interrupted(x):
        if x.dtype == torch.float32:
            raise KeyboardInterrupt
        return nn.functional.gelu(x) * 1.01

    model, x = mlp().bfloat16(), X.bfloat16()
    port, tables = nn.Sequential(*model), [vars(layer).copy() for layer in model]
    assert tm.compare_models(model, model, x, recheck="float32").ok
    port[1] = nn.GELU("tanh")
    assert tm.compare_models(port, model, x).first_divergence == "1"
    port[1] = nets.Function(interrupted)
    with pytest.raises(KeyboardInterrupt):
        tm.compare_models(port, model, x)
    for layer, table in zip(model, tables, strict=True):
        assert all(vars(layer)[key] is value for key, value in table.items())
        assert not layer._forward_hooks and not layer._forward_pre_hooks


def half_only(x):
    if x.dtype != torch.bfloat16:
        raise TypeError("this kernel takes bfloat16")
    return nn.functional.gelu(x)


def by_pointer(x):
    """Keeps the upper half of each float32, as a kernel that computes in bfloat16 might."""
    out = nn.functional.gelu(x).float()
    for at in range(out.numel()):
        ctypes.memset(out.data_ptr() + 4 * at, 0, 2)
    return out.to(x.dtype)


@torch.library.custom_op("tensormatch_tests::gelu", mutates_args=())
def registered(x: torch.Tensor) -> torch.Tensor:
    return nn.functional.gelu(x.bfloat16()).to(x.dtype)


@pytest.mark.parametrize(
    ("activation", "why"),
    [
        (half_only, "it raised TypeError: this kernel takes bfloat16"),
        (by_pointer, "1: a custom kernel runs there"),
        (registered, "1: a custom kernel runs there"),
        (lambda x: nn.functional.gelu(x) * (x.itemsize == 2), "compute something else"),
    ],
)
def test_a_correct_kernel_for_half_precision_passes(activation, why):
    port = with_activation(activation)
    unchecked(tm.compare_models(port, mlp(), X), why)
    assert port[0].weight.dtype == torch.bfloat16


def test_autocast_hides_no_fault():
    class Autocast(nn.Sequential):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x)

    port = Autocast(*mlp())
    assert "rechecked in float32, where" in str(tm.compare_models(port, mlp(), X))
    port[3].approximate = "tanh"
    assert tm.compare_models(port, mlp(), X).first_divergence == "3"


def test_weights_follow_their_renamed_modules():
    port, model = nets.scaled(mlp(), "2", 1.01).bfloat16(), nn.Sequential()
    model.add_module("net", mlp())
    report = tm.compare_models(port, model, X, rename_keys={r"^(\d)$": r"net.\1"})
    assert report.first_divergence == "net.2"


def test_a_custom_kernel_excuses_no_other_layer():
    port = with_activation(lambda x: nn.functional.gelu(x) if x.data_ptr() else x)
    port[3].approximate = "tanh"
    assert tm.compare_models(port, mlp(), X).first_divergence == "3"


class Scaled(nn.Module):
    def __init__(self, linear, folded):
        super().__init__()
        self.factor = 1 if folded else 0.3
        self.weight = nn.Parameter(linear.weight.detach() * (0.3 / self.factor))

    def forward(self, x):
        return x @ self.weight * self.factor


def test_weights_that_were_rounded_in_another_form_are_no_fault():
    port, model = (nn.Sequential(Scaled(mlp()[0], folded)) for folded in (True, False))
    unchecked(tm.compare_models(port.bfloat16(), model, X), "could not be rounded alike")
    # By way of float16, a few values round to another bfloat16.
    unchecked(tm.compare_models(mlp().half(), mlp().bfloat16(), X), "could not be rounded alike")


class Gated(nn.Module):
    def __init__(self, fused, approximate="none"):
        super().__init__()
        halves = [layer.weight.detach() for layer in mlp()[::2]]
        self.parts = nn.ParameterList([torch.cat(halves)] if fused else halves)
        self.approximate = approximate

    def forward(self, x):
        gate, value = (x @ torch.cat(list(self.parts)).T).chunk(2, -1)
        return nn.functional.gelu(gate, approximate=self.approximate) * value


def test_fused_weights_hide_no_fault():
    model = nn.Sequential(Gated(False))
    assert "rechecked in float32, where" in str(
        tm.compare_models(nn.Sequential(Gated(True)).bfloat16(), model, X)
    )
    port = nn.Sequential(Gated(True, "tanh")).bfloat16()
    assert tm.compare_models(port, model, X).first_divergence == "0"


def test_a_given_criterion_is_the_whole_verdict():
    port = with_activation(nn.GELU("tanh"))
    for options in ({"rtol": 0.05, "atol": 0.05}, {"max_rel_l2": 0.05}):
        report = tm.compare_models(port, mlp(), X, **options)
        assert report.ok and "within tolerance" in str(report)
    off = with_activation(lambda x: nn.functional.gelu(x) * 1.002)
    ulps = {"1": {"max_ulp": 2}}
    assert tm.compare_models(off, mlp().bfloat16(), X.bfloat16(), overrides=ulps).ok
    report = tm.compare_models(port, mlp(), X, overrides={"3": {"max_rel_l2": 0.05}})
    assert report.first_divergence == "1"


def test_a_recording_cannot_be_rechecked():
    port, recording = mlp().bfloat16(), tm.record(mlp(), X)
    unchecked(tm.compare_models(port, recording, X), "takes two PyTorch modules")


def test_recurrent_and_attention_layers_read_their_weights_in_their_own_ways():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = nn.Sequential(layer, nn.LSTM(32, 32)).eval()
    port = copy.deepcopy(model).bfloat16()
    assert "rechecked in float32, where" in str(tm.compare_models(port, model, X[None]))
    assert port(X[None].bfloat16())[0].dtype == torch.bfloat16


def test_autocast_is_rechecked_with_its_weights_as_they_are():
    port, model, tokens = decoder.models()
    for each in port, model:
        each.get_submodule("layers.2" if each is port else "blocks.2").register_buffer(
            "unused", torch.randn(4)
        )
    port.forward = torch.autocast("cpu", torch.bfloat16)(port.forward)
    port.layers[2].scale = 1.0  # A doubt makes the reference run in bfloat16 too.
    assert tm.compare_models(port, model, tokens).faulty == ["blocks.2.attn"]


def canceling():
    """A layer with one channel whose terms cancel, on tokens that have much in common."""
    torch.manual_seed(0)
    model, common = nn.Sequential(nn.Linear(256, 64, bias=False)), torch.randn(256)
    weight = model[0].weight.data
    weight[:8] -= torch.outer(weight[:8] @ common, common) / (common @ common)
    return model, (common + torch.randn(64, 256) / 64).bfloat16()


def test_a_port_may_have_the_weights_that_the_reference_has_rounded():
    port, x = canceling()
    model = copy.deepcopy(port).bfloat16()
    assert tm.compare_models(port, model, x).ok
    port[0].weight.data[20] *= 1.05
    assert tm.compare_models(port, model, x).faulty == ["0"]


def test_a_channel_that_cancels_is_no_fault_against_a_recording():
    model, x = canceling()
    model[0].weight.data[:8] *= 6
    port, recording = copy.deepcopy(model).bfloat16(), tm.record(model, x.float())
    assert tm.compare_models(port, recording, x).ok
    port[0].weight.data[20] *= 1.1
    assert tm.compare_models(port, recording, x).faulty == ["0"]


def test_a_deep_fault_does_not_hide_in_the_noise_that_has_built_up_against_a_recording():
    torch.manual_seed(0)
    model, norm = nn.Sequential(), nn.BatchNorm1d(128, track_running_stats=False)
    for _ in range(12):
        model.extend([nn.Linear(128, 128, bias=False), copy.deepcopy(norm), nn.ReLU()])
    x, factors = torch.randn(64, 128), torch.ones(64, 1).bfloat16()
    port, recording = copy.deepcopy(model).bfloat16(), tm.record(model, x)
    assert tm.compare_models(port, recording, x.bfloat16()).ok
    factors[5] = 1.1
    port[30].register_forward_hook(lambda _, __, y: y * factors)
    assert tm.compare_models(port, recording, x.bfloat16()).faulty == ["30"]


class Positioned(nn.Module):
    in_place = False

    def __init__(self):
        super().__init__()
        self.drop, self.fc = nn.Dropout(), nn.Linear(32, 32)
        self.positions = nn.Parameter(torch.randn(16, 32) / 16)

    def forward(self, x):
        same = self.drop(x)
        moved = same.add_(self.positions) if self.in_place else same + self.positions
        return x + self.fc(moved)


def test_a_write_through_an_alias_counts_against_a_recording():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), Positioned(), nn.Linear(32, 32)).eval()
    port, recording = copy.deepcopy(model).bfloat16(), tm.record(model, X)
    port[1].in_place = True
    assert tm.compare_models(port, recording, X).faulty == ["1"]
    model[1].in_place = True
    assert tm.compare_models(port, tm.record(model, X), X).ok
