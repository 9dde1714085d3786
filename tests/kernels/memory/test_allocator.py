"""The allocator, with faults made through raw pointers as a kernel would make them."""

import ctypes
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch.backends import view_of

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
backends = pytest.mark.parametrize("backend", ["numpy", "torch"])
devices = pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda", marks=GPU)])


def faults(allocator):
    with pytest.raises(AssertionError) as caught:
        allocator.check()
    return str(caught.value)


@backends
@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"),
        *("float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"),
    ],
)
def test_one_unwritten_value_is_located(backend, dtype):
    allocator = tm.Allocator()
    out = allocator.empty((3, 5), dtype, names="row col", backend=backend)
    assert (out.backend, out.dtype, out.shape) == (backend, dtype, (3, 5))
    ctypes.memset(out.address, 0, out.nbytes // 15 * 14)
    assert "1 of 15 values never written, at [row=2, col=4]" in faults(allocator)
    ctypes.memset(out.address, 0, out.nbytes)
    allocator.check()


@backends
@pytest.mark.parametrize(
    ("offset", "size", "says"),
    [
        (20, 4, "1 value written past the end, at flat offsets 5:6 (bytes 20:24"),
        (-8, 8, "2 values written before the start, at flat offsets -2:0"),
        (1003, 1, "at flat offsets 250:251"),
        (20, 4096 + 12, "perhaps beyond the guard"),
    ],
)
def test_stray_writes_are_located(backend, offset, size, says):
    with pytest.raises(AssertionError) as caught, tm.Allocator() as allocator:
        out = allocator.empty(5, "float32", backend=backend)
        out.array[:] = 1
        ctypes.memset(out.address + offset, 0, size)
    assert says in str(caught.value)
    assert "test_allocator.py" in str(caught.value)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
def test_copying_or_adding_past_the_end_is_seen(dtype):
    for kernel in (np.copyto, lambda out, x: np.add(out, 1, out=out)):
        allocator = tm.Allocator()
        tensors = [allocator.like(np.ones(8, dtype)) for _ in range(2)]
        kernel(*(np.lib.stride_tricks.as_strided(t.array, (12,)) for t in tensors))
        assert "past the end, at flat offsets 8:12" in faults(allocator)


@devices
def test_reading_an_output_before_writing_it(device):
    allocator = tm.Allocator()
    out = allocator.empty((4, 37), device=device)
    out.array[:, :32] = 0
    assert "20 of 148 values never written, all of [0:4, 32:37]" in faults(allocator)
    assert np.isnan(view_of(out).values()[:, 32:]).all()


def test_nan_is_a_result_and_scratch_need_not_be_written():
    with tm.Allocator() as allocator:
        allocator.empty(3, "float16").array[:] = [np.nan, -np.nan, np.inf]
        allocator.empty(100, scratch=True)
        assert allocator.empty((0, 3)).shape == (0, 3)
        assert allocator.empty((0, 3), backend="torch").shape == (0, 3)
    allocator.empty(())
    assert "1 of 1 value never written" in faults(allocator)


@pytest.mark.filterwarnings("ignore::tensormatch.WeakCheckWarning")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
@pytest.mark.parametrize("size", [256, 5000, 600_000])
def test_integers_that_take_every_value(dtype, size):
    values = np.random.default_rng(size).integers(1 << 16, size=size).astype(dtype)
    with tm.Allocator() as allocator:
        for result in (values, np.arange(size).astype(dtype), np.full(size, 0x95).astype(dtype)):
            allocator.empty(size, dtype).array[:] = result
    start = min(size - 8, (1 << 18) - 4)
    for missed in (slice(start, start + 8), slice(None, None, 7)):
        allocator, written = tm.Allocator(), np.ones(size, bool)
        written[missed] = False
        allocator.empty(size, dtype).array[written] = values[written]
        assert "never written" in faults(allocator)


def test_chance_is_neither_a_fault_nor_a_silent_pass():
    allocator = tm.Allocator()
    out = allocator.empty(4, "uint8")
    out.array[1:] = [0, 100, 250]
    with pytest.warns(tm.WeakCheckWarning, match=r"1 of 4 values equal .* at \[0\]") as caught:
        allocator.check()
    assert caught[0].filename == __file__
    out.array[1:] = [0, 1, 3]
    assert "1 of 4 values never written" in faults(allocator)


def test_a_lone_unwritten_integer_among_wide_random_ones():
    allocator = tm.Allocator()
    values = np.random.default_rng(0).integers(1 << 32, size=999, dtype="uint32")
    allocator.empty(1000, "uint32").array[1:] = values
    assert "1 of 1,000 values never written, at [0]" in faults(allocator)


@pytest.mark.filterwarnings("error")
@backends
@pytest.mark.parametrize("layout", [None, "NC1HWC0"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "float8_e4m3fnuz", "complex64"])
def test_the_expected_result_makes_the_check_exact(backend, layout, dtype):
    noise = np.random.default_rng(0).bytes(1 << 16)
    expected = tm.Tensor.from_buffer(noise, (2, 33, 9, 9), dtype)
    stored = expected.to_layout(layout or "ND")
    width, allocator = expected.dtype.nbytes(1), tm.Allocator()
    out = allocator.empty(expected.shape, dtype, layout=layout, backend=backend, expected=expected)
    ctypes.memmove(out.address + width, stored.address + width, out.nbytes - width)
    assert "1 of 5,346 values never written, at [0, 0, 0, 0]" in faults(allocator)
    ctypes.memmove(out.address, stored.address, width)
    allocator.check()


@backends
def test_a_layouts_padding_is_the_kernels_own_but_optional(backend):
    allocator = tm.Allocator()
    out = allocator.empty((1, 19, 2, 3), "float16", layout="NC1HWC0", backend=backend)
    assert (out.storage_shape, out.nbytes) == ((1, 2, 2, 3, 16), 384)
    out.storage[:, 0] = 1
    assert "18 of 114 values never written, all of [0:1, 16:19, 0:2, 0:3]" in faults(allocator)
    out.storage[:, 1, :, :, :3] = 1
    allocator.check()
    out.storage[:] = 0
    allocator.check()


def test_narrow_types_are_packed():
    allocator = tm.Allocator()
    out = allocator.empty((3, 3), "int4")
    assert out.nbytes == 5
    ctypes.memset(out.address, 0x21, 4)
    assert "1 of 9 values never written, at [2, 2]" in faults(allocator)
    copy = allocator.like(np.array([1, -2, 3], ml_dtypes.int4))
    assert ctypes.string_at(copy.address, 2) == b"\xe1\x03"


@devices
def test_like_copies_an_input_in(device):
    values = np.arange(24, dtype="f4").reshape(1, 2, 3, 4).transpose(0, 3, 1, 2)
    array = values if device is None else torch.from_numpy(values).to(device)
    plain = tm.Tensor(array, "N C H W")
    with tm.Allocator() as allocator:
        for source in (plain, plain.to_layout("kCHW32")):
            copy = allocator.like(source)
            assert (copy.names, copy.layout) == (source.names, source.layout)
            assert (type(copy.storage), copy.placement) == (type(array), plain.placement)
            assert copy.address != source.address
            assert np.array_equal(view_of(copy).read(), values)
        assert allocator.like(array).strides[1:] == (6, 3, 1)


@devices
@pytest.mark.parametrize("alignment", [32, 256])
def test_a_block_lives_as_long_as_its_last_view(device, alignment):
    allocator = tm.Allocator() if alignment == 32 else tm.Allocator(alignment=alignment)
    out = allocator.empty(5, "float32", device=device)
    (block,) = allocator.blocks
    assert block.address == out.address
    assert out.address % alignment == 0
    assert (allocator.live_blocks, allocator.live_bytes, block.sharers) == (1, alignment, 1)
    tail = out.array[2:]
    assert block.sharers == 2
    del out
    assert (allocator.live_blocks, block.sharers) == (1, 1)
    tail[:] = 0
    del tail
    assert (allocator.live_blocks, allocator.live_bytes, block.sharers) == (0, 0, 0)
    assert "since released\n    2 of 5 values never written" in faults(allocator)


def test_another_frameworks_view_keeps_a_block_alive():
    allocator = tm.Allocator()
    view = torch.from_numpy(allocator.empty(5).array)
    assert allocator.live_blocks == 1
    del view
    assert allocator.live_blocks == 0


def test_faults_outlive_the_memory_of_released_blocks():
    allocator = tm.Allocator()
    ctypes.memset(allocator.empty(4, scratch=True).address, 0, 20)
    for _ in range(40):
        allocator.empty(1 << 20, scratch=True)
    assert len(allocator._blocks) < 20
    assert faults(allocator).count("past the end") == 1


def test_another_failure_is_not_masked():
    with pytest.raises(AssertionError, match="wrong sum") as caught, tm.Allocator() as allocator:
        allocator.empty(3)
        raise AssertionError("wrong sum")
    assert "never written" in caught.value.__notes__[0]
    with pytest.raises(KeyError), tm.Allocator() as allocator:
        allocator.empty(3)
        raise KeyError


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "jax"},
        {"backend": "numpy", "device": "cuda"},
        {"device": "meta"},
        {"device": "nowhere"},
        {"dtype": "float6_e2m3fn"},
        {"dtype": np.dtype("U3")},
        {"shape": (-1,)},
        {"shape": (1 << 60,)},
        {"layout": "NC1HWC0"},
        {"expected": np.zeros((2, 3), "int32")},
        {"expected": np.zeros((3, 2), "float32")},
    ],
)
def test_a_refused_request_leaves_nothing_behind(options):
    with tm.Allocator() as allocator, pytest.raises(tm.Error):
        allocator.empty(**{"shape": (2, 3), **options})
    assert allocator.live_blocks == 0


def test_the_example_finds_both_faults(capsys):
    runpy.run_path(Path(__file__).parents[3] / "examples/faulty_kernel.py", run_name="__main__")
    rounds_up, rounds_down, correct = capsys.readouterr().out.strip().split("\n\n")
    assert "3 values written past the end, at flat offsets 148:151" in rounds_up
    assert "20 of 148 values never written, all of [row=0:4, col=32:37]" in rounds_down
    assert correct.endswith("ok")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_a_sum_that_starts_from_poison(dtype):
    allocator = tm.Allocator()
    out = allocator.empty(20_000, dtype)
    out.array[:] = np.frombuffer(np.random.default_rng(0).bytes(out.nbytes), dtype)
    allocator.check()
    counts = allocator.empty(8, dtype)
    counts.array[:] += np.arange(100, 108, dtype=dtype)
    assert "8 of 8 values added to without being set first" in faults(allocator)
