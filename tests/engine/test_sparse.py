"""Sparse tensors whose shapes are far too large to read."""

import numpy as np
import pytest
import scipy.sparse
import torch

import tensormatch as tm
from tensormatch.check.criteria.baseline import Rounding
from tensormatch.cli import main

SIDE = 3_000_000

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def huge(values, shape=(SIDE, SIDE)):
    indices = torch.tensor([[0, 7, SIDE - 1], [5, 9, 2]])
    return torch.sparse_coo_tensor(indices, torch.tensor(values), shape)


ACTUAL, EXPECTED = [1.0, 2.5, 3.0], [1.0, 2.0, 3.0]


@pytest.mark.parametrize(
    ("mask", "count", "mismatched"),
    [
        (torch.arange(SIDE) != 9, SIDE * (SIDE - 1), 0),
        ((torch.arange(SIDE) < 8)[:, None], 8 * SIDE, 1),
        ((torch.arange(SIDE) < 10).int(), 10 * SIDE, 1),
        ([True, False, True], 2, 0),
        ([1.0, 1.0, 0.0], 2, 1),
    ],
)
def test_masks(mask, count, mismatched):
    mask = huge(mask) if isinstance(mask, list) else mask
    (entry,) = tm.compare(huge(ACTUAL), huge(EXPECTED), mask=mask).entries
    assert (entry.count, entry.mismatched) == (count, mismatched)
    assert tm.all_close(huge(ACTUAL), huge(EXPECTED), mask=mask) is (not mismatched)


def test_flatten_align_and_baseline():
    flat = torch.sparse_coo_tensor([[5, 7 * SIDE + 9, (SIDE - 1) * SIDE + 2]], EXPECTED, (SIDE**2,))
    tm.assert_equal(huge(EXPECTED), flat, flatten=True)
    assert tm.compare(huge(ACTUAL), flat, flatten=True).entries[0].worst.at == (7 * SIDE + 9,)
    assert "shape" in tm.compare(huge(EXPECTED), flat).entries[0].problems
    tm.assert_close(huge(EXPECTED), huge(EXPECTED).double(), baseline=huge(EXPECTED))
    assert not tm.compare(huge(ACTUAL), huge(EXPECTED).double(), baseline=huge(EXPECTED))
    tm.assert_close(huge(EXPECTED).half(), huge(EXPECTED), check_dtype=False)


def test_a_baseline_excuses_overflow():
    exact = huge([1.0, 1e5, 65_000.0]).double()
    baseline = huge([1.0, np.inf, np.inf]).half()
    assert (
        tm.compare(baseline.clone(), exact, baseline=exact.half()).entries[0].nonfinite_mismatched
    )
    assert tm.compare(exact.half(), exact, baseline=exact.half())
    assert tm.compare(baseline.clone(), exact, baseline=Rounding(baseline))
    assert not tm.compare(huge([1.5, np.inf, 65_000.0]).half(), exact, baseline=exact.half())


def test_show_stats(tmp_path, capsys):
    torch.save({"graph": huge([1.0, float("nan"), 3.0])}, tmp_path / "graph.pt")
    assert main(["show", str(tmp_path / "graph.pt"), "--stats"]) == 0
    assert "0 to 3  1 NaN" in capsys.readouterr().out


def test_check_layout_tells_formats_apart(tmp_path):
    dense = torch.eye(4)
    formats = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr 2x2": dense.to_sparse_bsr((2, 2)),
        "bsr 1x4": dense.to_sparse_bsr((1, 4)),
    }
    saved = {name: formats[name] for name in ("coo", "csr", "csc")}
    torch.save(saved, tmp_path / "all.pt")
    tm.assert_equal(tm.load(tmp_path / "all.pt"), saved, check_layout=True)
    for name, one in formats.items():
        for other_name, other in formats.items():
            (entry,) = tm.compare(one, other, check_layout=True).entries
            wanted = f"sparse {name}, expected sparse {other_name}"
            assert entry.differences == ({} if one is other else {"layout": wanted})
    matrix = scipy.sparse.csr_array(np.eye(4, dtype="f4"))
    assert tm.all_equal(matrix, formats["csr"], check_layout=True)
    assert tm.all_equal(matrix.tobsr((2, 2)), formats["bsr 2x2"], check_layout=True)
    assert not tm.all_equal(matrix, formats["csc"], check_layout=True)
