"""Each step of llama.cpp's converter, against a conversion in NumPy, right and without the step.

``benchmarks/gguf_families.py`` runs the converter itself.
"""

import json
import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
from formats.writers import normal
from pairing.conventions.models import LLAMA, diff, failures, write_folder, write_model

import tensormatch as tm
from tensormatch.check.comparison import Comparison
from tensormatch.check.options import DEFAULTS
from tensormatch.pairing.conventions.gguf.families import FAMILIES

CONFIG = {key: LLAMA[key] for key in LLAMA if key not in ("hidden_act", "model_type")} | {
    "qk_nope_head_dim": 6,
    "v_head_dim": 2,
    "n_groups": 2,
    "num_local_experts": 2,
    "linear_key_head_dim": 2,
    "linear_value_head_dim": 3,
    "linear_num_value_heads": 4,
    "key_multiplier": 0.3,
    "attention_in_multiplier": 1.7,
}
LAYER = "model.layers.0."


def interleaved(rows, heads):
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def grouped(rows, groups, *sizes):
    """The parts of rows that repeat in groups."""
    parts = np.split(rows.reshape(groups, sum(sizes), -1), np.cumsum(sizes)[:-1], 1)
    return [part.reshape(-1, *rows.shape[1:]) for part in parts]


def separated(query, key, value):
    return {"attn_q": interleaved(query, 4), "attn_k": interleaved(key, 2), "attn_v": value}


def latent(rows):
    key, value = np.split(rows.reshape(4, 8, 32), [6], 1)
    return {"attn_k_b": key.swapaxes(1, 2), "attn_v_b": value}


def experts(gate, up):
    return {"ffn_gate_exps": gate, "ffn_up_exps": up}


def delta(rows):
    *inputs, gate = grouped(rows, 2, 2, 2, 6, 6)
    return {"attn_qkv": np.concatenate(inputs), "attn_gate": gate}


STEPS = [
    ("mistral3", "self_attn.k_proj.weight", (16, 32), lambda w: {"attn_k": interleaved(w, 2)}),
    ("deci", "self_attn.q_proj.weight", (16, 32), lambda w: {"attn_q": interleaved(w, 2)}),
    ("gemma2", "input_layernorm.weight", (32,), lambda w: {"attn_norm": w + 1}),
    ("qwen3next", "linear_attn.norm.weight", (32,), lambda w: {"ssm_norm": w}),
    ("gpt2", "h.0.attn.c_proj.weight", (32, 32), lambda w: {"attn_output": w.T}),
    (
        "gptneox",
        "gpt_neox.layers.0.attention.query_key_value.weight",
        (96, 32),
        lambda w: {"attn_qkv": np.concatenate(grouped(w, 4, 8, 8, 8))},
    ),
    (
        "falcon",
        "transformer.h.0.self_attention.query_key_value.weight",
        (64, 32),
        lambda w: {"attn_qkv": np.concatenate(grouped(w, 2, 16, 8, 8))},
    ),
    ("internlm2", "attention.wqkv.weight", (64, 32), lambda w: separated(*grouped(w, 2, 16, 8, 8))),
    ("baichuan", "self_attn.W_pack.weight", (64, 32), lambda w: separated(*np.split(w, [32, 48]))),
    ("deepseek2", "self_attn.kv_b_proj.weight", (32, 32), latent),
    ("deepseek2", "self_attn.kv_b_proj.weight", (32, 32), lambda w: {"attn_kv_b": w}),
    ("qwen3moe", "mlp.experts.gate_up_proj", (2, 8, 32), lambda w: experts(w[:, :4], w[:, 4:])),
    ("qwen3moe", "mlp.experts.gate_up_proj", (2, 8, 32), lambda w: {"ffn_gate_up_exps": w}),
    (
        "gpt-oss",
        "mlp.experts.gate_up_proj",
        (2, 32, 8),
        lambda w: experts(w.swapaxes(1, 2)[:, ::2], w.swapaxes(1, 2)[:, 1::2]),
    ),
    (
        "granitemoe",
        "shared_mlp.input_linear.weight",
        (8, 32),
        lambda w: {"ffn_gate_shexp": w[:4], "ffn_up_shexp": w[4:]},
    ),
    ("jamba", "mamba.conv1d.weight", (8, 1, 32), lambda w: {"ssm_conv1d": w[:, 0]}),
    ("mamba2", "mixer.norm.weight", (64,), lambda w: {"ssm_norm": w.reshape(2, 32)}),
    (
        "falcon-h1",
        "self_attn.k_proj.weight",
        (16, 32),
        lambda w: {"attn_k": w * np.float32(0.3) * np.float32(1.7)},
    ),
    ("qwen3next", "linear_attn.in_proj_qkvz.weight", (32, 32), delta),
    (
        "qwen35",
        "linear_attn.in_proj_z.weight",
        (12, 32),
        lambda w: {"attn_gate": w.reshape(2, 2, 3, 32).swapaxes(0, 1).reshape(12, 32)},
    ),
]


@pytest.mark.parametrize(("architecture", "key", "shape", "convert"), STEPS)
def test_a_step_passes_and_any_other_order_does_not(architecture, key, shape, convert):
    weight = normal(*shape)
    write_folder("e", CONFIG, {key if ".0." in key else LAYER + key: weight})
    right = {f"blk.0.{name}.weight": values for name, values in convert(weight).items()}
    is_quantizable = all(values.shape[-1] % 32 == 0 for values in right.values())
    for kind in (None, "Q8_0") if is_quantizable else (None,):
        write_model("a.gguf", architecture, right, kind=kind)
        assert diff("a.gguf", "e").ok and diff("e", "a.gguf").ok
        for name, values in right.items():
            write_model("b.gguf", architecture, right | {name: np.roll(values, 1, 0)}, kind=kind)
            assert 1 <= len(failures("b.gguf", "e")) <= 2
    pairing = Comparison(tm.load("a.gguf"), tm.load("e"), DEFAULTS).pairing
    for view in pairing.expected.values():  # A cluster's workers get the views.
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(view)).read(), view.read())


def test_every_architecture_is_one_of_the_gguf_package():
    assert set(FAMILIES) <= set(gguf.MODEL_ARCH_NAMES.values())


def test_the_decay_may_be_a_few_ulp_off():
    logs = normal(8, 4)
    write_folder("e", {}, {"backbone.layers.0.mixer.A_log": logs})
    for steps, is_right in ((0, True), (2, True), (64, False)):
        stored = (-np.exp(logs)).view(np.int32) + steps
        write_model("a.gguf", "mamba", {"blk.0.ssm_a": stored.view(np.float32)})
        assert diff("a.gguf", "e").ok == is_right


def test_a_norm_of_float16_is_added_to_in_float16():
    norm = normal(32).astype(np.float16)
    write_model("a.gguf", "gemma", {"output_norm.weight": norm + 1})
    assert diff("a.gguf", {"model.norm.weight": norm}).ok


def test_head_counts_come_from_the_original():
    query = normal(32, 32)
    write_folder("e", CONFIG, {LAYER + "self_attn.q_proj.weight": query})
    wrong = {"blk.0.attn_q.weight": interleaved(query, 8)}
    write_model("a.gguf", "llama", wrong, {"attention.head_count": 8})
    assert failures("a.gguf", "e", exclude="config") == {LAYER + "self_attn.q_proj.weight"}


def test_a_step_that_cannot_be_applied_does_not_pass():
    query = normal(32, 32)
    write_model("a.gguf", "llama", {"blk.0.attn_q.weight": query})
    report = diff("a.gguf", {LAYER + "self_attn.q_proj.weight": query})
    assert not report.ok and "no number for num_attention_heads" in str(report)


def test_an_unknown_architecture_says_so():
    write_model("a.gguf", "rwkv7", {"token_embd.weight": normal(4, 4)})
    report = diff("a.gguf", {"model.embeddings.weight": normal(4, 4)})
    assert not report.ok and "does not know how the GGUF architecture 'rwkv7'" in str(report)


def test_fused_projections_and_stacks():
    query, key, value, first, second = (normal(n, 32, seed=n) for n in (32, 16, 16, 4, 4))
    value, second = -value, -second
    original = {
        **{
            f"{LAYER}self_attn.{n}_proj.weight": w
            for n, w in zip("qkv", (query, key, value), strict=True)
        },
        **{
            f"{LAYER}mlp.experts.0.{n}_proj.weight": w for n, w in (("gate", first), ("up", second))
        },
    }
    write_folder("e", CONFIG, original)
    fused = {
        "blk.0.attn_qkv.weight": np.concatenate(list(separated(query, key, value).values())),
        "blk.0.ffn_gate_up_exps.weight": np.concatenate([first, second])[None],
    }
    assert diff(write_model("a.gguf", "llama", fused, kind="Q8_0"), "e").ok
    fused["blk.0.ffn_gate_up_exps.weight"] = np.concatenate([second, first])[None]
    assert failures(write_model("b.gguf", "llama", fused), "e") == set(list(original)[3:])


def llama3_factors(head_dim, theta, factor):
    wavelengths = 2 * np.pi * np.float32(theta) ** (np.arange(0, head_dim, 2, "f4") / head_dim)
    blend = (8192 / wavelengths - 1) / 3
    between = 1 / ((1 - blend) / factor + blend)
    return np.select([wavelengths < 2048, wavelengths > 8192], [1, factor], between)


@pytest.mark.parametrize(
    ("rope", "computed"),
    [
        ({"rope_type": "llama3", "factor": 32}, {"rope_freqs": llama3_factors(128, 5e5, 32)}),
        (
            {"type": "su", "long_factor": [1.5, 2.1], "short_factor": [1, 1.1]},
            {"rope_factors_long": [1.5, 2.1], "rope_factors_short": [1, 1.1]},
        ),
    ],
)
def test_tensors_that_the_converter_computes(rope, computed):
    norm, settings = {"output_norm.weight": normal(4)}, {"rope.freq_base": 5e5}
    config = {"head_dim": 128, "rope_theta": 5e5, "rope_scaling": rope}
    write_folder("e", config, {"model.norm.weight": normal(4)})
    right = {f"{name}.weight": np.array(values) for name, values in computed.items()}
    assert diff(write_model("a.gguf", "llama", norm | right, settings), "e").ok
    assert "give the original's folder" in str(diff("a.gguf", "e/model.safetensors"))
    for wrong in ({}, {name: values * 1.0001 for name, values in right.items()}):
        assert failures(write_model("b.gguf", "llama", norm | wrong, settings), "e") == set(right)


def test_a_tied_output_layer_is_compared_with_the_embedding():
    table = normal(8, 4)
    tied = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], table)
    write_model("a.gguf", "qwen2", {"token_embd.weight": table})
    assert diff("a.gguf", tied).ok
    assert failures("a.gguf", tied | {"lm_head.weight": -table}) == {"lm_head.weight"}
    untied = write_folder("e", {"tie_word_embeddings": False}, tied)
    assert failures("a.gguf", untied) == {"lm_head.weight"}
    for output, wrong in ((table, set()), (-table, {"output.weight"})):
        write_model("b.gguf", "qwen2", {"token_embd.weight": table, "output.weight": output})
        assert failures("b.gguf", {"model.embed_tokens.weight": table}) == wrong


def test_only_what_the_converter_drops_may_be_absent():
    write_model("a.gguf", "qwen2", {"output_norm.weight": normal(4)})
    dropped = [LAYER + "self_attn.rotary_emb.inv_freq", "model.vision_tower.head.weight"]
    lost = LAYER + "self_attn.q_proj.bias"
    keys = ["model.language_model.norm.weight", lost, *dropped]
    report = diff("a.gguf", dict.fromkeys(keys, normal(4)))
    assert [entry.path for entry in report.entries if not entry.ok] == [lost]
    assert list(report.not_compared) == dropped


def test_a_classifier_needs_the_pooler_that_it_reads():
    table, head = normal(8, 4), normal(1, 4)
    stored = {"token_embd.weight": table}
    original = {"bert.embeddings.word_embeddings.weight": table, "bert.pooler.dense.weight": table}
    assert diff(write_model("a.gguf", "bert", stored), original).ok
    write_model("b.gguf", "bert", stored | {"cls.output.weight": head})
    report = diff("b.gguf", original | {"classifier.weight": head})
    assert not report.ok and "scores will differ" in str(report)
    assert diff("b.gguf", original | {"classifier.weight": head}, exclude="bert.pooler").ok


@pytest.mark.parametrize(
    ("architecture", "pooling", "right"),
    [
        ("bert", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "CLS RANK"),
        ("qwen3", {"pooling_mode": "lasttoken"}, "LAST RANK"),
        ("bert", {"pooling_mode": "max"}, "RANK"),
        ("bert", {"pooling_mode": ["cls", "mean"]}, "NONE MEAN CLS LAST RANK"),
        ("neo-bert", {"pooling_mode": "mean"}, "NONE MEAN CLS LAST RANK"),
    ],
)
def test_pooling_faces_the_folders_module(architecture, pooling, right):
    table = {"token_embd.weight": normal(4, 4)}
    Path(write_folder("e", CONFIG, table), "1_Pooling").mkdir()
    Path("e/1_Pooling/config.json").write_text(json.dumps(pooling))
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    Path("e/modules.json").write_text(json.dumps(modules))
    for kind in gguf.PoolingType:
        write_model("a.gguf", architecture, table, {"pooling_type": kind.value})
        wrong = set() if kind.name in right else {"config.pooling_type"}
        assert failures("a.gguf", "e") == failures("e", "a.gguf") == wrong
        assert diff("a.gguf", "e", exclude="config").ok


def test_an_embedding_may_lose_its_padding_but_no_more():
    table = normal(262_208, 2)
    cuts = {(262_208, 262_208): True, (262_144, 262_208): True, (262_143, 262_208): False}
    for (rows, whole), is_right in (cuts | {(262_144, 262_150): False, (390, 400): False}).items():
        write_model("a.gguf", "gemma3", {"token_embd.weight": table[:rows]})
        assert diff("a.gguf", {"model.embed_tokens.weight": table[:whole]}).ok == is_right


def test_parameters_that_become_settings():
    norm, key = normal(4), "model.layers.1.mlp.act_fn.alpha_p"
    original = {"model.norm.weight": norm, key: np.float32([0.75])}
    for name, alphas in (("a.gguf", [0.5, 0.75]), ("b.gguf", [0.75, 0.5]), ("c.gguf", [0.75])):
        write_model(name, "apertus", {"output_norm.weight": norm}, {"xielu.alpha_p": alphas})
    assert diff("a.gguf", original).ok
    assert failures("b.gguf", original) == failures("c.gguf", original) == {key}
    assert failures("b.gguf", "a.gguf") == {"config.xielu.alpha_p"}


def test_jais_scales_its_embedding_and_keeps_its_slopes_as_a_setting():
    table, slopes = normal(8, 4), np.float32([[2**-4], [2**-8], [2**-2]])
    original = {"transformer.wte.weight": table, "transformer.relative_pe.slopes": slopes}
    write_folder("e", {"mup_embeddings_scale": 9.1}, original)
    for scale, bias, wrong in ((9.1, 8.0, []), (1, 4.0, original)):
        tensors = {"token_embd.weight": table * np.float32(scale)}
        write_model("a.gguf", "jais", tensors, {"attention.max_alibi_bias": bias})
        assert failures("a.gguf", "e") == set(wrong)
