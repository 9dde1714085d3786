"""A wrong scale, which moves most values by less than a quantization step."""

import gguf
import numpy as np
import pytest
from formats.writers import normal, not_matching, write_gguf

import tensormatch as tm

WEIGHTED = {"quantize.imatrix.file": "imatrix.dat"}


@pytest.mark.parametrize("factor", [0.9, 0.95, 1.05, 1.1])
@pytest.mark.parametrize("kind", ["Q5_0", "Q5_1", "Q4_0", "Q4_1"])
def test_it_differs_under_an_importance_matrix(kind, factor):
    values = normal(64, 256)
    write_gguf("a.gguf", {"right": values, "wrong": values * factor}, kind=kind, fields=WEIGHTED)
    original = {"right": values, "wrong": values}
    for sides in ((tm.load("a.gguf"), original), (original, tm.load("a.gguf"))):
        report = tm.compare(*sides, check_dtype=False)
        assert [entry.path for entry in report.entries if not entry.ok] == ["wrong"]
        assert "wrong scale: actual is about" in str(report)
        assert not tm.all_close(*sides, check_dtype=False)
        assert report.entries[0].passes_with is None


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_ternary_weights_leave_no_room_for_it(kind):
    values = np.sign(normal(16, 256).round())
    write_gguf("a.gguf", {"right": values, "wrong": values * 1.05}, kind=kind)
    assert not_matching("a.gguf", {"right": values, "wrong": values}, check_dtype=False) == {
        "wrong"
    }


@pytest.mark.parametrize("fields", [{}, WEIGHTED])
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "MXFP4"])
def test_few_values_or_heavy_tails_are_no_wrong_scale(kind, fields):
    rng = np.random.default_rng(0)
    tensors = {f"few{n}": rng.normal(size=(1, 32)) for n in range(100)}
    tensors |= {f"tails{n}": rng.standard_t(1.5, (4, 64)) for n in range(50)}
    tensors["constant"] = np.full((64, 256), 0.37)
    if not fields:  # With an importance matrix, a search finds the scale that does not clip.
        tensors["ternary"] = rng.integers(-1, 2, (64, 256))
    tensors = {name: values.astype("f4") for name, values in tensors.items()}
    write_gguf("a.gguf", tensors, kind=kind, fields=fields)
    assert not not_matching("a.gguf", tensors, check_dtype=False)


def test_a_search_for_the_scale_shrinks_the_values():
    """As the K and IQ quantizers do, whose error is uncorrelated with their result."""
    values = normal(64, 256)
    signs = np.sign(values) * (abs(values) > 0.6)
    fitted = (signs * (signs * values).sum() / (signs * signs).sum()).astype("f4")
    packed = gguf.quantize(fitted, gguf.GGMLQuantizationType.Q4_1)
    write_gguf("a.gguf", {"w": packed}, kind="Q4_1", fields=WEIGHTED)
    loose = tm.load("a.gguf").views()["w"]
    bounds = loose.quantization
    loose.quantization = bounds._replace(
        max_error=bounds.max_error.replace(bound=50), max_rel_l2=0.99
    )
    assert (fitted * values).sum() < 0.85 * (values * values).sum()
    assert tm.all_close(loose, values, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "part", "factor", "words"),
    [
        ("Q4_1", np.s_[600, 64:96], 1.5, "1 block: at [600, 64:96], actual is about 1."),
        ("Q4_0", np.s_[0, :32], 2, "1 block: at [0, 0:32], actual is about"),
        ("Q5_1", np.s_[3:6], 1.1, "3 rows: at [3, 0:1024], actual is about 1."),
        ("Q4_0", np.s_[639], 0.8, "1 row: at [639, 0:1024], actual is about 0."),
    ],
)
def test_it_differs_in_a_single_block_or_row(kind, part, factor, words):
    values = normal(640, 1024)
    values[7], values[8], values[9], values[10, 5] = 0, 1e-7 * values[8], 0.37, 300
    wrong = values.copy()
    wrong[part] *= factor
    write_gguf("a.gguf", {"right": values, "wrong": wrong}, kind=kind, fields=WEIGHTED)
    original = {"right": values, "wrong": values}
    report = tm.compare(tm.load("a.gguf"), original, check_dtype=False)
    assert [entry.path for entry in report.entries if not entry.ok] == ["wrong"]
    assert f"wrong scale in {words}" in str(report)
    assert not tm.all_close(original, tm.load("a.gguf"), check_dtype=False)
    mask = np.ones(values.shape, bool)
    mask[part] = False
    assert tm.all_close(tm.load("a.gguf"), original, check_dtype=False, mask=mask)


@pytest.mark.parametrize(("too_large", "ok"), [(2, True), (4, False)])
def test_mxfp4_that_is_rounded_correctly_to_an_oversized_scale(too_large, ok):
    values = normal(512, 32)
    values[:, 0] = too_large * abs(values[:, 1:]).max(axis=1)
    packed = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4)
    values[:, 0], packed[:, 1] = 0, packed[:, 1] & 0xF0  # That value has only set the scale.
    write_gguf("a.gguf", {"w": packed}, kind="MXFP4")
    assert tm.all_close(tm.load("a.gguf"), {"w": values}, check_dtype=False) is ok
