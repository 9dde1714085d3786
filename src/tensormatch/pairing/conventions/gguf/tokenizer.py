"""What llama.cpp's converter copies from the original's tokenizer."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensormatch.formats.io.source import Source
from tensormatch.formats.text.tokenizers import FAST, Tokenizer, read_tokenizer

Stated = Iterator[tuple[str, Any, Any]]
"""Names, each with its value on both sides."""

_COPIED = ("gpt2", "llama", "t5", "bert")
"""GGUF's kinds of tokenizer whose tokens are the original's."""
_FROM_SENTENCEPIECE = ("llama", "t5")
"""These may come from SentencePiece's own file, which lacks some tokens and marks fewer special."""
_FILLER = re.compile(r"\[PAD\d+\]")
"""The converter fills a vocabulary up to the size of the embedding."""
_NORMAL = 1
"""The type of a token that llama.cpp does not look for in a text before it splits that."""


def copied(entries: Mapping[str, Any], files: Mapping[str, Source]) -> Stated:
    """Settings and whole tables, from a GGUF file's ``entries`` and then from the ``files``."""
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in entries.items()}
    tokens, kind = stated.get("tokens"), stated.get("model")
    architecture = entries.get("general.architecture")
    is_patched = architecture == "internlm2"
    if not isinstance(tokens, list) or kind not in _COPIED or is_patched or FAST not in files:
        return
    original = read_tokenizer(files)
    if kinds := _kinds_for(original):
        yield "model", kind, kind if kind in kinds else kinds[0]
    wanted = original.tokens | original.added
    own = {at: _as_original(str(token), kind, wanted.get(at)) for at, token in enumerate(tokens)}
    may_lack = kind != "gpt2"
    filled = {at for at in own if _FILLER.fullmatch(own[at]) and (may_lack or at not in wanted)}
    ids = sorted((own.keys() | original.tokens.keys()) - filled)
    yield "tokens", {at: own.get(at) for at in ids}, {at: wanted.get(at) for at in ids}
    if original.merges and (stated.get("merges") or kind == "gpt2"):
        yield "merges", stated.get("merges", []), original.merges
    if isinstance(types := stated.get("token_type"), list) and kind not in _FROM_SENTENCEPIECE:
        ids = sorted(original.special.intersection(range(len(types))) - filled)
        marks = {wanted[at]: types[at] != _NORMAL for at in ids}
        yield "special", marks, dict.fromkeys(marks, True)
    yield from _of_roles(stated, own, original)
    if architecture != "llada":  # It is given a BOS, whatever its tokenizer does.
        yield from _of_additions(stated, original)


def _kinds_for(original: Tokenizer) -> tuple[str, ...]:
    """GGUF's kinds that can run it. An old ``tokenizer.json`` does not name its algorithm."""
    if original.scores:
        return "t5", "llama"
    if original.merges:
        return ("gpt2",) if "ByteLevel" in original.settings["pre_tokenizer"] else ("llama", "gpt2")
    return ("bert",) if "model.max_input_chars_per_word" in original.settings else ()


def _as_original(token: str, kind: str, original: str | None) -> str:
    """Undo the converter's changes: it marks where BERT's words start, and unmarks some spaces."""
    if original is None or token == original:
        return token
    marked = original[2:] if original.startswith("##") else f"\u2581{original}"
    return (
        original
        if token == (marked if kind == "bert" else original.replace("\u2581", " "))
        else token
    )


def _of_roles(stated: Mapping[str, Any], tokens: Mapping[int, str], original: Tokenizer) -> Stated:
    settings = original.settings
    # The converter takes the last token of a text for the end, whatever the config calls so.
    ends = settings["after_text"] or [settings.get("eos_token")]
    for name, token in (("bos_token", settings.get("bos_token")), ("eos_token", ends[-1])):
        if token in original.added.values() and (at := str(stated.get(f"{name}_id"))).isdigit():
            yield name, tokens.get(int(at)), token


def _of_additions(stated: Mapping[str, Any], original: Tokenizer) -> Stated:
    """Whether a text gets a BOS and an EOS.

    Where the config and the post-processor disagree, either is right: versions of Transformers and
    of the converter differ in which they follow.
    """
    before, after = original.around
    added = {"add_eos_token": bool(after)}
    # GGUF cannot state any other start.
    if before in ([], [original.settings.get("bos_token", original.settings.get("cls_token"))]):
        added["add_bos_token"] = bool(before)
    for name, is_added in added.items():
        if name in stated and original.settings.get(name, is_added) == is_added:
            yield name, stated[name] == "True", is_added
