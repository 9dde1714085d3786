"""Tiny values, values that became zero, and passes that mean little."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch

import tensormatch as tm


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def passes(actual, expected, **options):
    ok = tm.compare(actual, expected, **options).ok
    assert tm.all_close(actual, expected, **options) is ok
    return ok


def weakness(actual, expected, check=tm.assert_close, **options):
    """The one warning that both an assertion and a report give, or ``None``."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(actual, expected, **options)
        tm.compare(actual, expected, **options)
    texts = [str(warning.message) for warning in caught]
    assert texts in ([], texts[:1] * 2)
    return texts[0] if texts else None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_few_large_values_do_not_lift_the_cap(dtype):
    expected = torch.full((8, 50_000), 5e-6).to(dtype)
    expected[:, 7] = 0.05
    assert not passes(expected * (expected.abs() > 1e-5), expected)
    assert passes(expected + 1e-6, expected)
    assert "1% of their RMS" in str(tm.compare(expected * 0, expected))


def test_the_cap_follows_the_compared_finite_values():
    expected = np.full(10_000, 2e-3, np.float32)
    actual = expected + np.float32(8e-6)
    assert passes(actual, expected, mask=np.arange(10_000) < 10)
    actual[:4000] = expected[:4000] = np.nan
    assert passes(actual, expected)
    assert not passes(actual - np.float32(1.5e-3), expected - np.float32(1.5e-3))


@pytest.mark.parametrize("close", [True, False])
@pytest.mark.parametrize("outlier", [1e-4, 0.3, 400.0])
def test_a_cast_that_leaves_hardly_anything_fails(outlier, close):
    values = randn(50, 200) * 3e-4
    values[3, 3] = outlier
    cast, options = values.to(torch.float8_e4m3fn), {"check_dtype": False, "close": close}
    assert not passes(cast, values, **options) and not passes(values, cast, **options)
    assert passes(
        (values * 1000).clamp(max=400).to(cast.dtype), (values * 1000).clamp(max=400), **options
    )
    if close:
        assert "too small for float8_e4m3fn" in str(tm.compare(cast, values, **options))


def test_a_cast_may_lose_negligible_values_and_keep_zeros():
    probabilities = (randn(8, 20_000) * 8).softmax(-1)
    assert (probabilities.half() == 0).float().mean() > 0.9
    assert passes(probabilities.half(), probabilities, check_dtype=False)
    assert passes(torch.eye(100).to(torch.float8_e5m2), torch.eye(100), check_dtype=False)
    assert not passes((randn(99) * 1e-8).half(), randn(99) * 1e-8, check_dtype=False)
    assert not passes(
        (randn(99).double() * 1e-50).float(), randn(99).double() * 1e-50, check_dtype=False
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_quantization_that_keeps_only_an_outlier_fails():
    weight = randn(64, 64) * 0.02
    for outlier, ok in ((0.1, True), (50.0, False)):
        weight[5, 5] = outlier
        quantized = torch.quantize_per_tensor(weight, outlier / 127, 0, torch.qint8)
        assert passes(quantized, weight, check_dtype=False) is ok


@pytest.mark.parametrize("check", [tm.assert_close, tm.assert_equal])
def test_a_tensor_against_its_own_memory(check):
    x = randn(8, 8)
    for alias in (x, x[:], x.numpy(), x.T.T, tm.Tensor(x, "a b")):
        assert "own memory" in weakness(alias, x, check)
    assert "w: the tensor was" in weakness({"w": x}, {"w": x}, check)
    symmetric, ones = x + x.T, torch.ones(9)
    assert weakness(symmetric.T, symmetric, check) is None
    assert weakness(ones[1:], ones[:-1], check) is None
    assert weakness(x.clone(), x, check) is None
    listed = [1.0, 2.0]
    assert weakness(listed, listed, check) is None


def test_a_baseline_that_the_kernel_has_overwritten():
    a, b = randn(16, 32).bfloat16(), randn(32, 24).bfloat16()
    exact, buffer = a.double() @ b.double(), torch.empty(16, 24, dtype=a.dtype)
    baseline = torch.mm(a, b, out=buffer)
    assert weakness(baseline.clone(), exact, baseline=baseline) is None
    wrong = torch.mm(a * 1.05, b, out=buffer)
    assert "baseline is the tensor's own memory" in weakness(wrong, exact, baseline=baseline)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, scipy.sparse.csr_array]
)
def test_a_sparse_tensor_against_its_own_memory(sparse):
    x = randn(8, 8).relu()
    one = sparse(x)
    assert "own memory" in weakness(one, one, tm.assert_close)
    assert weakness(one, sparse(x), tm.assert_close) is None


@pytest.mark.parametrize("size", [10, 1000, 300_000])
@pytest.mark.parametrize("options", [{}, {"rtol": 0}, {"bitwise": True}, {"max_rel_l2": 0.1}])
def test_mostly_nan(size, options):
    for share, wanted in ((0.4, None), (0.7, "70.0% of the values are NaN")):
        x = randn(size)
        x[-round(share * size) :] = torch.nan
        assert weakness(x.clone(), x, **options) == wanted
    assert weakness(x.clone(), x, mask=torch.arange(size) < size // 2, **options) is None
    assert weakness(x.clone(), x, mask=x.isnan(), **options) == "every value is NaN"


def test_empty_tensors():
    assert "empty" in weakness({"w": torch.empty(0, 4), "b": 1}, {"w": torch.empty(0, 4), "b": 1})
    assert weakness({"tags": [], "b": 1}, {"tags": [], "b": 1}) is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [4, 1 << 20])
def test_flushing_subnormals_changes_no_verdict(dtype, size):
    expected = np.full(size, np.finfo(dtype).smallest_subnormal * 1000)
    zeros, near = np.zeros(size, dtype), np.nextafter(expected, dtype(1))
    wanted = tm.compare(zeros, expected).to_dict()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        verdicts = [tm.all_close(zeros, expected), tm.all_equal(near, expected)]
        close, found = tm.all_close(near, expected), tm.compare(zeros, expected)
        still_flushed = not (expected * 1).view(np.uint8).any()
    finally:
        torch.set_flush_denormal(False)
    assert (verdicts, close, still_flushed) == ([False, False], True, True)
    assert found.to_dict() == wanted


@pytest.mark.skipif(sys.platform != "linux", reason="sets the mode through glibc")
def test_flushing_without_pytorch():
    code = """
import ctypes, platform, numpy as np, tensormatch as tm
tiny = np.full(4, 1e-42, "f4")
if platform.machine() == "x86_64":
    mode = (ctypes.c_uint32 * 8)()
    ctypes.CDLL(None).fegetenv(mode)
    mode[7] |= 0x8040  # The two bits of MXCSR that -ffast-math sets.
    ctypes.CDLL(None).fesetenv(mode)
    assert not (tiny > 0).any()
    assert not tm.all_close(np.zeros(4, "f4"), tiny)
    assert not (tiny > 0).any()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore:zeros would have passed")
@pytest.mark.parametrize("options", [{}, {"close": False}, {"bitwise": True}, {"rtol": 0.1}])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_numbers_without_a_dtype_are_not_rounded_to_zeros(dtype, options):
    for tiny in (1e-9, [1e-9, -2e-9, 0.0]):
        zeros = torch.tensor(tiny).to(dtype)
        assert not passes(zeros, tiny, **options) and not passes(tiny, zeros, **options)
        assert passes(zeros, tiny, atol=1e-8)
    assert passes(torch.tensor([0.3, 1e-9, 0]).to(dtype), [0.3, 1e-9, 0], **options)


def test_zeros_within_one_subnormal_step_are_a_weak_check():
    smallest = torch.full((9,), 6e-8).half()
    assert "zeros would have passed" in weakness(smallest * 0, smallest)
