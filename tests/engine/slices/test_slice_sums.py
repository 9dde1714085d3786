"""Every engine's sums of slices, against plain NumPy."""

import numpy as np
import oracle
import pytest
from engines import ENGINES, on_device, scanning_with

from tensormatch.backends import view_of
from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.slices import sums
from tensormatch.engine.slices.sums import Cutoffs, Slicing


def plainly(actual, expected, slicing):
    a, e = (np.atleast_1d(side).astype(float) for side in (actual, expected))
    ceiling, rounding, outlier = slicing.cutoffs
    with np.errstate(invalid="ignore"):
        gap = abs(a - e)
        kept = (gap < np.inf) & (gap <= outlier) & ((abs(e) < ceiling) | (gap > rounding * abs(e)))
    gap, a, e = (np.where(kept, abs(x), 0) for x in (gap, a, e))
    bins = [at >> sums.slice_bits(n) for at, n in zip(np.indices(a.shape), a.shape, strict=True)]
    weights = np.prod([w[at] for w, at in zip(slicing.weights or (), bins, strict=False)], 0)
    terms = [weights * gap**2, weights * e**2, (weights * e**2) ** 2, weights * e * (a - e)]
    terms.append(gap + e > 0)
    by_axis = [[np.bincount(at.ravel(), term.ravel()) for term in terms] for at in bins]
    return np.concatenate(by_axis, 1), e.max(), gap.max()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("shape", [(), (1003,), (70, 90), (3, 5, 270), (700, 3)])
def test_sums_of_slices(engine, shape, monkeypatch):
    monkeypatch.setattr(sums, "_BINS", 6)  # So that the longer axes share bins.
    rng = np.random.default_rng(0)
    make = on_device if engine == "triton" else view_of
    weights = tuple(rng.random(of.shape[1]) for of in sums.no_sums(shape))
    for scale, special, slicing in [
        (1.0, 0.0, Slicing()),
        (1.0, np.nan, Slicing(weights)),
        (1e-20, np.inf, Slicing(tuple(w * 1e-20 for w in weights))),
        (1.0, 0.0, Slicing(cutoffs=Cutoffs(1.0, np.inf))),
        (1e20, 0.0, Slicing(weights, Cutoffs(1e20, 0.01, 0.05e20))),
    ]:
        exact = np.asarray(rng.standard_normal(shape) * scale)
        exact.flat[500:501] = special
        noisy = exact * (1 + 0.02 * rng.standard_normal(shape))
        actual, expected = (np.array(x, oracle.numpy_type("bfloat16")) for x in (noisy, exact))
        with scanning_with(engine):
            pair = Pair(make(actual.copy("F")), make(expected))
            found = scan.slice_sums(pair, Criterion(), slicing, 1.0)
        wanted, peak, largest = plainly(actual, expected, slicing)
        got = np.concatenate(found.slices, 1)
        assert (abs(got - wanted) <= 1e-5 * abs(wanted).max(1, keepdims=True)).all()
        assert (found.peak, found.max_excess) == (peak, largest)
        assert (found.nonfinite_mismatched, found.nan_matched) == (0, np.isnan(exact).sum())


@pytest.mark.parametrize("engine", ENGINES)
def test_masks_gains_and_nan(engine):
    make = on_device if engine == "triton" else view_of
    expected = np.ones((40, 600), oracle.numpy_type("bfloat16"))
    actual, mask = expected + expected, np.ones(expected.shape, bool)
    actual[3, 4], actual[39, 599], mask[3] = np.nan, np.inf, False
    with scanning_with(engine):
        pair = Pair(make(actual), make(expected), make(mask))
        found = scan.slice_sums(pair, Criterion(gain=0.5), Slicing(), 1.0)
    assert (found.nonfinite_mismatched, found.max_excess) == (1, 0)
    assert found.slices[0][sums.COUNT].tolist() == [600] * 3 + [0] + [600] * 35 + [599]
