"""Undoes the renaming and reordering that a format's converter is known to do.

Only names, graphs and shapes are consulted, never values. So each weight gets exactly one name and
one orientation, and a converter that swapped or transposed a weight is still caught.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensormatch.core.boxes import whole
from tensormatch.core.plurals import counted
from tensormatch.core.view import View

Views = Mapping[str, View]
Metadata = Mapping[str, str]
Convention = Callable[[Views, Views], tuple[Views, list[str]]]
"""Takes a file's tensors and the other side's. Returns the file's tensors in Hugging Face's names
and order, and a note on each kind of change."""

_CONV1D = re.compile(r"(.*\.)?(c_attn|q_attn|c_fc|c_proj)\.weight")
"""The weights of GPT-2's Conv1D, which are (inputs, outputs). Other models' Linears share them."""
_REORDERED = {
    "llama",
    "arcee",
    "arctic",
    "deci",
    "granite",
    "granitemoe",
    "minicpm",
    "olmo",
    "smollm3",
}
"""GGUF architectures whose converters interleave the halves of each query and key head."""
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\..*)")


def convention_for(metadata: Metadata, other_metadata: Metadata) -> Convention | None:
    """What to undo in a file with this ``metadata``, if anything, given the file that it faces."""
    if metadata.get("format") == "onnx":
        return _from_onnx
    if metadata.get("format") == "gguf" and other_metadata.get("format") != "gguf":
        return partial(_from_gguf, metadata)
    return None


def _notes(changes: Counter[str]) -> list[str]:
    return [f"{counted(count, 'tensor')} {change}" for change, count in changes.items() if count]


def _transposed(view: View) -> View:
    return view.rearranged(lambda each: each.permute((1, 0)))


def _from_onnx(views: Views, other: Views) -> tuple[Views, list[str]]:
    # Imported here so that comparing containers in memory does not load the file readers.
    from tensormatch.formats.onnx.graph import Weight

    # These layers have more outputs than inputs, so their shapes tell Conv1D (inputs, outputs)
    # from Linear (outputs, inputs). The model's square weights are of the same kind.
    widening = [v.shape for k, v in other.items() if k.endswith(("c_attn.weight", "c_fc.weight"))]
    conv1d = bool(widening) and all(shape[:1] < shape[1:] for shape in widening)
    weights = {key: view for key, view in views.items() if isinstance(view, Weight)}
    claims = Counter(use.key for view in weights.values() for use in view.uses)
    found: dict[str, View] = {}
    changes: Counter[str] = Counter()
    for key, view in views.items():
        uses = weights[key].uses if key in weights else []
        uses = [u for u in uses if claims[u.key] == 1 and (u.key == key or u.key not in views)]
        for use in uses:
            if use.borrowed and use.key in other:
                found[use.key] = view
                changes["stored in ONNX once with an equal one"] += 1
        uses = [use for use in uses if not use.borrowed]
        if key in other and not isinstance(other[key], Weight):  # Both use the graph's names.
            uses = [use for use in uses if use.key == key]
        # A module's second call is traced as `name_1`, which is no parameter's name.
        uses = [use for use in uses if use.key in other] or uses[:1]
        for use in uses:
            transpose = use.transposed and not (conv1d and _CONV1D.fullmatch(use.key))
            found[use.key] = _transposed(view) if transpose else view
            changes["named after the ONNX node that uses it"] += use.key != key
            changes["transposed, as ONNX stores a MatMul's weight"] += transpose
        if not uses:
            found[key] = view
    return found, _notes(changes)


def _from_gguf(metadata: Metadata, views: Views, other: Views) -> tuple[Views, list[str]]:
    architecture = metadata.get("general.architecture", "")
    changes: Counter[str] = Counter()
    claims: dict[str, set[str]] = {}
    for key, name in _gguf_names(architecture, views, other):
        claims.setdefault(name, set()).add(key)
    found: dict[str, View] = {}
    for name, view in views.items():
        if name in other or len(claims.get(name, ())) != 1:
            found[name] = view
            continue
        (key,) = claims[name]
        changes["renamed by GGUF's name map"] += 1
        if ".experts.{}." in key:
            changes["of stacked experts taken apart"] += 1
            for index in range(view.shape[0]):
                found[key.replace("{}", str(index))] = view.rearranged(partial(_expert, index))
            continue
        if architecture in _REORDERED and (rows := _head_rows(key, view, metadata)) is not None:
            changes["with query or key rows put back from GGUF's order"] += 1
            view = view.rearranged(partial(View.select, axis=0, indices=rows))
        elif architecture == "gpt2" and _CONV1D.fullmatch(key) and len(view.shape) == 2:
            changes["transposed, as GGUF stores GPT-2's Conv1D weights"] += 1
            view = _transposed(view)
        found[key] = view
    return found, _notes(changes)


def _gguf_names(architecture: str, views: Views, other: Views) -> Iterator[tuple[str, str]]:
    """Each of the other side's keys with its GGUF name. An expert's number is given as ``{}``."""
    import gguf  # An optional dependency, which is installed if a GGUF file was loaded.

    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    if known.get(architecture) not in gguf.MODEL_TENSORS:
        return
    numbers = [int(block[1]) for name in views if (block := re.search(r"blk\.(\d{1,3})\.", name))]
    names: Any = gguf.get_tensor_name_map(known[architecture], max(numbers, default=0) + 1)
    for key in other.keys() - views.keys():
        expert = _EXPERT.fullmatch(key)
        whole_key = expert[1] + expert[3] if expert else key
        # A model with a task head has an extra prefix in its keys, and a bare model lacks one.
        unwrapped = re.sub(
            r"^(bert|roberta|language_model)\.|(?<=^model\.)language_model\.", "", whole_key
        )
        for spelling in (whole_key, unwrapped, f"model.{whole_key}", f"transformer.{whole_key}"):
            name = names.get_name(spelling, (".weight", ".bias"))
            if name in views and (not expert or (views[name].size and views[name].shape)):
                yield (f"{expert[1]}.{{}}{expert[3]}" if expert else key), name
                break


def _expert(index: int, stacked: View) -> View:
    inner = stacked.shape[1:]
    return stacked.crop((slice(index, index + 1), *whole(inner))).reshape(inner)


def _head_rows(key: str, view: View, metadata: Metadata) -> np.ndarray | None:
    """For a query or key projection, the GGUF row that holds each of Hugging Face's."""
    projection = re.search(r"\b([qk])_proj\.(weight|bias)$", key)
    if projection is None or not view.shape or not view.size:
        return None
    entry = f"{metadata['general.architecture']}.attention.head_count"
    count = metadata.get(entry, "")
    count = metadata.get(f"{entry}_kv", count) if projection[1] == "k" else count
    if not count.isdecimal() or not int(count) or view.shape[0] % (2 * int(count)):
        return None
    return np.arange(view.shape[0]).reshape(int(count), -1, 2).swapaxes(1, 2).reshape(-1)
