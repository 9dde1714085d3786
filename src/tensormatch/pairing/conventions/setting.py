"""`Setting`: one value that a file states, and how a nested file becomes a list of them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensormatch.core.paths import joined

BOOKKEEPING = re.compile(
    r"""
    # How the model was saved.
    _(?!sliding|remove_|out_).* | (.*_)?dtype | architectures | auto_map | name_or_path | label2id
    | quantization(_config)? | compression_config | unsloth.* | transformers | tokenizer_class
    | (?!ps_|wkv_|rope_).*_version  # Those three are versions of an algorithm, not of a library.
    # How it was trained.
    | .*(dropout|pdrop|layerdrop|drop_path|initializer|_init_|loss_coef|jitter).* | init_.*
    | rescale_prenorm_residual | time_step_(floor|min|max|scale) | pretraining_tp
    | gradient_checkpointing | finetuning_task
    # How it is run.
    | use_(cache|flash.*|mambapy|mamba_kernels|associative_scan|bfloat16) | .*_implementation
    | output_(attentions|hidden_states|router_logits|scores|past) | return_dict.* | torchscript
    | chunk_size_feed_forward | num_logits_to_keep
    """,
    re.VERBOSE,
)
_TABLE = re.compile(r"id2label|(alpha|rank)_pattern")
"""These objects are one setting each, since an entry that one side lacks is a difference."""
DEEPEST = 6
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
        if self.value is None or other.value is None:  # Null, false and zero all mean off.
            return not (self.value or other.value)
        return bool(self.value == other.value) or _is_same(self.value, other.value)

    def faces(self, other: "Setting") -> bool:
        """A section is compared by its entries, or else whole with a value that has none of them.

        One number or word may be short for a section, as a size is for its sides.
        """
        sections = [each.value for each in (self, other) if isinstance(each.value, Section)]
        is_short = any(
            each.value and isinstance(each.value, str | int | float) for each in (self, other)
        )
        return not sections or (len(sections) == 1 and not is_short)


class Section(dict[str, Any]):
    """An object whose entries are settings of their own."""


def _is_same(one: Any, other: Any) -> bool:
    """Integers must be equal. Other numbers are rounded as GGUF stores them and models use them."""
    one, other = _unwrapped(one), _unwrapped(other)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if {type(one), type(other)} in ({float}, {float, int}):
        with np.errstate(over="ignore"):
            rounded = np.array([str(one), str(other)], np.float64).astype(np.float32)
        return bool(rounded[0] == rounded[1] or np.isnan(rounded).all())
    return bool(one == other)


def _unwrapped(value: Any) -> Any:
    """Transformers has its own spelling of the numbers that JSON lacks."""
    is_wrapped = isinstance(value, dict) and value.get("__float__") in (
        "Infinity",
        "-Infinity",
        "NaN",
    )
    return float(value["__float__"]) if is_wrapped else value


def flattened(
    section: Mapping[str, Any], path: str, is_left_out: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if is_left_out(key.partition(".")[0]):
            continue
        is_section = (
            isinstance(value, dict) and not _TABLE.fullmatch(key) and "__float__" not in value
        )
        if is_section and value and path.count(".") < DEEPEST:
            yield joined(path, key), Section(value)
            yield from flattened(value, joined(path, key), is_left_out)
        else:
            yield joined(path, key), value
