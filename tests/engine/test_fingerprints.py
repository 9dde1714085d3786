"""Fingerprints ignore order, add up, and survive casts."""

import ml_dtypes
import numpy as np
import pytest

from tensormatch.backends import tensor_of
from tensormatch.core.dtypes import dtype_of
from tensormatch.engine.fingerprints import common_type, fingerprint, line_fingerprints

WEIGHT = np.random.default_rng(0).normal(size=(300, 400)).astype(np.float32)


def of(array, dtype=None):
    return fingerprint(tensor_of(array), dtype)


def test_order_shape_and_padding_do_not_count():
    assert of(WEIGHT) == of(WEIGHT.T) == of(WEIGHT.ravel()[::-1]) == of(np.pad(WEIGHT, 2))


def test_a_fused_tensor_has_the_sum_of_its_parts():
    assert of(WEIGHT) == (of(WEIGHT[:70]) + of(WEIGHT[70:])) % 2**64


def test_changes_that_keep_the_sum_count():
    assert of(np.array([1, 4], np.int8)) != of(np.array([2, 3], np.int8))
    assert of(np.array(1.0)) != of(np.array(-1.0))


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_cast_has_the_same_fingerprint_in_the_common_type(narrow):
    dtype = common_type(dtype_of("float32"), dtype_of(narrow))
    assert of(WEIGHT, dtype) == of(WEIGHT.astype(narrow), dtype)


def test_lines_have_the_fingerprints_of_rows_and_columns():
    rows, columns = line_fingerprints(tensor_of(WEIGHT), [[1], [0]])
    assert (rows[7, 0], columns[0, 9]) == (of(WEIGHT[7]), of(WEIGHT[:, 9]))
