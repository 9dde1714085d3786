"""``tensormatch diff --map`` and ``tensormatch map`` against a script that checks one conversion.

    python benchmarks/maps.py [speed] [memory] [real]

``speed``, the default, races new processes on a fused, renamed checkpoint of 1.4 GB in the page
cache. The others run only when named. ``memory`` does the same at 14 GB, for which it writes 28 GB
to the temporary folder. ``real`` downloads two models from Hugging Face, converts them, plants
swaps, and exits with 1 on a wrong verdict.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from files import measure
from timing import compile_package, duration, header, ratio, row

import tensormatch as tm

SCRIPT = """
import re, sys, torch
from safetensors import safe_open
FUSED = {"qkv": ["q_proj", "k_proj", "v_proj"], "gate_up": ["gate_proj", "up_proj"]}
with safe_open(sys.argv[1], "pt") as actual, safe_open(sys.argv[2], "pt") as expected:
    for key in actual.keys():
        source, module = re.sub("^decoder", "model", key), key.split(".")[-2]
        names = FUSED.get(module, [module])
        parts = [expected.get_tensor(source.replace(module, name)) for name in names]
        wanted = torch.cat(parts) if len(parts) > 1 else parts[0]
        torch.testing.assert_close(actual.get_tensor(key), wanted)
"""


def write_pair(folder, layers, hidden, mlp, vocabulary):
    """A Llama's weights and their fused form. All are windows on one pool, to spare memory."""
    size = hidden * max(vocabulary, 2 * mlp) + (1 << 20)
    pool = np.random.default_rng(0).standard_normal(size, np.float32) * 0.02
    pool, starts = pool.astype(ml_dtypes.bfloat16), iter(range(0, 1 << 20, 3))
    actual, expected = {}, {}

    def add(prefix, name, parts, *columns):
        shape = sum(parts.values()), *columns
        tensor = pool[next(starts) :][: np.prod(shape)].reshape(shape)
        actual[f"decoder.{prefix}{name}.weight"] = tensor
        pieces = np.split(tensor, np.cumsum(list(parts.values()))[:-1])
        expected.update(
            zip((f"model.{prefix}{part}.weight" for part in parts), pieces, strict=True)
        )

    for name in ("embed_tokens", "lm_head"):
        add("", name, {name: vocabulary}, hidden)
    for layer in (f"layers.{number}." for number in range(layers)):
        add(layer, "qkv", {"q_proj": hidden, "k_proj": hidden // 4, "v_proj": hidden // 4}, hidden)
        add(layer, "o_proj", {"o_proj": hidden}, hidden)
        add(layer, "gate_up", {"gate_proj": mlp, "up_proj": mlp}, hidden)
        add(layer, "down_proj", {"down_proj": hidden}, mlp)
        for name in ("input_layernorm", "post_attention_layernorm"):
            add(layer, name, {name: hidden})
    paths = folder / "fused.safetensors", folder / "original.safetensors"
    for tensors, path in zip((actual, expected), paths, strict=True):
        tm.save(tensors, path)
    return paths


def race(folder, runs, **sizes):
    paths = write_pair(folder, **sizes)
    command = ["-m", "tensormatch"]
    saved = folder / "map.toml"
    saved.write_bytes(subprocess.check_output([sys.executable, *command, "map", *paths]))
    theirs, their_peak = measure(["-c", SCRIPT, *paths], 0, runs)
    header("Command", "Size", "Time", "Memory", "Script", "Script's memory", "Speedup")
    for name, words in (("diff --map", ["diff", "--map", saved]), ("map", ["map"])):
        ours, peak = measure([*command, *words, *paths], 0, runs)
        cells = [f"`{name}`", f"{paths[0].stat().st_size / 1e9:.1f} GB", duration(ours)]
        memories = [f"{each:,.0f} MiB" for each in (peak, their_peak)]
        row([*cells, memories[0], duration(theirs), memories[1], ratio(theirs, ours)])
    return True


def speed(folder):
    return race(folder, 3, layers=13, hidden=2048, mlp=5632, vocabulary=32000)


def memory(folder):
    return race(folder, 1, layers=31, hidden=4096, mlp=14336, vocabulary=32000)


def to_three_ranks(weights):
    """SmolLM2 as Megatron holds it: fused by groups of heads, with a padded and tied vocabulary."""
    import torch

    table = torch.nn.functional.pad(weights["model.embed_tokens.weight"], (0, 0, 0, 384))
    ranks = {}
    for rank in range(3):

        def part(key, axis=0, rank=rank):
            return weights[f"model.layers.{key}.weight"].chunk(3, axis)[rank]

        own = dict.fromkeys(["embedding.word_embeddings", "output_layer"], table.chunk(3)[rank])
        own["decoder.final_layernorm"] = weights["model.norm.weight"]
        for i in range(30):
            layer = {
                "input_norm": weights[f"model.layers.{i}.input_layernorm.weight"],
                "pre_mlp_norm": weights[f"model.layers.{i}.post_attention_layernorm.weight"],
                "linear_qkv": torch.cat([part(f"{i}.self_attn.{n}_proj") for n in "qkv"]),
                "linear_proj": part(f"{i}.self_attn.o_proj", 1),
                "linear_fc1": torch.cat([part(f"{i}.mlp.{n}_proj") for n in ("gate", "up")]),
                "linear_fc2": part(f"{i}.mlp.down_proj", 1),
            }
            own |= {f"decoder.layers.{i}.{name}": value for name, value in layer.items()}
        ranks |= {f"mp_rank_{rank:02}.{key}.weight": value for key, value in own.items()}
    return ranks


RESNET_NAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc": "classifier.1",
}


def to_transformers(weights):
    for pattern, replacement in RESNET_NAMES.items():
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    return weights


REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        to_three_ranks,
        [
            ("layers.7.self_attn.k_proj", "layers.7.self_attn.v_proj"),
            ("layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"),
            ("layers.29.input_layernorm", "layers.29.post_attention_layernorm"),
            ("layers.11.", "layers.12."),
        ],
    ),
    "timm/resnet18.a1_in1k": (
        to_transformers,
        [
            ("layer1.0.conv1", "layer1.0.conv2"),
            ("layer3.0.conv2", "layer3.1.conv2"),
            ("layer2.1.bn1.running_mean", "layer2.1.bn1.running_var"),
            ("layer4.0.bn2", "layer4.0.downsample.1"),
        ],
    ),
}


def swapped(weights, one, other):
    keys = {key: key.replace(one, other) for key in weights if one in key}
    keys |= {new: old for old, new in keys.items()}
    return {key: weights[keys.get(key, key)] for key in weights}


def real(folder):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    header("Model", "Swapped", "Rules", "`map`", "With the right file's map", "Time of `map`")
    right = True
    for name, (convert, swaps) in REAL.items():
        path = hf_hub_download(name, "model.safetensors")
        weights, original, saved = load_file(path), tm.load(path), None
        for swap in [(), *swaps]:
            tm.save(convert(swapped(weights, *swap) if swap else weights), folder / "a.safetensors")
            port, start = tm.load(folder / "a.safetensors"), time.perf_counter()
            found = tm.infer_map(port, original)
            seconds = time.perf_counter() - start
            saved = found if saved is None else saved
            verdicts = [found.ok, tm.all_equal(port, original, map=saved)]
            right &= verdicts == [not swap] * 2
            cells = [name, " and ".join(swap) or "nothing", len(found.map.rules)]
            row([*cells, *("passes" if ok else "fails" for ok in verdicts), duration(seconds)])
    return right


if __name__ == "__main__":
    compile_package()
    results = []
    for chosen in sys.argv[1:] or ["speed"]:
        with tempfile.TemporaryDirectory() as scratch:
            results.append({"speed": speed, "memory": memory, "real": real}[chosen](Path(scratch)))
        print()
    sys.exit(not all(results))
