"""A tokenizer's files, read as what decides the ids of a text, however a version saves that."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensormatch.formats.contents import parse_any_json, read_json, read_whole
from tensormatch.formats.io.source import Source

_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
FAST, _ADDED, _TEMPLATE = "tokenizer.json", "added_tokens.json", "chat_template.jinja"
PROCESSORS_TEMPLATE = "chat_template.json"
TEMPLATES = "additional_chat_templates"
"""The subfolder with a file for each named chat template."""
MERGED = (*_CONFIGS, FAST, _ADDED, _TEMPLATE, PROCESSORS_TEMPLATE, TEMPLATES)
"""The files among which versions of Transformers move what they state."""
_OPTION = re.compile(
    r".*_token|do_.*|add_prefix_space|legacy|strip_accents|tokenize_chinese_chars"
    r"|split_special_tokens|padding_side|truncation_side"
)
_NO_LIMIT = 1e20
"""Transformers saves a length above this as a placeholder, when it was given none."""
_OVERRULED_BY = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
_MARKS_SPACES = ("Prepend", "Replace", "Strip", "Metaspace", "WhitespaceSplit")
"""Versions build SentencePiece's handling of spaces from different ones of these steps."""
_SPACE = {"String": " "}
_GENERIC = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
"""The classes that take ``tokenizer.json`` as it is."""


@dataclass
class Tokenizer:
    """What one side states. A table that it does not state is empty."""

    tokens: dict[int, str] = field(default_factory=dict)
    added: dict[int, str] = field(default_factory=dict)
    """The tokens that are matched whole. They overrule the others."""
    special: set[int] = field(default_factory=set)
    named: set[str] = field(default_factory=set)
    """The tokens that its configs call special. Loading may append them, or mark them so."""
    is_generic: bool = False
    """Whether it has a ``tokenizer.json``, and no class that builds on that."""
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Tables about single tokens. An entry counts only where both sides have it."""
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    around: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    """The tokens that the post-processor puts before a text and after it, whatever the config."""
    settings: dict[str, Any] = field(default_factory=dict)


def read_tokenizer(files: Mapping[str, Source]) -> Tokenizer:
    """The tokenizer that Transformers would load from a folder with these files."""
    configs = _configs(files)
    found, config = Tokenizer(), _merged(configs)
    with next(iter(files.values())).parsing("the tokenizer beside it"):
        config = {key: _content(value) for key, value in config.items()}
        found.named = {token for stated in configs for token in _named(stated)}
        found.is_generic = FAST in files and config.get("tokenizer_class") in _GENERIC
        fast = read_json(files[FAST], FAST) if FAST in files else {}
        if FAST in files:
            _add_fast(found, fast, config)
        else:
            _add_slow(found, files)
        found.settings |= {key: value for key, value in config.items() if _OPTION.fullmatch(key)}
        length = config.get("model_max_length", config.get("max_len"))
        if isinstance(length, int | float) and length <= _NO_LIMIT:
            found.settings["model_max_length"] = length
        if _ADDED in files:
            found.added = {at: token for token, at in read_json(files[_ADDED], _ADDED).items()}
        _add_added(found, fast, config)
    return found


def read_templates(files: Mapping[str, Source], of_processor: bool = False) -> dict[str, str]:
    """The chat templates that Transformers would load for a tokenizer, by their names.

    A processor prefers a file of its own.
    """
    stated = _merged(_configs(files)).get("chat_template")
    stated = _text(files[_TEMPLATE]) if _TEMPLATE in files else stated
    if PROCESSORS_TEMPLATE in files and (of_processor or stated is None):
        stated = read_json(files[PROCESSORS_TEMPLATE], PROCESSORS_TEMPLATE).get("chat_template")
    with next(iter(files.values())).parsing("the chat template beside it"):
        if isinstance(stated, list):
            stated = {each["name"]: each["template"] for each in stated}
        found = {"default": stated} if isinstance(stated, str) else dict(stated or {})
    for name in files:
        if name.startswith(TEMPLATES):
            found[name.split(".", 1)[1].removesuffix(".jinja")] = _text(files[name])
    return {str(name): str(text) for name, text in found.items()}


def _configs(files: Mapping[str, Source]) -> list[dict[str, Any]]:
    parsed = (read_json(files[name], name) for name in _CONFIGS if name in files)
    return [{key: value for key, value in each.items() if value is not None} for each in parsed]


def _merged(configs: list[dict[str, Any]]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for stated in configs:
        # The map is the older file. It overrules only a config of its own age.
        config = stated | config if "added_tokens_decoder" in config else config | stated
    return config


def _named(config: dict[str, Any]) -> Iterator[str]:
    """The tokens that have a role, and those in a list or a table of special ones."""
    tokens = [value for key, value in config.items() if key.endswith("_token")]
    for key, group in config.items():
        if key.endswith("_special_tokens") and isinstance(group, list | dict):
            tokens += group.values() if isinstance(group, dict) else group
    return (token for token in map(_content, tokens) if isinstance(token, str))


def content_of(name: str, source: Source) -> Any:
    """One of a tokenizer's other files, without what a save may change."""
    if name.endswith(".json"):
        return parse_any_json(source, read_whole(source, name), name)
    if not name.endswith((".txt", ".tiktoken", ".vocab", ".codes")):
        return f"SHA-256 {digest(source)[:16]}"
    lines = _lines(source)
    return lines[1:] if lines[0].startswith("#version") else lines


def digest(source: Source) -> str:
    return hashlib.file_digest(source.stream(), "sha256").hexdigest()


def _text(source: Source) -> str:
    return read_whole(source, "the text").decode("utf-8-sig", "backslashreplace")


def _lines(source: Source) -> list[str]:
    return _text(source).replace("\r\n", "\n").rstrip("\n").split("\n")


def _content(value: Any) -> Any:
    """A token is saved as its text, or as an object that holds it."""
    value = value.get("content", value) if isinstance(value, dict) else value
    return value.rstrip("\n") or value if isinstance(value, str) else value


def _add_added(found: Tokenizer, fast: dict[str, Any], config: dict[str, Any]) -> None:
    listed = {int(at): token for at, token in config.get("added_tokens_decoder", {}).items()}
    added = {int(token["id"]): token for token in fast.get("added_tokens", ())} | listed
    found.added |= {at: token["content"] for at, token in added.items()}
    # A class of its own may read only the config's list, and set the flags of tokens with a role.
    read = added if found.is_generic else listed or added
    found.special = {at for at, token in read.items() if token.get("special")}
    roles = [config[key] for key in config if key.endswith("_token")]
    flags = ["lstrip", "rstrip", "single_word", *(["normalized"] if fast.get("normalizer") else [])]
    found.details["added_tokens"] = {
        f"{token['content']} {flag}": token[flag]
        for token in added.values()
        for flag in flags
        if flag in token and (found.is_generic or token["content"] not in roles)
    }


def _add_slow(found: Tokenizer, files: Mapping[str, Source]) -> None:
    stated = {
        name: content_of(name, files[name])
        for name in ("vocab.json", "vocab.txt", "merges.txt")
        if name in files
    }
    ids, lines = stated.get("vocab.json"), stated.get("vocab.txt", ())
    if isinstance(ids, dict):
        found.tokens = {at: token for token, at in ids.items() if isinstance(at, int)}
    elif not any(" " in line for line in lines):  # Otherwise it counts words, and gives no ids.
        found.tokens = dict(enumerate(lines))
    found.merges = stated.get("merges.txt", [])


def _add_fast(found: Tokenizer, fast: dict[str, Any], config: dict[str, Any]) -> None:
    model = fast.get("model", {})
    if isinstance(vocabulary := model.pop("vocab", {}), dict):
        found.tokens = {at: token for token, at in vocabulary.items()}
    else:
        found.tokens = {at: token for at, (token, _) in enumerate(vocabulary)}
        found.scores = [score for _, score in vocabulary]
    for merge in model.pop("merges", ()):  # A pair's own spaces are written as GGUF writes them.
        parts = [merge] if isinstance(merge, str) else [p.replace(" ", "\u0120") for p in merge]
        found.merges.append(" ".join(parts))
    found.settings |= {f"model.{key}": value for key, value in model.items() if value is not None}
    for stage in ("normalizer", "pre_tokenizer"):
        found.settings |= _of_stage(stage, fast.get(stage), config)
    found.settings |= _of_spaces(fast, config, found.is_generic)
    if found.is_generic:
        _add_generic(found, fast, config)
    found.around = before, after = _around(fast.get("post_processor"))
    for name, kind, tokens in (("before_text", "bos", before), ("after_text", "eos", after)):
        token = config.get(f"{kind}_token")
        is_lacking = config.get(f"add_{kind}_token") and token and token not in tokens
        found.settings[name] = [*tokens, token] if is_lacking else tokens


def _add_generic(found: Tokenizer, fast: dict[str, Any], config: dict[str, Any]) -> None:
    """What a class of its own would build anew."""
    decoder = list(_steps(fast.get("decoder")))
    # As a decoder, ByteLevel reads none of its options.
    decoder = [{"type": "ByteLevel"} if step["type"] == "ByteLevel" else step for step in decoder]
    found.settings |= _of_steps("decoder", decoder, {})
    for name in filter(fast.get, ("padding", "truncation")):
        # Transformers sets both anew for each call, and keeps only their side, as a default.
        found.settings[f"{name}_side"] = fast[name].get("direction", "Right").lower()
    is_rebuilt = "add_bos_token" in config or "add_eos_token" in config
    ids = found.details["post_processor"] = {}
    for step in _steps(fast.get("post_processor")):
        ids |= {step[role][0]: step[role][1:] for role in ("cls", "sep") if role in step}
        ids |= {name: token["ids"] for name, token in step.get("special_tokens", {}).items()}
        if step.get("special_tokens") and "pair" in step and not is_rebuilt:
            pieces = (piece for each in step["pair"] for piece in each.values())
            found.settings["pair"] = " ".join(f"{p['id']}:{p['type_id']}" for p in pieces)


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for inner in next(value for value in stage.values() if isinstance(value, list)):
            yield from _steps(inner)
    elif stage:
        yield stage


def _of_stage(name: str, stage: dict[str, Any] | None, config: dict[str, Any]) -> dict[str, Any]:
    """A stage, without the steps that mark spaces."""
    steps = [step for step in _steps(stage) if step["type"] not in _MARKS_SPACES]
    return _of_steps(name, [step for step in steps if step.get("pattern") != _SPACE], config)


def _of_steps(name: str, steps: list[dict[str, Any]], config: dict[str, Any]) -> dict[str, Any]:
    """The steps' kinds and their options, which ``config`` overrules."""
    found: dict[str, Any] = {name: [step["type"] for step in steps]}
    seen: Counter[str] = Counter()
    for step in steps:
        kind = step["type"]
        for key in step.keys() - {"type", "trim_offsets"}:
            found[f"{name}.{kind}_{seen[kind]}.{key}"] = config.get(
                _OVERRULED_BY.get(key, key), step[key]
            )
        seen[kind] += 1
    return found


def _of_spaces(fast: dict[str, Any], config: dict[str, Any], is_generic: bool) -> dict[str, Any]:
    """How spaces are marked. The options are below the kind of step that marks them."""
    steps = [*_steps(fast.get("normalizer")), *_steps(fast.get("pre_tokenizer"))]
    steps = [step for step in steps if step["type"] in _MARKS_SPACES]
    marker = next((s for s in steps if "replacement" in s or s.get("pattern") == _SPACE), {})
    kind = marker.get("type", "spaces")
    prepends = any(step["type"] == "Prepend" for step in steps)
    if kind == "Metaspace":
        prepends |= marker.get("add_prefix_space", marker.get("prepend_scheme") != "never")
    found = {"space_mark": marker.get("replacement", marker.get("content"))}
    if not is_generic:  # Its class builds the steps anew.
        prepends = config.get("add_prefix_space", prepends)
        return found | ({f"{kind}.prepends": prepends} if marker else {})
    found |= {
        f"{kind}.prepends": prepends,
        f"{kind}.other_steps": [s for s in steps if s != marker],
    }
    return found | {f"{kind}.{key}": marker[key] for key in marker.keys() - {"type"}}


def _around(processor: dict[str, Any] | None) -> tuple[list[str], list[str]]:
    """The tokens that are put before a text, and after it."""
    before: list[str] = []
    after: list[str] = []
    for step in _steps(processor):
        if "cls" in step:
            before, after = [step["cls"][0]], [step["sep"][0]]
        side = before
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = after
            else:
                side.append(piece["SpecialToken"]["id"])
    return before, after
