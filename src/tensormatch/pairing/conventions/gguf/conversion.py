"""Pairs a GGUF file with its original, by doing to the original what the converter does."""

import re
from collections.abc import Iterator
from itertools import filterfalse

from tensormatch.core.errors import Error
from tensormatch.core.view import View
from tensormatch.pairing.conventions.aligned import Aligned
from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.conventions.gguf.computed import from_metadata, rope_tensors
from tensormatch.pairing.conventions.gguf.families import Family
from tensormatch.pairing.conventions.gguf.metadata import Metadata
from tensormatch.pairing.conventions.gguf.names import Names, parts_of
from tensormatch.pairing.conventions.gguf.steps import Original, Step
from tensormatch.pairing.conventions.setting import Setting
from tensormatch.pairing.maps.building import Views
from tensormatch.pairing.maps.keys import literal
from tensormatch.pairing.maps.rules import Rule, Source, consecutive

_STACKED = re.compile(r"(.*\.(?:experts|moe|norms|altup_\w+))\.(\d+)(\..*)")
"""The keys of tensors that the converter stacks by their number."""
_DROPPED = {
    "buffer that GGUF does not store": (
        r".*(rotary\w*\.inv_freq|(attention|attn)\.(masked_)?bias|\.position_ids)"
    ),
    "head that GGUF does not store": r"(\w+\.)?(pooler\.dense|cls\.|vocab_|mtp[._]).*",
    "weight of another modality": (
        r"(.*[._])?(vision|visual|audio|projector|vqmodel|talker|token2wav|image_newline)\b.*"
        r"|(.*\.)?(vision|audio)_.*"
    ),
}
"""What the converter leaves out, by the words for it."""
_POOLER = "bert.pooler.dense.weight", "bert.pooler.dense.bias"
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


def align(stored: Views, original: Views, metadata: Metadata, config: Config | None) -> Aligned:
    """Both sides under the original's keys. ``config`` is the original's, if it has one."""
    aligned = Aligned(stored, original)
    if stored.keys() <= original.keys() or original.keys() <= stored.keys():
        return aligned  # The original already has GGUF's names.
    own = metadata.config(facing_config=True)
    # The file's own head count would excuse rows that were reordered by a wrong one.
    settings = Config([*config.settings, *_unstated(own, config)]) if config else own
    layers = settings.get("num_hidden_layers")
    names = Names.of(metadata.architecture, stored, layers if isinstance(layers, int) else 0)
    if metadata.family is None or names is None:
        lacking = "this version of the gguf package" if metadata.family else "tensormatch"
        aligned.remarks.append(
            f"{lacking} does not know how the GGUF architecture {metadata.architecture!r} is "
            "converted, so its tensors keep their names; pair them with --map"
        )
        return aligned
    for key, view in original.items():
        if (stated := from_metadata(key, view.shape, metadata.value)) is not None:
            aligned.stored[key] = stated
            aligned.changes["taken from GGUF's metadata"] += 1
    conversion = _Conversion(aligned, metadata.family, names, settings)
    conversion.run()
    if config is not None:
        conversion.add_computed()
    elif any(name.startswith("rope_") for name in stored):
        aligned.remarks.append(
            "to check RoPE's tensors, give the original's folder with its config"
        )
    return aligned


def _unstated(own: Config, config: Config) -> Iterator[Setting]:
    """The file's head counts, for a config that leaves them to its model's defaults."""
    if config.get("num_attention_heads") is None:
        yield from (each for each in own.settings if each.name.endswith("_heads"))


class _Conversion:
    """One pass over the original's tensors."""

    def __init__(self, aligned: Aligned, family: Family, names: Names, config: Config) -> None:
        self.aligned, self.family, self.names, self.config = aligned, family, names, config
        self.stored = dict(aligned.stored)
        self.claims: dict[str, list[str]] = {}
        """The keys that face each of GGUF's tensors. Tied weights share one."""
        self.stacks: dict[str, str] = {}
        """For each of GGUF's stacks, the keys of its slices as a template."""

    def run(self) -> None:
        for key, view in list(self.aligned.original.items()):
            if key not in self.stored:
                self._convert(key, view)
        self._add_tied_output()
        for name in [name for name in self.stored if name not in self.claims]:
            self._unfuse(name)
        for name, keys in self.claims.items():
            if name in self.stored:
                rules = [Rule(literal(key), (Source(literal(name)),)) for key in keys]
                self.aligned.rebuild_stored(rules, "renamed by GGUF's name map")
        for name, template in self.stacks.items():
            if name in self.stored and self.stored[name].size and self.stored[name].shape:
                rule = Rule(template, (Source(literal(name), rearrange="e ... -> ..."),))
                self.aligned.rebuild_stored([rule], "taken out of GGUF's stacks")
        self._drop_unstored()

    def add_computed(self) -> None:
        try:
            for name, view in rope_tensors(self.config):
                self.aligned.original.setdefault(name, view)
                self.aligned.changes["computed from the original's RoPE settings"] += 1
        except Error as error:
            self.aligned.remarks.append(f"RoPE's tensors cannot be computed: {error}")

    def _convert(self, key: str, view: View) -> None:
        stacked = _STACKED.fullmatch(key)
        if stacked and (stack := self.names.find(stacked[1].removesuffix(".norms") + stacked[3])):
            self.stacks[stack] = f"{literal(stacked[1])}.{{e}}{literal(stacked[3])}"
            return
        name = self.names.find(key) or self._tied_to(key)
        step = next((s for s in self.family.steps if re.search(f"(?:{s.keys})$", key)), None)
        try:
            if step and view.shape and self._apply(step, key, view, name):
                return
        except Error as error:  # Left unpaired, the tensor cannot pass without its step.
            self.aligned.remark_once(step.words if step else "", f"{key} was not paired: {error}")
            return
        if name is not None:
            self.claims.setdefault(name, []).append(key)

    def _apply(self, step: Step, key: str, view: View, name: str | None) -> bool:
        """Convert one tensor, unless the step has no rule for it or the file lacks the result."""
        stored = self.stored.get(name or "", view)
        tensor = Original(key, view.shape, view.dtype.name, self.config, stored.shape or view.shape)
        rules = list(step.rules(tensor))
        parts = [rule.actual.removeprefix(literal(key)).lstrip(".") for rule in rules]
        names = [self.names.find_part(key, part) if part else name for part in parts]
        if not any(names):
            return False
        built = self.aligned.rebuild_original(rules, step.words, step.max_ulp)
        for new_key, new_name in zip(built, names, strict=True):
            if new_name is not None:
                self.claims.setdefault(new_name, []).append(new_key)
        return True

    @property
    def _may_be_tied(self) -> bool:
        return self.config.get("tie_word_embeddings") is not False

    def _tied_to(self, key: str) -> str | None:
        """Without an output layer, llama.cpp uses the embedding."""
        is_output = key.endswith("lm_head.weight") and _EMBEDDING in self.stored
        return _EMBEDDING if is_output and self._may_be_tied else None

    def _add_tied_output(self) -> None:
        """An output layer that only GGUF stores must be the embedding."""
        if _OUTPUT in self.stored and _OUTPUT not in self.claims and self._may_be_tied:
            for key in self.claims.get(_EMBEDDING, [])[:1]:
                self.aligned.original.setdefault(_OUTPUT, self.aligned.original[key])

    def _unfuse(self, name: str) -> None:
        """Cut a tensor that the converter joined, at the sizes that the original has."""
        parts = parts_of(name)
        shapes = [self._original_shape(part) for part in parts]
        axis = -1 if name.endswith(".bias") else -2
        fused = self.stored[name].shape
        if not parts or min(map(len, [fused, *shapes])) < -axis:
            return
        lengths = [shape[axis] for shape in shapes]
        if sum(lengths) != fused[axis] or self.stored.keys() & parts:
            return
        takes = consecutive(axis % len(fused), lengths)
        rules = [
            Rule(literal(part), (Source(literal(name), take),))
            for part, take in zip(parts, takes, strict=True)
        ]
        for part in self.aligned.rebuild_stored(rules, "cut out of GGUF's fused ones"):
            self.stored[part] = self.aligned.stored[part]

    def _original_shape(self, name: str) -> tuple[int, ...]:
        keys = [self.stacks[name].format(e=0)] if name in self.stacks else self.claims.get(name, [])
        views = [self.aligned.original[key] for key in keys if key in self.aligned.original]
        return views[0].shape if views else ()

    def _drop_unstored(self) -> None:
        aligned = self.aligned
        for key in filterfalse(aligned.stored.__contains__, aligned.original):
            kinds = (kind for kind, pattern in _DROPPED.items() if re.fullmatch(pattern, key))
            if key in _POOLER and "classifier.weight" in aligned.stored:
                aligned.remark_once(
                    "pooler",
                    "the converter drops the pooler that this classifier reads, so llama.cpp's "
                    "scores will differ from the original's",
                )
            elif kind := next(kinds, None) or self._predictor(key):
                aligned.dispensable[key] = kind

    def _predictor(self, key: str) -> str | None:
        """DeepSeek numbers the layers that predict further tokens on from the others."""
        layer = re.match(r"model\.layers\.(\d+)\.", key)
        layers = self.config.get("num_hidden_layers")
        extra = self.config.get("num_nextn_predict_layers")
        is_extra = layer and extra and isinstance(layers, int) and int(layer[1]) >= layers
        if is_extra and not any(name.startswith(f"blk.{layers}.") for name in self.stored):
            return "head that GGUF does not store"
        return None
