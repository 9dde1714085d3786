"""Passing checks on inputs of every shape and type, beside the faster of the two peers.

Arguments select cases by a part of their name.
"""

import sys
from functools import partial

import numpy as np
import torch
from timing import best, duration, header, ratio, row

import tensormatch as tm

SIZES = {"small": (2, 6, 10, 14), "large": (24, 96, 90, 110)}


def cases(shape):
    """(label, actual, expected, our options, the peers' options)."""
    expected = torch.randn(shape)
    actual = expected * (1 + 2e-7)
    last = {"memory_format": torch.channels_last}
    plain = {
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
    # The peers lack these criteria, so they run their usual check.
    yield "mask", actual, expected, {"mask": torch.rand(shape[-2:]) < 0.9}, {}
    yield "max_ulp", actual, expected, {"max_ulp": 4}, {}
    yield "max_rel_l2", actual, expected, {"max_rel_l2": 1e-5}, {}
    yield "outliers", actual, expected, {"outliers": 0.01, "outlier_atol": 0.1}, {}
    yield "baseline", actual, expected, {"baseline": expected * (1 + 3e-7)}, {}


def python_cases():
    values = np.random.default_rng(0).standard_normal(200_000)
    yield "two floats", 1.5, 1.5 + 1e-9
    yield "lists of 8 floats", values[:8].tolist(), (values[:8] + 1e-9).tolist()
    yield "lists of 200,000 floats", values.tolist(), (values + 1e-9).tolist()
    tensors = torch.randn(3000, 8, 8)
    yield "3,000 small tensors", dict(enumerate(tensors * (1 + 2e-7))), dict(enumerate(tensors))


def numpy_check(actual, expected, options):
    """`numpy.testing` on the same values, if it takes them."""
    limits = {"rtol": options.get("rtol", 1e-3), "atol": options.get("atol", 1e-5)}
    if isinstance(actual, dict):
        checks = [numpy_check(actual[key], expected[key], options) for key in actual]
        return lambda: [check() for check in checks]
    if isinstance(actual, torch.Tensor):
        if actual.dtype in (torch.bfloat16, torch.float8_e4m3fn):
            return None
        exact = not (actual.is_floating_point() or actual.is_complex() or options)
        actual, expected = actual.numpy(), expected.numpy()
        if exact or limits == {"rtol": 0, "atol": 0}:
            return partial(np.testing.assert_array_equal, actual, expected)
    return partial(np.testing.assert_allclose, actual, expected, **limits)


def timed(actual, expected, ours, theirs):
    peers = [partial(torch.testing.assert_close, actual, expected, **theirs)]
    peers += filter(None, [numpy_check(actual, expected, theirs)])
    check = partial(tm.assert_close, actual, expected, **ours)
    for call in (check, *peers):
        call()  # Each must pass.
    time = best(check, 0.3, 8)
    return f"{ratio(min(best(peer, 0.15, 2) for peer in peers), time)} ({duration(time)})"


def main(*wanted):
    def selected(label):
        return not wanted or any(part in label for part in wanted)

    columns = [
        {label: timed(*case) for label, *case in cases(shape) if selected(label)}
        for shape in SIZES.values()
    ]
    header("Case", *(f"{np.prod(shape):,} values" for shape in SIZES.values()))
    for label in columns[0]:
        row([label, *(column[label] for column in columns)])
    for label, actual, expected in python_cases():
        if selected(label):
            row([label, timed(actual, expected, {}, {}), ""])


if __name__ == "__main__":
    main(*sys.argv[1:])
