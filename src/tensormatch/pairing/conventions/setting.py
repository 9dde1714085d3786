"""`Setting`: one value that a file states, and how a nested file becomes a list of them."""

import json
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
    | gradient_checkpointing | problem_type | finetuning_task
    # How it is run.
    | use_(cache|flash.*|mambapy|mamba_kernels|associative_scan|bfloat16) | .*_implementation
    | output_(attentions|hidden_states|router_logits|scores|past) | return_dict.* | torchscript
    | chunk_size_feed_forward | num_logits_to_keep | pad_token_id
    """,
    re.VERBOSE,
)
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


def flattened(
    section: Mapping[str, Any], path: str, is_left_out: Callable[[str], bool]
) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if is_left_out(key.partition(".")[0]):
            continue
        is_section = isinstance(value, dict) and key != "id2label" and "__float__" not in value
        if is_section and path.count(".") < DEEPEST:
            yield from flattened(value, joined(path, key), is_left_out)
        else:
            yield joined(path, key), value
