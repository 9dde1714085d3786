"""How often explanations are right, on fresh faults, and what a failing call costs.

Run it from the repository's root: ``python benchmarks/explain.py [accuracy|time|large] [SEED]``.
"""

import secrets
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import best, duration, header, ratio, row

import tensormatch as tm

sys.path.append(str(Path(__file__).parent.parent / "tests" / "explain"))
from planted import DTYPES, KINDS, VALUES, criteria, first_cause, noise, plant, unknown_fault

CASES = 180
"""For each fault and each kind of values. They take turns through the types and the tolerances."""
SHAPES = [(8, 8), (64, 64), (128, 200), (1024, 1024)]
LARGE = (7168, 7168)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def accuracy(seed: int) -> None:
    print(f"Failures with the right verified cause (and with another one), with seed {seed}:\n")
    warnings.simplefilter("ignore", tm.WeakCheckWarning)
    header("Fault", *VALUES)
    rng = np.random.default_rng(seed)
    for kind in KINDS:
        row([kind, *(_tally(rng, partial(plant, rng, kind), v, kind) for v in VALUES.values())])
    row(
        [
            "misplaced",
            *(_tally(rng, partial(_misplaced, rng), v, "misplaced") for v in VALUES.values()),
        ]
    )
    for name, make in (("noise", noise), ("a fault without a cause", unknown_fault)):
        row([name, *(_tally(rng, partial(make, rng), v, None) for v in VALUES.values())])
    packed = _tally(rng, partial(_nibbles_swapped, rng), VALUES["8-bit"], "reinterpreted")
    print(f"\nSwapped nibbles: {packed}\n")


def _misplaced(rng: np.random.Generator, dtype: type, values: Callable) -> tuple[dict, dict]:
    shape = tuple(rng.integers(8, 100, 2))
    expected = {key: values(rng, shape).astype(dtype) for key in "qkv"}
    return {key: expected[key.replace("k", "v")].copy() for key in expected}, expected


def _nibbles_swapped(rng: np.random.Generator, _: type, values: Callable) -> tuple[np.ndarray, ...]:
    packed = (values(rng, tuple(rng.integers(8, 100, 2))) * 8).astype(int).astype(np.uint8)
    return packed << 4 | packed >> 4, packed


def _tally(rng: np.random.Generator, make: Callable, values: Callable, right: str | None) -> str:
    found = []
    for turn in range(CASES):
        actual, expected = make(list(DTYPES.values())[turn % 3], values)
        sized_by = expected["k"] if isinstance(expected, dict) else expected
        choices = [{}] if sized_by.dtype == np.uint8 else list(criteria(rng, sized_by).values())
        report = tm.compare(actual, expected, **choices[turn // 3 % len(choices)])
        if not report.ok:
            found.append(first_cause(report))
    others = Counter(cause for cause in found if cause not in (right, None))
    listed = ", ".join(f"{count} {cause}" for cause, count in others.most_common())
    return f"{found.count(right)} of {len(found)}" + (f" ({listed})" if others else "")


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
    "wrong stride": lambda x: x.as_strided(x.shape, (x.shape[1] - 2, 1)).contiguous(),
    "gross errors above noise": lambda x: _changed(x + 0.004 * torch.randn_like(x), slice(2, 4), 5),
}


def speed() -> None:
    print(
        f"A failing assert_close with its message, float32 on {DEVICE}: ours, and against torch\n"
    )
    header("Fault", *(" x ".join(map(str, shape)) for shape in SHAPES))
    tensors = [torch.randn(shape, device=DEVICE) for shape in SHAPES]
    for name, fault in FAULTS.items():
        row([name, *(_timed(fault(expected), expected) for expected in tensors)])
    print()


def speed_when_large() -> None:
    print(f"The same for {' x '.join(map(str, LARGE))} values\n")
    header("Fault", *DTYPES)
    values = torch.randn(LARGE, device=DEVICE)
    tensors = [values.to(getattr(torch, dtype)) for dtype in DTYPES]
    for name in ("last rows unwritten", "scaled", "transposed"):
        row([name, *(_timed(FAULTS[name](expected), expected) for expected in tensors)])


def _timed(actual: torch.Tensor, expected: torch.Tensor) -> str:
    ours = best(lambda: tm.assert_close(actual, expected), 0.2, runs=8)
    peer = best(lambda: torch.testing.assert_close(actual, expected), 0.2, runs=2)
    return f"{duration(ours)}, {ratio(peer, ours)}"


if __name__ == "__main__":
    part = sys.argv[1] if sys.argv[1:] else None
    torch.manual_seed(0)
    if part in (None, "accuracy"):
        accuracy(int(sys.argv[2]) if sys.argv[2:] else secrets.randbits(32))
    if part in (None, "time"):
        speed()
    if part in (None, "time", "large"):
        speed_when_large()
