"""Packing and unpacking, against a reference that places one value at a time."""

import itertools
import pickle
import tracemalloc

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensormatch as tm
from tensormatch.backends import view_of
from tensormatch.core.layouts.blocked import BlockedView
from tensormatch.tensor import blocked


@st.composite
def cases(draw):
    """A shape, and a layout's terms as (axis, block size or 0), in any order."""
    shape = draw(st.lists(st.integers(0, 9), min_size=1, max_size=4))
    block = st.tuples(st.integers(0, len(shape) - 1), st.integers(1, 5))
    terms = [(axis, 0) for axis in range(len(shape))] + draw(st.lists(block, max_size=3))
    return tuple(shape), draw(st.permutations(terms))


def spelled(terms):
    return "".join(f"{size}{'pqrs'[axis]}" if size else "PQRS"[axis] for axis, size in terms)


def packed_by_hand(values, terms):
    volumes = [
        int(np.prod([size for a, size in terms if a == axis and size]))
        for axis in range(values.ndim)
    ]
    storage = np.zeros([size or -(-values.shape[a] // volumes[a]) for a, size in terms], "i4")
    for index in np.ndindex(values.shape):
        rest, place = list(index), []
        for axis, size in reversed(terms):
            if size:
                rest[axis], digit = divmod(rest[axis], size)
            else:
                digit = index[axis] // volumes[axis]
            place.insert(0, digit)
        storage[tuple(place)] = values[index]
    return storage


@settings(derandomize=True, max_examples=250, deadline=None)
@given(cases(), st.data())
def test_random_layouts_round_trip(case, data):
    shape, terms = case
    values = np.arange(1, np.prod(shape) + 1, dtype="i4").reshape(shape)
    names = tuple("PQRS"[: len(shape)])
    stored = tm.Tensor(values, names).to_layout(spelled(terms))
    assert np.array_equal(stored.storage, packed_by_hand(values, terms))

    raw = np.where(stored.storage == 0, -1, stored.storage).ravel()
    back = tm.Tensor.from_storage(raw, shape=shape, layout=stored.layout, names=names)
    assert np.array_equal(back.array, values)
    view = view_of(back)
    ends = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape]
    box = tuple(slice(*pair) for pair in ends)
    assert np.array_equal(view.read(box), values[box])
    points = np.nonzero(values % 3 == 0)
    assert np.array_equal(view.take(points), values[points])
    assert np.array_equal(view.tiling.points(view.tiling.offsets(points)), points)


def test_a_tensor_of_many_steps_matches_pad_and_transpose():
    values = np.random.default_rng(0).random((3, 37, 100, 130), "f4")
    padded = np.pad(values, [(0, 0), (0, 11), (0, 0), (0, 0)]).reshape(3, 3, 16, 100, 130)
    stored = tm.Tensor(values).to_layout("NC1HWC0")
    assert np.array_equal(stored.storage, padded.transpose(0, 1, 3, 4, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "complex64"])
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_storage_stays_in_its_framework(backend, dtype):
    values = np.arange(36).reshape(2, 3, 2, 3) % 7
    if backend == "torch":
        array = torch.from_numpy(values).to(getattr(torch, dtype))
    else:
        array = (np if backend == "numpy" else jnp).asarray(values, getattr(jnp, dtype))
    stored = tm.Tensor(array).to_layout("kCHW4").to_layout("FRACTAL_Z")
    assert (type(stored.storage), stored.storage.dtype) == (type(array), array.dtype)
    assert tuple(stored.storage.shape) == stored.storage_shape
    back = tm.Tensor.from_storage(
        stored.storage.reshape(-1), shape=values.shape, layout="FRACTAL_Z"
    )
    assert tuple(back.storage.shape) == stored.storage_shape
    assert np.array_equal(view_of(back).values(), values)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_pickle_holds_the_storage_once(ones):
    view = view_of(tm.Tensor(ones((2, 40, 30, 19)), "N H W C").to_layout("NC1HWC0"))
    pickled = pickle.dumps(view.replace(names=tuple("abcd")))
    assert len(pickled) < 1.1 * view.nbytes
    back = pickle.loads(pickled)
    assert (back.names, type(back.storage)) == (tuple("abcd"), type(view.storage))
    back.storage[1, 1, 5, 6, 2] = 7
    assert back.item((1, 5, 6, 18)) == 7


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_gpu_storage_stays_on_the_device(dtype):
    values = torch.randn(2, 37, 5, 3, device="cuda").to(dtype)
    stored = tm.Tensor(values).to_layout("NC1HWC0")
    assert stored.storage.is_cuda
    assert view_of(stored).block(tuple(slice(1, 2) for _ in range(4))).is_cuda
    tm.assert_equal(stored, values)
    assert not tm.all_equal(stored, torch.zeros_like(values))


def test_the_device_path_agrees_with_the_host_path():
    from tensormatch.backends.torch_tensors import TorchView

    values = torch.randn(18, 35, 2, 3)
    host = view_of(tm.Tensor(values).to_layout("FRACTAL_Z"))
    packed = blocked._packed(TorchView(values, host.dtype).replace(gpu=True), host.tiling)
    assert torch.equal(packed.view(host.storage_shape), host.storage)


def test_bytes_are_read_in_place():
    stored = tm.Tensor(np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)).to_layout(
        "FRACTAL_NZ"
    )
    dump = bytearray(stored.storage.tobytes())
    sources = [dump, np.frombuffer(dump, "u2"), torch.frombuffer(dump, dtype=torch.uint8)]
    options = {"shape": (2, 3), "layout": "FRACTAL_NZ", "dtype": "bfloat16"}
    tensors = [tm.Tensor.from_storage(raw, **options) for raw in [bytes(dump), *sources]]
    assert [view_of(t).item((1, 2)) for t in tensors] == [5] * 4
    dump[:] = bytes(len(dump))
    assert [view_of(t).item((1, 2)) for t in tensors] == [5, 0, 0, 0]


def test_narrow_types_are_packed_across_rows():
    values = np.array([[1, -2, 3], [-4, 5, -6], [7, -8, 0]])
    stored = tm.Tensor(values.astype(ml_dtypes.int4)).to_layout((1, 0))
    assert stored.nbytes == 5
    packed = bytes([0xC1, 0xE7, 0x85, 0xA3, 0xF0])
    back = tm.Tensor.from_storage(packed, shape=(3, 3), layout=(1, 0), dtype="int4")
    assert (back.nbytes, back.storage.tobytes()) == (5, packed)
    assert np.array_equal(view_of(back).values(), values)
    assert np.array_equal(view_of(stored).values(), values)


@pytest.mark.parametrize(
    ("raw", "options", "says"),
    [
        (np.zeros(24, "f4"), {}, "which is 96 values, but the storage holds 24"),
        (np.zeros(97, "f4"), {}, "holds 97"),
        (np.zeros((1, 1, 16, 2, 3), "f4"), {}, r"stored as \[1, 1, 2, 3, 16\]"),
        (np.zeros(48, "f4"), {"dtype": "float16"}, "pass its bytes"),
        (bytes(191), {"dtype": "float16"}, "not a whole number"),
        (np.zeros(96), {"shape": (1, -1, 2, 3)}, "negative"),
        (np.zeros(96), {"shape": "1 4 2 3"}, "whole numbers"),
        ("dump.bin", {}, "not an array"),
        (np.ma.masked_less(np.zeros(96), 1), {}, "mask"),
    ],
)
def test_storage_that_does_not_fit_is_refused(raw, options, says):
    with pytest.raises(tm.Error, match=says):
        tm.Tensor.from_storage(raw, **{"shape": (1, 4, 2, 3), "layout": "NC1HWC0", **options})


def test_storage_that_is_only_readable_in_spans():
    values = np.arange(18 * 35, dtype=">f4").reshape(18, 35)
    flat = view_of(tm.Tensor(values).to_layout("FRACTAL_NZ").storage.ravel())
    view = BlockedView(flat.map(np.negative, flat.dtype), values.shape, "FRACTAL_NZ")
    assert np.array_equal(view.read((slice(15, 17), slice(3, 33))), -values[15:17, 3:33])
    assert view.storage.shape == view.storage_shape


LAYOUTS = ["ND", "NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ", "kHWC8", "OIHW4i16o4i"]


@pytest.mark.parametrize(("left", "right"), list(itertools.combinations(LAYOUTS, 2)))
def test_layouts_compare_by_logical_index(left, right):
    values = np.random.default_rng(1).random((18, 35, 2, 3), "f4") + 1
    actual, expected = tm.Tensor(values).to_layout(left), tm.Tensor(values).to_layout(right)
    actual.storage[actual.storage == 0] = np.nan
    tm.assert_equal(actual, expected)
    actual.storage[actual.storage == values[17, 20, 1, 2]] = 9
    (entry,) = tm.compare(actual, expected).to_dict()["entries"]
    assert (entry["mismatched"], entry["max_abs_index"]) == (1, [17, 20, 1, 2])


def test_comparing_makes_no_unpacked_copy():
    values = np.ones((4, 64, 256, 256), "f4")
    stored = tm.Tensor(values).to_layout("NC1HWC0")
    tm.assert_equal(stored, values)  # Compiles the loop.
    tracemalloc.start()
    tm.assert_equal(stored, values)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 2


def problems(actual, expected, **options):
    return tm.compare(actual, expected, check_layout=True, **options).to_dict()["entries"][0][
        "problems"
    ]


def test_check_layout():
    values = torch.rand(2, 19, 3, 5)
    plain, last = tm.Tensor(values), values.to(memory_format=torch.channels_last)
    assert problems(plain.to_layout("FRACTAL_Z"), plain.to_layout("CHWN16n16c")) == []
    assert problems(plain.to_layout("NHWC"), last) == []
    assert problems(plain.to_layout("ND"), values) == []
    assert problems(plain.to_layout("NC1HWC0"), plain.to_layout("nChw8c")) == ["layout"]
    assert problems(plain.to_layout("NC1HWC0"), values) == ["layout"]
    assert problems(last, values) == ["layout"]
    assert problems(last[:, :1], values[:, :1]) == []


def test_check_layout_sees_through_aligned_axes():
    first = tm.Tensor(np.random.default_rng(0).random((2, 19, 3, 5)), "N C H W")
    last = tm.Tensor(first.array.transpose(0, 2, 3, 1), "N H W C")
    actual, options = first.to_layout("NC1HWC0"), {"align": True, "bitwise": True}
    assert problems(actual, last, **options) == ["layout"]
    assert problems(actual, last.to_layout("NC1HWC0"), **options) == []
    actual.storage[0, 1, 0, 0, 15] = 1
    assert problems(actual, last.to_layout("NC1HWC0"), **options) != []


def test_bitwise_check_layout_sees_padding():
    plain = tm.Tensor(np.ones((1, 3, 2, 2), "f2"))
    clean, dirty = plain.to_layout("NC1HWC0"), plain.to_layout("NC1HWC0")
    assert problems(dirty, clean, bitwise=True) == []
    dirty.storage[0, 0, 1, 1, 15] = -0.0
    assert tm.all_equal(dirty, clean, bitwise=True)
    assert problems(dirty, clean) == []
    assert problems(dirty, clean, bitwise=True) != []
    assert not tm.all_equal(dirty, clean, bitwise=True, check_layout=True)


@pytest.mark.parametrize("holder", [bytes, lambda raw: torch.tensor(list(raw), dtype=torch.uint8)])
def test_bytes_keep_the_byte_order_of_their_dtype(holder):
    raw = holder(np.arange(4, dtype=">f4").tobytes())
    stored = tm.Tensor.from_storage(raw, shape=(3,), layout="C4c", dtype=">f4")
    assert stored.tolist() == [0, 1, 2]
