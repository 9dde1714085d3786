"""The map in a terminal, drawn from real comparisons."""

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.report.picture import draw


def drawn(wrong, blocks=False, **options):
    expected = np.ones(wrong.shape, np.float32)
    [entry] = tm.compare(expected + wrong.astype(np.float32), expected, **options).entries
    return draw(entry.picture, blocks) if entry.picture else []


def test_a_triangle_keeps_its_shape_and_names():
    assert drawn(np.triu(np.ones((32, 32)), 1), names="query key") == [
        "query  0 .++++###########################",
        "       8 .........++++###################",
        "      16 .................++++###########",
        "      24 .........................++++###",
        "         0             key             31",
        "         differing: # most  + some  . none",
    ]


@pytest.mark.parametrize("order", ["seq dim", "dim seq"])
def test_whole_slices_take_one_line(order):
    wrong = np.zeros((64, 16))
    wrong[60:] = 1
    strip, ruler, _ = drawn(wrong if order == "seq dim" else wrong.T, names=order)
    assert len(strip) >= 32 and strip == ("#" * (len(strip) // 16)).rjust(len(strip), ".")
    assert ruler.split() == ["0", "seq", "63"]


def test_no_map_where_it_adds_nothing():
    assert drawn(np.ones((40, 40))) == drawn(np.eye(3)) == drawn(np.ones(())) == []


def test_any_map_fits_and_loses_no_lone_mismatch():
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = np.ceil(2 ** rng.uniform(2.5, 6.5, rng.integers(2, 4))).astype(int)
        wrong = np.zeros(shape)
        wrong[tuple(rng.integers(shape))] = 1
        names = [f"{'long' * rng.integers(9)}n{axis}" for axis in range(len(shape))]
        plain, blocks = drawn(wrong, names=names), drawn(wrong, True, names=names)
        assert 3 <= len(plain) == len(blocks) <= 6
        assert max(map(len, plain + blocks)) <= 64
        assert "".join(plain).isascii() and not "".join(blocks).isascii()
        assert sum("+" in line or "#" in line for line in plain[:-2]) == 1
