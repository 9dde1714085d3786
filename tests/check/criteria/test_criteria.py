import warnings

import numpy as np
import pytest
import torch

import tensormatch as tm

X = np.random.default_rng(0).standard_normal((40, 50)).astype(np.float32)


def passes(actual, expected, **options):
    ok = tm.compare(actual, expected, **options).ok
    assert tm.all_close(actual, expected, **options) is ok
    return ok


def changed(value, index=(3, 4)):
    copy = X.copy()
    copy[index] = value
    return copy


def test_a_baseline_admits_fused_attention_and_catches_a_small_fault():
    q, k, v = torch.randn(3, 1, 4, 128, 64, generator=torch.Generator().manual_seed(0)).bfloat16()

    def plain(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    exact, baseline = plain(q.double(), k.double(), v.double()), plain(q, k, v)
    fused = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert not passes(fused, exact, check_dtype=False)
    assert passes(fused, exact, baseline=baseline)
    assert "x the baseline's" in str(tm.compare(fused * 1.03, exact, baseline=baseline))
    fused[0, 0, 0, 0] += 0.1  # Too little for the L2 norm to notice.
    assert not passes(fused, exact, baseline=baseline)


def test_a_baseline_has_a_floor_of_one_rounding_and_must_be_sound():
    assert passes({"x": X.astype("f2")}, {"x": X}, baseline={"x": X})
    assert not passes((X * 1.002).astype("f2"), X, baseline=X)
    with pytest.raises(tm.Error, match="cannot be trusted"):
        tm.compare(X, X, baseline=changed(np.nan))
    with pytest.raises(tm.Error, match="baseline's shape"):
        tm.compare(X, X, baseline=X.T)
    with pytest.raises(tm.Error, match="no tensor at this path"):
        tm.compare({"x": X, "y": X}, {"x": X, "y": X}, baseline={"x": X})


def test_max_ulp():
    two_up = np.nextafter(np.nextafter(X, np.inf), np.inf)
    assert passes(two_up, X, max_ulp=2) and not passes(two_up, X, max_ulp=1)
    assert passes(X.astype("f2"), X, max_ulp=0, check_dtype=False)
    assert passes([5], [7], max_ulp=2) and not passes([5], [7], max_ulp=1)
    assert not passes(np.float32(np.inf), np.finfo("f4").max, max_ulp=5)
    assert not passes(np.float32(2), np.float32(-2), max_ulp=2**31 - 1)


def test_max_rel_l2():
    assert passes(X * 1.01, X, max_rel_l2=0.011) and not passes(X * 1.01, X, max_rel_l2=0.009)
    assert not passes(changed(np.nan), X, max_rel_l2=0.5)
    assert not passes(X, X * 0, max_rel_l2=0.5)
    assert tm.compare(changed(99), X, max_rel_l2=0.01).entries[0].mismatched == 1


def test_outliers_are_few_finite_and_bounded():
    options = {"outliers": 1 / X.size, "outlier_atol": 0.5}
    assert passes(changed(X[3, 4] + 0.4), X, **options)
    assert not passes(changed(X[3, 4] + 0.6), X, **options)
    assert not passes(changed(X[3, :2] + 0.4, np.s_[3, :2]), X, **options)
    assert not passes(changed(np.inf), X, **options)


def test_a_mask_hides_values_from_the_verdict_and_the_statistics():
    padded, rows = changed(np.nan, np.s_[30:]), np.arange(40) < 30
    for mask in (rows[:, None], torch.tensor(rows[:, None]).long(), tm.Tensor(rows, "seq")):
        (entry,) = tm.compare(padded, X, mask=mask, names="seq dim").entries
        assert (entry.status, entry.count) == ("match", 1500)
    assert not passes(padded, X, mask=np.arange(50) < 3)
    # Large padding must not lift the cap on the default atol.
    assert not passes([0.0, 5.0], np.array([1e-9, 5], "f4"), mask=[True, False])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (np.zeros(50, bool), "nothing to compare"),
        (np.ones(40, bool), "does not broadcast"),
        (np.r_[0, np.full(49, -np.inf)], "zeros and ones"),
        ("rows", "must be a tensor"),
    ],
)
def test_bad_masks_are_errors(mask, cause):
    with pytest.raises(tm.Error, match=cause):
        tm.all_close(X, X, mask=mask)


@pytest.mark.parametrize("options", [{}, {"atol": 1e-4}, {"max_ulp": 1}, {"max_rel_l2": 1e-4}])
def test_the_suggested_tolerance_just_passes(options):
    noisy = X + np.float32(0.01) * X[::-1]
    suggested = tm.compare(noisy, X, **options).entries[0].passes_with
    assert passes(noisy, X, **suggested)
    assert not passes(noisy, X, **{name: value * 0.8 for name, value in suggested.items()})


@pytest.mark.parametrize("check", [tm.assert_close, tm.all_close, tm.compare])
def test_weak_checks_warn(check):
    with pytest.warns(tm.WeakCheckWarning, match="zeros would have passed") as caught:
        check(X * 1e-4, X * 1e-4, atol=1e-2)
    assert caught[0].filename == __file__
    with pytest.warns(tm.WeakCheckWarning, match="b: every value is NaN"):
        check({"a": X + 0, "b": X * np.nan}, {"a": X, "b": X * np.nan})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(X * 0, X * 0, atol=1e-2)
        check(X * 1e-9, X * 1e-9)
        check(changed(np.nan, (0, 0)), changed(np.nan, (0, 0)), atol=1e-2)


def test_a_coarser_actual_does_not_loosen_a_baseline():
    values = torch.tensor(X)
    assert not passes(values.to(torch.float8_e4m3fn), values, baseline=values.bfloat16())
    assert not passes(np.array(["a"]), np.array(["b"]), baseline=np.array(["a"]))


def test_overrides_cannot_loosen_equality():
    actual, expected = {"a": np.array([1.0])}, {"a": np.array([1.00000001])}
    assert not tm.all_equal(actual, expected, bitwise=True, overrides={"a": {"bitwise": False}})
    with pytest.raises(tm.Error, match="takes no rtol"):
        tm.all_equal(actual, expected, overrides={"a": {"rtol": 1}})


def test_a_mask_on_a_type_without_zero():
    scales = torch.ones(3).to(torch.float8_e8m0fnu)
    assert passes(np.array([1, 2, 3]), scales, mask=[1, 0, 0], check_dtype=False)


def test_outliers_that_admit_zeros_are_a_weak_check():
    with pytest.warns(tm.WeakCheckWarning):
        tm.assert_close(X, X, outliers=1, outlier_atol=10)
