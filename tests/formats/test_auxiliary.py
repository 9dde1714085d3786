"""Auxiliary values are compared if both sides have them, and otherwise only listed."""

import os
from pathlib import Path

import pytest
import torch
from formats.writers import normal, not_matching, write_gguf

import tensormatch as tm

WEIGHTS = {"w": torch.ones(2)}


def test_text_and_attributes():
    for name, scale in (("a", 1), ("b", 2)):
        weight = torch.ones(2)
        weight.scale = torch.tensor(scale)
        torch.save({"w": weight, "act": name, "same": "x", "bias": None}, f"{name}.pt")
    assert not_matching("a.pt", "b.pt") == {"act", "w@scale"}
    assert not_matching("a.pt", WEIGHTS | {"act": "b", "same": "x", "bias": 1}) == {"act", "bias"}
    report = tm.compare(tm.load("a.pt"), WEIGHTS)
    assert report.ok and set(report.not_compared) == {"act", "same", "bias", "w@scale"}


def test_the_other_checkpoints_in_two_model_folders():
    for name, step in (("a", 1), ("b", 2)):
        os.mkdir(name)
        Path(name, "config.json").write_text("{}")
        Path(name, "plot.png").write_text(name)
        tm.save(WEIGHTS, f"{name}/model.safetensors")
        torch.save({"step": step}, f"{name}/optimizer.pt")
    assert not_matching("a", "b") == {"optimizer.pt.step"}
    assert tm.compare(tm.load("a"), tm.load("b")).not_compared == {"plot.png": "file"}
    assert not not_matching("a", WEIGHTS) | not_matching("a", "b", exclude="optimizer.pt")


@pytest.mark.parametrize(
    ("wrap", "root"),
    [(lambda file: {"model": file}, "model"), (lambda file: [1, {"a": (file,)}], "1.a.0")],
)
def test_a_file_inside_a_container_keeps_its_auxiliary_values(wrap, root):
    for name in "ab":
        torch.save(WEIGHTS | {"act": name}, f"{name}.pt")
    a, b = wrap(tm.load("a.pt")), wrap(tm.load("b.pt"))
    assert not_matching(a, b) == {f"{root}.act"} and not tm.all_close(a, b)
    assert not not_matching(a, b, exclude=f"{root}.act")
    report = tm.compare(a, wrap(WEIGHTS))
    assert report.ok and report.not_compared == {f"{root}.act": "str"}


def test_a_file_inside_a_container_keeps_its_conventions():
    write_gguf("a.gguf", {"token_embd.weight": normal(2, 4)}, "llama")
    original = {"model.embed_tokens.weight": normal(2, 4)}
    actual = {"step": 1, "draft": tm.load("a.gguf"), "drafts": original}
    expected = {"step": 1, "draft": original, "drafts": original}
    for sides in ((actual, expected), (expected, actual)):
        report = tm.compare(*sides)
        assert report.ok and ".draft: 1 tensor renamed by GGUF's name map" in str(report)
    expected["draft"] = {"model.embed_tokens.weight": normal(2, 4, seed=1)}
    assert not_matching(actual, expected) == {"draft.model.embed_tokens.weight"}


def test_spare_is_another_name_for_auxiliary():
    torch.save(WEIGHTS | {"act": "gelu"}, "a.pt")
    assert tm.load("a.pt").spare == {"act": "gelu"}
