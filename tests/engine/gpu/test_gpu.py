"""What only a real GPU can show. The kernels' arithmetic is tested in `tests/engine`."""

import warnings

import numpy as np
import pytest
import torch

import tensormatch as tm
from tensormatch.engine import scan
from tensormatch.engine.cpu import host

pytestmark = pytest.mark.gpu


def faulty(shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    expected = (torch.randn(shape, generator=generator) * 20).to(dtype)
    actual = expected.clone()
    actual[-3:] = 0
    return actual, expected


def facts(report):
    (entry,) = report.to_dict()["entries"]
    causes = [cause["kind"] for cause in entry["causes"] if cause["verified"]]
    keys = "mismatched", "count", "max_abs", "max_abs_index", "worst", "where", "rel_l2"
    return causes, *(entry[key] for key in keys)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.complex64]
)
def test_report_equals_the_hosts(dtype):
    actual, expected = faulty((1500, 7, 333), dtype)
    wanted = facts(tm.compare(actual, expected))
    assert facts(tm.compare(actual.cuda(), expected.cuda())) == wanted
    assert facts(tm.compare(actual.cuda(), expected)) == wanted
    assert facts(tm.compare(actual, expected.cuda())) == wanted


@pytest.mark.parametrize("shape", [(1500, 7, 333), (3_000_017,), (9, 50_257)])
def test_a_baseline_gives_the_hosts_margin(shape):
    exact = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    exact[0] *= 1000
    for out in (exact.bfloat16(), torch.cat([exact[:-3], exact[-3:] * 1.1]).bfloat16()):
        margins = [
            tm.compare(out.to(on), exact.to(on), baseline=exact.bfloat16().to(on)).entries[0].margin
            for on in ("cpu", "cuda")
        ]
        assert margins[1].ratio == pytest.approx(margins[0].ratio, rel=1e-3)


def test_a_pass_synchronizes_once():
    values = torch.randn(1 << 22, device="cuda")
    values[5] = float("nan")
    other = values.clone()
    tm.assert_close(values, other)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            tm.assert_close(values, other)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_work_queued_on_the_current_stream_comes_first():
    actual, expected = torch.ones(1 << 20, device="cuda"), torch.ones(1 << 20, device="cuda")
    assert tm.all_close(actual, expected)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual[-1] = 2
        assert not tm.all_close(actual, expected)


def test_indices_past_2_to_the_32_in_little_memory():
    expected = torch.ones(2**32 + 77, dtype=torch.int8, device="cuda")
    actual = expected.clone()
    assert tm.all_equal(actual, expected)
    actual[-2] = 9
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert not tm.all_equal(actual, expected)
    (entry,) = tm.compare(actual, expected).entries
    assert (entry.mismatched, entry.max_abs, entry.max_abs_index) == (1, 8, (2**32 + 75,))
    assert torch.cuda.max_memory_allocated() - before < 64 << 20


def test_jax_and_cupy_arrays_stay_on_the_device(monkeypatch):
    jax, cupy = pytest.importorskip("jax"), pytest.importorskip("cupy")
    values = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    with monkeypatch.context() as patch:
        patch.setattr(host, "screen", None)
        assert tm.all_equal(jax.numpy.asarray(values), cupy.asarray(values), check_device=True)
        assert not tm.all_equal(jax.numpy.asarray(values) * 2, cupy.asarray(values))
    assert tm.all_equal(cupy.asarray(values)[::-1], values[::-1])


def test_without_triton_blocks_go_through_the_host(monkeypatch):
    actual, expected = faulty((1500, 1000), torch.bfloat16)
    monkeypatch.setattr(scan, "_device_engine", lambda: None)
    assert facts(tm.compare(actual.cuda(), expected.cuda())) == facts(tm.compare(actual, expected))


def test_lazy_views_masks_and_files(tmp_path):
    values = torch.randn(1200, 1000, dtype=torch.complex64, device="cuda")
    assert tm.all_equal(values.conj(), values.conj().resolve_conj())
    assert not tm.all_close(values.conj(), values)
    actual, expected = faulty((1500, 1000))
    rows = (torch.arange(1500) < 1497)[:, None]
    for mask in (rows, rows.cuda()):
        report = tm.compare(actual.cuda(), expected.cuda(), mask=mask)
        assert report.ok and report.entries[0].count == 1497 * 1000
    np.save(tmp_path / "expected.npy", expected.numpy())
    stored = tm.load(tmp_path / "expected.npy")
    assert facts(tm.compare(actual.cuda(), stored)) == facts(tm.compare(actual, expected))
    assert tm.compare(expected.cuda(), expected, check_device=True).entries[0].problems == [
        "device"
    ]
