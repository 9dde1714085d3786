import numpy as np
import pytest

import tensormatch as tm
from tensormatch import named


@pytest.mark.parametrize("kind", ["empty", "zeros", "ones", "rand", "randn"])
def test_factories(backend, kind):
    make, like = getattr(named, kind), getattr(named, f"{kind}_like")
    x = make(N=2, C=3, backend=backend, device="cpu")
    for made in (x, make(2, 3, names="N C", backend=backend), like(x)):
        assert isinstance(made, tm.Tensor["N=2 C=3", "float32"]) and made.backend == backend
    assert isinstance(like(x, dtype="bfloat16", names="A B"), tm.Tensor["A B", "bfloat16"])
    assert like(x.array).names == (None, None) and make((), backend=backend).shape == ()


def test_full_and_tensor(backend):
    for x in (
        named.full((2,), 7.5, names="N", backend=backend),
        named.full(7.5, N=2, backend=backend),
    ):
        assert (x.tolist(), x.names, x.dtype) == ([7.5, 7.5], ("N",), "float32")
    assert named.full_like(x, 2).equal(named.tensor([2.0, 2.0], "N", backend=backend))
    assert named.full(3, 1, backend=backend).dtype.kind == "int"
    assert named.tensor([1], names=[], backend=backend).names == (None,)
    copied = named.tensor(x, names=None)
    assert copied.equal(x) and copied.address != x.address
    assert named.tensor(x, backend="numpy", dtype="bfloat16").tolist() == [7.5, 7.5]


@pytest.mark.parametrize(
    ("expression", "phrase"),
    [
        ("named.zeros(2, C=3)", "not both"),
        ("named.zeros(-1)", "negative"),
        ("named.zeros(2, dtpye='float32')", "dtpye"),
        ("named.zeros(2, backend='tf')", "unknown backend"),
        ("named.zeros(2, device='cuda')", "cannot be on 'cuda'"),
        ("named.zeros(2, requires_grad=True)", "only PyTorch"),
        ("named.zeros(2, dtype='float64', backend='jax')", "jax_enable_x64"),
        ("named.rand(2, dtype='int32')", "floats"),
        ("named.full((2, 3))", "fill_value"),
        ("tm.Factory('int64', 'jax').ones(2)", "jax_enable_x64"),
        ("tm.Factory('int8').make((2, 2), [1, 2, 3])", "stores 4 values, but the data has 3"),
        ("tm.Factory('int8').make(2, [1, 2], strides=(1, 1))", "needs 1 strides"),
        ("tm.Factory('int8').make(2, [1, 300])", "cannot hold the value 300"),
        ("tm.Factory('int8').full(2, 1.5)", "cannot hold the value 1.5"),
        ("tm.Factory('uint8').arange(300)", "cannot hold the value 256"),
        ("tm.Factory('float16').full(2, 1e6)", "cannot hold"),
        ("tm.Factory('float16').full(2, 1j)", "cannot hold"),
        ("tm.Factory('uint8').random(2, low=-1)", "no range"),
        ("tm.Factory('int8').zeros((2, 2), dim_order=[0])", "all 2 dimensions"),
    ],
)
def test_refusals(expression, phrase):
    with pytest.raises(tm.Error, match=phrase):
        eval(expression, {"named": named, "tm": tm})


def test_make_takes_data_in_storage_order(backend):
    factory, data = tm.Factory("int32", backend), np.arange(6, dtype="i4")
    x = factory.make((2, 3), data, strides=(1, 2), names="N C")
    data[:] = 0
    assert x.tolist() == [[0, 2, 4], [1, 3, 5]] and (backend == "jax" or x.strides == (1, 2))
    assert factory.make({"N": 2, "C": 3}, range(6), dim_order="C N").equal(x)
    assert factory.make((2, 0), []).shape == (2, 0) and factory.make((), [4]).item() == 4


def test_filled_forms(backend):
    factory = tm.Factory("bfloat16", backend)
    x = factory.arange((2, 3, 4, 5), "N C H W", dim_order="channels_last")
    assert x.flatten().tolist() == list(range(120))
    assert backend == "jax" or x.strides == (60, 1, 15, 3)
    filled = factory.zeros_like(x), factory.ones_like(x), factory.full_like(x, 2)
    for value, made in enumerate(filled):
        assert isinstance(made, tm.Tensor["N C H W=5", "bfloat16"]) and (made == value).all()
    assert (factory.zeros(2) + factory.ones(2)).tolist() == [1, 1]
    assert factory.arange(3, start=1, step=0.5).tolist() == [1, 1.5, 2]


def test_large_integers_stay_exact():
    assert tm.Factory("uint64").make(2, [1, 2**64 - 1]).tolist() == [1, 2**64 - 1]


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int8", "bool"]
)
def test_random_is_the_same_on_every_backend_and_layout(backend, dtype):
    expected = tm.Factory(dtype, seed=3).random((4, 5), special=True)
    gappy = tm.Factory(dtype, backend, seed=3).random((4, 5), special=True, contiguous=False)
    tm.assert_equal(gappy, expected, bitwise=True)
    assert backend == "jax" or not gappy.is_contiguous()
    assert not tm.all_equal(tm.Factory(dtype, seed=4).random((4, 5), special=True), expected)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float4_e2m1fn", "uint64", "int4"])
def test_random_stays_in_its_range(dtype):
    values = tm.Factory(dtype).random(2000, low=1, high=4).numpy().astype(float)
    assert 1 <= values.min() < 1.1 and 3 <= values.max() < 4


def test_random_special_values():
    values = tm.Factory("float16").random(20, special=True).numpy()
    assert np.isnan(values).sum() == 1 and {np.inf, -np.inf, 65504, 2**-24} < set(values.tolist())
    assert {-128, 127} < set(tm.Factory("int8").random(20, special=True).tolist())
