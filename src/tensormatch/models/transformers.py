"""What is particular to the outputs of Hugging Face Transformers."""

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.models.keys import Key

_SIDE_OUTPUTS = {"pooler_output", "hidden_states", "attentions", "past_key_values", "cache"}


def is_cache(key: Key) -> bool:
    """Whether the key names a tensor of a key-value cache."""
    return key.part.endswith((".keys", ".values")) and ".layers." in f".{key.part}"


def is_side_output(key: Key) -> bool:
    """Whether a model returns this beside its result. The usual exports leave those out."""
    return key.part.partition(".")[0] in _SIDE_OUTPUTS or is_cache(key)


def cache_mask(mask: np.ndarray, key: Key, shape: Shape) -> np.ndarray | None:
    """A mask of tokens, laid over the first three axes of a cache: batch, head and token."""
    if "self_attention_cache" in key.part:  # Beside an encoder, the mask is the encoder's.
        return None
    _, heads, tokens, _ = shape
    return mask[:, None, -tokens:].repeat(heads, 1)  # A sliding window keeps the last tokens.
