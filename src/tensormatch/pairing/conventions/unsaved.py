"""The tensors that Transformers makes as it loads a model, and that a folder need not store."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensormatch.backends.containers import Leaves, Walk
from tensormatch.core.paths import parent_of
from tensormatch.core.view import View

_HEAD = re.compile(r"(.*\.)?lm_head\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|(word_)?embeddings?|wte|shared)\.weight")
_POSITIONS = re.compile(r"(.*\.)?embeddings\.position_ids")
_MOST_POSITIONS = 1 << 20


def add_tied_heads(walks: tuple[Walk, Walk], actual: Leaves, expected: Leaves) -> list[str]:
    """Where one side stores an output layer, give the other its embedding if its config ties them.

    Returns a note for each. The two are then compared as any pair is.
    """
    own, wanted = (
        {root: _ties(config) for root, config in _configs(walk).items()} for walk in walks
    )
    # Old versions omit the setting if it is true, and a later save of that model states it.
    wanted = {root: ties or own.get(root, {}) for root, ties in wanted.items()}
    notes = []
    sides = ("actual", own, actual, expected), ("expected", wanted, expected, actual)
    for role, stated, side, other in sides:
        for root, ties in stated.items():
            heads = dict(_below(root, _HEAD, other))
            if len(heads) != 1 or any(_below(root, _HEAD, side)) or not all(ties.values()):
                continue
            ((path, head),) = heads.items()
            is_nested = "language_model." in path  # Only then does its own config govern it.
            if not (ties.get("") or (is_nested and ties)):
                continue
            tables = [at for at, view in _below(root, _EMBEDDING, side) if view.shape == head.shape]
            if len(tables) == 1 and tables[0] in other and path not in side:
                side[path] = side[tables[0]]
                notes.append(f"{role}: {path} is {tables[0]}, since its config ties them")
    return notes


def dropped_positions(walk: Walk, actual: Leaves, expected: Leaves) -> list[str]:
    """Expected's buffers that only count from 0, where actual has their module without them."""
    modules = {parent_of(parent_of(path)) for path in actual}
    return [
        path
        for root in _configs(walk)
        for path, view in _below(root, _POSITIONS, expected)
        if path not in actual and parent_of(path) in modules and _counts_up(view)
    ]


def _configs(walk: Walk) -> dict[str, dict[str, Any]]:
    """The config of each folder that Transformers would load, by its path."""
    return {
        root: config
        for root, file in walk.files.items()
        if file.metadata.get("format") in ("safetensors", "pytorch")
        and isinstance(config := file.configs.get(""), dict)
        and "model_type" in config
    }


def _ties(config: dict[str, Any]) -> dict[str, bool]:
    """What a config and its language model's say. Which one counts depends on the version."""
    name, sections = "tie_word_embeddings", {"": config, "text": config.get("text_config")}
    return {k: s[name] is True for k, s in sections.items() if isinstance(s, dict) and name in s}


def _below(root: str, pattern: re.Pattern[str], side: Leaves) -> Iterator[tuple[str, View]]:
    prefix = f"{root}." if root else ""
    for path, leaf in side.items():
        if isinstance(leaf, View) and path.startswith(prefix) and pattern.fullmatch(path):
            yield path, leaf


def _counts_up(view: View) -> bool:
    is_row = view.shape == (1, view.size) and view.size <= _MOST_POSITIONS
    return is_row and np.array_equal(view.values()[0], np.arange(view.size))
