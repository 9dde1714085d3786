"""What ``--tensormatch-patch`` saves on a passing check, and what the plugin adds to a start."""

import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import numpy.testing
import torch
from timing import best, duration, header, ratio, row

from tensormatch.pytest_plugin.patching import Patches

TIMED_SESSION = """
import cProfile, pstats, time, pytest
start = time.perf_counter()
import tensormatch.pytest_plugin
imported = time.perf_counter() - start
profile = cProfile.Profile()
profile.runcall(pytest.main, ["-qq", "--co", "-p", "no:cacheprovider"])
calls = pstats.Stats(profile).stats.items()
print(imported + sum(times[3] for (file, *_), times in calls if "tensormatch" in file))
"""


def passing_checks() -> None:
    originals = torch.testing.assert_close, np.testing.assert_allclose
    calls: Counter[str] = Counter()
    patches = Patches(calls)
    patched = torch.testing.assert_close, np.testing.assert_allclose
    patches.remove()

    header("Passing check", "Values", "Original", "Patched", "Ratio", "Patched, first call")
    for size in (60_000_000, 100):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            expected = torch.rand(size).to(dtype)
            actual = torch.nextafter(expected, torch.ones((), dtype=dtype))
            cases = {"assert_close": (0, actual, expected)}
            if dtype is torch.float32:
                cases["assert_allclose"] = 1, actual.numpy(), expected.numpy(), 1e-6, 1e-9
            for name, (which, *arguments) in cases.items():
                first = best(partial(patched[which], *arguments), seconds=0, runs=1)
                theirs, ours = (best(partial(f[which], *arguments)) for f in (originals, patched))
                title = f"{name}, {str(dtype).removeprefix('torch.')}"
                times = duration(theirs), duration(ours), ratio(theirs, ours), duration(first)
                row([title, f"{size:,}", *times])
    assert calls["quickly"] == calls["all"]


def start() -> None:
    """The plugin's import and hooks. A whole start varies by more than they take."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass")
        run = partial(subprocess.check_output, [sys.executable, "-c", TIMED_SESSION], cwd=folder)
        added = min(float(run().split()[-1]) for _ in range(3))
    print(f"\nUnused, the plugin adds {duration(added)} to pytest's start.")


if __name__ == "__main__":
    passing_checks()
    start()
