"""`assert_close` on the CPU, beside both peers and the time to read both inputs once.

python core.py [targets] [peers] [growth]     By default, all three tables.
"""

import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import files
import layouts
import ml_dtypes
import numpy as np
import torch
from timing import best, compile_package, duration, header, ratio, row

import tensormatch as tm

LARGE = (7500, 8000)
TARGETED, IMAGES = (7000, 7000), (10, 250, 140, 140)
TOLERANCES = {torch.float32: 1.3e-6, torch.float16: 1e-3, torch.bfloat16: 1.6e-2}


def close_pair(shape, dtype):
    """Values that are close but not equal, so that no shortcut can hide the kernel."""
    expected = torch.randn(shape)
    return (expected * (1 + torch.finfo(dtype).eps / 2 + 1e-7)).to(dtype), expected.to(dtype)


def cases():
    for dtype in TOLERANCES:
        name = str(dtype).removeprefix("torch.")
        actual, expected = close_pair(LARGE, dtype)
        yield f"60M {name}, pass", actual, expected
        actual[-64:] = 0
        yield f"60M {name}, fail: 64 rows unwritten", actual, expected
        yield f"60M {name}, fail: all scaled", expected * 1.25, expected
    for label, shape in [("1M", (1000, 1000)), ("5,000", (50, 100)), ("16", (4, 4))]:
        actual, expected = close_pair(shape, torch.float32)
        yield f"{label} float32, pass", actual, expected
        actual[1, 2] += 1
        yield f"{label} float32, fail: one value", actual, expected


def as_numpy(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def read_once(*tensors):
    for tensor in tensors:
        tensor.view(torch.int64).sum()


def extra_memory(call):
    tracemalloc.start()
    best(call, 0, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 2**20:.1f} MiB"


def new_process(code):
    command = [sys.executable, "-c", f"import numpy as np; x = np.arange(16.0); {code}"]
    return best(partial(subprocess.run, command, check=True), 3)


def growth():
    header("Job", "Time", "At ten times the size", "Extra memory", "At ten times the size")

    def tensors(scale, factor):
        expected = torch.randn(LARGE).half().repeat(scale, 1)
        return expected * factor, expected

    def dicts(scale, factor):
        expected = torch.randn(3000 * scale, 8, 8)
        return dict(enumerate(expected * factor)), dict(enumerate(expected))

    for label, make, factor in [
        ("60M float16, pass", tensors, 1.0005),
        ("60M float16, fail: all scaled", tensors, 1.25),
        ("3,000 small tensors, pass", dicts, 1 + 2e-7),
        ("3,000 small tensors, fail: all scaled", dicts, 1.25),
    ]:
        calls = [partial(tm.assert_close, *make(scale, factor)) for scale in (1, 10)]
        row([label, *(duration(best(call, 0.5, 2)) for call in calls), *map(extra_memory, calls)])


def in_scans(call, passing):
    return f"{best(call, 1, 7) / passing:.1f}"


def failure_against_torch(actual, expected):
    peer = best(partial(torch.testing.assert_close, actual, expected), 0.5, 2)
    return ratio(peer, best(partial(tm.assert_close, actual, expected), 1, 7))


def targets_of(dtype):
    """(job, its target, the result), for 49M values of one type."""
    actual, expected = close_pair(TARGETED, dtype)
    check = partial(tm.assert_close, expected=expected)
    passing = best(partial(check, actual), 1, 7)
    compare = partial(tm.compare, actual, expected)
    yield "`compare` of close values, in passing scans", 1.6, in_scans(compare, passing)
    judged = partial(check, actual, baseline=actual.clone())
    yield "`baseline=`, in passing scans", 4, in_scans(judged, passing)
    transposed = partial(check, actual.T.contiguous().T)
    yield "A pass with one side transposed, in passing scans", 2.5, in_scans(transposed, passing)
    images = actual.view(IMAGES).contiguous(memory_format=torch.channels_last)
    channels_last = partial(tm.assert_close, images, expected.view(IMAGES))
    yield "The same, channels-last", 2.5, in_scans(channels_last, passing)

    actual[-64:] = 0
    for fault, wrong in (("last rows unwritten", actual), ("all scaled", expected * 1.25)):
        yield f"Failure, {fault}, against torch", "40x", failure_against_torch(wrong, expected)
        yield "The same, transposed", "20x", failure_against_torch(wrong.T.contiguous().T, expected)


def diff_against_the_script(folder):
    weights = np.random.default_rng(0).standard_normal(files.LAYER, np.float32) * 0.02
    bits = (weights.view(np.uint32) >> 16).astype(np.uint16)
    paths = folder / "a.safetensors", folder / "e.safetensors"
    for path, layer in zip(paths, (bits ^ 1, bits), strict=True):
        files.write_checkpoint(path, [layer] * 60)
    ours, _ = files.measure(["-m", "tensormatch", "diff", *paths, "--close"], 0, 4)
    script = files.LOOP.format(opener=files.OPENERS["safetensors"])
    theirs, _ = files.measure(["-c", script, *paths], 0, 2)
    return ratio(theirs, ours)


def targets():
    header("Job", "Target", "float32", "float16", "bfloat16")
    for cells in zip(*(list(targets_of(dtype)) for dtype in TOLERANCES), strict=True):
        job, target, _ = cells[0]
        row([job, target, *(result for _, _, result in cells)])
    fractal_z = next(case for case in layouts.CASES if case[0] == "FRACTAL_Z")
    row(
        ["FRACTAL_Z, against unpacking and torch", "12x", "", ratio(*layouts.timed(*fractal_z)), ""]
    )
    compile_package()
    with tempfile.TemporaryDirectory() as folder:
        result = diff_against_the_script(Path(folder))
    row(["`diff --close` of 2 GB, against a script", "12x", "", "", result])
    small = close_pair((40, 42), torch.float32)
    times = [
        best(partial(check, *small)) for check in (torch.testing.assert_close, tm.assert_close)
    ]
    row(["A pass of 40 x 42 values, against torch", "2x", ratio(*times), "", ""])


def peers():
    header("Case", "Time", "Against torch", "Against NumPy", "Times a read", "Extra memory")
    for label, actual, expected in cases():
        ours = partial(tm.assert_close, actual, expected)
        time = best(ours, 1, 7)
        torch_time = best(partial(torch.testing.assert_close, actual, expected), 0.5, 2)
        arrays = as_numpy(actual), as_numpy(expected)
        limits = {"rtol": TOLERANCES[actual.dtype], "atol": 1e-5}
        numpy_time = best(partial(np.testing.assert_allclose, *arrays, **limits), 0.5, 1)
        large = actual.shape == LARGE
        reads = f"{time / best(partial(read_once, actual, expected), 0.3):.2f}" if large else ""
        ratios = ratio(torch_time, time), ratio(numpy_time, time)
        row([label, duration(time), *ratios, reads, extra_memory(ours)])

    compile_package()
    time = new_process("import tensormatch as tm; tm.assert_close(x, x + 1e-9)")
    peer = new_process("np.testing.assert_allclose(x, x + 1e-9, atol=1e-7)")
    row(["New process: import and one check", duration(time), "", f"{peer / time:.2f}x", "", ""])


if __name__ == "__main__":
    for table in (targets, peers, growth):
        if table.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            table()
            print()
