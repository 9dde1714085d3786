import json
import os
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from formats.writers import check_view, normal, not_matching, refused

import tensormatch as tm


@pytest.mark.parametrize("userblock", [0, 512])
@pytest.mark.parametrize("storage", [{}, {"chunks": (3, 4), "compression": "gzip"}])
def test_datasets(storage, userblock):
    arrays = {name: (normal(7, 9) * 9).astype(name) for name in ("f2", ">f8", "i1", "?", "c8")}
    with h5py.File("a.h5", "w", userblock_size=userblock, track_order=True) as file:
        for name, values in arrays.items():
            file.create_dataset(f"group/{name}", data=values, **storage)
        file.create_dataset("unwritten", (7, 9), "f4", fillvalue=2, **storage)
        file["scalar"], file["empty"], file["text"] = 3, np.zeros((0, 2)), "hello"
        file["alias"], file["group/loop"] = file["group/i1"], h5py.SoftLink("/group")
        file["records"] = np.array([(1, [2, 3])], [("a", "i1"), ("b", "f4", 2)])
        file.attrs["by"] = "me"
    loaded = tm.load("a.h5")
    expected = {f"group.{name}": values for name, values in arrays.items()}
    expected |= {"unwritten": np.full((7, 9), 2, "f4"), "scalar": 3, "empty": np.zeros((0, 2))}
    expected |= {
        "alias": arrays["i1"],
        "records.a": np.int8([1]),
        "records.b": np.float32([[2, 3]]),
    }
    assert set(loaded) == set(expected) and list(loaded.skipped) == ["text"]
    for key, view in loaded.views().items():
        check_view(view, expected[key])
    assert loaded.metadata["by"] == "me"


def test_a_keras_archive_with_bfloat16():
    values = normal(3, 2).astype(ml_dtypes.bfloat16)
    with h5py.File("model.weights.h5", "w") as file:
        file.create_dataset("dense/vars/0", data=values.view("V2")).attrs["dtype"] = "bfloat16"
    with zipfile.ZipFile("a.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write("model.weights.h5")
    tm.assert_equal(tm.load("a.keras"), {"dense.vars.0": values})


def test_other_files_are_not_followed():
    with h5py.File("link.h5", "w") as file:
        file["w"] = h5py.ExternalLink("other.h5", "w")
    refused("link.h5", "link to another file")
    with h5py.File("external.h5", "w") as file:
        file.create_dataset("w", (2,), "u1", external=[("other.bin", 0, 2)])
    refused("external.h5", "other files")


def test_numbers_in_attributes_are_set_aside():
    with h5py.File("a.h5", "w") as file:
        file["w"] = normal(2)
        file["w"].attrs.update(scale=0.5, unit="m", none=[], null=h5py.Empty("f4"))
        file.attrs["mean"] = [1, 2]
    loaded = tm.load("a.h5")
    assert loaded.skipped == dict.fromkeys(["@mean", "w@scale", "w@unit"], "attribute")
    tm.assert_equal(loaded.auxiliary, {"@mean": [1, 2], "w@scale": 0.5, "w@unit": "m"})


def test_a_dangling_link_is_listed():
    with h5py.File("a.h5", "w") as file:
        file["w"], file["gone"] = normal(2), h5py.SoftLink("/no/where")
    assert tm.load("a.h5").skipped == {"gone": "link that leads nowhere"}


def test_ragged_nested_and_text_datasets_are_compared():
    nested = np.dtype([("box", [("x", "f4"), ("y", "i2", 2)]), ("tag", h5py.string_dtype())])
    for name, value in (("a", 1), ("same", 1), ("b", 2)):
        with h5py.File(f"{name}.h5", "w") as file:
            rows = file.create_dataset("rows", (2,), h5py.vlen_dtype("f4"))
            rows[0], rows[1] = [1], [0, value]
            file["records"] = np.array([((1, [2, value]), f"t{value}")], nested)
            file["names"], file["title"] = ["x"] * value, f"run {value}"
            file["link"] = np.array([file[["rows", "names"][value - 1]].ref], h5py.ref_dtype)
            rows.attrs["range"] = np.array((0, value), [("low", "i4"), ("high", "i4")])
    assert not not_matching("a.h5", "same.h5")
    expected = {"rows.1", "records.box.y", "records.tag", "names", "title", "link.0"}
    assert not_matching("a.h5", "b.h5") == expected | {"rows@range.high"}
    tm.assert_equal(tm.load("a.h5"), {"rows": [[1], [0, 1]]}, include="rows")


def test_the_shards_of_keras():
    os.mkdir("run")
    shards = [f"model_{number:05}.weights.h5" for number in range(2)]
    for number, shard in enumerate(shards):
        with h5py.File(f"run/{shard}", "w") as file:
            file[f"layers/dense/vars/{number}"] = normal(2, seed=number)
    index = {"metadata": {"total_size": 16.0}, "weight_map": {"/layers/dense/vars": shards}}
    Path("run/model.weights.json").write_text(json.dumps(index))
    for path in ("run/model.weights.json", "run"):
        tm.assert_equal(tm.load(path), {"layers.dense.vars": [normal(2), normal(2, seed=1)]})
    os.remove(f"run/{shards[1]}")
    refused("run", "00001.weights.h5' is missing")


def typed(file, value):
    file["type"] = np.dtype("f4")
    file["type"].attrs["scale"] = value


@pytest.mark.parametrize(
    "write",
    [
        lambda file, v: file["w"].attrs.update({"scale": 2.0} if v == 2 else {}),
        lambda file, v: file["w"].attrs.create("offsets", np.ones(v - 1)),
        lambda file, v: file["w"].attrs.create("opaque", np.void(bytes([v]))),
        lambda file, v: file.create_dataset("e", (1,), h5py.enum_dtype({"on": v, "off": 0})),
        typed,
    ],
)
def test_no_number_beside_the_datasets_may_change_or_be_lost(write):
    for name, value in (("a", 1), ("same", 1), ("b", 2)):
        with h5py.File(f"{name}.h5", "w") as file:
            file["w"] = np.ones(2)
            write(file, value)
    assert not not_matching("a.h5", "same.h5")
    assert not_matching("a.h5", "b.h5") and not_matching("b.h5", "a.h5")
    assert not not_matching("b.h5", {"w": np.ones(2)}, exclude="e")


def test_a_keras_files_layers_are_settings():
    with h5py.File("w.h5", "w") as file:
        file["w"] = np.ones(2)
    models = {
        "a": [("Dense", "relu")],
        "same": [("Dropout", None), ("Dense", "relu")],
        "tanh": [("Dense", "tanh")],
        "longer": [("Dense", "relu"), ("Activation", "relu")],
    }
    for name, layers in models.items():
        listed = [
            {"class_name": kind, "config": {"name": name, "activation": activation}}
            for kind, activation in layers
        ]
        with zipfile.ZipFile(f"{name}.keras", "w") as archive:
            archive.write("w.h5", "model.weights.h5")
            archive.writestr("config.json", json.dumps({"config": {"layers": listed}}))
    assert not not_matching("a.keras", "same.keras")
    assert not_matching("a.keras", "tanh.keras") == {"config.json.Dense_0.activation"}
    assert not_matching("a.keras", "longer.keras") == {"config.json.layers"}


def write_keras(path, operator, inputs, **keywords):
    """Input, Dense, Dropout and ``operator``, in the terms in which Keras 3 saves them."""

    def tensor(name):
        return {"class_name": "__keras_tensor__", "config": {"keras_history": [path + name, 0, 0]}}

    calls = {
        "InputLayer": [],
        "Dense": [{"args": [tensor("InputLayer")], "kwargs": {}}],
        "Dropout": [{"args": [tensor("Dense")], "kwargs": {"training": False}}],
        operator: [{"args": [[*map(tensor, inputs)]], "kwargs": keywords}],
    }
    layers = [
        {"class_name": kind, "name": path + kind, "config": {}, "inbound_nodes": nodes}
        for kind, nodes in calls.items()
    ]
    ends = {"input_layers": [path + "InputLayer", 0, 0], "output_layers": [path + operator, 0, 0]}
    config = json.dumps({"config": {"layers": layers, **ends}})
    with h5py.File(f"{path}.h5", "w") as file:
        file["w"] = np.ones(2)
        file.attrs.update(model_config=config, keras_version="3")
    with zipfile.ZipFile(f"{path}.keras", "w") as archive:
        archive.write(f"{path}.h5", "model.weights.h5")
        archive.writestr("config.json", config)


@pytest.mark.parametrize(
    ("operator", "inputs", "keywords", "differs"),
    [
        ("Add", ["Dense", "InputLayer"], {}, False),
        ("Subtract", ["InputLayer", "Dropout"], {"mask": None}, False),
        ("Subtract", ["Dense", "InputLayer"], {}, True),
        ("Add", ["Dense", "Dropout"], {}, True),
        ("Attention", ["InputLayer", "Dense"], {"use_causal_mask": True}, True),
    ],
)
def test_a_keras_models_wiring(operator, inputs, keywords, differs):
    write_keras("a", operator, inputs, **keywords)
    write_keras("e", operator, ["InputLayer", "Dense"])
    for suffix in ("keras", "h5"):
        found = not_matching(f"a.{suffix}", f"e.{suffix}")
        assert found == ({f"config.json.{operator}_0.calls"} if differs else set())


def test_a_keras_files_binary_assets_count():
    with h5py.File("w.h5", "w") as file:
        file["w"] = np.ones(2)
    for value in (1, 2):
        with zipfile.ZipFile(f"{value}.keras", "w") as archive:
            archive.write("w.h5", "model.weights.h5")
            archive.writestr("assets/lookup/table", bytes([value]))
    assert not_matching("1.keras", "2.keras") == {"assets/lookup/table"}


LEAKY = {"class_name": "LeakyReLU", "config": {"negative_slope": 0.1}}


@pytest.mark.parametrize(
    ("kind", "actual", "expected"),
    [
        ("BatchNormalization", {"training": True}, {"training": False}),
        ("Dropout", {"training": True}, {"training": False}),
        ("Dense", {"activation": "relu"}, {"activation": LEAKY}),
        ("RandomCrop", {"height": 6}, {"height": 12}),
        ("Cast", {"dtype": "int32"}, {"dtype": "float32"}),
    ],
)
def test_what_a_keras_layer_does_when_it_predicts_counts(kind, actual, expected):
    for name, config in ("a", actual), ("e", expected):
        call = {"args": [], "kwargs": {"training": config.get("training")}}
        own = {key: value for key, value in config.items() if key != "training"}
        layer = {"class_name": kind, "name": name, "config": own, "inbound_nodes": [call]}
        with h5py.File(f"{name}.h5", "w") as file:
            file["w"] = np.ones(2)
            text = json.dumps({"config": {"layers": [layer]}})
            file.attrs.update(model_config=text, keras_version="3")
    assert not_matching("a.h5", "e.h5") and not not_matching("e.h5", "e.h5")
