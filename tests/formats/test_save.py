import os
from collections import namedtuple
from dataclasses import make_dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from formats.writers import check_view, normal, refused

import tensormatch as tm
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import ArrayView, View
from tensormatch.formats import manifest
from tensormatch.formats.io.replacing import _exchange

PATHS = ["a.safetensors", "a.npz", "folder"]


@pytest.mark.parametrize("path", PATHS)
def test_every_dtype_comes_back(path):
    rng, views = np.random.default_rng(0), {}
    for name, dtype in DTYPES.items():
        for shape in ((3, 8), (3,), (), (0, 2)):
            values = rng.integers(0, 2 if name == "bool" else 2 ** min(dtype.bits, 7), shape)
            views[f"{name}{shape}"] = ArrayView(np.asarray(values).astype(dtype.carrier), dtype)
    tm.save(views, path)
    loaded = tm.load(path).views()
    assert list(loaded) == list(views)
    for key, view in views.items():
        assert loaded[key].dtype is view.dtype
        check_view(loaded[key], view.data)


@pytest.mark.parametrize("path", PATHS)
def test_names_order_metadata_and_odd_keys_come_back(path):
    tensors = {
        "z": tm.Tensor(torch.ones(2, 3).bfloat16().T, names=["N", None]),
        "../up": np.arange(3, dtype=">i4"),
        "Z": np.array(["text", "é"]),
        "": np.array(["2020-01-01"], "M8[D]"),
        "a/b.npy": normal(2),
        "k" * 400: normal(1),
    }
    tm.save(tensors, path, metadata={"by": "me"})
    loaded = tm.load(path)
    assert list(loaded) == list(tensors) and os.listdir() == [path]
    assert loaded["z"].names == ("N", None)
    assert loaded.metadata["by"] == "me" and loaded.metadata["path"] == path
    tm.assert_equal(loaded, tensors)


def test_other_libraries_read_what_we_save():
    tensors = {"b": torch.ones(3, dtype=torch.bool), "w": torch.ones(2, 3).double()}
    tm.save(tensors | {"h": tm.Tensor(torch.ones(3).bfloat16(), names="C")}, "a.safetensors")
    expected = tensors | {"h": torch.ones(3).bfloat16()}
    torch.testing.assert_close(safetensors.torch.load_file("a.safetensors"), expected)
    tm.save(tensors, "a.npz")
    tm.save(tensors, "folder")
    tm.save(tensors["w"], "w.npy")
    with np.load("a.npz") as archive:
        assert archive.files == ["b", "w"]
        for found in (archive["w"], np.load("folder/w.npy"), np.load("w.npy")):
            np.testing.assert_array_equal(found, np.ones((2, 3)), strict=True)


def test_nested_containers_join_their_keys():
    tm.save({"a": {"b": normal(2), "c": [normal(1)]}, "step": 3}, "a.npz")
    assert list(tm.load("a.npz")) == ["a.b", "a.c.0", "step"]


def test_packed_values_stream_across_blocks(monkeypatch):
    monkeypatch.setattr("tensormatch.formats.io.views._BLOCK_BYTES", 16)
    values = normal(5, 12).astype(ml_dtypes.float6_e2m3fn).T
    tm.save(values, "a.safetensors")
    check_view(tm.load("a.safetensors").views()[""], values)


@pytest.mark.parametrize("path", PATHS)
def test_saving_over_the_file_being_read(path):
    tm.save({"w": normal(100), "v": normal(3)}, path)
    old = tm.load(path)
    tm.save({"first": np.zeros(50), "w": old["w"]}, path)
    tm.assert_equal(tm.load(path)["w"], normal(100))
    tm.assert_equal(old["v"], normal(3))


@pytest.mark.parametrize("path", PATHS)
def test_an_interrupted_save_leaves_the_old_content(path):
    class Interrupted(View):
        def block(self, box):
            raise KeyboardInterrupt

    tm.save({"w": normal(3)}, path)
    with pytest.raises(KeyboardInterrupt):
        tm.save({"w": Interrupted(DTYPES["int8"], (3,))}, path)
    assert os.listdir() == [path]
    tm.assert_equal(tm.load(path), {"w": normal(3)})


def test_a_folder_with_other_files_is_left_alone():
    os.mkdir("mine")
    np.save("mine/precious.npy", normal(2))
    with pytest.raises(tm.Error, match=r"precious\.npy"):
        tm.save({"w": normal(1)}, "mine")
    assert os.listdir("mine") == ["precious.npy"]


@pytest.mark.parametrize(
    ("tensors", "path", "cause"),
    [
        (np.ones(2, ml_dtypes.bfloat16), "a.npy", "lose the dtype bfloat16"),
        ({"w": np.ones(1)}, "a.npy", "one array"),
        ({"w": np.ones(1)}, "a.pt", "must end in"),
        ({"w": None}, "a.npz", "not a tensor"),
        ({"w": np.ma.array([1, 2], mask=[0, 1])}, "a.npz", "mask"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "a.npz", "two values have the path"),
        ({"__metadata__": np.ones(1)}, "a.safetensors", "reserved"),
    ],
)
def test_refusals_write_nothing(tensors, path, cause):
    with pytest.raises(tm.Error, match=cause):
        tm.save(tensors, path)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("path", PATHS)
def test_a_later_version_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "VERSION", 2)
        tm.save({"w": normal(1)}, path)
    refused(path, "version 2 by a later tensormatch")


def test_a_files_own_format_entry_survives_a_round_trip():
    safetensors.torch.save_file({"w": torch.ones(2)}, "a.safetensors", {"format": "pt"})
    made = tm.TensorMap({"w": normal(2)}, metadata={"format": "pt"})
    for tensors in (tm.load("a.safetensors"), made):
        tm.save(tensors, "b.safetensors")
        with safetensors.safe_open("b.safetensors", "pt") as file:
            assert file.metadata()["format"] == "pt" and "path" not in file.metadata()


def test_a_folder_is_replaced_in_one_step(monkeypatch, tmp_path_factory):
    if not _exchange(*map(tmp_path_factory.mktemp, "ab")):
        pytest.skip("this file system cannot exchange folders")
    tm.save({"old": normal(1)}, "folder")
    monkeypatch.delattr(Path, "rename")
    tm.save({"new": normal(1)}, "folder")
    assert list(tm.load("folder")) == ["new"] and os.listdir() == ["folder"]


def test_a_folder_is_replaced_where_there_is_no_exchange(monkeypatch):
    monkeypatch.setattr("tensormatch.formats.io.replacing._exchange", lambda *folders: False)
    for key in ("old", "new"):
        tm.save({key: normal(1)}, "folder")
    assert list(tm.load("folder")) == ["new"] and os.listdir() == ["folder"]


def test_a_list_of_numbers_is_one_tensor():
    lists = {"losses": [0.5, 0.25], "none": []}
    tm.save(lists, b"a.npz")
    assert list(tm.load(b"a.npz")) == list(lists)
    tm.assert_equal(tm.load("a.npz"), lists)


def test_saved_keys_are_the_paths_of_a_comparison():
    output = make_dataclass("Output", ["logits", "cache", "extras"])
    tensors = output(normal(2), namedtuple("Cache", "k v")(normal(1), normal(3)), {})
    tm.save(tensors, "a.npz")
    assert list(tm.load("a.npz")) == ["logits", "cache.k", "cache.v"]


@pytest.mark.parametrize("change", [lambda held: held, lambda held: {**held, "b": np.ones(1)}])
def test_saving_back_loses_no_text(change):
    np.savez("a.npz", w=np.ones(2), names=np.array(["x", "y"], object))
    with pytest.raises(tm.Error, match=r"'names' \(str\), which would be lost"):
        tm.save(change(tm.load("a.npz")), "a.npz")
    assert np.load("a.npz").files == ["w", "names"]
    tm.save(change(tm.load("a.npz")), "b.npz")
