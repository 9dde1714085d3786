"""`assert_same_memory`, over real conversions between frameworks."""

import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import tensormatch as tm


def differing(actual, expected):
    with pytest.raises(tm.MismatchError) as caught:
        tm.assert_same_memory(actual, expected)
    (entry,) = caught.value.report.to_dict()["entries"]
    return set(entry["problems"])


def test_conversions_without_a_copy():
    x = np.arange(24, dtype="f4").reshape(2, 1, 3, 4)
    tm.assert_same_memory(torch.from_numpy(x), x)
    tm.assert_same_memory(torch.from_dlpack(x.T), x.T)
    tm.assert_same_memory(tm.Tensor(x, "N C H W"), memoryview(x))
    tm.assert_same_memory(torch.nn.Parameter(torch.from_numpy(x)), x[:, 0][:, None])
    tm.assert_same_memory(torch.zeros(0, 3), np.zeros((0, 3), "f4"))
    half = x.astype(ml_dtypes.bfloat16)
    tm.assert_same_memory(torch.from_numpy(half.view("i2")).view(torch.bfloat16), half)
    held = jnp.asarray(x, device=jax.devices("cpu")[0])
    tm.assert_same_memory(np.asarray(held), held)
    tm.assert_same_memory(torch.from_dlpack(held), held)


def test_each_field_is_named():
    x = np.zeros((4, 4), "f4")
    assert differing(torch.tensor(x), x) == {"address"}
    assert differing(x.T, x) == {"stride"}
    assert differing(x.view("i4"), x) == {"dtype"}
    assert differing(x[:2], x) == {"shape", "nbytes"}
    assert differing(x[1:], x[:3]) == {"address"}
    assert differing(tm.Tensor(x, "M K"), tm.Tensor(x, "K M")) == {"names"}


def test_the_message_gives_both_values():
    x = np.zeros((2, 3), "f4")
    copy = np.asfortranarray(x, "f8")
    with pytest.raises(tm.MismatchError) as caught:
        tm.assert_same_memory(copy, x, msg="export")
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        "export",
        "not the same memory",
        "  dtype float64, expected float32",
        "  strides (1, 2), expected (3, 1)",
        f"  address {copy.ctypes.data:#x}, expected {x.ctypes.data:#x}",
        "  nbytes 48, expected 24",
    ]
    assert "address" in str(caught.value.report)


def test_the_same_bytes_read_differently():
    x, z = np.ones(3, "f4"), torch.ones(3, dtype=torch.complex64)
    assert differing(x.view(x.dtype.newbyteorder()), x) == {"dtype"}
    assert differing(z.conj(), z) == {"dtype"}
    assert differing(z.conj().imag, z.imag) == {"dtype"}
    field = np.zeros(4, [("value", "f4"), ("flag", "u1")])
    assert differing(field["value"], field.view("u1")[:16].view("f4")) == {"stride"}


def test_blocked_tensors():
    raw = np.zeros(2 * 16 * 3 * 3, "f4")

    def stored(raw, layout):
        return tm.Tensor.from_storage(raw, shape=(1, 32, 3, 3), layout=layout)

    tm.assert_same_memory(stored(torch.from_numpy(raw), "NCHW16c"), stored(raw, "NC1HWC0"))
    tm.assert_same_memory(stored(raw, "NHWC"), raw.reshape(1, 3, 3, 32).transpose(0, 3, 1, 2))
    assert differing(stored(raw.copy(), "NC1HWC0"), stored(raw, "NC1HWC0")) == {"address"}
    assert differing(stored(raw, "nChw8c"), stored(raw, "NC1HWC0")) == {"layout"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_placement():
    pinned = torch.ones(4).pin_memory()
    on_device = pinned.cuda()
    tm.assert_same_memory(pinned.numpy(), pinned)
    tm.assert_same_memory(torch.from_dlpack(on_device), on_device)
    assert differing(on_device, pinned) == {"device", "address"}


@pytest.mark.parametrize(
    "value", [[1.0, 2.0], 3, torch.eye(2).to_sparse(), torch.empty(2, device="meta")]
)
def test_what_has_no_address_cannot_be_compared(value):
    with pytest.raises(tm.Error):
        tm.assert_same_memory(value, value)
