"""Blocks, threads, processes, the compiler's cache, and what is loaded when."""

import math
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from engines import numba_loop
from hypothesis import given
from hypothesis import strategies as st

import tensormatch as tm
from tensormatch.backends import view_of
from tensormatch.check import outcome
from tensormatch.core.boxes import tiles
from tensormatch.core.dtypes import dtype_of
from tensormatch.engine.cpu import threads
from tensormatch.engine.cpu.jit import compiled_loop, policy
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.plan import plan_for

shapes = st.lists(st.integers(1, 9), max_size=4).map(tuple)


def python(code, **environment):
    command = [sys.executable, "-c", f"import sys, numpy as np, tensormatch as tm\n{code}"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(policy, "COMPILE_AFTER", dict.fromkeys(policy.COMPILE_AFTER, 0))
    yield
    policy._kernel.cache_clear()


@given(shapes, st.integers(1, 300), st.randoms())
def test_tiles_cover_every_value_once(shape, limit, random):
    orders = [random.sample(range(len(shape)), len(shape)) for _ in range(2)]
    covered = np.zeros(shape, int)
    for box in tiles(shape, limit, *orders):
        covered[box] += 1
        assert covered[box].size <= limit
    assert (covered == 1).all()


@given(shapes.filter(len), st.integers(0, 2**32))
def test_lazy_rearrangements_agree_with_numpy(shape, seed):
    rng = np.random.default_rng(seed)
    array = np.arange(math.prod(shape)).reshape(shape)
    view = view_of(array)
    order, picks = rng.permutation(len(shape)).tolist(), rng.integers(shape[0], size=5)
    view, array = view.map(np.positive, view.dtype).select(0, picks), array[picks]
    view, array = (
        view.permute(order).reshape(array.shape),
        array.transpose(order).reshape(array.shape),
    )
    box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in array.shape)
    view, array = view.crop(box), array[box]
    points = tuple(rng.integers(n, size=4) for n in array.shape)
    assert view.read().tolist() == array.tolist()
    assert view.take(points).tolist() == array[points].tolist()


@pytest.mark.parametrize("shape", [(3_000_001,), (1500, 2000), (8, 3, 400, 300)])
def test_the_report_is_the_same_for_any_loop_threads_and_strides(shape, monkeypatch, request):
    rng = np.random.default_rng(0)
    expected = rng.integers(1, 50, shape).astype(np.float32)
    actual = expected + (rng.random(shape) < 1e-4) * np.float32(2)
    wanted = tm.compare(actual, expected).to_dict()
    assert wanted["entries"][0]["mismatched"] == (actual != expected).sum()
    request.getfixturevalue("compiled")
    for cores, order in [(1, "F"), (5, "C"), (16, "F")]:
        monkeypatch.setattr(threads, "cores", lambda cores=cores: cores)
        found = tm.compare(actual.copy(order), expected).to_dict()
        for entry in (found["entries"][0], wanted["entries"][0]):
            entry["causes"] = None
        assert found == wanted
        assert tm.all_equal(expected.copy(order), expected)


def test_more_than_2_to_the_31_values(compiled):
    shape = (2**11 + 1, 2**20)
    expected = np.broadcast_to(np.ones(2**20, np.int8), shape)
    tail = np.r_[np.ones(sum(shape) - 2, np.int8), np.int8(5)]
    actual = np.lib.stride_tricks.sliding_window_view(tail, 2**20)
    (entry,) = tm.compare(actual, expected).entries
    assert (entry.count, entry.mismatched) == (math.prod(shape), 1)
    assert entry.max_abs_index == (2**11, 2**20 - 1)


@pytest.mark.parametrize("order", "CF")
def test_extra_memory_is_bounded(order):
    expected = np.random.default_rng(0).random((5000, 5000), np.float32)
    actual = (expected * 2).copy(order)
    tm.compare(actual[:9], expected[:9])
    tracemalloc.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(policy._Kernel, "upgrade", lambda kernel, values: None)
            assert not tm.compare(actual, expected)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_callers_on_many_threads(compiled):
    expected = np.ones(3_000_000, np.float32)

    def check(number):
        actual = expected.copy()
        actual[number * 100_000] += number % 2
        return tm.all_close(actual, expected)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(check, range(24))) == [True, False] * 12


LARGE = "x = np.broadcast_to(np.ones(10**6, 'f4'), (120, 10**6)); assert tm.all_close(x, x)\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_checks_work_after_a_fork_and_at_exit():
    code = """
import atexit, os, signal
if os.fork() == 0:
    signal.alarm(60)
    os._exit(7 * tm.all_close(x, x))
print(os.waitstatus_to_exitcode(os.wait()[1]))
atexit.register(lambda: print(tm.all_close(x, x)))
"""
    assert python(LARGE + code).split() == ["7", "True"]


LOADED = """
from tensormatch.engine.cpu.jit import compiled_loop
print(len(compiled_loop._linked), "numba" in sys.modules)
"""
MEDIUM = LARGE.replace("120", "40")  # Worth reading a kernel for, but not compiling one.


def test_a_cached_kernel_runs_without_numba_and_a_damaged_one_never(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert python(MEDIUM + LOADED, **cache) == "0 False"
    assert python(LARGE + LOADED, **cache) == "1 True"
    assert python(MEDIUM + "assert not tm.all_close(x[0], -x[0])" + LOADED, **cache) == "1 False"

    (kernel,) = tmp_path.glob("tensormatch/kernels/*")
    whole = kernel.read_bytes()
    for damaged in (b"", whole[:-100], whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]):
        kernel.write_bytes(damaged)
        assert python(MEDIUM + LOADED, **cache) == "0 False"
    assert python(LARGE + LOADED, **cache) == "1 True"
    assert python(MEDIUM + LOADED, **cache) == "1 False"


@pytest.mark.parametrize(
    ("edited", "old", "new"),
    [
        ("rules.py", "most - rtol * size", "most * 0 - 1"),
        ("cpu/jit/compiler.py", "ir.IRBuilder.select", "lambda b, c, x, y: x"),
    ],
)
def test_sources_that_change_under_a_process_never_share_a_kernel(tmp_path, edited, old, new):
    shutil.copytree(Path(tm.__file__).parent, tmp_path / "tensormatch")
    source = tmp_path / "tensormatch/engine" / edited
    right = source.read_text()
    source.write_text(right.replace(old, new))  # Its kernel would pass anything.
    settings = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    pull = f"""
from tensormatch.engine.cpu.jit import recipe
recipe._compiler_code()
open({str(source)!r}, "w").write({right!r})
"""
    differs = "print(tm.all_close(x, np.broadcast_to(np.r_[2 * x[0, :1], x[0, 1:]], x.shape)))"
    assert python(pull + LARGE + differs, **settings) == "True"
    assert python(MEDIUM + differs + LOADED, **settings).split() == ["False", "0", "False"]


def test_ctrl_c_in_a_finalizer_of_the_compiler_is_not_lost(monkeypatch):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def build(*arguments):
        Interrupted()

    monkeypatch.setattr(compiled_loop.cache, "read", lambda key: None)
    monkeypatch.setattr(compiled_loop, "_build", build)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled_loop.compiled_loop(policy.WORDS, "same", compile=True)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_kernels_work_without_a_cache(tmp_path):
    (tmp_path / "file").touch()
    assert python(LARGE + LOADED, NUMBA_CACHE_DIR=str(tmp_path / "file")) == "1 True"


def test_a_user_without_a_home_gets_no_cache_in_the_working_directory(tmp_path):
    homeless = f"""
import os, pwd
os.chdir({str(tmp_path)!r})
for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {{}}.__getitem__
"""
    assert python(homeless + LARGE + LOADED) == "1 True"
    assert not list(tmp_path.iterdir())


def test_a_kernel_keeps_within_a_block_that_another_thread_changes():
    code = """
import threading
from tensormatch.engine.cpu.jit import policy
policy.COMPILE_AFTER["measure"] = 0
actual, expected = np.zeros((2, 60_000), "f4")
def scribble():
    while True:
        for value in range(1000):
            actual[-1] = value
threading.Thread(target=scribble, daemon=True).start()
sys.setswitchinterval(1e-5)
print(all(tm.compare(actual, expected, atol=1e4).entries[0].count == 60_000 for _ in range(200)))
"""
    assert python(code) == "True"


def test_numbas_settings_hold(tmp_path):
    assert python(LARGE + LOADED, NUMBA_DISABLE_JIT="1") == "0 False"
    for _ in range(2):  # Unoptimized code needs Numba, so a second process must not find it.
        assert python(LARGE + LOADED, NUMBA_OPT="0", NUMBA_CACHE_DIR=str(tmp_path)) == "1 True"


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.complex64])
def test_a_kernel_reads_every_value_of_its_streams(dtype):
    rng = np.random.default_rng(0)
    for size in (1, 7, 255, 256, 257, 511, 513, 1025, 8191, 8448, 8449, 40_001):
        expected = np.ones(size, dtype)
        plan = plan_for(*[dtype_of(dtype)] * 2, Criterion(atol=0.5))
        same, screen = (numba_loop(plan.traits, method) for method in ("same", "screen"))
        for at in range(size) if size < 2000 else [0, -1, *rng.integers(size, size=300)]:
            other = expected.copy()
            other[at] = 3
            assert not same.same(other, expected)
            assert not screen.screen(other, expected, plan.limits).passed
            assert screen.screen(other, other, plan.limits)[:2] == (True, 3)
        assert same.same(expected.copy(), expected)


def test_float16_on_a_processor_without_its_instructions(tmp_path):
    code = LARGE.replace("f4", "f2") + "print(tm.all_close(x, np.broadcast_to(x[0] * 2, x.shape)))"
    assert python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == "False"


def test_a_small_check_loads_no_compiler_or_framework():
    heavy = "print(sorted({'llvmlite', 'ml_dtypes', 'torch', 'jax', 'rich'} & set(sys.modules)))"
    assert python(f"str(tm.compare(np.ones(99), np.zeros(99)))\n{heavy}") == "[]"
    assert python(LARGE + heavy) == "['llvmlite']"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("last", [0, -9, 9, np.nan, -np.inf])
def test_identical_tensors_get_the_report_of_a_full_scan(dtype, last, monkeypatch):
    values = np.r_[np.zeros(300_000), last].astype(dtype)
    other = np.r_[values[:-1], dtype(1)]
    with warnings.catch_warnings(action="ignore"):
        quick = [tm.compare(side, values, atol=9).to_dict() for side in (values, other)]
        monkeypatch.setattr(outcome, "measure_if_identical", lambda pair: None)
        assert quick == [tm.compare(side, values, atol=9).to_dict() for side in (values, other)]
