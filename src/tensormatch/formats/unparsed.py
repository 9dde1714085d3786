"""Files in no known format, inside a folder or archive. Any that may hold numbers is compared."""

import re

from tensormatch.core.dtypes import DTYPES
from tensormatch.core.view import View
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Source
from tensormatch.formats.io.views import Stored

_NOT_NUMBERS = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|ico|pdf|mp4|webm|pyc|log|md|wandb)"
    r"|events\.out\.tfevents.*|Thumbs\.db|.*\.spm"
    r"|([0-9a-f]+_)?(tokenizer|spiece|sentencepiece).*\.model.*",
    re.IGNORECASE,
)
"""Pictures, logs and tokenizers, which are known by name to be no tensors."""
_BINARY = re.compile(r".*\.(bin|raw|dat|weights|mtx)", re.IGNORECASE)
"""Small integers can look like text."""
_FLOAT = re.compile(rb"[-+]?\d*\.\d+(e[-+]?\d+)?f?", re.IGNORECASE)
_WHOLE = re.compile(rb"[-+]?\d+|(0x)?[\da-f]{2,16}", re.IGNORECASE)
_PRINTED = re.compile(rb"(?<![.\w])(\w*tensor|(masked_)?array)\((data=)?[\[\d-]", re.IGNORECASE)
"""An array as PyTorch, NumPy or JAX prints it."""
_CODE = re.compile(r".*\.(py[ix]?|ipynb|[cm]?js|html?|rst|cc?|cpp|cuh?|h|hpp|jinja)", re.I)
_RECORDS = re.compile(r".*\.(jsonl|ndjson|h|hpp|inc)", re.IGNORECASE)
"""Text in which a list of floats is data, however many words surround it."""
_FLOATS = re.compile(rb"[\[{]\s*-?\d+\.\d[-+\w]*\s*,\s*-?\d")
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")


def add_unparsed(contents: Contents, name: str, source: Source, *, key: str) -> None:
    """List the file called ``name`` if it is text or a picture, or else add its bytes."""
    if _NOT_NUMBERS.fullmatch(name) or _is_document(name, source):
        contents.skipped[key] = "file"
    else:
        contents.add(key, as_bytes(source))


def _is_document(name: str, source: Source) -> bool:
    """Whether a file is text, and no list of values such as a printed tensor or a hex dump.

    Binary values can follow a long heading, so its end counts too.
    """
    if _BINARY.fullmatch(name) or not is_text(source):
        return False
    if _holds_array(name, source.head(1 << 16)):
        return False
    tail = source.fetch(max(source.size - 4096, 0), source.size, "its end")
    words = re.findall(rb"[-+.\w]+", tail)
    numbers = list(filter(_FLOAT.fullmatch, words))
    if not name.lower().endswith(".json"):  # A config may list the ids of many tokens.
        numbers += filter(_WHOLE.fullmatch, words)
    is_values = 3 * len(numbers) > 2 * len(words)
    return not (is_values or _CONTROL.search(tail))


def _holds_array(name: str, head: bytes) -> bool:
    if _RECORDS.fullmatch(name):
        return _FLOATS.search(head) is not None
    return not _CODE.fullmatch(name) and _PRINTED.search(head) is not None


def as_bytes(source: Source) -> View:
    return Stored(source, 0, DTYPES["uint8"], (source.size,))


def is_text(source: Source) -> bool:
    """Whether the file starts as UTF-8 text does. The last character read may have been cut."""
    head = source.head(4096)
    text = head.decode(errors="replace")
    return not _CONTROL.search(head) and "\ufffd" not in text[: -1 if source.size > 4096 else None]
