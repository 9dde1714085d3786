"""Checks of every kind of input, passing and failing, beside the faster of the two peers.

Arguments select cases by a part of their name. Under ``NUMBA_DISABLE_JIT=1`` it times the NumPy
loop, which serves a process until that has asked for enough work to load a kernel.
"""

import sys
from functools import partial

import numpy as np
import torch
from timing import best, duration, header, ratio, row

import tensormatch as tm

SMALL, MEDIUM, LARGE = (2, 6, 10, 14), (6, 30, 44, 70), (24, 96, 90, 110)
NAMES = "N C H W"


def tensor_cases(shape):
    """(label, actual, expected, our options, the peers' options)."""
    torch.manual_seed(0)
    expected = torch.randn(shape)
    expected[middle(expected)] = 1  # The place of the wrong value stays finite.
    actual = expected * (1 + 2e-7)
    last = {"memory_format": torch.channels_last}
    plain = {
        "contiguous": (actual, expected),
        "both transposed": (actual.mT, expected.mT),
        "one transposed": (actual.mT.contiguous().mT, expected),
        "stepped": (actual[..., ::2], expected[..., ::2]),
        "one channels-last": (actual.contiguous(**last), expected),
        "broadcast": (actual[:, :1].expand(shape), expected[:, :1].expand(shape).contiguous()),
        "float16": ((actual * 1.0004).half(), expected.half()),
        "float64": (expected.double() * (1 + 1e-9), expected.double()),
        "complex64": (actual * (1 + 1j), expected * (1 + 1j)),
        "tiny values": (actual * 1e-6, expected * 1e-6),
        "half -inf": (actual.log().nan_to_num(-np.inf), expected.log().nan_to_num(-np.inf)),
    }
    for dtype in (torch.int8, torch.int64, torch.bool, torch.float8_e4m3fn):
        name = str(dtype).removeprefix("torch.")
        plain[f"{name}, equal"] = (expected * 9).to(dtype), (expected * 9).to(dtype)
    for label, sides in plain.items():
        yield label, *sides, {}, {}
    loose = {"rtol": 1.6e-2, "atol": 1e-5, "check_dtype": False}
    yield "bfloat16 against float32", actual.bfloat16(), expected, loose, loose
    exact = {"rtol": 0, "atol": 0}
    yield "float32, equal", expected.clone(), expected, exact, exact
    yield "bitwise", expected.clone(), expected, {"bitwise": True}, exact
    yield "half NaN", actual.sqrt(), expected.sqrt(), {}, {"equal_nan": True}
    whole, within_one = (expected * 999).long(), {"rtol": 0, "atol": 1}
    yield "int64 with atol", whole + 1, whole, within_one, within_one
    mask = torch.rand(shape[-2:]) < 0.9
    mask[middle(mask)] = True
    yield "mask", actual.where(mask, 0), expected, {"mask": mask}, {}
    yield "names", actual, expected, {"names": NAMES}, {}
    yield "max_ulp", actual, expected, {"max_ulp": 4}, {}
    yield "max_rel_l2", actual, expected, {"max_rel_l2": 1e-5}, {}
    yield "outliers", actual, expected, {"outliers": 0.01, "outlier_atol": 0.1}, {}
    yield "baseline", actual, expected, {"baseline": expected * (1 + 3e-7)}, {}


def other_cases():
    """(label, actual, expected, an actual that differs)."""
    values = np.random.default_rng(0).standard_normal(200_000)
    for size in (8, 200_000):
        close, wrong = (values[:size] + 1e-9).tolist(), [*values[: size - 1].tolist(), 9.0]
        yield f"lists of {size:,} floats", close, values[:size].tolist(), wrong
    few = values[:8].astype(np.float32)
    yield "an array and a list of 8", few, values[:8].tolist(), few + 1
    tensor = torch.randn(SMALL)
    yield "small tensors, failing by their shape", tensor * (1 + 2e-7), tensor, tensor[:, :3]
    for count in (3, 3000):
        tensors = torch.randn(count, 8, 8)
        close = dict(enumerate(tensors * (1 + 2e-7)))
        wrong = close | {count // 2: spoiled(tensors[count // 2])}
        yield f"dicts of {count:,} small tensors", close, dict(enumerate(tensors)), wrong


def middle(tensor):
    return tuple(size // 2 for size in tensor.shape)


def spoiled(tensor, value=112):
    """A copy with one wrong value."""
    copy = tensor.clone()
    copy[middle(copy)] = not copy[middle(copy)] if copy.dtype is torch.bool else value
    return copy


def torch_check(actual, expected, **options):
    """`torch.testing` on the same values, unless it refuses the pair."""
    if isinstance(actual, np.ndarray) and isinstance(expected, list):
        return None
    return partial(torch.testing.assert_close, actual, expected, **options)


def numpy_check(actual, expected, **options):
    """`numpy.testing` on the same values, if it has their types."""
    limits = {"rtol": options.get("rtol", 1e-3), "atol": options.get("atol", 1e-5)}
    if isinstance(actual, dict):
        return in_turn(numpy_check(actual[key], expected[key], **options) for key in actual)
    check = partial(np.testing.assert_allclose, **limits)
    if not isinstance(actual, torch.Tensor):
        return partial(check, actual, expected)
    if actual.dtype in (torch.bfloat16, torch.float8_e4m3fn):
        return None
    whole = not (actual.is_floating_point() or actual.is_complex() or options)
    if whole or limits == {"rtol": 0, "atol": 0}:
        check = np.testing.assert_array_equal
    return lambda: check(actual.numpy(), expected.numpy())


def in_turn(checks):
    checks = list(checks)
    return lambda: [check() for check in checks]


def peer(make, actual, expected, ours, theirs):
    """The peers have no masks or baselines: they pick the masked values, or make two checks."""
    if (mask := ours.get("mask")) is not None:
        sides = (actual, expected, mask)
        a, e, keep = sides if make is torch_check else (side.numpy() for side in sides)
        return lambda: make(a[..., keep], e[..., keep])()
    if (baseline := ours.get("baseline")) is not None:
        return in_turn([make(baseline, expected), make(actual, expected)])
    return make(actual, expected, **theirs)


def timed(actual, expected, ours, theirs, passes=True):
    check = partial(tm.assert_close, actual, expected, **ours)
    assert tm.all_close(actual, expected, **ours) == passes
    peers = [peer(make, actual, expected, ours, theirs) for make in (torch_check, numpy_check)]
    peers = [call for call in peers if call]
    for call in peers * passes:
        call()
    time = best(check, 0.25, 8)
    return f"{ratio(min(best(call, 0.1, 2) for call in peers), time)} ({duration(time)})"


def main(*wanted):
    def selected(cases):
        return (case for case in cases if not wanted or any(part in case[0] for part in wanted))

    passing, failing = {}, {}
    for shape in (LARGE, MEDIUM, SMALL):  # The large ones load the kernels.
        for label, actual, expected, *options in selected(tensor_cases(shape)):
            passing.setdefault(label, []).insert(0, timed(actual, expected, *options))
            wrong = {label: (actual, spoiled(expected))}
            if label == "baseline":
                wrong = {label: (spoiled(actual), expected)}
            elif label in ("contiguous", "half NaN"):  # NumPy then stops after testing for NaN.
                wrong[f"{label}, a stray NaN"] = spoiled(actual, np.nan), expected
            for name, sides in wrong.items():
                failing.setdefault(name, []).insert(0, timed(*sides, *options, passes=False))
    small, medium, large = (f"{np.prod(shape):,}" for shape in (SMALL, MEDIUM, LARGE))
    table(["Passing", f"{small} values", medium, large], passing)
    table(["Failing", f"{small} values", medium, large], failing)

    others = {
        label: [
            timed(actual, expected, {}, {}),
            timed(wrong, expected, {}, {}, passes=False),
        ]
        for label, actual, expected, wrong in selected(other_cases())
    }
    table(["Operands", "Passing", "Failing"], others)


def table(titles, rows):
    if rows:
        header(*titles)
        for label, cells in rows.items():
            row([label, *cells])
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
