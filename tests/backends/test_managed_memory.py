"""CUDA managed memory is a GPU's, though NumPy would agree to read it in place."""

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.backends import view_of


class Managed:
    """Stands in for an array in managed memory, whose kernel has not finished yet."""

    def __init__(self, values):
        self.values = values
        self.dtype, self.shape, self.strides = values.dtype, values.shape, values.strides

    def __dlpack_device__(self):
        return 13, 0

    def __dlpack__(self, **options):
        return np.zeros_like(self.values).__dlpack__(**options)


class ManagedCupy(Managed):
    def __getitem__(self, box):
        return ManagedCupy(self.values[box])

    def get(self):
        return self.values


def test_managed_memory_is_never_read_behind_its_librarys_back():
    values = np.arange(6.0)
    assert view_of(ManagedCupy(values)).device == "cuda:0"
    tm.assert_equal(ManagedCupy(values), values)
    with pytest.raises(tm.Error, match="on a GPU"):
        tm.assert_equal(Managed(values), values)
