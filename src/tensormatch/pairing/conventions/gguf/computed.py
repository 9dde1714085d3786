"""The tensors that llama.cpp's converter computes from settings, or turns into settings."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES
from tensormatch.core.errors import Error
from tensormatch.core.view import ArrayView, View
from tensormatch.pairing.conventions.config import Config

_MAX_ULP = 32
"""A power may be one ULP off, and Llama 3's interpolation magnifies that up to its factor."""
_NEVER = 1e30
"""The divisor of a frequency that is not to turn."""
_FULL_HEAD_DIM = re.compile(r"global_head_dim|per_layer_config\.\d+\.head_dim")
_LARGEST_HEAD = 1 << 16
_XIELU = re.compile(r".*\.(\d{1,9})\.mlp\.act_fn\.(alpha_n|alpha_p|beta|eps)")


def rope_tensors(config: Config) -> Iterator[tuple[str, View]]:
    """The tensors, by GGUF's names. Raises `Error` if the config lacks a setting for them."""
    kind = config.get("rope.rope_type")
    if kind == "llama3":
        yield "rope_freqs.weight", _view(_llama3(config)).replace(max_ulp=_MAX_ULP)
    elif kind == "proportional":
        yield "rope_freqs.weight", _view(_proportional(config))
    elif config.get("rope.long_factor"):
        for length in ("long", "short"):
            factors = config.numbers(f"rope.{length}_factor")
            yield f"rope_factors_{length}.weight", _view(np.array(factors))


def from_metadata(key: str, shape: Shape, setting: Callable[[str], Any]) -> View | None:
    """The values that llama.cpp uses for the original's ``key``, if it has them from a setting."""
    size = math.prod(shape)
    if (found := _XIELU.fullmatch(key)) and size == 1:
        layer, values = int(found[1]), setting(f"xielu.{found[2]}")
        if isinstance(values, list) and layer < len(values) and isinstance(values[layer], float):
            return _view(np.full(shape, values[layer]))
    if key.endswith("relative_pe.slopes") and 0 < size <= _LARGEST_HEAD:
        bias = setting("attention.max_alibi_bias")
        if isinstance(bias, float):
            return _view(_alibi_slopes(size, bias).reshape(shape)).replace(max_ulp=1)
    return None


@np.errstate(all="ignore")
def _alibi_slopes(heads: int, bias: float) -> np.ndarray:
    """A geometric series for a power of two of the heads. The others get the values between."""
    first = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(first) + 1, np.arange(heads - first) + 0.5])
    return np.exp2(-bias * steps / first)


def _view(values: np.ndarray) -> View:
    return ArrayView(values.astype(np.float32), DTYPES["float32"])


def _frequencies(head_dim: int) -> int:
    if head_dim > _LARGEST_HEAD:
        raise Error(f"the config has heads of {head_dim:,} values")
    return head_dim // 2


@np.errstate(all="ignore")
def _llama3(config: Config) -> np.ndarray:
    """What divides each frequency: 1 if it is high, the factor if it is low, or else a blend."""
    low, high = config.number("rope.low_freq_factor", 1), config.number("rope.high_freq_factor", 4)
    factor, theta = config.number("rope.factor", 8), config.number("rope.rope_theta", 10000)
    exponents = np.arange(_frequencies(config.head_dim), dtype=np.float32) * 2 / config.head_dim
    wavelengths = 2 * math.pi * np.float64(theta) ** exponents.astype(np.float64)
    turns = config.number("original_max_position_embeddings", 8192) / wavelengths
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / factor + kept))


def full_head_dim(config: Config) -> int:
    """The size of Gemma 4's heads in its layers of full attention."""
    names = [name for name in config.in_effect if _FULL_HEAD_DIM.fullmatch(name)]
    return config.size(min(names, default="global_head_dim"))


def _proportional(config: Config) -> np.ndarray:
    """Gemma 4 turns only the first frequencies of its full-attention heads."""
    head_dim = full_head_dim(config)
    turning = head_dim * config.number("rope.partial_rotary_factor") // 2
    return np.where(np.arange(_frequencies(head_dim)) < turning, 1, _NEVER)
