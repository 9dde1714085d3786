"""The steps that llama.cpp's converter applies to a tensor, each as rules of a map.

A step that cuts a tensor into several names each part below its key, with GGUF's name for the part.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.errors import Error
from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.maps.keys import literal
from tensormatch.pairing.maps.rules import Rule, Source, Take, consecutive

_INTERLEAVE = "(heads half d) ... -> (heads d half) ..."
_TRANSPOSE = "... rows columns -> ... columns rows"


class Original(NamedTuple):
    """A tensor of the original model, with what the converter knows as it converts it."""

    key: str
    shape: Shape
    dtype: str
    config: Config
    stored_shape: Shape
    """The shape of the GGUF tensor of the same name, or this tensor's own if there is none."""

    def source(self, **steps: Any) -> Source:
        return Source(literal(self.key), **steps)

    @property
    def working_dtype(self) -> str:
        """The converter widens every type but float16 to float32."""
        return "float16" if self.dtype == "float16" else "float32"

    def computed(self, **steps: Any) -> Source:
        """A source with arithmetic."""
        return self.source(dtype=self.working_dtype, **steps)

    def rule(self, *sources: Source, part: str = "", **sizes: int) -> Rule:
        return Rule(literal(self.key) + (part and f".{part}"), sources, sizes)


Rules = Callable[[Original], Iterable[Rule]]


class Step(NamedTuple):
    """What the converter does to some tensors."""

    keys: str
    """A regular expression for the end of their keys."""
    words: str
    """What a report says of them."""
    rules: Rules
    max_ulp: int = 0
    """How far the converter's arithmetic may lie from NumPy's."""


def _covering(tensor: Original, lengths: Sequence[int]) -> list[Take]:
    """Runs of rows that leave none out."""
    if min(lengths) < 0 or sum(lengths) != tensor.shape[0]:
        raise Error(f"the config gives it {sum(lengths)} rows, not {tensor.shape[0]}")
    return consecutive(0, lengths)


def rearranged(keys: str, pattern: str, words: str = "reshaped", **sizes: int | str) -> Step:
    """A pattern of einops. A size is a number, or the name of a setting."""
    return Step(keys, words, partial(_rearranged, pattern, sizes))


def _rearranged(pattern: str, sizes: dict[str, int | str], tensor: Original) -> Iterator[Rule]:
    known = {axis: tensor.config.size(n) if isinstance(n, str) else n for axis, n in sizes.items()}
    yield tensor.rule(tensor.source(rearrange=pattern), part="", **known)


def transposed(keys: str) -> Step:
    return rearranged(keys, _TRANSPOSE, "transposed")


def plus(keys: str, amount: float = 1.0) -> Step:
    return Step(keys, f"with {amount:.3g} added", lambda t: [t.rule(t.computed(add=amount))])


def gate_and_up(keys: str, kind: str = "", *, axis: int = -2, alternating: bool = False) -> Step:
    """A cut of a fused projection into ``ffn_gate`` and ``ffn_up``, each with the suffix ``kind``.

    Weights whose fused ``axis`` is the last are also transposed.
    """

    def rules(tensor: Original) -> Iterator[Rule]:
        fused = axis % len(tensor.shape)
        length = 1 if alternating else tensor.shape[fused] // 2
        pattern = _TRANSPOSE if axis == -1 and not tensor.key.endswith("bias") else None
        takes = consecutive(fused, [length, length], repeating=True)
        for part, take in zip(("gate", "up"), takes, strict=True):
            yield tensor.rule(tensor.source(take=take, rearrange=pattern), part=f"ffn_{part}{kind}")

    return Step(keys, "cut into its gate and up projections", rules)


# Attention.


def _interleaved(tensor: Original) -> Iterator[Rule]:
    config = tensor.config
    heads = config.heads if ".q_proj." in f".{tensor.key}" else config.key_heads
    yield tensor.rule(tensor.source(rearrange=_INTERLEAVE), heads=heads, half=2)


def _interleaved_by_size(tensor: Original) -> Iterator[Rule]:
    """For models whose layers differ in their numbers of heads."""
    yield tensor.rule(tensor.source(rearrange=_INTERLEAVE), d=tensor.config.head_dim // 2, half=2)


def _head_norm(tensor: Original) -> Iterator[Rule]:
    """Chameleon's heads all have one norm, and the converter repeats the first."""
    source = tensor.source(take=Take(0, 0, 1), rearrange="1 (half d) -> heads (d half)")
    yield tensor.rule(source, heads=tensor.shape[0], half=2)


def _rotary_halves(tensor: Original) -> Iterator[Rule]:
    """With M-RoPE, GLM-4's interleaved rotary rows become two halves. The others stay."""
    config = tensor.config
    if not config.get("rope.mrope_section"):
        return
    rotary = int(config.head_dim * config.number("rope.partial_rotary_factor", 0.5))
    first, rest = consecutive(0, [rotary, config.head_dim - rotary], repeating=True)
    turned = tensor.source(take=first, rearrange="(heads d half) ... -> (heads half d) ...")
    heads = tensor.shape[0] // config.head_dim
    sources = [turned, tensor.source(take=rest)] if rotary < config.head_dim else [turned]
    yield tensor.rule(*sources, heads=heads, half=2)._replace(groups=heads)


def _grouped_runs(config: Config, key_heads: int) -> list[Take]:
    """The rows of a fused projection in which each key and value head follows its query heads."""
    size = config.head_dim
    return consecutive(0, [config.heads // key_heads * size, size, size], repeating=True)


def _ungrouped(tensor: Original) -> Iterator[Rule]:
    config = tensor.config
    key_heads = max((tensor.shape[0] // config.head_dim - config.heads) // 2, 1)
    yield tensor.rule(*(tensor.source(take=take) for take in _grouped_runs(config, key_heads)))


def _separated(tensor: Original, takes: Sequence[Take], pattern: str | None) -> Iterator[Rule]:
    query, key, value = takes
    config = tensor.config
    for part, take, heads in (("attn_q", query, config.heads), ("attn_k", key, config.key_heads)):
        source = tensor.source(take=take, rearrange=pattern)
        yield tensor.rule(source, part=part, heads=heads, half=2)
    yield tensor.rule(tensor.source(take=value), part="attn_v")


def _separated_groups(tensor: Original) -> Iterator[Rule]:
    return _separated(tensor, _grouped_runs(tensor.config, tensor.config.key_heads), _INTERLEAVE)


def _separated_rows(pattern: str | None, tensor: Original) -> Iterator[Rule]:
    config = tensor.config
    lengths = [count * config.head_dim for count in (config.heads, *[config.key_heads] * 2)]
    return _separated(tensor, _covering(tensor, lengths), pattern)


def _latent_halves(tensor: Original) -> Iterator[Rule]:
    config = tensor.config
    lengths = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    key, value = consecutive(0, lengths, repeating=True)
    for part, take, order in (("attn_k_b", key, "rank d"), ("attn_v_b", value, "d rank")):
        source = tensor.source(take=take, rearrange=f"(heads d) rank -> heads {order}")
        yield tensor.rule(source, part=part, heads=config.heads)


_QUERY_OR_KEY = r"[qk]_proj\.(weight|bias)"
_INTERLEAVED = "with query or key rows interleaved"
_SEPARATED = "cut into its query, key and value projections"

INTERLEAVE = Step(_QUERY_OR_KEY, _INTERLEAVED, _interleaved)
INTERLEAVE_BY_SIZE = Step(_QUERY_OR_KEY, _INTERLEAVED, _interleaved_by_size)
HEAD_NORM = Step(r"[qk]_norm\.(weight|bias)", _INTERLEAVED, _head_norm)
ROTARY_HALVES = Step(_QUERY_OR_KEY, "with rotary rows reordered", _rotary_halves)
UNGROUP = Step(r"query_key_value\.\w+", "regrouped as all queries, keys and values", _ungrouped)
SEPARATE = Step(r"qkv_proj\.weight", _SEPARATED, partial(_separated_rows, None))
SEPARATE_GROUPS = Step(r"wqkv\.\w+", _SEPARATED, _separated_groups)
SEPARATE_AND_INTERLEAVE = Step(
    r"(W_pack|query_key_value)\.weight", _SEPARATED, partial(_separated_rows, _INTERLEAVE)
)
LATENT_HALVES = Step(r"kv_b_proj\.weight", "cut into its key and value parts", _latent_halves)


# Experts and embeddings.


def _shared_or_dense(tensor: Original) -> Iterable[Rule]:
    """Granite's shared expert is the layer's plain feed-forward block if it has no others."""
    kind = "_shexp" if tensor.config.get("num_local_experts") else ""
    return gate_and_up("", kind).rules(tensor)


SHARED_EXPERT = gate_and_up(r"shared_mlp\.input_linear\.weight")._replace(rules=_shared_or_dense)

_TOKENS, _PADDED = (262_144, 262_145), 262_208
"""Gemma's vocabulary without and with its image token, and the rows of its padded embedding."""


def _without_padding(tensor: Original) -> Iterator[Rule]:
    rows = tensor.stored_shape[0]
    if rows in _TOKENS and tensor.shape[0] == _PADDED:
        yield tensor.rule(tensor.source(take=Take(0, 0, rows)))


def _padded(tensor: Original) -> Iterator[Rule]:
    if (rows := tensor.config.size("vocab_size") - tensor.shape[0]) > 0:
        yield tensor.rule(tensor.source(pad=(rows, 0)))


def unused_positions(config: Config) -> int:
    """RoBERTa counts positions from after its padding token, which is 1."""
    return 2 if "roberta" in str(config.get("model_type")) else 0


def _from_first_position(tensor: Original) -> Iterator[Rule]:
    if unused := unused_positions(tensor.config):
        yield tensor.rule(tensor.source(take=Take(0, unused, tensor.shape[0])))


UNPAD = Step(r"(embed_tokens|lm_head)\.weight", "without rows of padding", _without_padding)
PAD = Step(r"embed_tokens(_per_layer)?\.weight", "padded with zeros", _padded)
POSITIONS = Step(r"position_embeddings\.weight", "without unused positions", _from_first_position)


# State spaces and linear attention.


def _negative_exp(values: np.ndarray) -> np.ndarray:
    return np.negative(np.exp(values))


def decay(pattern: str | None = None) -> Step:
    def rules(tensor: Original) -> Iterator[Rule]:
        yield tensor.rule(tensor.computed(rearrange=pattern, function=_negative_exp))

    return Step("A_log", "turned into -exp(A_log)", rules, max_ulp=4)


def _by_group(tensor: Original) -> Iterator[Rule]:
    source = tensor.source(rearrange="(groups c) -> groups c")
    yield tensor.rule(source, groups=tensor.config.size("n_groups", 1))


def _delta_sizes(config: Config) -> tuple[int, int, int]:
    """A gated delta net's key heads, and the key rows and value rows that each has."""
    heads = config.size("n_groups")
    values = config.size("time_step_rank") // heads * config.size("linear_value_head_dim")
    return heads, config.size("state_size"), values


def _delta_projections(tensor: Original) -> Iterator[Rule]:
    _, keys, values = _delta_sizes(tensor.config)
    *inputs, gate = consecutive(0, [keys, keys, values, values], repeating=True)
    yield tensor.rule(*(tensor.source(take=take) for take in inputs), part="attn_qkv")
    yield tensor.rule(tensor.source(take=gate), part="attn_gate")


def _tiled(tensor: Original) -> Iterator[Rule]:
    """Qwen3.5's value heads go from groups by key head to turns among the key heads."""
    heads, keys, _ = _delta_sizes(tensor.config)
    sizes = {"heads": heads, "turn": tensor.config.size("time_step_rank") // heads}
    before, after = "(heads turn d)", "(turn heads d)"
    pattern, sources = f"{before} ... -> {after} ...", []
    if ".in_proj_qkv." in tensor.key or ".conv1d." in tensor.key:
        rest = "1 c" if ".conv1d." in tensor.key else "c"
        fixed, turning = _covering(tensor, [2 * heads * keys, tensor.shape[0] - 2 * heads * keys])
        sources.append(tensor.source(take=fixed, rearrange=f"rows {rest} -> rows c"))
        sources.append(tensor.source(take=turning, rearrange=f"{before} {rest} -> {after} c"))
    elif ".out_proj." in tensor.key:
        sources.append(tensor.source(rearrange=f"rows {before} -> rows {after}"))
    elif tensor.key.endswith("A_log"):
        sources.append(tensor.computed(rearrange=pattern, function=_negative_exp))
    else:
        sources.append(tensor.source(rearrange=pattern))
    yield tensor.rule(*sources, part="", **sizes)


SQUEEZE = rearranged(r"(conv1d|conv\.conv)\.weight", "channels 1 taps -> channels taps")
MAMBA2 = (
    SQUEEZE,
    decay("heads -> heads 1"),
    rearranged(r"\.D", "heads -> heads 1"),
    Step(r"(mixer|mamba)\.norm\.weight", "reshaped", _by_group),
)
DELTA_PROJECTIONS = Step(
    r"in_proj_qkvz\.weight", "cut into its inputs and gate", _delta_projections
)
TILED = (
    Step(r"linear_attn\.A_log", "turned into -exp(A_log)", _tiled, max_ulp=4),
    Step(r"linear_attn\.(?!norm).*", "with value heads reordered", _tiled),
)


# Multipliers, which the converter folds into the weights.


def _times(factors: Sequence[float], tensor: Original, take: Take | None = None) -> Source:
    return tensor.computed(take=take, function=partial(_product, factors, tensor.working_dtype))


def _product(factors: Sequence[float], dtype: str, values: np.ndarray) -> np.ndarray:
    """Each product is rounded to ``dtype``, as the converter's are."""
    for factor in factors:
        values = (values * np.float32(factor)).astype(dtype).astype(np.float32, copy=False)
    return values


def _multiplied(tensor: Original) -> Iterator[Rule]:
    config, module = tensor.config, tensor.key.split(".")[-2]
    if module in ("gate_proj", "down_proj"):
        factors = config.numbers("mlp_multipliers")[module == "down_proj" :][:1]
    else:
        factors = [config.number(f"{name}_multiplier") for name in _MULTIPLIERS[module]]
    if module != "in_proj":
        yield tensor.rule(_times(factors, tensor))
        return
    inner, state = config.size("mamba_d_ssm"), config.size("n_groups") * config.size("state_size")
    takes = _covering(tensor, [inner, inner, state, state, tensor.shape[0] - 2 * (inner + state)])
    sources = [
        _times([*factors, factor], tensor, take)
        for take, factor in zip(takes, config.numbers("ssm_multipliers"), strict=False)
    ]
    yield tensor.rule(*sources)


def _jais_scaled(tensor: Original) -> Iterator[Rule]:
    config = tensor.config
    if ".wte." in f".{tensor.key}":
        factor = config.number("mup_embeddings_scale", config.get("embeddings_scale"))
    elif config.get("mup_output_alpha"):
        factor = config.number("mup_output_alpha") * config.number("mup_width_scale")
    else:
        factor = config.number("width_scale")
    yield tensor.rule(_times([factor], tensor))


JAIS_SCALES = Step(r"(wte|lm_head)\.weight", "with its multiplier", _jais_scaled)
_MULTIPLIERS = {
    "q_proj": ["attention_in"],
    "k_proj": ["key", "attention_in"],
    "v_proj": ["attention_in"],
    "o_proj": ["attention_out"],
    "in_proj": ["ssm_in"],
    "out_proj": ["ssm_out"],
    "lm_head": ["lm_head"],
    "embed_tokens": ["embedding"],
}
MULTIPLY = Step(
    rf"\b({'|'.join(_MULTIPLIERS)}|gate_proj|down_proj)\.\w+", "with its multiplier", _multiplied
)
