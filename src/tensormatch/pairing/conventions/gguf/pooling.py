"""How an embedding model pools its tokens: in GGUF's metadata, or in a folder's pooling module."""

from collections.abc import Mapping

from tensormatch.core.paths import joined
from tensormatch.pairing.conventions.config import Config
from tensormatch.pairing.conventions.gguf.metadata import Metadata
from tensormatch.pairing.conventions.setting import Setting

_POOLING = "pooling_type"
_MODES = ("none", "mean", "cls", "lasttoken")
"""GGUF's types in order. The next is a reranker's, which the converter sets whatever the folder."""


def poolings(models: Mapping[str, object]) -> dict[str, Setting]:
    """The pooling of each model that states exactly one, by its path."""
    found = {}
    for root, model in models.items():
        if isinstance(model, Metadata):
            spelling, mode = _POOLING, _of_gguf(model)
        else:
            spelling, mode = "pooling_mode", _of_folder(root, models)
        if isinstance(mode, str):
            found[root] = Setting(_POOLING, spelling, mode)
    return found


def _of_gguf(metadata: Metadata) -> object:
    code = metadata.value(_POOLING)
    is_fixed = metadata.architecture == "neo-bert"  # The converter does not read its modules.
    return _MODES[int(code)] if code in range(len(_MODES)) and not is_fixed else None


def _of_folder(root: str, models: Mapping[str, object]) -> object:
    """The mode of the first pooling module in Sentence Transformers' ``modules.json``."""
    listing = models.get(joined(root, "modules.json"))
    modules = listing.get("items") if isinstance(listing, dict) else None
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and str(module.get("type")).endswith("Pooling"):
            config = models.get(joined(root, str(module.get("path"))))
            return Config.of_json(config).get("pooling_mode") if isinstance(config, dict) else None
    return None
