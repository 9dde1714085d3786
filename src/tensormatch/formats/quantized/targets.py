"""Which layers a quantization config names, as against those that are stored quantized.

Loaders rename layers. So an entry that fits some layer of the file is taken at its word, and any
other may mean every layer that has its last word in its name, and a name's first number too.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from itertools import accumulate, product

from tensormatch.core.grouping import grouped
from tensormatch.core.paths import last_key, parent_of
from tensormatch.core.quantized.affine import Dequantized
from tensormatch.core.view import View
from tensormatch.formats.quantized.weights import Settings, config_groups

_WORD = re.compile(r"(?<!\\)[A-Za-z_]\w*\$?")
_OF_A_SUBMODEL = re.compile(r"(?!quantization|compression)\w+_config")
_HAS_HEAD = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel")


class Entries:
    """A config's list of layers: names, patterns after ``re:``, and classes."""

    def __init__(self, entries: Iterable[object]) -> None:
        listed = set(map(str, entries))
        self.classes = {entry for entry in listed if entry.isidentifier() and entry[0].isupper()}
        self.names = {entry for entry in listed - self.classes if not entry.startswith("re:")}
        self.patterns: list[re.Pattern[str]] = []
        for entry in listed - self.classes - self.names:
            with suppress(re.error):
                self.patterns += [re.compile(entry[3:])] if _is_simple(entry) else []
        self.is_understood = len(listed) == len({*self.classes, *self.names, *self.patterns})

    def __contains__(self, layer: str) -> bool:
        return layer in self.names or any(_fits(pattern, layer) for pattern in self.patterns)

    def may_mean(self, layers: Set[str]) -> set[str]:
        """The ``layers`` that the names and patterns may stand for."""
        if not self.is_understood:
            return set(layers)
        renamed = {(last_key(name), _block(name)) for name in self.names - layers}
        found, words = self.names.intersection(layers), set[str]()
        for pattern in self.patterns:
            found |= (fitting := {layer for layer in layers if _fits(pattern, layer)})
            for choice in () if fitting else pattern.pattern.split("|"):
                words.update(_WORD.findall(choice)[-1:])
        for layer in layers:
            marks = product(layer.split("."), ("", _block(layer)))
            if not renamed.isdisjoint(marks) or any(word in f"{layer}$" for word in words):
                found.add(layer)
        return found


def by_scheme(settings: Settings, keys: Collection[str]) -> Iterator[tuple[Settings, list[str]]]:
    """The ``keys`` in parts, each with only the config's groups that a loader may pick for it.

    A name or a pattern goes before a class. For a layer that none fits, any group may be right.
    """
    groups = [each for each in config_groups(settings) if each.get("weights")]
    if settings.get("quant_method") != "compressed-tensors" or len(groups) < 2:
        yield settings, list(keys)
        return
    layers = {parent_of(key) for key in keys if last_key(key).startswith("weight")}
    targets = [Entries(each.get("targets") or ()) for each in groups]
    named = {layer for layer in layers if any(layer in each for each in targets)}
    meant = [each.may_mean(layers) for each in targets]
    classes_first = sorted(range(len(groups)), key=lambda at: not targets[at].classes)

    def choices(key: str) -> tuple[int, ...]:
        by_name = [at for at, own in enumerate(meant) if parent_of(key) in own]
        return tuple(by_name if parent_of(key) in named else dict.fromkeys(by_name + classes_first))

    for chosen, part in grouped(keys, choices).items():
        yield {**settings, "config_groups": {at: groups[at] for at in chosen}}, part


def skipped(entries: Set[str], keys: Iterable[str], config: Settings) -> set[str]:
    """The layers that every release of Transformers skips, for their last word or an ancestor.

    It moves the parts of a composite model as it loads them, which gives them other ancestors.
    """
    layers = set(map(parent_of, keys))
    is_composite = any(_OF_A_SUBMODEL.fullmatch(name) for name in config if config[name])
    # A writer may list a module for its own tensors alone, which is how vLLM reads it.
    ancestors = set() if is_composite else entries - layers
    return {
        layer
        for layer in layers
        if last_key(layer) in entries
        or not ancestors.isdisjoint(accumulate(layer.split("."), "{}.{}".format))
    }


def misstated(targets: Entries, excluded: Entries, views: Mapping[str, View]) -> Iterator[str]:
    """The layers that compressed-tensors would not load in the form in which they are stored."""
    layers = {parent_of(key): view for key, view in views.items() if last_key(key) == "weight"}
    quantized = [name for name, view in layers.items() if isinstance(view, Dequantized)]
    roles, names = set(map(_role, quantized)), {*map(last_key, quantized), "lm_head"}
    spared = excluded.may_mean(layers.keys())
    for name, view in layers.items():
        if isinstance(view, Dequantized) or len(view.shape) != 2 or name in spared:
            continue
        # Only its name tells that a layer is linear.
        if name.endswith("lm_head"):
            is_linear = not _spares_head(excluded)
        elif excluded.classes:
            is_linear = _role(name) in roles
        else:
            is_linear = last_key(name) in names
        is_target = "Linear" in targets.classes or name in targets
        if is_linear and is_target and not last_key(name).isdigit():
            yield f"has a config that quantizes {name} too, which is stored unquantized"
    if not targets.classes and (targets.names or targets.patterns):
        taken = targets.may_mean(layers.keys())
        for name in (name for name in quantized if name not in taken):
            yield f"has a config whose targets omit {name}, which is stored quantized"


def tied_head(
    targets: Entries, excluded: Entries, views: Mapping[str, View], config: Settings
) -> Iterator[str]:
    """The fault of a config that quantizes an output layer for which nothing is stored."""
    own = {**config, **(config.get("text_config") or {})}
    layers = {last_key(parent_of(key)) for key in views}
    size = own.get("vocab_size")
    tables = [view for view in views.values() if len(view.shape) == 2 and view.shape[0] == size]
    has_head = _HAS_HEAD.search(str(config.get("architectures")))
    is_stored = "lm_head" in layers or len(tables) > 1
    # An entry for a layer that is not stored may be the output layer's, under another name.
    is_spared = not layers.issuperset(map(last_key, excluded.names)) or _spares_head(excluded)
    is_target = "Linear" in targets.classes or "lm_head" in targets
    if has_head and is_target and not (is_stored or is_spared or excluded.may_mean({"lm_head"})):
        yield "has a config that quantizes lm_head too, which is tied and has no scales"


def _spares_head(excluded: Entries) -> bool:
    return any("Head" in each for each in excluded.classes)


def _block(layer: str) -> str:
    """The first number in a layer's name, if it has one."""
    return next(filter(str.isdigit, layer.split(".")), "")


def _role(layer: str) -> str:
    """What a layer's name has in common with those of its like in other blocks."""
    return re.sub(r"\b\d+\b", "", layer)


def _fits(pattern: re.Pattern[str], layer: str) -> bool:
    return len(layer) < 128 and pattern.match(layer) is not None


def _is_simple(pattern: str) -> bool:
    """Whether a regular expression cannot take long to match."""
    repeats = sum(map(pattern.replace("(?:", "(").count, "*+?{"))
    return repeats <= 3 and pattern.count("(") <= 3 and not re.search(r"\)[*+{]", pattern)
