"""Finds why a loader would go wrong with a quantized weight, though its values decode correctly.

A loader trusts the config, and divides by the scales for activations. The original has neither, so
no comparison of values can show their faults. Where several of a config's settings may be a
layer's, only what all of them say counts.
"""

from collections.abc import Iterator, Mapping, Set
from functools import cached_property, partial
from itertools import chain, islice, takewhile

from tensormatch.core.boxes import Shape, leading
from tensormatch.core.paths import last_key, parent_of
from tensormatch.core.quantization import Flaw
from tensormatch.core.quantized.affine import Affine
from tensormatch.core.view import View
from tensormatch.formats.quantized.compressed_tensors import PACKS
from tensormatch.formats.quantized.targets import Entries, misstated, skipped, tied_head
from tensormatch.formats.quantized.weights import Settings, config_groups, own_settings

UNFOLLOWED = "quantization that no weight follows"
"""The kind of a config's scheme in a folder that was dequantized."""
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules")
"""Transformers' lists of unquantized layers, in which an entry may stand for many."""
_EXCLUSIONS = ("ignore", "ignored_layers", "exclude_modules", *_SKIP_LISTS)
_GROUPING = ("gptq", "awq", "auto-round", "compressed-tensors")
_OF_INPUTS = {"input_scale", "input_global_scale", "activation_scale"}
_OF_CACHES = {"k_scale", "kv_scale"}
_READ = 64
"""How many codes or zero points are read along each axis."""


class Expectations:
    """What a loader expects of each weight, given the ``stored`` keys and ``run_time`` scales."""

    def __init__(
        self, settings: Settings, config: Settings, stored: Set[str], run_time: Mapping[str, View]
    ) -> None:
        self.config, self.stored = config, stored
        self.method, groups = settings.get("quant_method"), config_groups(settings)
        weighted = [each for each in groups if each.get("weights")]
        self.options: list[Settings] = []
        """Each layer's settings for integer codes in groups, if the method has any."""
        if self.method in _GROUPING:
            self.options = [each["weights"] for each in weighted] or own_settings(settings)
        self.block = settings.get("weight_block_size")
        self.load_in = [bits for bits in (4, 8) if settings.get(f"load_in_{bits}bit")]
        self.excluded = Entries([*_listed(settings, _EXCLUSIONS), *_switched_off(settings)])
        self._skip_list = _listed(settings, _SKIP_LISTS)
        own = weighted if self.method == "compressed-tensors" else []
        self.targets = Entries(name for each in own for name in each.get("targets") or ())
        self.formats = {str(each.get("format") or settings.get("format")) for each in own}
        widths = (each.get("num_bits") for each in self.options)
        self.widest = max((bits for bits in widths if type(bits) is int), default=8)
        self.scales: dict[str, dict[str, View]] = {}
        for key, view in run_time.items():
            if "scale" in last_key(key):
                self.scales.setdefault(parent_of(key), {})[last_key(key)] = view
        self.needs_input_scale = settings.get("activation_scheme") == "static" or (
            bool(groups) and all(_is_static(each.get("input_activations")) for each in groups)
        )
        self.lacks_cache_scales = (
            self.method == "compressed-tensors"  # ModelOpt may leave them at 1.
            and _is_static(settings.get("kv_cache_scheme"))
            and _OF_CACHES.isdisjoint(map(last_key, run_time))
        )

    @cached_property
    def skipped(self) -> set[str]:
        """It takes a pass over every key, which `shared_flaws` does not need."""
        return skipped(self._skip_list, self.stored, self.config)

    def flaws(self, key: str, parts: Affine) -> tuple[Flaw, ...]:
        """The flaws of the weight at ``key``. Those that need values are read on demand."""
        module = parent_of(key)
        found: list[Flaw] = list(self._contradictions(key, parts))
        if parts.zero is not None and self._all(sym=True, symmetric=True, zero_point=False):
            found.append(partial(_uneven, parts.zero))
        if parts.codes.dtype.kind == "int" and self.widest < 8:
            found.append(partial(_too_wide, parts.codes, self.widest))
        for owner in {module, parent_of(module)}:  # A cache's scales lie beside the projections.
            found += [partial(_unusable, *scale) for scale in self.scales.get(owner, {}).items()]
        return tuple(found)

    def shared_flaws(self, views: Mapping[str, View]) -> tuple[Flaw, ...]:
        """The first layer that is not stored as the config says. It spoils the whole model."""
        layers = misstated(self.targets, self.excluded, views)
        head = tied_head(self.targets, self.excluded, views, self.config)
        return tuple(islice(chain(layers, head), 1))

    def _contradictions(self, key: str, parts: Affine) -> Iterator[str]:
        module, is_layer = parent_of(key), last_key(key) == "weight"
        if is_layer and (module in self.excluded or module in self.skipped):
            yield "is quantized, but its config excludes it"
        if self.load_in and (bits := parts.codes.dtype.bits) not in self.load_in:
            yield f"has codes of {bits} bits, but its config says load_in_{self.load_in[0]}bit"
        if parts.groups.of_column is not None and self._all(desc_act=False):
            yield "has reordered groups, but its config says desc_act is false"
        is_packed = parts.codes.dtype.kind == "uint" or parts.codes.dtype.bits < 8
        fitting = [name for name in self.formats if PACKS.get(name, is_packed) == is_packed]
        if self.formats and not fitting:
            stored = "packed" if is_packed else "unpacked"
            yield f"has {stored} codes, but its config says the format is {min(self.formats)}"
        sizes = [each.get("group_size") for each in self.options]
        is_grouped = all(type(size) is int and 0 < size < parts.codes.shape[-1] for size in sizes)
        if sizes and is_grouped and parts.scale.shape[-1] == 1:
            yield f"has no groups within its rows, but its config says group_size is {sizes[0]}"
        may_have_inputs = is_layer and "embed" not in module
        if may_have_inputs and len(parts.scale.shape) == len(parts.codes.shape) == 2:
            yield from self._other_granularity(parts.codes.shape, parts.scale.shape)
        if may_have_inputs and self._has_fp8_tiles(parts) and f"{key}_scale_inv" not in self.stored:
            yield "has a weight_scale, but with a weight_block_size loaders read weight_scale_inv"
        if self.needs_input_scale and may_have_inputs and not self._has_input_scale(module):
            yield "has no scale for its inputs, which its config says are static"
        if self.lacks_cache_scales:
            yield "has no k_scale, which the kv_cache_scheme of its config needs"

    def _other_granularity(self, codes: Shape, scales: Shape) -> Iterator[str]:
        strategies = {str(each.get("strategy")) for each in self.options}
        if codes[0] > 1 and strategies == {"tensor"} and scales[0] == codes[0]:
            yield "has scales for each row, but its config says the strategy is tensor"
        if codes[0] > 1 and strategies == {"channel"} and scales == (1, 1):
            yield "has one scale, but its config says the strategy is channel"
        if self.block and scales[1] == 1 and 0 < self.block[-1] < codes[1]:
            yield f"has no blocks within its rows, but its config says they are {self.block}"

    def _has_fp8_tiles(self, parts: Affine) -> bool:
        """Whether this is DeepSeek's layout. MXFP8 and FP4, with blocks of one row, vary more."""
        is_tiled = bool(self.block and self.block[0] > 1)
        return self.method == "fp8" and is_tiled and parts.codes.dtype.bits == 8

    def _has_input_scale(self, module: str) -> bool:
        return not _OF_INPUTS.isdisjoint(self.scales.get(module, ()))

    def _all(self, **spellings: bool) -> bool:
        """Whether every layer's settings say this, in one of its ``spellings``."""
        says = [any(each.get(k) is v for k, v in spellings.items()) for each in self.options]
        return bool(says) and all(says)


def needs_parts(settings: Settings) -> bool:
    """Whether a loader takes the weights to be quantized.

    MLX looks at what each layer has, and Transformers' FP8 layer also runs with a wider weight.
    """
    if settings.get("quant_method") == "compressed-tensors":  # It may concern only the caches.
        return any(each.get("weights") for each in config_groups(settings))
    is_off = settings.get("dequantize") or not settings.get("quant_algo", True)
    return settings.get("quant_method") not in ("mlx", "fp8") and not is_off


def _listed(settings: Settings, names: tuple[str, ...]) -> set[str]:
    """The entries of the lists with these ``names``."""
    lists = (settings.get(name) for name in names)
    return {str(entry) for entries in lists if isinstance(entries, list) for entry in entries}


def _switched_off(settings: Settings) -> list[str]:
    """The layers that MLX sets to false, and those of GPTQ's first rules, if these exclude."""
    if settings.get("quant_method") == "mlx":
        return [layer for layer, own in settings.items() if own is False]
    rules = takewhile(lambda rule: rule.startswith("-:"), settings.get("dynamic") or ())
    return [f"re:{rule[2:]}" for rule in rules]


def _is_static(scheme: object) -> bool:
    """Whether activations have a stored scale. NVFP4's "local" ones store only the global one."""
    return isinstance(scheme, dict) and scheme.get("dynamic") in (False, "local")


def _too_wide(codes: View, bits: int) -> str | None:
    first, half = codes.values(leading(codes.shape, _READ)), 1 << bits - 1
    fits = ((first >= -half) & (first < half)).all()
    return None if fits else f"has codes of more than the {bits} bits that its config says"


def _uneven(zero: View) -> str | None:
    first = zero.values(leading(zero.shape, _READ))
    is_even = not first.size or first.min() == first.max()
    return None if is_even else "has zero points that vary, but its config says it is symmetric"


def _unusable(name: str, scale: View) -> str | None:
    values = scale.values().astype(float)
    wrong = values[~((values > 0) & (values < float("inf")))]
    return f"has {wrong[0]:g} for its {name}, which must be positive" if wrong.size else None
