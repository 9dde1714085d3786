"""TF32 neither excuses a fault nor passes for one. Without a GPU, a stand-in obeys its switch."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from models import nets
from torch import nn

import tensormatch as tm
from tensormatch.kernels.running.torch_tf32 import without_tf32

backends = torch.backends
SETUP = {"x": "B 64 W", "w": "64 64 3"}, {"B": [4], "W": [64]}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def convolution(x, w):
    if x.is_cpu and x.dtype is torch.float32 and backends.cudnn.allow_tf32:
        x, w = x.half().float(), w.half().float()
    return F.conv1d(x, w)


def switches():
    scopes = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul
    scopes += backends.mkldnn.conv, backends.mkldnn.matmul
    return [scope.fp32_precision for scope in scopes]


@pytest.fixture
def restored():
    yield
    torch.set_float32_matmul_precision("highest")
    for scope in backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv:
        scope.fp32_precision = "none"


@pytest.mark.parametrize("device", DEVICES)
def test_the_default_of_cudnn_excuses_no_kernel(device):
    assert tm.check_kernel(convolution, convolution, *SETUP, device=device).ok
    for wrong in (
        lambda x, w: convolution(x, w) * 1.0001,
        lambda x, w: convolution(x.half().float(), w),
    ):
        with pytest.raises(tm.MismatchError):
            tm.check_kernel(wrong, convolution, *SETUP, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_port_is_not_blamed_for_it(device):
    class Convolution(nn.Conv1d):
        def forward(self, x):
            return convolution(x, self.weight)

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv1d(64, 64, 3, bias=False)), torch.randn(4, 64, 64)
    port = copy.deepcopy(model).to(device)
    port[0].__class__ = Convolution
    assert tm.compare_models(port, model, x).ok
    assert tm.compare_models(model, tm.record(port, x), x).ok
    assert tm.compare_models(nets.scaled(model, "0", 1.0001), port, x).faulty == ["0"]


def test_a_program_that_chooses_it_keeps_it_for_its_kernels(restored):
    torch.set_float32_matmul_precision("high")
    assert tm.check_kernel(lambda x, w: F.conv1d(x.half().float(), w), convolution, *SETUP).ok


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
    ],
)
def test_every_switch_can_be_read_and_is_put_back(choose, restored):
    choose()
    before = switches()
    with without_tf32():
        assert set(switches()) == {"ieee"} and torch.get_float32_matmul_precision() == "highest"
        assert not (backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)
    assert switches() == before and backends.cudnn.allow_tf32


def test_a_switch_still_follows_its_parent_afterward():
    with backends.flags(fp32_precision="tf32"), without_tf32():
        assert backends.cuda.matmul.fp32_precision == "ieee"
    assert backends.cuda.matmul.fp32_precision == "none"


def test_switches_that_pytorchs_test_helpers_froze(monkeypatch):
    monkeypatch.setitem(vars(backends.m), "__allow_nonbracketed_mutation_flag", False)
    assert tm.check_kernel(convolution, convolution, *SETUP).ok and backends.flags_frozen()


def test_jax_multiplies_in_full_unless_the_program_chooses():
    seen = set()

    def product(x):
        seen.add(jax.config.jax_default_matmul_precision)
        return x @ x.T

    setup = {"inputs": {"x": "R N"}, "sizes": {"R": [32], "N": [64]}, "backend": "jax"}
    assert tm.check_kernel(product, product, **setup).ok
    assert tm.compare_models(product, nets.chain(lambda x: x @ x.T), torch.randn(32, 64)).ok
    assert seen == {"highest"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert tm.check_kernel(product, lambda x: jnp.matmul(x, x.T), **setup).ok
    assert "tensorfloat32" in seen
