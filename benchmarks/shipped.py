"""Speed and memory of ``tensormatch diff`` on quantized and distributed checkpoints.

A quantized checkpoint is raced against a script that dequantizes it with PyTorch and calls
`assert_close`. A distributed one is raced against the same weights in safetensors. All run as new
processes, on files in the page cache. "x10" is the peak memory on ten hard links to each side.

The files take up to 11 GB in the temporary folder. Name some parts to run only those:
``python benchmarks/shipped.py fp8 gptq distributed --gigabytes 0.5``.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from files import measure
from safetensors.torch import load_file, save_file
from timing import compile_package, duration, header, ratio, row
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

SHAPES = {"q": (4096, 4096), "k": (1024, 4096), "up": (14336, 4096), "down": (4096, 14336)}
"""Some of the matrices in one layer of Llama 3 8B."""
RANKS = 8
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

PEER = """
import sys, torch
from pathlib import Path
from safetensors import safe_open

SHIFTS = torch.arange(0, 32, 4, dtype=torch.int32)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).bfloat16()
FP4 = torch.cat([FP4, -FP4])
def nibbles(words, shifts=SHIFTS):
    return (words[..., None] >> shifts & 15).flatten(-2)
def dequantized(part):
{}
for path in sorted(Path(sys.argv[2]).glob("*.safetensors")):
    with safe_open(path, "pt") as source, safe_open(Path(sys.argv[1], path.name), "pt") as file:
        for key in source.keys():
            actual = dequantized(lambda name: file.get_tensor(key.removesuffix("weight") + name))
            torch.testing.assert_close(actual.bfloat16(), source.get_tensor(key), rtol=0, atol=0.03)
"""


def words(codes):
    """Eight codes of four bits to a word, along the last axis."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def int4(weight):
    """Unsigned codes, and their scales in groups of 128."""
    groups = weight.float().view(len(weight), -1, 128)
    scale = (groups.abs().amax(2) / 7.5).bfloat16()
    codes = (groups / scale[..., None]).round().clamp(-8, 7) + 8
    return codes.flatten(1).to(torch.uint8), scale


def fp8(weight):
    blocks = weight.float().view(len(weight) // 128, 128, -1, 128)
    scale = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scale[:, None, :, None]).to(torch.float8_e4m3fn)
    return {"weight": codes.view(weight.shape), "weight_scale_inv": scale}


def compressed(weight):
    codes, scale = int4(weight)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": words(codes), "weight_scale": scale, "weight_shape": shape}


def mxfp4(weight):
    groups = weight.float().view(len(weight), -1, 32)
    exponent = (groups.abs().amax(2) / 6).log2().ceil()
    scaled = groups / exponent.exp2()[..., None]
    codes = torch.bucketize(scaled.abs(), (E2M1[1:] + E2M1[:-1]) / 2) + 8 * (scaled < 0)
    packed = words(codes.flatten(1).to(torch.uint8)).view(torch.uint8)
    return {"weight_packed": packed, "weight_scale": (exponent + 127).to(torch.uint8)}


def gptq(weight):
    codes, scale = int4(weight)
    return {
        "qweight": words(codes).T,
        "qzeros": words(torch.full(scale.T.shape, 7, dtype=torch.uint8)),
        "scales": scale.T.half(),
        "g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // 128,
    }


def awq(weight):
    codes, scale = int4(weight)
    interleaved = codes.view(-1, 8, weight.shape[1])[:, AWQ_ORDER].flatten(0, 1)
    zeros = words(torch.full(scale.T.shape, 8, dtype=torch.uint8))
    return {"qweight": words(interleaved.T), "qzeros": zeros, "scales": scale.T.half()}


def nf4(weight):
    sys.modules["kernels"] = None  # Otherwise bitsandbytes looks for a kernel on the Hub.
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight, quant_type="nf4")
    parts = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    return {"weight": codes, **parts}


def in_groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


LAYOUTS = {
    "fp8": (
        fp8,
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        """
    codes, scale = part("weight"), part("weight_scale_inv")
    blocks = codes.bfloat16().view(len(scale), 128, -1, 128)
    return (blocks * scale.bfloat16()[:, None, :, None]).view(codes.shape)""",
    ),
    "int4": (
        compressed,
        in_groups(num_bits=4, group_size=128),
        """
    codes, scale = nibbles(part("weight_packed")), part("weight_scale")
    return ((codes - 8).view(*scale.shape, -1) * scale[..., None]).flatten(1)""",
    ),
    "mxfp4": (
        mxfp4,
        in_groups(num_bits=4, group_size=32, type="float"),
        """
    codes = nibbles(part("weight_packed").view(torch.int32))
    scale = (part("weight_scale").bfloat16() - 127).exp2()
    return (FP4[codes].view(*scale.shape, -1) * scale[..., None]).flatten(1)""",
    ),
    "gptq": (
        gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        """
    codes, scale, zero = nibbles(part("qweight").T), part("scales").T, nibbles(part("qzeros")).T + 1
    return ((codes.reshape(*scale.shape, -1) - zero[..., None]) * scale[..., None]).flatten(1)""",
    ),
    "awq": (
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        """
    shifts, scale = SHIFTS[[0, 4, 1, 5, 2, 6, 3, 7]], part("scales")
    codes, zero = nibbles(part("qweight"), shifts), nibbles(part("qzeros"), shifts)
    return ((codes.view(len(scale), 128, -1) - zero[:, None]) * scale[:, None]).flatten(0, 1).T""",
    ),
    "nf4": (
        nf4,
        {"quant_method": "bitsandbytes"},
        """
    import json
    state = json.loads(bytes(part("weight.quant_state.bitsandbytes__nf4").tolist()))
    packed, levels = part("weight").int(), part("weight.quant_map").bfloat16()
    values = levels[torch.cat([packed >> 4, packed & 15], 1)].view(-1, 64)
    return (values * part("weight.absmax").bfloat16()[:, None]).view(state["shape"])""",
    ),
}
"""How to quantize a weight, the settings in the config, and how the peer dequantizes."""


def write_model(folder, layer, layers, config):
    """A shard for each copy of ``layer``. Returns the size in bytes."""
    folder.mkdir()
    names = [f"model-{n + 1:05}-of-{layers:05}.safetensors" for n in range(layers)]
    for n, name in enumerate(names):
        save_file({f"layers.{n}.{key}": value for key, value in layer.items()}, folder / name)
    (folder / "config.json").write_text(json.dumps(config))
    return sum((folder / name).stat().st_size for name in names)


def layers_for(layer, gigabytes):
    return max(round(gigabytes * 1e9 / sum(value.nbytes for value in layer.values())), 1)


def diff(actual, expected, *flags, runs=3):
    return measure(["-m", "tensormatch", "diff", actual, expected, *flags], 0, runs)


def peak_at_ten_times(actual, expected, *flags):
    with tempfile.TemporaryDirectory(dir=actual.parent) as scratch:
        sides = Path(scratch, "actual"), Path(scratch, "expected")
        for folder, side in zip((actual, expected), sides, strict=True):
            for copy in range(10):
                shutil.copytree(folder, side / str(copy), copy_function=os.link)
        return diff(*sides, *flags, runs=1)[1]


def race_quantized(root, name, layer, options):
    quantize, settings, dequantize = LAYOUTS[name]
    parts = {
        key.removesuffix("weight") + part: value.contiguous()
        for key, weight in layer.items()
        for part, value in quantize(weight).items()
    }
    layers, actual, expected = layers_for(parts, options.gigabytes), root / name, root / "source"
    size = write_model(actual, parts, layers, {"quantization_config": settings})
    write_model(expected, layer, layers, {})
    ours, peak = diff(actual, expected, "--ignore-dtype")
    theirs, their_peak = measure(["-c", PEER.format(dequantize), actual, expected], 0, 1)
    larger = peak_at_ten_times(actual, expected, "--ignore-dtype") if options.x10 else None
    cells = duration(ours), mib(peak), mib(larger), duration(theirs), mib(their_peak)
    row([f"{name}, {size / 1e9:.1f} GB", *cells, ratio(theirs, ours)])


def save_on_rank(rank, root):
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=RANKS)
    mesh, shards = DeviceMesh("cpu", list(range(RANKS))), (root / "source").glob("*.safetensors")
    weights = {key: value for path in sorted(shards) for key, value in load_file(path).items()}
    for name, axis in (("rows", 0), ("columns", 1), ("rows, safetensors", 0)):
        state = {
            key: DTensor.from_local(
                value.chunk(RANKS, axis)[rank].contiguous(), mesh, [Shard(axis)]
            )
            for key, value in weights.items()
        }
        writer = dcp.FileSystemWriter(root / name)
        if "safetensors" in name:
            writer = dcp.HuggingFaceStorageWriter(str(root / name), save_distributed=True)
        dcp.save(state, storage_writer=writer)
    dist.destroy_process_group()


def race_distributed(root, layer, options):
    layers, source = layers_for(layer, options.gigabytes), root / "source"
    size = write_model(source, layer, layers, {})
    torch.multiprocessing.spawn(save_on_rank, (root,), RANKS)
    plain, _ = diff(shutil.copytree(source, root / "copy"), source, runs=5)
    header(f"{size / 1e9:.1f} GB on {RANKS} ranks", "Time", "Memory", "x10", "Safetensors", "Ratio")
    for name in ("rows", "columns", "rows, safetensors"):
        ours, peak = diff(root / name, source, runs=5)
        larger = peak_at_ten_times(root / name, source) if options.x10 else None
        row([name, duration(ours), mib(peak), mib(larger), duration(plain), ratio(ours, plain)])


def mib(peak):
    return "" if peak is None else f"{peak:,.0f} MiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*LAYOUTS, "distributed"])
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the checkpoint")
    parser.add_argument("--x10", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    compile_package()
    torch.manual_seed(0)
    layer = {
        f"{key}.weight": (torch.randn(shape) * 0.02).bfloat16() for key, shape in SHAPES.items()
    }
    if set(options.parts) & set(LAYOUTS):
        header("Checkpoint", "Time", "Memory", "x10", "PyTorch", "Its memory", "Speedup")
    for name in options.parts:
        with tempfile.TemporaryDirectory() as root:
            if name == "distributed":
                race_distributed(Path(root), layer, options)
            else:
                race_quantized(Path(root), name, layer, options)


if __name__ == "__main__":
    main()
