"""A cause has to explain the values: a tolerance that it merely gets under is not enough."""

import ml_dtypes
import numpy as np
import pytest
import torch
from explain.planted import (
    DTYPES,
    KINDS,
    VALUES,
    criteria,
    first_cause,
    noise,
    plant,
    unknown_fault,
)
from formats.writers import write_gguf

import tensormatch as tm

LIMITS = ("default", "tight", "loose")


def failures(rng, limit, make, count):
    for turn in range(count):
        actual, expected = make(list(DTYPES.values())[turn % 3])
        report = tm.compare(actual, expected, **criteria(rng, expected)[limit])
        if not report.ok:
            yield actual, expected, report


def zeros_replace_a_constant(actual, expected, report):
    """Values that moved within a constant tensor show only as the zeros that came in."""
    return first_cause(report) == "unwritten" and report.entries[0].worst.actual == 0


@pytest.mark.filterwarnings("ignore::tensormatch.WeakCheckWarning")
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("values", VALUES)
def test_a_planted_fault_gets_its_own_cause_or_none(values, limit):
    rng, right, total = np.random.default_rng(0), 0, 0
    for kind in KINDS:
        cases = failures(rng, limit, lambda dtype, k=kind: plant(rng, k, dtype, VALUES[values]), 6)
        for actual, expected, report in cases:
            right, total = right + (first_cause(report) == kind), total + 1
            if values == "constant" and zeros_replace_a_constant(actual, expected, report):
                continue
            assert first_cause(report) in (kind, None), f"{kind}: {report}"
            assert first_cause(report) is None or report.entries[0].passes_with is None
    assert right >= (0.25 if values == "constant" else 0.75) * total


@pytest.mark.filterwarnings("ignore::tensormatch.WeakCheckWarning")
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("values", VALUES)
def test_noise_gets_no_cause(values, limit):
    rng = np.random.default_rng(1)
    for actual, _, report in failures(rng, limit, lambda d: noise(rng, d, VALUES[values]), 60):
        # An unrelated tensor that is constant does look unwritten.
        assert first_cause(report) is None or len(np.unique(actual)) == 1, report


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("values", ["normal", "heavy-tailed", "8-bit"])
def test_a_fault_that_a_cause_only_approximates_gets_none(values, limit):
    rng = np.random.default_rng(2)
    cases = list(failures(rng, limit, lambda d: unknown_fault(rng, d, VALUES[values]), 24))
    assert len(cases) > 12
    assert [str(report) for _, _, report in cases if first_cause(report)] == []


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("options", [{}, {"atol": 8}, {"rtol": 0.25, "atol": 1}])
def test_tensors_of_8_bits(dtype, options):
    rng = np.random.default_rng(3)
    for _ in range(8):
        shape = tuple(rng.integers(8, 90, 2))
        expected, other = rng.uniform(0, 60, (2, *shape)).astype(dtype)
        values = expected.astype(np.float32)
        faults = [
            (None, other),
            (None, (values + rng.integers(0, 20, shape)).astype(dtype)),
            ("scaled", (values * 2).astype(dtype)),
            ("saturated", np.minimum(values, 32).astype(dtype)),
            ("shifted", np.roll(expected, 1, 1)),
            ("unwritten", (values * (np.arange(shape[1]) < 5)).astype(dtype)),
        ]
        for kind, actual in faults:
            report = tm.compare(actual, expected, **options)
            assert first_cause(report) == kind, report


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("expected", [0.0, 1e-9, 1.0])
def test_nothing_is_verified_against_a_constant(dtype, expected):
    for actual in ([1, 2, 3, 4], [2] * 64, [0.5, 1.5] * 32):
        actual = np.array(actual, dtype)
        report = tm.compare(actual, np.full_like(actual, expected), atol=1e-3)
        assert first_cause(report) is None, report


def test_a_factor_is_told_from_an_offset_on_values_that_barely_vary():
    gains = 1 + 1e-3 * np.random.default_rng(4).standard_normal(512, np.float32)
    assert first_cause(tm.compare(gains + 0.25, gains, rtol=0.01)) == "offset"
    assert first_cause(tm.compare(gains * 1.25, gains, rtol=0.01)) == "scaled"
    coarse = gains.astype(ml_dtypes.bfloat16)
    assert first_cause(tm.compare((gains + 0.25).astype(coarse.dtype), coarse)) is None


@pytest.mark.parametrize("spread", [0, 1e-3, 1e-2, 0.3])
@pytest.mark.parametrize("limit", ["atol", "baseline"])
def test_a_factor_on_a_few_large_values_among_tiny_ones_is_no_clamp(limit, spread):
    exact = torch.full((16, 2048), 1e-6, dtype=torch.float64)
    exact[range(16), range(16)] = -1 / 16
    exact *= 1 + spread * torch.randn(exact.shape, generator=torch.manual_seed(0))
    options = {"atol": 1e-4} if limit == "atol" else {"baseline": exact.bfloat16()}
    report = tm.compare((exact * 0.75).bfloat16(), exact, check_dtype=False, **options)
    assert first_cause(report) == "scaled"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_missing_block_scales_are_no_column_factors(dtype):
    weight = torch.randn(256, 512, generator=torch.manual_seed(0))
    scales = weight.view(2, 128, 4, 128).abs().amax((1, 3), keepdim=True) / 400
    scales[1] *= 1.12
    codes = (weight.view(2, 128, 4, 128) / scales).view(256, 512).to(dtype)
    assert first_cause(tm.compare(codes, weight, check_dtype=False, rtol=0.2, atol=0.1)) is None


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("factor", [1.03, 1.1, 0.7])
def test_the_rounding_of_smooth_values_is_no_pattern(dtype, factor):
    for exact in (np.arange(1.0, 3000), np.sin(np.arange(40_000) / 300).reshape(200, 200)):
        expected = exact.astype(dtype)
        for source in (exact, expected.astype(float)):
            assert first_cause(tm.compare((source * factor).astype(dtype), expected)) == "scaled"


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_a_curve_that_ends_near_a_coarse_step_is_no_truncation(dtype):
    expected = np.random.default_rng(7).uniform(0, 10, (96, 160))
    actual = 5.8 * np.tanh(expected / 5.8)
    assert first_cause(tm.compare(actual.astype(dtype), expected.astype(dtype), atol=2.9)) is None


def test_a_soft_cap_is_only_hinted_to_be_a_clamp():
    logits = torch.randn(64, 64, generator=torch.manual_seed(0))
    logits[::4, ::4] *= 300
    (cause,) = tm.compare(30 * torch.tanh(logits / 30), logits, atol=8).entries[0].causes
    assert (cause.kind, cause.verified) == ("saturated", False)


def test_one_value_that_moved_among_zeros_proves_no_move():
    expected = np.zeros((6, 12), np.float32)
    expected[2, 3] = 0.37
    assert first_cause(tm.compare(np.roll(expected, 2, 1), expected)) is None


def test_values_that_underflow_were_not_left_unwritten():
    tiny = torch.randn(100, generator=torch.manual_seed(0)) * 1e-4
    (entry,) = tm.compare(tiny.to(torch.float8_e4m3fn), tiny, check_dtype=False, atol=0).entries
    assert [(cause.kind, cause.verified) for cause in entry.causes] == [("rounded", True)]
    assert "underflows" in entry.causes[0].text


def test_zeros_that_a_quantization_explains_were_not_left_unwritten(tmp_path):
    weight = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    weight[:, ::32] = 1e4
    write_gguf(tmp_path / "model.gguf", {"w": weight}, "llama", "Q4_0")
    report = tm.compare(tm.load(tmp_path / "model.gguf"), {"w": weight}, check_dtype=False)
    assert first_cause(report) is None


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("unwritten", torch.zeros_like),
        ("scaled", lambda x: x * 1.1),
        ("offset", lambda x: x + 2),
        ("reversed", lambda x: x.flip(1)),
        (None, lambda x: 16 * torch.randn_like(x)),
    ],
)
def test_a_fault_of_small_rows_beside_a_large_one_under_a_baseline(kind, fault):
    left, right = torch.randn(2, 64, 256, generator=torch.manual_seed(0)).bfloat16()
    left[0] *= 1000
    baseline = left @ right.T
    actual = torch.cat([baseline[:56], fault(baseline[56:])])
    report = tm.compare(actual, left.double() @ right.double().T, baseline=baseline)
    assert first_cause(report) == kind and report.entries[0].where_text.startswith("rows 56:64")


def test_a_narrow_accumulator_under_a_baseline_is_no_factor():
    rng = np.random.default_rng(6)
    for size in rng.integers(64, 2000, 40):
        terms = abs(rng.standard_normal((rng.choice([1, 8]), size))).astype(np.float16)
        exact = terms.cumsum(1, dtype=float)
        report = tm.compare(terms.cumsum(1), exact, baseline=exact.astype(np.float16))
        assert first_cause(report) is None, report


@pytest.mark.parametrize("kind", KINDS)
def test_causes_are_found_under_a_baseline(kind):
    rng, found = np.random.default_rng(5), []
    for _ in range(6):
        actual, expected = plant(rng, kind, np.float16)
        exact = expected.astype(np.float64) * (1 + 2e-4 * rng.standard_normal(expected.shape))
        report = tm.compare(actual, exact, baseline=exact.astype(np.float16))
        found += [] if report.ok else [first_cause(report)]
    assert set(found) <= {kind, None} and found.count(kind) >= len(found) - 1 > 0, found


@pytest.mark.parametrize("atol", [0, 0.05])
@pytest.mark.parametrize(
    "fault", [torch.tanh, lambda x: x.clamp(max=0.5), lambda x: x * 0.5, lambda x: x * 1.65]
)
def test_a_change_of_the_only_nonzero_value_has_no_verified_cause(fault, atol):
    scattered = torch.rand(96, 64, generator=torch.manual_seed(0)) < 0.02  # Some rows are empty.
    for ones in (torch.eye(40), torch.ones(90, 90).tril().bfloat16(), scattered.float()):
        report = tm.compare(fault(ones), ones, rtol=0.1, atol=atol)
        assert not report.ok and first_cause(report) is None, report


def test_faults_that_a_mask_can_show_are_verified():
    mask = torch.ones(64, 64).tril()
    for actual in (-mask, mask * torch.linspace(2, 3, 64), torch.cat([mask[:60], 2 * mask[60:]])):
        assert first_cause(tm.compare(actual, mask)) == "scaled"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("curve", [torch.tanh, lambda x: x**1.2 * 1.5, lambda x: x * x.sigmoid()])
def test_a_curve_over_a_narrow_range_is_no_factor_or_offset(curve, dtype):
    gains = 1 + 0.01 * torch.randn(64, 64, generator=torch.manual_seed(0))
    assert first_cause(tm.compare(curve(gains).to(dtype), gains.to(dtype), rtol=0.03)) is None


def test_a_curve_that_tends_to_zero_is_no_clamp():
    values = torch.randn(40, 40, generator=torch.manual_seed(0))
    values += 6 * values.sign()
    assert first_cause(tm.compare(values * (1.7 * values).sigmoid(), values, atol=0.1)) is None
    assert first_cause(tm.compare(values.relu(), values, atol=0.1)) == "saturated"


def test_a_curve_of_repeated_rows_is_no_factor_for_each_column():
    positions = torch.arange(136).expand(96, 136)
    assert first_cause(tm.compare(positions**2, positions)) is None


def test_gains_that_were_never_loaded_were_not_rounded():
    gains = (1 + 0.005 * torch.randn(4096, generator=torch.manual_seed(0))).bfloat16()
    (entry,) = tm.compare(torch.ones_like(gains), gains).entries
    assert not entry.ok and entry.passes_with is None
    assert "rounded" not in [cause.kind for cause in entry.causes]


def test_a_whole_offset_is_named_exactly_in_a_coarse_type():
    gains = 1 + 0.005 * torch.randn(4096, generator=torch.manual_seed(0))
    (cause,) = tm.compare((gains + 1).bfloat16(), gains.bfloat16()).entries[0].causes
    assert cause.verified and cause.parameters == {"offset": 1}


@pytest.mark.parametrize("size", [32, 300])
def test_small_values_that_were_flushed_to_zero_were_not_left_unwritten(size):
    weights = (4 * torch.randn(size, size, generator=torch.manual_seed(0))).softmax(1)
    report = tm.compare(weights * (weights > 2.0**-14), weights, rtol=0.01, atol=1e-9)
    assert first_cause(report) == "rounded"
    assert report.entries[0].causes[0].parameters["below"] == pytest.approx(2.0**-14, rel=0.1)
    dropped = weights * (torch.rand(size, size) < 0.7)
    assert first_cause(tm.compare(dropped, weights, rtol=0.01, atol=1e-9)) == "unwritten"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spread", [1e-3, 3e-3, 1e-2])
@pytest.mark.parametrize(
    "curve", [lambda x: 1.5 * x**1.2, lambda x: x * (1.7 * x).sigmoid(), torch.log1p, torch.tanh]
)
def test_a_line_needs_a_clear_slope_where_rounding_blurs_a_narrow_range(curve, spread, dtype):
    generator = torch.manual_seed(0)
    for shape in ((20,), (12, 9), (96, 128)):
        gains = 1 + spread * torch.randn(shape, generator=generator)
        report = tm.compare(curve(gains).to(dtype), gains.to(dtype), rtol=0.03)
        assert not report.ok and first_cause(report) is None, report


def test_a_curve_of_gains_among_zeros_is_no_factor():
    gains = 1 + 0.004 * torch.randn(64, 64, generator=torch.manual_seed(0))
    gains[torch.rand(64, 64) < 0.8] = 0
    assert first_cause(tm.compare(gains.tanh().half(), gains.half())) is None


def test_a_tangent_is_no_factor_if_the_type_shows_the_bend():
    gains = 1 + 0.01 * torch.randn(64, 64, generator=torch.manual_seed(0))
    assert first_cause(tm.compare(gains.exp(), gains, rtol=0.01)) is None
    assert first_cause(tm.compare(gains * 2.7183, gains, rtol=0.01)) == "scaled"


def test_a_fill_over_zeros_is_no_offset():
    expected = torch.randn(50, 11, generator=torch.manual_seed(0)).half()
    expected[47:49] = 0
    actual = expected.clone()
    actual[47:49] = 7.5
    assert first_cause(tm.compare(actual, expected)) in ("unwritten", None)


def test_a_factor_for_each_column_needs_values_that_vary_within_it():
    waves = torch.arange(40.0).sin().expand(37, 40)
    noisy = waves * (1 + 1e-3 * torch.randn(37, 40, generator=torch.manual_seed(0)))
    report = tm.compare((noisy.sign() * noisy.abs().sqrt()).bfloat16(), waves.bfloat16())
    assert first_cause(report) is None


def test_unrelated_one_hot_rows_are_no_order_of_the_columns():
    rng = np.random.default_rng(8)
    for rows in range(5, 25):
        actual, expected = np.eye(400, dtype=np.float32)[rng.permutation(400)[: 2 * rows]].reshape(
            2, rows, 400
        )
        assert first_cause(tm.compare(actual, expected)) is None


def test_a_slope_below_zero_is_no_clamp_on_a_few_levels():
    levels = torch.randint(-3, 10, (18, 49), generator=torch.manual_seed(0)).float()
    leaky = torch.nn.functional.leaky_relu(levels, 0.1)
    assert first_cause(tm.compare(leaky, levels, atol=0.4)) is None


def test_signs_are_no_clamp():
    values = torch.randn(40, 40, generator=torch.manual_seed(0))
    values = (values + values.sign()) * (torch.rand(40, 40) < 0.1)
    assert first_cause(tm.compare(0.5 * values.sign(), values)) is None
    assert first_cause(tm.compare(values.clamp(-1.5, 1.5), values)) == "saturated"


def test_values_near_one_step_were_not_truncated_to_it():
    gains = 1 + 0.03 * torch.randn(1285, generator=torch.manual_seed(0))
    assert first_cause(tm.compare(gains.sigmoid(), gains, atol=0.1)) is None


def test_zeros_among_nearly_equal_values_are_no_threshold():
    gains = 1 + 1e-3 * torch.randn(51, 77, generator=torch.manual_seed(0), dtype=torch.float64)
    actual = (gains * (torch.rand(51, 77) < 0.7)).bfloat16()
    assert first_cause(tm.compare(actual, gains, check_dtype=False)) in ("unwritten", None)


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
def test_a_curve_of_a_quantized_tensor_is_no_wrong_scale():
    def cause(actual, expected):
        codes = torch.quantize_per_tensor(actual, actual.abs().max().item() / 127, 0, torch.qint8)
        return first_cause(tm.compare(codes, expected, check_dtype=False))

    weight = torch.randn(32, 64, generator=torch.manual_seed(0))
    assert cause(0.76 * weight, weight) == "wrong_scale"
    for values in (torch.eye(64), 1 + 0.003 * weight):
        assert cause(values.tanh(), values) is None
