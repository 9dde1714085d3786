"""What the names in a model's folder say: which file is the model, and which may be dropped."""

import re
from typing import NamedTuple

from tensormatch.formats.location import Location

_WEIGHTS = re.compile(
    r"(?P<stem>(diffusion_)?pytorch_model|adapter_model|model)(\.(?P<variant>\w+))?"
    r"(?P<number>-\d{5}-of-\d{5,6})?(\.(?P<after_number>\w+))?\.(?P<suffix>safetensors|bin)"
    r"(\.(?P<before_index>\w+))??(?P<index>\.index(\.(?P<in_index>\w+))?\.json)?"
)
"""Versions of Transformers and Diffusers put a variant such as ``fp16`` in any of four places."""
_PRECISION = r"(b?f|fp|u?int|q)\d+\w*|half|quantized"
_CONFIGS = {"config.json", "adapter_config.json"}

COPY = re.compile(
    r"((diffusion_)?(pytorch|tf|flax|rust|openvino)_model|adapter_model|model|consolidated)"
    rf"([-._]({_PRECISION})|-\d+-of-\d+|\.\d\d|\.weights)*"
    r"(\.(safetensors|bin|pth?|ckpt|npz|h5|keras|msgpack|ot|onnx(_data)?|data|gguf|tflite|pte|xml"
    rf"|index|json|{_PRECISION}))+",
    re.IGNORECASE,
)
"""A file that may hold the model's weights again, in another format or precision."""
COPY_FOLDER = re.compile(r"onnx|openvino|coreml|gguf|tflite|original", re.IGNORECASE)
TRAINING_STATE = re.compile(
    r"(optimizer|(lr_)?scheduler|rng_state|random_states|training_args)([-_.]\d+)*(\.\w+)?"
    r"|scaler\.pt|checkpoint-\d+|global_step\d+"
)
"""What Transformers' ``Trainer``, Accelerate and DeepSpeed save only to resume a run."""


class WeightsFile(NamedTuple):
    """A file that Hugging Face's loaders would take for the model, or for a shard of it."""

    name: str
    stem: str
    variant: str
    suffix: str
    form: str
    """``index``, ``shard`` or ``single``."""

    @property
    def checkpoint(self) -> tuple[str, str, str]:
        """What the files of one checkpoint have in common."""
        return self.stem, self.variant, self.suffix


def model_weights(folder: Location) -> list[WeightsFile]:
    """The files in ``folder`` that could be the model, the one that loaders prefer first."""
    return sorted(filter(None, map(weights_file, folder.names)), key=_preference)


def weights_file(name: str) -> WeightsFile | None:
    parts = _WEIGHTS.fullmatch(name)
    if parts is None:
        return None
    variants = parts.group("variant", "after_number", "before_index", "in_index")
    form = "index" if parts["index"] else "shard" if parts["number"] else "single"
    return WeightsFile(name, parts["stem"], ".".join(filter(None, variants)), parts["suffix"], form)


def is_model_folder(location: Location) -> bool:
    """One weights file could be any checkpoint. It takes a config, an index or a second one."""
    weights = model_weights(location)
    if any(file.form == "index" for file in weights) or not _CONFIGS.isdisjoint(location.names):
        return bool(weights)
    return len({(file.checkpoint, file.form) for file in weights if _is_plain(file)}) > 1


def _is_plain(file: WeightsFile) -> bool:
    return not file.variant or re.fullmatch(_PRECISION, file.variant) is not None


def _preference(file: WeightsFile) -> tuple[bool, ...]:
    return (
        file.stem == "adapter_model",
        not _is_plain(file),
        bool(file.variant),
        file.suffix != "safetensors",
        file.form != "index",
    )
