"""Checks GGUF's conventions against llama.cpp's own converter, on tiny models with random weights.

    python benchmarks/gguf_families.py PATH/TO/llama.cpp [MODEL_TYPE...]

Each model of Transformers is converted without a tokenizer and compared with its original. Then
each of the file's tensors and settings is changed in turn.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 96,
    "max_position_embeddings": 256,
    "sliding_window": 128,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 1),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_experts_per_tok"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 32),
}
"""Each model takes those of these that its config has."""
LATENT = {"num_key_value_heads": 4, "head_dim": None, "kv_lora_rank": 32, "q_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
STATE_SPACE = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8}
DELTA = {"linear_key_head_dim": 8, "linear_num_key_heads": 2, "linear_value_head_dim": 16}
DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 128}
LLAMA3 |= {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "long_factor": [2.1] * 8, "short_factor": [1.1] * 8}
PLAIN = """afmoe apertus arcee bloom cohere ernie4_5 exaone4 exaone_moe falcon_mamba gemma gemma2
    glm4 glm4_moe gpt_bigcode gpt_oss granite granitemoe hunyuan_v1_dense mamba mistral mixtral
    nemotron olmo olmo2 olmo3 olmoe phi qwen2 qwen2_moe qwen3 qwen3_moe seed_oss
    smollm3 stablelm starcoder2"""
MODELS = {kind: {} for kind in PLAIN.split()} | {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "gpt2": {"n_ctx": 256},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2, "head_dim": None},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "llama4_text": {"intermediate_size_mlp": 96},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": STATE_SPACE | {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": DELTA,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA,
}


def convert(checkout, folder, kinds):
    """Runs in a process of its own, since the converter needs its checkout's ``gguf`` package."""
    sys.path[:0] = [os.path.join(checkout, "gguf-py"), checkout]
    import conversion
    import gguf
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    for kind in kinds:
        defaults = AutoConfig.for_model(kind)
        sizes = {key: size for key, size in COMMON.items() if hasattr(defaults, key)} | MODELS[kind]
        stated = {key: size for key, size in sizes.items() if size is not None}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **stated))
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.3)
        model.bfloat16().save_pretrained(folder / kind)
        converter = conversion.get_model_class(type(model).__name__)
        converter.set_vocab, converter.no_mtp = lambda _: None, True
        converter(folder / kind, gguf.LlamaFileType.MOSTLY_F16, folder / f"{kind}.gguf").write()


def check(folder, kind):
    """Print a row of the table. Returns whether the right file passed and no wrong tensor did."""
    import tensormatch as tm

    converted, original = tm.load(folder / f"{kind}.gguf"), tm.load(folder / kind)
    options = {"close": False, "check_dtype": False}
    report = tm.compare(converted, original, **options)
    tensors, metadata = {key: converted[key].array for key in converted}, converted.metadata

    def fails(tensors, metadata):
        return not tm.all_close(tm.TensorMap(tensors, metadata=metadata), original, **options)

    caught = [fails(tensors | {key: damaged(tensors[key])}, metadata) for key in tensors]
    prefix = metadata["general.architecture"] + "."
    keys = [key for key in metadata if key.startswith((prefix, "xielu."))]
    unseen = [key for key in keys if not fails(tensors, metadata | {key: changed(metadata[key])})]
    named = [f"`{key.removeprefix(prefix)}`" for key in unseen]
    cells = [kind, "yes" if report.ok else "NO", f"{sum(caught)} of {len(caught)}"]
    cells += [f"{len(keys) - len(unseen)} of {len(keys)}", ", ".join(named)]
    print(f"| {' | '.join(cells)} |")
    if not report.ok:
        print(report, file=sys.stderr)
    return report.ok and all(caught)


def damaged(values):
    """The values with the last one a percent off."""
    values = values.copy()
    values.flat[-1] = values.flat[-1] * 1.01 or 1
    return values


def changed(text):
    try:
        value = json.loads(text.lower())
    except ValueError:
        return "yarn" if text == "linear" else "linear"
    return json.dumps([*map(doubled, value)] if isinstance(value, list) else doubled(value))


def doubled(value):
    return not value if isinstance(value, bool) else value * 2 or 1


def main(checkout, *kinds):
    kinds = kinds or list(MODELS)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--convert", checkout, folder, *kinds]
        subprocess.run(command, check=True)
        print("| Model | Passes | Changed tensors caught | Changed settings caught | Not caught |")
        print("|---|---|---|---|---|")
        results = [check(Path(folder), kind) for kind in kinds]
    return not all(results)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--convert":
        convert(sys.argv[2], Path(sys.argv[3]), sys.argv[4:])
    else:
        sys.exit(main(*sys.argv[1:]))
