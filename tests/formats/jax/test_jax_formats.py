"""Orbax, Zarr and Flax's msgpack, from their own writers."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import ml_dtypes
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
import zarr
from formats.writers import check_view, normal, not_matching, refused

import tensormatch as tm
from tensormatch.formats.jax import zarr_arrays

ARRAYS = {
    "params.dense.kernel": normal(12, 10).astype(ml_dtypes.bfloat16),
    "params.dense.bias": np.zeros(10, np.float32),
    "layers.0": np.arange(6, dtype=np.int32).reshape(1, 2, 3),
    "layers.1": np.array([True, False]),
    "count": np.array(3, np.int32),
}


def tree(convert=np.asarray):
    kernel, bias, first, second, count = map(convert, ARRAYS.values())
    dense = {"kernel": kernel, "bias": bias}
    return {"params": {"dense": dense}, "layers": [first, second], "count": count, "step": 7}


def check_tree(path):
    views = tm.load(path).views()
    assert set(views) == {*ARRAYS, "step"}
    for key, array in ARRAYS.items():
        assert views[key].dtype == array.dtype
        check_view(views[key], array)
    assert not_matching(path, tree() | {"step": 8}) == {"step"}


def save_orbax(path, state, **settings):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**settings)).save(os.path.abspath(path), state)


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("use_ocdbt", [False, True])
def test_orbax(use_ocdbt, use_zarr3):
    state = tree(jnp.asarray) | {"name": "run", "nothing": None, "empty": {}}
    save_orbax("run", state, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    check_tree("run")
    assert tm.load("run").auxiliary["name"] == "run"
    if use_ocdbt:
        os.remove("run/_METADATA")
        check_tree("run")
        shutil.rmtree("run/d")
        refused("run", "damaged, cut short or incomplete")
    else:
        chunks = Path("run/params.dense.kernel").rglob("[0-9]*")
        next(path for path in chunks if path.is_file()).unlink()
        refused("run", "damaged, cut short or incomplete")
        shutil.rmtree("run/count")
        refused("run", "the array 'count' is missing")


def test_a_step_of_a_manager():
    with ocp.CheckpointManager(os.path.abspath("lone")) as manager:
        manager.save(5, args=ocp.args.StandardSave(tree()))
    check_tree("lone/5")
    items = ocp.args.Composite(state=ocp.args.StandardSave(tree()), note=ocp.args.JsonSave({}))
    with ocp.CheckpointManager(os.path.abspath("named")) as manager:
        manager.save(5, args=items)
    assert not not_matching("named/5", {"state": tree()})


@pytest.mark.parametrize(
    "settings",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F", "dtype": ">f4"},
        {"zarr_format": 3},
        {"zarr_format": 3, "shards": (16, 14)},
    ],
)
def test_zarr_groups_and_arrays(settings, monkeypatch):
    monkeypatch.setattr(zarr_arrays, "_BAND_BYTES", 400)
    values = normal(37, 29)
    values[:16] = 0  # These chunks are not stored.
    group = zarr.open_group("a.zarr", mode="w", zarr_format=settings["zarr_format"])
    settings = {"dtype": "f4", "shape": values.shape, "chunks": (8, 7)} | settings
    del settings["zarr_format"]
    group.create_group("layer").create_array("w", **settings)[:] = values
    shutil.make_archive("a", "tar", ".", "a.zarr")
    for path, key in (("a.zarr", "layer.w"), ("a.zarr/layer/w", ""), ("a.tar", "layer.w")):
        assert list(tm.load(path)) == [key]
        check_view(tm.load(path).views()[key], values)


def test_zarr_that_changed_or_is_damaged():
    zarr.save_array("a.zarr", normal(4))
    loaded = tm.load("a.zarr")
    shutil.rmtree("a.zarr")
    zarr.save_array("a.zarr", normal(10))
    with pytest.raises(tm.Error, match="changed since it was loaded"):
        loaded.views()[""].read()
    Path("a.zarr/c/0").write_bytes(b"short")
    refused("a.zarr", "damaged")


@pytest.mark.parametrize("largest_chunk", [2**30, 16])
@pytest.mark.parametrize("name", ["a.msgpack", "checkpoint_7"])
def test_flax_msgpack(name, largest_chunk, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", largest_chunk)
    Path(name).write_bytes(flax.serialization.to_bytes(tree(jnp.asarray) | {"name": "run"}))
    check_tree(name)
    assert tm.load(name).auxiliary["name"] == "run"


def test_flax_scalars_lists_and_large_arrays():
    state = {"s": np.float16(2), "z": 1 + 2j, "list": [np.ones(2), None], "w": normal(300, 100)}
    Path("a.msgpack").write_bytes(flax.serialization.msgpack_serialize(state))
    assert not not_matching("a.msgpack", state)
    assert tm.load("a.msgpack").views()["w"].mapped


def test_damaged_msgpack():
    data, path = flax.serialization.to_bytes(tree()), Path("a.msgpack")
    for length in range(3, len(data), 7):
        path.write_bytes(data[:length])
        refused("a.msgpack", "cut short")
    array = msgpack.ExtType(1, msgpack.packb([[3], "float32", bytes(8)]))
    for content, cause in {
        data * 2: "bytes follow",
        msgpack.packb({"w": array}): "does not fit",
        msgpack.packb({"w": msgpack.ExtType(9, b"abc")}): "extension of type 9",
        b"\x82\xa1a\x01\xa1a\x02": "'a' is repeated",
        b"\x81\xa1a" * 200: "nesting",
        b"\x81\xa1a\xdd\xff\xff\xff\xff": "cut short",
    }.items():
        path.write_bytes(content)
        refused("a.msgpack", cause)


@pytest.mark.parametrize(
    ("module", "path", "extra"),
    [("tensorstore", "a.zarr", "zarr"), ("msgpack", "a.msgpack", "msgpack")],
)
def test_a_missing_extra_gives_its_command(module, path, extra, monkeypatch):
    zarr.save_array("a.zarr", normal(4))
    Path("a.msgpack").write_bytes(flax.serialization.to_bytes(tree()))
    monkeypatch.setitem(sys.modules, module, None)
    refused(path, rf"pip install .*\[{extra}\]")


@pytest.mark.parametrize("version", [2, 3])
def test_numbers_in_zarrs_attributes_count(tmp_path, version):
    codes = np.arange(3, dtype="i2")

    def stored(name, **attributes):
        group = zarr.open_group(tmp_path / name, mode="w", zarr_format=version)
        group.create_array("w", data=codes, attributes=attributes)
        return tm.load(tmp_path / name)

    one = stored("one", scale_factor=0.5, note="first")
    tm.assert_equal(one, stored("same", scale_factor=0.5, note="second"))
    tm.assert_equal(one, {"w": codes})
    assert not tm.all_close(one, stored("other", scale_factor=0.25))
    assert not tm.all_close(stored("lost"), one)


@pytest.mark.parametrize("name", ["_stats.npy", "assets/stats.npy"])
@pytest.mark.parametrize(
    "write",
    [
        lambda path: save_orbax(path, {"w": np.ones(2)}),
        lambda path: save_orbax(path, {"w": np.ones(2)}, use_ocdbt=False),
        lambda path: zarr.save_array(path, np.ones((2, 2))),
    ],
)
def test_what_was_put_into_the_folder_counts(write, name):
    for folder, value in (("a", 1), ("b", 2)):
        write(folder)
        Path(folder, name).parent.mkdir(exist_ok=True)
        np.save(Path(folder, name), np.full(2, value))
    assert len(not_matching("a", "b")) == 1


def save_pickle(path, state):
    Path(path).write_bytes(pickle.dumps(state))


@pytest.mark.parametrize("save", [save_orbax, save_pickle])
def test_a_stored_random_key_keeps_its_generator(save):
    one, other = ({"rng": {"key": jax.random.key(0, impl=name)}} for name in ("rbg", "unsafe_rbg"))
    save("one", one), save("other", other), save_pickle("pickled", one)
    assert not_matching("one", "other") == not_matching("one", other) == {"rng.key@generator"}
    assert not not_matching("one", one) and not not_matching("one", "pickled")
    assert not not_matching("one", jax.tree.map(jax.random.key_data, one))


def test_the_numbers_in_orbaxs_custom_metadata_are_settings():
    for name, alpha, step in ("a", 16, 1), ("same", 16, 2), ("other", 32, 1):
        with ocp.StandardCheckpointer() as checkpointer:
            custom = {"lora_alpha": alpha, "step": step, "by": name}
            checkpointer.save(os.path.abspath(name), {"w": np.ones(2)}, custom_metadata=custom)
    assert not not_matching("a", "same")
    assert set(not_matching("a", "other")) == {"__metadata__.json.lora_alpha"}
