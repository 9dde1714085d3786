"""Files that users keep must go on working. Add to data/, but never regenerate what is there."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensormatch as tm

DATA = Path(__file__).parent / "data"


def tensors():
    values = np.arange(24).reshape(4, 6)
    return {
        "fc.weight": tm.Tensor(values.astype(ml_dtypes.bfloat16), names="out in"),
        "codes": np.array([-8, 0, 7], ml_dtypes.int4),
        "phase": np.array([1 + 2j]),
        "step": np.array(7),
    }


def report():
    faulty = tensors() | {"extra": np.ones(2), "phase": np.array([np.nan + 0j])}
    faulty["fc.weight"].array[2:] = 0
    del faulty["step"]
    return tm.compare(faulty, tensors()).to_dict()


def fields(value, path=""):
    """Each field's path and JSON type. The items of a list share one path."""
    yield path, None
    if value is not None:
        yield path, float if type(value) is int else type(value)
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")


@pytest.mark.parametrize("name", ["version-1.safetensors", "version-1.npz", "version-1"])
def test_a_stored_file_opens_whole(name):
    loaded = tm.load(DATA / name)
    tm.assert_equal(loaded, tensors(), bitwise=True)
    assert list(loaded) == list(tensors()) and not loaded.skipped
    assert loaded["fc.weight"].names == ("out", "in") and loaded.metadata["run"] == "baseline"


def test_json_keeps_every_field_of_a_stored_report():
    stored, today = json.loads((DATA / "report-1.json").read_text()), report()
    assert today["format"] == stored["format"]
    # Only an error that looks like noise gets the field ``passes_with``.
    noise = np.random.default_rng(0).normal(1, 1e-4, 1000)
    today["entries"] += tm.compare(noise, np.ones(1000), rtol=1e-5, atol=0).to_dict()["entries"]
    assert set(fields(stored)) - set(fields(today)) == set()
