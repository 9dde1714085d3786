"""Each way in which a tensor tool has given the wrong answer, through every interface."""

import json
from math import inf, nan

import ml_dtypes as ml
import numpy as np
import pytest
import torch

import tensormatch as tm

A, T = np.array, torch.tensor
EXACT = {"rtol": 0, "atol": 0}
ANY_DTYPE = {"check_dtype": False}
pytestmark = pytest.mark.filterwarnings("ignore::tensormatch.WeakCheckWarning")


def verdict(actual, expected, **options):
    report = tm.compare(actual, expected, **options)
    json.dumps(report.to_dict(), allow_nan=False)
    assert str(report)
    assert tm.all_close(actual, expected, **options) is report.ok is bool(report)
    assert (tm.close_to(expected, **options) == actual) is report.ok
    with pytest.raises(tm.MismatchError):
        (tm.assert_not_close if report.ok else tm.assert_close)(actual, expected, **options)
    return report


def f32(*values):
    return A(values, np.float32)


MATCHING = {
    "one ULP": (np.nextafter(f32(1), 2), f32(1), {}),
    "relative to expected": (-9.0, -10.0, {"rtol": 0.1}),
    "integer gap that float32 would round": (
        A([2**30 + 65], "i4"),
        A([2**30 + 64], "i4"),
        {"atol": 1},
    ),
    "rtol on integers": (A([191], "u1"), A([200], "u1"), {"rtol": 0.05}),
    "ints past 64 bits": ([10**40 + 2], [10**40], {"atol": 2}),
    "ints past float64": (10**400, 10**400, {}),
    "gap that overflows float16": (A([6e4], "f2"), A([-6e4], "f2"), {"atol": 2e5}),
    "gap that overflows float64": (A([1e308]), A([-1e308]), {"rtol": 2}),
    "infinities": (f32(inf, -inf), f32(inf, -inf), EXACT),
    "signed zeros": (f32(-0.0), f32(0.0), EXACT),
    "NaN in bfloat16": (A([nan, 3], ml.bfloat16), A([nan, 3], ml.bfloat16), EXACT),
    "tolerance on float8": (A([4.5], ml.float8_e4m3fn), A([4], ml.float8_e4m3fn), {"rtol": 0.125}),
    "complex modulus": (A([3 + 4j]), A([0j]), {"atol": 5}),
    "finite part beside an infinite one": (A([complex(inf, 1)]), A([complex(inf, 2)]), {"atol": 1}),
    "no elements": (np.zeros((0, 3)), torch.zeros(0, 3, dtype=torch.float64), {}),
    "flattened": (
        np.arange(60).reshape(3, 4, 5),
        np.arange(60).reshape(3, 5, 4),
        {"flatten": True},
    ),
    "noise around exact zeros": (f32(1e-6), f32(0), {}),
    "tiny values with an explicit atol": (f32(0), f32(1e-9), {"atol": 1e-5}),
    "one subnormal step": (A([0], "f2"), A([6e-8], "f2"), {}),
    "Python float rounded to the other type": (T([0.1], dtype=torch.bfloat16), [0.1], EXACT),
    "Python float, bit for bit": (f32(0.1, -0.0), [0.1, -0.0], {"bitwise": True}),
    "bits of another type": (f32(1), A([0x3F800000], "u4"), {"bitwise": True, **ANY_DTYPE}),
    "strings of other capacities": (A(["a", "bc"], "U2"), A(["a", "bc"], "U9"), {}),
    "bits of a large int": (A([2**63], "u8"), [2**63], {"bitwise": True}),
    "dates": (A(["2020", "NaT"], "M8[s]"), A(["2020", "NaT"], "M8[s]"), {}),
    "longdouble padding": (np.ones(3, "g") / 3, np.ones(3, "g") / 3, {"bitwise": True}),
}
DIFFERING = {
    "relative to expected": (-10.0, -9.0, {"rtol": 0.1}),
    "rtol alone leaves no atol": (f32(1, 1e-7), f32(1, 0), {"rtol": 1e-3}),
    "dtype": (f32(1), A([1.0]), {}),
    "shape": (np.ones((2, 1)), np.ones(2), {}),
    "shape without elements": (np.ones((0, 2)), np.ones((0, 3)), {}),
    "scalar against empty": (A(1.0), np.ones(0), {"flatten": True}),
    "integers past 2**53": (A([2**62 + 3]), A([2**62]), {"atol": 2}),
    "an int atol past 2**53": (A([2**60]), A([0]), {"atol": 2**60 - 1}),
    "equal bits of other signs": (A([2**63], "u8"), A([-(2**63)]), ANY_DTYPE),
    "int64 against its float64": (A([2**53 + 1]), A([2.0**53]), ANY_DTYPE),
    "Python int stays exact": (f32(2**24), [2**24 + 1], {}),
    "Python int among floats stays exact": (f32(0.5, 2**24), [0.5, 2**24 + 1], EXACT),
    "large Python int among floats": (A([0.5, 2.0**60]), [0.5, 2**60 + 1], EXACT),
    "Python float never becomes an int": (A([1]), [1.25], {}),
    "Python float never becomes infinite": (A([inf], "f2"), [1e6], {}),
    "atol that bfloat16 would round": (T(1.1015625).bfloat16(), T(1).bfloat16(), {"atol": 0.1015}),
    "gap that overflows float64": (A([1e308]), A([-1e308]), {"rtol": 1.9}),
    "modulus that overflows": (A([0j]), A([1.7e308 + 1.7e308j]), {"rtol": 0.5}),
    "NaN against infinity": (f32(nan), f32(-inf), {}),
    "NaN when it may not match": (f32(nan), f32(nan), {"equal_nan": False}),
    "infinity against the largest value": (f32(3e38), f32(inf), {"rtol": 10}),
    "finite part beside an infinite one": (A([complex(inf, 1)]), A([complex(inf, 9)]), {}),
    "NaN in the other part": (A([complex(nan, 0)]), A([complex(0, nan)]), {}),
    "zeros for tiny values": (f32(0, 0), f32(2e-7, -1e-8), {}),
    "zeros for tiny values beside infinity": (f32(inf, 0), f32(inf, 1e-8), {}),
    "zeros for tiny complex values": (A([0], "c8"), A([1e-7j], "c8"), {}),
    "signed zeros, bit for bit": (f32(-0.0), f32(0.0), {"bitwise": True}),
    "ints beside floats": ((0.25, 1_700_000_000), (0.25, 1_700_000_100), {}),
    "scalars of other dtypes": ((np.float32(1), np.int8(3)), (np.float16(1), np.int8(3)), {}),
    "bits of an int that does not fit": (A([2**64 - 1], "u8"), [-1], {"bitwise": True}),
    "zero for a tiny longdouble": (np.zeros(1, "g"), A([np.finfo("g").tiny * 2**20]), {}),
    "durations against numbers": (A([1, 2], "m8[s]"), [1, 2], {"mask": [True, False]}),
    "float8 is exact": (A([4.5], ml.float8_e4m3fn), A([4], ml.float8_e4m3fn), {}),
    "longdouble": (np.nextafter(np.ones(1, "g"), 2), np.ones(1, "g"), EXACT),
    "strings": (A(["a", "b"]), A(["a", "c"]), {"atol": 5}),
    "a date against none": (A(["2020"], "M8[s]"), A(["NaT"], "M8[s]"), {}),
    "strides": (np.ones((2, 3), order="F"), np.ones((2, 3)), {"check_stride": True}),
}  # fmt: skip


@pytest.mark.parametrize("case", MATCHING)
def test_matches(case):
    actual, expected, options = MATCHING[case]
    assert verdict(actual, expected, **options).ok


@pytest.mark.parametrize("case", DIFFERING)
def test_differs(case):
    actual, expected, options = DIFFERING[case]
    assert not verdict(actual, expected, **options).ok


@pytest.mark.parametrize(
    ("actual", "expected", "facts"),
    [
        (A([1], "u1"), A([255], "u1"), {"max_abs": 254}),
        (
            A([2**63 - 2, 2**63 - 1]),
            A([-(2**63)] * 2),
            {"max_abs": 2**64 - 1, "max_abs_index": [1]},
        ),
        (f32(nan, 1, 9), f32(1, 1, 1), {"max_abs": 8, "nonfinite_mismatched": 1, "mismatched": 2}),
        (f32(nan, 2), f32(nan, 2), {"nan_matched": 1, "agreement": "identical"}),
        (A([0.0, 7, 3]), A([0.0, 0, 2]), {"max_rel": 0.5, "mismatched": 2}),
        (A([6e4, -6e4], "f2"), A([-6e4, 6e4], "f2"), {"rel_l2": 2, "cosine": -1}),
        (A([1], "i2"), f32(2), {"problems": ["dtype", "values"], "max_abs": 1}),
        (A([0.1], ml.bfloat16), f32(0.1), {"problems": ["dtype"], "agreement": "cast"}),
    ],
)
def test_reported_numbers(actual, expected, facts):
    (entry,) = verdict(actual, expected).to_dict()["entries"]
    assert {key: entry[key] for key in facts} == facts


def test_one_ulp_is_close_but_not_equal():
    actual, expected = np.nextafter(f32(1), 2), f32(1)
    tm.assert_not_equal(actual, expected)
    assert not tm.all_equal(actual, expected) and actual != tm.equal_to(expected)
    with pytest.raises(tm.MismatchError, match="a difference was expected"):
        tm.assert_not_equal(expected, expected)


@pytest.mark.parametrize(
    "narrow", [np.float16, ml.bfloat16, ml.float8_e4m3fn, ml.float8_e5m2, ml.float4_e2m1fn]
)
@pytest.mark.parametrize("scale", [1, 1e-3, 1e-7, 1e-40])
def test_a_correct_rounding_passes_unless_it_leaves_only_zeros(narrow, scale):
    wide = (np.random.default_rng(0).uniform(-5, 5, 3000) * scale).astype(np.float32)
    for sides in [(wide.astype(narrow), wide), (wide, wide.astype(narrow))]:
        if not wide.astype(narrow).astype(np.float32).any():
            assert "became zero" in str(verdict(*sides, **ANY_DTYPE))
            continue
        assert verdict(*sides, **ANY_DTYPE).entries[0].agreement == "cast"
        tm.assert_close(*sides, **ANY_DTYPE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rtol": inf}, "rtol must be a finite number"),
        ({"atol": nan}, "atol must be a finite number"),
        ({"atol": -1}, "atol must be a finite number"),
        ({"atol": "1e-3"}, "atol must be a finite number"),
        ({"rtoll": 1}, "did you mean rtol"),
        ({"equal_nan": "no"}, "True or False"),
        ({"max_ulp": 0.5}, "whole number"),
        ({"outliers": 0.1}, "go together"),
        ({"outliers": 5, "outlier_atol": 1}, "from 0 to 1"),
        ({"bitwise": True, "rtol": 0.1}, "two different criteria"),
        ({"names": "a b"}, "2 names"),
        ({"exclude": "*"}, "nothing to compare"),
        ({"rename_keys": {"(": ""}}, "regular expressions"),
        ({"overrides": {"w": {"atol": 1}}}, "matches no path"),
    ],
)
def test_bad_options_are_errors(options, cause):
    for function in (tm.compare, tm.all_close, tm.assert_not_close):
        with pytest.raises(tm.Error, match=cause):
            function(f32(1), f32(1), **options)


def test_equality_takes_no_tolerance():
    with pytest.raises(tm.Error, match="takes no atol"):
        tm.assert_equal(1.0, 1.5, atol=1)


def test_pytorch_hands_only_equality_to_a_matcher():
    x = torch.ones(3)
    assert (x == tm.close_to(x)) is True and (x != tm.close_to(x)) is False
    assert (x == tm.close_to(-x)) is False and (x != tm.close_to(-x)) is True
    with pytest.raises(TypeError):
        x + tm.close_to(x)
    with pytest.raises(TypeError):
        x.eq_(tm.close_to(x))


def test_a_baseline_that_underflowed_too_does_not_excuse_zeros():
    exact = np.random.default_rng(0).normal(size=(32, 32))
    zeros, rounded = np.zeros((32, 32), "f2"), exact.astype("f2")
    assert tm.all_close(rounded, exact, baseline=rounded.copy())
    assert not tm.all_close(zeros, exact * 1e-9, baseline=zeros.copy())
    assert "became zero" in str(tm.compare(zeros, exact * 1e-9, baseline=zeros.copy()))
