import argparse
import os
import pickle
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from formats.writers import check_view, normal, not_matching, refused

import tensormatch as tm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(params=["zip", "legacy", "protocol 5"])
def saved(request):
    def save(value):
        options = {"pickle_protocol": 5} if request.param == "protocol 5" else {}
        torch.save(
            value, "a.bin", _use_new_zipfile_serialization=request.param != "legacy", **options
        )
        return tm.load("a.bin")

    return save


def write_pickle(content):
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", content)
    return "a.pt"


def test_strides_shared_storage_and_types(saved):
    base = torch.from_numpy(normal(6, 8))
    tensors = {
        "base": torch.nn.Parameter(base),
        "transposed": base.T,
        "window": base[1:5:2, 3:],
        "expanded": base[0].expand(3, 8),
        "scalar": base[2, 2],
        "empty": base[:0],
        "conj": torch.complex(base, base).conj(),
        "neg": torch.complex(base, base).conj().imag,
        "fp4": torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    for name in ("bfloat16", "float16", "float8_e4m3fn", "uint16", "int64", "bool", "complex32"):
        tensors[name] = base.abs().to(getattr(torch, name))[1:].T
    tensors["neg"] = tensors["neg"].clone()._neg_view()
    loaded = saved(tensors)
    assert list(loaded) == list(tensors) and not loaded.skipped
    tm.assert_equal(loaded, tensors, bitwise=True)
    for key in ("transposed", "window", "expanded"):
        check_view(loaded.views()[key], tensors[key].numpy())


def test_a_training_checkpoint(saved):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    state |= {"best": np.float64(0.5), "history": np.asfortranarray(normal(2, 3))}
    loaded = saved(state | {"args": argparse.Namespace(lr=1), "name": "run"})
    assert loaded.item("step") == 7 and "optimizer.state.0.exp_avg" in loaded
    assert loaded.skipped["args"] == "argparse.Namespace" and loaded.skipped["name"] == "str"
    assert not_matching(loaded, state | {"step": 8}) == {"step", "args.lr"}
    assert not not_matching(loaded, state | {"args": argparse.Namespace(lr=1)})


def test_tensors_inside_other_objects_are_compared(saved):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False), torch.nn.BatchNorm1d(2))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    holder = argparse.Namespace(w=torch.ones(2), note="x")
    holder.me = holder
    loaded = saved({"model": model, "holder": holder})
    tm.assert_equal(loaded, {"model": model.state_dict(), "holder.w": holder.w})
    assert loaded.skipped["holder"] == "argparse.Namespace"
    assert loaded.skipped["model.cache"] == "tensor in an attribute"


def test_tensors_in_attributes_are_set_aside(saved):
    model, tagged, ordered = torch.nn.LSTM(2, 2), torch.ones(2), OrderedDict(step=1)
    model.scale = torch.full((1,), 1.0)
    model.weight_hh_l0.scale = torch.full((1,), 2.0)
    tagged.scale, ordered.scale = torch.full((1,), 3.0), torch.full((1,), 4.0)
    loaded = saved({"model": model, "tagged": tagged, "ordered": ordered})
    paths = "model.", "model.weight_hh_l0@", "tagged@", "ordered."
    scales = {f"{p}scale": [n] for n, p in enumerate(paths, 1)}
    tm.assert_equal(loaded.auxiliary, scales, ignore_unexpected=True)
    assert loaded.skipped.keys() == loaded.auxiliary.keys()


def test_text_is_set_aside_and_a_storage_is_a_tensor(saved):
    plain = {"name": "run", "none": None, "blob": b"text"}
    loaded = saved(plain | {"storage": torch.ones(2).storage()})
    assert loaded["storage"].tolist() == [1, 1] and loaded.auxiliary == plain


def test_a_container_first_met_inside_an_object_still_counts(saved):
    state = {"w": torch.ones(2)}
    assert list(saved({"o": argparse.Namespace(s=state), "model": state})) == ["o.s.w", "model.w"]


def test_a_whole_optimizer(saved):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    tm.assert_equal(saved(optimizer), optimizer.state_dict(), include="state")


def test_a_lone_tensor(saved):
    tm.assert_equal(saved(torch.ones(3)), torch.ones(3))


def test_sparse_and_quantized(saved):
    dense = torch.from_numpy(normal(4, 6)).relu()
    repeated = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 4.0], (3,))
    scales, zeros = torch.full((6,), 0.1), torch.arange(6)
    tensors = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "repeated": repeated,
        "q": torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        "channels": torch.quantize_per_channel(dense, scales, zeros, 1, torch.qint8),
    }
    loaded = saved(tensors)
    tm.assert_close(loaded, tensors)
    tm.assert_close(loaded["channels"], dense, check_dtype=False)
    tm.assert_not_close(loaded["channels"], dense + 0.06, check_dtype=False)


def test_a_meta_tensor_never_passes(saved):
    loaded = saved({"w": torch.empty(2, device="meta")})
    with pytest.raises(tm.Error, match="meta device"):
        tm.compare(loaded, loaded)


def test_torchscript():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    torch.jit.trace(model, torch.ones(3)).save("a.pt")
    tm.assert_equal(tm.load("a.pt"), model.state_dict())


def test_torchscript_constants_are_set_aside():
    model, offset = torch.nn.Linear(3, 2), torch.tensor([5.0, 6.0])
    model.forward = lambda x: x @ model.weight.T + offset
    torch.jit.trace(model, torch.ones(3)).save("a.pt")
    tm.assert_equal(tm.load("a.pt").auxiliary["CONSTANTS.c0"], offset)


def test_torchscripts_extra_files_count():
    model = torch.jit.trace(torch.nn.Linear(3, 2), torch.ones(3))
    for value, name in enumerate("ab"):
        model.save(f"{name}.pt", _extra_files={"table": bytes([value, 255])})
    assert not_matching("a.pt", "b.pt") == {"extra/table"}


def test_frozen_torchscript_has_its_weights_and_numbers_in_the_code():
    for name, bias, slope in (("a", 1, 0.1), ("same", 1, 0.1), ("bias", 2, 0.1), ("slope", 1, 0.2)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LeakyReLU(slope)).eval()
        torch.nn.init.constant_(model[0].bias, bias)
        torch.jit.freeze(torch.jit.trace(model, torch.ones(2))).save(f"{name}.pt")
    assert not not_matching("a.pt", "same.pt")
    assert not_matching("a.pt", "bias.pt") == {"CONSTANTS.c1"}
    assert not_matching("a.pt", "slope.pt") == {"CONSTANTS.in_code"}


def test_two_checkpoints_in_one_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"{name}/data.pkl", pickle.dumps({"step": 1}))
    refused("a.zip", "several checkpoints")


def test_nothing_in_the_pickle_is_imported_or_called(saved):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    assert saved({"trap": Trap()}).skipped["trap"].endswith(".mkdir")
    assert not os.path.exists("sprung")
    assert tm.load(write_pickle(b"cno_such_module\nthing\n)R.")).skipped == {
        "": "no_such_module.thing"
    }


@pytest.mark.parametrize("zipped", [True, False])
def test_several_saves_in_one_file_are_not_taken_for_one(zipped):
    with open("a.pt", "wb") as file:
        for _ in range(2):
            torch.save(torch.ones(2), file, _use_new_zipfile_serialization=zipped)
    refused("a.pt", "appended|zip64 end")  # Python 3.14's zipfile notices first.


def test_a_storage_that_is_too_short():
    torch.save({"w": torch.ones(8)}, "whole.pt")
    with zipfile.ZipFile("whole.pt") as whole, zipfile.ZipFile("a.pt", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])
    refused("a.pt", "cut short")


@pytest.mark.parametrize("leaf", [1, "text", 1 << 100_000], ids=["int", "text", "huge int"])
def test_shared_containers_cannot_multiply_without_end(leaf):
    for _ in range(25):
        leaf = [leaf] * 4
    refused(write_pickle(pickle.dumps(leaf)), "limit of .* entries")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"]" * 5000 + b"a" * 4999 + b".", "nesting", id="deep list"),
        pytest.param(b"})" + b"\x85" * 200_000 + b"Ns.", "nesting", id="deep key"),
        (b"\x96" + (1 << 40).to_bytes(8, "little"), "cut short"),
        (b"Nr\xff\xff\xff\xff", "cut short"),
        (b"\x82\x01.", "damaged"),
        (pickle.dumps({"a.b": 1, "a": {"b": 2}}), "two values have the path"),
    ],
)
def test_bad_pickles(content, cause):
    refused(write_pickle(content), cause)
