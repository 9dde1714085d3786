"""Forms of a call that PyTorch has for only some operations work alike on every backend."""

import jax
import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch import named

REDUCTIONS = (
    "sum mean prod logsumexp norm std var all any median nanmedian min max amin amax argmin argmax"
)
writable = pytest.mark.parametrize("backend", ["numpy", "torch"])


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_a_reduction_over_none_reduces_every_dimension(make, name):
    x, reduce = make("N=2 C=3"), getattr(named, name)
    expected = reduce(tm.Tensor(x.numpy().ravel()), dim=0)
    expected = expected.values if isinstance(expected, tuple) else expected
    whole, kept = reduce(x, dim=None), reduce(x, dim=None, keepdim=True)
    assert (whole.shape, kept.shape, kept.names) == ((), (1, 1), ("N", "C"))
    assert [whole.item(), kept.item()] == pytest.approx([expected.item()] * 2, rel=1e-5)
    assert reduce(x, dim=[]).names == (x.names if name in ("all", "any") else ())


def test_none_by_position_and_keepdim_alone(make):
    x = make("N=1 C=3")
    assert x.max(None).equal(x.max()) and x.squeeze(None).names == ("C",)
    assert x.sum(keepdim=True).shape == x.prod(None, True).shape == (1, 1)
    assert x.sum().logsumexp(None).allclose(x.sum())
    assert named.contiguous(input=x).equal(x)


@writable
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("threshold", (0.5, 2.0)), ("relu", ()), ("sum", ()), ("flip", (["C"],)), ("t", ())],
)
def test_out(make, backend, name, arguments):
    x, function = make("N=2 C=3"), getattr(named, name)
    out = named.empty(0, backend=backend)
    assert function(x, *arguments, out=out) is out and out.equal(function(x, *arguments))


@writable
def test_out_must_fit(make, backend):
    x = make("N=2 C=3")
    with pytest.raises(tm.Error, match="does not fit"):
        named.relu(x, out=named.empty(4, 3, backend=backend))
    with pytest.raises(tm.Error, match="int32"):
        named.relu(x, out=named.empty(2, 3, dtype="int32", backend=backend))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("dropout", (1.0,)), ("threshold", (0.0, 2.0)), ("relu", ()), ("silu", ())],
)
def test_inplace(make, backend, name, arguments):
    x, function = make("N=2", np.float32([-1, 1])), getattr(named, name)
    array, expected = x.array, function(x, *arguments, inplace=False)
    assert x.tolist() == [-1, 1] != expected.tolist()
    if backend == "jax":
        with pytest.raises(tm.Error, match="immutable"):
            function(x, *arguments, inplace=True)
    else:
        assert function(x, *arguments, inplace=True) is x
        assert x.array is array and x.equal(expected)


@pytest.mark.parametrize(
    ("dtype", "is_float", "is_complex", "size"),
    [
        ("bfloat16", True, False, 2),
        ("float8_e4m3fn", True, False, 1),
        ("complex64", False, True, 8),
        ("int32", False, False, 4),
        ("bool", False, False, 1),
    ],
)
def test_questions_about_the_dtype(backend, dtype, is_float, is_complex, size):
    x = named.zeros(2, 3, dtype=dtype, backend=backend)
    assert x.is_floating_point() is named.is_floating_point(x.array) is is_float
    assert x.is_complex() is named.is_complex(x) is is_complex
    assert x.is_signed() is named.is_signed(x) is (dtype != "bool")
    assert (x.element_size(), x.nelement(), x.ndimension()) == (size, 6, 2)


def test_a_product_over_several_dimensions(make):
    x = make("N=2 C=3 W=2")
    tm.assert_close(x.prod(["W", "N"]), x.numpy().prod((0, 2)))
    assert x.prod(("N", "W"), keepdim=True).shape == (1, 3, 1) and x.prod("C").names == ("N", "W")


@writable
@pytest.mark.parametrize("name", ["sum", "exp", "matmul", "amax", "clone"])
def test_out_of_another_dtype_takes_a_cast_that_keeps_the_kind(make, backend, name):
    x, function = make("_=2 _=2"), getattr(named, name)
    arguments = {"matmul": (x, x), "sum": (x, 0), "amax": (x, 0)}.get(name, (x,))
    for dtype in ("bfloat16", "float64"):
        out = function(*arguments, out=named.empty(0, dtype=dtype, backend=backend))
        assert out.equal(function(*arguments).to(dtype))
    with pytest.raises(tm.Error, match="float32 cannot be written to int32"):
        function(*arguments, out=named.empty(0, dtype="int32", backend=backend))


def test_dropout_takes_a_generator(make, backend):
    seeded = {"numpy": np.random.default_rng, "jax": jax.random.key}
    seeded["torch"] = lambda seed: torch.Generator().manual_seed(seed)
    x = make("N=64", np.ones(64, "f4"))
    first, again, other = (x.dropout(generator=seeded[backend](seed)) for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other) and set(first.tolist()) == {0, 2}
