"""The settings in which two quantized models can differ, though their weights are equal."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensormatch.core.paths import joined
from tensormatch.formats.quantized.flaws import UNFOLLOWED
from tensormatch.formats.quantized.weights import config_groups
from tensormatch.pairing.conventions.setting import Setting

if TYPE_CHECKING:
    from tensormatch.tensor.tensor_map import TensorMap

_OF_WEIGHTS = ("quant_method", "bits", "weight_block_size", "weights")
_IF_STATED = ("activation_scheme", "activation_scale_ub", "quant_algo", "llm_int8_threshold")
_IN_GROUPS = ("weights", "input_activations", "output_activations")
_OF_A_SCHEME = ("type", "num_bits", "strategy", "group_size", "dynamic", "symmetric")


def paired_schemes(
    actual: Mapping[str, Any], expected: Mapping[str, Any]
) -> Iterator[tuple[Setting, Setting]]:
    """How two configs quantize activations and caches, if they quantize weights in the same way."""
    one, other = _schemes(actual), _schemes(expected)
    if not (one and other) or any(one[name] != other[name] for name in _OF_WEIGHTS):
        return
    for name in one:
        if name in other and name not in _OF_WEIGHTS and (one[name] or other[name]):
            key = f"quantization_config.{name}"
            yield Setting(key, key, one[name]), Setting(key, key, other[name])


def unfollowed_schemes(
    actual: Mapping[str, "TensorMap"], expected: Mapping[str, "TensorMap"]
) -> Iterator[tuple[str, Setting, Setting]]:
    """The schemes that dequantized folders still state. Each matches only the same fault."""
    one, other = (
        {
            joined(root, key): file.auxiliary[key]
            for root, file in files.items()
            for key, kind in file.skipped.items()
            if kind == UNFOLLOWED
        }
        for files in (actual, expected)
    )
    name = "quantization_config"
    for path in one | other:
        yield path, Setting(name, name, one.get(path)), Setting(name, name, other.get(path))


def _schemes(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = config.get("quantization_config")
    if not isinstance(settings, dict):
        return {}
    found = {name: settings.get(name) for name in _OF_WEIGHTS}
    found |= {name: settings[name] for name in _IF_STATED if name in settings}
    for name in _IN_GROUPS:  # The names of the groups, and their order, mean nothing.
        schemes = {_in_words(group.get(name)) for group in config_groups(settings)}
        found[name] = "; ".join(sorted(filter(None, schemes))) or None
    return found | {"kv_cache_scheme": _in_words(settings.get("kv_cache_scheme"))}


def _in_words(scheme: object) -> str | None:
    if not isinstance(scheme, dict):
        return str(scheme) if scheme else None
    stated = {"type": "int", "symmetric": True} | scheme
    return " ".join(f"{name}={stated[name]}" for name in _OF_A_SCHEME if stated.get(name))
