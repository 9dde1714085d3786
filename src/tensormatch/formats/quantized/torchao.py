"""torchao's tensors in safetensors: ``fc.weight`` is ``fc._weight_qdata`` and so on.

The header's metadata has the class and the other attributes under the tensor's own key, as JSON.
"""

import json
import re
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.quantization import RUN_TIME
from tensormatch.core.quantized.torchao import OF_ACTIVATIONS, PARTS, wrapped_view
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.quantized.weights import Weight, replace_parts

_MARK = "tensor_names"
_OF_ACTIVATIONS = re.compile(
    r".*\._\w+_act_(pre_scale|quant_scale|quant_zero_point|per_tensor_scale)"
)


def join_flattened(contents: Contents, required: bool = False) -> None:
    """Join each tensor whose class is known and whose parts are all here.

    If that is ``required``, any other is an error. Otherwise it stays in parts, as in one shard.
    """
    if _MARK not in contents.metadata:
        return
    joined, inputs = [], {}
    for key, text in contents.metadata.items():
        if "_tensor_data_names" not in text or key in contents.views:
            continue
        module, _, name = key.rpartition(".")
        stored = Weight(contents.views, f"{module}._{name}_", key)
        with contents.parsing(f"the description of {key!r}"):
            try:
                view = _view(stored, described := json.loads(text))
                joined.append((stored, view))
                # With the type in its key, this faces only that of a weight of the same type.
                inputs[f"{key}@{view.type_name}.inputs"] = _of_inputs(described)
            except Error as error:
                if required:
                    raise contents.error(f"the quantized weight {key!r}: {error}") from error
    replace_parts(contents, joined)
    for key in list(filter(_OF_ACTIVATIONS.fullmatch, contents.views)):
        contents.set_aside(key, RUN_TIME)
    for key, text in inputs.items():
        contents.add_auxiliary(key, "scheme for activations", text)


def _of_inputs(described: dict[str, Any]) -> str:
    """Which of the attributes that treat a layer's inputs are set."""
    settings = [name for name, value in described["_data"].items() if value is not None]
    names = (*settings, *described["_tensor_data_names"])
    return ", ".join(sorted(name for name in names if name.startswith(OF_ACTIVATIONS))) or "none"


def _view(stored: Weight, described: dict[str, Any]) -> View:
    attributes = {
        name: value.get("_data") if isinstance(value, dict) else value
        for name, value in described["_data"].items()
    }
    for name in described["_tensor_data_names"]:
        attributes[name] = stored[name] if name in PARTS else name
    view = wrapped_view(described["_type"], attributes)
    if view is None:
        raise Error(f"torchao's {described['_type']} cannot be read")
    return view
