"""An evaluation gives the same verdict and warning with statistics and without."""

import itertools
import math
import warnings

import numpy as np
import oracle
import pytest
import xarray

import tensormatch as tm
from tensormatch.check import assertions, comparison
from tensormatch.check.comparison import Comparison
from tensormatch.check.options import parse
from tensormatch.check.reporting import measure

CRITERIA = [
    {},
    {"rtol": 0, "atol": 0},
    {"rtol": 1e-3},
    {"atol": 2.5},
    {"max_ulp": 2},
    {"bitwise": True},
    {"equal_nan": False},
    {"max_rel_l2": 1e-3},
    {"max_rel_l2": 2.0, "atol": 1e-3},
    {"outliers": 1, "outlier_atol": 1e30},
    {"rtol": 0, "atol": 0, "outliers": 1, "outlier_atol": 1e30},
]
TYPES = ["bfloat16", "float32", "float64", "complex64", "int8", "int64"]


def outcome(check, *operands, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            verdict = bool(check(*operands, **options))
        except tm.Error:
            verdict = "error"
    return verdict, [warning.category for warning in caught]


def assert_verdict_is_the_reports(actual, expected, **options):
    full = outcome(tm.compare, {"x": actual}, {"x": expected}, **options)
    assert outcome(tm.all_close, actual, expected, **options) == full, (actual, expected)


def pairs(name, shape):
    rng = np.random.default_rng(0)
    plain = [scale * rng.standard_normal(shape) for scale in (0, 1e-6, 1, 100)]
    typed = [values.astype(oracle.numpy_type(name)) for values in plain]
    for expected in (*typed, *oracle.awkward(rng, name, (8, *shape))):
        yield expected.copy(), expected
        yield oracle.nudged(rng, expected, name), expected
        yield np.zeros_like(expected), expected


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("options", CRITERIA, ids=str)
def test_small_arrays(name, options):
    for actual, expected in pairs(name, (2,)):
        for mask in (None, [True, False], [False, True]):
            assert_verdict_is_the_reports(actual, expected, mask=mask, **options)


@pytest.mark.parametrize("name", ["bfloat16", "float32", "float64", "int8"])
def test_small_arrays_against_a_baseline(name):
    rng = np.random.default_rng(1)
    for actual, expected in pairs(name, (3,)):
        for baseline in (actual, expected, oracle.nudged(rng, expected, name)):
            full = outcome(tm.compare, actual, expected, baseline=baseline)
            assert outcome(tm.all_close, actual, expected, baseline=baseline) == full


def test_attributes_of_small_arrays():
    x = np.arange(1.0, 5).reshape(2, 2)
    sides = [x, x.T, x.T.copy().T, x.ravel(), x.astype("f4"), x.astype(">f8"), x.tolist()]
    sides += [tm.Tensor(x, "a b"), tm.Tensor(x, "b a"), tm.Tensor(x.T, "b a"), np.ma.array(x)]
    sides += [np.ones((4, 4))[:1], np.ones((4, 4))[:, :1]]
    for labels, kind in [([0, 1], float), ([0, 1], object), ([5, 6], object)]:
        sides.append(xarray.DataArray(np.ones(2).astype(kind), {"a": labels}))
    sides += [xarray.DataArray(np.ones(2).astype(object), dims=dim) for dim in "ab"]
    flags = ["flatten", "align", "check_stride", "check_layout", "check_device", "bitwise"]
    choices = [{}, {"check_dtype": False}, {"names": "a b"}, {"names": "c"}]
    choices += [{flag: True} for flag in flags] + [{"names": "b a", "align": True}]
    choices.append({"flatten": True, "check_stride": True})
    for actual, expected, options in itertools.product(sides, sides, choices):
        assert_verdict_is_the_reports(actual, expected, **options)


@pytest.mark.parametrize(
    "mask", [[[[True]]], [False, False], [True] * 3, [1, 0], [[True], [False]]]
)
def test_masks_of_every_shape(mask):
    for name, options in itertools.product(["float32", "int32", "float8_e8m0fnu"], CRITERIA):
        x, y = np.array([[[1, 2], [4, 8]], [[1, 2], [4, 1]]]).astype(oracle.numpy_type(name))
        assert_verdict_is_the_reports(x, x, mask=np.array(mask), **options)
        assert_verdict_is_the_reports(y, x, mask=np.array(mask), **options)


FLOATS = [0.0, -0.0, 1.0, 1 + 1e-7, 1 + 1e-6, 0.1, 1e-9, 2e-9, 1e-50, 7e4, 1e39, math.inf, math.nan]


@pytest.mark.parametrize("options", CRITERIA, ids=str)
def test_numbers_and_lists(options):
    with np.errstate(all="ignore"):
        numbers = [kind(x) for kind in (float, np.float16, np.float32) for x in FLOATS]
    numbers += [True, 0, 1, 3, np.int64(3), np.int32(3), 2**53, 2**53 + 1, np.float64(0.1)]
    rng = np.random.default_rng(0)
    for actual, expected in itertools.product(numbers, repeat=2):
        near = float(actual) == pytest.approx(float(expected), 1e-2, 1e-8, nan_ok=True)
        if rng.random() < (0.5 if near else 0.03):
            assert_verdict_is_the_reports(actual, expected, **options)
            assert_verdict_is_the_reports([actual], np.array([expected]), **options)


def test_wide_integers_keep_exact_gaps_beside_small_ones():
    assert not tm.all_close(np.array([-1]), np.array([2**60]), atol=2**60)
    assert not tm.all_close(np.array([-(2**52) - 1]), np.array([2**52]), atol=2**53)


def test_an_outcome_has_statistics_only_if_they_are_asked_for():
    tiny = Comparison(np.array([1e-9, 0]), np.array([1e-9, 2e-9]), parse({}))
    [brief], [full] = (tiny.results(statistics=wanted) for wanted in (False, True))
    assert not brief.outcome.passed and not full.outcome.passed
    assert brief.outcome.statistics is None and full.outcome.statistics.mismatched == 1
    assert brief.outcome.criterion.atol == full.outcome.criterion.atol == 1.6e-11


def test_a_measurement_is_explained_only_on_request_and_is_not_watched(monkeypatch):
    seen = []
    monkeypatch.setattr(assertions, "watchers", [lambda *failure: seen.append(failure)])
    x = np.random.default_rng(0).standard_normal((8, 8))
    actual, expected = {"w": x.T, "old": x}, {"w": x, "new": x}
    measurement = measure(Comparison(actual, expected, parse({})))
    worst = measurement.report.entries[0]
    assert worst.mismatched == 56 and not worst.causes and not measurement.report.notes
    measurement.explained()
    assert measurement.explained().to_dict() == tm.compare(actual, expected).to_dict()
    assert worst.causes and not seen


def test_a_failing_assertion_pairs_its_containers_once(monkeypatch):
    calls, pair_up = [], comparison.pair_up
    monkeypatch.setattr(comparison, "pair_up", lambda *args: calls.append(1) or pair_up(*args))
    with pytest.raises(tm.MismatchError):
        tm.assert_close({"a": 1.0, "b": 2.0}, {"a": 1.0, "b": 3.0})
    assert len(calls) == 1


def test_what_cannot_be_compared_is_an_error_even_behind_a_mismatch():
    actual = {"a": np.ones(3), "b": np.ones(3, int)}
    with pytest.raises(tm.Error, match=r"b: max_ulp cannot"):
        tm.assert_close(actual, actual | {"a": np.zeros(3)}, max_ulp=1, rtol=0.1)
