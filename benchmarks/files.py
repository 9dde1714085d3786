"""The whole ``tensormatch diff`` command against a script that loads and calls `assert_close`.

Both run as new processes, on files in the page cache. The files take up to 5 GB in the temporary
folder, and all parts take about six minutes. Name some to run only those:
``python benchmarks/files.py large many``.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import compile_package, duration, header, ratio, row

LOOP = """
import sys, torch
{opener}
actual, expected = map(opened, sys.argv[1:3])
failed = 0
for (key, a), (_, e) in zip(actual, expected, strict=True):
    try:
        torch.testing.assert_close(torch.as_tensor(a), torch.as_tensor(e))
    except AssertionError:
        failed = 1
sys.exit(failed)
"""
OPENERS = {
    "safetensors": """
from safetensors import safe_open
def opened(path):
    with safe_open(path, "pt") as file:
        yield from ((key, file.get_tensor(key)) for key in file.keys())""",
    "npz": "import numpy\nopened = lambda path: numpy.load(path).items()",
    "pt": "opened = lambda path: torch.load(path, mmap=True).items()",
    "gguf": """
import gguf
opened = lambda path: ((t.name, t.data) for t in gguf.GGUFReader(path).tensors)""",
    "onnx": """
import onnx
def opened(path):
    return ((t.name, onnx.numpy_helper.to_array(t)) for t in onnx.load(path).graph.initializer)""",
    "h5": "import h5py\nopened = lambda path: ((k, v[...]) for k, v in h5py.File(path).items())",
}
# A child's peak memory starts from its parent's, so a small process of its own starts each one.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""
LAYER = (4096, 4096)


def measure(command, code, runs):
    """The best time in seconds, and the highest resident size in MiB."""
    times, peaks = [], []
    for _ in range(runs):
        out = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *command])
        seconds, peak, returned = map(float, out.split())
        assert returned == code, f"{command} exited {returned:.0f}"
        times.append(seconds)
        peaks.append(peak / (2**20 if sys.platform == "darwin" else 2**10))
    return min(times), max(peaks)


def race(case, actual, expected, code=0, peer=True, runs=3):
    command = ["-m", "tensormatch", "diff", actual, expected, "--close"]  # As the script judges.
    ours, our_peak = measure(command, code, runs)
    cells = [case, duration(ours), f"{our_peak:,.0f} MiB"]
    if not peer:
        return row([*cells, "", "", ""])
    script = LOOP.format(opener=OPENERS[actual.suffix[1:]])
    theirs, their_peak = measure(["-c", script, actual, expected], code, runs)
    return row([*cells, duration(theirs), f"{their_peak:,.0f} MiB", ratio(theirs, ours)])


def write_checkpoint(path, layers):
    """A bfloat16 safetensors file, from each layer's bits. ``None`` leaves a hole of zeros."""
    size = 2 * LAYER[0] * LAYER[1]
    entries = {
        f"h.{n}.weight": {
            "dtype": "BF16",
            "shape": LAYER,
            "data_offsets": [n * size, (n + 1) * size],
        }
        for n in range(len(layers))
    }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for bits in layers:
            if bits is None:
                file.seek(size, os.SEEK_CUR)
            else:
                file.write(bits)
        file.truncate()
        os.fsync(file.fileno())


def large(folder):
    weights = np.random.default_rng(0).standard_normal(LAYER, np.float32) * 0.02
    bits = (weights.view(np.uint32) >> 16).astype(np.uint16)
    close, faulty = bits ^ 1, bits ^ 1
    faulty[100:104] = 0
    actual, expected = folder / "a.safetensors", folder / "e.safetensors"
    write_checkpoint(expected, [bits] * 60)
    for case, layers, code in (
        ("identical", [bits] * 60, 0),
        ("every value 1 ULP off", [close] * 60, 0),
        ("the same, and four rows zeroed", [close] * 59 + [faulty], 1),
    ):
        write_checkpoint(actual, layers)
        race(f"2 GB bfloat16, {case}", actual, expected, code)
    write_checkpoint(expected, [bits] * 10 + [None] * 590)
    write_checkpoint(actual, [close] * 10 + [None] * 590)
    race("20 GB bfloat16, mostly holes in the files", actual, expected, peer=False, runs=1)


def many(folder):
    from safetensors.numpy import save_file

    actual, expected = folder / "a.safetensors", folder / "e.safetensors"
    for count in (10_000, 100_000):
        values = np.random.default_rng(0).standard_normal((count, 64), np.float32)
        save_file({f"t.{n}": v for n, v in enumerate(values)}, expected)
        save_file({f"t.{n}": v for n, v in enumerate(np.nextafter(values, 9))}, actual)
        race(f"{count:,} tensors of 64 values", actual, expected, peer=count == 10_000)
        save_file({f"u{n}": v for n, v in enumerate(values)}, actual)
        race(f"{count:,} tensors, each under another name", actual, expected, 1, False, runs=1)


def write(path, tensors):
    """With the format's own library."""
    import gguf
    import h5py
    import onnx
    import torch
    from safetensors.numpy import save_file

    match path.suffix:
        case ".safetensors":
            save_file(tensors, path)
        case ".npz":
            (np.savez_compressed if "compressed" in path.name else np.savez)(path, **tensors)
        case ".pt":
            torch.save({key: torch.from_numpy(value) for key, value in tensors.items()}, path)
        case ".onnx":
            weights = [onnx.numpy_helper.from_array(value, key) for key, value in tensors.items()]
            onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "", [], [], weights)), path)
        case ".h5":
            with h5py.File(path, "w") as file:
                file.update(tensors)
        case ".gguf":
            writer = gguf.GGUFWriter(path, "benchmark")
            for key, value in tensors.items():
                writer.add_tensor(key, value)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()


def formats(folder):
    weights = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    for name in ("safetensors", "npz", "compressed.npz", "pt", "gguf", "onnx", "h5"):
        paths = folder / f"a.{name}", folder / f"e.{name}"
        count = 6 if "compressed" in name else 30  # Compressing takes far longer than comparing.
        for path, values in zip(paths, (np.nextafter(weights, 9), weights), strict=True):
            write(path, {f"w{n}": values.copy() for n in range(count)})
        race(f"{count * weights.nbytes / 1e9:.1f} GB float32, {name.replace('.', ' ')}", *paths)
        for path in paths:
            path.unlink()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, many, formats)}
    # The script runs only once for each row, so PyTorch's files must already be in the page cache.
    measure(["-c", "import torch"], 0, runs=1)
    compile_package()
    header("Two files", "tensormatch", "Peak resident", "Script", "Peak resident", "Speed-up")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
