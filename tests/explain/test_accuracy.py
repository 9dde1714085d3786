"""Planted faults get the right first cause, and noise gets none."""

import numpy as np
import pytest
import torch
from explain.planted import DTYPES, KINDS, first_cause, noise, plant

import tensormatch as tm


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_nine_in_ten_planted_faults_get_the_right_first_cause(kind, dtype):
    rng = np.random.default_rng(KINDS.index(kind))
    found = [first_cause(tm.compare(*plant(rng, kind, DTYPES[dtype]))) for _ in range(20)]
    assert found.count(kind) >= 18, found


@pytest.mark.parametrize("dtype", DTYPES)
def test_noise_never_gets_a_verified_cause(dtype):
    rng = np.random.default_rng(1)
    reports = [tm.compare(*noise(rng, DTYPES[dtype])) for _ in range(400)]
    assert sum(not report.ok for report in reports) > 200
    assert [str(report) for report in reports if first_cause(report)] == []


def test_noise_on_round_values_is_not_rounding():
    rng = np.random.default_rng(2)
    for expected in (np.ones(500), rng.integers(1, 200, 500)):
        expected = expected.astype(np.float32)
        for size in np.geomspace(1e-4, 1e-1, 30):
            actual = expected * (1 + size * rng.standard_normal(500)).astype(np.float32)
            assert first_cause(tm.compare(actual, expected)) is None


def test_noise_on_an_arange_has_no_cause():
    rng = np.random.default_rng(5)
    for size in rng.integers(20, 300, 60):
        expected = np.arange(size, dtype=np.float32)
        noisy = expected * (1 + 2 ** rng.uniform(-14, -8) * rng.standard_normal(size, np.float32))
        assert first_cause(tm.compare(noisy, expected)) is None
    expected = torch.arange(2048.0 * 4).reshape(2048, 4).bfloat16()
    assert first_cause(tm.compare(torch.randn(2048, 4).bfloat16(), expected)) is None


def test_the_drift_of_a_running_sum_is_no_factor():
    rng = np.random.default_rng(6)
    for size in rng.integers(64, 512, 150):
        terms = np.maximum(rng.standard_normal(size), 0).astype(np.float16)
        report = tm.compare(terms.cumsum(), terms.cumsum(dtype=float), check_dtype=False)
        assert first_cause(report) is None, str(report)


def test_a_few_values_on_a_coarse_grid_are_no_rounding():
    rng = np.random.default_rng(7)
    for _ in range(300):
        exact = rng.uniform(1, 2, 200)
        actual = exact.astype(np.float16)
        actual[:2] -= np.float16(2.0**-10) * rng.integers(1, 4, 2).astype(np.float16)
        assert first_cause(tm.compare(actual, exact, check_dtype=False)) is None


def test_integers_that_are_off_by_one_here_and_there():
    rng = np.random.default_rng(3)
    for _ in range(200):
        expected = rng.integers(-100, 100, rng.integers(4, 40, 2)).astype(np.int8)
        actual = expected + rng.choice([-1, 0, 1], expected.shape, p=[0.1, 0.8, 0.1])
        assert first_cause(tm.compare(actual.astype(np.int8), expected)) is None


FAULTS = {
    "scaled": lambda x: x * 3,
    "offset": lambda x: x + 1,
    "bias": lambda x: x + np.arange(600, dtype=x.dtype),
    "transposed": lambda x: x.T.copy(),
    "shifted": lambda x: np.roll(x, 2, 1),
    "reversed": lambda x: x[::-1].copy(),
    "reordered": lambda x: x[np.r_[0:600:2, 1:600:2]],
    "reinterpreted": lambda x: x.byteswap(),
    "rounded": lambda x: x.astype(np.float16).astype(x.dtype),
    "saturated": lambda x: x.clip(-1, 1),
    "unwritten": lambda x: np.where(np.arange(600) < 100, x, 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_one_more_wrong_value_that_the_sample_misses_prevents_verifying(fault):
    expected = np.random.default_rng(4).standard_normal((600, 600), np.float32)
    actual = FAULTS[fault](expected)
    assert first_cause(tm.compare(actual, expected))
    actual[411, 257] = 0.4321
    assert first_cause(tm.compare(actual, expected)) is None
