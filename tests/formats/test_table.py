import gc
import os
from pathlib import Path
from pkgutil import resolve_name

import h5py
import numpy as np
import pytest
import torch
from formats.writers import normal, refused, write_gguf, write_onnx

import tensormatch as tm
from tensormatch.formats import is_raw_dump, table
from tensormatch.formats.location import Hints, Location

WEIGHTS = {"w": normal(2)}


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["w"] = WEIGHTS["w"]


def write_folder(path):
    os.mkdir(path)
    np.savez(f"{path}/a.npz", **WEIGHTS)


def write_model(path):
    tm.save(WEIGHTS, f"{path}/model.safetensors")
    Path(path, "config.json").write_text("{}")


WRITERS = {
    "saved folder": lambda path: tm.save(WEIGHTS, path + "/"),
    "model folder": write_model,
    "folder": write_folder,
    "safetensors": lambda path: tm.save(WEIGHTS, path),
    "PyTorch": lambda path: torch.save(WEIGHTS, path),
    "legacy PyTorch": lambda path: torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False),
    "npz": lambda path: np.savez(path, **WEIGHTS),
    "GGUF": lambda path: write_gguf(path, WEIGHTS),
    "HDF5": write_hdf5,
    "ONNX": lambda path: write_onnx(path, WEIGHTS),
}


@pytest.mark.parametrize("format", [*table.FORMATS, table.RAW], ids=lambda format: format.name)
def test_every_row_names_functions_that_exist(format):
    for name in filter(None, (format.reader, format.writer)):
        assert callable(resolve_name(f"tensormatch.formats.{name}"))


@pytest.mark.parametrize("path", ["unnamed", "misnamed.h5", "misnamed.npy"])
@pytest.mark.parametrize("name", WRITERS)
def test_content_decides_whatever_the_name(name, path):
    (format,) = (format for format in table.FORMATS if format.name == name)
    written = "a" + "".join(format.suffixes[:1])
    WRITERS[name](written)
    os.rename(written, path)
    assert table.recognize(Location(path, Hints())) is format
    assert not is_raw_dump(path)
    tm.assert_equal(tm.load(path), WEIGHTS)


def test_an_unknown_file_is_a_raw_dump_and_nothing_else():
    Path("a.unknown").write_bytes(bytes(range(100, 200)))
    assert is_raw_dump("a.unknown")
    refused("a.unknown", "not in any known format")


def test_a_new_row_applies_inside_folders_too(monkeypatch):
    row = table.Format("demo", lambda location: False, "npy.files:read_npy", suffixes=(".demo",))
    monkeypatch.setattr(table, "FORMATS", (*table.FORMATS, row))
    os.mkdir("run")
    Path("run/a.demo").write_bytes(b"something else")
    for path in ("run/a.demo", "run"):
        refused(path, "does not start as demo files do")


def test_loading_leaves_the_garbage_collector_alone(monkeypatch):
    tm.save(WEIGHTS, "a.safetensors")
    monkeypatch.delattr(gc, "disable")
    assert list(tm.load("a.safetensors")) == ["w"]
