"""Compare real conversions with their originals. Downloads about 500 MB from Hugging Face.

    python benchmarks/real_checkpoints.py

Prints one row for each check, and exits with 1 if any tensor got the wrong verdict.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import gguf
import onnx
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import tensormatch as tm

LAYER = "encoder.layer.2.attention.self"
MINILM = {"exclude": ["pooler.*", "*position_ids"], "ignore_unexpected": True}


def swap_query_and_key(source, target):
    model = onnx.load(source)
    scope = "/encoder/layer.2/attention/self"
    query, key = (
        next(n for n in model.graph.node if n.name == f"{scope}/{name}/MatMul")
        for name in ("query", "key")
    )
    query.input[1], key.input[1] = key.input[1], query.input[1]
    onnx.save(model, target)
    return target


def write_q8_0(weights, config, target, *, reorder=True, zeroed=None):
    """What llama.cpp's converter does to a Llama model, with two mistakes on request."""
    layers = config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, tensor in load_file(weights).items():
        values, name = tensor.float().numpy(), names.get_name(key, (".weight",))
        if reorder and (count := heads.get(key.split(".")[-2])):
            halves = values.reshape(count, 2, -1, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if key == zeroed:
            values[100:104] = 0
        kind = gguf.GGMLQuantizationType["Q8_0" if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def check(label, actual, expected, matching, differing=(), **options):
    start = time.perf_counter()
    report = tm.compare(tm.load(actual), tm.load(expected), **options)
    seconds = time.perf_counter() - start
    entries = report.to_dict()["entries"]
    matched = sum(entry["status"] == "match" for entry in entries)
    differ = {entry["path"] for entry in entries if entry["status"] in ("differs", "missing")}
    right = (matched, differ, report.ok) == (matching, set(differing), not differing)
    print(f"| {label} | {matched} | {len(differ)} | {'yes' if right else 'NO'} | {seconds:.2f} s |")
    if not right:
        print(report, file=sys.stderr)
    return right


def checks(scratch):
    original = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    exported, int8 = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")
        for name in ("model", "model_quantized")
    )
    yield check("MiniLM, ONNX", exported, original, 101, **MINILM)
    yield check("MiniLM, ONNX int8", int8, original, 101, check_dtype=False, **MINILM)
    swapped = swap_query_and_key(exported, scratch / "swapped.onnx")
    pair = [f"{LAYER}.{name}.weight" for name in ("query", "key")]
    yield check("MiniLM, ONNX, query and key swapped", swapped, original, 99, pair, **MINILM)

    weights, config = (
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
        for name in ("model.safetensors", "config.json")
    )
    config, folder = json.loads(Path(config).read_text()), Path(weights).parent
    attention = [f"model.layers.{n}.self_attn.{p}_proj.weight" for n in range(30) for p in "qk"]
    zeroed = "model.layers.7.mlp.up_proj.weight"
    for label, mistake, differing in (
        ("", {}, []),
        (", four rows zeroed", {"zeroed": zeroed}, [zeroed]),
        (", query and key rows not reordered", {"reorder": False}, attention),
    ):
        port = write_q8_0(weights, config, scratch / "model.gguf", **mistake)
        matching = 272 - len(differing)
        yield check(f"SmolLM2, Q8_0{label}", port, folder, matching, differing, check_dtype=False)


if __name__ == "__main__":
    print("| Conversion | Match | Differ | As it should be | Time |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        results = list(checks(Path(folder)))
    sys.exit(not all(results))
