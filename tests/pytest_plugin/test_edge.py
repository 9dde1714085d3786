"""A quick pass implies the original's pass, also where its narrow arithmetic departs from ours."""

import itertools
import warnings

import numpy as np
import pytest
import torch

from tensormatch.pytest_plugin import numpy_calls, torch_calls

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
CASES = 600


def stepped(tensor, steps):
    """Moved by whole units in the last place."""
    word = WORDS[tensor.itemsize]
    return (tensor.view(word) + torch.as_tensor(steps, dtype=word)).view(tensor.dtype)


def edge_cases(rng, actual_dtype, dtype):
    """Values whose gap is about the limit, from subnormal sizes to overflowing ones."""
    info = torch.finfo(dtype)
    tiny, huge = np.log2(info.tiny) + np.log2(info.eps), np.log2(info.max) - 0.01
    for _ in range(CASES):
        low, high = [(tiny, tiny + 14), (-8, 8), (huge - 2, huge), (tiny, huge)][rng.integers(4)]
        size = float(2 ** rng.uniform(low, high))
        rtol = float(rng.choice([0, info.eps * 2 ** rng.uniform(-3, 6), rng.uniform(0, 3)]))
        atol = float(rng.choice([0, 1e-5, min(size, 1e3) * 2 ** rng.uniform(-12, 2)]))
        turns = np.exp(2j * np.pi * rng.random(2)) if dtype.is_complex else rng.choice([-1, 1], 2)
        turn, aside = turns.tolist()
        wide = torch.complex128 if dtype.is_complex else torch.float64
        expected = torch.tensor([size * turn], dtype=wide).to(dtype)
        exact = expected.to(wide)
        nearly = 1 + rng.choice([0, 1, 8]) * rng.uniform(-3, 1) * info.eps
        half_gap = (atol / 2 + rtol / 2 * exact.abs()) * nearly * aside
        actual = (exact + half_gap + half_gap).to(actual_dtype)
        if not dtype.is_complex:
            actual = stepped(actual, int(rng.integers(-1, 2)))
        copies = int(rng.choice([1, 64]))  # Vectorized loops have arithmetic of their own.
        yield actual.repeat(copies), expected.repeat(copies), {"rtol": rtol, "atol": atol}


def original_passes(function, *args, **kwargs):
    function = getattr(function, "__wrapped__", function)
    try:
        with warnings.catch_warnings(action="error"):
            function(*args, **kwargs)
    except (AssertionError, RuntimeWarning):
        return False
    return True


PAIRS = [(dtype, dtype) for dtype in [*FLOATS, torch.complex64, torch.complex128]]
PAIRS += [(torch.float32, torch.float16), (torch.float16, torch.float32)]


@pytest.mark.parametrize("dtypes", [*PAIRS, (torch.float16, torch.bfloat16)], ids=str)
def test_torch_at_the_edge(dtypes):
    quick = 0
    for actual, expected, limits in edge_cases(np.random.default_rng(1), *dtypes):
        if torch_calls.passes(actual, expected, **limits, check_dtype=False):
            quick += 1
            assert original_passes(
                torch.testing.assert_close, actual, expected, **limits, check_dtype=False
            ), (actual[0].item(), expected[0].item(), limits)
    assert CASES / 10 < quick < CASES * 0.9


@pytest.mark.parametrize("dtypes", [p for p in PAIRS if torch.bfloat16 not in p], ids=str)
def test_numpy_at_the_edge(dtypes):
    quick, kinds = 0, itertools.cycle([float, float, np.float32, np.float64])
    for actual, expected, limits in edge_cases(np.random.default_rng(2), *dtypes):
        sides = actual.numpy(), expected.numpy()
        limits = {name: kind(limits[name]) for name, kind in zip(limits, kinds, strict=False)}
        next(kinds)
        if numpy_calls.passes(*sides, **limits):
            quick += 1
            assert original_passes(np.testing.assert_allclose, *sides, **limits), (sides, limits)
    assert CASES / 10 < quick < CASES * 0.9


def test_the_edge_cases_would_catch_a_missing_margin():
    def exact_rule(actual, expected, rtol, atol):
        return abs(actual[0].item() - expected[0].item()) <= atol + rtol * abs(expected[0].item())

    cases = edge_cases(np.random.default_rng(1), torch.bfloat16, torch.bfloat16)
    assert any(
        exact_rule(a, e, **limits)
        and not original_passes(torch.testing.assert_close, a, e, **limits)
        for a, e, limits in cases
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_one_unit_of_noise_passes_quickly_at_every_value(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite() & stepped(values, 1).isfinite()]
    assert torch_calls.passes(stepped(values, 1), values)
    assert torch_calls.passes(values, stepped(values, 1))


ONES = torch.ones(2, 3)
INF = float("inf")


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (ONES * torch.nan, ONES * torch.nan, {}),
        (ONES, ONES.double(), {}),
        (ONES, ONES[:1], {}),
        (ONES, ONES.T.contiguous().T, {"check_stride": True}),
        (ONES, ONES.to_sparse(), {}),
        (ONES, ONES.numpy(), {}),
        (ONES, torch.nn.Parameter(ONES), {"allow_subclasses": False}),
        (ONES, ONES, {"rtol": 1}),
        (ONES, ONES, {"rtol": -1, "atol": 0}),
        (ONES, ONES, {"color": True}),
        (ONES.to(torch.float8_e5m2), ONES.to(torch.float8_e5m2), {"rtol": 1, "atol": 1}),
        (ONES.half() * 6e4, ONES.half() * -6e4, {"rtol": 3, "atol": 0}),
        (torch.tensor([complex(INF, 1)]), torch.tensor([complex(INF, 1 + 1e-6)]), {}),
        ({"a": ONES}, {"a": ONES, "b": ONES}, {}),
        ([ONES], [ONES, ONES], {}),
        ([ONES], {0: ONES}, {}),
    ],
)
def test_what_torch_refuses_never_passes_quickly(actual, expected, options):
    with pytest.raises((AssertionError, TypeError, ValueError, RuntimeError)):
        torch.testing.assert_close(actual, expected, **options)
    assert not torch_calls.passes(actual, expected, **options)


@pytest.mark.parametrize(
    ("actual", "desired", "options"),
    [
        (np.ones(3), 1.0, {"strict": True}),
        (np.ones(3), np.ones(3, np.float32), {"strict": True}),
        (np.ones(3), np.ones(1), {}),
        (np.full(3, np.nan), np.full(3, np.nan), {"equal_nan": False}),
        (np.float16([6e4]), np.float16([6e4]), {"rtol": 2}),
        (np.array([complex(INF, 1)]), np.array([complex(INF, 1.01)]), {"atol": 1}),
    ],
)
def test_what_numpy_refuses_or_warns_of_never_passes_quickly(actual, desired, options):
    assert not original_passes(np.testing.assert_allclose, actual, desired, **options)
    assert not numpy_calls.passes(actual, desired, **options)


def test_an_infinite_tolerance_is_left_to_numpy():
    """Its releases disagree on whether that deserves a warning."""
    assert not numpy_calls.passes(np.ones(3), np.ones(3), rtol=INF)


def test_unusual_surroundings_are_left_to_the_original():
    assert torch_calls.passes(ONES, ONES) and numpy_calls.passes(np.ones(3), 1.0)
    with np.errstate(under="raise"):
        assert not numpy_calls.passes(np.ones(3), 1.0)
    with torch.device("cpu"):
        assert not torch_calls.passes(ONES, ONES)
    assert not torch.vmap(lambda row: torch.tensor(torch_calls.passes(row, row)))(ONES).any()
    if torch.set_flush_denormal(True):
        try:
            assert not torch_calls.passes(ONES, ONES)
        finally:
            torch.set_flush_denormal(False)
