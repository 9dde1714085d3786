"""Compiles the kernels for sm_90 as real launches would, with no GPU, and prints their PTX.

It runs in a process of its own, since Triton cannot compile once its interpreter is on.
"""

import contextlib
import json
import types

import engines
import numpy as np
import oracle
import triton
from triton.backends.compiler import GPUTarget

from tensormatch.engine import scan
from tensormatch.engine.criterion import Criterion
from tensormatch.engine.pair import Pair
from tensormatch.engine.slices.sums import Slicing


class Compiled(Exception):
    pass


def compile_only(kernel, grid):
    def launch(*arguments, **options):
        print(json.dumps(kernel.warmup(*arguments, grid=grid, **options).asm["ptx"]))
        raise Compiled

    return launch


def slice_sums(pair, criterion):
    scan.slice_sums(pair, criterion, Slicing(), 1.0)


def main():
    triton.JITFunction.__getitem__ = compile_only
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    for actual, expected, shape, criterion, masked in [
        ("bfloat16", "bfloat16", (4096,), Criterion(), False),
        ("float8_e4m3fn", "float64", (3, 40, 50), Criterion(max_ulp=1, gain=2.0), True),
        ("uint64", "int64", (), Criterion(bitwise=True), False),
        ("complex128", "complex64", (40, 3), Criterion(equal_nan=False), False),
    ]:
        names = [actual, expected] + ["bool"] * masked
        pair = Pair(*(engines.on_device(np.zeros(shape, oracle.numpy_type(n))) for n in names))
        for function in (scan.screen, scan.measure, slice_sums):
            with contextlib.suppress(Compiled):
                function(pair, criterion)


if __name__ == "__main__":
    main()
