"""torchao's tensors in safetensors: ``fc.weight`` is ``fc._weight_qdata`` and so on.

The header's metadata has the class and the other attributes under the tensor's own key, as JSON.
"""

import json
import re
from typing import Any

from tensormatch.core.errors import Error
from tensormatch.core.quantization import RUN_TIME
from tensormatch.core.quantized.torchao import PARTS, wrapped_view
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
    joined = []
    for key, text in contents.metadata.items():
        if "_tensor_data_names" not in text or key in contents.views:
            continue
        module, _, name = key.rpartition(".")
        stored = Weight(contents.views, f"{module}._{name}_", key)
        with contents.parsing(f"the description of {key!r}"):
            try:
                joined.append((stored, _view(stored, json.loads(text))))
            except Error as error:
                if required:
                    raise contents.error(f"the quantized weight {key!r}: {error}") from error
    replace_parts(contents, joined)
    for key in list(filter(_OF_ACTIVATIONS.fullmatch, contents.views)):
        contents.set_aside(key, RUN_TIME)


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
