"""How often explanations are right, on fresh faults, and what a failing call costs.

Run it from the repository's root: ``python benchmarks/explain.py [accuracy|time] [SEED]``.
"""

import secrets
import sys
from pathlib import Path

import numpy as np
import torch
from timing import best, duration, header, ratio, row

import tensormatch as tm

sys.path.append(str(Path(__file__).parent.parent / "tests" / "explain"))
from planted import DTYPES, KINDS, first_cause, noise, plant

PLANTED, NOISY = 200, 3000
SHAPES = [(8, 8), (64, 64), (1024, 1024), (7680, 7680)]


def accuracy(seed: int) -> None:
    print(f"Right and verified first causes, with seed {seed}:\n")
    header("Fault", *DTYPES)
    rng = np.random.default_rng(seed)
    for kind in KINDS:
        row(
            [
                kind,
                *(
                    _tally(lambda d=d, k=kind: plant(rng, k, d), kind, PLANTED)
                    for d in DTYPES.values()
                ),
            ]
        )
    cells = (_tally(lambda d=d: noise(rng, d), None, NOISY) for d in DTYPES.values())
    row(["noise (no verified cause)", *cells])
    print()


def _tally(make, right: str | None, count: int) -> str:
    reports = (tm.compare(*make()) for _ in range(count))
    found = [first_cause(report) for report in reports if not report.ok]
    return f"{found.count(right):,} of {len(found):,}"


def _changed(tensor: torch.Tensor, index: object, value: float) -> torch.Tensor:
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


FAULTS = {
    "one wrong value": lambda x: _changed(x, (3, 5), 9),
    "last rows unwritten": lambda x: _changed(x, slice(-3, None), 0),
    "dense noise": lambda x: x + 0.01 * torch.randn_like(x),
    "unrelated values": torch.randn_like,
    "scaled": lambda x: x * 1.25,
    "offset for each column": lambda x: x + torch.randn_like(x[0]),
    "transposed": lambda x: x.T.contiguous(),
    "shifted": lambda x: x.roll(1, 1),
    "rows reordered": lambda x: x[torch.randperm(len(x))],
    "rounded": lambda x: x.bfloat16().float(),
    "saturated": lambda x: x.clamp(-1.5, 1.5),
}


def speed() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        f"A failing assert_close with its message, float32 on {device}: ours, and against torch\n"
    )
    header("Fault", *(" x ".join(map(str, shape)) for shape in SHAPES))
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device) for shape in SHAPES]
    for name, fault in FAULTS.items():
        row([name, *(_timed(fault(expected), expected) for expected in tensors)])


def _timed(actual: torch.Tensor, expected: torch.Tensor) -> str:
    ours = best(lambda: tm.assert_close(actual, expected), 0.2, runs=4)
    peer = best(lambda: torch.testing.assert_close(actual, expected), 0.2, runs=2)
    return f"{duration(ours)}, {ratio(peer, ours)}"


if __name__ == "__main__":
    part = sys.argv[1] if sys.argv[1:] else None
    if part != "time":
        accuracy(int(sys.argv[2]) if sys.argv[2:] else secrets.randbits(32))
    if part != "accuracy":
        speed()
