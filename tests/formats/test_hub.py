"""``hf://`` addresses, against a cache that the tests lay out. Nothing is downloaded."""

import os
import sys
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.utils
import pytest
import torch
from formats.writers import normal, not_matching

import tensormatch as tm
from tensormatch.cli import main

OLD, NEW = {"w": normal(3)}, {"w": normal(3, seed=1)}


@pytest.fixture(autouse=True)
def cache(in_empty_folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.path.abspath("cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    root = Path("cache/models--owner--model")
    (root / "blobs").mkdir(parents=True)
    for revision, commit, weights in (("main", "a" * 40, NEW), ("refs/pr/1", "b" * 40, OLD)):
        (root / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        (root / "refs" / revision).write_text(commit)
        tm.save(weights, f"{root}/snapshots/{commit}/model.safetensors")
        snapshot = root / "snapshots" / commit
        (snapshot / "config.json").write_text("{}")
        (snapshot / "model.safetensors").rename(root / "blobs" / commit)
        (snapshot / "model.safetensors").symlink_to(f"../../blobs/{commit}")


@pytest.mark.parametrize(
    ("address", "weights"),
    [
        ("hf://owner/model", NEW),
        (Path("hf://owner/model/"), NEW),
        ("hf://owner/model/model.safetensors", NEW),
        ("hf://owner/model@refs/pr/1", OLD),
        ("hf://owner/model@refs%2Fpr%2F1/model.safetensors", OLD),
        ("hf://owner/model@" + "b" * 40, OLD),
    ],
)
def test_addresses(address, weights):
    assert not not_matching(tm.load(address), weights)
    assert tm.load(address).metadata["path"] == str(address)


@pytest.mark.parametrize(("revision", "code"), [("main", 0), ("refs/pr/1", 1), ("absent", 2)])
def test_either_side_of_the_command(revision, code):
    assert main(["diff", "hf://owner/model", f"hf://owner/model@{revision}"]) == code


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://owner/other", "cannot download it"),
        ("hf://owner/model/absent.gguf", "has no 'absent.gguf'"),
        ("hf://owner/model/../../blobs", "has the form"),
        ("hf://", "has the form"),
    ],
)
def test_bad_addresses(address, cause):
    with pytest.raises(tm.Error, match=f"^{address}: [^\n]*{cause}[^\n]*$"):
        tm.load(address)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_only_one_copy_of_the_weights_is_downloaded(weights, monkeypatch):
    wanted = {weights, "config.json", "2_Dense/pytorch_model.bin"}
    held = {*wanted, "pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "original/a.pth"}
    fetched = set()

    def snapshot_download(repository, revision, **patterns):
        for name in huggingface_hub.utils.filter_repo_objects(held, **patterns):
            fetched.add(name)
            Path("snapshot", name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".json"):
                Path("snapshot", name).write_text("{}")
            else:
                (torch.save if name.endswith(".bin") else tm.save)(NEW, f"snapshot/{name}")
        return "snapshot"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert "w" in tm.load("hf://owner/model")
    assert fetched == wanted


def test_a_missing_extra_gives_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(tm.Error, match=r"pip install .*\[hub\]"):
        tm.load("hf://owner/model")
