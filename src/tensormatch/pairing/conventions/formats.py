"""`align`: chooses the convention for a converted file."""

from tensormatch.pairing.conventions.aligned import Aligned
from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.conventions.gguf import conversion
from tensormatch.pairing.conventions.gguf.metadata import Metadata
from tensormatch.pairing.conventions.onnx import export
from tensormatch.pairing.maps.building import Views
from tensormatch.tensor.tensor_map import TensorMap


def align(file: TensorMap, stored: Views, other: TensorMap | None, views: Views) -> Aligned:
    """Bring the tensors of ``file`` into line with the ``views`` that face them.

    ``other`` is the file that holds those, if one does.
    """
    format, other_format = (side and side.metadata.get("format") for side in (file, other))
    if format == "onnx":
        return export.align(stored, views, both_are_onnx=other_format == "onnx")
    if format != "gguf" or other_format == "gguf":
        return Aligned(stored, views)
    parsed = other.configs.get("") if other is not None else None
    config = Config.of_json(parsed) if isinstance(parsed, dict) else None
    return conversion.align(stored, views, Metadata(file.metadata), config)
