"""Tolerances and rounding are mentioned for noise only, and gross errors stand out from it."""

import pytest
import torch

import tensormatch as tm

NAMES = "head seq dim"


@pytest.fixture
def expected():
    return torch.randn(6, 64, 32, generator=torch.manual_seed(0))


def changed(tensor, index, values):
    tensor = tensor.clone()
    tensor[index] = values
    return tensor


def noisy(tensor, size=4e-3):
    return tensor + size * torch.randn_like(tensor)


FAULTS = {
    "a small factor": lambda x: x * 1.001,
    "a small factor under noise": lambda x: noisy(x * 1.002, 1e-4),
    "a narrower type": lambda x: x.half().float(),
    "an unwritten tile": lambda x: changed(x, (0, slice(60, None)), 0),
    "an unwritten tile under noise": lambda x: changed(noisy(x), (0, slice(60, None)), 0),
    "one wrong value": lambda x: changed(x, (1, 2, 3), x[1, 2, 3] + 0.01),
    "one wrong value under noise": lambda x: changed(noisy(x, 1e-4), (1, 2, 3), 9),
    "one noisy head": lambda x: changed(x, 2, noisy(x[2])),
    "large noise": lambda x: noisy(x, 0.1),
    "unrelated values": torch.randn_like,
    "NaN": lambda x: changed(noisy(x), (1, 2, 3), torch.nan),
}


@pytest.mark.parametrize("options", [{}, {"max_rel_l2": 1e-6}, {"max_ulp": 2}])
@pytest.mark.parametrize("fault", FAULTS)
def test_no_advice_for_a_gross_or_explained_error(expected, fault, options):
    (entry,) = tm.compare(FAULTS[fault](expected), expected, **options).entries
    assert not entry.ok and entry.passes_with is None
    assert not [cause for cause in entry.causes if cause.kind == "rounded" and not cause.verified]


def test_small_rows_that_are_wrong_beside_a_large_one_get_no_advice(expected):
    expected[0] *= 1e4
    actual = changed(expected * noisy(torch.ones_like(expected)), 5, torch.randn(64, 32))
    (entry,) = tm.compare(actual, expected, names=NAMES).entries
    assert entry.passes_with is None and not entry.causes
    assert entry.where_text.startswith("only head 5")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(1.0, 2.0), ([1.0, 2.0], [1.0, 2.5]), ([7, 500], [7, 503]), (True, False)],
)
def test_no_advice_for_a_few_numbers_that_are_far_off(actual, expected):
    report = tm.compare(torch.tensor(actual), torch.tensor(expected))
    assert report.entries[0].passes_with is None


@pytest.mark.parametrize("size", [3e-5, 4e-4, 4e-3])
def test_noise_gets_a_tolerance_that_passes(expected, size):
    actual = noisy(expected, size)
    (entry,) = tm.compare(actual, expected).entries
    assert tm.all_close(actual, expected, **entry.passes_with)
    assert entry.passes_with["atol"] < 6 * size


def test_a_number_that_is_nearly_right_gets_a_tolerance():
    assert tm.compare(torch.tensor(1.0001), torch.tensor(1.0)).entries[0].passes_with


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("index", "words"),
    [
        (slice(1, 3), "head 1:3"),
        (slice(1, None), "all but the first head"),
        ((slice(None), slice(56, None)), "seq 56:64"),
        ((..., slice(1, None, 2)), "every 2nd dim"),
        ((4, 7, 9), "only at [head=4, seq=7, dim=9]"),
        ((slice(None), torch.ones(64, 32).triu(1).bool()), "above the diagonal"),
    ],
)
def test_where_describes_gross_errors_above_noise(expected, dtype, index, words):
    actual = changed(noisy(expected), index, 4 + torch.randn_like(expected[index]))
    (entry,) = tm.compare(actual.to(dtype), expected.to(dtype), names=NAMES).entries
    assert entry.where_text.startswith(words) and "gross errors" in entry.where_text
    assert "all other values match" not in entry.where_text


def test_a_few_stray_mismatches_do_not_blur_the_place():
    expected = torch.randn(512, 512, generator=torch.manual_seed(0))
    actual = changed(noisy(expected, 1e-3), slice(100, 120), torch.randn(20, 512))
    (entry,) = tm.compare(actual, expected, atol=4e-3).entries
    assert [(where.axis, where.ranges) for where in entry.where] == [(0, [(100, 120)])]


def test_the_cause_of_gross_errors_is_a_hint_while_noise_fails_too(expected):
    actual = changed(noisy(expected), 3, expected[3].flip(0))
    (cause,) = tm.compare(actual, expected).entries[0].causes
    assert (cause.kind, cause.verified) == ("reversed", False)
    assert "gross errors" in cause.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_advice_for_errors_that_all_go_one_way(expected, dtype):
    leaky = torch.nn.functional.leaky_relu(expected)
    (entry,) = tm.compare(leaky.to(dtype), expected.relu().to(dtype)).entries
    assert not entry.ok and entry.passes_with is None and not entry.causes


def test_no_advice_for_one_wrong_value_of_a_small_tensor():
    expected = torch.ones(6, 8)
    assert tm.compare(changed(expected, (1, 2), 1.05), expected).entries[0].passes_with is None


def test_no_advice_for_unrelated_values_that_lie_close_together():
    actual, expected = 1 + 0.003 * torch.randn(2, 512, generator=torch.manual_seed(0))
    (entry,) = tm.compare(actual, expected).entries
    assert entry.passes_with is None and not entry.causes


@pytest.mark.parametrize(("dtype", "advised"), [(torch.int8, True), (torch.int64, False)])
def test_off_by_one_is_rounding_in_quantized_values_but_not_in_indices(dtype, advised):
    expected = torch.randint(40, 100, (32, 32), generator=torch.manual_seed(0), dtype=dtype)
    actual = changed(expected, (3, 4), expected[3, 4] + 1)
    assert bool(tm.compare(actual, expected).entries[0].passes_with) == advised


BIASES = {
    "a factor": lambda x: x * 1.01,
    "an offset": lambda x: x + 0.009,
    "a curve": lambda x: x * (1 - 0.01 * x.tanh()),
    "one head": lambda x: changed(x, 2, x[2] * 1.012),
}


@pytest.mark.parametrize("bias", BIASES)
def test_no_advice_for_a_bias_of_two_roundings_under_noise(expected, bias):
    actual = noisy(BIASES[bias](expected), 2e-3).bfloat16()
    (entry,) = tm.compare(actual, expected.bfloat16()).entries
    assert not entry.ok and entry.passes_with is None
    assert "rounded" not in [cause.kind for cause in entry.causes]


def test_the_roundings_of_a_formula_in_bfloat16_get_a_tolerance(expected):
    def gelu(x):
        return 0.5 * x * (1 + (x * 0.5**0.5).erf())

    x = expected.bfloat16()
    assert tm.compare(gelu(x), gelu(x.double()).bfloat16()).entries[0].passes_with
