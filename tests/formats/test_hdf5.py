import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from formats.writers import check_view, normal, refused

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
    assert loaded.skipped == {"@mean": "attribute", "w@scale": "attribute"}
    tm.assert_equal(loaded.auxiliary, {"@mean": [1, 2], "w@scale": 0.5})


def test_a_dangling_link_is_listed():
    with h5py.File("a.h5", "w") as file:
        file["w"], file["gone"] = normal(2), h5py.SoftLink("/no/where")
    assert tm.load("a.h5").skipped == {"gone": "link that leads nowhere"}
