"""A Triton kernel with a bug that only odd sizes show, found by `tm.check_kernel`.

The kernel is an RMS norm that takes two columns a step, as code that loads pairs of half-precision
values does. It counts ``n_cols // 2`` pairs, so a last, lone column is never read or written. Every
model's width is even, and so is every size that a test by hand would try.

    python examples/triton_kernel.py

Without a GPU, it runs in Triton's interpreter.
"""

import os
from functools import partial

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported.

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import tensormatch as tm  # noqa: E402


@triton.jit
def rms_norm_kernel(x_ptr, weight_ptr, out_ptr, n_cols, n_pairs, BLOCK: tl.constexpr):
    start = tl.program_id(0) * n_cols
    pairs = tl.arange(0, BLOCK)[:, None]
    cols = 2 * pairs + tl.arange(0, 2)[None, :]
    mask = (pairs < n_pairs) & (cols < n_cols)
    x = tl.load(x_ptr + start + cols, mask=mask, other=0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=mask, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / n_cols + 1e-6)
    tl.store(out_ptr + start + cols, x * scale * weight, mask=mask)


def rms_norm(x, weight, fixed=False):
    x, weight = x.contiguous(), weight.contiguous()
    out = torch.empty_like(x)
    rows, n_cols = x.shape
    n_pairs = triton.cdiv(n_cols, 2) if fixed else n_cols // 2
    block = triton.next_power_of_2(n_cols)
    rms_norm_kernel[(rows,)](x, weight, out, n_cols, n_pairs, BLOCK=block)
    return out


def reference(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps=1e-6)


def check(kernel):
    return tm.check_kernel(
        kernel,
        reference,
        inputs={"x": "R N", "weight": "N"},
        sizes={"R": 8, "N": 128},
        dtype="float16",
        device=DEVICE,
        names="row column",
    )


if __name__ == "__main__":
    x, weight = (torch.randn(shape, device=DEVICE).half() for shape in [(8, 128), (128,)])
    torch.testing.assert_close(rms_norm(x, weight), reference(x, weight))
    print("torch.testing.assert_close passes at the typical size.\n")
    try:
        check(rms_norm)
    except tm.MismatchError as error:
        print(error, end="\n\n")
    print(check(partial(rms_norm, fixed=True)))
