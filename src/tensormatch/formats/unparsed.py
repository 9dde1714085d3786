"""Files in no known format, inside a folder or archive. Only its name can leave one out."""

import re
from codecs import BOM_UTF8

from tensormatch.core.dtypes import DTYPES
from tensormatch.formats import limits
from tensormatch.formats.contents import Contents
from tensormatch.formats.io.source import Held, Part, Source
from tensormatch.formats.io.views import Stored
from tensormatch.formats.text.settings import add_settings, is_settings
from tensormatch.tensor.tensor_map import TokenizerFile

_LEFT_OUT = re.compile(
    r"""
    # Documents.
    .*\.(md|rst|pdf|html?|tex|bib|cff|docx?)
    | (readme|.*licen[cs]e|notice|copying|changelog|authors|notes|.*use_policy)
      (?-i:[-_][A-Z\d.]+)*(\.txt)?
    # Code. Weights are often written as a C header, or as a C file that is named after them.
    | .*\.(py[cix]?|ipynb|sh|bat|[cm]?js|css|cuh?|jinja|patch)
    | (?!.*(model|weight|bias|data)).*\.(cc?|cpp)
    | (make|docker|model)file | requirements.*\.txt | cmakelists\.txt | pyproject\.toml
    # Pictures.
    | .*\.(png|jpe?g|gif|webp|svg|ico|mp4|webm)
    # Logs.
    | .*\.(log(\.\d+)?|wandb) | (.*[-_])?log\.(txt|jsonl) | (nohup|slurm-.*)\.(out|err)
    | stderr(\.txt)? | events\.out\.tfevents.* | trainer_state\.json
    # What tools keep for themselves.
    | thumbs\.db | desktop\.ini | .*\.(md5|sha\d+|chk|lock) | (md5|sha\d+)sums(\.txt)?
    | latest(_checkpointed_iteration\.txt)? | commit_success\.txt
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TOKENIZER = re.compile(
    r"""
    # NeMo puts a hash before the names.
    .*\.(spm|tiktoken|vocab|bpe) | bpe\.codes
    | ([0-9a-f]+_)?(tokenizer|spiece|spm|sentencepiece).*\.model.*
    | ([0-9a-f]+_)?(tokenizer(_config)?|vocab(ulary|-src|-tgt)?|merges|tekken)\.(json|txt)
    | (added_tokens|special_tokens_map|normalizer)\.json | chat_template\.(json|jinja)
    | additional_chat_templates\..*\.jinja
    """,
    re.IGNORECASE | re.VERBOSE,
)
_BINARY = re.compile(r".*\.(bin|raw|dat|weights)", re.IGNORECASE)
"""Small integers can look like text."""
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]")


class Bytes(Stored):
    """All of a file, as it stands for values that cannot be parsed."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, 0, DTYPES["uint8"], (source.size,))


def is_left_out(name: str) -> bool:
    """Whether a file's name says that it is none of a model's values or settings."""
    return bool(_LEFT_OUT.fullmatch(name) or _TOKENIZER.fullmatch(name))


def add_unparsed(contents: Contents, name: str, source: Source, *, key: str) -> None:
    """Add the file called ``name`` as settings or as bytes. Text without a digit is auxiliary."""
    name = name.rpartition("/")[2]
    if _TOKENIZER.fullmatch(name):
        contents.tokenizers[key] = TokenizerFile(name, source)
    elif is_left_out(name):
        contents.skipped[key] = "file"
    elif is_settings(name):
        add_settings(contents, name, source, key=key)
    elif _BINARY.fullmatch(name) or source.size > limits.HEADER_BYTES or not is_text(source):
        contents.add(key, Bytes(source))
    else:
        add_text(contents, source, key)


def add_text(contents: Contents, source: Source, key: str) -> None:
    """Add a file that starts as text, without regard to its BOM and line ends."""
    content = source.head(source.size)
    if _CONTROL.search(content):  # Binary values can follow a long heading.
        contents.add(key, Bytes(source))
        return
    start = len(BOM_UTF8) if content.startswith(BOM_UTF8) else 0
    text = content[start:].replace(b"\r\n", b"\n").rstrip(b"\n")
    is_on_disk = content.startswith(text, start)
    plain = Part(source, start, len(text), source.label) if is_on_disk else Held(text, source.label)
    if re.search(rb"\d", text):
        contents.add(key, Bytes(plain))
    else:
        contents.add_auxiliary(key, "file", text.decode(errors="backslashreplace"))


def is_text(source: Source) -> bool:
    """Whether the file starts as UTF-8 text does. The last character read may have been cut."""
    head = source.head(4096)
    text = head.decode(errors="replace")
    return not _CONTROL.search(head) and "\ufffd" not in text[: -1 if source.size > 4096 else None]
