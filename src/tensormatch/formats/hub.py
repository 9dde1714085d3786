"""``hf://owner/model[@revision][/path]``: a model on the Hugging Face Hub, through its cache."""

import glob
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tensormatch.formats.contents import library
from tensormatch.formats.io.companions import NUMBERED
from tensormatch.formats.io.source import Labeled, label_of

_SCHEME = re.compile("hf:/+")  # A `Path` drops the second slash.
_ADDRESS = re.compile(
    r"(?P<repository>[^/@]+(/[^/@]+)?)(@(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<path>.*))?"
)
_MODEL = re.compile(r"\w[\w.-]*/[\w.-]+")
_EXPORTS = [
    *(f"{folder}/*" for folder in ("original", "onnx", "openvino", "coreml", "metal")),
    *(f"*.{suffix}" for suffix in ("gguf", "onnx", "onnx_data", "tflite", "ot", "h5", "msgpack")),
    *("*.fp16.*", "*.fp16-*", "*.non_ema.*"),
]
"""The same weights again, for other runtimes or in another precision."""
_SECOND_CHOICES = ["pytorch_model*", "*diffusion_pytorch_model*.bin*", "consolidated*"]
"""The same weights again, if there are safetensors files."""


def local_path(path: str) -> str:
    """``path`` itself or, for an ``hf://`` address, where the cache has it after a download."""
    scheme = _SCHEME.match(path)
    return path if scheme is None else _Address(path, path[scheme.end() :]).downloaded()


def as_address(path: str) -> str:
    """Advice for a missing ``path`` that reads like ``owner/model``, and otherwise nothing."""
    if not _MODEL.fullmatch(path) or os.path.lexists(os.path.dirname(path)):
        return ""
    has_suffix = os.path.splitext(path)[1][1:2].isalpha()  # That of Llama-3.2-1B is no suffix.
    return "" if has_suffix else f"; for a model on the Hugging Face Hub, write hf://{path}"


class _Address(Labeled):
    def __init__(self, given: str, rest: str) -> None:
        self.label = label_of(given)
        parts = _ADDRESS.fullmatch(rest)
        if parts is None or os.pardir in rest.split("/"):
            raise self.error("an address has the form hf://owner/model[@revision][/path]")
        self.repository, self.path = parts["repository"], (parts["path"] or "").strip("/")
        self.revision = parts["revision"] and unquote(parts["revision"])

    def downloaded(self) -> str:
        """Download what a comparison reads, and no other copy of the weights."""
        if self.path:
            return self._one_path()
        folder = self._snapshot(ignore_patterns=_EXPORTS + _SECOND_CHOICES)
        if not any(Path(folder).rglob("*.safetensors")):
            folder = self._snapshot(ignore_patterns=_EXPORTS)
        return folder

    def _one_path(self) -> str:
        """A file comes with its other shards or its external data, and a folder with its files."""
        numbered = NUMBERED.fullmatch(self.path)
        stem = numbered["stem"] if numbered else self.path
        if stem.endswith(".index.json"):
            stem, suffix = os.path.splitext(stem.removesuffix(".index.json"))
            pattern = f"{glob.escape(stem)}*{suffix}*"
        else:
            pattern = f"{glob.escape(stem)}*"
        path = os.path.join(self._snapshot(allow_patterns=[pattern]), self.path)
        if not os.path.exists(path):
            raise self.error(f"the repository has no {self.path!r}")
        return path

    def _snapshot(self, **patterns: Any) -> str:
        hub = library(self, "huggingface_hub", "hub")
        try:
            return hub.snapshot_download(self.repository, revision=self.revision, **patterns)
        except Exception as error:  # Its own errors, and those of whichever HTTP client it uses.
            raise self.error(f"cannot download it: {' '.join(str(error).split())}") from error
