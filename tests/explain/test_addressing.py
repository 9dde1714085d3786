"""Right values at wrong addresses: another key, a wrong stride, an overflow, swapped nibbles."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tensormatch as tm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def cause_of(actual, expected, **options):
    return tm.compare(actual, expected, **options).entries[0].causes[0]


def projections(layers):
    sizes = {"q": 32, "k": 16, "v": 16}
    return {f"{i}.{name}": torch.randn(n, 32) for i in range(layers) for name, n in sizes.items()}


@pytest.mark.parametrize("copy", [torch.clone, torch.Tensor.bfloat16, lambda x: x + 1e-6])
@pytest.mark.parametrize("source", ["v", "q"])
def test_the_values_of_another_key(copy, source):
    expected = projections(30)
    actual = {key: copy(expected[key.replace("k", source)]) for key in expected}
    wrong = [e for e in tm.compare(actual, expected, check_dtype=False).entries if not e.ok]
    assert len(wrong) == 30
    for entry in wrong:
        (cause,) = entry.causes
        assert (cause.kind, cause.verified) == ("misplaced", True)
        assert cause.parameters == {"key": entry.path.replace("k", source)}


def test_another_key_in_a_file(tmp_path):
    expected = {name: torch.randn(1100, 1000) for name in ("gate", "up")}
    tm.save(expected, tmp_path / "expected.safetensors")
    swapped = {"gate": expected["up"], "up": expected["gate"]}
    report = tm.compare(swapped, tm.load(tmp_path / "expected.safetensors"))
    found = {entry.path: entry.causes[0].parameters["key"] for entry in report.entries}
    assert found == {"gate": "up", "up": "gate"}


def test_constants_and_near_copies_are_not_another_keys_values():
    expected = {"bias": torch.zeros(200, 200), "gain": torch.ones(200, 200)}
    expected |= {name: torch.randn(200, 200) for name in "abcd"}
    actual = expected | {"a": torch.zeros(200, 200), "b": torch.ones(200, 200)}
    actual["c"] = expected["d"].clone()
    actual["c"][123, 45] += 1
    for entry in tm.compare(actual, expected).entries:
        assert not any(cause.kind == "misplaced" and cause.verified for cause in entry.causes)


@pytest.mark.parametrize("shape", [(24, 40), (300, 100), (3, 50, 40)])
@pytest.mark.parametrize("change", [8, 1, -4])
@pytest.mark.parametrize("written", [False, True])
def test_a_wrong_row_stride(shape, change, written):
    expected, stride = torch.randn(shape), shape[-1] + change
    rows = expected.view(-1, shape[-1])
    memory = torch.zeros(2 * rows.numel())
    if written:
        for index, row in enumerate(rows):
            memory[index * stride :][: len(row)] = row
        actual = memory[: rows.numel()]
    else:
        memory[: rows.numel()] = rows.flatten()
        actual = memory.as_strided(rows.shape, (stride, 1))
    cause = cause_of(actual.reshape(shape), expected)
    assert (cause.kind, cause.verified) == ("strided", True)
    assert cause.parameters == {"axis": len(shape) - 2, "stride": stride, "written": written}


def test_a_wrong_stride_within_each_batch_and_between_batches():
    expected = torch.randn(5, 30, 20)
    within = expected.as_strided(expected.shape, (600, 16, 1))
    between = expected.as_strided(expected.shape, (500, 20, 1))
    assert cause_of(within, expected).parameters == {"axis": 1, "stride": 16, "written": False}
    assert cause_of(between, expected).parameters == {"axis": 0, "stride": 500, "written": False}


def from_offset(expected, offset, values):
    actual = expected.clone()
    actual.view(-1)[offset:] = values
    return actual


@pytest.mark.parametrize(
    ("shape", "offset", "words"),
    [
        ((5, 300, 72), 2**16, "a 16-bit index"),
        ((700, 50), 2**15, "a signed 16-bit index"),
        ((700, 50), 2**14, "a 16-bit offset in bytes"),
        ((700, 50), 2**10, "an index of 10 bits"),
        ((600, 128), 2**16, "a 16-bit index"),
        ((70_001,), 2**16, "a 16-bit index"),
    ],
)
def test_mismatches_from_a_power_of_two_on(shape, offset, words):
    expected = torch.randn(shape)
    actual = from_offset(expected, offset, torch.randn(expected.numel() - offset))
    (entry,) = tm.compare(actual, expected).entries
    assert f"{offset:,}" in entry.where_text
    (cause,) = entry.causes
    assert (cause.kind, cause.verified) == ("index_overflow", False)
    assert words in cause.text and cause.parameters == {"offset": offset}

    (entry,) = tm.compare(from_offset(expected, offset, 0), expected).entries
    assert f"{offset:,}" in entry.where_text and "overflow" in entry.causes[0].text
    wrapped = expected.flatten()[torch.arange(expected.numel()) % offset].view(shape)
    cause = cause_of(wrapped, expected)
    assert (cause.kind, cause.verified) == ("index_overflow", True)


def test_an_overflow_of_the_rows_offsets():
    expected = torch.randn(1000, 72)
    report = tm.compare(from_offset(expected, 911 * 72, torch.nan), expected)
    assert "first row beyond offset 2^16" in report.entries[0].where_text


@pytest.mark.parametrize(
    ("shape", "offset"), [((5, 300, 72), 2**16 - 1), ((5, 300, 72), 2**16 + 40), ((40, 64), 2**10)]
)
def test_other_starts_are_no_overflow(shape, offset):
    expected = torch.randn(shape)
    assert "2^" not in str(tm.compare(from_offset(expected, offset, 0), expected))


@pytest.mark.parametrize(
    ("dtype", "order", "words"),
    [
        (np.uint8, [1, 0], "nibbles of each byte are swapped"),
        (np.int8, [1, 0], "nibbles of each byte are swapped"),
        (np.int32, [1, 0, 3, 2, 5, 4, 7, 6], "nibbles of each byte are swapped"),
        (np.uint32, [7, 6, 5, 4, 3, 2, 1, 0], "reversed"),
        (np.int32, [0, 2, 4, 6, 1, 3, 5, 7], "AWQ"),
    ],
)
def test_packed_nibbles_in_another_order(dtype, order, words):
    codes = np.random.default_rng(0).integers(0, 16, (100, 64, len(order)), np.uint8)

    def packed(codes):
        return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4).view(dtype)[..., 0]

    cause = cause_of(packed(codes[..., order]), packed(codes))
    assert cause.verified and words in cause.text
    assert cause.parameters == {"nibbles": np.argsort(order).tolist()}


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.int8, np.float16])
def test_nibbles_that_were_unpacked_in_the_other_order(dtype):
    expected = np.random.default_rng(0).integers(-8, 8, (4, 20_000)).astype(dtype)
    cause = cause_of(expected[:, np.arange(20_000) ^ 1], expected)
    assert cause.verified and "nibbles" in cause.text
