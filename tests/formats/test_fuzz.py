"""Damaged files give one line of `tm.Error`, or load and can be read: never anything else.

Set ``FUZZ_ROUNDS`` for a longer run.
"""

import argparse
import json
import os
import random
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from formats.writers import normal, write_gguf, write_onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import tensormatch as tm

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
NAMES = [
    "a.safetensors",
    "a.npy",
    "a.npz",
    "packed.npz",
    "a.pt",
    "legacy.pt",
    "a.gguf",
    "a.onnx",
    "a.pb",
    "a.index.json",
]
EXTREMES = [b"\xff" * 8, b"\0" * 4, b"\xff\xff\xff\x7f", b"-1", b"1e9", b"[]", b"null", b"9" * 20]

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::SyntaxWarning"
)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    tensors = {"w": tm.Tensor(normal(2, 3), names="a b"), "i": np.ones(3, ml_dtypes.int4)}
    for name in ("a.safetensors", "a.npz"):
        tm.save(tensors, folder / name)
    np.save(folder / "a.npy", np.zeros((2, 3), [("a", "f4", 2), ("b", "u1")]))
    np.savez_compressed(folder / "packed.npz", w=normal(9, 9), o={"x": normal(2)})
    w = torch.ones(2, 3)
    state = {"w": w.T, "n": [1, 2.0], "np": normal(2), "args": argparse.Namespace(w=w)}
    state |= {"s": w.to_sparse(), "q": torch.quantize_per_tensor(w, 0.1, 0, torch.qint8)}
    torch.save(state, folder / "a.pt")
    torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    write_gguf(folder / "a.gguf", {"w": normal(1, 32), "b": normal(8)}, "llama", "Q8_0")
    nodes = [
        make_node("DequantizeLinear", ["onnx::q", "s"], ["w"]),
        make_node("MatMul", ["x", "w"], ["y"], "/fc/MatMul"),
    ]
    write_onnx(folder / "a.onnx", {"onnx::q": np.ones((2, 520), "i1"), "s": normal(1)}, nodes)
    (folder / "a.pb").write_bytes(from_array(normal(2, 3)).SerializeToString())
    (folder / "a.index.json").write_text(json.dumps({"weight_map": {"w": "a.safetensors"}}))
    with h5py.File(folder / "a.h5", "w") as file:
        file["w"] = normal(3)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def damage(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(content))
        patch = rng.choice(
            [rng.randbytes(1), bytes([content[at] ^ 1 << rng.randrange(8)]), rng.choice(EXTREMES)]
        )
        content[at : at + rng.choice([len(patch)] * 5 + [0, 1])] = patch
    return content


def read_all(name):
    """The message, if the file is refused."""
    try:
        for view in tm.load(name).views().values():
            for each in filter(None, (view, view.quantization and view.quantization.max_error)):
                box = tuple(slice(max(size - 50, 0), size) for size in each.shape)
                assert each.values(box).shape == tuple(min(size, 50) for size in each.shape)
    except tm.Error as error:
        assert str(error).isprintable() and str(error).startswith(("a.", name)), str(error)
        return str(error)
    return None


@pytest.mark.parametrize("name", NAMES)
def test_random_damage(name, samples):
    Path("a.safetensors").write_bytes(samples["a.safetensors"])
    Path(name).write_bytes(samples[name])
    assert read_all(name) is None
    rng, refusals = random.Random(name), 0
    for _ in range(ROUNDS):
        os.remove(name)
        Path(name).write_bytes(damage(samples[name], rng))
        refusals += read_all(name) is not None
    assert refusals


@pytest.mark.parametrize("name", [*NAMES, "a.h5"])
def test_a_file_cut_anywhere_is_refused(name, samples):
    Path("a.safetensors").write_bytes(samples["a.safetensors"])
    content = samples[name]
    for length in range(0, len(content), max(len(content) * 2 // ROUNDS, 1)):
        Path(name).unlink(missing_ok=True)
        Path(name).write_bytes(content[:length])
        assert read_all(name), length
