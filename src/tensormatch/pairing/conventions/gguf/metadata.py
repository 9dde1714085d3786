"""GGUF's metadata as a model's settings."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.conventions.gguf.families import (
    ABSORBED,
    FAMILIES,
    Family,
    Origin,
    sections,
)
from tensormatch.pairing.conventions.setting import Setting

_SCALING = "rope.scaling.type"
_ACTIVATION = "hidden_activation"
_WINDOWS, _RECURRENT = "attention.sliding_window_pattern", "attention.recurrent_layers"
_INTERVAL = "full_attention_interval"
_GATES = {"softmax": 1, "sigmoid": 2}


def _letters(name: str) -> str:
    return name.replace("_", "").replace("-", "")


_BY_MODEL_TYPE = {_letters(name): family for name, family in FAMILIES.items()}
"""Most architectures are named as Transformers names the model, but for punctuation."""


def _rotary_size(config: Config) -> int:
    for name in ("qk_rope_head_dim", "rotary_dim"):
        if config.get(name):
            return config.size(name)
    return int(config.head_dim * config.number("rope.partial_rotary_factor", 1))


def _scaling(config: Config) -> Any:
    """The other kinds of scaling become tensors, or change nothing within the context length."""
    kind = config.get("rope.rope_type")
    return kind if kind in ("linear", "yarn", None) else "default"


def _layers_of(kind: str, config: Config) -> list[bool] | None:
    kinds = config.get("layer_types")
    return [each == kind for each in kinds] if isinstance(kinds, list) else None


def _interval(config: Config) -> Any:
    """After how many layers full attention recurs, or the layers' kinds if no number tells."""
    full = _layers_of("full_attention", config)
    if not full or not any(full):
        return config.get(_INTERVAL)
    interval = full.index(True) + 1
    is_regular = full == [(layer + 1) % interval == 0 for layer in range(len(full))]
    return interval if is_regular else config.get("layer_types")


def _longrope_gain(config: Config) -> float | None:
    original = config.size("original_max_position_embeddings")
    growth = max(config.size("max_position_embeddings") / original, 1)
    if config.get("rope.rope_type") != "longrope" or original == 1:
        return None
    return math.sqrt(1 + math.log(growth) / math.log(original))


def _is_causal(config: Config) -> bool | None:
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        return False
    return False if "bert" in str(config.get("model_type")) else None


def _alibi(config: Config) -> Any:
    return config.get("attn_config.alibi") and config.get("attn_config.alibi_bias_max")


def _inner_size(config: Config) -> int:
    """The channels of a state space or of linear attention."""
    for head_size in ("mamba_d_head", "mamba_head_dim", "linear_value_head_dim"):
        if config.get(head_size):
            return config.size(head_size) * config.size("time_step_rank")
    return config.size("mamba_expand", config.get("expand")) * config.size("hidden_size")


ORIGINS: dict[str, Origin] = {
    "block_count": "num_hidden_layers",
    "decoder_block_count": "num_decoder_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.clamp_kqv": "clip_qkv",
    "attention.relative_buckets_count": "relative_attention_num_buckets",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.temperature_scale": "rope.llama_4_scaling_beta",
    "attention.sliding_window": "sliding_window",
    _WINDOWS: lambda config: _layers_of("sliding_attention", config),
    _RECURRENT: lambda config: _layers_of("linear_attention", config),
    _INTERVAL: _interval,
    "attention.causal": _is_causal,
    "attention.max_alibi_bias": _alibi,
    "attention.key_length_swa": "head_dim",
    "attention.value_length_swa": "head_dim",
    "attention.rope_pattern": "no_rope_layers",
    "rope.dimension_count": _rotary_size,
    "rope.dimension_count_swa": "head_dim",
    "rope.dimension_sections": sections,
    "rope.freq_base": "rope.rope_theta",
    "rope.freq_base_swa": "rope.sliding_attention.rope_theta",
    _SCALING: _scaling,
    "rope.scaling.factor": "rope.factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": _longrope_gain,
    "rope.scaling.yarn_attn_factor": "rope.attention_factor",
    "rope.scaling.yarn_ext_factor": "rope.extrapolation_factor",
    "rope.scaling.yarn_beta_fast": "rope.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.mscale_all_dim",
    "rope.scaling.yarn_truncate": "rope.truncate",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_gating_func": lambda config: _GATES.get(str(config.get("scoring_func"))),
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "altup.active_idx": "altup_active_idx",
    "altup.num_inputs": "altup_num_inputs",
    "ssm.inner_size": _inner_size,
    "ssm.dt_b_c_rms": lambda config: config.get("model_type") == "falcon_mamba",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "state_size",
    "ssm.time_step_rank": "time_step_rank",
    "ssm.group_count": "n_groups",
    "shortconv.l_cache": "conv_L_cache",
}
"""Where GGUF's settings come from. Any other, such as ``vocab_size``, has one name in both."""
_UNPREFIXED = ("xielu.", "adapter.lora.alpha")
"""The settings whose keys do not start with the architecture."""
_ABOUT_FILE = ("general.", "split.", "quantize.")
_UNSTATED = {_SCALING: "none", "rope.freq_base": "10000.0"}
"""What llama.cpp takes for a setting that a file lacks."""


class _Heeded(Config):
    """GGUF's settings. It has two keys for some of a config's, and llama.cpp reads both."""

    def heeds(self, setting: Setting) -> bool:
        return True


class Metadata:
    """The metadata of a GGUF file."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self.architecture = entries.get("general.architecture", "")
        self.family = FAMILIES.get(self.architecture)
        self._prefix = prefix = f"{self.architecture}."
        prefixes = (prefix, *_UNPREFIXED)
        own = {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefixes)}
        self._origins = {**ORIGINS, **(self.family or Family()).settings}
        if "attention.key_length_mla" in own:
            self._origins |= ABSORBED
        # llama.cpp refuses a file without a context length, which then holds only weights.
        unstated = _UNSTATED if self.family and "context_length" in own else {}
        if own.get(_SCALING) in ("linear", "yarn"):
            unstated = unstated | {"rope.scaling.factor": "1.0"}
        self._others = {
            k: v for k, v in entries.items() if not k.startswith((*prefixes, *_ABOUT_FILE))
        }
        self._values = {key: _parsed(text) for key, text in (unstated | own).items()}
        if _RECURRENT in own:  # It overrules the interval.
            self._origins[_INTERVAL] = None
        if isinstance(self._values.get(_WINDOWS), int):
            self._origins[_WINDOWS] = "sliding_window_pattern"

    def value(self, key: str) -> Any:
        """One setting, by its key without the architecture, or ``None``."""
        return self._values.get(key)

    def _spelled(self, key: str) -> str:
        return key if key.startswith(_UNPREFIXED) else self._prefix + key

    def config(self, *, facing_config: bool) -> Config:
        """The settings. Against a config, those are left out that it cannot be held to."""
        settings = [Setting("gguf.architecture", "general.architecture", self.architecture)]
        if not facing_config:
            stated = (Setting(key, self._spelled(key), v) for key, v in self._values.items())
            others = (Setting(key, key, _parsed(text)) for key, text in self._others.items())
            return Config([*settings, *stated, *filter(_is_no_remark, others)])
        for key, value in self._values.items():
            if (origin := self._origins.get(key, key)) is not None:
                name = origin if isinstance(origin, str) else f"gguf.{key}"
                settings.append(Setting(name, self._spelled(key), self._as_in_config(key, value)))
        if self.family and self.family.activation:
            settings.append(
                Setting("gguf.activation", "general.architecture", self.family.activation)
            )
        return _Heeded(settings)

    def with_derived(self, config: Config) -> Config:
        """``config``, and what the converter derives from it."""
        return Config([*config.settings, *self._derived(config)])

    def _derived(self, config: Config) -> Iterator[Setting]:
        for key, origin in self._origins.items():
            with suppress(Error):  # The config does not state all that it takes.
                if callable(origin) and (value := origin(config)) is not None:
                    yield Setting(f"gguf.{key}", key, value)
        if self.family and (model_type := config.in_effect.get("model_type")):
            # Under another family's name, a file would pass without the steps that it needs.
            own = _BY_MODEL_TYPE.get(_letters(str(model_type.value)), self.family)
            if own.steps != self.family.steps:
                yield Setting("gguf.architecture", model_type.spelling, model_type.value)
        if (stated := config.in_effect.get(_ACTIVATION)) is not None:
            # llama.cpp has one GELU for the exact function and its approximations.
            kind = "gelu" if str(stated.value).startswith("gelu") else stated.value
            yield Setting("gguf.activation", stated.spelling, kind)

    def _as_in_config(self, key: str, value: Any) -> Any:
        if key == _SCALING:
            return value if value in ("linear", "yarn") else "default"
        extra = self._values.get("nextn_predict_layers", 0)
        if key == "block_count" and isinstance(value, int) and isinstance(extra, int):
            return value - extra  # GGUF also counts the layers that predict further tokens.
        if key in (_WINDOWS, _RECURRENT) and isinstance(value, list):
            layers = self._as_in_config("block_count", self._values.get("block_count"))
            return value[:layers] if isinstance(layers, int) else value
        if key.startswith("attention.head_count") and isinstance(value, list):
            counts = set(filter(None, value))  # A layer without attention has no heads.
            return counts.pop() if len(counts) == 1 else value
        return value


def _is_no_remark(setting: Setting) -> bool:
    if setting.name.startswith("tokenizer.chat_template"):  # It is compared with the tokenizer.
        return False
    return not isinstance(setting.value, str) or setting.name.startswith("tokenizer.")


def _parsed(text: str) -> Any:
    """A number, a truth or a list of them, from the text that `TensorMap.metadata` has for it."""
    try:
        return json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
