"""A new module's ones and zeros hide no fault, and varying them fails no right module."""

from copy import deepcopy
from functools import cache, partial

import equinox as eqx
import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensormatch as tm

N = 16
ROWS = {"x": "R N"}, {"R": [8], "N": [N]}
QUIET = pytest.mark.filterwarnings("ignore::tensormatch.WeakCheckWarning")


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
@QUIET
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


@QUIET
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


def test_a_function_may_hold_the_weights_themselves():
    norm = nn.LayerNorm(N)

    def fused(x, weight, bias, stride=1):
        return F.layer_norm(x, (N,), weight[torch.arange(N) * stride], bias)

    right = partial(fused, weight=norm.weight, bias=norm.bias)
    assert tm.check_kernel(right, norm, *ROWS).ok
    assert clue(partial(right, stride=0), norm, *ROWS).input == "weight"
    assert (norm.weight == 1).all()


@QUIET
def test_either_side_may_compute_from_a_copy():
    norm = nn.LayerNorm(N)
    packed = cache(lambda weight: weight.detach().clone())

    def kernel(x):
        return F.layer_norm(x, norm.weight.shape, packed(norm.weight), norm.bias)

    assert tm.check_kernel(kernel, norm, *ROWS).ok
    port = Port(lambda y, m: y * m.packed, weight=1, packed=1)
    assert tm.check_kernel(port, lambda x: F.layer_norm(x, (N,), port.weight), *ROWS).ok


def test_a_function_leaves_the_module_as_it_was():
    lstm, norm = nn.LSTM(N, N), nn.BatchNorm1d(N)
    nn.init.zeros_(lstm.bias_ih_l0)
    for module in (lstm, norm):
        before = deepcopy(module.state_dict())
        assert tm.check_kernel(lambda x, module=module: module(x), module, *ROWS).ok
        tm.assert_equal(module.state_dict(), before)
    assert not lstm._flat_weights[2].any()


def test_running_statistics_vary_in_a_module_without_parameters():
    class Unscaled(nn.BatchNorm1d):
        def forward(self, x):
            return (x - self.running_mean) * (1 + self.eps) ** -0.5

    kernel, reference = (norm(N, affine=False).eval() for norm in (Unscaled, nn.BatchNorm1d))
    assert clue(kernel, reference, *ROWS).input == "running_var"


def test_a_lazy_module_is_built_by_its_first_run():
    lazy = nn.Sequential(nn.LayerNorm(N), nn.LazyLinear(4))
    assert tm.check_kernel(lambda x: lazy(x), lazy, *ROWS).ok


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.norm = attend, nn.LayerNorm(N)
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(0.02 * torch.randn(3, N, N, generator=generator))
        self.bias = nn.Parameter(torch.zeros(3, 1, N))

    def forward(self, x):
        return self.attend(*(self.norm(x) @ self.weight + self.bias)[:, None, None])


def test_random_biases_fail_no_fused_attention_and_excuse_no_gradient():
    def plain(q, k, v):
        return (q @ k.mT / N**0.5).softmax(-1) @ v

    class Unweighted(nn.LayerNorm):  # Its backward pass forgets the weight.
        def forward(self, x):
            y = F.layer_norm(x, (N,))
            return y.detach() * self.weight + self.bias + (y - y.detach())

    kernel, reference = Attention(F.scaled_dot_product_attention), Attention(plain)
    setup = {"dtype": "bfloat16", "grad": True, "seed": 5}
    assert tm.check_kernel(kernel, reference, *ROWS, **setup).ok
    kernel.norm = Unweighted(N)
    assert clue(kernel, reference, *ROWS, **setup).input == "norm.weight"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gradients_of_borrowed_parameters_are_compared(dtype):
    norm = nn.LayerNorm(N)

    def fused(x, factor=1):
        weight = norm.weight.detach() + factor * (norm.weight - norm.weight.detach())
        return F.layer_norm(x.float(), (N,), weight, norm.bias).to(x.dtype)

    setup = {"dtype": dtype, "grad": True}
    for order in (1, -1):
        assert tm.check_kernel(*(fused, norm)[::order], *ROWS, **setup).ok
        assert clue(*(partial(fused, factor=1.1), norm)[::order], *ROWS, **setup).input == "weight"
    assert norm.weight.grad is None


def test_a_function_owes_a_gradient_to_each_parameter_that_it_computes_from():
    linear = nn.Linear(N, N)
    copy = linear.weight.detach().clone()

    def frozen(x):
        return F.linear(x, linear.weight.detach(), linear.bias)

    def packed(x):
        return F.linear(x, copy.view(linear.weight.shape), linear.bias)

    assert clue(frozen, linear, *ROWS, grad=True).input == "weight"
    assert tm.check_kernel(linear, frozen, *ROWS, grad=True).ok
    assert tm.check_kernel(packed, linear, *ROWS, grad=True).ok
    linear.weight.requires_grad_(False)
    assert tm.check_kernel(frozen, linear, *ROWS, grad=True).ok


def test_a_function_without_any_gradient_is_told_so():
    table, ids = nn.Embedding(9, 4), {"ids": torch.arange(5)}
    copy = table.weight.detach().clone()
    with pytest.raises(tm.MismatchError, match="no output of the kernel requires grad"):
        tm.check_kernel(lambda ids: table.weight.detach()[ids], table, ids, grad=True)
    with pytest.raises(tm.Error, match="no gradient to compare"):
        tm.check_kernel(lambda ids: copy[ids], table, ids, grad=True)


def test_a_reference_function_shares_constants_where_gradients_are_checked():
    port = Port(lambda y, m: y * m.weight[0], weight=1)
    port.weight.requires_grad_(False)
    assert (
        clue(port, lambda x: F.layer_norm(x, (N,), port.weight), *ROWS, grad=True).input == "weight"
    )


@pytest.mark.filterwarnings("error::tensormatch.WeakCheckWarning")
def test_a_constant_that_only_the_reference_reads_is_warned_of():
    norm, training = nn.LayerNorm(N), nn.BatchNorm1d(N)
    unbiased = Port(lambda y, m: y * m.weight, weight=1)
    for kernel in (unbiased, lambda x: F.layer_norm(x, (N,), norm.weight)):
        with pytest.warns(tm.WeakCheckWarning, match="the reference's bias is all 0"):
            tm.check_kernel(kernel, norm, *ROWS)
    tm.check_kernel(lambda x: F.layer_norm(x, (N,)), norm, *ROWS)
    tm.check_kernel(
        lambda x: F.batch_norm(x, None, None, training.weight, training.bias, True), training, *ROWS
    )


@pytest.mark.filterwarnings("error::tensormatch.WeakCheckWarning")
def test_a_scalar_weight_varies_unless_something_may_be_computed_from_it():
    class Fixed(nn.PReLU):
        def forward(self, x):
            return F.leaky_relu(x, 0.25)

    class Greater(nn.PReLU):  # It is right for slopes up to 1.
        def forward(self, x):
            return torch.maximum(x, x * self.weight)

    class Stepped(nn.PReLU):
        def __init__(self, packed):
            super().__init__()
            codes = torch.arange(N, dtype=torch.int8)
            self.values = nn.Parameter(codes if packed else codes / 4, requires_grad=False)

        def forward(self, x):
            return x * (
                self.values if self.values.is_floating_point() else self.values * self.weight
            )

    assert clue(Fixed(), nn.PReLU(), *ROWS).input == "weight"
    assert tm.check_kernel(Greater(init=0.99), nn.PReLU(init=0.99), *ROWS).ok
    assert tm.check_kernel(Stepped(packed=True), Stepped(packed=False), *ROWS).ok
    cached = Greater()
    cached.slope = cached.weight.item()
    cached.forward = lambda x: F.leaky_relu(x, cached.slope)
    with pytest.warns(tm.WeakCheckWarning):
        assert tm.check_kernel(cached, nn.PReLU(), *ROWS).ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_function_has_to_update_the_statistics_that_it_takes_as_the_module_does(dtype):
    norm = nn.BatchNorm1d(N)

    def fused(x, momentum=0.1):
        weights = norm.running_mean, norm.running_var, norm.weight, norm.bias
        return F.batch_norm(x, *weights, True, momentum)

    assert tm.check_kernel(fused, norm, *ROWS, dtype=dtype).ok
    for momentum in (0.9, 0.0):
        with pytest.raises(tm.MismatchError, match="running_mean"):
            tm.check_kernel(partial(fused, momentum=momentum), norm, *ROWS, dtype=dtype)
    assert not norm.running_mean.any()
