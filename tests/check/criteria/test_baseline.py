"""The slice-wise criterion, as ``baseline=`` and as a `Rounding`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch.check.criteria.baseline import Rounding
from tensormatch.engine import cluster, scan


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def judged(actual, expected, baseline, **options):
    """The report's entry, once the quick verdict has agreed with it."""
    (entry,) = tm.compare(actual, expected, baseline=baseline, **options).entries
    assert tm.all_close(actual, expected, baseline=baseline, **options) is entry.ok
    return entry


def product(dtype, rows=1.0, columns=1.0, seed=0):
    """A product in another order, the exact one and the baseline. Line 0 is scaled."""
    a, b = randn(64, 256, seed=seed), randn(256, 64, seed=seed + 1000)
    a[0] *= rows
    b[:, 0] *= columns
    a, b = a.to(dtype), b.to(dtype)
    tiled = sum(a[:, k : k + 8].float() @ b[k : k + 8].float() for k in range(0, 256, 8))
    return tiled.to(dtype), a.double() @ b.double(), a @ b


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1e3, 1), (1, 1e3), (1e3, 1e3), (1e9, 1e6)])
def test_large_lines_hide_no_unwritten_rows(dtype, rows, columns):
    out, exact, baseline = product(dtype, rows, columns)
    assert judged(out, exact, baseline).margin.ratio < 0.7
    out[-8:, 1:] = 0
    entry = judged(out, exact, baseline)
    assert not entry.ok and entry.mismatched > 400
    assert [(w.axis, w.ranges) for w in entry.where if w.axis == 0] == [(0, [(56, 64)])]


@pytest.mark.parametrize("unwritten", [(0, 2, 63), (0, 3, 5), (1, 2, 5), (1, 3, 5), (1, 3, 63)])
def test_a_large_row_hides_no_row_of_its_batch_head_or_token(unwritten):
    exact = randn(4, 8, 64, 32).double()
    exact[0, 2, 5] *= 1e3
    out = exact.bfloat16()
    assert judged(out, exact, exact.bfloat16()).ok
    out[unwritten] = 0
    entry = judged(out, exact, exact.bfloat16())
    assert not entry.ok and entry.worst.at[:3] == unwritten and entry.mismatched <= 32


def test_the_failing_slice_is_named():
    out, exact, baseline = product(torch.bfloat16, rows=1e3)
    out[20:22] *= 1.05
    entry = judged(out, exact, baseline, names="token dim")
    assert entry.margin[1:5] == ("slice", 0, 20, 22)
    assert "L2 error of token 20:22" in entry.differences["values"]


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.bfloat16).min])
def test_the_fill_of_a_mask_hides_nothing(fill):
    future = torch.ones(64, 64, dtype=torch.bool).triu(1)
    out, exact, baseline = (x.masked_fill(future, fill) for x in product(torch.bfloat16))
    assert judged(out, exact, baseline).ok
    assert not judged(torch.where(future, out, out * 1.05), exact, baseline).ok
    assert not judged(torch.where(future, out * 0.9, out), exact, baseline).ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("padding", [0, 3, 20])
def test_masks_that_are_added_up_and_scaled_hide_nothing(dtype, padding):
    future = torch.ones(64, 64).triu(1)
    fills = -1e4 * (future + (torch.arange(64) >= 64 - padding))
    out, exact, baseline = ((x / 16 + fills.to(x.dtype)) * 0.7 for x in product(dtype))
    assert judged(out, exact, baseline).ok
    assert not judged(torch.where(fills < 0, out, out * 1.05), exact, baseline).ok
    assert not judged(torch.where(fills < 0, out * 1.05, out), exact, baseline).ok


def test_right_kernels_pass_on_every_seed():
    def softmax(a, b, order):
        return ((a[:, order] @ b[order]) * 4).softmax(-1)

    for seed in [*range(56), 74, 289, 782, 1080]:  # In the last, the baseline is lucky.
        a, b = randn(48, 128, seed=seed), randn(128, 40, seed=seed + 1000)
        a[3] *= 1 + 300 * (seed % 2)
        forward, backward = torch.arange(128), torch.arange(128).flip(0)
        for run in (
            softmax,
            lambda a, b, order: a[:, order] @ b[order],
            lambda a, b, order: a[0, order] @ b[order],
            lambda a, b, order: (a[0, order] * b[order, 0]).cumsum(0)[-1],
            lambda a, b, order: (a[:, order] @ b[order]).relu(),
        ):
            exact = run(a.double(), b.double(), forward)
            tm.assert_close(run(a, b, backward), exact, baseline=run(a, b, forward))


def test_a_pass_reports_its_margin():
    out, exact, baseline = product(torch.bfloat16)
    report = tm.compare({"y": out}, {"y": exact}, baseline={"y": baseline})
    assert "margin: in y, the " in str(report)
    assert 0.1 < report.to_dict()["entries"][0]["margin"]["ratio"] < 0.6


def test_a_wrong_baseline_is_refused_unless_it_is_not_trusted():
    out, exact, baseline = product(torch.bfloat16, rows=1e3)
    with pytest.raises(tm.Error, match="far more than bfloat16 rounding"):
        tm.compare(out, exact, baseline=baseline * 0.8)
    baseline[-1] = 0
    with pytest.raises(tm.Error, match="index 63 of axis 0"):
        tm.compare(out, exact, baseline=baseline)
    assert judged(out, exact, Rounding(baseline)).ok
    with pytest.warns(tm.WeakCheckWarning, match="zeros"):
        tm.assert_close(out, exact, baseline=Rounding(baseline * 0))


def test_a_pass_is_weak_if_most_values_overflow():
    exact = torch.linspace(1e5, 2e5, 64, dtype=torch.float64)
    exact[:8] = 100
    wrong = exact.where(exact == 100, 2 * exact).half()
    with pytest.warns(tm.WeakCheckWarning, match="overflow float16"):
        tm.assert_close(wrong, exact, baseline=exact.half())
    few = tm.compare(wrong, exact, baseline=exact.half(), mask=torch.arange(64) < 12)
    assert few.ok
    assert not few.entries[0].weak


def test_infinities_of_overflow_are_excused():
    exact = randn(32, 32).double() * 30_000
    baseline = exact.half()
    assert baseline.isinf().any() and judged(baseline.clone(), exact, baseline).ok
    out, place = baseline.clone(), exact.abs().argmin()
    out.view(-1)[place] = torch.inf
    assert judged(out, exact, baseline).margin.test == "nonfinite"
    assert judged(out.clone(), exact, Rounding(out)).ok
    with pytest.raises(tm.Error, match="cannot be trusted"):
        tm.compare(out, exact, baseline=out)


def test_truncation_is_biased():
    _, exact, baseline = product(torch.bfloat16)
    truncated = (exact.float().view(torch.int32) & -(2**16)).view(torch.float32).bfloat16()
    assert judged(truncated, exact, baseline).ok
    assert judged(truncated, exact, Rounding(baseline, bias=True)).margin.test == "bias"
    assert judged(baseline.clone(), exact, Rounding(baseline, bias=True)).ok
    by_row = (exact * (1 + 2**-9 * randn(64, 1).sign())).bfloat16()
    assert judged(by_row, exact, Rounding(baseline, bias=True)).ok


def test_further_yardsticks_and_floors():
    exact = randn(40, 50).double()
    out = (exact + 1e-4 * randn(40, 50, seed=1)).float()
    assert not judged(out, exact, Rounding()).ok
    for enough in (
        Rounding(nudged=[exact, exact + 1e-4 * randn(40, 50, seed=2)]),
        Rounding(unit=1e-4),
        Rounding(floor={"": 2e-4}),
        Rounding(typical=100.0),
    ):
        assert judged(out, exact, enough).ok


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_float64_of_any_size(scale):
    exact = randn(40, 50).double() * scale
    out = exact * (1 + 1e-12 * randn(40, 50, seed=1).double())
    baseline = exact * (1 + 1e-12 * randn(40, 50, seed=2).double())
    assert judged(out, exact, baseline).ok
    out[7] *= 1 + 1e-10
    assert judged(out, exact, baseline).margin[1:5] == ("slice", 0, 7, 8)


def test_outliers_and_masks_are_left_out_of_the_slices():
    out, exact, baseline = product(torch.bfloat16)
    out[3, 4] += 20
    assert not judged(out, exact, baseline).ok
    assert judged(out, exact, baseline, outliers=0.001, outlier_atol=30).ok
    assert not judged(out, exact, baseline, outliers=0.001, outlier_atol=10).ok
    assert judged(out, exact, baseline, mask=torch.arange(64) != 4).ok


@pytest.mark.parametrize("mask", [None, torch.arange(128) < 100])
def test_outliers_excuse_only_a_few_of_the_small_values(mask):
    exact, _ = beside_large_values("scattered", 1e3)
    baseline, is_small = exact.bfloat16(), exact.abs() < 4
    options = {"outliers": 1e-3, "outlier_atol": 1.0, "mask": mask}
    assert not judged(
        torch.where(is_small, baseline * 1.1, baseline), exact, baseline, **options
    ).ok
    for count, error, ok in [(5, 0.75, True), (40, 0.75, False), (1, 5.0, False)]:
        out = baseline.clone()
        out[40, 8 : 8 + count] += error
        assert judged(out, exact, baseline, **options).ok is ok


def test_a_long_axis_is_judged_in_bins():
    exact = randn(300_007).double()
    exact[:1000] *= 1e4
    out = exact.bfloat16()
    assert judged(out.clone(), exact, exact.bfloat16()).ok
    out[200_000:200_100] = 0
    margin = judged(out, exact, exact.bfloat16()).margin
    assert 199_900 <= margin.start <= 200_000 and 200_100 <= margin.stop <= 200_200


def test_sparse_tensors_and_executors_give_the_same_margin(monkeypatch):
    monkeypatch.setattr(cluster, "TASK", 1000)
    kept = randn(64, 64) > 0
    out, exact, baseline = (x * kept for x in product(torch.float32, rows=1e3))
    out[9] *= 1.001
    dense = judged(out, exact, baseline)
    sparse = judged(out.to_sparse(), exact.to_sparse(), baseline.to_sparse())
    with ThreadPoolExecutor(2) as executor:
        shared = judged(out, exact, baseline, executor=executor)
    assert not dense.ok and dense.margin == sparse.margin == shared.margin
    assert dense.mismatched == sparse.mismatched == shared.mismatched


def test_a_scale_is_found_under_the_slices():
    out, exact, baseline = product(torch.bfloat16, rows=1e3)
    causes = judged(out * 0.875, exact, baseline).causes
    assert [cause.kind for cause in causes if cause.verified] == ["scaled"]


def test_empty_tensors_pass_with_a_warning():
    with pytest.warns(tm.WeakCheckWarning, match="empty"):
        tm.assert_close(randn(5, 0, 3), randn(5, 0, 3), baseline=randn(5, 0, 3))


def test_integers_get_only_the_baselines_error():
    exact = np.arange(4000).reshape(40, 100)
    assert judged(exact + 1, exact, exact - 1).ok
    assert not judged(exact + (exact == 7), exact, exact.copy()).ok


@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.float32, 3000), (torch.float16, 300), (torch.bfloat16, 300)]
)
def test_a_large_row_does_not_excuse_a_baseline_that_is_half_unwritten(dtype, large):
    exact = torch.randn(2, 48, 40, generator=torch.Generator().manual_seed(0)).double()
    exact[0, 0] *= large
    baseline = exact.to(dtype)
    tm.assert_close(baseline.clone(), exact, baseline=baseline)
    baseline[1] = 0
    with pytest.raises(tm.Error, match="cannot be trusted"):
        tm.assert_close(baseline.clone(), exact, baseline=baseline)


def beside_large_values(layout, large):
    """Ordinary values with large ones among them, and where some ordinary ones lie."""
    if layout == "flattened":
        exact, place = randn(256, 64), (6_500,)
        exact[:, 3] *= large
        exact.view(-1)[place] = 1.5
        return exact.flatten().double(), place
    if layout == "diagonal":
        return (randn(96, 96) + randn(96, seed=1).diag() * large).double(), (40, slice(41, None))
    if layout == "scattered":
        is_large = randn(96, 128, seed=1) > 1
        is_large[40, 8:] = False
        return (randn(96, 128) * torch.where(is_large, large, 1)).double(), (40, slice(8, None))
    shape, loud, place = {
        "shared bin": ((17_000, 8), 100, 101),
        "most rows": ((64, 64), slice(40), 50),
        "same head": ((2, 2, 2, 512), (0, 0, 0), (0, 0, 1)),
    }[layout]
    exact = randn(*shape).double()
    exact[loud] *= large
    return exact, place


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("large", [100, 1e4, 1e8])
@pytest.mark.parametrize(
    "layout", ["flattened", "diagonal", "scattered", "shared bin", "most rows", "same head"]
)
def test_large_values_hide_nothing_wherever_they_lie(layout, large, dtype):
    exact, place = beside_large_values(layout, large)
    out = exact.to(dtype)
    assert judged(out, exact, exact.to(dtype)).ok
    out[place] = 0
    entry = judged(out, exact, exact.to(dtype))
    assert not entry.ok and out[entry.worst.at] == 0


@pytest.mark.parametrize("fill", [-100, -300])
@pytest.mark.parametrize("window", [3, 16])
def test_a_modest_fill_hides_nothing_in_a_window(fill, window):
    outside = (torch.arange(64)[:, None] - torch.arange(64)).abs() > window
    out, exact, baseline = (x / 16 + fill * outside for x in product(torch.bfloat16))
    assert judged(out, exact, baseline).ok
    assert not judged(torch.where(outside, out, out * 1.05), exact, baseline).ok


@pytest.mark.parametrize("given", ["dense", "sparse", "masked"])
@pytest.mark.parametrize("seed", range(4))
def test_small_values_count_among_as_many_large_ones(given, seed):
    kept, is_large = randn(200, 200, seed=seed + 10) > 2.3, randn(200, 200, seed=seed + 20) > 0
    exact = (randn(200, 200, seed=seed) * torch.where(is_large, 1e3, 1)).double()
    exact, mask = (exact, kept) if given == "masked" else (exact * kept, None)
    results = exact.bfloat16(), exact.bfloat16() * is_large, exact, exact.bfloat16()
    out, wrong, exact, baseline = (x.to_sparse() if given == "sparse" else x for x in results)
    assert judged(out, exact, baseline, mask=mask).ok
    assert not judged(wrong, exact, baseline, mask=mask).ok


def test_a_probability_may_round_to_one():
    labels = torch.eye(16, 500)
    for seed in range(20):
        logits = randn(16, 500, seed=seed) * 2 + 25 * labels * (randn(16, 1, seed=seed + 100) > 1)
        exact = logits.double().softmax(-1) - labels
        tm.assert_close(logits.log_softmax(-1).exp() - labels, exact, baseline=exact.float())


def test_the_small_values_of_a_cross_entropy_gradient_count():
    exact = (randn(16, 30_000).softmax(-1) - torch.eye(16, 30_000)).double()
    out = exact.bfloat16()
    assert judged(out, exact, exact.bfloat16()).ok
    out[3, 29_000:] = 0
    assert not judged(out, exact, exact.bfloat16()).ok


@pytest.mark.parametrize("seed", range(8))
def test_large_sums_that_cancel_keep_the_error_of_their_terms(seed):
    a, b = randn(4, 24, 128, seed=seed), randn(128, 64, seed=seed + 1000)
    a[randn(4, 24, seed=seed + 2000) > 1] *= 2000
    a, b = a.bfloat16(), b.bfloat16()
    parts = [x.float() @ y.float() for x, y in zip(a.chunk(4, -1), b.chunk(4), strict=True)]
    split = sum(part.bfloat16().float() for part in parts).bfloat16()
    exact = a.double() @ b.double()
    tm.assert_close(split, exact, baseline=exact.bfloat16())
    tm.assert_close(exact.bfloat16(), exact, baseline=split)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [4, 12])
def test_a_tail_that_fades_may_be_lost(scale, dtype):
    x = (randn(48, 200) * scale).to(dtype)
    exact = x.double().sigmoid()
    in_float32, in_dtype = (0.5 + 0.5 * (each / 2).tanh() for each in (x.float(), x))
    tm.assert_close(in_float32.to(dtype), exact, baseline=x.sigmoid())
    tm.assert_close(x.sigmoid(), exact, baseline=in_dtype)


def test_an_ordinary_tensor_takes_one_scan_of_each_result(monkeypatch):
    scanned, slice_sums = [], scan.slice_sums
    monkeypatch.setattr(scan, "slice_sums", lambda *given: scanned.append(1) or slice_sums(*given))
    for seed in range(20):
        out, exact, baseline = product(torch.bfloat16, seed=seed)
        tm.assert_close(out, exact, baseline=baseline)
        tm.assert_close(out.relu(), exact.relu(), baseline=baseline.relu())
    assert len(scanned) == 20 * 2 * 2


def test_a_baseline_for_zeros_may_hold_only_noise():
    zeros, noise = torch.zeros(40).double(), randn(40)
    tm.assert_close(noise.flip(0) * 1e-7, zeros, baseline=noise * 1e-7)
    with pytest.raises(tm.Error, match="expected is all zeros"):
        tm.assert_close(noise.flip(0), zeros, baseline=noise)
    q = torch.linalg.qr(randn(128, 64))[0]
    tm.assert_close(q.flip(0).T @ q.flip(0), q.double().T @ q.double(), baseline=q.T @ q)


@pytest.mark.parametrize("factor", [0.97, 1.02])
def test_a_baseline_that_shares_a_wrong_factor_is_refused(factor):
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    exact = a.double() @ b.double()
    with pytest.raises(tm.Error, match=f"cannot be trusted: it is {factor} x expected"):
        tm.assert_close(a @ b * factor, exact, baseline=a @ b * factor)
    a, b = (each.to(torch.float8_e4m3fn).float() for each in (a, b))
    assert tm.all_close(a @ b, exact, baseline=(b.T @ a.T).T)
