"""What names cost on tiny arrays, against `xarray.Variable` and against no names at all."""

import timeit

import numpy as np
import xarray
from timing import best, duration, header, ratio, row

import tensormatch as tm

CALLS = 200
CASES = [  # Ours, xarray's, and plain NumPy's.
    ("x + x", "x + x", "x + x"),
    ('x.sum("C")', 'x.sum("C")', "x.sum(1)"),
    ("x * y", "x * y", "x * y"),
    ('x.mean(["N", "C"])', 'x.mean(["N", "C"])', "x.mean((0, 1))"),
    ('x.permute("C", "N")', 'x.transpose("C", "N")', "x.transpose(1, 0)"),
    ('x[{"C": 0}]', 'x[{"C": 0}]', "x[:, 0]"),
    ("np.exp(x)", "np.exp(x)", "np.exp(x)"),
]


def main() -> None:
    x, y = np.ones((2, 3), np.float32), np.ones(3, np.float32)
    scopes = [
        {"x": tm.Tensor(x, "N C"), "y": tm.Tensor(y, "C")},
        {"x": xarray.Variable(("N", "C"), x), "y": xarray.Variable("C", y)},
        {"x": x, "y": y},
    ]
    header("On float32[N=2, C=3]", "tensormatch", "xarray.Variable", "Faster by", "Plain NumPy")
    for case in CASES:
        ours, peer, plain = map(time_of, case, scopes)
        row([f"`{case[0]}`", duration(ours), duration(peer), ratio(peer, ours), duration(plain)])


def time_of(statement: str, scope: dict[str, object]) -> float:
    timer = timeit.Timer(statement, globals={"np": np, **scope})
    return best(lambda: timer.timeit(CALLS), seconds=0.3) / CALLS


if __name__ == "__main__":
    main()
