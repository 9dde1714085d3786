"""Assembled and reshaped views give the blocks that NumPy gives."""

import pickle

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.core.assembled import Assembled, Piece, concatenate, filled
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.quantization import Quantization
from tensormatch.core.view import ArrayView, Reshaped

FLOAT = DTYPES["float32"]


def counting(*shape, start=1):
    values = np.arange(start, start + np.prod(shape, dtype=int), dtype=np.float32)
    return ArrayView(values.reshape(shape), FLOAT)


def assert_reads_like(view, array, boxes=30):
    generator = np.random.default_rng(0)
    assert np.array_equal(view.read(), array)
    for _ in range(boxes):
        box = tuple(slice(*sorted(generator.integers(0, n + 1, 2).tolist())) for n in array.shape)
        assert np.array_equal(view.read(box), array[box])
    if array.ndim and array.size:
        points = tuple(generator.integers(0, size, 50) for size in array.shape)
        assert np.array_equal(view.take(points), array[points])


def test_places_without_a_piece_hold_zeros():
    one, other = counting(2, 3), counting(3, 2, start=50)
    view = Assembled(FLOAT, (6, 5), [Piece((0, 0), one), Piece((2, 3), other)])
    array = np.zeros((6, 5), np.float32)
    array[:2, :3], array[2:5, 3:] = one.data, other.data
    assert_reads_like(pickle.loads(pickle.dumps(view)), array)


def test_a_block_within_one_piece_is_no_copy():
    parts = [counting(4, 3), counting(2, 3)]
    block = concatenate(parts, 0).read((slice(4, 6), slice(0, 3)))
    assert np.shares_memory(block, parts[1].data)


def test_each_piece_keeps_its_bounds():
    parts = [counting(2), counting(1)]
    for part, bound in zip(parts, (5, 7), strict=True):
        part.quantization = Quantization("Q", filled(FLOAT, part.shape, bound))
    assert concatenate(parts, 0).quantization.max_error.read().tolist() == [5, 5, 7]


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(tm.Error, match=r"\(2, 3\) and \(2, 4\) cannot be joined on axis 0"):
        concatenate([counting(2, 3), counting(2, 4)], 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((6, 4), (4, 6)),
        ((1, 12, 1, 5), (3, 4, 5, 1)),
        ((), (1, 1)),
        ((1,), ()),
        ((0, 3), (3, 0)),
        ((600, 800), (600, 4, 200)),
        ((3, 400, 500), (600000,)),
        ((900, 700), (700, 900)),
    ],
)
def test_a_reshape_reads_any_box(old, new):
    source = counting(*old[::-1]).permute(range(len(old))[::-1])
    assert_reads_like(Reshaped(source, new), source.data.reshape(new))
