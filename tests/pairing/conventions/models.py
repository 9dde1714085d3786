"""Small model folders and GGUF files, and the paths at which `diff` would fail them."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

import tensormatch as tm

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
}


def write_folder(name, config, tensors=None):
    Path(name).mkdir(exist_ok=True, parents=True)
    Path(name, "config.json").write_text(json.dumps(config))
    tensors = tensors or {"w": np.arange(4.0)}
    save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, f"{name}/model.safetensors")
    return name


def write_model(name, architecture, tensors, settings=None, kind=None):
    writer = gguf.GGUFWriter(name, architecture)
    for key, value in (settings or {}).items():
        value_type = gguf.GGUFValueType.get_type(value)
        prefix = "" if key.startswith("xielu.") else f"{architecture}."
        writer.add_key_value(prefix + key, value, value_type)
    for key, values in tensors.items():
        code = gguf.GGMLQuantizationType[kind] if kind and values.ndim > 1 else None
        values = np.ascontiguousarray(values, np.float32)
        writer.add_tensor(key, gguf.quantize(values, code) if code else values, raw_dtype=code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return name


def diff(actual, expected, **options):
    sides = [tm.load(side) if isinstance(side, str) else side for side in (actual, expected)]
    options = {"close": False, "check_dtype": False} | options
    report = tm.compare(*sides, **options)
    assert tm.all_close(*sides, **options) == report.ok
    return report


def failures(actual, expected, **options):
    return {entry.path for entry in diff(actual, expected, **options).entries if not entry.ok}
