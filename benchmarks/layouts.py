"""Comparing 32M float16 values in a blocked layout with a plain tensor.

The peer unpacks with PyTorch and calls its ``assert_close``. Values are close but not equal.
"""

import torch
from timing import best, duration, header, ratio, row

import tensormatch as tm


def from_nc1hwc0(storage, shape):
    return storage.permute(0, 1, 4, 2, 3).flatten(1, 2)[:, : shape[1]]


def from_fractal_nz(storage, shape):
    return storage.permute(1, 2, 0, 3).reshape(shape)


def from_fractal_z(storage, shape):
    blocks = storage.view(-1, *shape[2:], *storage.shape[1:])
    return blocks.permute(3, 4, 0, 5, 1, 2).reshape(shape)


CASES = [
    ("NC1HWC0", (32, 256, 64, 64), from_nc1hwc0),
    ("NC1HWC0", (8, 64, 256, 256), from_nc1hwc0),
    ("NC1HWC0", (1, 32, 1024, 1024), from_nc1hwc0),
    ("NC1HWC0", (171, 1000, 14, 14), from_nc1hwc0),
    ("FRACTAL_NZ", (4096, 8192), from_fractal_nz),
    ("FRACTAL_Z", (2048, 1824, 3, 3), from_fractal_z),
]


def timed(layout, shape, unpack):
    """The times of the peer and of tensormatch."""
    plain = torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()
    stored = tm.Tensor(plain * 1.0004).to_layout(layout)

    def peer():
        torch.testing.assert_close(unpack(stored.storage, shape), plain)

    def ours():
        tm.assert_close(stored, plain)

    peer(), ours()  # Both must pass.
    return best(peer), best(ours, runs=10)  # The first few calls come before compiling.


if __name__ == "__main__":
    header("Layout", "Shape", "tensormatch", "Unpack and torch", "Speed-up")
    for layout, shape, unpack in CASES:
        theirs, mine = timed(layout, shape, unpack)
        row([layout, list(shape), duration(mine), duration(theirs), ratio(theirs, mine)])
