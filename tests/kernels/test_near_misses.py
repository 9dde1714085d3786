"""Faults that lie close to what rounding explains, and clues that chance would suggest."""

import pytest
import torch
import torch.nn.functional as F

import tensormatch as tm

ROWS = {"x": "R N"}, {"R": [16], "N": [100]}


def failure(*arguments, **options):
    with pytest.raises(tm.MismatchError) as caught:
        tm.check_kernel(*arguments, **options)
    return caught.value.report


def silu_with(spoil):
    """SiLU, whose float32 gradient goes through ``spoil`` before it is rounded."""

    def kernel(x):
        wide = x.float().clone()
        wide.register_hook(lambda gradient: spoil(gradient, x.detach()))
        return F.silu(wide).to(x.dtype)

    return kernel


def test_a_truncated_gradient_is_caught():
    def truncated(gradient, x):
        return (gradient.view(torch.int32) & -(2**16)).view(torch.float32)

    report = failure(silu_with(truncated), F.silu, *ROWS, dtype="bfloat16", grad=True)
    assert [clue.kind for clue in report.clues[:2]] == ["gradient", "precision"]


@pytest.mark.parametrize(("dtype", "factor"), [("bfloat16", 1.1), ("float32", 1.001)])
def test_large_values_give_a_well_conditioned_gradient_no_more_room(dtype, factor):
    kernel = silu_with(lambda gradient, x: torch.where(x > 20, gradient * factor, gradient))
    report = failure(kernel, F.silu, *ROWS, dtype=dtype, grad=True)
    assert [clue.kind for clue in report.clues[:2]] == ["gradient", "values"]


def test_a_backward_pass_may_read_a_rounded_logsumexp():
    def reference(x):
        return x.float().logsumexp(-1).to(x.dtype)

    sizes = {"R": [16], "N": [200]}
    assert tm.check_kernel(
        lambda x: x.logsumexp(-1), reference, ROWS[0], sizes, dtype="float16", grad=True
    )


def test_an_overflow_is_not_called_unwritten_or_ignored():
    report = failure(lambda x: x.exp() / x.exp().sum(-1, True), lambda x: x.softmax(-1), *ROWS)
    assert [clue.kind for clue in report.clues] == ["values"]
    assert "unwritten" not in [cause.kind for cause in report.entries[0].causes]


def test_a_rare_fault_gets_no_rule_of_sizes_from_luck():
    def kernel(x):
        return x[:, : max(x.shape[1] - 1, 1)].argmax(-1)

    report = failure(kernel, lambda x: x.argmax(-1), ROWS[0], {"R": [32], "N": 300})
    assert not any("multiple" in clue.text for clue in report.clues)


def test_truncation_is_caught_in_a_vector():
    def kernel(x):
        bits = F.silu(x.float()).view(torch.int32)
        return (bits & -(2**16)).view(torch.float32).to(x.dtype)

    report = failure(kernel, F.silu, {"x": "N"}, {"N": [500]}, dtype="bfloat16")
    assert report.clues[0].kind == "precision"
    assert "truncated to bfloat16" in report.smallest.detail


@pytest.mark.parametrize("factor", [0.9975, 0.9992])
def test_a_factor_near_one_is_not_taken_for_rounding(factor):
    def norm(x, factor=1.0):
        return (F.normalize(x.float()) * factor).to(x.dtype)

    setup = {"inputs": {"x": "R N"}, "sizes": {"R": [64], "N": [256]}, "dtype": "bfloat16"}
    report = failure(lambda x: norm(x, factor), norm, **setup)
    assert "a slightly wrong factor" in report.clues[0].text
    assert "rounded" not in [cause.kind for cause in report.entries[0].causes]


def softmax_with_a_padded_peak(x):
    powers = (x - F.pad(x, (0, -x.shape[1] % 32)).amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def softmax_without_its_corner(x):
    out = x.softmax(-1)
    out[len(x) // 8 * 8 :, x.shape[1] // 32 * 32 :] = 0
    return out


def softmax_with_a_slow_path(x):
    out = x.softmax(-1)
    if not x.is_contiguous():
        out[:, x.shape[1] // 32 * 32 :] = 0
    return out


@pytest.mark.parametrize(
    ("kernel", "kinds"),
    [
        (softmax_with_a_padded_peak, {"size", "values"}),
        (softmax_without_its_corner, {"size"}),
        (softmax_with_a_slow_path, {"size", "layout"}),
    ],
)
def test_a_fault_that_needs_a_partial_tile_and_something_else(kernel, kinds):
    report = failure(kernel, lambda x: x.softmax(-1), {"x": "R N"}, {"R": 16, "N": 128})
    assert {clue.kind for clue in report.clues[:2]} == kinds
    assert any("only when N is a multiple of 32" in clue.text for clue in report.clues)


def test_a_refusal_along_one_axis_leaves_the_partial_tile_of_another():
    def kernel(x):
        assert len(x) % 16 == 0
        return softmax_with_a_padded_peak(x)

    report = failure(kernel, lambda x: x.softmax(-1), {"x": "R N"}, {"R": 16, "N": 128})
    assert report.telling.sizes == {"R": 16, "N": 127}


def test_a_reference_may_fail_where_all_sizes_are_odd():
    def in_pairs(x):
        return x.reshape(-1, 2).sum(-1)

    report = tm.check_kernel(in_pairs, in_pairs, {"x": "R N"}, {"R": 16, "N": 32})
    assert "skipped  R=15 N=31" in str(report)


@pytest.mark.parametrize("alignment", [2, 8, 16, 64])
def test_a_kernel_that_needs_aligned_sizes_is_tried_at_others(alignment):
    def kernel(x, tile=128):
        assert x.shape[1] % alignment == 0
        return x[:, : x.shape[1] // tile * tile].sum(1)

    setup = lambda x: x.sum(1), {"x": "R N"}, {"R": 4, "N": 256}
    assert "N is a multiple of 128" in failure(kernel, *setup).clues[0].text
    assert tm.check_kernel(lambda x: kernel(x, 1), *setup).runs <= 60


def test_a_kernel_that_takes_one_size_only_is_a_weak_check():
    def kernel(x):
        assert x.shape[1] == 128
        return x * 2

    with pytest.warns(tm.WeakCheckWarning, match="every other size of N,"):
        tm.check_kernel(kernel, kernel, {"x": "R N"}, {"R": 4, "N": 128})


def test_listed_sizes_end_in_a_partial_tile_too():
    sizes = {"R": 16, "N": [128, 96, 77]}
    report = failure(softmax_with_a_padded_peak, lambda x: x.softmax(-1), {"x": "R N"}, sizes)
    assert report.telling.sizes == {"R": 15, "N": 77}


def test_a_plan_that_is_cached_by_shape_is_caught():
    plans = {}

    def kernel(x, lengths):
        return reference(x, plans.setdefault(x.shape, lengths.clone()))

    def reference(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)

    inputs = {"x": "R N", "lengths": lambda R, N: torch.randint(N + 1, (R,))}
    report = failure(kernel, reference, inputs, {"R": 16, "N": 32})
    assert "kept from an earlier call" in report.clues[0].text


def test_a_backward_pass_that_overwrites_its_upstream_gradient_is_a_weak_check():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, upstream: upstream.mul_(2))

    with pytest.warns(tm.WeakCheckWarning, match="overwrites its upstream gradient"):
        tm.check_kernel(Double.apply, lambda x: x * 2, *ROWS, grad=True)


def test_float8_codes_may_lean_only_by_a_rounded_scale():
    def codes(x, factor=1.0):
        scale = x.abs().max() / 448 * factor
        return (x / scale).to(torch.float8_e4m3fn)

    def reference(x):
        return codes(x.float())

    setup = {"inputs": {"x": "R N"}, "sizes": {"R": [4], "N": [32, 64]}, "dtype": "bfloat16"}
    assert tm.check_kernel(codes, reference, **setup).ok
    report = failure(lambda x: codes(x.float(), 1.03), reference, **setup)
    assert "too small on average" in report.clues[0].text


def test_chance_among_many_values_is_not_taken_for_a_tie():
    def two_passes(x):
        return (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, correction=0, keepdim=True) + 1e-5)

    def fused(x):
        return torch.nn.functional.layer_norm(x, x.shape[-1:])

    assert tm.check_kernel(fused, two_passes, {"x": "R N"}, {"R": [64], "N": [1024]}).ok


def steeper_at(x, index, factor):
    """``x``, with a gradient that is wrong by a factor in one place."""
    more = torch.zeros_like(x)
    more[index] = factor - 1
    return x + more * (x - x.detach())


def attention(q, k, v):
    weights = (q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1)
    return (weights @ v.float()).to(q.dtype)


HEADS = dict.fromkeys("qkv", "1 2 S 32"), {"S": [128]}


def test_what_cancels_in_float64_is_not_taken_for_a_tie():
    setup = {"dtype": "float16", "grad": True, "seed": 7}
    assert tm.check_kernel(F.scaled_dot_product_attention, attention, *HEADS, **setup).ok


def test_a_row_whose_upstream_gradient_cancels_by_chance_keeps_its_room():
    def wrong(q, k, v):
        return F.scaled_dot_product_attention(steeper_at(q, (0, 0, 70), 1.1), k, v)

    setup = {"dtype": "bfloat16", "grad": True}
    assert tm.check_kernel(F.scaled_dot_product_attention, attention, *HEADS, **setup).ok
    assert failure(wrong, attention, *HEADS, **setup).entries[0].path == "grad.q"


MAXIMA = [lambda x: x.amax(1), lambda x: x.max(1).values]


@pytest.mark.parametrize("reference", MAXIMA)
@pytest.mark.parametrize("kernel", MAXIMA)
def test_ties_in_some_rows_excuse_no_gradient_in_another(kernel, reference):
    setup = {"inputs": ROWS[0], "sizes": {"R": [256], "N": [16]}, "dtype": "bfloat16", "grad": True}
    assert tm.check_kernel(kernel, reference, **setup).ok
    report = failure(lambda x: kernel(steeper_at(x, 5, 1.3)), reference, **setup)
    assert report.entries[0].path == "grad.x"


@pytest.mark.parametrize("axis", [0, 1])
def test_any_of_a_hundred_tied_indices_is_right_and_no_other(axis):
    def first(x):
        return x.argmax(axis)

    def last(x):
        return x.shape[axis] - 1 - first(x.flip(axis))

    inputs = {"x": lambda: torch.randint(1, 9, (768, 16)).float().movedim(0, axis).contiguous()}
    assert tm.check_kernel(last, first, inputs).ok
    assert not failure(lambda x: torch.full_like(first(x), 3), first, inputs).ok
