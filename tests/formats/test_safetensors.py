import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.writers import check_view, normal, refused, write_header
from safetensors.numpy import save_file
from safetensors.torch import save_file as save_torch

import tensormatch as tm


def entry(start, stop, shape=None, dtype="U8"):
    shape = [stop - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def write_shards(folder=".", homes=None):
    os.makedirs(folder, exist_ok=True)
    save_file({"x": normal(2)}, f"{folder}/s1.safetensors")
    save_file({"y": normal(3), "x": normal(2) + 1}, f"{folder}/s2.safetensors")
    index = Path(folder, "model.safetensors.index.json")
    homes = homes or {"x": "s1.safetensors", "y": "s2.safetensors"}
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return index


def test_every_dtype_that_its_own_package_writes():
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 "
    names += "float64 complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    noise = torch.arange(64, dtype=torch.uint8).reshape(4, 16)
    tensors = {name: noise.clone().view(getattr(torch, name)) for name in names.split()}
    tensors["bool"] = noise > 9
    save_torch(tensors, "weights", metadata={"by": "me"})
    loaded = tm.load("weights")
    tm.assert_equal(loaded, tensors, bitwise=True)
    assert loaded.metadata == {"by": "me", "format": "safetensors", "path": "weights"}


def test_a_mapped_tensor_reads_like_a_small_one():
    values = normal(1100, 1300)
    save_file({"a": np.ones(3, np.float64), "w": values}, "a.safetensors")
    view = tm.load("a.safetensors").views()["w"]
    check_view(view, values)
    assert len(pickle.dumps(view)) < 1000


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": entry(0, 4), "b": entry(2, 6)}, 6, "'a' and 'b' overlap"),
        ({"a": entry(0, 8)}, 4, "cut short"),
        ({"a": entry(-4, 0)}, 4, "out of range"),
        ({"a": entry(0, 4)}, 9, "5 bytes .* no tensor"),
        ({"a": entry(0, 4, [5])}, 4, "does not fit"),
        ({"a": entry(0, 4, [-2, -2])}, 4, "no valid shape"),
        ({"a": entry(0, 0, [0, 2**62, 2**62])}, 0, "no valid shape"),
        ({"a": entry(0, 1, [1] * 99)}, 1, "limit is 32"),
        ({"a": entry(0, 1, dtype="F7")}, 1, "unknown dtype 'F7'"),
        ({"a": [1]}, 0, "damaged"),
        ({"__metadata__": {"a": 1}}, 0, "not all text"),
        ('{"a": {}, "a": {}}', 0, "'a' is repeated"),
        pytest.param('{"a":' + "[" * 100_000, 0, "nesting", id="deep"),
    ],
)
def test_bad_headers(header, size, cause):
    write_header("a.safetensors", header, bytes(size))
    refused("a.safetensors", cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\1\0\0", "cut short"),
        ((1 << 40).to_bytes(8, "little") + b"{}", "limit is 100,000,000"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_files_that_are_something_else(content, cause):
    Path("a.safetensors").write_bytes(content)
    refused("a.safetensors", cause)


def test_missing_files_and_pipes():
    refused("absent.npy", "No such file")
    os.mkfifo("pipe")
    refused("pipe", "not a regular file")


def test_an_index_chooses_each_tensors_shard():
    for path in (write_shards("model"), "model"):
        tm.assert_equal(tm.load(path), {"x": normal(2), "y": normal(3)})


def test_a_tensor_that_the_index_omits_is_not_hidden():
    assert list(tm.load(write_shards(homes={"y": "s2.safetensors"}))) == ["y", "x"]


def test_bad_indexes():
    refused(write_shards(homes={"x": "s3.safetensors"}), "'s3.safetensors' is missing")
    refused(write_shards(homes={"z": "s1.safetensors"}), "'z' is missing from its shard")
    refused(write_shards(homes={"x": "model.safetensors.index.json"}), "no known format")
    os.mkdir("inner")
    os.symlink("../s1.safetensors", "inner/link")
    for name in ("../s1.safetensors", os.path.abspath("s1.safetensors"), "link"):
        refused(write_shards("inner", {"x": name}), "outside the folder")


def test_the_links_of_a_hugging_face_cache():
    snapshot, blobs = Path("models--a--b/snapshots/abc"), Path("models--a--b/blobs")
    write_shards(snapshot)
    blobs.mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert list(tm.load(snapshot)) == ["x", "y"]
    blob = (snapshot / "s1.safetensors").resolve()
    blob.rename("elsewhere")
    blob.symlink_to("../../elsewhere")
    refused(snapshot, "outside the folder")


def test_a_changed_file_is_never_read_at_stale_offsets():
    np.save("a.npy", normal(9))
    loaded = tm.load("a.npy")
    elsewhere = pickle.dumps(loaded.views()[""])
    np.save("a.npy", normal(3))
    for read in (lambda: loaded.item(""), pickle.loads(elsewhere).read):
        with pytest.raises(tm.Error, match="changed since it was loaded"):
            read()


def test_views_survive_a_change_of_directory():
    np.save("a.npy", normal(3))
    view = tm.load("a.npy").views()[""]
    os.chdir("..")
    check_view(view, normal(3))


def test_many_files_need_few_descriptors_and_no_framework():
    os.mkdir("many")
    for number in range(400):
        np.save(f"many/{number}.npy", np.array([number]))
    torch.save({"w": torch.ones(2).bfloat16()}, "many/model.pt")
    script = """
import resource, sys, tensormatch as tm
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
loaded = tm.load("many")
print(sum(map(loaded.item, loaded)), {"torch", "ml_dtypes", "safetensors"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "79801.0 set()\n", done.stderr
