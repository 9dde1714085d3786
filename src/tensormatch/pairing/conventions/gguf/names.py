"""`Names`: GGUF's name for each key of the original model."""

import re
from collections.abc import Collection, Iterator
from typing import Any

FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""The tensors that the converter may join, with their parts in order."""

_WRAPPERS = re.compile(
    r"^(thinker|bert|roberta|distilbert|ernie)\.|\b(language_model|text_model)\."
)
_ROOT = re.compile(r"^(model|transformer|backbone)\.")
_ROOTS = ("", "model.", "transformer.", "backbone.")
"""A model with a task head has one of these before its keys, and a bare model lacks it."""
_RESPELLINGS = {
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.expert_bias$": ".expert_bias.bias",
    r"(_proj|_norm|\.[qk])_(bias|weight)$": r"\1.\2",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^classifier\.(?=\w+$)": "classifier.out_proj.",
    r"\.(feed_forward|mixer|moe)\.experts\.": ".mlp.experts.",
    r"shared_mlp\.output_linear": "mlp.down_proj",
}
"""The converter renames some keys before it looks them up. Each is tried if the key finds none."""
_SCALES = {
    r"\.router\.scale$": "ffn_gate_inp.scale",
    r"\.per_expert_scale$": "ffn_down_exps.scale",
}
_BLOCK = re.compile(r"blk\.(\d{1,3})\.")
_LAYER = re.compile(r"(?<![^.])\d+(?=\.)")
_PREDICTOR = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d{1,3})\.)?(.*)")
_PREDICTOR_PARTS = {
    "fc.weight": "eh_proj.weight",
    "norm.weight": "shared_head.norm.weight",
    "pre_fc_norm_embedding.weight": "enorm.weight",
    "pre_fc_norm_hidden.weight": "hnorm.weight",
}


class Names:
    """Looks keys up in the ``gguf`` package's table, among the names that a file has."""

    def __init__(self, table: Any, stored: Collection[str], layers: int) -> None:
        self._table, self._layers = table, layers
        self._present = {*stored, *(part for name in stored for part in parts_of(name))}

    @classmethod
    def of(cls, architecture: str, stored: Collection[str], layers: int) -> "Names | None":
        """The names for a model of so many ``layers``, or ``None`` if the package has no table."""
        import gguf  # An optional dependency, which is installed if a GGUF file was loaded.

        known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        if known.get(architecture) not in gguf.MODEL_TENSORS:
            return None
        blocks = [int(block[1]) for name in stored if (block := _BLOCK.search(name))]
        table = gguf.get_tensor_name_map(known[architecture], max(blocks, default=0) + 1)
        return cls(table, stored, layers)

    def find(self, key: str) -> str | None:
        """The name of the tensor that ``key`` becomes, if the file has it."""
        key = self._with_layer(key)
        for pattern, name in _SCALES.items():
            if re.search(pattern, key):
                return self._in_layer(key, name)
        for spelling in _spellings(key):
            if (name := self._table.get_name(spelling, (".weight", ".bias"))) in self._present:
                return str(name)
        return None

    def find_part(self, key: str, part: str) -> str | None:
        """The name of a part of ``key``, such as ``attn_q``, if the file has it."""
        suffix = "bias" if key.endswith("bias") else "weight"
        return self._in_layer(self._with_layer(key), f"{part}.{suffix}")

    def _in_layer(self, key: str, name: str) -> str | None:
        layer = _LAYER.search(key)
        name = f"blk.{layer[0]}.{name}" if layer else name
        return name if name in self._present else None

    def _with_layer(self, key: str) -> str:
        """The layers that predict further tokens are numbered on from the others."""
        if (found := _PREDICTOR.fullmatch(key)) is None:
            return key
        layer = self._layers + int(found[1] or 0)
        return f"model.layers.{layer}.{_PREDICTOR_PARTS.get(found[2], found[2])}"


def parts_of(name: str) -> list[str]:
    """The names of the tensors that ``name`` would join, if it is a fused one."""
    stem, _, suffix = name.rpartition(".")
    block, _, kind = stem.rpartition(".")
    return [f"{block}.{part}.{suffix}" for part in FUSED.get(kind, ())]


def _spellings(key: str) -> Iterator[str]:
    yield key
    bare = _WRAPPERS.sub("", key)
    stem = _ROOT.sub("", bare)
    respelled = [re.sub(pattern, new, stem) for pattern, new in _RESPELLINGS.items()]
    yield bare
    for spelling in dict.fromkeys([stem, *respelled]):
        for root in _ROOTS:
            yield root + spelling
            yield f"{root}{spelling}.weight"
