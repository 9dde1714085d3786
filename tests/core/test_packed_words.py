"""Codes of any width in words of any width, against Python's integers."""

import numpy as np
import pytest
from formats.writers import check_view

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.packing import Fields, Unpacked
from tensormatch.core.view import ArrayView


def words(dtype, *shape):
    data = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("word", ["uint8", "int16", "int32"])
def test_a_stream_of_bits(word, bits):
    stored = words(word, 11, 3).T
    count = stored[0].nbytes * 8 // bits
    rows = [int.from_bytes(row.tobytes(), "little") for row in stored]
    codes = [[row >> at * bits & 2**bits - 1 for at in range(count)] for row in rows]
    view = Unpacked(ArrayView(stored, DTYPES[word]), DTYPES[f"uint{bits}"])
    check_view(view, np.array(codes, np.uint8))


@pytest.mark.parametrize("axis", [0, -2])
def test_fields_in_any_order_along_an_outer_axis(axis):
    stored, places = words("int32", 2, 3, 5), (0, 4, 1, 5, 2, 6, 3, 7)
    slices = [row >> 4 * place & 15 for row in np.moveaxis(stored, axis, 0) for place in places]
    view = Fields(ArrayView(stored, DTYPES["int32"]), DTYPES["uint4"], axis, places)
    check_view(view, np.stack(slices, axis).astype(np.uint8))
