"""The architectures whose conversion is known, by GGUF's name for each.

To add one, read its class in ``conversion/`` of llama.cpp: `Family.steps` mirrors its
``modify_tensors``, and `Family.settings` the unusual parts of its ``set_gguf_parameters``. Names,
stacked experts and the tensors that are computed from RoPE's settings need no entry.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.conventions.gguf import steps
from tensormatch.pairing.conventions.gguf.computed import full_head_dim
from tensormatch.pairing.conventions.gguf.steps import (
    INTERLEAVE,
    MAMBA2,
    SQUEEZE,
    Step,
    decay,
    gate_and_up,
    plus,
    rearranged,
    transposed,
)

Origin = str | Callable[[Config], Any] | None
"""Where one of GGUF's settings comes from: a config's setting by name, a function of the config,
or ``None`` for a placeholder."""


class Family(NamedTuple):
    """What the converter does for one architecture."""

    steps: tuple[Step, ...] = ()
    """A tensor takes the first step whose keys it fits."""
    settings: Mapping[str, Origin] = MappingProxyType({})
    """The settings whose origin is not the one in `metadata.ORIGINS`."""
    activation: str | None = None
    """The activation that llama.cpp always runs for it, if that is known."""


def _placeholders(*keys: str) -> dict[str, Origin]:
    return dict.fromkeys(keys)


_CONTEXT, _WIDTH, _ROTARY = "context_length", "feed_forward_length", "rope.dimension_count"
_HEADS, _KEY_HEADS = "attention.head_count", "attention.head_count_kv"
_HEAD_SIZES = "attention.key_length", "attention.value_length"
_FIXED_WIDTH = _placeholders(_WIDTH)
_FIXED_SIZES = _placeholders(_CONTEXT, _WIDTH)
_UNGROUPED: dict[str, Origin] = {_KEY_HEADS: "num_attention_heads"}
_SIZED_BY_LAYER = _placeholders(_WIDTH, _HEADS, _KEY_HEADS)
_STATE_SPACE = _placeholders(_CONTEXT, _WIDTH, _HEADS)
_KEY_SIZE, _VALUE_SIZE = _HEAD_SIZES
_LATENT: dict[str, Origin] = {
    _KEY_SIZE: lambda c: c.size("qk_nope_head_dim") + c.size("qk_rope_head_dim"),
    _VALUE_SIZE: "v_head_dim",
    "rope.scaling.yarn_log_multiplier": lambda c: 0.1 * c.number("rope.mscale_all_dim"),
}
ABSORBED: dict[str, Origin] = {
    "attention.key_length_mla": _LATENT[_KEY_SIZE],
    _KEY_HEADS: lambda _: 1,
    _KEY_SIZE: lambda c: c.size("kv_lora_rank") + c.size("qk_rope_head_dim"),
    _VALUE_SIZE: "kv_lora_rank",
}
"""A file with the first of these settings runs latent attention as one wide key head."""
_HALF_ROTARY: dict[str, Origin] = {
    _ROTARY: lambda c: int(c.head_dim * c.number("rope.partial_rotary_factor", 0.5))
}
_MINICPM: dict[str, Origin] = {
    "embedding_scale": "scale_emb",
    "residual_scale": lambda c: c.number("scale_depth") / c.size("num_hidden_layers") ** 0.5,
    "logit_scale": lambda c: c.size("hidden_size") / c.size("dim_model_base"),
}
_GEMMA4 = _placeholders(_WIDTH, _KEY_HEADS) | dict.fromkeys((_ROTARY, *_HEAD_SIZES), full_head_dim)
_GRANITE: dict[str, Origin] = {"logit_scale": "logits_scaling"}
_SIGMOID_GATES: dict[str, Origin] = {"expert_gating_func": lambda _: 2}
_PLAIN_EXPERTS: dict[str, Origin] = {"expert_feed_forward_length": "intermediate_size"}
_OLMO: dict[str, Origin] = {"attention.layer_norm_epsilon": lambda _: 1e-5}
_GROK: dict[str, Origin] = {
    "embedding_scale": "embedding_multiplier_scale",
    "logit_scale": "output_multiplier_scale",
    "attention.output_scale": "attn_output_multiplier",
    "attention.temperature_length": "attn_temperature_len",
    "rope.scaling.type": lambda c: "yarn" if c.get("rope_type") in ("yarn", "original") else None,
    "rope.scaling.factor": "scaling_factor",
}


def _scaled_theta(config: Config) -> float:
    """Hunyuan's dynamic RoPE is stored as a larger base."""
    alpha = config.number("rope.alpha", 1) if config.get("rope.rope_type") == "dynamic" else 1
    exponent = config.head_dim / max(config.head_dim - 2, 1)
    return float(config.number("rope.rope_theta") * abs(alpha) ** exponent)


def _falcon_key_heads(config: Config) -> int:
    has_one = config.get("multi_query") and not config.get("new_decoder_architecture")
    return 1 if has_one else config.size("num_key_value_heads")


def _longest_input(config: Config) -> int:
    return config.size("model_max_length", config.get("max_position_embeddings"))


def _positions(config: Config) -> int:
    return config.size("max_position_embeddings") - steps.unused_positions(config)


def _granite_rotary_size(config: Config) -> int:
    return config.size("attn_rotary_emb") if config.get("attn_rotary_emb") else config.head_dim


def _has_rope(config: Config) -> bool | None:
    """Granite's hybrids switch RoPE on with a setting that others use only as a remark."""
    if config.get("model_type") == "bamba":
        return True
    kind = config.in_effect.get("position_embedding_type")
    return None if kind is None else kind.value == "rope"


def _sections_of_qwen35(config: Config) -> list[float]:
    return sections(config) if config.get("rope.mrope_section") else [11, 11, 10, 0]


def sections(config: Config) -> list[float]:
    """M-RoPE's sections, of which GGUF has four."""
    return [*config.numbers("rope.mrope_section"), 0, 0, 0][:4]


def _hunyuan(**more: Origin) -> Family:
    unused = _placeholders(_CONTEXT, "rope.scaling.factor", "rope.scaling.original_context_length")
    return Family(settings=unused | {"rope.freq_base": _scaled_theta} | more)


_NORMS = plus(r"norm\.weight")
_DELTA_NORMS = plus(r"(?<!linear_attn\.)norm\.weight")
_EXPERTS = gate_and_up(r"experts\.gate_up_proj(\.weight)?", "_exps")
_EXPERTS_TRANSPOSED = (
    gate_and_up(r"experts\.gate_up_proj(\.weight)?", "_exps", axis=-1),
    transposed(r"experts\.down_proj(\.weight)?"),
)
_GRANITE_STEPS = (
    INTERLEAVE,
    gate_and_up(r"block_sparse_moe\.input_linear\.weight", "_exps"),
    steps.SHARED_EXPERT,
)
_PLAMO_NORMS = (
    plus(r"post_mixer_norm\.weight", 1 / 5),
    plus(r"post_mlp_norm\.weight", 1 / 5**1.5),
    plus(r"(pre_mixer_|pre_mlp_|mixer\.[qk]_|\.)norm\.weight"),
)
_DBRX_SIZES = {"experts": "num_local_experts"}

_ROWS: dict[str, Family] = {
    # Tensors that are only renamed.
    "qwen2 qwen2vl qwen3 qwen3vl phi3 phimoe olmo2 olmoe seed_oss cohere2": Family(
        activation="silu"
    ),
    "afmoe bailingmoe2 codeshell dream eurobert exaone exaone4 jais2 llada-moe maincoder "
    "minimax-m2 modern-bert orion pangu-embedded plm smallthinker stablelm starcoder2": Family(),
    "apertus": Family(),
    "exaone-moe": Family((_EXPERTS,), activation="silu"),
    "grok": Family(settings=_GROK),
    "command-r": Family(settings={_CONTEXT: _longest_input}, activation="silu"),
    "chatglm": Family(settings=_HALF_ROTARY | _placeholders(_CONTEXT, "rope.freq_base")),
    "glm4moe": Family(settings=_HALF_ROTARY | _SIGMOID_GATES, activation="silu"),
    "hunyuan-dense": _hunyuan(),
    "hunyuan-moe": _hunyuan(expert_shared_feed_forward_length=None, expert_used_count="moe_topk"),
    "minicpm3": Family(settings=_LATENT | {_VALUE_SIZE: None}),
    "mpt qwen": Family(settings=_FIXED_WIDTH),
    "phi2": Family(settings=_FIXED_WIDTH | _UNGROUPED, activation="gelu"),
    "starcoder": Family(settings=_FIXED_WIDTH | {_KEY_HEADS: lambda _: 1}, activation="gelu"),
    "t5 t5encoder": Family(settings=_placeholders(_CONTEXT)),
    # Queries and keys in the order that llama.cpp's RoPE reads.
    "llama llama-embed mistral3 smollm3 deepseek": Family((INTERLEAVE,), activation="silu"),
    "olmo": Family((INTERLEAVE,), _OLMO, "silu"),
    "arcee arctic llada xverse": Family((INTERLEAVE,)),
    "minicpm": Family((INTERLEAVE,), _MINICPM),
    "deci": Family((steps.INTERLEAVE_BY_SIZE,), _SIZED_BY_LAYER),
    "chameleon": Family((INTERLEAVE, steps.HEAD_NORM), activation="silu"),
    "granite granitemoe": Family(_GRANITE_STEPS, _GRANITE, "silu"),
    "glm4": Family((steps.ROTARY_HALVES,), _HALF_ROTARY, "silu"),
    # Norms that add to their weights.
    "gemma gemma2": Family((_NORMS,), activation="gelu"),
    "gemma3 gemma-embedding": Family((_NORMS, steps.UNPAD), activation="gelu"),
    "gemma3n": Family((steps.PAD,), activation="gelu"),
    "gemma4": Family((steps.UNPAD,), _GEMMA4),
    "nemotron": Family((_NORMS,), activation="relu2"),
    "plamo3": Family(_PLAMO_NORMS),
    # Multipliers that are folded into weights.
    "jais": Family((transposed(r"\.c_(attn|fc2?|proj)\.weight"), steps.JAIS_SCALES)),
    # Fused projections.
    "gpt2": Family((transposed(r"\.c_(attn|fc|proj)\.weight"),), _FIXED_WIDTH, "gelu"),
    "gptneox": Family((steps.UNGROUP,), activation="gelu"),
    "bloom": Family((steps.UNGROUP,), _FIXED_SIZES | _UNGROUPED),
    "falcon": Family((steps.UNGROUP,), _FIXED_SIZES | {_KEY_HEADS: _falcon_key_heads}),
    "baichuan bailingmoe": Family((steps.SEPARATE_AND_INTERLEAVE,)),
    "internlm2": Family((steps.SEPARATE_GROUPS,)),
    "ernie4_5 ernie4_5-moe paddleocr": Family(
        (steps.SEPARATE, gate_and_up(r"up_gate_proj\.weight")),
        _placeholders("expert_shared_feed_forward_length"),
    ),
    "openelm": Family((gate_and_up(r"ffn\.proj_1\.weight"),), _SIZED_BY_LAYER),
    "deepseek2 glm-dsa mistral4": Family((steps.LATENT_HALVES, _EXPERTS), _LATENT, "silu"),
    # Experts that the original has already stacked.
    "qwen2moe qwen3moe dots1 rnd1": Family((_EXPERTS,), activation="silu"),
    "qwen3vlmoe": Family(_EXPERTS_TRANSPOSED, activation="silu"),
    "llama4": Family(
        _EXPERTS_TRANSPOSED, _PLAIN_EXPERTS | {_WIDTH: "intermediate_size_mlp"}, "silu"
    ),
    "gpt-oss": Family(
        (
            gate_and_up(r"experts\.gate_up_proj(_bias)?", "_exps", axis=-1, alternating=True),
            transposed(r"experts\.down_proj"),
        ),
        _PLAIN_EXPERTS,
    ),
    "dbrx": Family(
        (
            rearranged(r"mlp\.[vw]1", "(experts f) c -> experts f c", "reshaped", **_DBRX_SIZES),
            rearranged(r"mlp\.w2", "(experts f) c -> experts c f", "transposed", **_DBRX_SIZES),
        )
    ),
    # State spaces, convolutions and linear attention.
    "mamba": Family((SQUEEZE, decay()), _STATE_SPACE | {"ssm.inner_size": "intermediate_size"}),
    "jamba": Family((SQUEEZE, decay())),
    "plamo2": Family((SQUEEZE, decay(), *_PLAMO_NORMS), _placeholders("ssm.group_count")),
    "mamba2": Family(MAMBA2, _STATE_SPACE | {"ssm.time_step_rank": "num_attention_heads"}),
    "falcon-h1": Family((*MAMBA2, steps.MULTIPLY)),
    "granitehybrid": Family(
        (*MAMBA2, *_GRANITE_STEPS),
        _GRANITE | {_ROTARY: _granite_rotary_size, "rope.scaling.finetuned": _has_rope},
    ),
    "nemotron_h nemotron_h_moe": Family((*MAMBA2, INTERLEAVE), _placeholders(_WIDTH, _ROTARY)),
    "lfm2 lfm2moe": Family((SQUEEZE,), _FIXED_WIDTH),
    "qwen3next": Family((SQUEEZE, decay(), _DELTA_NORMS, steps.DELTA_PROJECTIONS, _EXPERTS)),
    "qwen35 qwen35moe": Family(
        (*steps.TILED, _DELTA_NORMS, _EXPERTS), {"rope.dimension_sections": _sections_of_qwen35}
    ),
    # Encoders.
    "bert": Family((steps.POSITIONS,), {_CONTEXT: _positions}),
    "jina-bert-v2 neo-bert nomic-bert": Family((steps.POSITIONS,), _FIXED_SIZES),
}

FAMILIES = {name: family for names, family in _ROWS.items() for name in names.split()}
