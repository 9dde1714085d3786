import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from formats.writers import check_view, normal, refused, write_onnx
from safetensors.numpy import save_file

import tensormatch as tm
from tensormatch.formats import load_pair

VALUES = normal(2, 19, 2, 3).astype(np.float16)


def blocked():
    padded = np.pad(VALUES, [(0, 0), (0, 13), (0, 0), (0, 0)], constant_values=7)
    return padded.reshape(2, 2, 16, 2, 3).transpose(0, 1, 3, 4, 2)


def test_a_tree_of_files():
    os.makedirs("run/deep")
    for name in ("10", "9", "deep/x"):
        np.save(f"run/{name}.npy", normal(2))
    np.savez("run/z.npz", a=normal(2))
    write_onnx("run/m.onnx", {"w": normal(400)}, save_as_external_data=True, location="m.bin")
    for name in ("README.md", ".hidden.npy", "plot.png"):
        Path("run", name).write_text("text")
    loaded = tm.load("run")
    assert list(loaded) == ["9", "10", "deep.x", "m.w", "z.a"]
    assert loaded.skipped == {"plot.png": "file"}


def test_a_model_folder_gives_its_weights_once():
    os.makedirs("model/onnx")
    Path("model/config.json").write_text("{}")
    save_file({"w": normal(2)}, "model/model.safetensors")
    torch.save({"w": torch.zeros(2)}, "model/pytorch_model.bin")
    loaded = tm.load("model")
    tm.assert_equal(loaded, {"w": normal(2)})
    assert loaded.skipped == {"onnx": "folder", "pytorch_model.bin": "file"}


def test_numbered_shards_without_an_index_must_be_complete():
    os.mkdir("model")
    save_file({"a": normal(2)}, "model/model-00001-of-00002.safetensors")
    refused("model", "00002-of-00002.safetensors' is missing")
    save_file({"b": normal(2)}, "model/model-00002-of-00002.safetensors")
    assert list(tm.load("model")) == ["a", "b"]


def test_bad_folders():
    os.mkdir("run")
    refused("run", "no tensors")
    np.save("run/a.npy", normal(2))
    Path("run/b.npy").write_bytes(b"\x93NU")
    refused("run", r"b\.npy: damaged")
    os.remove("run/b.npy")
    os.symlink(".", "run/loop")
    refused("run", "leads back")


def test_a_dump():
    VALUES.tofile("a.bin")
    for shape in (VALUES.shape, "2x19x2x3", "(2, 19, 2, 3)", (2, -1, 2, 3)):
        check_view(tm.load("a.bin", dtype="fp16", shape=shape).views()[""], VALUES)
    assert tm.load("a.bin", dtype=torch.float16)[""].shape == (VALUES.size,)
    refused("a.bin", "give its dtype")


def test_a_packed_dump():
    Path("a.bin").write_bytes(bytes([0x21, 0x0F]))
    tm.assert_equal(tm.load("a.bin", dtype="int4", shape=3), np.array([1, 2, -1], ml_dtypes.int4))


def test_a_blocked_dump_also_as_npy():
    blocked().tofile("a.bin")
    np.save("a.npy", blocked())
    for path in ("a.bin", "a.npy"):
        loaded = tm.load(path, dtype="float16", shape=VALUES.shape, layout="NC1HWC0")
        check_view(loaded.views()[""], VALUES)
        assert loaded[""].layout == "NC1HWC0"


def test_a_misfit_says_what_would_fit():
    blocked().tofile("a.bin")
    hints = {"dtype": "float16", "shape": VALUES.shape}
    refused(
        "a.bin", "takes 456 bytes, but the file has 768; it would fit layout .*NC1HWC0", **hints
    )
    VALUES.astype("f4").tofile("a.bin")
    refused("a.bin", "would fit dtype float32", **hints)


def test_what_is_not_given_comes_from_the_other_side_or_the_name():
    blocked().tofile("blocked.bin")
    for name in ("plain.bin", "out.output.2.19.2.3.fp16.raw"):
        VALUES.tofile(name)
    np.savez("ref.npz", logits=VALUES)
    tm.assert_equal(*load_pair("blocked.bin", "ref.npz", {"layout": "NC1HWC0"}, {}))
    tm.assert_equal(*load_pair("ref.npz", "plain.bin"))
    tm.assert_equal(*load_pair("plain.bin", "plain.bin", {"dtype": "f2"}, {"shape": (4, 57)}))
    for side in load_pair("plain.bin", "out.output.2.19.2.3.fp16.raw"):
        tm.assert_equal(side, VALUES)


def test_hints_for_npy_files_in_a_pair():
    np.save("blocked.npy", blocked())
    np.save("plain.npy", VALUES)
    np.save("lost.npy", VALUES.astype(ml_dtypes.bfloat16))
    tm.assert_equal(*load_pair("blocked.npy", "plain.npy", {"layout": "NC1HWC0"}))
    both = {"dtype": "bfloat16"}
    tm.assert_close(*load_pair("lost.npy", "plain.npy", both, both), check_dtype=False)


def test_a_folder_of_dumps_takes_after_the_other_side():
    os.mkdir("dumps")
    VALUES.tofile("dumps/a.bin")
    normal(3).tofile("dumps/b.output.3.fp32.raw")
    np.savez("ref.npz", a=VALUES, b=normal(3))
    tm.assert_equal(*load_pair("dumps", "ref.npz"))


def test_bits_saved_as_integers():
    values = normal(4).astype(ml_dtypes.bfloat16)
    np.save("a.npy", values.view(np.uint16))
    tm.assert_equal(tm.load("a.npy", dtype="bfloat16"), values)
    refused("a.npy", "holds uint16, not float32", dtype="float32")


@pytest.mark.parametrize("kind", ["pt", "safetensors", "npy", "onnx", "pointer"])
def test_a_damaged_file_is_never_taken_for_a_dump(kind):
    torch.save(torch.ones(99), "a.pt")
    save_file({"w": normal(99)}, "a.safetensors")
    np.save("a.npy", normal(99))
    write_onnx("a.onnx", {"w": normal(99)})
    Path("a.pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("a.bin").write_bytes(Path(f"a.{kind}").read_bytes()[:200])
    refused("a.bin", "cut short|LFS", dtype="uint8")


def test_a_subfolder_with_external_data_keeps_its_other_tensors():
    os.makedirs("run/data")
    write_onnx("run/m.onnx", {"w": normal(400)}, save_as_external_data=True, location="data/m.bin")
    np.save("run/data/x.npy", normal(2))
    assert list(tm.load("run")) == ["data.x", "m.w"]


@pytest.mark.parametrize("spelling", [b'{"', b"{}"])
def test_token_ids_that_spell_json_are_still_a_dump(spelling):
    ids = np.array([101, int.from_bytes(spelling, "little"), 7, 102])
    ids.tofile("ids.bin")
    tm.assert_equal(tm.load("ids.bin", dtype="int64"), ids)


def test_hints_that_cannot_be_met():
    normal(6).tofile("a.bin")
    refused("a.bin", r"6 values do not divide into the shape \[4, -1\]", dtype="f4", shape=(4, -1))
    refused("a.bin", "give its dtype$", shape=6)
    with pytest.raises(tm.Error, match="little-endian"):
        tm.load("a.bin", dtype=">f4")
    Path("empty.bin").touch()
    refused("empty.bin", "the file is empty$", dtype="f4", shape=6)


def test_reading_without_pread_as_on_windows(monkeypatch):
    arrays = {"w": normal(40, 50), "empty": normal(0)}
    np.savez("a.npz", **arrays)
    monkeypatch.delattr(os, "pread")
    for key, view in tm.load("a.npz").views().items():
        check_view(view, arrays[key])
