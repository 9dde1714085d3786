"""``close=False``: values must be equal, or a correct cast."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import tensormatch as tm

BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
FLOATS = [np.float64, np.float32, np.float16, BF16, F8]
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(0, 1, 4096) * RANDOM.choice([1, 1e-2, 1e-5], 4096)


def is_copy(actual, expected):
    options = {"close": False, "check_dtype": False}
    verdict = tm.all_close(actual, expected, **options)
    assert tm.compare(actual, expected, **options).ok == verdict
    return verdict


def last_bit_flipped(values):
    damaged = values.copy()
    damaged.view(f"u{values.itemsize}")[np.argmax(values.astype(float))] ^= 1
    return damaged


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)))
def test_a_cast_passes_and_its_neighbor_does_not(source, target):
    original = WEIGHTS.astype(source)
    cast = original.astype(np.float64).astype(target)
    assert is_copy(cast, original)
    assert not is_copy(last_bit_flipped(cast), original)


@pytest.mark.parametrize("narrow", [np.float16, BF16])
def test_expected_may_be_the_cast(narrow):
    master = WEIGHTS.astype(np.float32)
    assert is_copy(master, master.astype(narrow))
    report = tm.compare(master, master.astype(narrow), close=False, check_dtype=False)
    assert f"exact float32 -> {np.dtype(narrow)} cast" in str(report)


@pytest.mark.parametrize("narrow", [np.float16, BF16])
def test_another_training_step_is_no_cast(narrow):
    master = WEIGHTS.astype(np.float32)
    later = master * np.float32(1 + 2e-5)
    assert tm.all_close(later.astype(narrow), master, check_dtype=False)
    assert not is_copy(later.astype(narrow), master)
    tuned = master.astype(narrow).astype(np.float32) * np.float32(1 + 2e-5)
    assert not is_copy(tuned, master.astype(narrow))


def test_pytorch_rounds_float64_twice():
    just_over_a_tie = torch.tensor([1 + 2**-8 + 2**-40, 0.3], dtype=torch.float64)
    assert is_copy(just_over_a_tie.bfloat16(), just_over_a_tie)


def test_a_cast_that_loses_the_values_fails():
    tiny, huge = np.full(8, 1e-9, np.float32), np.full(8, 1e9, np.float32)
    assert not is_copy(tiny.astype(np.float16), tiny)
    assert not is_copy(np.full(8, np.inf, np.float16), huge)


def test_truncation_is_no_cast():
    master = WEIGHTS.astype(np.float32)
    assert not is_copy((master.view(np.uint32) >> 16).astype(np.uint16).view(BF16), master)


def test_complex_values_and_integers():
    waves = np.exp(1j * WEIGHTS)
    assert is_copy(waves.astype(np.complex64), waves)
    assert not is_copy((waves + 1e-8).astype(np.complex64), waves)
    assert is_copy(np.arange(9, dtype=np.int32), np.arange(9.0))
    assert not is_copy(np.arange(9, dtype=np.int32), np.arange(9.0) + 1e-9)
