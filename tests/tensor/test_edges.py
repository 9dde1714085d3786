"""Inputs on which NumPy or JAX, left to themselves, would not do what PyTorch does."""

import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch import named


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("call", ["sigmoid()", "softmax(0)", "cumsum(0)", "cumprod(0)"])
def test_small_integers_do_not_wrap_around(make, call):
    values = np.array([200, 2, 100], "uint8")
    result = eval(f"x.{call}", {"x": make("N=3", values)})
    expected = eval(f"x.{call}", {"x": torch.tensor(values).double()})
    tm.assert_close(result, expected, check_dtype=False)


def test_the_sign_of_nan(make):
    assert make("N=3", np.array([np.nan, -2, 3], "f4")).sign().tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    "name", ["sum", "mean", "max", "median", "mode", "sort", "argsort", "cumsum", "cummax"]
)
def test_a_scalar_answers_to_dimension_0(make, name):
    scalar = make("", np.float32(1.5))
    result, expected = getattr(scalar, name)(-1), getattr(torch.tensor(1.5), name)(-1)
    if isinstance(expected, tuple):
        result, expected = list(result), list(expected)
    tm.assert_equal(result, expected, check_dtype=False)


def test_no_index_is_clamped(make):
    x = make("N=2 C=3")
    assert x[[1, 0]].names == ("N", "C")
    for key in (np.int64(2), [0, 2], make("K=1", [-3]), {"C": [3]}):
        with pytest.raises(IndexError):
            x[key]


def test_aliases_check_names(make):
    x = make("N=2 C=2")
    assert x.greater(x).names == x.fix().names == ("N", "C")
    with pytest.raises(tm.Error, match="do not match"):
        x.not_equal(x.t())


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_destinations(make, backend):
    x = make("N=2 C=2")
    assert named.add(x, x, out=named.empty(0, backend=backend)).equal(x + x)
    with pytest.raises(tm.Error, match="Name mismatch"):
        named.masked_select(x, x > 0, out=make("A=4"))
    before = x.clone()
    x.rename("A", "B").swapdims_(0, 1)
    x.rename(None).as_strided_((4,), (1,))
    assert x.equal(before)


def test_an_unknown_option_is_not_a_dimension():
    with pytest.raises(tm.Error, match="pin_memory="):
        named.zeros(N=2, pin_memory=True)
    assert named.zeros(size=(2, 3), names="N C").shape == (2, 3)


def test_numpys_copyto_checks_names():
    x = named.ones(N=2, C=2)
    with pytest.raises(tm.Error, match="do not match"):
        np.copyto(x, x.t())
