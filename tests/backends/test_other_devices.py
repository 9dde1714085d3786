"""The path that MPS, XPU and NPU take, on PyTorch's `lazy` device, which needs no hardware."""

import numpy as np
import pytest
import torch
import torch._lazy.ts_backend
from engines import on_device

import tensormatch as tm
from tensormatch.backends.torch_tensors import TorchView
from tensormatch.engine.gpu import device


@pytest.fixture(scope="module", autouse=True)
def lazy_device():
    torch._lazy.ts_backend.init()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_values_come_to_the_host_in_bounded_blocks(dtype, monkeypatch):
    expected = (torch.arange(1100 * 1000) % 97 + 1).reshape(1100, 1000).to(dtype)
    actual = expected.clone()
    actual[1050:] = 0
    sizes, download = [], TorchView.download
    monkeypatch.setattr(
        TorchView, "download", lambda v, b: sizes.append(np.prod(b.shape)) or download(v, b)
    )
    tm.assert_equal(expected.to("lazy"), expected.to("lazy"))
    found, wanted = (tm.compare(side, expected) for side in (actual.to("lazy"), actual))
    assert found.to_dict() == wanted.to_dict()
    assert 0 < max(sizes) <= 1 << 18


def test_check_device_names_both_devices():
    values = torch.ones(3)
    tm.assert_equal(values.to("lazy"), values)
    with pytest.raises(tm.MismatchError, match="device lazy:0, expected cpu"):
        tm.assert_equal(values.to("lazy"), values, check_device=True)


def test_a_host_side_is_uploaded_to_triton_in_blocks(monkeypatch):
    monkeypatch.setattr(device, "_UPLOAD_FROM", 0)
    monkeypatch.setattr(device, "_STAGED", 4096)
    expected = np.arange(1, 2401, dtype=">f4").reshape(40, 60)
    actual = expected.astype("f4")
    actual[33:, 7] = 0
    mask = np.arange(40)[:, None] != 35
    found, wanted = (tm.compare(a, expected, mask=mask) for a in (on_device(actual), actual))
    assert found.to_dict() == wanted.to_dict()
