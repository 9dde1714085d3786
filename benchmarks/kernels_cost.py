"""The share of `check_kernel`'s time that is its own work, on large typical cases.

    python benchmarks/kernels_cost.py

Our work is all the time that is not spent inside the kernel or the reference, on the CPU.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from kernels_others import attention, rms_norm
from timing import duration, header, row

import tensormatch as tm

SUBJECTS = {
    "Attention, 8 x 1,024 x 64": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        attention,
        {"q": "1 H S D", "k": "1 H S D", "v": "1 H S D"},
        {"H": 8, "S": 1024, "D": [64]},
    ),
    "Matrix product, 1,536 cubed": (
        lambda a, b: F.linear(a, b),
        lambda a, b: a @ b.T,
        {"a": "M K", "b": "N K"},
        {"M": 1536, "K": 1536, "N": 1536},
    ),
    "RMS norm, 1,024 x 4,096": (
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        rms_norm,
        {"x": "R N", "weight": "N"},
        {"R": 1024, "N": 4096},
    ),
}


def timed(function: Callable[..., Any], role: str, spent: Counter[str]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        spent[role] += time.perf_counter() - start
        return result

    return call


def main() -> None:
    # Imports are not part of the share, and nor is compiling the scans, once on a machine.
    tm.check_kernel(F.relu, F.relu, {"x": "R N"}, {"R": 2048, "N": 4096})
    header("Typical case, float32", "Runs", "In all", "Kernel", "Reference", "Our share")
    for name, (kernel, reference, inputs, sizes) in SUBJECTS.items():
        spent: Counter[str] = Counter()
        functions = timed(kernel, "kernel", spent), timed(reference, "reference", spent)
        report = timed(tm.check_kernel, "all", spent)(*functions, inputs, sizes)
        ours = 1 - (spent["kernel"] + spent["reference"]) / spent["all"]
        times = (duration(spent[role]) for role in ("all", "kernel", "reference"))
        row([name, report.runs, *times, f"{ours:.0%}"])


if __name__ == "__main__":
    main()
