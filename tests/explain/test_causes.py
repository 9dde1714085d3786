"""What each cause says, and that its parameters and its fix are right."""

import numpy as np
import pytest
import torch
from formats.writers import write_gguf

import tensormatch as tm

NAMES = "head seq dim"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture
def expected():
    return torch.randn(8, 200, 64, generator=torch.Generator().manual_seed(0)).bfloat16()


def verified(actual, expected, kind, **options):
    (entry,) = tm.compare(actual, expected, **options).entries
    assert entry.explained
    assert (entry.causes[0].kind, entry.causes[0].verified) == (kind, True), entry.causes
    return entry.causes[0]


def hint(actual, expected, kind, **options):
    (entry,) = tm.compare(actual, expected, **options).entries
    assert not any(cause.verified for cause in entry.causes)
    return next(cause for cause in entry.causes if cause.kind == kind)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("transposed", lambda x: x.transpose(0, 1)),
        ("transposed", lambda x: x.permute(2, 0, 1)),
        ("transposed", lambda x: x.permute(1, 2, 0).reshape(x.shape)),
        ("transposed", lambda x: x.reshape(8, 64, 200).transpose(1, 2)),
        ("transposed", lambda x: x.reshape(8, 200, 2, 32).transpose(1, 2).reshape(x.shape)),
        ("transposed", lambda x: x.reshape(8, 2, 200, 32).transpose(1, 2).reshape(x.shape)),
        ("scaled", lambda x: -x),
        ("scaled", lambda x: x * 0.3),
        ("offset", lambda x: x.float() - 0.25),
        ("scaled", lambda x: x.float() * 2 + 1),
        ("shifted", lambda x: x.roll(-3, 1)),
        ("shifted", lambda x: x.roll(77, 1)),
        ("shifted", lambda x: x.roll(1)),
        ("reversed", lambda x: x.flip(1, 2)),
        ("reordered", lambda x: x.roll(32, 2)),
    ],
)
def test_the_fix_undoes_the_fault(expected, kind, fault):
    actual = fault(expected)
    fix = verified(actual, expected, kind, check_dtype=False).fix
    fixed = eval(fix, {"actual": actual, "roll": torch.roll, "flip": torch.flip})
    torch.testing.assert_close(fixed.bfloat16(), expected)


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (-1, "the sign is flipped"),
        (4, "power of two"),
        (1 / 8, "1/sqrt(64), the size of dim"),
        (128**-0.5, "1/sqrt(128)"),
        (1 / 200, "1/200, the size of seq"),
        (1.03, "1.03 x expected"),
    ],
)
def test_factors_are_named(expected, factor, words):
    cause = verified(expected * factor, expected, "scaled", names=NAMES)
    assert words in cause.text
    assert cause.parameters["factor"] == pytest.approx(factor, rel=1e-6)
    assert cause.error_left < 0.004


def test_a_number_for_each_index(expected):
    expected, bias = expected.float(), torch.linspace(1, 2, 64)
    cause = verified(expected + bias, expected, "offset", names=NAMES)
    assert "each dim has its own offset" in cause.text
    assert cause.parameters["offsets"] == pytest.approx(bias.tolist(), abs=1e-5)
    actual = expected.clone()
    actual[3] *= 0.5
    assert "in head 3, actual is 0.5 x" in verified(actual, expected, "scaled", names=NAMES).text


def test_factors_of_any_size_and_sign_and_one_of_zero():
    """A norm that multiplies by 1 + w, as Gemma's does, in place of w."""
    normalized, gain = torch.randn(37, 200), torch.randn(200)
    gain[7] = -1
    cause = verified((normalized * (1 + gain)).bfloat16(), (normalized * gain).bfloat16(), "scaled")
    assert cause.parameters["axis"] == 1 and cause.parameters["factors"][7] == 0


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("transposed", np.transpose), ("scaled", lambda x: x * 1.1), ("offset", lambda x: x + 1)],
)
@pytest.mark.parametrize("shape", [(48, 48), (48, 300)])
def test_a_fault_and_then_a_cast_where_only_casts_are_allowed(kind, fault, shape):
    weight = np.random.default_rng(0).standard_normal(shape, np.float32) / 50
    verified(fault(weight).astype(np.float16), weight, kind, close=False, check_dtype=False)


def test_a_factor_for_each_of_very_many_rows():
    expected = torch.randn(70_000, 8)
    assert (
        verified(expected * (1 + torch.rand(70_000, 1)), expected, "scaled").parameters["axis"] == 0
    )


def test_orders_of_slices(expected):
    rope = torch.cat([expected[..., ::2], expected[..., 1::2]], -1)
    assert "actual is half-split" in verified(rope, expected, "reordered").text
    assert "actual is interleaved" in verified(expected, rope, "reordered").text
    swapped = expected[[0, 1, 5, 3, 4, 2, 6, 7]]
    assert "head 2 and 5 are swapped" in verified(swapped, expected, "reordered", names=NAMES).text
    flat = verified(swapped.reshape(-1, 64), expected.reshape(-1, 64), "reordered")
    assert "rows 400:600 and 1000:1200 are swapped" in flat.text
    actual = expected[:, torch.randperm(200)]
    order = verified(actual, expected, "reordered").parameters["order"]
    assert torch.equal(actual[:, order], expected)


def test_repeated_heads_in_another_order(expected):
    heads = expected[:2]
    verified(heads.repeat(4, 1, 1), heads.repeat_interleave(4, 0), "reordered")


def test_a_fault_of_one_tile(expected):
    tile = 2, slice(64, 96), slice(32, 64)
    for kind, wrong in (("scaled", expected[tile] * 2), ("transposed", expected[tile].T)):
        actual = expected.clone()
        actual[tile] = wrong
        cause = verified(actual, expected, kind)
        assert cause.parameters["origin"] == (2, 64, 32)
        assert cause.fix is None


def test_bytes_read_wrongly(expected):
    for actual in (expected.view(torch.float16), expected.view(torch.int16).float()):
        assert verified(actual, expected, "reinterpreted").parameters["stored"] == "bfloat16"
    wide = expected.float() / 3
    assert verified(wide.view(torch.float16), wide, "reinterpreted").fix == "actual.view(float32)"
    assert verified(wide.numpy().byteswap(), wide, "reinterpreted").parameters["byteswap"]
    signed = np.arange(-100, 100, dtype=np.int8)
    assert "read as uint8" in verified(signed.view(np.uint8), signed, "reinterpreted").text


def test_narrower_types():
    exact = torch.randn(100, 100)
    assert verified(exact.bfloat16().float(), exact, "rounded").parameters["to"] == "bfloat16"
    assert verified(exact, exact.half().float(), "rounded").parameters["side"] == "expected"
    large = exact * 1e-6
    tf32 = (large.view(torch.int32) >> 13 << 13).view(torch.float32)
    assert "truncated to tf32" in verified(tf32, large, "rounded", rtol=1e-6).text
    chopped = (exact.view(torch.int32) >> 16).short().view(torch.bfloat16)
    assert verified(chopped, exact.bfloat16(), "rounded", rtol=0).parameters["truncated"]
    assert "3 decimal places" in verified(exact.round(decimals=3), exact, "rounded").text
    product = exact.half().float() @ exact.half().float()
    assert "tf32" in hint(product, exact @ exact, "rounded").text


def test_clamps_and_overflows():
    exact = torch.randn(300, 300, generator=torch.Generator().manual_seed(1))
    assert verified(exact.relu(), exact, "saturated").parameters == {"min": 0, "max": None}
    assert verified(exact.clamp(-4, 4), exact, "saturated").parameters == {"min": -4, "max": 4}
    large = exact * 3e4
    for actual in (large.half(), large.half().float(), large.clamp(-65504, 65504)):
        assert "limit of float16" in verified(actual, large, "saturated", check_dtype=False).text


def test_unwritten_values(expected):
    actual = expected.clone()
    actual[:, 192:] = 0
    assert "last partial tile" in verified(actual, expected, "unwritten").text
    actual[2, :32, :32] = 0
    assert "zero at every mismatch" in verified(actual, expected, "unwritten").text
    actual = expected.clone()
    actual[2, 32:64, 16:32] = torch.nan
    assert "all NaN there: a block of 32 x 16" in verified(actual, expected, "unwritten").text


@pytest.mark.parametrize("layout", ["FRACTAL_NZ", "NC1HWC0", "FRACTAL_Z", "nChw8c"])
@pytest.mark.parametrize("shape", [(16, 32, 32, 48), (3, 21, 18, 20)])
def test_layouts(layout, shape):
    plain = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    stored = tm.Tensor(plain).to_layout(layout).storage
    for dump in (
        stored,
        stored.ravel(),
        *([stored.reshape(shape)] if stored.size == plain.size else []),
    ):
        cause = verified(dump, plain, "layout")
        assert f"these values are in {layout}" in cause.text
        tm.assert_equal(eval(cause.fix, {"actual": dump, "Tensor": tm.Tensor}), plain)
        assert verified(plain, dump, "layout").parameters == {"layout": layout, "side": "expected"}


def test_a_stated_layout_that_is_wrong():
    plain = torch.randn(2, 32, 4, 4).half()
    stored = tm.Tensor(plain).to_layout("nChw8c").storage.ravel()
    actual = tm.Tensor.from_storage(stored, shape=plain.shape, layout="NC1HWC0")
    assert "in nChw8c, not NC1HWC0" in verified(actual, plain, "layout").text


def test_channels_last_is_both_a_transpose_and_a_layout():
    plain = torch.randn(2, 5, 6, 7)
    (entry,) = tm.compare(plain.permute(0, 2, 3, 1).reshape(plain.shape), plain).entries
    assert [(c.kind, c.verified) for c in entry.causes] == [("transposed", True), ("layout", True)]
    assert "NHWC" in entry.causes[1].text


def test_what_only_helps_is_a_hint(expected):
    expected = expected.float()
    assert (
        "still miss" in hint(2 * expected + 0.01 * torch.randn(8, 200, 64), expected, "scaled").text
    )
    padded = torch.cat([torch.zeros(8, 1, 64), expected[:, :-1]], 1)
    assert "did not wrap around" in hint(padded, expected, "shifted").text
    assert "repeats the first" in hint(expected[:1].expand(8, -1, -1), expected, "reordered").text
    assert "by chance" in hint([2, 4, 6], [1, 2, 3], "scaled").text


def test_nothing_fits(expected):
    assert "no known cause fits" in str(tm.compare(torch.randn_like(expected), expected))


def test_other_shapes_with_the_same_values_get_a_note(expected):
    assert "flatten=True" in str(tm.compare(expected.reshape(-1, 64), expected))
    assert "[:8, :150, :64]" in str(tm.compare(expected[:, :150], expected))


def test_masked_values_do_not_count(expected):
    keep = (torch.arange(200) < 150)[:, None]
    for kind, wrong in (
        ("offset", expected + 1),
        ("reordered", expected[[2, 0, 3, 1, 4, 5, 6, 7]]),
    ):
        verified(wrong.where(keep, 99), expected, kind, mask=keep)


@pytest.mark.parametrize("options", [{"max_rel_l2": 0.005}, {"max_ulp": 1}, {"baseline": True}])
def test_causes_hold_under_other_criteria(options):
    exact = torch.randn(200, 200)
    options = {"baseline": exact.bfloat16()} if "baseline" in options else options
    verified((exact * 1.03).bfloat16(), exact, "scaled", check_dtype=False, **options)


def test_hundreds_of_failures_share_the_causes_of_the_worst():
    expected = {f"layer.{i}.weight": torch.randn(16, 16) for i in range(200)}
    actual = {path: weight.T for path, weight in expected.items()}
    actual["layer.7.weight"] = expected["layer.7.weight"] * 1.001
    report = tm.compare(actual, expected)
    *alike, last = report.entries
    assert {(e.causes[0].kind, e.causes[0].verified) for e in alike} == {("transposed", True)}
    assert last.where_text and not last.causes and not last.explained
    assert "layer.*.weight (199)" in str(report)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_lazy_files(tmp_path, suffix):
    expected = np.random.default_rng(0).standard_normal((1500, 1500)).round(1).astype(np.float32)
    path = tmp_path / f"actual.{suffix}"
    for kind, actual in (("scaled", expected * 2), ("transposed", expected.T.copy())):
        if suffix == "npz":
            np.savez_compressed(path, w=actual)
        else:
            tm.save({"w": actual}, path)
        verified(tm.load(path), {"w": expected}, kind)


def test_quantized_weights_take_their_steps_along(tmp_path):
    rng = np.random.default_rng(0)
    weight = (rng.standard_normal((256, 256)) * rng.uniform(0.1, 3, (256, 1))).astype(np.float32)
    write_gguf(tmp_path / "model.gguf", {"w": weight}, "llama", "Q8_0")
    quantized = tm.load(tmp_path / "model.gguf")
    for kind, other in (
        ("reordered", weight.reshape(4, 2, 32, 256).swapaxes(1, 2).reshape(256, 256)),
        ("transposed", weight.T),
        ("reversed", weight[::-1]),
        ("shifted", np.roll(weight, 1, 0)),
        ("scaled", weight * 4),
    ):
        verified(quantized, {"w": other}, kind, check_dtype=False)
        verified({"w": other}, quantized, kind, check_dtype=False)


def test_an_unwritten_tile_among_small_misses_is_a_hint(expected):
    actual = expected + 0.02 * torch.randn_like(expected)
    actual[:, 192:] = 0
    assert "last partial tile" in hint(actual, expected, "unwritten", names=NAMES).text


def test_an_arange_in_another_order_is_no_offset():
    expected = torch.arange(6000.0).reshape(60, 100)
    verified(expected[torch.randperm(60)], expected, "reordered")
    exact = torch.arange(2.0**19, dtype=torch.float64).reshape(-1, 8)
    exact *= 1 + 1e-7 * torch.randn_like(exact)
    verified(exact[:, [0, 2, 4, 6, 1, 3, 5, 7]].float(), exact, "reordered", check_dtype=False)


@pytest.mark.parametrize("words", [(torch.float32, torch.int32), (torch.float16, torch.int16)])
def test_floats_read_as_integers_against_a_wider_reference(words):
    exact = torch.randn(100, 100, dtype=torch.float64)
    actual = exact.to(words[0]).view(words[1]).float()
    cause = verified(actual, exact, "reinterpreted", check_dtype=False)
    assert f"torch.{cause.parameters['read_as']}" == str(words[1])


def test_zeros_among_fractions_are_not_whole_numbers():
    expected = torch.rand(641) * 0.99
    verified(expected * (torch.arange(641) % 2), expected, "unwritten")


def test_a_filled_triangle_suggests_a_mask():
    scores = torch.randn(4, 64, 64)
    masked = scores.masked_fill(torch.ones(64, 64).triu(1).bool(), -torch.inf)
    assert "causal mask" in verified(masked, scores, "unwritten").text


def test_an_offset_that_swamps_the_values_is_a_hint(expected):
    assert "too little" in hint(expected + 1500, expected, "offset").text
