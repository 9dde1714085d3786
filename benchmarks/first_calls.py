"""The first check in a new process, with the kernels cached and without, beside PyTorch's.

Imports that a program has anyway (NumPy and PyTorch) are not timed; tensormatch's own are.
"""

import os
import subprocess
import sys
import tempfile

from timing import compile_package, duration, header, ratio, row

CALL = """
import sys, time, torch
size, failing, tool = int(sys.argv[1]), sys.argv[2] == "fail", sys.argv[3]
expected = torch.randn(size // 1000, 1000)
actual = expected * (1 + 2e-7)
actual[-1] *= not failing
start = time.perf_counter()
try:
    if tool == "torch":
        torch.testing.assert_close(actual, expected)
    else:
        import tensormatch
        tensormatch.assert_close(actual, expected)
except AssertionError as error:
    str(error)
print(time.perf_counter() - start)
"""
SIZES = 10**3, 10**5, 10**6, 10**7, 6 * 10**7, 2 * 10**8


def first_call(size, outcome, tool, cache=None, runs=2):
    times = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-c", CALL, str(size), outcome, tool]
            environment = os.environ | {"NUMBA_CACHE_DIR": cache or empty}
            times.append(float(subprocess.check_output(command, env=environment)))
    return min(times)


def main():
    header("float32 values", "torch", "Kernels cached", "Empty cache")
    with tempfile.TemporaryDirectory() as cache:
        first_call(SIZES[-1], "fail", "ours", cache, runs=1)
        for outcome in ("pass", "fail"):
            for size in SIZES:
                peer = first_call(size, outcome, "torch")
                ours = (first_call(size, outcome, "ours", folder) for folder in (cache, None))
                cells = (f"{ratio(peer, time)} ({duration(time)})" for time in ours)
                row([f"{size:,}, {outcome}", duration(peer), *cells])


if __name__ == "__main__":
    compile_package()
    main()
