"""Modules, and the float64 run, in each backend."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

import tensormatch as tm

BATCH = {"x": "B 8"}, {"B": 12}


class Fused(nn.Module):
    def __init__(self, linear, detached=False):
        super().__init__()
        self.w, self.b = (nn.Parameter(p.detach().clone()) for p in linear.parameters())
        self.detached = detached

    def forward(self, x):
        return x @ self.w.T + (self.b.detach() if self.detached else self.b)


def test_a_module_runs_in_each_dtype_and_is_left_as_it_was():
    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    kernel, before = copy.deepcopy(reference), copy.deepcopy(reference.state_dict())
    weights = list(kernel.parameters())
    report = tm.check_kernel(kernel, reference, *BATCH, dtype=["bfloat16", "float32"], grad=True)
    assert "grad.0.weight" in [entry.path for entry in report.entries]
    assert "B=1 (ValueError" in str(report)
    for module in (kernel, reference):
        tm.assert_equal(module.state_dict(), before)
        assert module.training and all(weight.grad is None for weight in module.parameters())
    assert all(a is b for a, b in zip(weights, kernel.parameters(), strict=True))


def test_parameters_pair_by_their_values():
    linear = nn.Linear(8, 4)
    assert tm.check_kernel(Fused(linear).forward, linear, *BATCH, grad=True).ok
    with pytest.raises(tm.MismatchError) as caught:
        tm.check_kernel(Fused(linear, detached=True), linear, *BATCH, grad=True)
    clue = caught.value.report.clues[0]
    assert (clue.kind, clue.input) == ("gradient", "bias")
    with pytest.raises(tm.Error, match=r"only one module has a parameter for grad\.weight"):
        tm.check_kernel(Fused(nn.Linear(8, 4)), linear, *BATCH, grad=True)
    with pytest.raises(tm.MismatchError, match="different values in weight"):
        tm.check_kernel(nn.Linear(8, 4), linear, *BATCH)


def test_a_module_against_a_function():
    norm = nn.LayerNorm(8)
    report = tm.check_kernel(norm, lambda x: F.layer_norm(x, [8]), *BATCH, grad=True)
    assert report.gradients == ["x"]


@pytest.mark.parametrize(
    "make", [lambda: nnx.Linear(8, 4, rngs=nnx.Rngs(0)), lambda: eqx.nn.LayerNorm((3, 8))]
)
def test_a_module_of_jax_is_cast_and_differentiated(make):
    arguments = {"x": "3 8"}
    report = tm.check_kernel(make(), make(), arguments, backend="jax", dtype="bfloat16", grad=True)
    assert "bias" in report.gradients
    assert {entry.actual.dtype for entry in report.entries} == {"bfloat16"}


@pytest.mark.parametrize(
    ("backend", "single"),
    [
        ("torch", torch.Tensor.float),
        ("numpy", lambda x: x.astype(np.float32)),
        ("jax", lambda x: jax.jit(lambda y: y.astype(jnp.float32))(x)),
    ],
)
def test_the_reference_runs_in_float64_even_if_it_casts(backend, single):
    def reference(x):
        return (single(x) + 4096) - 4096

    report = tm.check_kernel(lambda x: x * 1, reference, {"x": "64"}, backend=backend)
    assert report.entries[0].max_abs < 1e-9


def test_a_jax_reference_that_cannot_be_traced():
    def reference(x):
        return x * 2 if x.sum() > 0 else x + x

    assert tm.check_kernel(lambda x: 2 * x, reference, {"x": "9"}, backend="jax").ok
    assert not jax.config.jax_enable_x64


def test_jax_loops_branches_and_custom_gradients_are_widened():
    @jax.jit
    def function(x):
        total = jax.lax.fori_loop(0, 3, lambda _, t: t + jax.nn.relu(x), jnp.zeros(4, jnp.float32))
        return jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, total.at[1].add(x[2]))

    assert tm.check_kernel(function, function, {"x": "4"}, backend="jax", grad=True).ok


def test_complex_and_float8_tensors():
    assert tm.check_kernel(torch.fft.rfft, torch.fft.rfft, {"x": "N"}, {"N": 24}, grad=True).ok
    widen = lambda x: x.float() * 2  # noqa: E731
    assert tm.check_kernel(widen, widen, {"x": "R N"}, {"R": 4, "N": 9}, dtype="float8_e4m3fn").ok
    phases = {"z": lambda N: torch.randn(N, dtype=torch.complex64)}
    assert tm.check_kernel(torch.square, lambda z: z * z, phases, {"N": 24}).ok
    with pytest.raises(tm.MismatchError):
        tm.check_kernel(lambda z: z * z.conj(), torch.square, phases, {"N": 24})


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    linear = nn.Linear(8, 4)
    assert tm.check_kernel(
        Fused(linear), linear, *BATCH, device="cuda", dtype="bfloat16", grad=True
    )
    with pytest.raises(tm.MismatchError, match="never written"):
        tm.check_kernel(torch.empty_like, torch.zeros_like, *BATCH, device="cuda")
