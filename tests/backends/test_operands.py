"""Every kind of array gives the values that its own framework would."""

import array
import collections
import itertools

import dask.array
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
import xarray

import tensormatch as tm
from tensormatch.core.dtypes import DTYPES, byte_table

VALUES = np.array([[1, 0, -2.5], [0, 4, 0]], np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class OnlyDLPack:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


class OwnType:
    def __init__(self, values):
        self.values = values

    def __tensormatch_view__(self):
        return self.values


def unaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


def t(values):
    return torch.tensor(values)


FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda v: v[::-1, ::-1].copy()[::-1, ::-1],
    "stepped": lambda v: v.repeat(2, 1)[:, ::2],
    "big-endian": lambda v: v.astype(">f4"),
    "unaligned": unaligned,
    "masked": np.ma.array,
    "objects": lambda v: v.astype(object),
    "list": np.ndarray.tolist,
    "memoryview": memoryview,
    "dlpack": OnlyDLPack,
    "own type": OwnType,
    "torch": t,
    "parameter": lambda v: torch.nn.Parameter(t(v)),
    "with a graph": lambda v: t(v).requires_grad_() * 1,
    "lazily negated": lambda v: t(-1j * v).conj().imag,
    "coo": lambda v: t(v).to_sparse(),
    "csr": lambda v: t(v).to_sparse_csr(),
    "hybrid": lambda v: t(v).to_sparse(1),
    "scipy": scipy.sparse.csc_array,
    "mkldnn": lambda v: t(v).to_mkldnn(),
    "jax": jnp.asarray,
    "xarray": xarray.DataArray,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_against_every_other(form):
    wrong = VALUES.copy()
    wrong[1, 2] = 3
    for other in FORMS.values():
        tm.assert_equal(FORMS[form](VALUES), other(VALUES))
        (entry,) = tm.compare(FORMS[form](wrong), other(VALUES)).entries
        assert (entry.count, entry.mismatched, entry.max_abs_index) == (6, 1, (1, 2))


@pytest.mark.parametrize("name", [n for n, d in DTYPES.items() if not d.native and d.bits <= 8])
def test_small_types_decode_as_ml_dtypes_does(name):
    if not hasattr(ml_dtypes, name):
        pytest.skip("PyTorch alone has this type")
    count = 2 ** DTYPES[name].bits
    reference = np.arange(count, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
    np.testing.assert_array_equal(byte_table(DTYPES[name])[:count], reference)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "uint16", "bool"])
def test_one_type_across_frameworks(name):
    values = abs(VALUES)
    sides = t(values).to(getattr(torch, name)), jnp.asarray(values, name)
    for actual, expected in itertools.permutations([*sides, np.asarray(sides[1])], 2):
        tm.assert_equal(actual, expected, bitwise=True)


def test_types_that_numpy_lacks():
    packed = torch.tensor([0x21, 0xF8], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tm.assert_equal(packed, np.array([0.5, 1, -0.0, -6], ml_dtypes.float4_e2m1fn), bitwise=True)
    tm.assert_equal(t([1 + 2j]).chalf(), [1 + 2j])
    tm.assert_equal(jnp.array([-8, 7], jnp.int4), [-8, 7])
    tm.assert_equal(OnlyDLPack(t(VALUES).bfloat16()), t(VALUES).bfloat16())
    tm.assert_equal(array.array("h", [1, -2]), np.array([1, -2], np.int16))
    tm.assert_not_equal(jax.random.key(0), jax.random.key(1))


def test_random_keys_of_different_generators_differ():
    key, other = (jax.random.key(0, impl=name) for name in ("rbg", "unsafe_rbg"))
    assert tm.compare(jax.random.key_data(key) + 0, jax.random.key_data(other)).ok
    assert "generator" in str(report := tm.compare(key, other)) and not report.ok


def test_a_lazy_conjugate_differs_from_its_own_storage():
    values = t([1 + 3j])
    assert tm.compare(values.conj(), values).entries[0].max_abs == 6


def test_masked_arrays_agree_in_their_masks_and_ignore_what_is_under_them():
    one = np.ma.array([1.0, 50.0], mask=[0, 1])
    tm.assert_equal(one, np.ma.array([1.0, -7.0], mask=[0, 1]))
    assert "masks differ" in str(tm.compare(one, one.data))
    assert not tm.all_close(one.data, one)
    with pytest.raises(tm.Error, match="every value is masked"):
        tm.compare(one[1:], one[1:])


def test_sparse_tensors_are_never_densified():
    shape = (10**8, 10**8)
    actual = torch.sparse_coo_tensor([[5, 5, 9**8], [6, 6, 7]], [1.0, 2.0, 4.0], shape)
    tm.assert_equal(actual, torch.sparse_coo_tensor([[9**8, 5], [7, 6]], [4.0, 3.0], shape))
    (entry,) = tm.compare(actual, torch.sparse_coo_tensor([[5], [6]], [3.0], shape)).entries
    assert (entry.count, entry.mismatched, entry.max_abs_index) == (10**16, 1, (9**8, 7))
    assert not actual.is_coalesced()


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_compare_by_component(layout):
    values = torch.arange(4.0)
    nested = torch.nested.nested_tensor([values[:1], values[1:]], layout=layout)
    tm.assert_equal(nested, [values[:1], values[1:]])
    tm.assert_not_equal(nested, torch.nested.nested_tensor(list(values.split(2)), layout=layout))


def test_structured_arrays_compare_by_field():
    expected = np.array([(1, 2.0), (3, 4.0)], [("id", "i1"), ("x", "f8")])
    actual = expected.copy()
    actual["x"][1] = 5
    assert [e.path for e in tm.compare(actual, expected).entries if not e.ok] == ["x"]


def test_quantized_tensors_are_judged_in_steps():
    weights = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    scales = weights.abs().amax(1) / 127
    quantized = torch.quantize_per_channel(weights, scales, torch.zeros(8).long(), 0, torch.qint8)
    tm.assert_equal(quantized, quantized.dequantize(), check_dtype=False)
    tm.assert_close(quantized, weights, check_dtype=False)
    assert tm.compare(quantized, weights).entries[0].problems == ["dtype"]
    weights[3, 3] += 1.1 * scales[3]
    assert tm.compare(quantized, weights, check_dtype=False).entries[0].mismatched == 1
    nibbles = torch.quantize_per_tensor(weights[:3, :3], 0.5, 8, torch.quint4x2)
    tm.assert_equal(nibbles, nibbles.dequantize(), check_dtype=False)


def test_arrays_without_values_never_pass():
    meta = torch.empty(2, device="meta")
    deleted = jnp.ones(2)
    deleted.delete()
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    for empty in (meta, deleted, fake, torch.nn.UninitializedParameter()):
        with pytest.raises(tm.Error):
            tm.all_close(empty, empty)
    with pytest.raises(tm.Error, match="traced"):
        jax.jit(lambda x: tm.all_close(x, x))(jnp.ones(2))
    with pytest.raises(tm.Error, match="vmap"):
        torch.vmap(lambda x: tm.all_close(x, x))(torch.ones(2, 2))
    tm.assert_equal({"a": 1, "b": meta}, {"a": 1, "b": meta}, exclude="b")


def test_inputs_are_left_as_they_were():
    actual, expected = torch.ones(4, requires_grad=True), torch.zeros(4)
    tm.compare(actual, expected)
    assert actual.requires_grad and actual._version == 0 and actual.tolist() == [1] * 4
    assert expected.resize_(1000).numel() == 1000


def test_labels_must_agree():
    values = xarray.DataArray([1.0, 2.0], {"x": [10, 20]})
    assert tm.compare(values.assign_coords(x=[20, 10]), values).entries[0].problems == ["names"]
    assert not tm.all_equal(values.assign_coords(x=[20, 10]), values)
    frame = pandas.DataFrame({"a": [1.0], "b": [2.0]})
    tm.assert_equal(frame, frame.to_numpy())
    tm.assert_not_equal(frame.rename(columns={"a": "b", "b": "a"}), frame)
    with pytest.raises(tm.Error, match="one NumPy dtype"):
        tm.compare(frame.assign(a=2**60), frame.assign(a=2**60 + 1))


def test_the_names_of_labels_must_agree():
    counts = pandas.DataFrame([[1, 2], [3, 4]]).rename_axis(index="true", columns="guess")
    swapped = counts.rename_axis(index="guess", columns="true")
    assert tm.compare(swapped, counts).entries[0].problems == ["names"]
    assert not tm.all_equal(swapped.stack(), counts.stack())
    tm.assert_equal(counts.stack(), counts.stack().copy())
    tm.assert_equal(counts.rename_axis(index=None).copy(), counts)
    tm.assert_equal(xarray.DataArray(counts.copy()), counts)


def test_chunked_arrays_are_read_in_blocks(monkeypatch):
    lazy, sizes = dask.array.ones((1200, 1000), chunks=200), []
    compute = dask.array.Array.compute
    monkeypatch.setattr(dask.array.Array, "compute", lambda a: sizes.append(a.size) or compute(a))
    tm.assert_equal(lazy, np.ones((1200, 1000)))
    assert max(sizes) <= 1 << 18


@pytest.mark.parametrize("numbers", [range(3), collections.deque([0, 1, 2]), torch.Size([0, 1, 2])])
def test_any_sequence_of_numbers_is_a_tensor(numbers):
    tm.assert_equal(numbers, np.arange(3))


def test_a_weak_check_of_sparse_tensors_stays_sparse():
    matrix = scipy.sparse.coo_array(([1.0], ([5], [6])), shape=(10**7, 10**7))
    with pytest.warns(tm.WeakCheckWarning):
        tm.assert_close(matrix, matrix, atol=2)


def test_unreadable_arrays_are_errors_wherever_they_stand():
    for empty in (jax.ShapeDtypeStruct((2,), "float32"), torch.empty(2, device="meta")):
        with pytest.raises(tm.Error, match=r"^b: "):
            tm.all_close({"a": 1, "b": empty}, {"a": 2, "b": empty})


def test_labels_count_between_xarray_and_pandas():
    array = xarray.DataArray([1.0, 2.0], coords={"t": [10, 20]})
    assert tm.all_close(array, array.to_series()) and tm.all_close(array, pandas.Series([1.0, 2.0]))
    turned = array.assign_coords(t=[20, 10]).to_series()
    assert not tm.all_close(array, turned) and not tm.all_close(turned, array)


def test_a_mask_in_another_order_is_refused():
    actual, expected = pandas.Series([1.0, 9.0]), pandas.Series([1.0, 2.0])
    assert tm.all_close(actual, expected, mask=expected < 2)
    with pytest.raises(tm.Error, match="the mask has other labels for the index"):
        tm.all_close(actual, expected, mask=(expected == 2)[::-1])
