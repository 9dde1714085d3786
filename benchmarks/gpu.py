"""`assert_close` on a GPU, beside `torch.testing.assert_close` and a device copy."""

import gc
from functools import partial

import torch
import triton
from timing import best, duration, header, ratio, row

import tensormatch as tm

LARGE = (1 << 14, 1 << 14)


def close_pair(shape, dtype):
    """Values that are close but not equal, so that no shortcut can hide the kernel."""
    expected = torch.randn(shape, device="cuda")
    if dtype in (torch.float32, torch.float16, torch.bfloat16):
        return (expected * (1 + torch.finfo(dtype).eps / 2 + 1e-7)).to(dtype), expected.to(dtype)
    return (expected * 9).to(dtype), (expected * 9).to(dtype)


def cases():
    for dtype in (torch.float32, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        actual, expected = close_pair(LARGE, dtype)
        yield f"2^28 {name}, pass", actual, expected
        actual[100, 200] += 1
        yield f"2^28 {name}, fail: one value", actual, expected
        actual[-64:] = 0
        actual[100] = expected[100]
        yield f"2^28 {name}, fail: 64 rows unwritten", actual, expected
        yield f"2^28 {name}, fail: all scaled", expected * 1.25, expected
        yield f"2^28 {name}, fail: noise", expected + torch.randn_like(expected) / 8, expected
    yield "4,096 float32, pass", *close_pair((64, 64), torch.float32)
    actual, expected = close_pair((64, 64), torch.float32)
    actual[3, 5] += 1
    yield "4,096 float32, fail", actual, expected
    yield "1M float16, pass", *close_pair((1000, 1000), torch.float16)
    yield "odd sizes, 5,001 x 50,257 bfloat16", *close_pair((5001, 50257), torch.bfloat16)
    actual, expected = close_pair(LARGE, torch.float32)
    yield "2^28 float32, one side transposed", actual.T.contiguous().T, expected
    yield "2^27 float32, every 2nd column", actual[:, ::2], expected[:, ::2]
    yield "2^28 float32 against the host", actual, expected.cpu()
    for dtype in (torch.float8_e4m3fn, torch.int8, torch.int64, torch.complex64):
        yield f"2^28 {str(dtype).removeprefix('torch.')}, equal", *close_pair(LARGE, dtype)


def extra_memory(call):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    best(call, 0, 1)
    return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:,.1f} MiB"


def copy(target, source):
    target.copy_(source)
    torch.cuda.synchronize()


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    header("Case", "Time", "Against torch", "Of a copy's speed", "Extra memory", "torch's")
    for label, actual, expected in cases():
        ours = partial(tm.assert_close, actual, expected)
        peer = partial(torch.testing.assert_close, actual, expected, check_device=False)
        torch.cuda.synchronize()
        time, peer_time = best(ours, 1, 20), best(peer, 0.5)
        copying = best(partial(copy, torch.empty_like(actual), actual), 0.1)
        speeds = ratio(peer_time, time), f"{copying / time:.0%}"
        row([label, duration(time), *speeds, extra_memory(ours), extra_memory(peer)])

    actual, expected = close_pair(LARGE, torch.bfloat16)
    judged = partial(tm.assert_close, actual, expected, baseline=actual.clone())
    time, scan = best(judged, 1, 20), best(partial(tm.assert_close, actual, expected), 1, 20)
    label = f"2^28 bfloat16, baseline: {time / scan:.1f} passing scans"
    row([label, duration(time), "", "", extra_memory(judged), ""])


if __name__ == "__main__":
    main()
