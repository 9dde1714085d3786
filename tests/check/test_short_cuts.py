"""Each quick route gives the verdict, and the warning, of the full report."""

import warnings

import numpy as np
import oracle
import pytest

import tensormatch as tm

CRITERIA = [
    {},
    {"rtol": 0, "atol": 0},
    {"rtol": 1e-3},
    {"atol": 2.5},
    {"max_ulp": 2},
    {"bitwise": True},
    {"equal_nan": False},
    {"outliers": 1, "outlier_atol": 1e30},
    {"rtol": 0, "atol": 0, "outliers": 1, "outlier_atol": 1e30},
]


def outcome(check, *operands, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        verdict = bool(check(*operands, **options))
    return verdict, [warning.category for warning in caught]


@pytest.mark.parametrize("name", ["bfloat16", "float32", "float64", "int8", "int64"])
@pytest.mark.parametrize("options", CRITERIA, ids=str)
def test_all_close_agrees_with_compare(name, options):
    rng = np.random.default_rng(0)
    tiny = np.array([1e-6, 2e-7]).astype(oracle.numpy_type(name))
    for expected in (tiny, *oracle.awkward(rng, name, (8, 2))):
        for actual in (expected.copy(), oracle.nudged(rng, expected, name)):
            full = outcome(tm.compare, actual, expected, **options)
            assert outcome(tm.all_close, actual, expected, **options) == full
            assert outcome(tm.all_close, {"x": actual}, {"x": expected}, **options) == full
