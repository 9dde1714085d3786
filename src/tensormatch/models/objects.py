"""The tensors inside a model's output where it is no container, such as a key-value cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensormatch.backends.containers import Leaf, Other, leaves


def opened(output: Any) -> Iterator[tuple[str, Leaf]]:
    """The leaves, with text as its bytes, and each object as the tensors that it holds, if any."""
    for path, leaf in leaves(output, bookkeeping=False).items():
        if isinstance(leaf, Other) and isinstance(leaf.value, str | bytes):
            text = leaf.value.encode() if isinstance(leaf.value, str) else leaf.value
            yield from leaves(np.frombuffer(text, np.uint8), path).items()
        else:
            yield path, leaf
