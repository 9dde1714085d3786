"""What is no part of the weights is compared if both sides have it, and else only listed."""

import os
from pathlib import Path

import torch
from formats.writers import not_matching

import tensormatch as tm

WEIGHTS = {"w": torch.ones(2)}


def test_text_and_attributes():
    for name, scale in (("a", 1), ("b", 2)):
        weight = torch.ones(2)
        weight.scale = torch.tensor(scale)
        torch.save({"w": weight, "act": name, "same": "x", "bias": None}, f"{name}.pt")
    assert not_matching("a.pt", "b.pt") == {"act", "w.scale"}
    assert not_matching("a.pt", WEIGHTS | {"act": "b", "same": "x", "bias": 1}) == {"act", "bias"}
    report = tm.compare(tm.load("a.pt"), WEIGHTS)
    assert report.ok and set(report.not_compared) == {"act", "same", "bias", "w.scale"}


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
