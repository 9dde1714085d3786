import gzip
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from formats.writers import normal, refused, write_header

import tensormatch as tm
from tensormatch.formats import load_pair

TABLE = [[1.5, -2.0], [300.0, np.inf]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "1.5 -2\n3e2 inf\n"),
        ("a.txt", "# from the C++ test\n  1.5\t-2.\n\n  300\tInf"),
        ("a.csv", "\ufeff1.5,-2,\r\n300, inf,\r\n,,\r\n"),
        ("a.csv", '"1.5";"-2"\n"300";"inf"\n'),
        ("a.out", "1.5 -2\n300 inf\n"),
        ("a.json", "\ufeff[[1.5, -2], [300, Infinity]]"),
    ],
)
def test_a_table_as_people_save_it(name, text):
    Path(name).write_bytes(text.encode())
    tm.assert_equal(tm.load(name), np.array(TABLE, "f2"))


def test_text_has_no_dtype_and_whole_numbers_stay_exact():
    values = normal(2, 3, 4)
    np.savez("out.npz", logits=values)
    for printed in (values.reshape(-1), values.reshape(-1, 4)):
        np.savetxt("golden.txt", printed, "%.9g")
        tm.assert_equal(*load_pair("out.npz", "golden.txt"))
    np.savetxt("golden.txt", values.reshape(4, 6))
    tm.assert_not_equal(*load_pair("out.npz", "golden.txt"))
    Path("ids.txt").write_text(f"{2**60 + 1}\n7\n")
    tm.assert_equal(tm.load("ids.txt"), [2**60 + 1, 7])
    tm.assert_not_close(tm.load("ids.txt"), [2**60, 7])


def test_json_is_walked_as_containers_are():
    state = {"w": [[1.0], [2.5]], "rows": [[1], [2, None]], "name": "run"}
    Path("a.json").write_text(json.dumps(state))
    tm.assert_equal(tm.load("a.json"), state)
    tm.assert_not_equal(tm.load("a.json"), state | {"name": "other"})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"x,y\n1,2\n", "'x'.* before any heading"),
        (b"1,5;2,5\n", "'1,5'"),
        (b"1,2\n#DIV/0!,3\n", "#DIV/0!"),
        (b"1,,3\n", "no table of numbers"),
        (b"1 2\n3\n", "number of columns changed"),
        ("1 2\n".encode("utf-16"), "UTF-8"),
        (b"# nothing\n", "no numbers"),
    ],
)
def test_what_is_no_table_is_refused(content, cause):
    Path("a.csv").write_bytes(content)
    refused("a.csv", cause)


def test_a_dump_of_printable_bytes_is_still_a_dump():
    Path("a.bin").write_bytes(b"12\n")
    tm.assert_equal(tm.load("a.bin", dtype="uint8"), [49, 50, 10])


def test_what_cannot_be_read_is_named():
    Path("a.pte").write_bytes(b"\x1c\0\0\0ET12" + bytes(30))
    Path("a.xml").write_text('<?xml version="1.0"?>\n<net name="m" version="11"></net>')
    Path("a.bin").write_bytes(bytes(range(64)))
    Path("a.msgpack").write_bytes(b"\x93\1\2\3")
    Path("a.npy").write_bytes(gzip.compress(b"\x93NUMPY"))
    with tarfile.open("a.nemo", "w:gz") as archive:
        archive.add("a.bin")
    names = {"pte": "ExecuTorch", "xml": "OpenVINO", "bin": "OpenVINO", "msgpack": "msgpack"}
    for suffix, cause in (names | {"npy": "gzip", "nemo": r"\btar\b"}).items():
        assert "damaged" not in refused(f"a.{suffix}", cause)
    with pytest.raises(tm.Error, match="URL"):
        tm.load("s3://bucket/model.safetensors")


def test_limits_apply_before_a_header_is_parsed_or_its_keys_are_split(monkeypatch):
    write_header(
        "a.safetensors", {"a." * 300: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}
    )
    refused("a.safetensors", "301 parts; the limit")
    monkeypatch.setattr("tensormatch.formats.limits.JSON_VALUES", 100)
    write_header("a.safetensors", '{"a": [' + "[]," * 100 + " this is never reached")
    refused("a.safetensors", "limit of 100 values")


def test_unsigned_64_bit_integers_stay_exact():
    hashes = np.array([2**64 - 1, 1], np.uint64)
    np.savetxt("hashes.txt", hashes, "%d")
    assert tm.all_close(tm.load("hashes.txt"), hashes)
    assert not tm.all_close(tm.load("hashes.txt"), hashes - np.array([1, 0], np.uint64))


def test_long_integers_among_floats_stay_exact():
    for name, time in (("a", 2**60), ("same", 2**60), ("b", 2**60 + 1)):
        Path(f"{name}.csv").write_text(f"{time},0.5\n7,nan\n")
    a, same, b = (tm.load(f"{name}.csv", shape=(4,)) for name in ("a", "same", "b"))
    assert tm.all_equal(a, same) and not tm.all_equal(a, b) and not tm.all_close(a, b)
    assert not tm.all_close(tm.load("a.csv"), tm.load("b.csv"), close=False)


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("golden.txt", "tensor([{}], dtype=torch.float16)"),
        ("golden.out", "logits: array([[{}]])"),
        ("golden", "tensor({})"),
        ("golden.jsonl", '{{"prompt": "one of the cases", "logits": [{}, 2.0]}}\n'),
        ("weights.h", "static const float bias[] = {{{}f, 2.0f}};"),
    ],
)
def test_a_printed_tensor_in_a_folder_counts(name, printed):
    for folder, value in (("a", 1.5), ("same", 1.5), ("b", 2.5)):
        tm.save({"w": np.ones(2)}, folder)
        Path(folder, name).write_text(printed.format(value))
        Path(folder, "make.py").write_text(f"print(tensor([{value}]), {folder!r})")
    assert tm.all_close(tm.load("a"), tm.load("same"))
    assert not tm.all_close(tm.load("a"), tm.load("b"))


def test_a_config_against_weights_points_to_its_folder():
    Path("model").mkdir()
    Path("model/config.json").write_text('{"hidden_size": 2}')
    np.savez("w.npz", w=np.ones(2))
    for sides in (("model/config.json", "w.npz"), ("w.npz", "model/config.json")):
        with pytest.raises(tm.Error, match="give its folder, model"):
            load_pair(*sides)
    assert list(load_pair("model/config.json", "model/config.json")[0]) == ["hidden_size"]
