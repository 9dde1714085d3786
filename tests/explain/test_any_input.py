"""Explanations never raise or warn, and what they say of places is true, whatever was compared."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import tensormatch as tm

TYPES = [
    *(np.bool_, np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64),
    *(np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4),
    *(">f4", "U4", "M8[s]", object),
]
SHAPES = [
    (),
    (1,),
    (2,),
    (7,),
    (1, 1),
    (3, 3),
    (1, 40),
    (16, 16),
    (4, 1, 6),
    (2, 16, 4, 4),
    (70, 90),
    (2,) * 8,
    (5000,),
]
OPTIONS = [
    *({}, {}, {}, {"rtol": 0.0, "atol": 0.0}, {"atol": 0.5}, {"rtol": 0.1}, {"bitwise": True}),
    *({"max_ulp": 1}, {"max_rel_l2": 1e-3}, {"equal_nan": False}),
    {"outliers": 0.01, "outlier_atol": 1.0},
]
FAULTS = [
    lambda rng, x: x * rng.choice([2, -1, 0, 1e-30, 1e30, 1.01]),
    lambda rng, x: x + rng.choice([1, 1e300, 1e-3]),
    lambda rng, x: x * 3 + 1,
    lambda rng, x: x * rng.integers(0, 4, x.shape[-1:]),
    lambda rng, x: x + rng.integers(0, 4, x.shape[-1:]),
    lambda rng, x: x.T,
    lambda rng, x: x.T.reshape(x.shape),
    lambda rng, x: x.ravel(),
    lambda rng, x: x.ravel()[:-1],
    lambda rng, x: np.stack([x, x]),
    lambda rng, x: np.flip(x),
    lambda rng, x: np.roll(x, 1),
    lambda rng, x: rng.permutation(x) if x.ndim else x,
    lambda rng, x: np.tril(x) if x.ndim > 1 else x,
    lambda rng, x: x.clip(-1, 1),
    lambda rng, x: x.round(),
    lambda rng, x: np.where(x > 1, np.inf, x),
    lambda rng, x: np.where(
        rng.random(x.shape) < rng.choice([0.01, 0.5, 1]), rng.choice([0, np.nan, np.inf, 5]), x
    ),
    lambda rng, x: x + rng.standard_normal(x.shape),
    lambda rng, x: np.where(np.arange(x.size).reshape(x.shape) < x.size // 2, x, x * 2),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_case(rng):
    shape, dtype = pick(rng, SHAPES), pick(rng, TYPES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x = np.asarray(
            rng.standard_normal(shape) * pick(rng, [1, 1, 20, 20, 0, 1e-310, 1e-30, 1e18, 1e307])
        )
        if rng.random() < 0.2:
            x = np.where(
                rng.random(shape) < pick(rng, [0.1, 1]), pick(rng, [np.nan, np.inf, -0.0]), x
            )
        faulty = np.asarray(pick(rng, FAULTS)(rng, x))
        other = dtype if rng.random() < 0.7 else pick(rng, TYPES)
        actual, expected = faulty.astype(other), x.astype(dtype)
    options = dict(pick(rng, OPTIONS))
    comparable = actual.dtype == expected.dtype or not {"U4", "M8[s]"} & {dtype, other}
    if shape and comparable and rng.random() < 0.2:
        options["mask"] = rng.random(shape) < pick(rng, [0.002, 0.5, 0.9])
    return actual, expected, options


def check(seed):
    actual, expected, options = random_case(np.random.default_rng(seed))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", tm.WeakCheckWarning)
        try:
            report = tm.compare(actual, expected, **options)
        except tm.Error:
            return False
        str(report)
    json.dumps(report.to_dict(), allow_nan=False)
    (entry,) = report.entries
    for spot in filter(None, (entry.worst, entry.first_nonfinite)):
        for where in entry.where:
            assert any(start <= spot.at[where.axis] < stop for start, stop in where.ranges)
        if picture := entry.picture:
            row, column = (
                0
                if side.axis is None
                else np.searchsorted(side.edges, spot.at[side.axis], "right") - 1
                for side in (picture.rows, picture.columns)
            )
            assert picture.shares[row][column] > 0
    return not report.ok


def test_random_inputs():
    assert sum(map(check, range(1200))) > 700


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_empty_against_values(shape):
    (entry,) = tm.compare(np.zeros(shape), np.ones(3)).entries
    assert not entry.causes and not entry.where


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_huge_sparse_tensors_are_not_made_dense():
    rng = np.random.default_rng(0)
    indices, values = rng.integers(0, 10**8, (2, 500)), rng.standard_normal(500)
    actual, expected = (torch.sparse_coo_tensor(indices, values * k, (10**8,) * 2) for k in (2, 1))
    (entry,) = tm.compare(actual, expected).entries
    assert [(cause.kind, cause.verified) for cause in entry.causes] == [("scaled", True)]
