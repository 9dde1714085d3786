"""Every file of weights in a folder counts. Only training state and copies may be dropped."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.writers import normal, not_matching, refused, write_onnx
from safetensors.numpy import save_file

import tensormatch as tm

WEIGHTS = {"a": normal(2), "b": normal(2, seed=1)}


def model(folder, name="model.safetensors"):
    os.makedirs(folder, exist_ok=True)
    Path(folder, "config.json").write_text("{}")
    save_file(WEIGHTS, f"{folder}/{name}")


def add(path, value, key):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    values = np.float32([0.5, value])
    if path.endswith((".bin", ".pt")):
        torch.save({key: torch.tensor(values)}, path)
    elif path.endswith(".onnx"):
        write_onnx(path, {key: values})
    elif path.endswith((".dat", ".engine", ".pte", ".model")):
        values.tofile(path)
    elif path.endswith(".csv"):
        np.savetxt(path, values)
    else:
        save_file({key: values}, path)


def three_models(name, key):
    for folder, value in (("a", 1), ("same", 1), ("b", 2), ("without", None)):
        model(folder)
        if value:
            add(f"{folder}/{name}", value, key)
    assert not not_matching("a", "same")
    assert not_matching("a", "b")
    assert not not_matching("a", "b", exclude=name.partition("/")[0])


@pytest.mark.parametrize(
    "name",
    [
        *("model-mtp.safetensors", "model.mtp.safetensors", "model.fp16.safetensors", "model.pt"),
        *("adapter_model.safetensors", "head.bin", "vocoder.onnx", "weights.txt", "head.model"),
        *(".hidden.safetensors", "scales.dat", "scales.csv", "draft.engine", "no_suffix"),
        *("model.dat", "model_2.onnx", "scaler.safetensors"),
        *("vision/tower.safetensors", "deep/er/model.safetensors", "2_Dense/pytorch_model.bin"),
    ],
)
def test_a_file_of_other_weights_must_be_on_both_sides(name):
    three_models(name, "other")
    assert not_matching("without", "a") and not_matching("a", "without")


@pytest.mark.parametrize(
    "name",
    [
        *("optimizer.pt", "rng_state_0.pt", "checkpoint-500/model.safetensors"),
        *("pytorch_model.bin", "model.fp16.safetensors", "model.onnx", "model.pte"),
        *("onnx/model_q4.onnx", "original/consolidated.00.pt", "coreml/weights/weight.dat"),
    ],
)
def test_training_state_and_copies_are_compared_only_if_both_sides_have_them(name):
    three_models(name, "a")
    assert not not_matching("without", "a") | not_matching("a", WEIGHTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("old.pkl", lambda v: pickle.dumps([v, 2.0], protocol=0)),
        ("codes.bin", lambda v: bytes([64 + v] * 8)),
        ("headed.w", lambda v: b"a heading\n" * 500 + bytes([v])),
        ("words.vec", lambda v: f"the {v}.5 0.2 0.1\nof 0.1 0.2 0.3\n".encode()),
        ("kv_cache_scales.json", lambda v: json.dumps({"type": "llama", "0": v / 4}).encode()),
        ("golden.hex", lambda v: f"3f80\n4a0{v}\n".encode()),
        ("weights.h", lambda v: f"float w[] = {{{'0.5f, ' * 9}{v}.0f}};".encode()),
        ("logits.json", lambda v: json.dumps({"x": [np.nan, v]}).encode()),
        ("ids.json", lambda v: json.dumps({"ids": [v, 2]}).encode()),
        ("calibration.json", lambda v: json.dumps({"method": "max", "amax": v}).encode()),
        ("calibration.yaml", lambda v: f"method: max\namax: {v}e-3\n".encode()),
        ("head_config.json", lambda v: json.dumps({"temperature": v}).encode()),
        ("scales.csv", lambda v: f"layer,scale\nfirst,{v}\n".encode()),
        ("loss.csv", lambda v: f"step,loss\n1,{v}\n".encode()),
        ("log.txt", lambda v: f"0.5\n{v}\n".encode()),
        ("threshold.txt", lambda v: f"Reject what scores below {v} in all.".encode()),
        ("head.toml", lambda v: f"[head]\nscale = {v}\n".encode()),
        ("calibration.cache", lambda v: f"TRT-EntropyCalibration\ninput: 3c0{v}\n".encode()),
        ("model_data.cc", lambda v: f"unsigned char model[] = {{0x1c, 0x0{v}}};".encode()),
        ("words.json", lambda v: json.dumps([{"word": "a", "timestamp": v}]).encode()),
        ("broken.json", lambda v: f'{{"scale": {v},}}'.encode()),
    ],
)
def test_numbers_that_look_like_text_count(name, content):
    for folder, value in (("a", 1), ("same", 1), ("b", 2), ("without", None)):
        model(folder)
        if value:
            Path(folder, name).write_bytes(content(value))
    assert not not_matching("a", "same")
    assert not_matching("a", "b") and not_matching("a", "without")


def test_a_file_that_is_too_small_to_be_the_model_is_no_copy():
    model("a")
    save_file({"w": normal(100)}, "a/model.safetensors")
    write_onnx("a/model.onnx", {"head": normal(5)})
    assert not_matching("a", "a/model.safetensors") == {"model.onnx.head"}


def test_a_damaged_file_beside_a_model_fails_until_it_is_excluded():
    model("a")
    Path("a/head.safetensors").write_bytes(Path("a/model.safetensors").read_bytes()[:-1])
    Path("a/pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(tm.Error, match=r"head\.safetensors: cut short"):
        not_matching("a", "a")
    assert not not_matching("a", "a", exclude="head.safetensors")


@pytest.mark.parametrize(
    ("index", "shard"),
    [
        ("model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"),
        ("model.safetensors.index.fp16.json", "model-0000{}-of-00002.fp16.safetensors"),
        ("model.fp16.safetensors.index.json", "model.fp16-0000{}-of-00002.safetensors"),
        (None, "model.fp16-0000{}-of-00002.safetensors"),
    ],
)
def test_a_variant_is_read_once_under_the_models_keys(index, shard):
    os.makedirs("pipeline/unet")
    Path("pipeline/unet/config.json").write_text("{}")
    shard_of = {key: shard.format(number) for number, key in enumerate(WEIGHTS, 1)}
    for key, name in shard_of.items():
        save_file({key: WEIGHTS[key]}, f"pipeline/unet/{name}")
    if index:
        Path("pipeline/unet", index).write_text(json.dumps({"weight_map": shard_of}))
    tm.assert_equal(tm.load("pipeline"), {"unet": WEIGHTS})
    model("pipeline/unet")
    tm.assert_equal(tm.load("pipeline"), {"unet": WEIGHTS})


@pytest.mark.parametrize("indexed", [True, False])
def test_a_single_file_beside_shards_is_an_error(indexed):
    model("a")
    index = Path("a/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": dict.fromkeys(WEIGHTS, "model.safetensors")}))
    tm.assert_equal(tm.load("a"), WEIGHTS)
    model("a", shard := "model-00001-of-00001.safetensors")
    index.write_text(json.dumps({"weight_map": dict.fromkeys(WEIGHTS, shard)}))
    if not indexed:
        index.unlink()
    refused("a", "left from an earlier save")


def test_auxiliary_files_keep_the_values_that_they_had_at_load():
    model("a")
    add("a/optimizer.pt", 1, "step")
    before = tm.load("a")
    add("new/optimizer.pt", 2, "step")
    os.replace("new/optimizer.pt", "a/optimizer.pt")
    assert not_matching(before, "a") == {"optimizer.pt.step"}


def test_a_plain_folder_compares_what_it_cannot_parse():
    for folder, value in (("a", 1), ("b", 2)):
        for name in ("w.pt", "net.engine", "loss.csv"):
            add(f"{folder}/{name}", value, "w")
        Path(folder, "log.csv").write_text(f"step,loss\n1,{value}\n")
        Path(folder, "scales.json").write_text(json.dumps({"k": [0.5, value]}))
        Path(folder, "notes.txt").write_text(f"run {value}")
    assert not_matching("a", "b") == {"w", "net.engine", "loss", "log.csv", "scales.k"}


@pytest.mark.parametrize("name", ["original/head.safetensors", "onnx/head.onnx"])
def test_a_folder_that_is_too_small_to_hold_the_model_is_no_copy(name):
    model("a")
    save_file({"w": normal(100)}, "a/model.safetensors")
    add(f"a/{name}", 1, "w")
    assert not_matching("a", "a/model.safetensors") == {name.partition("/")[0] + ".head.w"}


def test_text_is_compared_without_its_bom_and_line_ends():
    texts = {"a": "k,v\n0.5,2\n", "b": "\ufeffk,v\r\n0.5,2\r\n", "c": "\ufeffk,v\n0.5,2"}
    for folder, text in texts.items():
        model(folder)
        Path(folder, "scales.csv").write_bytes(text.encode())
    assert not not_matching("a", "b") | not_matching("a", "c")


def test_text_without_a_digit_is_compared_if_both_sides_have_it():
    for folder, labels in (("a", "cat\ndog\n"), ("b", "dog\ncat\n")):
        model(folder)
        Path(folder, "labels.txt").write_text(labels)
    assert not_matching("a", "b") == {"labels.txt"} and not not_matching("a", WEIGHTS)


def test_what_a_name_leaves_out_may_differ_or_be_absent():
    names = ["README.md", "LICENSE", "Notice.txt", "modeling.py", "run.sh", "requirements.txt"]
    names += ["train.log", "trainer_state.json", "eval_results.json", "wandb/run/files/a.json"]
    names += [".gitattributes", ".github/ci.yml", "checklist.chk", "latest"]
    for folder, value in (("a", 1), ("b", 2)):
        model(folder)
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(json.dumps({"value": value}))
    assert not not_matching("a", "b") | not_matching("a", WEIGHTS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out.log", "1 2\n3 {}\n"),
        ("notes.txt", "1 2\n{}\n"),
        ("out.log", "[[1. 2.]\n [3. {}.]]\n"),
        ("scales.json", '{{"scale": "0.{}"}}'),
        ("scales.json", '{{"scales": ["1", "{}"]}}'),
        ("scales.yaml", "#" * 2**20 + "\nscale: {}"),
    ],
    ids=range(6),
)
def test_numbers_may_not_change_or_be_lost_in_any_file(name, text):
    for folder, value in (("a", 1), ("same", 1), ("b", 2)):
        model(folder)
        Path(folder, name).write_text(text.format(value))
    assert not not_matching("a", "same")
    assert not_matching("a", "b") and not_matching("a", WEIGHTS)


def test_a_data_set_is_compared_as_one_file():
    for folder, value in (("a", 1), ("b", 2)):
        model(folder)
        Path(folder, "train.json").write_text(json.dumps([{"id": value}] * 30_000))
    assert not_matching("a", "b") == {"train.json"}


def test_a_file_of_values_loses_none_but_may_be_written_at_another_time():
    for folder, stated in (("a", {"k": 1, "v": 2}), ("same", {"v": 2.0, "k": 1}), ("b", {"k": 1})):
        model(folder)
        stamps = {"timestamp": len(folder), "torch_version": folder, "source_path": folder}
        Path(folder, "scales.json").write_text(json.dumps(stated | stamps))
    assert not not_matching("a", "same")
    assert not_matching("a", "b") == {"scales.json.v"}


@pytest.mark.parametrize("name", ["model.pte", "model.data", "model.onnx", "onnx/model.onnx"])
def test_an_unreadable_copy_must_be_large_enough_to_hold_the_model(name):
    model("a")
    save_file({"w": normal(4000)}, "a/model.safetensors")
    Path("a", name).parent.mkdir(exist_ok=True)
    for size, is_copy in ((100, False), (4000, True)):
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize {size}\n"
        for content in (bytes(size), pointer.encode()):
            Path("a", name).write_bytes(content)
            assert bool(not_matching("a", "a/model.safetensors")) != is_copy


def test_the_files_of_one_copy_count_together():
    model("a")
    save_file({"w": normal(4000)}, "a/model.safetensors")
    Path("a/openvino_model.xml").write_text('<?xml version="1.0"?>\n<net version="11"></net>')
    Path("a/openvino_model.bin").write_bytes(bytes(4000))
    Path("a/pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "absent.bin"}}')
    for rank in range(8):
        torch.save({"w": torch.ones(500)}, f"a/consolidated.0{rank}.pth")
    assert not not_matching("a", "a/model.safetensors")
