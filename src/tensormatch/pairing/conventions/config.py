"""`Config`: the settings that decide what a model computes, however a file spells them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensormatch.core.errors import Error
from tensormatch.core.paths import joined, last_key
from tensormatch.formats.text.settings import PLACE, STAMP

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
_DERIVED_IF_NULL = {
    *("head_dim", "num_key_value_heads", "intermediate_size", "hidden_activation", "layer_types"),
    *("attention_factor", "beta_fast", "beta_slow", "rope_scaling", "rope_parameters"),
}
"""For these, null leaves the value to the model. For any other setting it means off."""
_BOOKKEEPING = re.compile(
    r"""
    # How the model was saved.
    _(?!sliding|remove_|out_).* | (.*_)?dtype | architectures | auto_map | name_or_path | label2id
    | quantization(_config)? | compression_config | unsloth.* | transformers | tokenizer_class
    | (?!ps_|wkv_|rope_).*_version  # Those three are versions of an algorithm, not of a library.
    # How it was trained.
    | .*(dropout|pdrop|layerdrop|drop_path|initializer|_init_|loss_coef|jitter).* | init_.*
    | rescale_prenorm_residual | time_step_(floor|min|max|scale) | pretraining_tp
    | gradient_checkpointing | problem_type | finetuning_task
    # How it is run.
    | use_(cache|flash.*|mambapy|mamba_kernels|associative_scan|bfloat16) | .*_implementation
    | output_(attentions|hidden_states|router_logits|scores|past) | return_dict.* | torchscript
    | chunk_size_feed_forward | num_logits_to_keep | pad_token_id
    """,
    re.VERBOSE,
)
_OF_GENERATING = re.compile(
    r"""
    (forced_)?(bos|eos)_token_id | task_specific_params | (max|min)_length | do_sample | top_p
    | num_beams | .*_penalty | typical_p | early_stopping | (encoder_)?no_repeat_ngram_size
    | num_beam_groups | num_return_sequences | remove_invalid_values | bad_words_ids
    | (begin_)?suppress_tokens | forced_decoder_ids
    """,
    re.VERBOSE,
)
"""These have a file of their own. What ``config.json`` has of them is left from old versions."""
_OF_OTHER_FILES = re.compile(
    r"""
    .*(processor|extractor)_(type|class) | device | inference_mode | revision | auto_mapping
    | (train|validation|test)_ds | optim
    # Which tool quantized the weights, and how it packed them, as against what they stand for.
    | meta | producer | quant_method | (checkpoint_)?format | model_file_base_name
    """,
    re.VERBOSE,
)
_COUNTS_ELSEWHERE = re.compile(r"_class_name|_target_|quantization(_config)?|compression_config")
_NEMO_FILE = re.compile(r"^nemo:[0-9a-f]+_")
"""NeMo gives each file in its archive a new prefix at every save."""
_CLASS = re.compile(r"(\w+\.)*(?P<name>[A-Z]\w+?)(Fast)?")
_POOLING = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""Sentence Transformers had a flag for each kind of pooling, and now names those in use."""
_DEEPEST = 6
"""Below this many sections, an object is one setting."""


@dataclass(frozen=True, eq=False)
class Setting:
    """One value that a file states. It equals another that makes a model compute the same."""

    name: str
    """The same for every spelling of the setting."""
    spelling: str
    """The file's own key for it."""
    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Setting):
            return NotImplemented
        if isinstance(self.value, int) and isinstance(other.value, int):
            return self.value == other.value
        if self.value is None or other.value is None:  # Null, false and zero all mean off.
            return not (self.value or other.value)
        return bool(_in_float32(self.value) == _in_float32(other.value))


@np.errstate(over="ignore")
def _rounded(number: str) -> float:
    return float(np.float32(float(number)))


def _in_float32(value: Any) -> Any:
    """``value`` with its numbers rounded as GGUF stores them, and as a model computes with them."""
    return json.loads(
        json.dumps(value),
        parse_float=_rounded,
        parse_int=_rounded,
        parse_constant=str,
        object_hook=lambda held: held.get("__float__", held),  # Transformers' own Infinity.
    )


class Config:
    """A model's settings. Of two with one name, the earlier is the one that takes effect."""

    def __init__(self, settings: Iterable[Setting] = ()) -> None:
        self.settings = list(settings)
        self.in_effect = {setting.name: setting for setting in reversed(self.settings)}

    @classmethod
    def of_json(cls, parsed: Mapping[str, Any]) -> "Config":
        """The settings in a ``config.json`` of any version of Transformers."""
        stated = dict(_flattened(parsed, "", _is_bookkeeping))
        if any(map(_TEXT_MODEL.match, stated)) and "model_type" in stated:
            wrapper = [Setting("wrapper_type", "model_type", stated.pop("model_type"))]
        else:
            wrapper = []
        settings = [_setting(key, stated[key]) for key in sorted(stated, key=_precedence)]
        config = cls(each for each in [*wrapper, *settings] if _is_stated(each))
        unscaled = [Setting("rope.rope_type", "rope_scaling", "default")]
        is_unscaled = stated.get("rope_scaling", True) is None and not config.get("rope.rope_theta")
        return cls([*config._overruled(), *config._implied(), *(unscaled if is_unscaled else ())])

    @classmethod
    def of_other_file(cls, parsed: Mapping[str, Any]) -> "Config":
        """The settings in another JSON or YAML file, such as a preprocessor's or a scheduler's."""
        stated = _flattened(_with_sizes(parsed), "", _is_bookkeeping_elsewhere)
        return cls(Setting(key, key, _plainly(last_key(key), value)) for key, value in stated)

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
    return bool(_BOOKKEEPING.fullmatch(key) or _OF_GENERATING.fullmatch(key))


def _is_bookkeeping_elsewhere(key: str) -> bool:
    is_listed = any(kind.fullmatch(key) for kind in (_BOOKKEEPING, _OF_OTHER_FILES, STAMP, PLACE))
    return is_listed and not _COUNTS_ELSEWHERE.fullmatch(key)


def _flattened(
    section: Mapping[str, Any], path: str, is_left_out: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if is_left_out(key.partition(".")[0]):
            continue
        is_section = isinstance(value, dict) and key != "id2label" and "__float__" not in value
        if is_section and path.count(".") < _DEEPEST:
            yield from _flattened(value, joined(path, key), is_left_out)
        else:
            yield joined(path, key), value


def _with_sizes(parsed: Mapping[str, Any]) -> Mapping[str, Any]:
    """``parsed``, where an image's size that is one number can face one that names its sides."""
    sizes: dict[str, dict[str, Any]] = {}
    for key in ("size", "crop_size"):
        size = parsed.get(key)
        if isinstance(size, int):
            sizes[key] = dict.fromkeys(("height", "width", "shortest_edge"), size)
        elif isinstance(size, dict):
            sizes[key] = size | {"sides": sorted(side for side in size if size[side])}
    return {**parsed, **sizes}


def _plainly(key: str, value: Any, depth: int = 0) -> Any:
    """``value`` without what varies from one save to the next, or with a library's version."""
    if depth > _DEEPEST:
        return value
    if isinstance(value, str) and (named := _CLASS.fullmatch(value)):  # Classes move.
        return named["name"].replace("FeatureExtractor", "ImageProcessor")
    if isinstance(value, str):
        return _NEMO_FILE.sub("", value)
    if isinstance(value, dict):
        return {name: _plainly(name, item, depth + 1) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    items = [_plainly("", item, depth + 1) for item in value]
    if key.endswith("_token_id") and len(items) == 1:
        return items[0]
    return sorted(items, key=str) if "modules" in key else items  # PEFT saves a set.


def _name_and_rank(key: str) -> tuple[str, int]:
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
    synonyms = _SYNONYMS.get(last_key(name), {})

    def respelled(item: Any) -> Any:
        return synonyms.get(item, item) if isinstance(item, str) else item

    return Setting(name, key, [*map(respelled, value)] if type(value) is list else respelled(value))


def _is_stated(setting: Setting) -> bool:
    if setting.name.endswith(".model_type"):  # A part's class follows from the whole model's.
        return False
    return setting.value is not None or last_key(setting.name) not in _DERIVED_IF_NULL
