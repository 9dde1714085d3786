"""Loading and saving files. `table.py` lists the formats, and each reader gives lazy tensors."""

from tensormatch.formats.loading import is_raw_dump, load, load_pair
from tensormatch.formats.quantized.joining import quantized_folder
from tensormatch.formats.saving import save

__all__ = ["is_raw_dump", "load", "load_pair", "quantized_folder", "save"]
