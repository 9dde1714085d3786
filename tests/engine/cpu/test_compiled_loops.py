"""The compiled loops take short cuts on long blocks, and must agree with NumPy's all the same."""

import numpy as np
import oracle
import pytest
from engines import numba_loop, run, scanning_with

from tensormatch.backends import view_of
from tensormatch.core.dtypes import dtype_of
from tensormatch.engine import scan
from tensormatch.engine.cpu import copies
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.plan import Traits

SHAPE = 48, 2048
EXACT = "mismatched", "nonfinite_mismatched", "nan_matched", "uncast", "largest", "worst", "peak"


def assert_same(compiled, plain):
    for fact in EXACT:
        assert getattr(compiled, fact) == getattr(plain, fact), fact
    for fact in ("max_rel", "max_excess", "error_squares", "actual_squares", "expected_squares"):
        assert getattr(compiled, fact) == pytest.approx(getattr(plain, fact), rel=4e-6, abs=0), fact
    assert str(compiled.mismatch_indices) == str(plain.mismatch_indices)


@pytest.mark.parametrize("types", [("float32",) * 2, ("bfloat16",) * 2, ("bfloat16", "float32")])
@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_statistics_in_float32_keep_counts_and_places_exact(types, scale):
    rng = np.random.default_rng(0)
    for seed in range(6):
        expected = rng.standard_normal(SHAPE) * scale
        gains = rng.choice([1, 1 + 1e-6, 1.005, 1.25, 0, -1, 1e-20], (SHAPE[0], 1))
        actual = expected * (gains if seed % 2 else np.sort(gains, 0))
        sides = [
            x.astype(oracle.numpy_type(t)) for x, t in zip((actual, expected), types, strict=True)
        ]
        criterion = Criterion(*[(0, 0), (0.25, 0), (1e-6, 1e-5 * scale)][seed % 3])
        assert_same(*(run(engine, *sides, criterion)[1] for engine in ("numba", "numpy")))


def test_gaps_that_float32_rounds_alike_are_still_ranked():
    expected = np.ones(SHAPE, np.float32)
    expected[:, 5] = -1e-12 * np.r_[1:21, 50, 22:49]
    actual = np.ones(SHAPE, np.float32)
    for atol in (0.5, 1 + 30e-12):  # The second lies between gaps that all round to 1.
        compiled, plain = (
            run(e, actual, expected, Criterion(atol=atol))[1] for e in ("numba", "numpy")
        )
        assert compiled.worst.at == (20, 5)
        assert_same(compiled, plain)


def test_each_value_can_have_its_own_atol():
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(SHAPE).astype(np.float32)
    extra = rng.random(SHAPE, np.float32)
    actual = expected + extra * rng.choice(np.float32([0.5, 0.5, 1, 1.1]), (SHAPE[0], 1))
    extra[7, :3], extra[9] = [np.nan, np.inf, 0], np.finfo("f4").max
    actual[9, 9] = np.inf
    limits = np.where(np.isfinite(extra), extra, 0).astype(float)
    wrong = abs(actual.astype(float) - expected) > limits
    results = []
    for engine in ("numba", "numpy"):
        with scanning_with(engine):
            pair = Pair(view_of(actual), view_of(expected), extra_atol=view_of(extra))
            results.append(scan.measure(pair, Criterion()))
            assert scan.passes(pair._replace(mask=view_of(~wrong)), Criterion())
            for row in (7, 9):
                mask = ~wrong | (np.arange(SHAPE[0]) == row)[:, None]
                assert not scan.passes(pair._replace(mask=view_of(mask)), Criterion())
    assert results[0].mismatched == wrong.sum()
    assert_same(*results)


@pytest.mark.parametrize("word", ["u1", "u2", "u4", "u8"])
def test_transposing_copies(word):
    rng = np.random.default_rng(0)
    loop = numba_loop(Traits(dtype_of(word), dtype_of(word), True, False), "gather")
    copied = 0
    for _ in range(200):
        shape = rng.choice([1, 2, 3, 9, 16, 17, 40], rng.integers(2, 5))
        stored = rng.integers(0, 256, shape + 1).astype(word)
        steps = [*rng.choice([1, 1, -1, 2], len(shape) - 1), 1]
        block = stored[tuple(slice(rng.integers(2), None, step) for step in steps)]
        block = block.transpose(rng.permutation(len(shape)))
        if copies.transposition(block):
            copied += 1
            assert np.array_equal(loop.gather(block), block.ravel())
    assert copied > 50
