"""`Factory`: exact values and strides, the same on every backend."""

import numpy as np
import pytest

import tensormatch as tm


def test_normal_values_follow_the_seed_whatever_the_strides():
    columns = tm.Factory("bfloat16").normal((30, 40), dim_order=(1, 0))
    assert columns.strides == (1, 30)
    tm.assert_equal(columns, tm.Factory("bfloat16").normal((30, 40)))
    with pytest.raises(tm.Error, match="float type"):
        tm.Factory("int8").normal(3)


@pytest.fixture(params=["numpy", "torch", "jax"])
def backend(request):
    return request.param


@pytest.mark.parametrize(
    ("expression", "phrase"),
    [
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
        eval(expression, {"tm": tm})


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


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float4_e2m1fn", 100), ("float4_e2m1fn", np.nan), ("float8_e4m3fn", np.inf)],
)
def test_a_small_float_does_not_saturate_silently(dtype, value):
    with pytest.raises(tm.Error, match="cannot hold"):
        tm.Factory(dtype).full(1, value)
