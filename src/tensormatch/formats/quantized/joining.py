"""Joins the parts of each quantized weight in a folder, as its config describes them.

To add a library, write a function from a `Weight` to an `Affine`, and give it a row in `METHODS`.
"""

import os
import re
from collections.abc import Callable, Iterable, Set
from itertools import product
from typing import Any, NamedTuple

from tensormatch.core.boxes import Shape
from tensormatch.core.dtypes import DTYPES, DType
from tensormatch.core.errors import Error
from tensormatch.core.quantization import RUN_TIME
from tensormatch.core.quantized.affine import Affine, Dequantized
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents, read_json
from tensormatch.formats.location import Hints, Location
from tensormatch.formats.quantized import bitsandbytes, compressed_tensors, floats, gptq, mlx
from tensormatch.formats.quantized.flaws import UNFOLLOWED, Expectations, needs_parts
from tensormatch.formats.quantized.targets import by_scheme
from tensormatch.formats.quantized.torchao import join_flattened
from tensormatch.formats.quantized.weights import Settings, Weight, replace_parts


class Layout(NamedTuple):
    """One way to store a quantized weight."""

    marker: str
    """A pattern for the end of a key that shows such a weight. The rest is its stem."""
    original: str
    """What follows the stem in the original's key."""
    join: Callable[[Weight, Settings], Affine | None]
    """Returns ``None`` if the tensors prove not to be a quantized weight."""


_FLOATS = Layout(r"_scale(_inv)?", "", floats.scaled)
METHODS = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8"), (_FLOATS,)),
    "mxfp4": (Layout("_scales", "", floats.mxfp4_blocks),),
    "modelopt": (Layout("_scale", "", floats.modelopt),),
    "compressed-tensors": (Layout("_(scale|packed)", "", compressed_tensors.join),),
    "gptq": (Layout(r"\bqweight", "weight", gptq.gptq),),
    "awq": (Layout(r"\bqweight", "weight", gptq.awq),),
    "auto-round": (Layout(r"\bqweight", "weight", gptq.auto_round),),
    "bitsandbytes": (
        Layout(r"\.quant_state\.bitsandbytes__(nf4|fp4)", "", bitsandbytes.four_bits),
        Layout(r"\bSCB", "weight", bitsandbytes.eight_bits),
    ),
    "mlx": (Layout(r"\b(scales|biases)", "weight", mlx.join),),
    "torchao": (),  # Its files describe their tensors themselves.
}
"""The layouts of each ``quant_method``."""

_OF_ACTIVATIONS = re.compile(
    r"(.*\.)?(input|output|activation|weight|[qkv]|kv|prob)(_global)?_(scale(_ub)?|zero_point)"
    r"|.*_activation_scale"
)
"""What a quantizer adds for use at run time. The original has nothing to compare it with."""
_OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ kept their settings before ``config.json`` had a place for them."""
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def join_weights(contents: Contents, folder: Location) -> None:
    """Replace the parts of each quantized weight with one view, under the original's key.

    A file has no config, so only what describes itself is joined in one.
    """
    join_flattened(contents, required="quantization_config" in folder.config)
    with folder.parsing("the quantization config"):
        if not (settings := _settings(folder)):
            return
        if unknown := _unknown_scheme(settings):
            remedy = "to compare the tensors as they are stored, give the weights' file or index"
            raise folder.error(f"{unknown} cannot be read; {remedy}")
        schemes = list(by_scheme(settings, contents.views))
    stored = set(contents.views)
    for (own, keys), layout in product(schemes, METHODS[_method(settings)]):
        _join_all(contents, keys, layout, own, _model_types(folder.config))
    for key in list(contents.views):
        if _OF_ACTIVATIONS.fullmatch(key):
            contents.set_aside(key, RUN_TIME)
    with folder.parsing("the quantization config"):
        _note_flaws(contents, settings, folder.config, stored)
        if _is_dequantized(contents, settings):
            flaw = f"{_method(settings)}, but no weight is stored so"
            contents.add_auxiliary("config.quantization_config", UNFOLLOWED, flaw)


def quantized_folder(path: str, keys: Iterable[str]) -> str | None:
    """The folder of the file ``path``, if loading that would join some of the file's ``keys``."""
    if not os.path.isfile(path):
        return None
    folder = Location(os.path.dirname(path) or os.curdir, Hints())
    try:
        with folder.parsing("the quantization config"):
            settings = _settings(folder)
            if not settings or _unknown_scheme(settings):
                return None
    except Error:  # A damaged config is no concern of one who asked for the file alone.
        return None
    markers = [layout.marker for layout in METHODS[_method(settings)]]
    is_part = any(re.search(f"(?:{marker})$", key) for key in keys for marker in markers)
    return folder.path if is_part else None


def _settings(folder: Location) -> Settings:
    for config in (folder.config, folder.config.get("text_config") or {}):
        if isinstance(own := config.get("quantization"), dict) and "group_size" in own:
            return {"quant_method": "mlx", **own}
        if found := config.get("quantization_config") or config.get("compression_config"):
            return found
    for name, method in _OLD_CONFIGS.items():
        if name in folder.names:
            file = folder.child(name).file
            found = read_json(file, "the config")
            found = {_OLD_NAMES.get(key, key): value for key, value in found.items()}
            return {"quant_method": method, **found} if "bits" in found else {}
    return {}


def _method(settings: Settings) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method", "unnamed")).lower().replace("auto_round", "auto-round")


def _unknown_scheme(settings: Settings) -> str | None:
    method = _method(settings)
    if method == "compressed-tensors" and (format := compressed_tensors.unknown_format(settings)):
        return f"the format {format!r} of compressed-tensors"
    return None if method in METHODS else f"the quantization method {method!r}"


def _model_types(config: dict[str, Any]) -> tuple[DType, ...]:
    """The type that the model had when it was quantized, if the config says."""
    name = str(config.get("dtype") or config.get("torch_dtype"))
    return (DTYPES[name],) if name in ("float16", "bfloat16") else ()


def _join_all(
    contents: Contents,
    keys: list[str],
    layout: Layout,
    settings: Settings,
    casts: tuple[DType, ...],
) -> None:
    marker = re.compile(f"(?:{layout.marker})$")
    joined = []
    marked = filter(None, map(marker.search, keys))
    for stem in dict.fromkeys(found.string[: found.start()] for found in marked):
        stored = Weight(contents.views, stem, stem + layout.original)
        if view := _view(contents, stored, layout, settings, casts):
            joined.append((stored, view))
    replace_parts(contents, joined)
    for stored, view in joined:
        if f"{stored.stem}qweight" in stored.taken:
            _set_aside_zeros(contents, f"{stored.stem}bias", view.shape[:1])


def _view(
    contents: Contents, stored: Weight, layout: Layout, settings: Settings, casts: tuple[DType, ...]
) -> View | None:
    with contents.parsing(f"the quantization of {stored.key!r}"):
        try:
            if (parts := layout.join(stored, settings)) is None:
                return None
            limits = parts.limits._replace(casts=parts.limits.casts + casts)
            return parts._replace(limits=limits).view()
        except Error as error:
            raise contents.error(f"the quantized weight {stored.key!r}: {error}") from error


def _is_dequantized(contents: Contents, settings: Settings) -> bool:
    """Whether a loader would look for quantized weights, and find none at all."""
    if contents.format not in ("safetensors", "pytorch") or not needs_parts(settings):
        return False
    has_wrappers = any(holder.form == "wrapper" for holder in contents.holders.values())
    # compressed-tensors can save plain weights with the scales by which it rounds them as it runs.
    status = settings.get("quantization_status")
    is_plain = settings.get("format") == "dense" or status != "compressed"
    has_scales = is_plain and any(key.endswith("weight_scale") for key in contents.auxiliary)
    has_codes = any(view.quantization for view in contents.views.values())
    return not (has_codes or has_scales or has_wrappers)


def _note_flaws(contents: Contents, settings: Settings, config: Settings, stored: Set[str]) -> None:
    views, kinds = contents.views, contents.skipped
    run_time = {key: contents.auxiliary[key] for key, kind in kinds.items() if kind == RUN_TIME}
    shared = Expectations(settings, config, stored, run_time).shared_flaws(views)
    for own, keys in by_scheme(settings, views):
        wanted = Expectations(own, config, stored, run_time)
        for key in keys:
            view = views[key]
            if isinstance(view, Dequantized) and (flaws := wanted.flaws(key, view.parts) + shared):
                assert view.quantization is not None
                views[key] = view.replace(quantization=view.quantization._replace(flaws=flaws))


def _set_aside_zeros(contents: Contents, key: str, shape: Shape) -> None:
    """AutoGPTQ gave every quantized layer a bias, with zeros where the original has none."""
    bias = contents.views.get(key)
    if bias is not None and bias.shape == shape and not bias.values().any():
        contents.set_aside(key, "bias of zeros")
