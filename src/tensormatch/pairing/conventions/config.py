"""`Config`: the settings that decide what a model computes, however a file spells them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.paths import last_key
from tensormatch.pairing.conventions.setting import BOOKKEEPING, Setting, flattened

_SPELLINGS = {
    "hidden_size": "n_embd n_embed d_model dim",
    "intermediate_size": "n_inner d_ff ffn_hidden_size ffn_config.ffn_hidden_size hidden_dim",
    "num_hidden_layers": "n_layer n_layers num_layers",
    "num_attention_heads": "n_head n_heads num_heads",
    "num_key_value_heads": "num_kv_heads n_head_kv n_kv_heads attn_config.kv_n_heads",
    "head_dim": "d_kv",
    "max_position_embeddings": "n_positions max_seq_len",
    "rms_norm_eps": "layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps norm_epsilon",
    "hidden_activation": "hidden_act activation_function",
    "num_local_experts": "num_experts n_routed_experts moe_num_experts ffn_config.moe_num_experts",
    "num_experts_per_tok": "num_experts_per_token top_k_experts moe_k ffn_config.moe_top_k",
    "n_shared_experts": "num_shared_experts moe_num_shared_experts",
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
    "routed_scaling_factor": "route_scale",
    "interleave_moe_layer_step": "moe_layer_interval",
    "shared_expert_intermediate_size": "shared_intermediate_size",
    "scoring_func": "score_function score_func",
    "sliding_window": "local_attention",
    "clip_qkv": "attn_config.clip_qkv",
    "state_size": "d_state mamba_d_state ssm_state_size linear_key_head_dim",
    "conv_kernel": "d_conv mamba_d_conv linear_conv_kernel_dim",
    "n_groups": "mamba_n_groups linear_num_key_heads",
    "time_step_rank": "mamba_dt_rank mamba_n_heads mamba_num_heads linear_num_value_heads",
    "sliding_window_pattern": "_sliding_window_pattern global_attn_every_n_layers",
    "rope.rope_theta": "rope_theta global_rope_theta rotary_emb_base attn_config.rope_theta",
    "rope.rope_type": "rope.type",
    "rope.partial_rotary_factor": "partial_rotary_factor rotary_pct rope_pct",
    "original_max_position_embeddings": "rope.original_max_position_embeddings",
    "rope.sliding_attention.rope_theta": "rope_local_base_freq local_rope_theta",
}
"""Each setting's name here, with its other spellings. Where a file has several, the first wins."""
_NAMES = {
    spelling: (name, rank)
    for name, others in _SPELLINGS.items()
    for rank, spelling in enumerate([name, *others.split()])
}
_ROPE = re.compile(r"(?<![^.])rope_(scaling|parameters)(\.full_attention)?(?=\.)")
_TEXT_MODEL = re.compile(r"^(thinker_config\.)?(text|llm|language)_config\.")
"""A multimodal model nests its language model's settings. They pair with a plain model's."""
_SYNONYMS = {
    "hidden_activation": {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"},
    "rope_type": {"su": "longrope", "mrope": "default"},
    "layer_types": {"attention": "full_attention", "mamba": "linear_attention"},
}
_DERIVED_IF_NULL = re.compile(
    r"head_dim|num_key_value_heads|intermediate_size|hidden_activation|layer_types|attention_factor"
    r"|problem_type|beta_(fast|slow)|rope_(scaling|parameters)|.*_(config(_dict)?|kwargs|token_id)"
)
"""For these, null leaves the value to the model. For any other setting it means off."""
_OF_GENERATING = re.compile(
    r"""
    forced_(bos|eos)_token_id | task_specific_params | (max|min)_length | do_sample | top_p
    | num_beams | .*_penalty | typical_p | early_stopping | (encoder_)?no_repeat_ngram_size
    | num_beam_groups | num_return_sequences | remove_invalid_values | bad_words_ids
    | (begin_)?suppress_tokens | forced_decoder_ids
    """,
    re.VERBOSE,
)
"""These have a file of their own. What ``config.json`` has of them is left from old versions."""
_IN_INFERENCE = {
    "esm": "token_dropout",
    "nllb-moe": "moe_token_dropout",
    "nystromformer": "inv_coeff_init_option",
    "phimoe": "router_jitter_noise",
    "speecht5": "speech_decoder_prenet_dropout",
    "zamba2": "time_step_min",
}
"""Each of these models computes with a setting whose name says that it is for training."""
_POOLING = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""Sentence Transformers had a flag for each kind of pooling, and now names those in use."""


class Config:
    """A model's settings. Of two with one name, the earlier is the one that takes effect."""

    def __init__(self, settings: Iterable[Setting] = ()) -> None:
        self.settings = list(settings)
        self.in_effect = {setting.name: setting for setting in reversed(self.settings)}

    @classmethod
    def of_json(cls, parsed: Mapping[str, Any]) -> "Config":
        """The settings in a ``config.json`` of any version of Transformers."""
        kept = _IN_INFERENCE.get(str(parsed.get("model_type")))
        stated = dict(flattened(parsed, "", lambda key: key != kept and _is_bookkeeping(key)))
        if any(map(_TEXT_MODEL.match, stated)) and "model_type" in stated:
            wrapper = [Setting("wrapper_type", "model_type", stated.pop("model_type"))]
        else:
            wrapper = []
        settings = [_setting(key, stated[key]) for key in sorted(stated, key=_precedence)]
        config = cls(each for each in [*wrapper, *settings] if _is_stated(each))
        unscaled = [Setting("rope.rope_type", "rope_scaling", "default")]
        may_turn = "rope_scaling" in stated or "num_attention_heads" in config.in_effect
        is_unscaled = may_turn and not (
            config.get("rope.rope_theta") or config.get("rope.rope_type")
        )
        return cls([*config._overruled(), *config._implied(), *(unscaled if is_unscaled else ())])

    def heeds(self, setting: Setting) -> bool:
        """Whether one of these settings takes effect."""
        return self.in_effect[setting.name] is setting

    def get(self, name: str, default: Any = None) -> Any:
        setting = self.in_effect.get(name)
        return default if setting is None or setting.value is None else setting.value

    def number(self, name: str, default: float | None = None) -> float:
        """A setting that a computation needs. Raises `Error` if there is no such number."""
        value = self.get(name, default)
        if not isinstance(value, int | float):
            raise Error(f"the config has no number for {name.removeprefix('rope.')}")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        """Like `number`, for a length or a count."""
        value = self.number(name, default)
        if not 0 < value < 2**31 or value % 1:
            raise Error(f"the config has {value} for {name}")
        return int(value)

    def numbers(self, name: str) -> list[float]:
        """Like `number`, for a list of them."""
        values = self.get(name)
        if not isinstance(values, list) or not all(isinstance(v, int | float) for v in values):
            raise Error(f"the config has no list of numbers for {name.removeprefix('rope.')}")
        return values

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def key_heads(self) -> int:
        return self.size("num_key_value_heads", self.heads)

    @property
    def head_dim(self) -> int:
        if self.get("head_dim"):
            return self.size("head_dim")
        return self.size("hidden_size") // self.heads

    def _overruled(self) -> Iterator[Setting]:
        """The settings, without a window that is switched off: only old versions save its size."""
        is_off = self.get("use_sliding_window") is False
        for setting in self.settings:
            off = is_off and setting.name == "sliding_window"
            yield replace(setting, value=None) if off else setting

    def _implied(self) -> Iterator[Setting]:
        """What an old spelling says without a key, so that it can face the new one."""
        for name in self.in_effect:
            section = name.removesuffix("rope.rope_theta")
            if section != name and f"{section}rope.rope_type" not in self.in_effect:
                yield Setting(f"{section}rope.rope_type", f"{section}rope_type", "default")
        if modes := [mode for flag, mode in _POOLING.items() if self.get(f"pooling_mode_{flag}")]:
            yield Setting("pooling_mode", "pooling_mode", modes if modes[1:] else modes[0])
        if "layer_types" in self.in_effect:
            return
        period, layers = self.get("sliding_window_pattern"), self.get("num_hidden_layers")
        if isinstance(period, int) and isinstance(layers, int) and period > 0 and layers < 1 << 12:
            # ModernBERT starts each period with full attention, and the others end it so.
            first = self.in_effect["sliding_window_pattern"].spelling.endswith("every_n_layers")
            full = 0 if first else period - 1
            kinds = ["full" if layer % period == full else "sliding" for layer in range(layers)]
            yield Setting("layer_types", "layer_types", [f"{kind}_attention" for kind in kinds])


def _is_bookkeeping(key: str) -> bool:
    return bool(BOOKKEEPING.fullmatch(key) or _OF_GENERATING.fullmatch(key))


def _name_and_rank(key: str) -> tuple[str, int]:
    if key.endswith("_token_id"):  # A nested model's may be its class's default, and go unused.
        return key, 0
    key = _ROPE.sub("rope", _TEXT_MODEL.sub("", key))
    section, dot, inside = key.rpartition("_config.")
    if key in _NAMES or inside not in _NAMES:
        return _NAMES.get(key, (key, 0))
    name, rank = _NAMES[inside]
    return section + dot + name, rank


def _precedence(key: str) -> tuple[bool, int, bool]:
    return not _TEXT_MODEL.match(key), _name_and_rank(key)[1], "rope_scaling." not in key


def _setting(key: str, value: Any) -> Setting:
    name, _ = _name_and_rank(key)
    if name == "model_type" and isinstance(value, str):
        value = value.removesuffix("_text")  # Later versions call a nested language model so.
    if name.endswith("_token_id") and isinstance(value, list) and len(value) == 1:
        value = value[0]
    synonyms = _SYNONYMS.get(last_key(name), {})

    def respelled(item: Any) -> Any:
        return synonyms.get(item, item) if isinstance(item, str) else item

    return Setting(name, key, [*map(respelled, value)] if type(value) is list else respelled(value))


def _is_stated(setting: Setting) -> bool:
    part, _, key = setting.name.rpartition(".")
    # A part's class follows from the whole model's, unless that joins any encoder and decoder.
    if key == "model_type" and part not in ("", "encoder", "decoder"):
        return False
    return setting.value not in (None, {}) or not _DERIVED_IF_NULL.fullmatch(key)
