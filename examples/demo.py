"""Ports a small checkpoint badly, and lets ``tensormatch diff`` say what went wrong."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensormatch as tm

WIDTH = 256
LAYER = {
    "attn.q_proj.weight": (WIDTH, WIDTH),
    "attn.k_proj.weight": (WIDTH, WIDTH),
    "attn.v_proj.weight": (WIDTH, WIDTH),
    "attn.o_proj.weight": (WIDTH, WIDTH),
    "mlp.up.weight": (1000, WIDTH),
    "mlp.down.weight": (WIDTH, 1000),
    "norm.weight": (WIDTH,),
}


def original():
    rng = np.random.default_rng(0)
    shapes = {"embed.weight": (2000, WIDTH)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(4) for name, shape in LAYER.items()}
    return {name: rng.normal(0, 0.02, shape).astype(np.float32) for name, shape in shapes.items()}


def port(weights):
    """A float16 copy, with four mistakes that converters really make."""
    ported = {name: weight.astype(np.float16) for name, weight in weights.items()}
    ported["layers.0.attn.o_proj.weight"] = ported["layers.0.attn.o_proj.weight"].T
    ported["layers.1.attn.q_proj.weight"] /= 16  # The attention scale, folded in.
    ported["layers.3.mlp.up.weight"][960:] = 0  # The last, partial tile of 64 rows.
    ported["layers.2.mlp.out.weight"] = ported.pop("layers.2.mlp.down.weight")
    return ported


def main():
    with tempfile.TemporaryDirectory() as folder:
        weights = original()
        tm.save(weights, Path(folder, "original.safetensors"))
        tm.save(port(weights), Path(folder, "port.safetensors"))
        arguments = ["diff", "port.safetensors", "original.safetensors", "--ignore-dtype"]
        print("$ tensormatch", *arguments, flush=True)
        result = subprocess.run([sys.executable, "-m", "tensormatch", *arguments], cwd=folder)
    if result.returncode != 1:
        sys.exit(f"the command exited {result.returncode}, but these checkpoints differ")


if __name__ == "__main__":
    main()
