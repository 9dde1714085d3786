"""One reader for each file format, giving lazy tensors, and `save`."""

from tensormatch.formats.loading import load, load_pair
from tensormatch.formats.saving import save

__all__ = ["load", "load_pair", "save"]
