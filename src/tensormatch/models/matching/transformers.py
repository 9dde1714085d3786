"""What is particular to the outputs of Hugging Face Transformers."""

import numpy as np

from tensormatch.core.boxes import Shape
from tensormatch.models.traces.keys import Key


def is_cache(key: Key) -> bool:
    """Whether the key names a tensor of a key-value cache."""
    return key.part.endswith((".keys", ".values")) and ".layers." in f".{key.part}"


def cache_mask(mask: np.ndarray, key: Key, shape: Shape) -> np.ndarray | None:
    """A mask of tokens, laid over the first three axes of a cache: batch, head and token."""
    if "self_attention_cache" in key.part:  # Beside an encoder, the mask is the encoder's.
        return None
    _, heads, tokens, _ = shape
    return mask[:, None, -tokens:].repeat(heads, 1)  # A sliding window keeps the last tokens.
