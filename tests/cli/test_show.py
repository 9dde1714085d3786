import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensormatch as tm


def test_lists_keys_dtypes_and_shapes(run):
    save_file({"w": np.ones((2, 3), ml_dtypes.bfloat16), "step": np.array(7)}, "f")
    code, out, _ = run("show f")
    title, *rows = out.splitlines()
    assert (code, title) == (0, "f: safetensors, 2 tensors, 7 values")
    assert sorted(map(str.split, rows)) == [["step", "int64", "[]"], ["w", "bfloat16", "[2,", "3]"]]
    assert "step" not in run("show f --exclude step").out
    assert run("show f --include nothing").code == 2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_stats_count_nan_and_infinity_apart_from_the_range(run, dtype):
    values = np.zeros((1500, 700), dtype)
    values[0, :5], values[-1, :2], values[700, :2] = np.nan, (np.inf, -np.inf), (-3, 2.5)
    save_file({"w": values}, "f")
    (row,) = run("show f --stats --json").json["tensors"]
    assert [row[key] for key in ("min", "max", "nan", "inf")] == [-3, 2.5, 5, 2]
    assert run("show f --stats").out.endswith("-3 to 2.5  5 NaN, 2 inf\n")


def test_stats_of_unusual_tensors(run):
    arrays = {
        "big": np.array([2**64 - 1, 3], np.uint64),
        "complex": np.array([3 + 4j, complex("nan")], np.complex64),
        "empty": np.zeros((0, 3)),
        "nan": np.array(np.nan),
        "text": np.array(["a"]),
    }
    np.savez_compressed("f.npz", **arrays)
    rows = run("show f.npz --stats --json").json["tensors"]
    assert {row["path"]: (row["min"], row["max"], row["nan"]) for row in rows} == {
        "big": (3, 2**64 - 1, 0),
        "complex": (5, 5, 1),
        "empty": (None, None, 0),
        "nan": (None, None, 1),
        "text": (None, None, 0),
    }


def test_a_raw_dump_shows_its_logical_shape(run):
    np.ones(2 * 16 * 4 * 5, np.float16).tofile("dump.bin")
    out = run("show dump.bin --dtype float16 --shape 2,3,4,5 --layout NCHW16c --stats").out
    assert "120 values" in out and "NCHW16c" in out and "1 to 1" in out


def test_keys_stay_text(run):
    tm.save({"[red]a\x1b[2J": np.ones(1)}, "f.safetensors")
    assert r"[red]a\x1b[2J" in run("show f.safetensors").out
