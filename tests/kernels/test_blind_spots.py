"""Wrong kernels that only a look at more than the returned values catches."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch import nn

import tensormatch as tm

ROWS = {"x": "R N"}, {"R": [8], "N": [64]}


def failure(*args, **options):
    with pytest.raises(tm.MismatchError) as caught:
        tm.check_kernel(*args, **options)
    return caught.value.report


def test_a_rerun_of_the_typical_case_cannot_be_refused():
    calls = count()

    def once(x):
        assert next(calls) == 0
        return x * 2

    assert failure(once, lambda x: x * 2, *ROWS).clues[0].kind == "flaky"


def test_a_reference_that_is_far_off_excuses_no_kernel():
    def narrow_sums(x):
        return sum(x.abs().unbind(1))

    def sums(factor):
        return lambda x: (x.float().abs().sum(1) * factor).to(x.dtype)

    setup = {"inputs": {"x": "R N"}, "sizes": {"R": [8], "N": [600]}, "dtype": "bfloat16"}
    assert tm.check_kernel(sums(1), narrow_sums, **setup).ok
    with pytest.raises(tm.Error, match="the reference cannot be trusted: in bfloat16"):
        tm.check_kernel(sums(0.9), narrow_sums, **setup)


def test_an_index_between_tied_ones_is_not_one_of_them():
    def first(x):
        return x.argmax(1)

    def last(x):
        return x.shape[1] - 1 - x.flip(1).argmax(1)

    def beside(x):
        tied = (x == x.amax(1, keepdim=True)).sum(1) > 3
        return torch.where(tied, (first(x) + 1).clamp(max=first(x).max()), first(x))

    inputs = {"x": lambda R, N: torch.randint(1, 12, (R, N)).float()}
    assert tm.check_kernel(last, first, inputs, ROWS[1]).ok
    assert not failure(beside, first, inputs, ROWS[1]).ok


def test_the_path_for_inference_is_checked_with_grad_too():
    report = failure(lambda x: x * (2 if x.requires_grad else 3), lambda x: x * 2, *ROWS, grad=True)
    assert "this is with grad=False" in str(report)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_running_statistics_are_outputs(momentum):
    assert tm.check_kernel(nn.BatchNorm1d(64), nn.BatchNorm1d(64), *ROWS).ok
    report = failure(nn.BatchNorm1d(64, momentum=momentum), nn.BatchNorm1d(64), *ROWS)
    assert {entry.path for entry in report.entries if not entry.ok} == {
        "running_mean",
        "running_var",
    }


def test_a_module_may_not_spoil_its_weights():
    class Spoiling(nn.LayerNorm):
        def forward(self, x):
            result = super().forward(x)
            self.weight.data.zero_()
            return result

    assert failure(Spoiling(64), nn.LayerNorm(64), *ROWS).entries[0].path == "weight"


@dataclass(frozen=True)
class Metadata:
    scale: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Metadata, lambda held: held.scale),
        (lambda scale: SimpleNamespace(scale=scale), lambda held: held.scale),
        (lambda scale: OrderedDict(scale=scale), lambda held: held["scale"]),
        (np.array, torch.from_numpy),
    ],
)
def test_the_reference_never_sees_what_the_kernel_wrote_into_an_input(wrap, unwrap):
    def reference(x, held):
        return x * unwrap(held)

    def kernel(x, held):
        return x * unwrap(held).mul_(2)

    inputs = {"x": "R N", "held": lambda N: wrap([1.5] * N if wrap is np.array else torch.rand(N))}
    assert tm.check_kernel(reference, reference, inputs, ROWS[1]).ok
    assert not failure(kernel, reference, inputs, ROWS[1]).ok


def test_the_least_integer_is_a_result_like_any_other():
    def filled(value):
        return lambda x: torch.full((4,), value)

    assert not failure(filled(1 - 2**63), filled(-(2**63)), *ROWS).ok


def test_a_gradient_flows_back_through_an_overwritten_input():
    def adding(addend):
        def kernel(x, residual):
            residual.add_(addend(x))
            return x * 2

        return kernel

    reference, inputs = adding(lambda x: x), {"x": "R N", "residual": "R N"}
    setup = {"inputs": inputs, "sizes": ROWS[1], "grad": True, "mutates": "residual"}
    assert tm.check_kernel(adding(torch.clone), reference, **setup).ok
    assert failure(adding(torch.detach), reference, **setup).entries[0].path == "grad.x"


def test_an_input_that_requires_grad_has_its_gradient_checked():
    inputs = {"x": "R N", "decay": lambda N: torch.rand(N, requires_grad=True)}
    assert tm.check_kernel(lambda x, decay: decay * x, torch.mul, inputs, ROWS[1], grad=True).ok
    report = failure(lambda x, decay: x * decay.detach(), torch.mul, inputs, ROWS[1], grad=True)
    assert report.entries[0].path == "grad.decay"


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_mask_that_fills_most_of_a_result_excuses_nothing_beside_it(fill):
    masks = fill * (torch.arange(64) > 5), fill * (torch.arange(64) > 40)

    def scores(factor):
        return lambda x: x * factor + masks[0] + masks[1]

    assert tm.check_kernel(scores(1 + 1e-7), scores(1), *ROWS).ok
    assert not failure(scores(1.001), scores(1), *ROWS).ok


def test_a_reference_with_its_own_generator_excuses_no_kernel():
    generator = np.random.default_rng(0)

    def dropout(x):
        return x * (generator.random(x.shape) > 0.1)

    with pytest.raises(tm.Error, match="its runs differ"):
        tm.check_kernel(np.copy, dropout, *ROWS, backend="numpy")


def test_noise_that_differs_between_types_excuses_no_kernel():
    assert not failure(torch.clone, lambda x: x + 0.01 * x * torch.randn_like(x), *ROWS).ok


def torch_uniform(x):
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(1))


def jax_uniform(x):
    return jax.random.uniform(jax.random.key(1), x.shape, x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("backend", "uniform"),
    [
        ("torch", torch_uniform),
        ("torch", torch.rand_like),
        ("torch", lambda x: torch.empty_like(x).float().uniform_()),
        ("jax", jax_uniform),
    ],
)
def test_a_seeded_dropout_has_one_mask_in_every_type(backend, uniform, dtype):
    def dropout(factor):
        return lambda x: x * (uniform(x) > 0.25) * factor

    setup = {"backend": backend, "dtype": dtype}
    assert tm.check_kernel(dropout(1.25), dropout(1.25), *ROWS, **setup).ok
    assert not failure(dropout(1.125), dropout(1.25), *ROWS, **setup).ok


def test_a_mask_that_differs_between_types_excuses_no_kernel():
    def dropout(x):
        return x * (np.random.default_rng(0).random(x.shape, x.dtype) > 0.1)

    with pytest.raises(tm.Error, match="cannot be trusted"):
        tm.check_kernel(np.copy, dropout, *ROWS, backend="numpy")


@pytest.mark.parametrize(("backend", "xp"), [("torch", torch), ("numpy", np)])
def test_what_replaces_an_item_of_an_overwritten_container_is_compared(backend, xp):
    def update(decay, steps):
        def kernel(x, state):
            state["mean"] = decay * state["mean"] + x
            state["step"] += steps

        return kernel

    def in_place(x, state):
        state["mean"] *= 0.9
        state["mean"] += x
        state["step"] += 1

    inputs = {"x": "N", "state": lambda N, dtype: {"mean": xp.ones(N, dtype=dtype), "step": 0}}
    setup = {"inputs": inputs, "sizes": {"N": [64]}, "backend": backend, "mutates": "state"}
    assert tm.check_kernel(in_place, update(0.9, 1), **setup).ok
    assert failure(update(0.99, 1), update(0.9, 1), **setup).entries[0].path == "state.mean"
    assert failure(update(0.9, 0), update(0.9, 1), **setup).entries[0].path == "state.step"


@pytest.mark.parametrize(("backend", "xp"), [("torch", torch), ("numpy", np)])
def test_an_unwritten_bool_is_not_true(backend, xp):
    def mask(allocate):
        def kernel(x):
            masked = allocate(x.shape, dtype=xp.bool)
            masked[:, :4] = False
            return masked

        return kernel

    assert tm.check_kernel(mask(xp.ones), mask(xp.ones), *ROWS, backend=backend).ok
    assert "never written" in str(failure(mask(xp.empty), mask(xp.ones), *ROWS, backend=backend))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_fill_that_depends_on_the_type_is_no_rounding_error(dtype):
    def masked(x, start=40):
        return x.masked_fill(torch.arange(64) >= start, torch.finfo(x.dtype).min)

    assert tm.check_kernel(masked, masked, *ROWS, dtype=dtype).ok
    assert not failure(lambda x: masked(x * 1.1), masked, *ROWS, dtype=dtype).ok
    assert not failure(lambda x: masked(x, 41), masked, *ROWS, dtype=dtype).ok


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_either_of_two_tied_values_may_be_chosen_but_not_both(dtype):
    def first(x):
        return nn.functional.one_hot(x.argmax(1), x.shape[1]).to(dtype)

    inputs = {"x": lambda R, N: torch.randint(1, 40, (R, N)).float()}
    assert tm.check_kernel(lambda x: first(x.flip(1)).flip(1), first, inputs, ROWS[1]).ok
    assert not failure(lambda x: (x == x.amax(1, True)).to(dtype), first, inputs, ROWS[1]).ok


@pytest.mark.parametrize("reference", [lambda x: x.amax(1), lambda x: x.max(1).values])
def test_tied_maxima_may_share_a_gradient_but_not_each_get_all_of_it(reference):
    def to_all(x):
        return x.detach().amax(1) + ((x - x.detach()) * (x == x.amax(1, True))).sum(1)

    setup = {"inputs": ROWS[0], "sizes": {"R": [32], "N": [64]}, "dtype": "bfloat16", "grad": True}
    for right in (lambda x: x.amax(1), lambda x: x.flip(1).max(1).values):
        assert tm.check_kernel(right, reference, **setup).ok
    assert failure(to_all, reference, **setup).entries[0].path == "grad.x"


def test_a_tensor_that_is_saved_before_it_is_filled_excuses_no_gradient():
    def reference(x):
        return torch.rrelu(x, training=True)

    def steeper(x):
        y = reference(x)
        return y + 0.2 * (y - y.detach())

    assert tm.check_kernel(reference, reference, *ROWS, grad=True).ok
    assert not failure(steeper, reference, *ROWS, grad=True).ok


@pytest.mark.parametrize("steps", [8, 64])
def test_saved_logarithms_excuse_no_gradient(steps):
    def reference(x):
        scores = x.float().log_softmax(-1)[:, None]
        return torch.nn.functional.ctc_loss(scores, torch.tensor([[1, 2]]), [steps], [2]).to(
            x.dtype
        )

    def rounded(x):  # It keeps the log-probabilities in the input's type.
        scores = x.log_softmax(-1)[:, None].float()
        return torch.nn.functional.ctc_loss(scores, torch.tensor([[1, 2]]), [steps], [2]).to(
            x.dtype
        )

    def steep(x):
        loss = reference(x)
        return loss + 0.12 * (loss - loss.detach())

    setup = {"sizes": {"R": [steps], "N": [32]}, "dtype": "bfloat16", "grad": True}
    assert tm.check_kernel(rounded, reference, ROWS[0], **setup).ok
    with pytest.raises(tm.MismatchError, match="gradient of x"):
        tm.check_kernel(steep, reference, ROWS[0], **setup)
