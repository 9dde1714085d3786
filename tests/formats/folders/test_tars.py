"""A tar reads as the folder that it holds."""

import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from formats.quantized import quantizers as q
from formats.writers import check_view, normal, not_matching, refused

import tensormatch as tm

WEIGHTS = {"a.w": torch.from_numpy(normal(30, 20)), "b.w": torch.from_numpy(normal(7, seed=1))}


def tar(name, folder="model", arcname=".", **options):
    with tarfile.open(name, "w", **options) as archive:
        archive.add(folder, arcname)
    return name


@pytest.fixture(autouse=True)
def folder(in_empty_folder):
    os.mkdir("model")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_nemo(distributed, format):
    if distributed:
        dcp.save(WEIGHTS, checkpoint_id="model/model_weights", no_dist=True)
    else:
        torch.save(WEIGHTS, "model/model_weights.ckpt")
    Path("model/model_config.yaml").write_text("hidden_size: 20\n")
    Path("model/0123_tokenizer.model").write_bytes(bytes(range(256)))
    views = tm.load(tar("a.nemo", format=format)).views()
    assert list(views) == list(WEIGHTS)
    check_view(views["a.w"], WEIGHTS["a.w"])
    Path("model/model_config.yaml").write_text("hidden_size: 30\n")
    Path("model/mean.txt").write_text("0.5\n")
    differing = not_matching("a.nemo", tar("b.nemo", format=format))
    assert differing == {"model_config.yaml.hidden_size", "mean"}


@pytest.mark.parametrize("arcname", [".", "GGUF", "deep/" + "n" * 120])
def test_a_sharded_model(arcname):
    shards = {key: f"model-0000{at}-of-00002.safetensors" for at, key in enumerate(WEIGHTS, 1)}
    for key, name in shards.items():
        tm.save({key: WEIGHTS[key]}, f"model/{name}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert not not_matching(tar("a.tar", arcname=arcname), WEIGHTS)
    os.remove(f"model/{shards['b.w']}")
    refused(tar("a.tar", arcname=arcname), "model-00002-of-00002.safetensors' is missing")


def test_a_quantized_model_and_a_saved_folder():
    original = q.weights(32, 64)
    q.write_model("model", *q.gptq(original)[:2])
    assert not not_matching(tar("a.tar"), {"fc.weight": original}, check_dtype=False)
    tm.save(WEIGHTS, "saved/")
    assert not not_matching(tar("b.tar", "saved"), WEIGHTS)


def test_links_stay_inside():
    tm.save(WEIGHTS, "model/a.npz")
    os.link("model/a.npz", "model/b.npz")
    os.symlink("a.npz", "model/c.npz")
    assert not not_matching(tar("a.tar"), "model")
    os.symlink("../a.tar", "model/d.npz")
    refused(tar("b.tar"), "links to something outside")


def test_damage_is_an_error():
    for name in "ab":
        tm.save(WEIGHTS, f"model/{name}.safetensors")
    data = Path(tar("a.tar")).read_bytes()
    with tarfile.open("a.tar") as archive:
        last = archive.getmembers()[-1].offset
    for content in (data[:last], data[: last + 2000], data[:last] + b"x" + data[last + 1 :]):
        Path("b.tar").write_bytes(content)
        refused("b.tar", "cut short|damaged")
    with tarfile.open("a.tar", "a") as archive:
        archive.add("model/a.safetensors", "a.safetensors")
    refused("a.tar", "'a.safetensors' is repeated")


def test_a_tar_without_tensors():
    Path("model/README.md").write_text("Nothing here.")
    refused(tar("a.tar"), "holds no tensors")
