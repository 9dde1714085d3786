"""A new module's ones and zeros hide no fault, and varying them fails no right module."""

import equinox as eqx
import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensormatch as tm

N = 16
ROWS = {"x": "R N"}, {"R": [8], "N": [N]}


class Port(nn.Module):
    def __init__(self, compute, **constants):
        super().__init__()
        self.compute = compute
        for name, value in constants.items():
            setattr(self, name, nn.Parameter(torch.full((N,), float(value))))

    def forward(self, x):
        return self.compute(F.layer_norm(x.float(), (N,)), self).to(x.dtype)


def clue(*args, **options):
    with pytest.raises(tm.MismatchError) as caught:
        tm.check_kernel(*args, **options)
    return caught.value.report.clues[0]


@pytest.mark.parametrize(
    ("compute", "constants", "name"),
    [
        (lambda y, m: y * m.weight, {"weight": 1, "bias": 0}, "bias"),
        (lambda y, m: y + m.beta, {"beta": 0, "gamma": 1}, "gamma"),
        (lambda y, m: y * m.weight[0] + m.bias, {"weight": 1, "bias": 0}, "weight"),
        (lambda y, m: y * (1 + m.weight), {"weight": 0, "bias": 0}, "bias"),
        (lambda y, m: y * m.weight - m.bias, {"weight": 1, "bias": 0, "extra": 0}, "bias"),
    ],
)
def test_a_fault_behind_a_constant_weight_is_found(compute, constants, name):
    kernel, reference = Port(compute, **constants), nn.LayerNorm(N)
    assert clue(kernel, reference, *ROWS).input == name
    assert not reference.bias.any()
    assert all((getattr(kernel, name) == value).all() for name, value in constants.items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("compute", "constants"),
    [
        (lambda y, m: y * m.gamma + m.beta, {"beta": 0, "gamma": 1}),
        (lambda y, m: y * (1 + m.weight.float()) + m.bias, {"weight": 0, "bias": 0}),
        (lambda y, m: y * (1 + m.gamma.float()) + m.beta, {"beta": 0, "gamma": 0}),
        (lambda y, m: y * m.packed + m.bias, {"weight": 1, "bias": 0, "packed": 1}),
    ],
)
def test_a_port_may_store_its_weights_in_another_way(compute, constants, dtype):
    assert tm.check_kernel(Port(compute, **constants), nn.LayerNorm(N), *ROWS, dtype=dtype).ok


def test_two_norms_are_told_apart_only_by_their_names():
    reference = Port(lambda y, m: (y * m.a).tanh() * m.b, a=1, b=1)
    assert tm.check_kernel(Port(lambda y, m: (y * m.d).tanh() * m.c, c=1, d=1), reference, *ROWS).ok
    assert clue(Port(lambda y, m: (y * m.a).tanh() * m.a, a=1, b=1), reference, *ROWS).input == "a"


def test_new_running_statistics_vary_too():
    class Uncentered(nn.BatchNorm1d):
        def forward(self, x):
            return x * (self.running_var + self.eps).rsqrt() * self.weight + self.bias

    assert clue(Uncentered(N).eval(), nn.BatchNorm1d(N).eval(), *ROWS).input == "running_mean"


def test_the_constants_of_a_pytree_vary():
    class Unbiased(eqx.nn.LayerNorm):
        def __call__(self, x):
            return jax.nn.standardize(x, epsilon=self.eps, algorithm="stable") * self.weight

    setup = {"inputs": {"x": "N"}, "sizes": {"N": [N]}, "backend": "jax"}
    assert clue(Unbiased(N), eqx.nn.LayerNorm(N), **setup).input == "bias"


def test_a_function_shares_the_weights_that_it_takes_from_a_module():
    norm = nn.LayerNorm(N)
    weight, bias = norm.weight, norm.bias.detach().clone()

    def unbiased(x, weight, bias):
        return F.layer_norm(x, (N,), weight)

    assert tm.check_kernel(lambda x: F.layer_norm(x, (N,), norm.weight, norm.bias), norm, *ROWS).ok
    assert tm.check_kernel(lambda x: F.layer_norm(x, (N,), norm.weight, bias), norm, *ROWS).ok
    assert clue(lambda x: unbiased(x, norm.weight, norm.bias), norm, *ROWS).input == "bias"
    port = Port(lambda y, m: y * m.weight, weight=1, bias=0)
    assert (
        clue(port, lambda x: F.layer_norm(x, (N,), port.weight, port.bias), *ROWS).input == "bias"
    )
    assert norm.weight is weight and (weight == 1).all()
