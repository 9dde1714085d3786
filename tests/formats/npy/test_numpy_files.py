import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from formats.writers import check_view, normal, refused

import tensormatch as tm
from tensormatch.core.boxes import tiles

ARRAYS = {
    "plain": normal(4, 5, 3),
    "fortran": np.asfortranarray(normal(4, 5, 3)),
    "big_endian": normal(7).astype(">f8"),
    "scalar": np.array(3),
    "empty": np.zeros((2, 0)),
    "complex": normal(3) * 1j,
    "text": np.array(["a", "bcd"]),
    "e5m2": normal(6).astype(ml_dtypes.float8_e5m2),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_npy(name):
    np.save("a.npy", ARRAYS[name])
    check_view(tm.load("a.npy").views()[""], ARRAYS[name])


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write):
    write("a.npz", **ARRAYS)
    views = tm.load("a.npz").views()
    assert list(views) == list(ARRAYS)
    for name, view in views.items():
        check_view(view, ARRAYS[name])
        assert view.sequential == (write is np.savez_compressed)


def test_a_compressed_stream_is_right_in_any_order_and_from_any_thread():
    values = np.arange(1_500_000, dtype=np.int32) // 7
    np.savez_compressed("a.npz", w=values)
    view = tm.load("a.npz").views()["w"]
    boxes = [(slice(at, at + 50_000),) for at in np.random.default_rng(0).permutation(30) * 50_000]
    with ThreadPoolExecutor(4) as pool:
        for box, block in zip(boxes, pool.map(view.read, boxes), strict=True):
            np.testing.assert_array_equal(block, values[box])
    check_view(view, values)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_strips_across_storage(write, order, monkeypatch):
    monkeypatch.setattr("tensormatch.formats.io.strided_reads._SPAN_BYTES", 1 << 16)
    monkeypatch.setattr("tensormatch.formats.io.strided_reads._BAND_BYTES", 1 << 16)
    values = np.asarray(np.arange(40 * 50 * 60).reshape(40, 50, 60), ">i4", order=order)
    write("a.npz", w=values)
    view = tm.load("a.npz").views()["w"]
    for axes in ([2, 1, 0], [1, 0, 2], [0, 1, 2]):
        for box in tiles(view.shape, 5000, axes):
            np.testing.assert_array_equal(view.read(box), values[box])
    assert len(pickle.dumps(view)) < 2000


def test_records_and_objects_pair_with_the_same_in_memory():
    records = np.zeros((2, 3), [("a", "u1"), ("b", ">f4", (2,)), ("c", [("d", "i2")])], order="F")
    records["b"], records["c"]["d"] = normal(2, 3, 2), np.arange(6).reshape(2, 3)
    ragged = np.array([normal(2), normal(3)], object)
    np.savez("a.npz", records=records, ragged=ragged, extra={"w": normal(2)})
    expected = {"records": records, "ragged": ragged, "extra": {"w": normal(2)}}
    tm.assert_equal(tm.load("a.npz"), expected)
    check_view(tm.load("a.npz").views()["records.b"], records["b"])


def test_a_lost_dtype_is_asked_for():
    values = normal(5).astype(ml_dtypes.bfloat16)
    np.save("a.npy", values)
    np.savez("a.npz", w=values, n=np.arange(3))
    refused("a.npy", "lost its dtype")
    refused("a.npy", "which float32 does not", dtype="float32")
    tm.assert_equal(tm.load("a.npy", dtype="bf16"), values)
    tm.assert_equal(tm.load("a.npz", dtype="bfloat16"), {"w": values, "n": np.arange(3)})


def test_bad_npy_files():
    with open("two.npy", "wb") as file:
        np.save(file, normal(2))
        np.save(file, normal(2))
    refused("two.npy", "follow the array")
    Path("short.npy").write_bytes(Path("two.npy").read_bytes()[:130])
    refused("short.npy", "cut short")
    Path("huge.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\x7f")
    refused("huge.npy", "limit")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_bad_archives():
    np.save("w.npy", normal(500))
    with zipfile.ZipFile("twice.npz", "w") as archive:
        archive.write("w.npy")
        archive.write("w.npy")
    refused("twice.npz", "repeated")
    with zipfile.ZipFile("bzip.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.write("w.npy")
    refused("bzip.npz", "other than deflate")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    refused("other.zip", "not an npz")
    np.savez_compressed("flipped.npz", w=normal(500))
    content = bytearray(Path("flipped.npz").read_bytes())
    content[1200] ^= 1
    Path("flipped.npz").write_bytes(content)
    refused("flipped.npz", "damaged|cut short")


def test_field_names_stay_whole():
    record = np.ones(2, [("volume (mL)", "f4"), ("2L, or 'so'", "i2")])
    np.save("a.npy", record)
    tm.assert_equal(tm.load("a.npy"), record)


@pytest.mark.parametrize("dtype", [object, "U2", "S2", "T"])
@pytest.mark.filterwarnings("ignore:Custom dtypes")
def test_strings_in_an_npz_file(dtype):
    for name, words in (("a", "x y"), ("same", "x y"), ("other", "x z"), ("longer", "x y z")):
        np.savez(f"{name}.npz", words=np.array(words.split(), dtype))
    tm.assert_equal(tm.load("a.npz"), tm.load("same.npz"))
    for name in ("other.npz", "longer.npz"):
        tm.assert_not_equal(tm.load("a.npz"), tm.load(name))
