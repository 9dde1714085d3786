"""Finds a bug in a kernel and a mistake in a checkpoint's conversion, with NumPy alone."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensormatch as tm

TILE = 32
LAYERS = 6
RANKS = 2


def softmax(x):
    """The reference: plain and trusted."""
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def tiled_softmax(x, padding):
    """The kernel, which loads whole tiles and fills the rest of the last one with ``padding``."""
    columns = x.shape[1]
    tiles = np.pad(x.astype(np.float32), [(0, 0), (0, -columns % TILE)], constant_values=padding)
    return softmax(tiles)[:, :columns].astype(x.dtype)


def check_softmax(padding):
    return tm.check_kernel(
        lambda x: tiled_softmax(x, padding),
        softmax,
        inputs={"x": "R N"},
        sizes={"R": 8, "N": 128},
        dtype="float16",
        backend="numpy",
        names="row column",
    )


def show_a_kernel():
    print("1. A softmax pads its last tile with 0. That is right at 128 columns, its usual size.\n")
    try:
        check_softmax(padding=0)
    except tm.MismatchError as error:
        print(error)
    else:
        sys.exit("the check passed, but this kernel is wrong")
    print("\n2. The same kernel, once it pads with -inf.\n")
    print(check_softmax(padding=-np.inf))


def original_weights():
    random = np.random.default_rng(0)
    shapes = {"q_proj": (128, 128), "k_proj": (32, 128), "v_proj": (32, 128), "o_proj": (128, 128)}
    return {
        f"layers.{layer}.{name}": random.normal(0, 0.02, shape).astype(np.float32)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }


def convert(weights):
    """Rename, fuse, shard and cast the weights, with key and value swapped in layer 4."""
    converted = {}
    for rank, layer in np.ndindex(RANKS, LAYERS):
        source, target = f"layers.{layer}", f"rank{rank}.blocks.{layer}"
        order = "qvk" if layer == 4 else "qkv"
        parts = [np.split(weights[f"{source}.{name}_proj"], RANKS)[rank] for name in order]
        converted[f"{target}.qkv"] = np.concatenate(parts)
        converted[f"{target}.out"] = np.split(weights[f"{source}.o_proj"], RANKS, axis=1)[rank]
    return {key: value.astype(np.float16) for key, value in converted.items()}


def show_a_conversion():
    print("\n3. A converter renames, fuses, shards and casts a checkpoint. One layer is wrong.\n")
    arguments = ["map", "port.safetensors", "original.safetensors", "--ignore-dtype"]
    with tempfile.TemporaryDirectory() as folder:
        weights = original_weights()
        tm.save(weights, Path(folder, "original.safetensors"))
        tm.save(convert(weights), Path(folder, "port.safetensors"))
        print("$ tensormatch", *arguments, flush=True)
        result = subprocess.run([sys.executable, "-m", "tensormatch", *arguments], cwd=folder)
    if result.returncode != 1:
        sys.exit(f"the command exited with {result.returncode}, but this conversion is wrong")


if __name__ == "__main__":
    show_a_kernel()
    show_a_conversion()
