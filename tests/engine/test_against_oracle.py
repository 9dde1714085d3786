"""Every engine is held to `oracle`, on awkward values and at the tolerance's very edge."""

import math
import zlib
from fractions import Fraction

import numpy as np
import oracle
import pytest
from engines import ENGINES, run

from tensormatch.engine.criterion import Criterion

COMMON = [
    *((name, name) for name in ("float32", "float16", "bfloat16", "float64", "int64", "int8")),
    ("float8_e4m3fn", "float8_e5m2"),
    ("bfloat16", "float32"),
    ("uint64", "int64"),
    ("bool", "int64"),
    ("uint32", "float32"),
    ("complex64", "complex64"),
    ("complex128", "float64"),
]
RARE = [
    *((name, name) for name in ("bool", "uint8", "int16", "int32", "uint64", "complex128")),
    *((name, name) for name in ("int4", "uint2", "float4_e2m1fn", "float6_e3m2fn")),
    *((name, name) for name in ("float8_e4m3fnuz", "float8_e8m0fnu", "float8_e3m4")),
    ("int64", "float64"),
    ("float32", "uint64"),
    ("complex64", "int64"),
]
CASES = [(engine, *types) for engine in ENGINES for types in COMMON]
CASES += [("numpy", *types) for types in RARE] + [("numba", "int4", "float4_e2m1fn")]
TOLERANCES = [(0.0, 0.0), (1.3e-6, 1e-5), (0.016, 0.0), (0.0, 1.0), (1.5, 0.0), (0.3, 1e300)]

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")


def seeded(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


@pytest.mark.parametrize(("engine", "actual_type", "expected_type"), CASES)
def test_counts_places_and_worst_errors(engine, actual_type, expected_type):
    rng = seeded(actual_type, expected_type)
    for number, (rtol, atol) in enumerate(TOLERANCES):
        expected = oracle.awkward(rng, expected_type, (3, 7, 21))
        actual = oracle.nudged(rng, expected, actual_type)
        equal_nan = number != 2
        flags, nonfinite, errors = oracle.tally(actual, expected, rtol, atol, equal_nan)
        criterion = Criterion(rtol, atol, equal_nan)
        passed, found = run(engine, actual, expected, criterion)

        assert passed == (not flags.any())
        assert (found.mismatched, found.nonfinite_mismatched) == (flags.sum(), nonfinite)
        for axis, bins in enumerate(found.mismatch_indices or []):
            assert bins.tolist() == np.moveaxis(flags, axis, 0).any((1, 2)).tolist()
        if "complex" not in actual_type and max(errors) < 2**1023:
            assert found.largest.at == np.unravel_index(errors.index(max(errors)), flags.shape)
            exact = max(errors) if isinstance(found.max_abs, int) else float(max(errors))
            assert found.max_abs == exact
        # With the mismatches masked, the rest must pass: the screen may not be stricter.
        if engine != "triton" or number == 1:
            assert run(engine, actual, expected, criterion, ~flags)[0]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float64", "int64"])
def test_one_value_at_the_edge_decides(engine, name):
    """The screen runs in float32, and must never clear a value that is one bit over its limit."""
    rng = seeded(name)
    for _ in range(12 if engine == "triton" else 150):
        expected = oracle.awkward(rng, name, (1,))
        actual = oracle.nudged(rng, expected, name)
        (a,), (e,) = oracle.exact_values(actual), oracle.exact_values(expected)
        if not (math.isfinite(a) and math.isfinite(e) and e and abs(a - e) < 1e300):
            continue
        gap = abs(Fraction(a) - Fraction(e))
        ratio = float(min(gap / abs(Fraction(e)), 10**300))
        for rtol, atol in [(ratio, 0.0), (0.0, float(gap)), (ratio / 2, float(gap) / 2)]:
            for toward in (0.0, None):
                limits = [x if toward is None else math.nextafter(x, toward) for x in (rtol, atol)]
                verdict, _ = oracle.judge(a, e, *limits, True)
                passed, found = run(engine, actual, expected, Criterion(*limits))
                assert passed == verdict == (not found.mismatched), (a, e, limits)
                if engine == "numba":  # Enough values to fill its streams, with none left over.
                    streamed = actual.repeat(256), expected.repeat(256)
                    assert run(engine, *streamed, Criterion(*limits))[0] == verdict


@pytest.mark.parametrize(("actual_type", "expected_type"), COMMON)
@pytest.mark.parametrize("engine", ["numpy", "numba"])
def test_each_value_alone_gets_the_verdict_of_a_full_scan(engine, actual_type, expected_type):
    rng = seeded(actual_type, expected_type)
    criteria = [Criterion(*limits, equal_nan=n != 2) for n, limits in enumerate(TOLERANCES)]
    if engine == "numpy" and "float" in actual_type + expected_type:
        criteria.append(Criterion(atol=1e300, max_ulp=1))
    for criterion in criteria:
        expected = oracle.awkward(rng, expected_type, (40, 1))
        for a, e in zip(oracle.nudged(rng, expected, actual_type), expected, strict=True):
            passed, found = run(engine, a.repeat(256), e.repeat(256), criterion)
            assert passed == (not found.mismatched), (a, e, criterion)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["float16", "float64"])
def test_ulps_count_representable_values(engine, name):
    rng = seeded(name)
    expected = oracle.awkward(rng, name, (500,))
    actual = oracle.nudged(rng, expected, name)
    actual[:2], expected[:2] = np.finfo(name).smallest_subnormal, -np.finfo(name).smallest_subnormal
    finite = np.isfinite(actual) & np.isfinite(expected)
    actual, expected = actual[finite], expected[finite]

    def rank(values):
        words = np.abs(values).view(f"u{values.itemsize}").astype(object)
        return np.where(np.signbit(values), -words, words)

    for max_ulp in (0, 1, 2, 2**40):
        criterion = Criterion(atol=np.finfo(float).max.item(), max_ulp=max_ulp)
        passed, found = run(engine, actual, expected, criterion)
        assert found.mismatched == (abs(rank(actual) - rank(expected)) > max_ulp).sum()
        assert passed == (not found.mismatched)


@pytest.mark.parametrize("engine", ENGINES)
def test_bitwise_sees_signs_of_zero_and_payloads_of_nan(engine):
    expected = np.array([0, 0x7FC00000, 0x7FC00001, 5], np.uint32).view(np.float32)
    actual = np.array([1 << 31, 0x7FC00000, 0x7FC00002, 5], np.uint32).view(np.float32)
    passed, found = run(engine, actual, expected, Criterion(bitwise=True))
    assert (passed, found.mismatch_indices[0].tolist()) == (False, [True, False, True, False])
    assert run(engine, expected, expected, Criterion(bitwise=True))[0]
    assert not run(engine, expected, expected, Criterion(bitwise=True, equal_nan=False))[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_casts_are_told_from_other_close_values(engine):
    expected = oracle.awkward(seeded(), "float32", (400,))
    with np.errstate(all="ignore"):
        cast = expected.astype(oracle.numpy_type("bfloat16"))
    truncated = (expected.view(np.uint32) >> 16).astype(np.uint16).view(cast.dtype)
    assert run(engine, cast, expected, Criterion())[1].uncast == 0
    assert run(engine, truncated, expected, Criterion())[1].uncast > 50


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("scale", [1.0, 1e-200, 1e200])
def test_norms_neither_overflow_nor_underflow(engine, scale):
    actual, expected = seeded().standard_normal((2, 300))
    _, found = run(engine, actual * scale, expected * scale, Criterion())
    norm = np.linalg.norm
    assert found.rel_l2 == pytest.approx(norm(actual - expected) / norm(expected))
    assert found.cosine == pytest.approx(actual @ expected / norm(actual) / norm(expected))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [(), (5000,), (70, 130), (40, 3, 5), (2, 3, 17, 33)])
def test_strides_and_masks_leave_the_statistics_unchanged(engine, shape):
    rng = seeded(shape)
    expected = np.asarray(rng.integers(1, 9, shape), np.float32)
    actual = np.asarray(expected + 3 * (rng.random(shape) < 0.02), np.float32)  # All errors tie.
    mask = np.asarray(rng.random(shape) < 0.8)
    flags = (actual != expected) & mask
    for order in "CF":
        passed, found = run(engine, actual.copy(order), expected, Criterion(), mask)
        assert (passed, found.count, found.mismatched) == (not flags.any(), mask.sum(), flags.sum())
        if flags.any():
            first = tuple(np.argwhere(flags)[0])
            assert found.worst == (3, first, actual[first], expected[first])
        assert run(engine, expected.copy(order), expected, Criterion())[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_gain_and_bias_are_undone(engine):
    expected = np.arange(1, 100, dtype=np.float32)
    assert run(engine, expected * 2 + 4, expected, Criterion(gain=0.5, bias=-2.0))[0]
    assert not run(engine, expected * 2 + 4, expected, Criterion(gain=0.5))[0]


@pytest.mark.parametrize("name", ["bfloat16", "float64", "complex64"])
def test_runs_of_clean_wrong_and_nonfinite_values(name):
    """The kernel guesses each chunk from the last, and must notice every wrong guess."""
    rng = seeded(name)
    expected = rng.uniform(1, 2, (60, 2048))
    actual = expected * rng.choice([1, 1.005, 1.01, 1.5], (60, 1))
    for side in (actual, expected, actual, expected):
        side[rng.integers(60, size=4), 7] = [np.nan, np.inf, -np.inf, 0]
    sides = [side.astype(oracle.numpy_type(name)) for side in (actual, expected)]
    compiled, plain = (run(engine, *sides, Criterion(0.02))[1] for engine in ("numba", "numpy"))
    for fact in ("mismatched", "nonfinite_mismatched", "nan_matched", "largest", "worst", "peak"):
        assert getattr(compiled, fact) == getattr(plain, fact)
    for fact in ("max_rel", "max_excess", "rel_l2", "cosine"):
        assert getattr(compiled, fact) == pytest.approx(getattr(plain, fact))
    assert compiled.nonfinite.at == plain.nonfinite.at
    assert compiled.mismatch_indices[0].tolist() == plain.mismatch_indices[0].tolist()


@pytest.mark.parametrize("engine", ["numpy", "numba"])
def test_a_match_whose_limit_overflows_asks_for_no_more_atol(engine):
    actual, expected = np.array([1.6e308, 3.0]), np.array([1.7e308, 0.0])
    assert run(engine, actual, expected, Criterion(rtol=2.0, atol=1.0))[1].max_excess == 2.0
